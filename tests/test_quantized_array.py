"""Indexing a `QuantizedArray`, and constructing one from the arrays that checkpoints hold."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same_bits, load_recipes, make_random_array

import jax_trunc as jt
from jax_trunc.testing.block_oracle import CODE_DTYPES, compute_expected_blocks

SHAPE = (3, 4, 5, 19)
MASK = make_random_array(SHAPE[:2]) > 0


def make_nvfp4(tensor_scale_shape):
    """Every array is random bytes, so a wrong element of any of them shows."""
    rng = np.random.default_rng(0)
    data, scales = (rng.integers(256, size=(*SHAPE[:-1], n), dtype="uint8") for n in (10, 2))
    tensor_scale = rng.random(tensor_scale_shape, "float32")
    return jt.QuantizedArray(data, scales, "nvfp4", tensor_scale=tensor_scale, shape=SHAPE)


def expand_arrays(quantized):
    """The bytes of each row, and its tensor scale, in NumPy."""
    scale = np.asarray(quantized.tensor_scale)
    scale = scale.reshape(scale.shape + (1,) * (len(quantized.shape) - scale.ndim))
    scale = np.broadcast_to(scale, (*quantized.shape[:-1], 1))
    return np.asarray(quantized.data), np.asarray(quantized.scales).view("uint8"), scale


@pytest.mark.parametrize(
    ("index", "tensor_scale_shape"),
    [
        (-1, ()),
        (np.s_[1, 2], (3,)),
        (np.s_[::-1, 1:3], (1, 4)),
        (np.s_[[[2], [0]], :, np.uint8([4, 0, 0])], (3,)),
        (np.s_[..., 1, :], (3, 4)),
        (np.s_[None, :, :, None], (3,)),
        (np.s_[MASK, 1:], (3,)),
        (np.s_[True, []], (3, 4, 5)),
    ],
)
def test_index_selects_what_numpy_selects(index, tensor_scale_shape):
    quantized = make_nvfp4(tensor_scale_shape)
    selected = quantized[index]
    assert selected.shape == np.empty(SHAPE)[index].shape
    assert jax.eval_shape(jt.dequantize_blocks, selected).shape == selected.shape
    for actual, whole in zip(expand_arrays(selected), expand_arrays(quantized), strict=True):
        np.testing.assert_array_equal(actual, whole[index], strict=True)


def test_traced_index_selects_rows_with_their_zero_points():
    @jax.jit
    def look_up(x, ids):
        table = jt.quantize_blocks(x, "uint4", block_shape=8)
        return jt.dequantize_blocks(table[ids]), jt.dequantize_blocks(table)

    ids = np.int32([[2, 0], [-1, 2]])
    rows, values = look_up(make_random_array(SHAPE), ids)
    assert_same_bits(rows, np.asarray(values)[ids])


def test_iteration_yields_each_layer_with_a_scalar_tensor_scale():
    quantized = make_nvfp4((3,))
    assert [layer.tensor_scale.tolist() for layer in quantized] == quantized.tensor_scale.tolist()
    assert len(list(quantized[jnp.int32(1) :])) == 2
    with pytest.raises(TypeError, match="dequantize_blocks"):
        iter(jt.QuantizedArray([1], [1], "mxfp4"))


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (np.s_[..., 0], "dequantize_blocks"),
        (np.s_[0, 0, 0, :16], "dequantize_blocks"),
        (np.s_[..., None], "dequantize_blocks"),
        (np.ones(SHAPE, bool), "dequantize_blocks"),
        (3, "index 3 is out of range for axis 0"),
        (np.s_[:, [0, -5]], "index -5 is out of range for axis 1"),
        (MASK.T, r"needs shape \(3, 4\)"),
        (np.s_[:, :, :, :, :], "too many indices"),
        (1.0, "must be integers"),
    ],
)
def test_invalid_index(index, message):
    with pytest.raises(IndexError, match=message):
        make_nvfp4(())[index]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "uint4"])
def test_gather_from_dequantized_table_stores_no_table(format, on_cpu):
    table = jax.eval_shape(
        lambda: jt.quantize_blocks(jnp.zeros((128_000, 4096), "bfloat16"), format, block_shape=32)
    )
    look_up = jax.jit(lambda table, ids: jt.dequantize_blocks(table)[ids])
    memory = look_up.lower(table, np.zeros(8, "int32")).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 128_000 * 4096 / 4


# The other formats store arrays of the same dtypes as one of these.
@pytest.mark.parametrize("format", ["mxfp8_e4m3", "mxint8", "nvfp4", "float8_e5m2", "uint4"])
def test_documented_kv_cache_returns_each_token_and_zeros_elsewhere(format):
    recipes = load_recipes("block-formats.md", "write_token")
    quantize = functools.partial(jt.quantize_blocks, format=format, block_shape=16)
    tokens = abs(make_random_array((6, 2, 16)))
    tokens *= np.float32([1, 4, -1, 0, 1e-39, np.inf])[:, None, None]

    @jax.jit
    def fill_cache(tokens):
        def write(position, cache):
            return recipes.write_token(quantize, cache, position, tokens[position])

        cache = recipes.allocate_cache(quantize, len(tokens) + 1, tokens[0])
        return jt.dequantize_blocks(jax.lax.fori_loop(0, len(tokens), write, cache))

    expected = [compute_expected_blocks(token, format, (16,)).values for token in tokens]
    assert_same_bits(fill_cache(tokens), np.stack([*expected, 0 * tokens[0]]))


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e3m2", "int4", "uint4"])
def test_unpacked_codes_are_packed(format):
    code_count = 2 ** jax.dtypes.itemsize_bits(CODE_DTYPES[format])
    encodings = np.arange(code_count + 1, dtype="uint8")[::-1] % code_count
    codes = encodings.view(CODE_DTYPES[format])
    expected = (
        encodings if "fp6" in format else encodings[::2] | np.pad(encodings[1::2], (0, 1)) << 4
    )
    has_jax_dtype = "fp6" not in format or jax.__version_info__ >= (0, 12, 2)
    options = {"block_shape": -1, "zero_points": 3 if format == "uint4" else None}
    for data in (codes, jnp.asarray(codes) if has_jax_dtype else codes):
        quantized = jt.QuantizedArray(data, [1], format, **options)
        assert (quantized.shape, quantized.data.tolist()) == (codes.shape, expected.tolist())


@pytest.mark.parametrize("format", ["float8_e4m3fn", "uint8"])
def test_every_e8m0_scale_equals_its_float32_value(format):
    data = np.tile(np.arange(256, dtype="uint8"), (256, 1))
    scales = np.arange(256, dtype="uint8").view("float8_e8m0fnu")[:, None]
    options = {"block_shape": -1, "zero_points": 100 if format == "uint8" else None}
    actual, expected = (
        jt.dequantize_blocks(jt.QuantizedArray(data, each, format, **options))
        for each in (scales, scales.astype("float32"))
    )
    assert_same_bits(actual, expected)
