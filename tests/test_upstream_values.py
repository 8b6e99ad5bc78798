"""The values printed in Ascend C's documentation."""

import numpy as np
import pytest
from support import LIBRARY_FUNCTIONS, TARGET_NAMES, assert_same_bits

import jax_trunc as jt
from jax_trunc.testing import reference

INF, NAN, MAX = np.inf, np.nan, 3.4028235e38
MIXED = [9.33, -8.07, -6.38, 8.45, 5.83, 6.46, 4.18, 1.93]


def assert_returns(op, x, expected, target=None):
    expected = np.array(expected, x.dtype)
    assert_same_bits(LIBRARY_FUNCTIONS[op](x, target=target), expected)
    assert_same_bits(reference(op, x, target=target), expected)


@pytest.mark.parametrize("target", TARGET_NAMES)
@pytest.mark.parametrize(
    ("op", "values", "expected"),
    [
        ("trunc", [3.9, -3.9, 3.1, -3.1, *MIXED], [3, -3, 3, -3, 9, -8, -6, 8, 5, 6, 4, 1]),
        ("ceil", [3.9, -3.9, -1.1, 0, 0.9, 1.9, 2.9, 4.9, 5.9], [4, -3, -1, 0, 1, 2, 3, 5, 6]),
        ("floor", [-1.5, -0.5, 0.5, 1.5, 2.5, 3.5, 4.5, 5.5], [-2, -1, 0, 1, 2, 3, 4, 5]),
        ("floor", [3.9, -3.9, -37.063736, 64.17277, -33.448692], [3, -4, -38, 64, -34]),
        ("round", [3.5, -3.4, 6.6, -4.3, -8.6, 8.8, -8.3, 6.5], [4, -3, 7, -4, -9, 9, -8, 6]),
        ("round", [0.80541134, 0.8385705, 0.49426016, 1.30962205, 0.28947052], [1, 1, 0, 1, 0]),
        ("sign", [-INF, -2, -0.0, 0, NAN, -NAN, 2, INF], [-1, -1, 0, 0, 0, 0, 1, 1]),
        ("frac", [-258.41888, 5592.625], [-0.41888428, 0.625]),
    ],
)
def test_documented_examples(op, values, expected, target):
    assert_returns(op, np.array(values, "float32"), expected, target)


def test_documented_fractions_to_two_decimals():
    expected = [0.33, -0.07, -0.38, 0.45, 0.83, 0.46, 0.18, 0.93]
    np.testing.assert_allclose(jt.frac(np.array(MIXED, "float32")), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "value", "expected_by_mode"),
    [
        ("float32", 0.5, (0, 0, 1, 1, 0)),
        ("float32", 4194304.5, (4194304, 4194304, 4194305, 4194305, 4194304)),
        ("float16", -1.5, (-2, -2, -1, -2, -1)),
        ("float16", 1.4, (1, 1, 2, 1, 1)),
        ("float16", 1.5, (2, 1, 2, 2, 1)),
        ("float16", 1.6, (2, 1, 2, 2, 1)),
        ("float16", 2.4, (2, 2, 3, 2, 2)),
        ("float16", 2.5, (2, 2, 3, 3, 2)),
        ("float16", 2.6, (3, 2, 3, 3, 2)),
    ],
)
def test_cast_rounding_modes(dtype, value, expected_by_mode):
    x = np.array(value, dtype)
    for op, expected in zip(
        ("round", "floor", "ceil", "round_away", "trunc"), expected_by_mode, strict=True
    ):
        assert_returns(op, x, expected)
        assert jt.quantize(x, dtype="int32", rounding=op) == expected


@pytest.mark.parametrize(
    ("value", "unit", "expected_by_mode"),
    [
        (33554435, 4, (33554436, 33554432, 33554436, 33554436, 33554432)),  # int32 to float32
        (0.500244140625, 2**-11, (0.5, 0.5, 0.50048828125, 0.50048828125, 0.5)),  # to float16
    ],
)
def test_narrowing_casts_are_rounding_in_steps_of_one_ulp(value, unit, expected_by_mode, x64):
    for op, expected in zip(
        ("round", "floor", "ceil", "round_away", "trunc"), expected_by_mode, strict=True
    ):
        assert jt.quantize(np.float64(value), unit, dtype="float64", rounding=op) * unit == expected
        to = "float32" if unit > 1 else "float16"
        assert float(jt.cast(np.float64(value), to, rounding=op)) == expected


@pytest.mark.parametrize(
    ("target", "dtype", "largest"),
    [(2201, "float32", MAX), (3510, "float32", MAX), (3510, "float16", 65504)],
)
def test_boundary_values(target, dtype, largest):
    x = np.array([largest, -largest, 0, -0.0, INF, -INF, NAN], dtype)
    assert_returns("trunc", x, [largest, -largest, 0, 0, INF, -INF, NAN], target)


def test_saturating_casts():
    x = np.array([MAX, -MAX, 0, INF, -INF, NAN], "float32")
    high, low = 2**31 - 1, -(2**31)
    assert jt.quantize(x, dtype="int32", rounding="trunc").tolist() == [high, low, 0, high, low, 0]
    # Upstream gives both 2147483520 and, by its rounding rule, 2**31 for the way back.
    assert_returns("trunc", x, [2**31, low, 0, 2**31, low, 0], 2002)
    assert_returns("trunc", x[3:].astype("float16"), [65504, -65504, 0], 2002)
