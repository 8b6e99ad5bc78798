"""The kernels that other platforms select, run on the CPU."""

import functools

import jax
import numpy as np
import pytest
from jax import lax
from support import (
    CAST_ROUNDINGS,
    apply_all_ops,
    assert_all_ops_match,
    assert_same_bits,
    compute_exact_quotient,
    compute_expected_codes,
    compute_expected_values,
    export_for_platform,
    make_random_array,
)

import jax_trunc as jt
from jax_trunc.lowering.backends.cuda import CUDA
from jax_trunc.lowering.formats.dtypes import FLOAT_DTYPES
from jax_trunc.lowering.quantization.division import correct_quotient
from jax_trunc.testing import bit_patterns, reference
from jax_trunc.testing.arrays import is_subnormal


def get_test_patterns(platform, dtype):
    """The CUDA kernels require float32 subnormals, which the CPU flushes."""
    x = bit_patterns(dtype)
    with np.errstate(invalid="ignore"):
        upcast = x if x.itemsize == 8 else x.astype("float32")
        return x[~is_subnormal(upcast)] if platform == "cuda" else x


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_cudas_operations_equal_the_oracle(dtype):
    x = get_test_patterns("cuda", dtype)
    with jax.enable_x64(dtype == np.float64):
        assert_all_ops_match(export_for_platform("cuda", apply_all_ops)(x), x)


@pytest.mark.parametrize("target", ["310P", "A2", "950"])
def test_cudas_target_chains_equal_the_oracle(target):
    float16_values = get_test_patterns("cuda", "float16")
    float32_values = get_test_patterns("cuda", "float32")
    results = export_for_platform(
        "cuda", lambda *both: [apply_all_ops(x, target=target) for x in both]
    )
    for result, x in zip(
        results(float16_values, float32_values), (float16_values, float32_values), strict=True
    ):
        assert_all_ops_match(result, x, target=target)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2"])
def test_cudas_casts_equal_the_oracle(dtype):
    cases = [
        (rounding, to, saturate)
        for rounding in CAST_ROUNDINGS
        for to in ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
        for saturate in ((True, False) if rounding == "round" else (None,))
    ]
    x = get_test_patterns("cuda", dtype)
    call = export_for_platform(
        "cuda", lambda x: [jt.cast(x, to, rounding=r, saturate=s) for r, to, s in cases]
    )
    for (rounding, to, saturate), result in zip(cases, call(x), strict=True):
        assert_same_bits(result, reference(rounding, x, to=to, saturate=saturate))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_each_platforms_division_returns_numpys_codes(platform):
    x = get_test_patterns(platform, "float32")
    steps = [np.roll(x, 600), np.random.default_rng(0).permutation(x), np.zeros_like(x)]

    def call(x, step):
        codes = {r: jt.quantize(x, step, dtype="float32", rounding=r) for r in CAST_ROUNDINGS}
        return codes, jt.fake_quantize(x, step, dtype="int8", rounding="round")

    for step in steps:
        codes, values = export_for_platform(platform, call)(x, step)
        assert_same_bits(values, compute_expected_values(x, step, "round", "int8"))
        for rounding, result in codes.items():
            # The CPU flushes the subnormal quotient that CUDA's floor and ceil would see.
            is_directed = platform == "cuda" and rounding in ("floor", "ceil", "odd")
            is_comparable = ~(np.abs(compute_exact_quotient(x, step)) < 1e-29) | (not is_directed)
            expected = compute_expected_codes(x, step, rounding, "float32")
            assert_same_bits(np.asarray(result)[is_comparable], expected[is_comparable])


def test_cudas_quotient_does_not_underflow_to_zero(monkeypatch):
    # The substitute is a subnormal, which the CPU's floor would flush, so it is not rounded.
    unrounded = CUDA.rules["floor"]._replace(float_kernel=lambda quotient: quotient)
    monkeypatch.setitem(CUDA.rules, "floor", unrounded)
    quotient = export_for_platform(
        "cuda", functools.partial(jt.quantize, dtype="float32", rounding="floor")
    )
    x, step = np.float32([1e-30, -1e-30, 0, 1]), np.float32([1e30, 1e30, 1e30, np.inf])
    assert_same_bits(quotient(x, step), np.float32([1e-45, -1e-45, 0, 0]))


def test_accelerators_approximate_division_is_corrected(monkeypatch):
    def divide_with_error(dividend, divisor):
        return lax.nextafter(dividend / divisor, 0 * divisor)

    monkeypatch.setattr(lax, "div", divide_with_error)
    steps = make_random_array(1001)
    call = export_for_platform(
        "tpu", functools.partial(jt.quantize, dtype="int32", rounding="floor")
    )
    assert call(steps * 4, steps).tolist() == [4] * len(steps)


@pytest.mark.parametrize("error_ulps", range(-4, 5))
def test_approximate_quotient_is_corrected(error_ulps):
    rng = np.random.default_rng(0)
    divisor = (rng.uniform(-2, 2, 200_000) * 2.0 ** rng.integers(-40, 40, 200_000)).astype(
        "float32"
    )
    dividend = rng.standard_normal(200_000, "float32")
    # Quotients on and around a power of two, where the estimate may be in another binade.
    deltas = rng.integers(-3, 4, 50_000, "int32")
    dividend[:50_000] = (divisor[:50_000].view("int32") + deltas).view("float32")
    exact = dividend / divisor
    estimate = (exact.view("int32") + error_ulps).view("float32")
    # An ulp above a power of two is two of those below it.
    is_correctable = np.abs(estimate - exact) <= 4 * np.spacing(np.abs(exact))
    assert is_correctable.mean() > 0.9
    corrected = np.asarray(jax.jit(correct_quotient)(dividend, divisor, estimate))
    assert_same_bits(corrected[is_correctable], exact[is_correctable])


def test_correction_preserves_special_quotients():
    specials = np.array([0, -0.0, 1, -3e38, 2e-38, np.inf, np.nan], "float32")
    dividend, divisor = np.meshgrid(specials, specials)
    with np.errstate(all="ignore"):
        exact = dividend / divisor
    assert_same_bits(jax.jit(correct_quotient)(dividend, divisor, exact), exact)
