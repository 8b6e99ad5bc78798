"""`fake_cast` and `FloatFormat`."""

import functools

import gfloat
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    CAST_ROUNDINGS,
    GFLOAT_MODES,
    assert_same_bits,
    export_for_platform,
    make_random_array,
)

import jax_trunc as jt
from jax_trunc import FloatFormat
from jax_trunc.testing import bit_patterns, reference
from jax_trunc.testing.oracle import round_to_format

fake_cast_nearest = functools.partial(jt.fake_cast, rounding="round")


@np.errstate(all="ignore")
def assert_matches_gfloat(x, exponent_bits, mantissa_bits):
    fmt = FloatFormat(exponent_bits, mantissa_bits)
    cases = [(r, s) for r in GFLOAT_MODES for s in (False, True)]
    info = gfloat.FormatInfo(
        name="ieee",
        k=1 + exponent_bits + mantissa_bits,
        precision=mantissa_bits + 1,
        bias=2 ** (exponent_bits - 1) - 1,
        is_signed=True,
        domain=gfloat.Domain.Extended,
        has_nz=True,
        num_high_nans=2**mantissa_bits - 1,
        has_subnormals=True,
        is_twos_complement=False,
    )
    x = x[np.isfinite(x)]
    results = jax.jit(lambda x: [jt.fake_cast(x, fmt, rounding=r, saturate=s) for r, s in cases])(x)
    for (rounding, saturate), result in zip(cases, results, strict=True):
        value = gfloat.round_ndarray(
            info, np.float64(x), gfloat.RoundMode[GFLOAT_MODES[rounding]], saturate
        )
        expected = reference(
            "trunc" if saturate else rounding, value, to=x.dtype, saturate=saturate
        )
        # Saturation stops at a value of both formats.
        limit = gfloat.round_float(info, float(jnp.finfo(x.dtype).max), gfloat.RoundMode.TowardZero)
        is_beyond = np.isfinite(expected) & (abs(np.float64(expected)) > limit)
        assert_same_bits(
            result, np.where(is_beyond, np.copysign(limit, value).astype(x.dtype), expected)
        )


@pytest.mark.parametrize(
    ("dtype", "exponent_bits", "mantissa_bits"),
    [
        ("float32", 2, 1), ("float32", 5, 10), ("float32", 8, 10), ("float32", 9, 3),
        ("float32", 6, 30), ("float32", 7, 1), ("float16", 6, 4), ("bfloat16", 4, 9),
        ("float64", 11, 40), ("float64", 8, 23),
    ],
)  # fmt: skip
def test_custom_formats_equal_gfloat(dtype, exponent_bits, mantissa_bits):
    with jax.enable_x64(dtype == "float64"):
        assert_matches_gfloat(
            bit_patterns(dtype)[:: 37 if dtype == "float64" else 3], exponent_bits, mantissa_bits
        )


@pytest.mark.parametrize(
    ("source", "dtype", "saturate"),
    [
        ("float32", "bfloat16", None),
        ("float32", "float8_e4m3fn", False),
        ("bfloat16", "float8_e5m2fnuz", None),
        ("float16", "float6_e3m2fn", None),
        ("float8_e4m3fn", "float4_e2m1fn", None),
    ],
)
def test_named_formats_yield_the_value_of_cast(source, dtype, saturate):
    x = bit_patterns(source)
    results = jax.jit(
        lambda x: [jt.fake_cast(x, dtype, rounding=r, saturate=saturate) for r in CAST_ROUNDINGS]
    )(x)
    for rounding, result in zip(CAST_ROUNDINGS, results, strict=True):
        with np.errstate(all="ignore"):
            saturates = saturate is None and dtype != "bfloat16"
            values = round_to_format(rounding, np.float64(x), np.dtype(dtype), saturates)
            assert_same_bits(result, np.where(np.isnan(x), x, np.float64(values).astype(source)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn"])
def test_stochastic_and_cuda_results_equal_cast(dtype):
    x, options = bit_patterns("float32"), {"rounding": "stochastic", "key": jax.random.key(0)}
    assert_same_bits(jt.fake_cast(x, dtype, **options), np.float32(jt.cast(x, dtype, **options)))
    x = make_random_array(4096) ** 7
    result = export_for_platform("cuda", lambda x: fake_cast_nearest(x, dtype))(x)
    assert_same_bits(result, np.float32(reference("round", x, to=dtype)))


def test_stochastic_float64_is_unbiased_in_its_low_bits(x64):
    x = jnp.full(2**16, 1 + 2.0**-42)
    values = jt.fake_cast(x, FloatFormat(11, 40), rounding="stochastic", key=jax.random.key(0))
    assert np.mean(np.asarray(values) > 1) == pytest.approx(0.25, abs=0.01)


def test_tiny_tf32_values_are_finite():
    assert float(fake_cast_nearest(np.float32(1e-36), "tf32")) == pytest.approx(1e-36, rel=2**-11)


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        ("float32", FloatFormat(15, 112)),
        ("float32", "float64"),
        ("float16", "tf32"),
        ("float8_e5m2", FloatFormat(5, 2)),
    ],
)
def test_format_that_represents_every_value_changes_nothing(source, dtype):
    x = bit_patterns(source)
    for rounding in ("round", "ceil"):
        assert_same_bits(jt.fake_cast(x, dtype, rounding=rounding), x)


def test_value_beyond_the_range_of_x_overflows_or_saturates():
    x = np.float16(65504)
    results = [float(fake_cast_nearest(x, "bfloat16", saturate=s)) for s in (False, True)]
    assert results == [np.inf, 65280]
    assert float(fake_cast_nearest(jnp.bfloat16(1e6), "float16", saturate=True)) == 65280


def test_host_float64_is_rounded_once():
    result = fake_cast_nearest(2 + 2**-10 + 2**-35, "float16")
    assert (result.dtype, result) == ("float32", 2.001953125)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"rounding": "round"}, [1, 1, 0, 0, 1]),
        ({"rounding": "round", "saturate": False}, [1, 1, 1, 1, 1]),
        ({"rounding": "trunc", "saturate": False}, [1, 1, 0, 1, 1]),
    ],
)
def test_derivative_is_one_unless_saturated(options, expected):
    x, cotangent = np.float32([0.3, 450, 1000, -np.inf, np.nan]), np.float32([1e-4, 1000, 1, 1, 1])
    _, vjp = jax.vjp(jax.vmap(functools.partial(jt.fake_cast, dtype="float8_e4m3fn", **options)), x)
    assert_same_bits(vjp(cotangent)[0], cotangent * np.float32(expected))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: FloatFormat(1, 3), ValueError, "exponent_bits must be at least 2"),
        (lambda: FloatFormat(4, 0), ValueError, "mantissa_bits must be at least 1"),
        (lambda: FloatFormat(99, 3), ValueError, "exponent_bits must be at most 32"),
        (lambda: FloatFormat(4.0, 3), TypeError, "exponent_bits must be a static integer"),
        (lambda: fake_cast_nearest(1.0, "int8"), TypeError, "dtype must be a FloatFormat or"),
        (
            lambda: fake_cast_nearest(1.0, "float8_e8m0fnu"),
            TypeError,
            "dtype must be a FloatFormat or",
        ),
        (lambda: fake_cast_nearest(1.0, "fp7"), TypeError, "tf32, got fp7"),
        (
            lambda: fake_cast_nearest(1.0, "float6_e2m3fn", saturate=False),
            ValueError,
            "omit saturate",
        ),
    ],
)
def test_invalid_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("dtype", "fmt", "expected"),
    [
        ("float16", jt.FloatFormat(8, 3), 61440),
        ("float16", "bfloat16", 65280),
        ("float8_e4m3fn", "float8_e5m2", 448),
        ("float8_e4m3fn", jt.FloatFormat(5, 1), 384),
        ("float32", jt.FloatFormat(9, 1), 1.5 * 2.0**127),
    ],
)
def test_saturated_result_is_a_value_of_both_formats(dtype, fmt, expected):
    x = np.array([jnp.finfo(dtype).max, jnp.finfo(dtype).min], dtype)
    assert jt.fake_cast(x, fmt, rounding="round", saturate=True).tolist() == [expected, -expected]
