import functools

import gfloat
import gfloat.formats
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import CAST_ROUNDINGS, GFLOAT_MODES, ROUNDINGS, assert_same_bits, make_random_array

import jax_trunc as jt
from jax_trunc.lowering.backends import PORTABLE
from jax_trunc.lowering.conversions import upcast_to_float32
from jax_trunc.lowering.formats.dtypes import E8M0, FLOAT_DTYPES
from jax_trunc.testing import bit_patterns, compare, reference

FLOATS = [dtype.name for dtype in (*FLOAT_DTYPES, E8M0)]
INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (2, 4, 8, 16, 32, 64)]


def list_saturate_options(to):
    return (None,) if to in (*INTEGERS, "float4_e2m1fn") else (True, False)


def list_roundings(to):
    return ROUNDINGS if to == "float8_e8m0fnu" else CAST_ROUNDINGS


def assert_casts(sources, cases):
    """One program joins the sources, so that each case is compiled once for all of them."""

    def call(sources):
        x = (
            jnp.concatenate([upcast_to_float32(PORTABLE, each) for each in sources])
            if sources[1:]
            else sources[0]
        )
        return [jt.cast(x, to, rounding=r, saturate=s) for r, to, s in cases]

    with jax.enable_x64(True):
        results = jax.jit(call)(sources)
    for (rounding, to, saturate), result in zip(cases, results, strict=True):
        expected = [reference(rounding, x, to=to, saturate=saturate) for x in sources]
        report = compare(result, np.concatenate(expected))
        assert report, f"{rounding} to {to}, {saturate=}: {report}"


@pytest.mark.parametrize("to", [*FLOATS, *INTEGERS])
def test_every_narrow_pattern_and_the_hard_float32_ones_equal_the_oracle(to):
    cases = [
        (rounding, to, saturate)
        for rounding in list_roundings(to)
        for saturate in list_saturate_options(to)
    ]
    assert_casts([bit_patterns(dtype) for dtype in FLOAT_DTYPES[1:]], cases)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[2:], ids=str)
def test_each_source_is_read_exactly(dtype):
    cases = [("floor", to, None) for to in ("float64", "float16", "float8_e4m3fn", "int8")]
    assert_casts([bit_patterns(dtype)], cases)


@pytest.mark.parametrize("to", [*FLOATS[1:4], "float8_e5m2fnuz", *FLOATS[-2:], "int8", "int64"])
def test_float64_is_rounded_once(to):
    x = bit_patterns("float64")
    with np.errstate(invalid="ignore"):
        x = np.concatenate([x[(abs(x) > 2.0**-152) & (abs(x) < 2.0**130)][::3], x[::97]])
    assert_casts(
        [x], [(rounding, to, list_saturate_options(to)[-1]) for rounding in list_roundings(to)]
    )


@pytest.mark.parametrize(
    ("to", "name"),
    [
        ("float16", "binary16"),
        ("bfloat16", "bfloat16"),
        ("float8_e4m3fn", "ocp_e4m3"),
        ("float8_e5m2", "ocp_e5m2"),
        ("float4_e2m1fn", "ocp_e2m1"),
    ],
)
def test_gfloat_agrees_with_the_oracle(to, name):
    with np.errstate(invalid="ignore"):
        x = np.concatenate([bit_patterns(each).astype(float) for each in FLOAT_DTYPES[1:4]])
    x, fmt = x[np.isfinite(x)], getattr(gfloat.formats, f"format_info_{name}")
    for rounding, mode in GFLOAT_MODES.items():
        for saturate in list_saturate_options(to):
            reference_values = gfloat.round_ndarray(
                fmt, x, gfloat.RoundMode[mode], saturate is not False
            )
            assert_same_bits(
                reference(rounding, x, to=to, saturate=saturate), reference_values.astype(to)
            )


@pytest.mark.parametrize(
    ("value", "to", "rounding", "saturate", "expected"),
    [
        (500, "float8_e4m3fn", "round", None, 448),
        (500, "float8_e4m3fn", "round", False, np.nan),
        (500, "float8_e4m3fn", "trunc", False, 448),
        (np.inf, "float8_e5m2", "trunc", None, 57344),
        (np.inf, "float8_e5m2", "trunc", False, np.inf),
        (1e6, "float16", "floor", None, 65504),
        (-1e6, "float16", "floor", None, -np.inf),
        (np.inf, "float32", "round", True, np.finfo("float32").max),
        (1.0078, "bfloat16", "trunc", None, 1),
        (1.0078, "bfloat16", "ceil", None, 1.0078125),
        (1e-45, "float16", "ceil", None, 2.0**-24),
        (-1e-45, "float8_e4m3fn", "round", None, -0.0),
        (-1e-45, "float8_e4m3fnuz", "round", None, 0),
        (np.nan, "float4_e2m1fn", "round", None, 0),
        (np.nan, "int2", "round", None, 0),
        (2.5, "int8", "odd", None, 3),
        (-3.5, "int8", "odd", None, -3),
        (-2, "int8", "odd", None, -2),
        (1e-45, "int8", "odd", None, 1),
        (1.0001, "float16", "odd", None, 1 + 2.0**-10),
        (-1e-45, "float16", "odd", None, -(2.0**-24)),
        (1e6, "float16", "odd", None, 65504),
        (450, "float8_e4m3fn", "odd", False, 448),
        (1.1, "float8_e8m0fnu", "ceil", None, 2),
        (3, "float8_e8m0fnu", "round", None, 4),
        (6, "float8_e8m0fnu", "round", None, 8),
        (-0.0, "float8_e8m0fnu", "floor", None, 2.0**-127),
        (-1, "float8_e8m0fnu", "round", None, np.nan),
    ],
)
def test_worked_examples(value, to, rounding, saturate, expected):
    x, expected = np.float32(value), np.array(expected).astype(to)
    assert_same_bits(jt.cast(x, to, rounding=rounding, saturate=saturate), expected)
    assert_same_bits(reference(rounding, x, to=to, saturate=saturate), expected)


def test_float64_just_past_a_tie_is_not_rounded_onto_it():
    assert (
        float(jt.cast(np.float64(2 + 2**-10 + 2**-35), "float16", rounding="round")) == 2.001953125
    )


@pytest.mark.parametrize("to", ["bfloat16", "float16", "int8"])
def test_derivative_is_that_of_astype(to):
    def compute_gradient(fn):
        return jax.grad(lambda x: (fn(x).astype("float32") * make_random_array(4, seed=1)).sum())(x)

    x = np.float32([1, -2, 3, 1000])
    actual_fn = functools.partial(jt.cast, dtype=to, rounding="floor")
    assert_same_bits(compute_gradient(actual_fn), compute_gradient(lambda x: x.astype(to)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": "int8", "saturate": False}, ValueError, "omit saturate=False"),
        ({"dtype": "float4_e2m1fn", "saturate": False}, ValueError, "omit saturate=False"),
        ({"dtype": "float8_e8m0fnu", "rounding": "odd"}, ValueError, "no mantissa bit"),
        ({"saturate": "no"}, TypeError, "saturate must be"),
        ({"dtype": "bool"}, TypeError, "cannot cast to bool; set dtype"),
        ({"dtype": "float6_e2m3fn"}, TypeError, "cannot cast to float6"),
        ({"dtype": "float64"}, TypeError, "jax_enable_x64"),
        ({"x": jnp.ones(2, "int32")}, TypeError, "dtype int32; convert x"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        jt.cast(**{"x": make_random_array(2), "dtype": "float16", "rounding": "round"} | options)
