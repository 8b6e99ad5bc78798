"""`cast_tree` and `apply_updates`."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_same_bits, find_collectives, make_random_array, shard_array

import jax_trunc as jt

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
