"""The block-scaled formats under transformations, sharding and export, and their memory."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import PartitionSpec as P
from support import (
    CAN_KEEP_SUBNORMALS,
    assert_same_bits,
    export_for_platform,
    find_collectives,
    make_random_array,
    shard_array,
)

import jax_trunc as jt
from jax_trunc.selfcheck.block_sweep import generate_block_inputs
from jax_trunc.testing.block_oracle import compute_expected_blocks

pytestmark = pytest.mark.usefixtures("fast_compilation")

X = make_random_array((4, 6, 35)) * np.float32([1, 1e3, 1e-3, 7])[:, None, None]


def apply_all(x, format, block_shape=(16,), **options):
    options |= {"format": format, "block_shape": block_shape}
    quantized = jt.quantize_blocks(x, **options)
    return quantized, jt.dequantize_blocks(quantized), jt.fake_quantize_blocks(x, **options)


def assert_matches_oracle(results, x, format, block_shape=(16,)):
    expected = compute_expected_blocks(x, format, block_shape)
    for pair in zip(
        jax.tree.leaves(results), jax.tree.leaves([*expected, expected.values]), strict=True
    ):
        assert_same_bits(*pair)


def get_element(tree, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


def test_eager_call_returns_the_bytes_of_jit():
    assert_matches_oracle(apply_all(X, "nvfp4"), X, "nvfp4")


@pytest.mark.parametrize("format", ["nvfp4", "uint4"])
def test_stacked_layers_can_be_mapped_scanned_and_dequantized_whole(format):
    @jax.jit
    def run(x):
        results = jax.vmap(functools.partial(apply_all, format=format), 1)(x)
        stacked = results[0]
        mapped = jax.vmap(jt.dequantize_blocks)(stacked)
        return (
            results,
            jt.dequantize_blocks(stacked),
            mapped,
            jax.lax.map(jt.dequantize_blocks, stacked),
        )

    results, *all_values = run(X.swapaxes(0, 1))
    assert results[0].shape == X.shape
    for layer in range(len(X)):
        assert_matches_oracle(get_element(results, layer), X[layer], format)
    for values in all_values:
        assert_same_bits(values, results[1])


def test_vmap_over_keys_and_tensor_scales_equals_a_loop():
    def call(key, tensor_scale):
        return jt.quantize_blocks(
            X[0], "nvfp4", rounding="stochastic", key=key, tensor_scale=tensor_scale
        )

    keys, tensor_scales = jax.random.split(jax.random.key(0)), jnp.array([1, 0.01])
    results = jax.vmap(call)(keys, tensor_scales)
    jax.tree.map(assert_same_bits, get_element(results, 1), call(keys[1], tensor_scales[1]))


def test_fake_quantization_has_the_identity_derivative_and_quantization_none():
    def compute_loss(x):
        _, values, fake_values = apply_all(x, "int4")
        return ((values + fake_values) * X).sum()

    assert_same_bits(jax.jit(jax.grad(compute_loss))(X), X)


@pytest.mark.parametrize(("format", "name"), [("uint4", "scales"), ("nvfp4", "tensor_scale")])
def test_float32_scale_has_the_derivative_of_the_product(format, name):
    x = X[0].copy()
    x[0, 0] = np.inf
    quantized = jt.quantize_blocks(x, format, block_shape=(2, 16))
    arrays = {
        each: getattr(quantized, each) for each in ("data", "scales", "zero_points", "tensor_scale")
    }

    def compute_loss(scale):
        changed = jt.QuantizedArray(
            **arrays | {name: scale}, format=format, block_shape=(2, 16), shape=x.shape
        )
        return (jt.dequantize_blocks(changed)[2:] * x[2:]).sum()

    loss, gradient = jax.jit(jax.value_and_grad(compute_loss))(arrays[name])
    assert np.isfinite(gradient).all()
    assert float(jnp.nansum(gradient * arrays[name])) == pytest.approx(
        float(loss), rel=1e-5
    )  # it is linear


def test_quantized_array_is_a_frozen_pytree():
    quantized = jt.quantize_blocks(X.astype("bfloat16"), "uint4", block_shape=(-1,))
    assert (quantized.format, quantized.block_shape, quantized.dtype) == (
        "uint4",
        (-1,),
        "bfloat16",
    )
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(quantized)]
    assert paths == [".data", ".scales", ".zero_points"]
    chex.assert_shape(jax.eval_shape(jt.dequantize_blocks, quantized), X.shape)
    with pytest.raises(dataclasses.FrozenInstanceError):
        quantized.data = None
    with pytest.raises(ValueError, match=r"scales must have shape.*differs in axis 2"):
        jt.dequantize_blocks(jax.tree.map(lambda leaf: leaf[..., [0] * 18], quantized))


@pytest.mark.parametrize(
    ("platform", "format"), [("cuda", "mxfp8_e4m3"), ("cuda", "uint4"), ("tpu", "nvfp4")]
)
def test_other_backends_equal_the_oracle(platform, format):
    x = generate_block_inputs(np.dtype("float32"))
    if platform == "cuda" and not CAN_KEEP_SUBNORMALS:
        x = generate_block_inputs(np.dtype("float16"))
        x = x[x.any(1)]  # an all-zero block has a subnormal scale
    results = export_for_platform(platform, functools.partial(apply_all, format=format))(x)
    assert_matches_oracle(results, x, format)


def test_export_with_symbolic_shapes():
    x = jax.ShapeDtypeStruct(export.symbolic_shape("rows, columns"), "float32")
    program = export.export(jax.jit(lambda x: jax.tree.leaves(apply_all(x, "nvfp4"))))(x)
    assert_matches_oracle(program.call(X[0]), X[0], "nvfp4")


def test_serialised_program_returns_a_quantized_array():
    fn = jax.jit(functools.partial(jt.quantize_blocks, format="int4", block_shape=-1))
    x = jax.ShapeDtypeStruct(export.symbolic_shape("rows, 35"), "float32")
    result = export.deserialize(export.export(fn)(x).serialize()).call(X[0])
    jax.tree.map(assert_same_bits, result, fn(X[0]))
    with pytest.raises(ValueError, match="inside a block"):  # it still records its partial block
        jt.dequantize_blocks(jax.tree.map(lambda leaf: np.tile(leaf, 2), result))


def test_whole_blocks_may_be_sliced_from_before_a_partial_one():
    quantized = jt.QuantizedArray(np.ones(5, "int8"), [2.0, 3.0, 4.0], "int8", block_shape=2)
    sliced = jax.tree.map(lambda leaf: leaf[:-1], quantized)
    assert jt.dequantize_blocks(sliced).tolist() == [2, 2, 3, 3]


@pytest.mark.parametrize(
    ("format", "block_shape", "shape", "spec", "collectives"),
    [
        ("uint4", (2, 64), (8, 128), ("a", "b"), set()),
        ("nvfp4", (16,), (8, 77), ("a", None), {"all-reduce"}),
        ("mxfp4", (3, 32), (8, 66), ("a", "b"), None),  # blocks and bytes cross shards
    ],
)
def test_sharded_arrays_yield_the_same_results(mesh, format, block_shape, shape, spec, collectives):
    x = make_random_array(shape)
    sharded = shard_array(x, mesh, *spec)
    fn = jax.jit(functools.partial(apply_all, format=format, block_shape=block_shape))
    compiled = fn.lower(sharded).compile()
    results = compiled(sharded)
    assert_matches_oracle(results, x, format, block_shape)
    assert np.asarray(results[0].codes).shape == shape
    if collectives is not None:
        assert find_collectives(compiled) == collectives
        for array in (results[0].data, results[0].scales, *results[1:]):
            assert array.sharding.is_equivalent_to(sharded.sharding, 2)


def test_each_shard_or_sharded_layer_is_a_tensor(mesh):
    fn = functools.partial(jt.fake_quantize_blocks, format="nvfp4")
    x = X.reshape(2, 12, 35)
    expected = np.stack([compute_expected_blocks(layer, "nvfp4", (16,)).values for layer in x])
    for mapped in (jax.shard_map(fn, mesh=mesh, in_specs=P("a"), out_specs=P("a")), jax.vmap(fn)):
        compiled = jax.jit(mapped).lower(sharded := shard_array(x, mesh, "a")).compile()
        assert_same_bits(compiled(sharded), expected)
        assert not find_collectives(compiled)


def test_shards_that_split_a_block_are_an_error():
    mesh = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    map_shards = functools.partial(
        jax.shard_map, mesh=mesh, in_specs=P(None, "a"), out_specs=P(None, "a")
    )
    quantize = functools.partial(jt.quantize_blocks, format="int8", block_shape=128)
    x, message = make_random_array((1, 448)), r"axis 1 .* inside a block of block_shape \(128,\)"
    with pytest.raises(ValueError, match=message):
        map_shards(jt.dequantize_blocks)(quantize(x))
    dequantize = jax.jit(jt.dequantize_blocks)
    dequantize(jax.device_put(quantize(x), jax.NamedSharding(mesh, P(None, "a"))))  # now cached
    with pytest.raises(ValueError, match=message):
        dequantize(jax.jit(map_shards(quantize))(x))
    aligned = make_random_array((1, 512))
    assert_same_bits(
        dequantize(jax.jit(map_shards(quantize))(aligned)), dequantize(quantize(aligned))
    )


def test_joining_rows_of_odd_4_bit_length_is_an_error():
    quantized = jt.quantize_blocks(X[0], "int4", block_shape=-1)
    joined = jax.tree.map(lambda leaf: np.tile(leaf, 2), quantized)
    with pytest.raises(ValueError, match="71 elements, not 35"):
        _ = joined.codes


def test_sharded_scales_have_a_gradient(mesh):
    with jax.set_mesh(mesh):
        x = shard_array(make_random_array((8, 128)), mesh, "a", "b")
        quantized = jt.quantize_blocks(x, "int8", block_shape=(32,))
        gradient = jax.jit(jax.grad(lambda tree: jt.dequantize_blocks(tree).sum(), allow_int=True))(
            quantized
        )
    assert_same_bits(gradient.scales, np.float32(quantized.data).reshape(8, 4, 32).sum(-1))


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("nvfp4", {"rounding": "stochastic", "key": np.uint32([0, 1])}),
        ("uint4", {"block_shape": (-1,)}),
    ],
)
def test_scratch_memory_is_at_most_a_byte_per_element(format, options, on_cpu):
    x = jax.ShapeDtypeStruct((1501, 777), "bfloat16")
    quantize, fake_quantize = (
        functools.partial(fn, format=format, **options)
        for fn in (jt.quantize_blocks, jt.fake_quantize_blocks)
    )
    for fn, operand in (
        (quantize, x),
        (fake_quantize, x),
        (jt.dequantize_blocks, jax.eval_shape(quantize, x)),
    ):
        assert jax.jit(fn).lower(operand).compile().memory_analysis().temp_size_in_bytes <= x.size
