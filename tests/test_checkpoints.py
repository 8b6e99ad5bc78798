"""The recipes in docs/checkpoints.md, on bytes from each library. Most are optional extras."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import assert_same_bits, load_recipes, make_random_array

import jax_trunc as jt
from jax_trunc.testing.torch_interop import to_numpy, to_tensor

# Importing these libraries raises deprecation warnings of their own.
pytestmark = pytest.mark.filterwarnings("ignore")

X = make_random_array((12, 64))
X[0], X[1], X[2] = 0, abs(X[1]), X[2] * 1e-3


@pytest.fixture(scope="module")
def recipes():
    return load_recipes("checkpoints.md")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def save_and_load(recipes, torch, tmp_path):
    def run(tensors):
        pytest.importorskip("safetensors.torch").save_file(tensors, tmp_path / "model")
        return recipes.load_tensors(tmp_path / "model")

    return run


def assert_same_values(quantized, expected, rtol=0):
    np.testing.assert_allclose(jt.dequantize_blocks(quantized), expected, rtol, strict=True)


def make_scheme(**options):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    weights = quantization.QuantizationArgs(num_bits=4, **options)
    return quantization.QuantizationScheme(targets=["Linear"], weights=weights)


def test_tensors_of_every_dtype_are_read(recipes, tmp_path):
    dtypes = ["float32", "float16", "int64", "uint32", "int8", *recipes.DTYPES.values()]
    tensors = {dtype: abs(X).astype(dtype) for dtype in dtypes} | {"scalar": np.array(2.5)}
    save_file(tensors, tmp_path / "model")
    for name, array in recipes.load_tensors(tmp_path / "model").items():
        np.testing.assert_array_equal(array, tensors.pop(name), strict=True)
    assert not tensors


def test_compressed_int4_word_has_an_offset_of_8(recipes):
    word, values = np.int32([[0x7654BA98]]), np.float32([[0, 1, 2, 3, -4, -3, -2, -1]])
    quantized = recipes.load_compressed_int4(word, [[1]], np.array([1, 8]), group_size=-1)
    assert_same_values(quantized, values)
    quantized = jt.QuantizedArray(values.astype("int4"), [[1]], "int4", block_shape=-1)
    assert_same_bits(recipes.save_compressed_int4(quantized)["weight_packed"], word)


@pytest.mark.parametrize(
    ("symmetric", "group_size", "column_count"), [(True, 32, 64), (False, 32, 64), (False, -1, 61)]
)
def test_compressed_int4(recipes, torch, save_and_load, symmetric, group_size, column_count):
    scheme = make_scheme(symmetric=symmetric, group_size=group_size)
    compressor = pytest.importorskip("compressed_tensors.compressors").PackedQuantizationCompressor
    x = X[:, :column_count].copy()
    scales = abs(make_random_array((len(x), 2 if group_size > 0 else 1)))
    state = {"weight": x, "weight_scale": scales, "weight_zero_point": scales.astype("int8") - 2}
    state["weight_zero_point"] *= not symmetric
    tensors = compressor.compress({name: to_tensor(state[name]) for name in state}, scheme)
    quantized = recipes.load_compressed_int4(**save_and_load(tensors), group_size=group_size)
    assert_same_values(quantized, compressor.decompress(tensors, scheme)["weight"].numpy())

    quantized = jt.quantize_blocks(x, "int4", block_shape=group_size)
    saved = recipes.save_compressed_int4(quantized)
    tensors = {name: torch.tensor(array) for name, array in saved.items()}
    values = compressor.decompress(tensors, make_scheme(group_size=group_size))["weight"]
    assert_same_values(quantized, values.numpy())


@pytest.mark.parametrize("name", ["Q4_0", "MXFP4"])
def test_gguf(recipes, tmp_path, name):
    tensor_type = gguf.GGMLQuantizationType[name]
    writer = gguf.GGUFWriter(tmp_path / "model", "test")
    writer.add_tensor("weight", gguf.quantize(X.reshape(2, 6, 64), tensor_type), None, tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (tensor,) = gguf.GGUFReader(tmp_path / "model").tensors
    assert_same_values(recipes.load_gguf(tensor), gguf.dequantize(tensor.data, tensor_type))


@pytest.mark.parametrize("scale_dtype", ["float32", "float8_e8m0fnu"])
def test_deepseek_fp8(recipes, torch, save_and_load, scale_dtype):
    weight = to_tensor(make_random_array((130, 200))).to(torch.float8_e4m3fn)
    scale = torch.tensor([[2**-7, 1], [4, 2**-20]]).to(getattr(torch, scale_dtype))
    expected = weight.float() * scale.float().kron(torch.ones(128, 128))[:130, :200]
    tensors = save_and_load({"weight": weight, "scale": scale})
    assert_same_values(recipes.load_deepseek(**tensors), expected.numpy())


def test_deepseek_fp4(recipes):
    weight, scale = np.full((1, 16), -15, "int8"), np.array([[2**-7]], "float8_e8m0fnu")
    expected = np.tile(np.float32([[0.5, -6]]) / 128, 16)
    assert_same_values(recipes.load_deepseek(weight, scale), expected)


def test_model_optimizer(recipes, torch, save_and_load):
    qtensor = pytest.importorskip("modelopt.torch.quantization.qtensor")
    weight, scale, scale_2 = qtensor.NVFP4QTensor.quantize(to_tensor(X.copy()), 16)
    expected = weight.dequantize(scale=scale, double_scale=scale_2, block_sizes={-1: 16})
    tensors = {"weight": weight._quantized_data, "weight_scale": scale, "weight_scale_2": scale_2}
    assert_same_values(recipes.load_model_optimizer(**save_and_load(tensors)), expected.numpy())


def test_compressed_nvfp4(recipes, torch, save_and_load):
    scheme = make_scheme(type="float", strategy="tensor_group", group_size=16)
    compressor = pytest.importorskip("compressed_tensors.compressors").NVFP4PackedCompressor
    scales = to_tensor(abs(make_random_array((len(X), 4))) * 70).to(torch.float8_e4m3fn).float()
    state = {"weight": to_tensor(X.copy()), "weight_scale": scales}
    tensors = compressor.compress(state | {"weight_global_scale": torch.tensor([300.0])}, scheme)
    expected = np.float32(to_numpy(compressor.decompress(tensors, scheme)["weight"]))
    # The library rounds the step and the value to bfloat16.
    assert_same_values(recipes.load_compressed_nvfp4(**save_and_load(tensors)), expected, 2**-7)


def test_gpt_oss(recipes, torch, save_and_load):
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    rng = np.random.default_rng(0)
    blocks = to_tensor(rng.integers(256, size=(2, 6, 2, 16), dtype="uint8"))
    scales = to_tensor(rng.integers(100, 140, (2, 6, 2), "uint8"))
    expected = mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    quantized = recipes.load_gpt_oss(**save_and_load({"blocks": blocks, "scales": scales}))
    assert_same_values(quantized, expected.transpose(1, 2).numpy())


@pytest.mark.parametrize("mode", ["mxfp4", "mxfp8", "nvfp4"])
def test_mlx(recipes, tmp_path, mode):
    mx = pytest.importorskip("mlx.core")
    weight, scales = mx.quantize(mx.array(X), mode=mode)
    mx.save_safetensors(
        path := tmp_path / "model.safetensors", {"weight": weight, "scales": scales}
    )
    expected = np.array(mx.dequantize(weight, scales, mode=mode, dtype=mx.float32))
    assert_same_values(recipes.load_mlx(**recipes.load_tensors(path), mode=mode), expected)
