"""No derivative passes silently through a float of 8 bits or fewer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_trunc as jt

pytestmark = pytest.mark.usefixtures("fast_compilation")

X = np.float32([1, 4, -3])
NARROW_DTYPES = ["float8_e4m3fn", "float8_e5m2fnuz", "float4_e2m1fn"]
fake_quantize = functools.partial(jt.fake_quantize, dtype="float4_e2m1fn", rounding="round")


def round_trip(x, dtype="float8_e4m3fn"):
    return jt.cast(x, dtype, rounding="round").astype("float32")


def apply_in_scan(fn):
    return lambda x: lax.scan(lambda carry, _: (fn(carry), None), x, length=1)[0]


WRAPPERS = {
    "eager": lambda fn: fn,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": apply_in_scan,
    "vmap": lambda fn: lambda x: jax.vmap(fn)(x[None])[0],
}


def compute_power_of_two(amax):
    return jt.cast(amax / 4, "float8_e8m0fnu", rounding="floor")


@pytest.mark.parametrize(
    ("wrapper", "compute_step"),
    [
        ("eager", compute_power_of_two),
        ("vmap", lambda amax: compute_power_of_two(amax).astype("float32")),
        ("jit", lambda amax: (amax / 5).astype("float8_e5m2")),
        ("checkpoint", lambda amax: jt.cast(amax / 5, "float8_e4m3fn", rounding="round")),
        ("scan", lambda amax: jt.cast(amax / 5, "float8_e4m3fn", rounding="round")),
    ],
)
def test_narrow_step_is_a_constant(wrapper, compute_step):
    fn = WRAPPERS[wrapper](lambda x: fake_quantize(x, compute_step(abs(x).max())))
    assert jax.grad(lambda x: fn(x).sum())(X).tolist() == [1, 1, 1]
    assert jax.jit(jax.jacfwd(fn))(X).tolist() == np.eye(3).tolist()


def test_narrow_step_is_a_constant_for_straight_through_codes():
    def compute_loss(x):
        step = jt.cast(abs(x).max() / 8, "float8_e4m3fn", rounding="round")
        return jt.quantize(x, step, dtype="float32", rounding="round", straight_through=True).sum()

    assert jax.grad(compute_loss)(X).tolist() == [2, 2, 2]


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
@pytest.mark.parametrize(
    "differentiate",
    [
        lambda fn: jax.vjp(fn, X)[1](np.float32([1e-4, 0.3, 1000])),
        lambda fn: jax.jvp(fn, (X,), (X,)),
        lambda fn: jax.jit(jax.jacfwd(fn))(X),
        lambda fn: jax.jit(jax.jacrev(apply_in_scan(fn)))(X),
        lambda fn: jax.hessian(lambda x: (fn(x) ** 2).sum())(X),
    ],
)
def test_using_the_derivative_of_a_narrow_cast_raises(dtype, differentiate):
    with pytest.raises(TypeError, match=rf"{dtype}.*fake_cast.*jax\.custom_vjp"):
        differentiate(functools.partial(round_trip, dtype=dtype))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_narrow_cast_under_stop_gradient_raises_nothing(wrapper):
    fn = WRAPPERS[wrapper](lambda x: x * lax.stop_gradient(round_trip(x)))
    assert jax.grad(lambda x: fn(x).sum())(X).tolist() == X.tolist()
    assert jax.jit(jax.hessian(lambda x: fn(x).sum()))(X).tolist() == np.zeros((3, 3)).tolist()


@pytest.mark.parametrize("wrapper", ["eager", "jit", "checkpoint"])
def test_narrow_cast_in_auxiliary_data_raises_nothing(wrapper):
    def compute_loss(x):
        _, codes = lax.scan(lambda carry, row: (carry, round_trip(row)), None, x)
        return (x * x).sum(), codes

    gradient, codes = jax.grad(WRAPPERS[wrapper](compute_loss), has_aux=True)(X)
    assert (gradient.tolist(), codes.tolist()) == ((2 * X).tolist(), X.tolist())


def test_narrow_cast_in_custom_vjp_raises_nothing():
    fn = jax.custom_vjp(lambda x: round_trip(x))
    fn.defvjp(lambda x: (round_trip(x), None), lambda _, cotangent: (round_trip(cotangent),))
    assert jax.grad(lambda x: (jax.jit(fn)(x) * 0.3).sum())(X).tolist() == [0.3125] * 3


def test_narrow_x_keeps_the_derivative_of_astype():
    x = X.astype("float8_e5m2")
    assert jax.grad(lambda x: round_trip(x).sum())(jnp.asarray(x)).tolist() == [1, 1, 1]


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
def test_straight_through_rejects_narrow_codes(dtype):
    with pytest.raises(TypeError, match="use fake_quantize"):
        jt.quantize(X, dtype=dtype, rounding="round", straight_through=True)
