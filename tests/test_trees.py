"""`cast_tree` and `apply_updates`."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    assert_same_bits,
    export_for_platform,
    find_collectives,
    make_random_array,
    shard_array,
)

import jax_trunc as jt
from jax_trunc.testing import bit_patterns

pytestmark = pytest.mark.usefixtures("fast_compilation")

KEY = jax.random.key(0)


def test_floating_leaves_are_cast_and_others_are_unchanged():
    x = make_random_array(8)
    tree = {
        "w": [x, x.astype("float16")],
        "host": 0.99999999999,
        "others": [3, "name", None, KEY, np.arange(2)],
    }
    result = jt.cast_tree(tree, "float8_e4m3fn", rounding="floor")
    for leaf, original in zip(result["w"], tree["w"], strict=True):
        assert_same_bits(leaf, jt.cast(original, "float8_e4m3fn", rounding="floor"))
    assert float(result["host"]) == 0.9375
    assert all(a is b for a, b in zip(result["others"], tree["others"], strict=True))


def test_each_leaf_and_key_gets_independent_random_bits():
    def sample(key):
        return jt.cast_tree([jnp.full(2**15, 0.5)] * 6, "int8", rounding="stochastic", key=key)

    jax.tree.map(assert_same_bits, jax.jit(sample)(KEY), sample(KEY))
    spectra = [
        np.fft.rfft(2.0 * np.asarray(leaf) - 1) for leaf in sample(KEY) + sample(jax.random.key(1))
    ]
    for first, second in itertools.combinations(spectra, 2):
        assert np.abs(np.fft.irfft(first * second.conj())).max() < 6.5 * 2**7.5  # at every shift


def test_other_leaves_are_updated_as_in_optax():
    params = {"w": make_random_array(4), "count": jnp.int32(3), "frozen": None}
    updates = {"w": make_random_array(4, seed=1), "count": jnp.int32(1), "frozen": None}
    chex.assert_trees_all_equal(
        jt.apply_updates(params, updates, key=KEY), optax.apply_updates(params, updates)
    )
    with pytest.raises(TypeError, match="updates has None"):
        jt.apply_updates(params, updates | {"w": None}, key=KEY)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
def test_small_updates_are_kept_on_average_and_zero_changes_nothing(dtype):
    params = [jnp.ones(2**16, dtype), make_random_array(2**16, dtype)]
    update = float(jnp.finfo(dtype).eps) / 8
    updated = jt.apply_updates(params, [jnp.full(2**16, update), jnp.zeros(2**16)], key=KEY)
    assert np.float64(updated[0]).mean() - 1 == pytest.approx(update, rel=0.06)
    np.testing.assert_array_equal(np.float32(updated[1]), np.float32(params[1]), strict=True)
    chex.assert_type(updated, dtype)


def test_leaves_keep_their_sharding(mesh):
    x = make_random_array((8, 16), "bfloat16")
    params = [shard_array(x, mesh, "a", "b"), shard_array(x, mesh, None, "a")]

    def step(params):
        return jt.apply_updates(params, params, key=KEY), jt.cast_tree(
            params, "float8_e5m2", rounding="stochastic", key=KEY
        )

    compiled = jax.jit(step).lower(params).compile()
    assert not find_collectives(compiled)
    for results in (*compiled(params), *step(params)):
        assert all(
            a.sharding.is_equivalent_to(b.sharding, 2) for a, b in zip(results, params, strict=True)
        )


def test_quantized_array_is_not_cast():
    quantized = jt.quantize_blocks(make_random_array(8) * 1e-7, "int8", block_shape=8)
    assert jt.cast_tree([quantized], "float16", rounding="round")[0] is quantized


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_fused_update_is_rounded_to_its_dtype_first(dtype, full_optimization):
    params, gradients = make_random_array(2**16, "bfloat16"), make_random_array(2**16, dtype, 1)

    def step(params, gradients):
        return jt.apply_updates(params, -1.1 * gradients, key=KEY)

    gradients = jnp.asarray(gradients).at[::2].set((params[::2] / 1.1).astype(dtype))
    assert_same_bits(jax.jit(step)(params, gradients), step(params, gradients))


@pytest.mark.parametrize(
    ("dtype", "overflow"), [("float8_e5m2", np.inf), ("float8_e4m3fn", np.nan)]
)
def test_only_a_finite_sum_saturates(dtype, overflow):
    updates, limit = np.float32([np.inf, -np.inf, np.nan, 1e9, -3e38]), float(jnp.finfo(dtype).max)
    expected = np.array([overflow, -overflow, np.nan, limit, -limit], dtype)
    assert_same_bits(jt.apply_updates(jnp.ones(5, dtype), updates, key=KEY), expected)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_sum_is_numpys_subnormals_included(platform, full_optimization):
    rng, params = np.random.default_rng(0), np.tile(bit_patterns("bfloat16"), 2)
    with np.errstate(all="ignore"):
        updates = np.float32(params) * np.float32(rng.uniform(-2, 0, len(params)))
        updates[::3] = rng.choice(bit_patterns("float32"), len(updates[::3]))
        params[0], updates[0], updates[2**15] = 3.159e-38, -4.59e-39, -0.0
        total = np.float32(params) + updates
    actual = export_for_platform(platform, lambda *args: jt.apply_updates(*args, key=KEY))
    expected = jt.cast_tree(total, "bfloat16", rounding="stochastic", key=KEY)
    assert_same_bits(actual(params, updates), expected)
    assert float(np.asarray(expected)[0]) == pytest.approx(2.7e-38, rel=0.01, abs=0)


def test_replicated_parameter_stays_replicated(mesh):
    params = [shard_array(make_random_array((8, 16), each), mesh) for each in ("bfloat16", "f4")]
    updates = [shard_array(param, mesh, "a", "b") for param in params]
    for fn in (jt.apply_updates, jax.jit(jt.apply_updates)):
        assert all(leaf.is_fully_replicated for leaf in fn(params, updates, key=KEY))


def test_eager_calls_transfer_nothing():
    tree = [jnp.ones(3, "bfloat16"), jnp.ones(3)]
    with jax.transfer_guard("disallow"):
        results = jt.apply_updates(tree, tree, key=KEY)
        results = jt.cast_tree(results, "int8", rounding="stochastic", key=KEY)
    np.testing.assert_array_equal(results, np.full((2, 3), 2))


def test_sum_has_its_derivative_and_can_be_mapped():
    def total(param, update):
        return jt.apply_updates(param, update, key=KEY).sum(dtype="float32")

    for dtype in ("bfloat16", "float32"):
        mapped = jax.vmap(jax.grad(total, (0, 1)), (None, 0))
        by_param, by_update = jax.jit(mapped)(jnp.ones(3, dtype), jnp.ones(2))
        assert (by_param.tolist(), by_update.tolist()) == ([[1] * 3] * 2, [3, 3])


def test_cast_tree_follows_saturate():
    results = [jt.cast_tree([1e6], "float16", rounding="round", saturate=s) for s in (True, None)]
    assert [leaf.item() for (leaf,) in results] == [65504, np.inf]


def test_update_is_not_rounded_to_the_dtype_of_the_parameter():
    updated = jt.apply_updates(jnp.bfloat16([1, 256]), np.float32([2**-12 - 1, -256.5]), key=KEY)
    assert updated.tolist() == [2**-12, -0.5]
