"""Values on the host are not changed before they are rounded, with x64 off."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import LIBRARY_FUNCTIONS, assert_same_bits

import jax_trunc as jt
from jax_trunc import lowering
from jax_trunc.testing import reference

pytestmark = pytest.mark.usefixtures("fast_compilation")

ALMOST_ONE = 0.99999999999
X = np.array([ALMOST_ONE, -1 - 1e-12, 2.5 + 1e-12, -1e-300, 1e-40, 2**30 + 0.25, -3, np.nan])
CODE = functools.partial(jt.quantize, dtype="int32", rounding="floor")


@pytest.mark.parametrize("op", LIBRARY_FUNCTIONS)
def test_only_the_result_is_narrowed(op):
    expected = reference("trunc" if op == "frac" else "round", reference(op, X), to="float32")
    expected[5] = 2**30 + 128 if op == "ceil" else expected[5]
    assert_same_bits(LIBRARY_FUNCTIONS[op](X), expected)
    assert_same_bits(jax.jit(lambda: LIBRARY_FUNCTIONS[op](X, tmp_bytes=1024))(), expected)
    counted = jax.jit(lambda count: LIBRARY_FUNCTIONS[op](X, count=count))(3)
    assert_same_bits(counted, np.append(expected[:3], X[3:].astype("float32")))


@pytest.mark.parametrize(
    "x", [ALMOST_ONE, np.float64(ALMOST_ONE), [ALMOST_ONE], np.ones(1) - 1e-11]
)
def test_each_way_to_write_a_float64(x):
    assert jt.floor(x) == jt.floor(x, target="A2") == 0
    assert CODE(x) == 0
    assert jt.cast(x, "float32", rounding="floor") < 1


def test_target_specific_values_still_apply():
    assert_same_bits(jt.ceil(np.array([-0.1, 1e10 + 1]), target="310P"), np.float32([0, 2**31]))


def test_dst_fills_and_accepts_gradients():
    gradient = jax.grad(lambda dst: jt.floor(X[:3], count=1, dst=dst).sum())(jnp.zeros(3))
    assert gradient.tolist() == [0, 1, 1]
    assert jt.floor(X[:2], count=1, dst=np.float64(0.5)).tolist() == [0, 0.5]


def test_64_bit_integers():
    assert jt.sign(np.array([2**32, -(2**40)])).tolist() == [1, -1]
    assert jt.sign(2**32) == 1
    assert CODE(1e10, np.int64(10**10)) == CODE(np.float32(1e10), np.array([10**10])) == 1


def test_float64_is_divided_in_float64():
    x = np.array([4500000.26])
    assert CODE(x, 0.1) == jax.jit(lambda: CODE(x, 0.1))() == 45000002


def test_other_operands_may_be_traced():
    x, steps = np.array([ALMOST_ONE, 2 * ALMOST_ONE]), jnp.array([1.0, 0.5])
    assert jax.vmap(jax.jit(lambda step: CODE(x, step)))(steps).tolist() == [[0, 1], [1, 3]]

    @jax.jit
    def compute_loss(step):
        return jt.fake_quantize(x, step, dtype="int8", rounding="floor").sum()

    value, derivative = jax.value_and_grad(compute_loss)(1.0)
    assert (value, value.dtype) == (1, "float32")
    assert derivative == pytest.approx(-2)


@pytest.mark.parametrize(
    "call",
    [
        lambda: jt.trunc(np.array([2**32])),
        lambda: jt.trunc(2**32),
        lambda: jt.floor(1e300),
        lambda: jt.sign(np.array([1, 2**32]), count=1),
        lambda: jt.trunc(jnp.ones(2, "int32"), count=1, dst=np.int64(2**32 + 7)),
        lambda: jt.trunc(jnp.ones(2), count=1, dst=np.array([0, 1e300])),
        lambda: jt.ceil(3.4028235e38),
        lambda: jt.fake_quantize(np.array([1e300]), 1e298, dtype="int8", rounding="round"),
        lambda: jax.jit(lambda: jt.fake_quantize(1e300, 1e298, dtype="int8", rounding="round"))(),
        lambda: jax.jit(lambda s: jt.fake_quantize(1e39, s, dtype="int8", rounding="round"))(1e37),
        lambda: jt.quantize(1.0, 1e-100, dtype="float32", rounding="floor"),
        lambda: jt.apply_updates(jnp.bfloat16(1), 1e39, key=jax.random.key(0)),
        lambda: lowering.floor(np.float64(ALMOST_ONE)),
    ],
)
def test_what_32_bits_cannot_represent_is_rejected(call):
    with pytest.raises(ValueError, match="jax_enable_x64"):
        call()


@pytest.mark.parametrize("tree", [{"a": jnp.ones(2)}, [jnp.ones(2), jnp.ones(2)], None])
def test_pytree_error_names_tree_map(tree):
    for call in (jt.floor, jax.jit(jt.floor), CODE, lambda x: jt.cast(x, "int8", rounding="round")):
        with pytest.raises(TypeError, match=r"x must be an array.*cast_tree or jax\.tree\.map"):
            call(tree)


@pytest.mark.parametrize(
    ("op", "x", "expected"),
    [
        ("floor", 16777219.5, 16777218),
        ("ceil", 16777216.5, 16777218),
        ("floor", 1700000100.5, 1700000000),
        ("trunc", -16777219.5, -16777218),
        ("round", 16777217.25, 16777218),
        ("round", 16777218.75, 16777218),
        ("round_away", 16777216.75, 16777216),
        ("frac", ALMOST_ONE, 1 - 2.0**-24),
    ],
)
def test_result_is_narrowed_once_in_the_direction_of_the_operation(op, x, expected):
    assert LIBRARY_FUNCTIONS[op](np.array([x])).tolist() == [expected]
    assert float(LIBRARY_FUNCTIONS[op](x)) == expected
    if op != "frac":
        assert jt.quantize(np.array([x]), dtype="float32", rounding=op).tolist() == [expected]


def test_range_inequalities_hold_for_random_float64_values():
    rng = np.random.default_rng(0)
    x = rng.standard_normal(100_000) * 2.0 ** rng.integers(-160, 120, 100_000)
    x = np.concatenate([x, np.nextafter(np.rint(x), 0), np.nextafter(np.rint(x), x * 2)])
    results = {op: np.asarray(fn(x), "float64") for op, fn in LIBRARY_FUNCTIONS.items()}
    assert np.all((results["floor"] <= x) & (x <= results["ceil"]))
    assert np.all(abs(results["trunc"]) <= abs(x))
    assert np.all(abs(results["frac"]) < 1)
    for op in ("trunc", "floor", "ceil", "round", "round_away"):
        assert_same_bits(jt.quantize(x, dtype="float32", rounding=op), np.float32(results[op]))
        assert_same_bits(results[op], np.trunc(results[op]))


def test_clipping_keeps_a_huge_host_value_in_range():
    assert jt.fake_quantize(1e300, 1.0, dtype="int8", rounding="round") == 127


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda v: jt.fake_quantize_blocks(X[:2], "nvfp4", tensor_scale=v).sum(), 0),
        (lambda v: jt.dequantize_blocks(jt.quantize_blocks(X[:2], "nvfp4", tensor_scale=v))[0], 0),
        (
            lambda v: jt.dequantize_blocks(jt.QuantizedArray([2], [56], "nvfp4", tensor_scale=v))[
                0
            ],
            1,
        ),
        (lambda v: jt.fake_cast(v, "bfloat16", rounding="round"), 1),
        (lambda v: jt.fake_quantize(v, v, dtype="int8", rounding="round"), 1),
        (lambda v: jt.quantize(2.0, v, dtype="f4", rounding="round", straight_through=True), -8),
        (lambda v: jt.dequantize(v, v), 1),
        (lambda v: jt.floor(v, count=0, dst=v), 1),
        (lambda v: jt.apply_updates(v, v, key=jax.random.key(0)), 2),
        (lambda v: jt.cast_tree(v, "float32", rounding="floor"), 1),
    ],
)
def test_eager_gradient_with_respect_to_a_python_scalar(fn, expected):
    assert jax.grad(fn)(0.5) == expected


def test_largest_float32_and_a_zero_step_are_not_overflows():
    limit = float(np.finfo("float32").max)
    codes = jt.quantize(np.array([limit, 1]), np.array([1.0, 0]), dtype="f4", rounding="floor")
    assert codes.tolist() == [limit, np.inf]
