"""Other libraries read the bytes of the block-scaled formats. PyTorch's are optional extras."""

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import load_file, save_file
from support import assert_same_bits, make_random_array

import jax_trunc as jt
from jax_trunc.selfcheck.block_sweep import generate_block_inputs
from jax_trunc.testing.torch_interop import to_numpy, to_tensor

# Importing these libraries raises deprecation warnings of their own.
pytestmark = pytest.mark.filterwarnings("ignore")
X = make_random_array((8, 128), "bfloat16")
TORCHAO_ELEMENTS = {
    "mxfp8_e4m3": "float8_e4m3fn",
    "mxfp8_e5m2": "float8_e5m2",
    "mxfp6_e2m3": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp4": "float4_e2m1fn_x2",
}


def view_bytes(array):
    return np.asarray(array).view("uint8")


def test_arrays_survive_safetensors(tmp_path):
    quantized = jt.quantize_blocks(X, "nvfp4")
    arrays = {
        "data": quantized.data,
        "scales": view_bytes(quantized.scales),
        "tensor_scale": quantized.tensor_scale,
    }
    save_file(jax.device_get(arrays), path := tmp_path / "weights.safetensors")
    loaded = jt.QuantizedArray(**load_file(path), format="nvfp4", dtype="bfloat16")
    jax.tree.map(assert_same_bits, loaded, quantized)


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="needs the newest JAX")
@pytest.mark.parametrize("format", TORCHAO_ELEMENTS)
def test_scaled_products_accept_codes_and_scales(format, on_cpu):
    rows = jt.quantize_blocks(X, format)
    columns = jt.quantize_blocks(X.T, format, block_shape=(32, 1))
    values = np.float64(jt.dequantize_blocks(rows))
    with jax.numpy_dtype_promotion("standard"):
        by_dot = jax.lax.scaled_dot(
            rows.codes,
            columns.codes,
            lhs_scale=rows.scales,
            rhs_scale=columns.scales,
            preferred_element_type=jnp.float32,
        )
        by_matmul = jax.nn.scaled_matmul(*[rows.codes[None]] * 2, *[rows.scales[None]] * 2)[0]
    for product in (by_dot, by_matmul):
        np.testing.assert_allclose(product, values @ values.T, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("rule", ["floor", "rceil", "even"])
@pytest.mark.parametrize("format", TORCHAO_ELEMENTS)
def test_torchao_yields_the_same_bytes(format, rule):
    torch = pytest.importorskip("torch")
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = generate_block_inputs(np.dtype("bfloat16"))
    quantized = jt.quantize_blocks(x, format, scale_rule=rule)
    element = getattr(torch, TORCHAO_ELEMENTS[format], TORCHAO_ELEMENTS[format])
    scales, data = mx.to_mx(to_tensor(x.copy()), element, 32, mx.ScaleCalculationMode(rule))
    # torchao 0.18 saturates infinities, and halves or zeroes blocks with the smallest scale.
    is_comparable = ~np.isin(view_bytes(quantized.scales)[:, 0], (0, 255))
    assert is_comparable.mean() > 0.8
    for actual, expected in ((quantized.scales, scales), (quantized.data, data)):
        assert_same_bits(
            view_bytes(actual)[is_comparable], to_numpy(expected.view(torch.uint8))[is_comparable]
        )


def test_compressed_tensors_unpacks_float4():
    helpers = pytest.importorskip("compressed_tensors.compressors.nvfp4.helpers")
    quantized = jt.quantize_blocks(X, "nvfp4")
    codes = helpers.unpack_fp4_from_uint8(to_tensor(np.array(quantized.data)), *X.shape)
    assert_same_bits(codes, np.asarray(quantized.codes).astype("bfloat16"))


def test_onnx_runtime_dequantizes_int4():
    quantized = jt.quantize_blocks(X, "int4", block_shape=(48,))
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 21]>
        dequantize (float[M, K] scales) => (float[M, N] values)
        { values = DequantizeLinear<axis = 1, block_size = 48>(codes, scales) }"""
    )
    assert quantized.scales.min() < 0
    data = np.asarray(quantized.data).tobytes()
    model.graph.initializer.append(
        onnx.helper.make_tensor("codes", onnx.TensorProto.INT4, X.shape, data, raw=True)
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (values,) = session.run(None, {"scales": np.asarray(quantized.scales)})
    assert_same_bits(values, jt.dequantize_blocks(quantized, "float32"))


def test_gguf_reads_signed_max_with_float16_scales_as_q4_0():
    quantized = jt.quantize_blocks(X, "int4", block_shape=32, scale_dtype="float16")
    nibbles = (np.asarray(quantized.codes).astype("int8") + 8).astype("uint8").reshape(-1, 2, 16)
    scales = view_bytes(quantized.scales).reshape(-1, 2)
    blocks = np.concatenate([scales, nibbles[:, 0] | nibbles[:, 1] << 4], 1)
    values = gguf.dequantize(blocks.reshape(len(X), -1), gguf.GGMLQuantizationType.Q4_0)
    assert_same_bits(jt.dequantize_blocks(quantized, "float32"), values)
