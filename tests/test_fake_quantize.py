import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from support import assert_same_bits, compute_expected_values, make_random_array

import jax_trunc as jt
from jax_trunc.testing import bit_patterns

fake_quantize_nearest = functools.partial(jt.fake_quantize, dtype="int8", rounding="round")


@pytest.mark.parametrize("source", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize(
    ("dtype", "rounding"),
    [("int8", "round"), ("int32", "floor"), ("float32", "ceil"), ("float4_e2m1fn", "round")],
)
def test_values_equal_numpys_on_every_pattern(source, dtype, rounding):
    x = bit_patterns(source)[:: 17 if source == "float64" else 1]
    compute_dtype = "float64" if source == "float64" else "float32"
    dtype = compute_dtype if dtype == "float32" else dtype
    tiny = np.finfo(compute_dtype).smallest_normal
    with jax.enable_x64(source == "float64"):
        for step in np.array([0.37, -41, 0, tiny / 2, tiny / 1000, 3e30, np.inf], compute_dtype):
            values = jt.fake_quantize(x, step, dtype=dtype, rounding=rounding)
            assert_same_bits(values, compute_expected_values(x, step, rounding, dtype))


@pytest.mark.parametrize("dtype", ["uint8", "float8_e4m3fn"])
def test_fast_path_is_taken_only_for_ordinary_steps(dtype):
    x, max_finite = np.tile(bit_patterns("float32")[::64], (2, 1)), np.finfo("float32").max
    for other_step in (0.01, 2.0**-50, 2.0**-51, 1e-40, max_finite / 512, max_finite / 100):
        step = np.float32([[0.37], [other_step]])
        assert_same_bits(
            fake_quantize_nearest(x, step, dtype=dtype),
            compute_expected_values(x, step, "round", dtype),
        )


def test_fast_path_never_multiplies_by_a_reciprocal():
    def call(x):
        constant = jnp.full(64, ties[3])  # the first tie that the reciprocal rounds differently
        return [fake_quantize_nearest(each, 41.0, dtype="int16") for each in (x, constant)]

    ties = 41 * np.arange(0.5, 64, dtype="float32")
    values, from_constant = jax.jit(call)(ties)
    assert_same_bits(values, compute_expected_values(ties, np.float32(41), "round", "int16"))
    assert_same_bits(from_constant, np.full(64, values[3]))


def test_zero_point_shifts_the_range():
    values = fake_quantize_nearest(
        jnp.array([-9, -0.1, 0.8, 200, jnp.nan]), 0.5, dtype="uint8", zero_point=3
    )
    assert_same_bits(values, np.float32([-1.5, 0, 1, 126, np.nan]))


@pytest.mark.parametrize(
    ("x", "options", "x_gradient", "step_gradient"),
    [
        (6.8, {"bounds": (-8, 7)}, 1, 0.2),
        (7.4, {"bounds": (-8, 7)}, 1, -0.4),  # an end code that clipping left alone
        (7.6, {"bounds": (-8, 7)}, 0, 7),
        (9.0, {"bounds": (-8, 7)}, 0, 7),
        (-8.4, {"bounds": (-8, 7)}, 1, 0.4),
        (-np.inf, {"bounds": (-8, 7)}, 0, -8),
        (-3.2, {"dtype": "uint8", "zero_point": 3}, 1, 0.2),
        (-3.6, {"dtype": "uint8", "zero_point": 3}, 0, -3),
        (6.5, {"dtype": "float4_e2m1fn"}, 1, -0.5),
        (7.5, {"dtype": "float4_e2m1fn"}, 0, 6),
        (2.0**31, {"dtype": "int32"}, 0, 2**31),
        (2.0**24, {"dtype": "int32", "bounds": (0, 2**24)}, 1, 0),
        (2.0**24, {"dtype": "float32", "bounds": (0, 2**24)}, 1, 0),
        (2.0**24 + 4, {"dtype": "int32", "bounds": (0, 2**24 + 3)}, 0, 2**24 + 4),
        (np.nan, {}, 0, 0),
        (np.nan, {"dtype": "int32"}, 0, 0),
        (np.nan, {"dtype": "float32"}, 0, 0),
        (np.nan, {"dtype": "float8_e4m3fn"}, 0, 0),
        (np.inf, {"dtype": "float32"}, 0, 0),
    ],
)
def test_derivatives_are_those_of_learned_step_size_quantisation(
    x, options, x_gradient, step_gradient
):
    derivatives = jax.grad(functools.partial(fake_quantize_nearest, **options), (0, 1))(x, 1.0)
    assert derivatives == pytest.approx((x_gradient, step_gradient), abs=1e-6)


def test_derivative_with_respect_to_a_bfloat16_step_does_not_cancel():
    derivative = jax.grad(fake_quantize_nearest, 1)(jnp.bfloat16(1), jnp.bfloat16(0.012))
    assert float(derivative) == pytest.approx(83 - 1 / float(jnp.bfloat16(0.012)), abs=1e-3)


def test_derivatives_sum_over_a_row_and_are_finite_for_an_all_zero_one():
    x, step = make_random_array((3, 50)), np.float32([[0.25], [0], [0.01]])
    x[1] = 0
    x_gradient, step_gradient = jax.jit(
        jax.grad(lambda *both: fake_quantize_nearest(*both).sum(), (0, 1))
    )(x, step)
    quotient = x / np.where(step == 0, 1, step)
    codes = np.clip(np.rint(quotient), -128, 127)
    is_in_range = codes == np.rint(quotient)
    np.testing.assert_array_equal(x_gradient, is_in_range)
    np.testing.assert_allclose(
        step_gradient[:, 0], (codes - is_in_range * quotient).sum(1), rtol=1e-5
    )


def test_forward_and_second_derivatives():
    assert jax.jacfwd(fake_quantize_nearest, (0, 1))(1.25, 1.0) == (1, -0.25)
    assert jax.hessian(lambda x: jax.checkpoint(fake_quantize_nearest)(x, 1.0) ** 2)(1.25) == 2


def test_nan_element_does_not_reach_the_step_gradient():
    x = jnp.array([0.33, np.nan, 0.71])
    assert jax.grad(lambda step: fake_quantize_nearest(x, step)[::2].sum())(0.1) == pytest.approx(
        -0.4, abs=1e-5
    )
    for step in (np.inf, np.nan):  # both make every element NaN
        assert jax.grad(fake_quantize_nearest, (0, 1))(1.0, step) == (0, 0)


def test_wide_zero_points_are_subtracted_exactly():
    options = {"dtype": "int32", "zero_point": 2**30 + 1, "bounds": (2**30, 2**30 + 15)}
    assert fake_quantize_nearest(jnp.array([5.0, 100, -3]), 1, **options).tolist() == [5, 14, -1]
    traced = jax.jit(
        lambda zero: fake_quantize_nearest(jnp.array([0.0, 2]), 1, dtype="uint32", zero_point=zero)
    )
    assert traced(-5).tolist() == [0, 2]


def test_product_of_finite_factors_saturates():
    x = jnp.array([65504, 1], "float16")
    assert fake_quantize_nearest(x, x.max() / 127).tolist() == [65504, 0]
    max_finite = np.finfo("float32").max
    assert fake_quantize_nearest(-max_finite, max_finite / 1.6) == -max_finite


@pytest.mark.parametrize("dtype", ["float8_e3m4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
@pytest.mark.parametrize("source", ["float32", "float64"])
def test_subnormal_products_are_rounded_once(dtype, source):
    rng, min_normal = np.random.default_rng(0), np.finfo(source).smallest_normal
    codes = bit_patterns(dtype).astype(source)
    codes = rng.choice(codes[np.isfinite(codes) & (codes != 0)], 200_000)
    x = (rng.uniform(-2, 2, len(codes)) * 2.0 ** -rng.integers(0, 26, len(codes))).astype(source)
    x *= min_normal
    step = x / codes
    with jax.enable_x64(source == "float64"):
        assert_same_bits(
            fake_quantize_nearest(x, step, dtype=dtype),
            compute_expected_values(x, step, "round", dtype),
        )


@pytest.mark.parametrize("dtype", ["int4", "uint8", "int16", "int32", "uint32", "float32"])
def test_values_equal_dequantized_codes_for_random_zero_points_and_bounds(dtype):
    rng = np.random.default_rng(0)
    info = None if dtype == "float32" else ml_dtypes.iinfo(dtype)
    low, high = (info.min, info.max) if info else (-(2**24), 2**24)
    exponents = rng.integers(0, 33, (2, 20_000))
    zero_point = np.int32(rng.integers(-(2**31), 2**31, 20_000) >> exponents[0])
    x = np.float32(rng.standard_normal(20_000) * 2.0 ** exponents[1])
    x[::2] = -0.75 * zero_point[::2]
    for bounds in (None, (0, 7), tuple(sorted(rng.integers(low, high, 2).tolist()))):
        options = {"dtype": dtype, "rounding": "floor", "bounds": bounds}

        def apply_all(zero_point, options=options):
            codes = jt.quantize(x, 0.75, zero_point=zero_point, **options)
            values = jt.fake_quantize(x, 0.75, zero_point=zero_point, **options)
            return codes, values, jt.dequantize(codes, 0.75, zero_point=zero_point)

        codes, values, dequantized = jax.jit(apply_all)(zero_point)
        assert_same_bits(dequantized, values)
        zero = np.clip(zero_point.astype("int64"), low, high)
        assert_same_bits(values, np.float32(np.float64(codes) - zero) * np.float32(0.75))
        if info:
            unclipped = np.floor(x / np.float32(0.75)).astype("int64") + zero
            np.testing.assert_array_equal(
                np.int64(codes), np.clip(unclipped, *bounds or (low, high))
            )


@pytest.mark.parametrize("source", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("dtype", ["int8", "int32", "float8_e5m2", "float4_e2m1fn"])
def test_finite_inputs_return_finite_values_and_gradients(source, dtype):
    rng, x = np.random.default_rng(0), bit_patterns(source)
    with np.errstate(invalid="ignore"):
        x = x[np.isfinite(x)]
    step, cotangent = np.float32(rng.permutation(x)), rng.uniform(-1e3, 1e3, len(x)).astype(source)

    @jax.jit
    def differentiate(x, step):
        values, vjp = jax.vjp(functools.partial(fake_quantize_nearest, dtype=dtype), x, step)
        return values, *vjp(cotangent)

    assert all(np.isfinite(result).all() for result in differentiate(x, step))
