"""XLA workarounds: by their values where the symptom is a value, otherwise by their program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    assert_same_bits,
    compute_expected,
    compute_expected_codes,
    compute_expected_values,
    export_for_platform,
    make_random_array,
)

import jax_trunc as jt
from jax_trunc.lowering import xla_workarounds

quantize_nearest = functools.partial(jt.quantize, dtype="int8", rounding="round")


def lower_function(fn, *avals, platform="cpu"):
    traced = jax.jit(fn).trace(*(jax.ShapeDtypeStruct(*aval) for aval in avals))
    return traced.lower(lowering_platforms=(platform,))


@pytest.mark.parametrize("fn", [jt.floor, functools.partial(jt.floor, count=5), quantize_nearest])
@pytest.mark.parametrize(
    ("shape", "cores", "platform", "is_peeled"),
    [
        ((5001,), 2, "cpu", True),
        ((5001, 3), 4, "cpu", True),
        ((5002,), 2, "cpu", False),
        ((501, 100), 2, "cpu", False),
        ((5003,), 16, "cpu", False),
        ((5001,), 2, "cuda", False),
    ],
)
def test_last_odd_row_is_peeled(monkeypatch, fn, shape, cores, platform, is_peeled):
    monkeypatch.setattr(xla_workarounds, "get_cpu_count", lambda: cores)
    text = lower_function(fn, (shape, "float16"), platform=platform).as_text()
    assert ("stablehlo.concatenate" in text) == is_peeled


@pytest.mark.parametrize("shape", [(4099,), (1, 4099), (1367, 3), (1025, 1, 4)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float4_e2m1fn"])
def test_odd_shapes_are_rounded_to_the_last_element(mock_cpu_count, shape, dtype):
    x, step = make_random_array(shape, dtype), make_random_array(shape[-1:], seed=1)

    def call(x):
        return jt.floor(x), jt.floor(x, count=x.size - 1, dst=0), quantize_nearest(x, step)

    plain, counted, codes = jax.jit(call, donate_argnums=0)(jnp.array(x))
    assert_same_bits(plain, compute_expected("floor", x))
    assert_same_bits(counted, compute_expected("floor", x, x.size - 1, 0))
    assert_same_bits(codes, compute_expected_codes(x, step, "round", "int8"))


def test_odd_shape_uses_the_same_random_bits_on_any_machine(monkeypatch):
    def cast_with_cpu_count(cores):
        monkeypatch.setattr(xla_workarounds, "get_cpu_count", lambda: cores)
        key = jax.random.key(0)
        return jax.jit(lambda x: jt.cast(x, "int8", rounding="stochastic", key=key))(
            make_random_array(4101)
        )

    assert_same_bits(cast_with_cpu_count(2), cast_with_cpu_count(16))


@pytest.mark.parametrize(
    ("fn", "dtype", "platform", "is_unfused"),
    [
        (functools.partial(quantize_nearest, dtype="int4"), "bfloat16", "cpu", True),
        (jt.round, "float4_e2m1fn", "cpu", True),
        (quantize_nearest, "bfloat16", "cpu", False),
        (jt.round, "int4", "cpu", False),
        (jt.round, "float4_e2m1fn", "cuda", False),
    ],
)
def test_only_4_bit_results_of_floats_on_the_cpu_are_packed_separately(
    fn, dtype, platform, is_unfused
):
    text = lower_function(fn, ((5000,), dtype), platform=platform).as_text()
    assert ("optimization_barrier" in text) == is_unfused


@pytest.mark.parametrize(
    ("step_shape", "is_unfused"), [((256,), True), ((64, 1), False), ((), False)]
)
def test_arithmetic_on_a_step_per_column_stays_out_of_the_loop(step_shape, is_unfused):
    text = (
        lower_function(quantize_nearest, ((64, 256), "float32"), (step_shape, "float32"))
        .compile()
        .as_text()
    )
    assert (text.count(" fusion(") > 1) == is_unfused


@pytest.mark.parametrize("fn", [jt.floor, jt.ceil, jt.round])
def test_bit_operation_keeps_float16_vectorised(fn):
    assert "stablehlo.minimum" in lower_function(fn, ((64,), "float16")).as_text()
    assert (
        "stablehlo.minimum" not in lower_function(fn, ((64,), "float16"), platform="cuda").as_text()
    )


def assert_fma_is_prevented(fn, x, expected, platform="cpu"):
    """x86 contracts only a product with one user, so there the value alone would not fail."""
    assert_same_bits(export_for_platform(platform, fn)(x), expected)
    assert (
        f"dense<{2**31 - 2}>" in lower_function(fn, (x.shape, x.dtype), platform=platform).as_text()
    )


def test_product_is_rounded_before_a_target_subtracts_its_integer_part():
    codes = np.arange(256, dtype="uint8")
    expected = compute_expected("frac", codes * np.float32(0.1), target="A2")
    assert_fma_is_prevented(
        lambda x: jt.frac(x.astype("float32") * 0.1, target="A2"), codes, expected
    )


def test_product_is_rounded_before_stochastic_rounding_takes_its_fraction():
    # The products round to integers, which an FMA would see as having a fraction.
    codes, factor = np.resize(np.arange(128, 256, dtype="uint8"), 4096), np.float32(100_000.3)

    def cast_product(codes):
        x = codes.astype("float32") * factor
        return jt.cast(x, "int32", rounding="stochastic", key=jax.random.key(0))

    assert_fma_is_prevented(cast_product, codes, np.int32(codes * factor))


def test_fake_quantized_value_is_rounded_before_a_sum():
    x = make_random_array(4096)
    fn = functools.partial(jt.fake_quantize, dtype="int8", rounding="round")
    expected = compute_expected_values(x, 0.3, "round", "int8") - x
    assert_same_bits(export_for_platform("cuda", lambda x: fn(x, 0.3) - x)(x), expected)
    fn = functools.partial(jt.fake_quantize_blocks, format="int8", block_shape=64)
    assert_fma_is_prevented(lambda x: fn(x) - x, x, np.asarray(fn(x)) - x, "cuda")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn"])
def test_product_is_rounded_before_a_native_upcast(dtype):
    x, y = (make_random_array(2**14, dtype, seed) for seed in (0, 1))
    result = export_for_platform("cuda", lambda x, y: jt.floor(x * y))(x, y)
    assert_same_bits(result, compute_expected("floor", jax.jit(jnp.multiply)(x, y)))


@pytest.mark.parametrize(("platform", "by_rows"), [("cpu", True), ("cuda", False)])
def test_only_the_cpu_decides_a_count_by_rows(platform, by_rows):
    text = lower_function(
        functools.partial(jt.trunc, count=9), ((4, 8), "float32"), platform=platform
    )
    assert ("stablehlo.remainder" in text.as_text()) == by_rows


def test_constant_subnormal_step_is_not_flushed():
    codes, step = np.arange(-128, 128, dtype="int8"), np.float32(3e-40)
    values = jax.jit(lambda codes: jt.dequantize(codes, step))(codes)
    assert_same_bits(values, codes * step)
