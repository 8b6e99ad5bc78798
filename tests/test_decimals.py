"""Rounding to decimals."""

import functools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import LIBRARY_FUNCTIONS, ROUNDINGS, assert_same_bits, export_for_platform

import jax_trunc as jt
from jax_trunc.lowering.quantization.decimal_kernels import (
    _MAX_FLOAT32_DECIMALS,
    _MAX_FLOAT64_DECIMALS,
)
from jax_trunc.testing import bit_patterns, check, reference
from jax_trunc.testing.inputs import generate_decimal_inputs


def apply_all_roundings(x, decimals):
    return {op: LIBRARY_FUNCTIONS[op](x, decimals) for op in ROUNDINGS}


@pytest.mark.parametrize(
    ("op", "x", "decimals", "expected"),
    [
        ("trunc", 1.15, 2, 1.15),
        ("ceil", 1.1, 2, 1.1),
        ("round", 2.675, 2, 2.68),
        ("round", 2.665, 2, 2.66),
        ("round_away", 1.005, 2, 1.01),
        ("round", 1250.0, -2, 1200.0),
        ("round", 1e308, 3, 1e308),
        ("floor", -1e-320, 2, -0.01),
        ("trunc", -0.001, 2, -0.0),
        ("round", np.float16(1000.5), 2, np.float16(1000.5)),
        ("ceil", np.float16(65504), -3, np.float16(np.inf)),
    ],
)
def test_worked_examples(op, x, decimals, expected, x64):
    assert_same_bits(LIBRARY_FUNCTIONS[op](np.asarray(x), decimals), expected)
    assert_same_bits(reference(op, x, decimals=decimals), expected)


def test_prices_are_unchanged():
    prices = np.float32(np.arange(1, 20_001) / 100)
    for result in jax.jit(functools.partial(apply_all_roundings, decimals=2))(prices).values():
        assert_same_bits(result, prices)


@pytest.mark.parametrize(
    ("dtype", "decimals"),
    [
        ("float16", 3), ("bfloat16", -1), ("bfloat16", 12),
        ("float32", 2), ("float32", 12), ("float32", -3),
        ("float64", 2), ("float64", 22), ("float64", -22),
    ],
)  # fmt: skip
def test_results_equal_python_decimal(dtype, decimals):
    dtype = np.dtype(dtype)
    x = (
        bit_patterns(dtype)[::13]
        if dtype.itemsize == 2
        else generate_decimal_inputs(dtype, decimals, 1000)
    )
    with jax.enable_x64(dtype == "float64"):
        results = jax.jit(functools.partial(apply_all_roundings, decimals=decimals))(x)
    for op, result in results.items():
        assert_same_bits(result, reference(op, x, decimals=decimals))


def test_second_call_changes_nothing():
    rounded = jt.round(generate_decimal_inputs(np.dtype("float32"), 2, 2000), 2)
    assert_same_bits(jt.floor(rounded, 2), rounded)


def test_constants_and_fused_products_are_rounded_first(x64):
    codes = np.arange(256, dtype="uint8")
    for dtype in ("float32", "float64"):
        result = jax.jit(lambda codes, dtype=dtype: jt.trunc(codes.astype(dtype) * 0.01, 2))(codes)
        assert_same_bits(result, reference("trunc", codes.astype(dtype) * 0.01, decimals=2))
    assert jax.jit(lambda: jt.trunc(jnp.full(3, 0.35), 2))().tolist() == [0.35] * 3


@pytest.mark.parametrize(("platform", "decimals"), [("cuda", 3), ("tpu", 10), ("tpu", -4)])
def test_other_platforms_equal_the_oracle(platform, decimals):
    x = generate_decimal_inputs(np.dtype("float32"), decimals, 1000)
    results = export_for_platform(
        platform, lambda x: [jt.round(x, decimals), jt.floor(x, decimals)]
    )
    for op, result in zip(("round", "floor"), results(x), strict=True):
        assert_same_bits(result, reference(op, x, decimals=decimals))


def test_other_options_work_as_without_decimals():
    x = jnp.full((2, 2), 1.239)
    result = jax.vmap(lambda row, count: jt.floor(row, 2, count=count, dst=7))(x, jnp.array([1, 2]))
    assert_same_bits(result, np.float32([[1.23, 7], [1.23, 1.23]]))
    assert (
        jax.grad(lambda x: jt.floor(x, 2) + 2 * jt.floor(x, 2, straight_through=True))(1.239) == 2
    )
    assert jt.round(jnp.array([125]), 2).tolist() == [125]


def list_powers_identified_only_from_above():
    for dtype in ("float16", "bfloat16", "float32", "float64"):
        info = jnp.finfo(dtype)
        limit = _MAX_FLOAT64_DECIMALS if dtype == "float64" else _MAX_FLOAT32_DECIMALS
        for decimals in range(-limit, limit + 1):
            spacing = Fraction(10) ** -decimals
            exponent = math.ceil(math.log2(spacing)) + info.nmant  # the ULP is just over `spacing`
            x, ulp = Fraction(2) ** exponent, Fraction(2) ** (exponent - info.nmant)
            distance_below, distance_above = x % spacing, -x % spacing
            is_normal = info.minexp < exponent < info.maxexp
            if is_normal and ulp / 4 < distance_below <= distance_above <= ulp / 2:
                yield dtype, exponent, decimals


@pytest.mark.parametrize(
    ("dtype", "exponent", "decimals"), list(list_powers_identified_only_from_above())
)
def test_power_of_two_identified_only_from_above_is_unchanged(dtype, exponent, decimals, x64):
    x = np.array(2.0**exponent, dtype)
    assert_same_bits(jt.round(x, decimals), x)


def test_host_values_are_read_as_float64_and_still_print_as_decimals():
    results = [str(jt.trunc(x, 2)) for x in (1.15, 1.1499999999, float(np.float32(1.15)))]
    assert results == ["1.15", "1.14", "1.14"]
    assert_same_bits(jt.ceil(np.array([1.1e-15, 0.1]), 15, count=1), np.float32([2e-15, 0.1]))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jt.round(1e308, 3)


def test_host_result_that_float32_prints_as_another_decimal_is_rejected():
    x = np.array([0.1, 123456.5, np.nan, 131072.019, 1234567.899])
    for values in (x[:4], x[4].item()):
        with pytest.raises(ValueError, match=r"\.(01|89) into .*; enable jax_enable_x64"):
            jt.trunc(values, 2)
    with pytest.raises(ValueError, match="jax_enable_x64"):  # seven digits may be too many
        jt.round(8_589_973_000.0, -3)
    assert_same_bits(jt.round(x, 8, count=3), np.float32(x))


def test_check_finds_the_usual_expression():
    assert check(lambda x: jt.trunc(x, 2), "trunc", "float32", decimals=2)
    report = check(lambda x: np.trunc(x * 100) / 100, "trunc", "float16", decimals=2)
    assert "trunc(x * 100) / 100" in report.cause


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"decimals": 13}, ValueError, r"decimals must be in \[-12, 12\] for float32"),
        ({"decimals": 2.0}, TypeError, "decimals must be a static integer"),
        ({"decimals": True}, TypeError, "decimals must be an integer"),
        ({"x": np.ones(2), "decimals": -23}, ValueError, r"\[-22, 22\] for float64"),
        ({"x": np.ones(2, "int32"), "decimals": -1}, TypeError, "needs a float, got int32"),
        ({"x": np.ones(2, "float8_e5m2")}, TypeError, "16 bits or more, got float8_e5m2"),
        ({"target": "A2"}, ValueError, "omit target or decimals"),
        ({"target": "A2", "x": np.ones(2)}, ValueError, "omit target or decimals"),
        ({"tmp_bytes": 512}, ValueError, "omit tmp_bytes, or omit decimals"),
    ],
)
def test_invalid_arguments(options, error, message):
    with pytest.raises(error, match=message):
        jt.trunc(**{"x": np.ones(2, "float32"), "decimals": 2} | options)
