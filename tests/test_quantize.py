import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.experimental import checkify
from support import CAST_ROUNDINGS, assert_same_bits, compute_expected_codes, make_random_array

import jax_trunc as jt
from jax_trunc.lowering.formats.dtypes import FLOAT_DTYPES
from jax_trunc.testing import bit_patterns


def apply_all_roundings(x, step, dtype):
    return {name: jt.quantize(x, step, dtype=dtype, rounding=name) for name in CAST_ROUNDINGS}


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_codes_equal_numpys_on_every_pattern(dtype):
    x = bit_patterns(dtype)[:: 17 if dtype == np.float64 else 1]
    compute_dtype = np.dtype("float64" if dtype == np.float64 else "float32")
    info = np.finfo(compute_dtype)
    call = jax.jit(functools.partial(apply_all_roundings, dtype=compute_dtype))
    tiny = [info.smallest_subnormal, -1234 * info.smallest_subnormal, 3 * info.smallest_normal]
    prescaled_steps = [2.0**-power * delta for power in (50, 108) for delta in (0.99, 1)]
    with jax.enable_x64(dtype == np.float64):
        for step in np.array(
            [0.37, -41, info.max, 0, -0.0, np.inf, np.nan, *tiny, *prescaled_steps], compute_dtype
        ):
            for rounding, codes in call(x, step).items():
                assert_same_bits(
                    codes, compute_expected_codes(x, step, rounding, compute_dtype.name)
                )


@pytest.mark.parametrize("dtype", ["float32", "int8", "float8_e5m2fnuz", "float4_e2m1fn"])
def test_any_pattern_may_be_a_step(dtype):
    x = bit_patterns("float32")
    nearby = np.roll(x, 192 * 3 + 5)  # a few binades away
    for step in (nearby, np.random.default_rng(0).permutation(x)):
        for rounding, codes in jax.jit(apply_all_roundings, static_argnums=2)(
            x, step, dtype
        ).items():
            assert_same_bits(codes, compute_expected_codes(x, step, rounding, dtype))


@pytest.mark.parametrize("dtype", ["float8_e8m0fnu", "bfloat16", "float8_e4m3fn", "int8"])
def test_every_value_of_a_narrow_step(dtype):
    step = np.arange(256, dtype="uint8").view(dtype) if dtype != "bfloat16" else bit_patterns(dtype)
    x = np.array([[5 * 2.0**-127], [-41], [3e37]], "float32")
    codes = jt.quantize(x, step[None], dtype="float32", rounding="floor")
    assert_same_bits(codes, compute_expected_codes(x, step, "floor", "float32"))


def test_tiny_steps_return_correct_codes():
    x = np.array([1e-36, -5e-37, 2e-37, 2e-38], "float32")
    codes = jt.quantize(x, jnp.asarray(x[:1] / 127), dtype="int8", rounding="round")
    assert codes.tolist() == [127, -63, 25, 3]
    assert jt.quantize(np.float32(5 * 2.0**-127), 2.0**-127, dtype="int8", rounding="floor") == 5


def test_tiny_steps_in_float64(x64):
    call = functools.partial(jt.quantize, dtype="int32", rounding="round")
    assert call(jnp.array([1e-310, 5e-310]), 1e-310).tolist() == [1, 5]
    assert call(jnp.array(5e-324), 3e-308) == 0
    assert call(jnp.array(2.0**-140), jnp.asarray(np.float32(2.0**-142))) == 4
    assert call(jnp.asarray(np.float32(2.0**-140)), jnp.array(2.0**-142)) == 4


@pytest.mark.parametrize(
    ("dtype", "bounds", "zero"),
    [
        ("uint8", None, 3),
        ("int8", (-127, 127), -5),
        ("int8", (-4, 3), 1),
        ("uint2", None, 1),
        ("int32", None, -(2**31)),
        ("int32", (-(2**30) - 1, 2**30 + 1), 2**24 + 1),
        ("uint32", None, 2**31 + 1),
        ("int64", None, 2**62 + 1),
        ("uint64", (5, 2**64 - 3), 2**63 + 1),
    ],
)
def test_zero_point_and_bounds_equal_pythons_integers(dtype, bounds, zero):
    x = bit_patterns("float32")[::7]
    low, high = bounds or (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)
    rounded = np.nan_to_num(compute_expected_codes(x, 0.5, "round", "float32")).tolist()
    expected = [min(max(int(value) + zero, low), high) for value in rounded]
    call = functools.partial(jt.quantize, x, 0.5, dtype=dtype, rounding="round", bounds=bounds)
    with jax.enable_x64("64" in dtype):
        assert call(zero_point=zero).tolist() == expected
        assert jax.jit(call)(zero_point=np.array(zero, dtype)).tolist() == expected


def test_worked_examples():
    assert jt.quantize(-2.0, 0.5, dtype="uint8", rounding="round", zero_point=3) == 0
    assert jt.quantize(-200.0, dtype="int8", rounding="round", bounds=(-127, 127)) == -127
    x, options = jnp.array([-9, 0.4, 9, jnp.nan]), {"zero_point": 1, "bounds": (-4, 3)}
    codes = jt.quantize(x, dtype="float32", rounding="round", **options)
    np.testing.assert_array_equal(codes, [-4, 1, 3, np.nan])


def test_traced_zero_point_is_clamped_to_the_dtype_but_not_to_the_bounds():
    call = jax.jit(functools.partial(jt.quantize, dtype="uint8", rounding="round"))
    assert call(jnp.array([30.0, 40.0]), zero_point=-37).tolist() == [30, 40]
    bounded = jax.jit(functools.partial(call.__wrapped__, bounds=(50, 60)))
    assert bounded(jnp.array([30.0, 40.0]), zero_point=13).tolist() == [50, 53]


@pytest.mark.parametrize("bits", [2, 4, 8, 16, 32, 64])
@pytest.mark.parametrize("kind", ["int", "uint"])
def test_integer_codes_saturate_and_send_nan_to_zero(kind, bits):
    dtype = f"{kind}{bits}"
    for source in ("float32", "float64"):
        with jax.enable_x64(bits == 64 or source == "float64"), np.errstate(invalid="ignore"):
            x = bit_patterns("float32").astype(source)
            codes = jt.quantize(x, dtype=dtype, rounding="round")
            assert_same_bits(codes, compute_expected_codes(x, 1, "round", dtype))


MULTIPLES = np.arange(1, 4100, dtype="float32") * 41
quantize_floor = functools.partial(jt.quantize, dtype="int32", rounding="floor")


@pytest.mark.parametrize(
    "call",
    [
        lambda: quantize_floor(MULTIPLES, 41),
        lambda: jax.jit(lambda x: quantize_floor(x, 41))(MULTIPLES),
        lambda: jax.jit(quantize_floor)(MULTIPLES, 41.0),
        lambda: jax.jit(lambda step: quantize_floor(MULTIPLES, step))(41),
        lambda: jax.jit(lambda: quantize_floor(MULTIPLES, 41.0))(),
        lambda: jax.jit(lambda: quantize_floor(jnp.arange(1.0, 4100.0) * 41, 41.0))(),
        lambda: jax.jit(lambda: quantize_floor(jnp.full(4099, 41.0), 41.0).cumsum())(),
        lambda: jax.jit(lambda step: quantize_floor(jnp.full(4099, 41.0), step).cumsum())(41.0),
        lambda: jax.jit(lambda x: quantize_floor(jnp.full(4099, x), 41.0).cumsum())(41.0),
        lambda: jax.jit(lambda x: quantize_floor(jnp.broadcast_to(x, (6, 4099)), 41))(
            MULTIPLES
        ).min(0),
        lambda: jax.jit(lambda x: quantize_floor(x, 41))(41.0) * np.arange(1, 4100, dtype="int32"),
        lambda: jax.jit(jax.vmap(quantize_floor, (0, None)))(MULTIPLES, 41.0),
    ],
)
def test_division_is_never_a_multiplication_by_a_reciprocal(call):
    np.testing.assert_array_equal(call(), np.arange(1, 4100))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(), (6, 40), (6, 1), (2, 3, 5)])
def test_constant_is_divided_too(shape, dtype):
    def call(step):
        x = jnp.full(shape, value, dtype)
        return [
            quantize_floor(x, each)
            for each in (step, x.max(), x, np.full(shape[-1:], value, dtype))
        ]

    value = 49.0 if dtype == "float64" else 41.0  # the product with its reciprocal is under one
    with jax.enable_x64(dtype == "float64"):
        for codes in (*jax.jit(lambda: call(value))(), *jax.jit(call)(value)):
            np.testing.assert_array_equal(codes, np.ones(shape))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_per_channel_codes_with_a_fused_scale(dtype):
    weights = make_random_array((64, 256), dtype)
    weights[3] = 0

    def scale_of(w):
        return jnp.abs(w).max(axis=1, keepdims=True) / 127

    codes = jax.jit(lambda w: jt.quantize(w, scale_of(w), dtype="int8", rounding="round"))(weights)
    scale = np.asarray(jax.jit(scale_of)(weights))
    assert_same_bits(codes, compute_expected_codes(weights, scale, "round", "int8"))
    assert not codes[3].any()


def test_x_and_step_broadcast_against_each_other_also_under_vmap():
    x, steps = make_random_array((3, 5)), make_random_array((4, 1, 1), seed=1)
    expected = compute_expected_codes(x, steps, "floor", "int32")
    assert_same_bits(quantize_floor(x, steps), expected)
    assert_same_bits(jax.vmap(quantize_floor, (None, 0))(x, steps.ravel()), expected)
    assert_same_bits(jax.vmap(quantize_floor, (1, None), -1)(x, steps[..., 0]), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_straight_through_has_the_derivatives_of_the_quotient(dtype):
    x, step = make_random_array((3, 4), dtype), np.array([[0.5], [2], [-4]], "float32")

    def compute_derivatives(fn):
        loss = jax.grad(lambda x, step: fn(x, step).sum(), (0, 1))
        return jax.jit(lambda *args: (loss(*args), jax.jacfwd(loss, 1)(*args)))(x, step)

    actual_fn = compute_derivatives(
        functools.partial(jt.quantize, dtype="float32", rounding="trunc", straight_through=True)
    )
    plain = compute_derivatives(lambda x, step: x.astype("float32") / step)
    for actual, expected in zip(jax.tree.leaves(actual_fn), jax.tree.leaves(plain), strict=True):
        np.testing.assert_allclose(actual.astype("float32"), expected.astype("float32"), rtol=1e-5)


def test_quantize_works_under_scan_checkify_and_disable_jit():
    x = make_random_array((3, 5))
    expected = compute_expected_codes(x, 0.0, "floor", "int32")
    assert_same_bits(jax.lax.map(lambda row: quantize_floor(row, 0.0), x), expected)
    error, codes = checkify.checkify(quantize_floor, errors=checkify.all_checks)(x, 0.0)
    assert error.get() is None
    assert_same_bits(codes, expected)
    with jax.disable_jit():
        assert_same_bits(quantize_floor(x, 0.0), expected)


def test_derivative_is_zero_by_default():
    assert jax.grad(lambda x: jt.quantize(x, 0.5, dtype="float32", rounding="trunc"))(1.3) == 0
    assert jax.grad(lambda x: quantize_floor(x).astype("float32") * x)(2.5) == 2
    assert jax.grad(lambda x: quantize_floor(x, dtype=float, straight_through=True))(2.5) == 1


def compute_codes_and_gradients(x, step, **options):
    call = functools.partial(jt.quantize, rounding="round", straight_through=True, **options)
    codes, vjp = jax.vjp(call, x, step)
    return codes, *vjp(jnp.ones_like(codes))


def test_all_zero_channel_has_zero_codes_and_finite_derivatives():
    x, step = jnp.array([[0.0, 0.0], [1.0, -2.0]]), jnp.array([[0.0], [0.5]])
    codes, x_gradient, step_gradient = compute_codes_and_gradients(x, step, dtype="float32")
    assert (codes.tolist(), x_gradient.tolist()) == ([[0, 0], [2, -4]], [[0, 0], [2, 2]])
    assert step_gradient.tolist() == [[0], [4]]


def test_smallest_mx_scale_has_its_true_derivative():
    _, x_gradient, step_gradient = compute_codes_and_gradients(
        jnp.zeros(2), np.float32(2.0**-127), dtype="float32"
    )
    assert (x_gradient.tolist(), step_gradient) == ([2.0**127] * 2, 0)


def test_straight_through_has_no_derivative_where_the_code_was_clipped():
    options = {"dtype": "float32", "bounds": (-6, 6)}
    _, x_gradient, step_gradient = compute_codes_and_gradients(
        jnp.array([3.125, 4, -np.inf]), 0.5, **options
    )
    assert (x_gradient.tolist(), step_gradient) == ([2, 0, 0], -12.5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rounding": "nearest"}, ValueError, "unknown rounding 'nearest'.*round_away"),
        ({"step": np.ones(3, "float32")}, ValueError, r"step of shape \(3,\) does not broadcast"),
        ({"step": 1e-50}, ValueError, "float32 cannot represent step, 1e-50"),
        ({"rounding": "sign"}, ValueError, "unknown rounding 'sign'"),
        ({"rounding": "stochastic"}, ValueError, "needs a key"),
        ({"rounding": "stochastic", "key": 0}, TypeError, "key must be a JAX PRNG key"),
        ({"rounding": "stochastic", "key": np.zeros((3, 2), "uint32")}, ValueError, "one key"),
        ({"key": np.zeros(2, "uint32")}, ValueError, "key is only valid with"),
        ({"bounds": (3, -4)}, ValueError, "bounds .* are reversed"),
        ({"bounds": (0, 255)}, ValueError, "bounds .* within int8"),
        ({"bounds": (0.5, 3)}, TypeError, "bounds must be two static integers"),
        ({"zero_point": 1.0}, TypeError, "zero_point must be an integer"),
        ({"zero_point": 128}, ValueError, "zero_point must lie within"),
        ({"zero_point": np.int64(2**32)}, ValueError, "zero_point must lie within"),
        ({"zero_point": jnp.array([4]), "bounds": (-4, 3)}, ValueError, "zero_point must lie"),
        ({"zero_point": np.zeros(3, "int8")}, ValueError, "zero_point of shape"),
        ({"dtype": "float8_e4m3fn", "zero_point": 0}, ValueError, "omit zero_point"),
        ({"dtype": "float4_e2m1fn", "bounds": (0, 1)}, ValueError, "omit bounds"),
        ({"dtype": "float8_e8m0fnu"}, TypeError, "codes cannot have dtype"),
        ({"x": np.ones(4, "float6_e2m3fn")}, TypeError, "dtype float6_e2m3fn; convert x"),
        ({"step": 1j}, TypeError, "step must be a float or an integer"),
        ({"x": np.ones(4, "int32")}, TypeError, "dtype int32; convert x"),
        ({"dtype": "bfloat16"}, TypeError, "codes cannot have dtype bfloat16"),
        ({"dtype": "bool"}, TypeError, "codes cannot have dtype bool"),
        ({"dtype": "int64"}, TypeError, "jax_enable_x64"),
        ({"straight_through": True}, TypeError, "int8 codes have no derivative"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        jt.quantize(**{"x": np.ones(4, "float32"), "dtype": "int8", "rounding": "round"} | options)


def test_rounding_must_be_stated():
    with pytest.raises(TypeError, match="rounding"):
        jt.quantize(1.5, dtype="int8")
