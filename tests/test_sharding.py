"""Sharded arrays keep their sharding and need no communication."""

import concurrent.futures
import functools
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import (
    CALL_OPTIONS,
    apply_all_casts,
    apply_all_ops,
    assert_all_ops_match,
    assert_same_bits,
    compute_expected,
    find_collectives,
    make_mesh,
    make_random_array,
    run_python,
    shard_array,
)

import jax_trunc as jt

pytestmark = pytest.mark.usefixtures("fast_compilation")

X = make_random_array((8, 100), "float16")


def run_without_collectives(fn, *args, **jit_options):
    compiled = jax.jit(fn, **jit_options).lower(*args).compile()
    assert not find_collectives(compiled)
    return compiled(*args)


def assert_sharded_like(results, x):
    assert all(y.sharding.is_equivalent_to(x.sharding, x.ndim) for y in jax.tree.leaves(results))


@pytest.mark.parametrize("form", CALL_OPTIONS)
def test_every_call_form_stays_on_its_shards(mesh, form):
    x = shard_array(X, mesh, "a", "b")
    results = run_without_collectives(functools.partial(apply_all_ops, **CALL_OPTIONS[form]), x)
    assert_all_ops_match(results, X, **CALL_OPTIONS[form])
    assert_sharded_like(results, x)


@pytest.mark.parametrize("form", CALL_OPTIONS)
def test_eager_call_keeps_the_sharding(mesh, form):
    x = shard_array(X, mesh, None, ("a", "b"))
    result = jt.trunc(x, **CALL_OPTIONS[form])
    assert_same_bits(result, compute_expected("trunc", X, **CALL_OPTIONS[form]))
    assert_sharded_like(result, x)


def test_sharding_given_only_to_jit_is_respected():
    sharding = NamedSharding(make_mesh(AxisType.Auto), P("b", "a"))
    call = functools.partial(jt.trunc, tmp_bytes=512)
    assert_same_bits(run_without_collectives(call, X, in_shardings=sharding), np.trunc(X))


@pytest.mark.parametrize("spec", [(), ("a", "b"), ("b", None), ("b", "a")])
@pytest.mark.parametrize("call", [jt.trunc, jax.jit(jt.trunc)], ids=["eager", "jit"])
def test_dst_may_have_another_sharding(mesh, spec, call):
    x, dst = shard_array(X, mesh, "a", "b"), make_random_array(X.shape, X.dtype, seed=1)
    result = call(x, count=jnp.int32(333), dst=shard_array(dst, mesh, *spec))
    assert_same_bits(result, compute_expected("trunc", X, 333, dst))
    assert_sharded_like(result, x)


@pytest.mark.parametrize("spec", [("b",), (None, "b"), (("a", "b"),)])
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_no_other_operand_decides_the_sharding(mesh, spec, wrap):
    def call(x, other):
        codes = jt.quantize(x, other, dtype="int8", rounding="round")
        return jt.trunc(x, count=333, dst=other), codes

    x = shard_array(X, mesh, "a")
    results = wrap(call)(x, shard_array(-X, mesh, *spec))
    assert_sharded_like(results, x)
    assert_same_bits(results[1], np.full(X.shape, -1, "int8"))


def test_eager_dst_may_be_on_another_device():
    x, dst = map(jax.device_put, (X, -X), jax.devices("cpu"))
    assert_same_bits(jt.trunc(x, count=5, dst=dst), compute_expected("trunc", X, 5, -X))


def test_casts_stay_on_their_shards_and_use_the_same_random_bits(mesh):
    x, step, key = make_random_array((8, 100)), np.abs(make_random_array((8, 1))), jax.random.key(1)
    sharded = shard_array(x, mesh, "a", "b"), shard_array(step, mesh, "a")
    results = run_without_collectives(apply_all_casts, *sharded, key)
    jax.tree.map(assert_same_bits, results, apply_all_casts(x, step, key))
    assert_sharded_like(results, sharded[0])

    def loss(x, step):
        return jt.fake_quantize(x, step, dtype="int4", rounding="round").sum()

    with jax.set_mesh(mesh):
        assert_sharded_like(run_without_collectives(jax.grad(loss), *sharded), sharded[0])


def test_casts_in_shard_map_with_a_key_for_each_shard(mesh):
    x, step, key = make_random_array((8, 100)), np.float32(0.5), jax.random.key(1)

    def body(x):
        return apply_all_casts(x, step, jax.random.fold_in(key, jax.lax.axis_index("a")))

    call = jax.shard_map(body, mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    results = jax.device_get(run_without_collectives(call, shard_array(x, mesh, "a")))
    expected = apply_all_casts(x[4:], step, jax.random.fold_in(key, 1))
    jax.tree.map(assert_same_bits, [each[4:] for each in results], expected)


def test_vmap_over_sharded_steps_alone(mesh):
    steps = np.arange(1, 9, dtype="float32")
    call = jax.vmap(lambda step: jt.quantize(X[0], step, dtype="int8", rounding="trunc"))
    codes = run_without_collectives(call, shard_array(steps, mesh, "a"))
    assert_same_bits(codes, (X[0] / steps[:, None]).astype("int8"))


def test_64_bit_constant_inside_shard_map(mesh):
    def body(x):
        return x + jt.floor(np.float64(0.99999999999)).astype(x.dtype)

    call = jax.shard_map(body, mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    assert_same_bits(jax.jit(call)(shard_array(X, mesh, "a")), X)


def test_x_may_be_on_no_mesh_at_all(mesh):
    result = jax.jit(lambda dst: jt.trunc(X, count=333, dst=dst))(shard_array(-X, mesh, "a"))
    assert_same_bits(result, compute_expected("trunc", X, 333, -X))


def test_vmap_over_a_sharded_axis_with_a_count_per_row(mesh):
    x, counts = shard_array(X, mesh, "a", "b"), np.arange(8, dtype="int32") * 13
    call = jax.vmap(lambda x, n: jt.floor(x, count=n, dst=0, tmp_bytes=512))
    result = run_without_collectives(call, x, shard_array(counts, mesh, "a"))
    expected = [compute_expected("floor", *each, 0) for each in zip(X, counts, strict=True)]
    assert_same_bits(result, np.stack(expected))
    assert_sharded_like(result, x)


def test_vmap_over_sharded_counts_alone(mesh):
    counts = np.arange(8, dtype="int32")
    result = run_without_collectives(
        jax.vmap(lambda n: jt.trunc(X[0], count=n)), shard_array(counts, mesh, "a")
    )
    assert_same_bits(result, np.stack([compute_expected("trunc", X[0], n) for n in counts]))


def test_gradients_stay_on_their_shards(mesh):
    x = shard_array(X, mesh, "a", "b")
    with jax.set_mesh(mesh):
        gradient = run_without_collectives(
            jax.grad(lambda x: (jt.trunc(x, count=333) * x).sum()), x
        )
    expected = np.where(np.arange(X.size).reshape(X.shape) < 333, np.trunc(X), 2 * X)
    np.testing.assert_array_equal(gradient, expected)
    assert_sharded_like(gradient, x)


@pytest.mark.parametrize("dtype", ["int32", "int4"])
def test_quantize_stays_on_its_shards(mesh, dtype):
    x, step = shard_array(X, mesh, "a", "b"), np.abs(make_random_array((8, 1))) + 1
    codes = run_without_collectives(
        functools.partial(jt.quantize, dtype=dtype, rounding="trunc"),
        x,
        shard_array(step, mesh, "a"),
    )
    assert_same_bits(codes, (X.astype("float32") / step).astype("int32").astype(dtype))
    assert_sharded_like(codes, x)


@pytest.mark.parametrize("form", CALL_OPTIONS)
def test_each_shard_of_shard_map_is_a_call_of_its_own(form):
    mesh, spec = make_mesh(AxisType.Explicit), P(("a", "b"))
    body = functools.partial(apply_all_ops, **CALL_OPTIONS[form])
    call = jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec)
    x = shard_array(X, mesh, ("a", "b"))
    assert ("stablehlo.while" in jax.jit(call).lower(x).as_text()) == (
        "tmp_bytes" in CALL_OPTIONS[form]
    )
    results = jax.device_get(run_without_collectives(call, x))
    for row in range(0, 8, 2):
        shard = {op: result[row : row + 2] for op, result in results.items()}
        assert_all_ops_match(shard, X[row : row + 2], **CALL_OPTIONS[form])


def test_shards_of_odd_length(mesh):
    x = make_random_array(2 * 4099, "float16")
    per_shard = jax.shard_map(jt.floor, mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    for call in (jt.floor, per_shard):
        assert_same_bits(
            run_without_collectives(call, shard_array(x, mesh, "a"), donate_argnums=0), np.floor(x)
        )


def test_only_the_count_varies_inside_shard_map(mesh):
    def body(x, counts):
        return jt.trunc(x, count=counts[0], dst=0, tmp_bytes=512)

    counts = np.array([3, 500], "int32")
    call = jax.shard_map(body, mesh=mesh, in_specs=(P(), P("a")), out_specs=P("a"))
    result = run_without_collectives(call, shard_array(X, mesh), shard_array(counts, mesh, "a"))
    assert_same_bits(result, np.concatenate([compute_expected("trunc", X, n, 0) for n in counts]))


def test_partial_sums_are_rejected():
    mesh = make_mesh(AxisType.Explicit)

    def rounded_product(x, y):
        return jt.trunc(jnp.matmul(x, y, out_sharding=P(None, None, unreduced={"a"})))

    with jax.set_mesh(mesh), pytest.raises(ValueError, match="partial sums"):
        jax.eval_shape(
            rounded_product, shard_array(X, mesh, None, "a"), shard_array(X.T, mesh, "a", None)
        )


WORKER = """
import sys
import jax
import numpy as np
import jax_trunc

address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
whole = np.arange(1000, dtype="float32") + 0.5
sharding = jax.NamedSharding(jax.make_mesh((2,), ("hosts",)), jax.P("hosts"))
x = jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
result = jax_trunc.trunc(x, count=700, dst=0, tmp_bytes=256)
print(np.asarray(result.addressable_data(0)).sum())
"""


def test_two_processes_each_round_their_own_shard():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with concurrent.futures.ThreadPoolExecutor() as pool:
        outputs = pool.map(functools.partial(run_python, WORKER, address), "01")
    assert [float(text.split()[-1]) for text in outputs] == [sum(range(500)), sum(range(500, 700))]


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="the option still has an effect")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_inert_partitioner_option_changes_no_sharding():
    mesh = make_mesh(jax.sharding.AxisType.Auto)
    x = shard_array(make_random_array((6, 10)), mesh, "a")
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        codes = jt.quantize(x, shard_array(x, mesh, None, "b"), dtype="int8", rounding="round")
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    assert codes.sharding.is_equivalent_to(x.sharding, 2)
