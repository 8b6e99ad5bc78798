"""The kernels that other platforms select, run on the CPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    CAN_KEEP_SUBNORMALS,
    CAST_ROUNDINGS,
    apply_all_ops,
    assert_all_ops_match,
    assert_same_bits,
    compute_expected_codes,
    compute_expected_values,
    export_for_platform,
    make_random_array,
)

import jax_trunc as jt
from jax_trunc.lowering.formats.dtypes import FLOAT_DTYPES
from jax_trunc.lowering.quantization.division import correct_quotient
from jax_trunc.testing import bit_patterns, reference
from jax_trunc.testing.arrays import is_subnormal


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_cudas_operations_equal_the_oracle(dtype):
    x = bit_patterns(dtype)
    with jax.enable_x64(dtype == np.float64):
        assert_all_ops_match(export_for_platform("cuda", apply_all_ops)(x), x)


@pytest.mark.parametrize("target", ["310P", "A2", "950"])
def test_cudas_target_chains_equal_the_oracle(target):
    float16_values = bit_patterns("float16")
    float32_values = bit_patterns("float32")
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
    x = bit_patterns(dtype)
    if not CAN_KEEP_SUBNORMALS:  # the CPU's own conversion to bfloat16 flushes them
        with np.errstate(invalid="ignore"):
            x = x[~is_subnormal(x.astype("float32"))]
    call = export_for_platform(
        "cuda", lambda x: [jt.cast(x, to, rounding=r, saturate=s) for r, to, s in cases]
    )
    for (rounding, to, saturate), result in zip(cases, call(x), strict=True):
        assert_same_bits(result, reference(rounding, x, to=to, saturate=saturate))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_each_platforms_division_returns_numpys_codes(platform):
    x = bit_patterns("float32")
    steps = [np.roll(x, 600), np.random.default_rng(0).permutation(x), np.zeros_like(x)]

    def call(x, step):
        codes = {r: jt.quantize(x, step, dtype="float32", rounding=r) for r in CAST_ROUNDINGS}
        return codes, jt.fake_quantize(x, step, dtype="int8", rounding="round")

    for step in steps:
        codes, values = export_for_platform(platform, call)(x, step)
        assert_same_bits(values, compute_expected_values(x, step, "round", "int8"))
        for rounding, result in codes.items():
            assert_same_bits(result, compute_expected_codes(x, step, rounding, "float32"))


def test_cuda_conversion_never_sees_a_value_that_it_could_saturate(monkeypatch):
    convert = lax.convert_element_type_p.bind

    def convert_with_saturation(x, *, new_dtype, **params):
        is_float8 = new_dtype == "float8_e4m3fn"
        return convert(jnp.clip(x, -448, 448) if is_float8 else x, new_dtype=new_dtype, **params)

    monkeypatch.setattr(lax.convert_element_type_p, "bind", convert_with_saturation)
    cast = functools.partial(jt.cast, dtype="float8_e4m3fn", rounding="round", saturate=False)
    codes = export_for_platform("cuda", cast)(np.float32([464, 464.1, -1e6, np.inf]))
    np.testing.assert_array_equal(np.float32(codes), [448, np.nan, np.nan, np.nan])


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_step_derivative_of_a_tiny_quotient_is_exact(platform):
    x, step = np.float32([1e-30, 1e-40, 1, 3e-37]), np.float32([1, 1e-3, 1e30, 7])

    def compute_loss(step, x):
        cases = [("int8", "round"), ("int8", "floor"), ("float32", "round"), ("int4", "trunc")]
        return sum(jt.fake_quantize(x, step, dtype=d, rounding=r).sum() for d, r in cases)

    assert_same_bits(
        export_for_platform(platform, jax.grad(compute_loss))(step, x), -4 * (x / step)
    )


def test_tpu_programs_contain_no_dtype_that_it_lacks():
    def call(x):
        blocks = [jt.fake_quantize_blocks(x, f, block_shape=4) for f in ("mxfp4", "nvfp4", "uint4")]
        return (
            blocks,
            jt.quantize_blocks(x, "uint8", block_shape=4),
            jt.round(x, 10),
            jt.ceil(x, -3),
        )

    def lower(fn, dtype="float32"):
        traced = jax.jit(fn).trace(jax.ShapeDtypeStruct((8, 128), dtype))
        return traced.lower(lowering_platforms=("tpu",)).as_text()

    assert not re.findall(r"f8E8M0|xf64|xu?i64", lower(call) + lower(call, "bfloat16"))
    assert "f8E8M0" in lower(lambda x: jt.quantize_blocks(x, "mxfp4"))
    with pytest.raises(ValueError, match=r"decimals=11 of float32 needs float64.*within 10"):
        lower(lambda x: jt.round(x, 11))


def test_accelerators_approximate_division_is_corrected(monkeypatch):
    def divide_with_error(dividend, divisor):
        error_ulps = jnp.where(abs(divisor) > 2.0**111, 200, 1)
        return ((dividend / divisor).view("int32") - error_ulps).view("float32")

    monkeypatch.setattr(lax, "div", divide_with_error)
    steps = make_random_array(1001) * np.resize(np.float32([1, 2**110, 2**123]), 1001)
    call = export_for_platform(
        "tpu", functools.partial(jt.quantize, dtype="int32", rounding="floor")
    )
    steps[0] = np.finfo("float32").max
    quotients = np.float32([1] + [4] * 1000)
    assert call(steps * quotients, steps).tolist() == quotients.tolist()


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
