"""`wrap_optimizer`."""

import functools
import itertools
import sys

import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from support import assert_same_bits, find_collectives, make_random_array, shard_array

import jax_trunc as jt

KEY = jax.random.key(0)
STEP_COUNT = 6000


@pytest.fixture(autouse=True)
def standard_promotion():
    """optax adds float32 updates to bfloat16 parameters."""
    with jax.numpy_dtype_promotion("standard"):
        yield


def wrap(optimizer, key=KEY, **options):
    return jt.wrap_optimizer(optimizer, key=key, **options)


def take_step(optimizer, carry, gradients, **extra_args):
    params, state = carry
    updates, state = optimizer.update(gradients, state, params, **extra_args)
    return optax.apply_updates(params, updates), state


def list_dtypes(tree):
    return [leaf.dtype.name for leaf in jax.tree.leaves(tree)]


def scale_by_extra_argument():
    def update(updates, state, params=None, *, factor):
        return jax.tree.map(lambda update: update * factor, updates), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


OPTIMIZERS = {
    "adamw": optax.adamw(1e-4),
    "lion": optax.lion(1e-4),
    "rmsprop": optax.rmsprop(1e-4, decay=0.999),
    "adafactor": optax.adafactor(1e-4, min_dim_size_to_factor=8),
    "momentum": optax.sgd(1e-6, momentum=0.999),
    "chain": optax.chain(
        optax.clip_by_global_norm(8), optax.adam(optax.cosine_decay_schedule(2e-4, STEP_COUNT))
    ),
    "inject_hyperparams": optax.inject_hyperparams(optax.adam)(1e-4),
    "MultiSteps": optax.MultiSteps(optax.chain(optax.adam(1e-4), scale_by_extra_argument()), 2),
    "multi_transform": optax.multi_transform(
        {"a": optax.adam(1e-4), "b": optax.lion(1e-4)}, {"weights": "a"}
    ),
    "extra_args": optax.chain(optax.adam(1e-4), scale_by_extra_argument()),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_parameters_move_as_far_as_in_float32_when_gradients_shrink(name):
    optimizer = OPTIMIZERS[name]
    extra_args = {"factor": 2.0} if name in ("MultiSteps", "extra_args") else {}

    def measure_distance(optimizer, dtype):
        def step(carry, magnitude):
            gradients = {"weights": jnp.full((16, 16), magnitude, dtype)}
            return take_step(optimizer, carry, gradients, **extra_args), None

        params = {"weights": jnp.full((16, 16), 3, dtype)}
        magnitudes = np.repeat(np.float32([1, 0.1]), [STEP_COUNT // 6, 5 * STEP_COUNT // 6])
        (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), magnitudes)
        return 3 - params["weights"].mean(dtype="float32")

    cases = [(optimizer, "float32"), (wrap(optimizer), "bfloat16"), (optimizer, "bfloat16")]
    distances = jax.jit(lambda: [measure_distance(*case) for case in cases])()
    expected, wrapped, unwrapped = map(float, distances)
    assert wrapped == pytest.approx(expected, rel=0.05)
    assert unwrapped != pytest.approx(expected, rel=0.05)


def test_mixed_tree_keeps_its_dtypes_and_wide_leaves_are_updated_as_in_optax():
    params = {name: jnp.ones(4, name) for name in ("bfloat16", "float16", "float32", "int32")}
    params |= {"none": None, "scalar": jnp.bfloat16(1)}
    inner = optax.chain(optax.trace(0.5), optax.add_noise(0, 0, key=0))
    (updated, state), (expected, _) = jax.jit(
        lambda: [
            take_step(each, (params, each.init(params)), params) for each in (wrap(inner), inner)
        ]
    )()
    chex.assert_trees_all_equal_dtypes(updated, params)
    chex.assert_trees_all_equal(updated, expected)
    stored = list_dtypes(state.inner_state[0])
    assert stored[:3] + stored[4:] == ["bfloat16", "float32", "float32", "float32"]


@pytest.mark.parametrize(
    ("param_dtype", "state_dtype", "expected"),
    [
        ("bfloat16", None, "bfloat16"),
        ("bfloat16", "float32", "float32"),
        ("float16", jnp.bfloat16, "bfloat16"),
        ("float32", np.dtype("bfloat16"), "bfloat16"),
        ("float32", None, "float32"),
    ],
)
def test_state_is_stored_in_state_dtype_and_seen_in_float32(param_dtype, state_dtype, expected):
    inner, seen = optax.inject_hyperparams(optax.adam)(1e-3), set()

    def update(*args):
        seen.update(list_dtypes(args))
        return inner.update(*args)

    optimizer = wrap(optax.GradientTransformation(inner.init, update), state_dtype=state_dtype)
    params = jax.ShapeDtypeStruct((4,), param_dtype)
    state = jax.eval_shape(optimizer.init, params)
    updates, new_state = jax.eval_shape(optimizer.update, params, state, params)
    assert (seen, updates.dtype) == ({"float32", "int32"}, "float32")
    assert list_dtypes(state) == list_dtypes(new_state)
    assert list_dtypes(state.inner_state.inner_state) == ["int32", expected, expected]
    assert set(list_dtypes(state.inner_state.hyperparams)) == {"float32"}
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(state))


def test_hyperparameters_keep_float32_precision_and_can_be_changed():
    optimizer, params = wrap(optax.inject_hyperparams(optax.sgd)(0.999)), jnp.ones(4, "bfloat16")
    state = optimizer.init(params)
    assert state.inner_state.hyperparams["learning_rate"] == np.float32(0.999)
    state.inner_state.hyperparams["learning_rate"] = 0.5
    assert jax.jit(optimizer.update)(params, state, params)[0].tolist() == [-0.5] * 4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_optax_applies_the_update_without_a_second_rounding(dtype):
    rng = np.random.default_rng(0)
    params = (rng.normal(size=2**14) * 2.0 ** rng.integers(-12, 12, 2**14)).astype(dtype)
    steps = np.float32(rng.normal(size=2**14) * 2.0 ** rng.integers(-30, 12, 2**14))
    steps[::4] = -np.float32(params[::4]) * np.float32(rng.uniform(0.99, 1.01, 2**12))
    optimizer = wrap(optax.identity())
    updates, _ = jax.jit(optimizer.update)(steps, optimizer.init(params), params)
    actual, exact = optax.apply_updates(params, updates), np.float32(params) + steps
    floor, ceil = (jt.testing.reference(mode, exact, to=dtype) for mode in ("floor", "ceil"))
    assert ((actual == floor) | (actual == ceil)).all()
    assert_same_bits(np.float32(actual) - np.float32(params), np.asarray(updates))


def test_each_step_leaf_and_key_gets_independent_random_bits():
    params = [jnp.ones(2**14, "bfloat16")] * 2
    gradients = [jnp.full(2**14, 1 + 2**-8)] * 2  # the state is a tie, and the sum a quarter

    def sample(key):
        optimizer = wrap(optax.trace(0), key)

        def step(state, _):
            updates, state = optimizer.update(gradients, state, params)
            return state, jnp.stack([each > 1 for each in updates + state.inner_state.trace])

        return jax.lax.scan(step, optimizer.init(params), length=2)[1]

    samples = np.asarray(jax.jit(jax.vmap(sample))(jax.random.split(KEY))).reshape(16, -1)
    np.testing.assert_allclose(samples.mean(1), [0.25, 0.25, 0.5, 0.5] * 4, atol=0.02)
    assert np.abs(np.corrcoef(samples) - np.eye(16)).max() < 0.04


def test_restored_run_with_donation_continues_bit_for_bit():
    key = jax.random.PRNGKey(3)
    gradients = make_random_array(256, "bfloat16")
    optimizer = wrap(optax.adamw(1e-3), key)
    step = jax.jit(functools.partial(take_step, optimizer), donate_argnums=0)

    def start(optimizer):
        params = jnp.ones(256, "bfloat16")
        return params, optimizer.init(params)

    def run(carry):
        return functools.reduce(step, [gradients] * 5, carry)

    saved = flax.serialization.to_bytes(run(start(optimizer)))
    restored = flax.serialization.from_bytes(start(wrap(optax.adamw(1e-3))), saved)
    assert restored[1].key_data.dtype == np.uint32
    jax.tree.map(assert_same_bits, run(restored), run(run(start(optimizer))))
    assert not key.is_deleted()


def test_state_keeps_the_sharding_of_its_parameter(mesh):
    x = make_random_array((8, 16), "bfloat16")
    params = [shard_array(x, mesh, "a", "b"), shard_array(x.astype("float16"), mesh, None, "a")]
    optimizer = wrap(optax.adamw(1e-3))
    with jax.set_mesh(mesh):
        initial = params, optimizer.init(params)
        compiled = jax.jit(functools.partial(take_step, optimizer)).lower(initial, params).compile()
        carries = [initial, compiled(initial, params)]
    assert not find_collectives(compiled)
    for updated, state in carries:
        leaves = [*updated, *state.inner_state[0].mu, *state.inner_state[0].nu]
        for leaf, param in zip(leaves, itertools.cycle(params)):
            assert leaf.sharding.is_equivalent_to(param.sharding, 2)


def test_non_finite_gradient_stays_visible():
    gradients = np.float32([1, np.inf, -np.inf, np.nan])
    params = [jnp.ones(4, dtype) for dtype in ("bfloat16", "float16", "float8_e4m3fn")]

    def compute_updates(inner):
        optimizer = wrap(inner)
        return optimizer.update([gradients] * 3, optimizer.init(params), params)

    inner = optax.sgd(0.5, momentum=0.5)
    (updates, _), (skipped, state) = jax.jit(
        lambda: [compute_updates(each) for each in (inner, optax.apply_if_finite(inner, 3))]
    )()
    np.testing.assert_array_equal(updates, [-gradients / 2] * 3)
    np.testing.assert_array_equal(skipped, np.zeros((3, 4)))
    assert state.inner_state.notfinite_count == 1
    assert not any(leaf.any() for leaf in jax.tree.leaves(state.inner_state.inner_state))


def test_flax_train_state_needs_no_other_change():
    params = {"weights": jnp.ones(4096, "bfloat16")}
    state = TrainState.create(apply_fn=None, params=params, tx=wrap(optax.adam(1e-3)))
    step = jax.jit(lambda state: state.apply_gradients(grads=params))
    for _ in range(100):
        state = step(state)
    assert state.params["weights"].dtype == "bfloat16"
    assert np.float32(state.params["weights"]).mean() == pytest.approx(0.9, abs=0.002)


def test_nnx_optimizer_needs_no_other_change():
    options = {"param_dtype": jnp.bfloat16, "kernel_init": nnx.initializers.ones}
    model = nnx.Linear(64, 64, use_bias=False, rngs=nnx.Rngs(0), **options)
    optimizer = nnx.Optimizer(model, wrap(optax.adam(1e-3)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(jnp.ones(64)).sum())(model))

    for _ in range(100):
        step(model, optimizer)
    assert model.kernel[...].dtype == "bfloat16"
    assert np.float32(model.kernel[...]).mean() == pytest.approx(0.9, abs=0.002)


def test_step_stores_no_float32_copy(on_cpu):
    optimizer, params = wrap(optax.adamw(1e-3)), jax.ShapeDtypeStruct((512, 512), "bfloat16")
    step = jax.jit(functools.partial(take_step, optimizer), donate_argnums=0)
    hlo = step.lower((params, jax.eval_shape(optimizer.init, params)), params).compile().as_text()
    entry = hlo.partition("ENTRY")[2]
    assert "bf16[512,512]" in entry
    assert "f32[512,512]" not in entry


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key": 0}, TypeError, "key must be a JAX PRNG key"),
        ({"key": None}, TypeError, "key must be a JAX PRNG key"),
        ({"key": np.zeros((3, 2), "uint32")}, ValueError, "key must be one key"),
        ({"state_dtype": "float16"}, ValueError, "state_dtype.*second moment underflows"),
        ({"state_dtype": "bf16"}, ValueError, "state_dtype must be None, 'bfloat16' or 'float32'"),
        ({"optimizer": optax.adam}, TypeError, "optimizer must be an optax transformation"),
    ],
)
def test_invalid_arguments(options, error, message):
    with pytest.raises(error, match=message):
        wrap(**{"optimizer": optax.sgd(1)} | options)


def test_missing_params_or_optax_is_named(monkeypatch):
    optimizer = wrap(optax.sgd(1))
    with pytest.raises(ValueError, match="needs params"):
        optimizer.update(1.0, optimizer.init(1.0))
    monkeypatch.setitem(sys.modules, "optax", None)
    with pytest.raises(ModuleNotFoundError, match="wrap_optimizer needs optax"):
        wrap(optimizer)


def test_unused_extra_argument_is_ignored():
    optimizer, params = wrap(optax.scale(2)), jax.ShapeDtypeStruct((), "bfloat16")
    state = jax.eval_shape(optimizer.init, params)
    assert jax.eval_shape(optimizer.update, params, state, params, value=1.0)[0].dtype == "float32"
