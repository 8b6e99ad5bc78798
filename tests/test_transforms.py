"""Every operation and call form under JAX's transformations."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from support import (
    CALL_OPTIONS,
    LIBRARY_FUNCTIONS,
    TARGET_OPS,
    apply_all_casts,
    apply_all_ops,
    assert_all_ops_match,
    assert_same_bits,
    compute_expected,
    make_random_array,
)

import jax_trunc as jt

pytestmark = pytest.mark.usefixtures("fast_compilation")

X = make_random_array((2, 2, 150), "float16")


def map_with_scan(fn):
    return lambda x: jax.lax.scan(lambda _, row: (None, fn(row)), None, x)[1]


def run_checkified(fn, x):
    error, result = jax.jit(checkify.checkify(fn, errors=checkify.all_checks))(x)
    error.throw()
    return result


def run_without_jit(fn, x):
    with jax.disable_jit():
        return fn(x)


# Each maps a function of one row over X.
TRANSFORMS = {
    "nested vmap": lambda fn: jax.jit(jax.vmap(jax.vmap(fn)))(X),
    "scan": lambda fn: jax.jit(map_with_scan(map_with_scan(fn)))(X),
    "checkpoint": lambda fn: jax.jit(jax.vmap(jax.vmap(jax.checkpoint(fn))))(X),
    "checkify": lambda fn: run_checkified(jax.vmap(jax.vmap(fn)), X),
    "disable_jit": lambda fn: run_without_jit(jax.vmap(jax.vmap(fn)), X),
}


@pytest.mark.parametrize("form", CALL_OPTIONS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transform_preserves_values(transform, form):
    results = TRANSFORMS[transform](functools.partial(apply_all_ops, **CALL_OPTIONS[form]))
    for row in np.ndindex(X.shape[:2]):
        assert_all_ops_match(
            {op: np.asarray(y)[row] for op, y in results.items()}, X[row], **CALL_OPTIONS[form]
        )


@pytest.mark.parametrize("form", CALL_OPTIONS)
def test_eval_shape(form):
    shapes = jax.eval_shape(functools.partial(apply_all_ops, **CALL_OPTIONS[form]), X)
    chex.assert_trees_all_equal_shapes_and_dtypes(shapes, dict.fromkeys(shapes, X))


@pytest.mark.parametrize("form", CALL_OPTIONS)
@pytest.mark.parametrize("straight_through", [False, True])
def test_grad_jacfwd_and_hessian(form, straight_through):
    options, x = CALL_OPTIONS[form], make_random_array(150)
    ops = TARGET_OPS if "target" in options else LIBRARY_FUNCTIONS

    def compute_derivatives(x, op):
        extra = {} if op == "frac" else {"straight_through": straight_through}
        fn = functools.partial(LIBRARY_FUNCTIONS[op], **options, **extra)
        gradient = jax.grad(lambda x: jax.checkpoint(fn)(x).sum())(x)
        return gradient, jax.jacfwd(fn)(x), jax.hessian(lambda x: (fn(x) * x).sum())(x)

    results = jax.jit(lambda x: {op: compute_derivatives(x, op) for op in ops})(x)
    for op, (gradient, jacobian, hessian) in results.items():
        derivative = np.full(150, "dst" not in options, "float32")
        derivative[: options.get("count")] = straight_through or op == "frac"
        np.testing.assert_array_equal(gradient, derivative)
        np.testing.assert_array_equal(jacobian, np.diag(derivative))
        np.testing.assert_array_equal(hessian, 2 * np.diag(derivative))


def test_gradients_flow_to_the_operand_that_supplied_each_element():
    def compute_loss(x, dst, count):
        return jt.floor(x, count=count, dst=dst, straight_through=True).sum()

    to_x, to_dst = jax.grad(compute_loss, (0, 1))(
        make_random_array((2, 3)), make_random_array(3), jnp.int32(2)
    )
    np.testing.assert_array_equal(to_x, [[1, 1, 0], [0, 0, 0]])
    np.testing.assert_array_equal(to_dst, [1, 1, 2])
    np.testing.assert_array_equal(
        jax.grad(compute_loss, 1)(make_random_array((2, 3)), make_random_array(3), 2), [1, 1, 2]
    )


def test_straight_through_preserves_the_forward_bits():
    value, derivative = jax.value_and_grad(lambda x: jt.sign(x, straight_through=True))(
        jnp.bfloat16(300)
    )
    assert (float(value), float(derivative)) == (1, 1)


def test_python_scalar_is_differentiable():
    assert jax.grad(jt.trunc)(2.5) == 0
    assert jax.grad(lambda x: jt.trunc(x, count=0))(2.5) == 1


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("tmp_bytes", [None, 256])
def test_vmap_over_any_axis_with_a_count_and_dst_per_row(axis, tmp_bytes):
    rows = make_random_array((3, 10, 20))
    fills = make_random_array((3, 20), seed=1)
    counts = np.array([0, 77, 200])

    def call(x, count, dst):
        return jt.trunc(x, count=count, dst=dst, tmp_bytes=tmp_bytes)

    result = jax.vmap(call, (axis, 0, 1))(np.moveaxis(rows, 0, axis), jnp.asarray(counts), fills.T)
    expected = [compute_expected("trunc", *each) for each in zip(rows, counts, fills, strict=True)]
    assert_same_bits(result, np.stack(expected))


def test_nested_vmap_with_one_operand_batched_at_each_level():
    xs = make_random_array((2, 100))
    counts = jnp.array([5, 70, 99])
    fills = make_random_array(4, seed=1)

    def call(x, count, dst):
        return jt.round(x, count=count, dst=dst, tmp_bytes=256, target="310P")

    for axes in ((None, None, 0), (None, 0, None), (0, None, None)):
        call = jax.vmap(call, axes)
    result = np.asarray(jax.jit(call)(xs, counts, fills))
    for i, j, k in np.ndindex(2, 3, 4):
        expected = compute_expected("round", xs[i], int(counts[j]), fills[k], "310P")
        assert_same_bits(result[i, j, k], expected)


def test_vmap_over_scalars_with_a_count_each():
    result = jax.vmap(lambda x, n: jt.trunc(x, count=n))(jnp.array([1.5, 2.5]), jnp.array([0, 1]))
    np.testing.assert_array_equal(result, [1.5, 2])


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transform_preserves_casts(transform):
    call = functools.partial(apply_all_casts, step=np.float32(0.3), key=jax.random.key(0))
    results = jax.device_get(TRANSFORMS[transform](call))
    for row in np.ndindex(X.shape[:2]):
        jax.tree.map(assert_same_bits, [each[row] for each in results], call(X[row]))


def test_vmap_of_casts_over_steps_and_zero_points_alone():
    steps = np.float32([0.3, 2])
    call = functools.partial(apply_all_casts, X[0], key=jax.random.key(0))
    results = jax.device_get(jax.jit(jax.vmap(call))(steps))
    for row, step in enumerate(steps):
        jax.tree.map(assert_same_bits, [each[row] for each in results], call(step))
