"""The block-scaled formats as a user would write them in `jax.numpy`, qwix and torchao."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_trunc.lowering.blocks.formats import BLOCK_FORMATS
from jax_trunc.testing.torch_interop import to_tensor

from . import baselines
from .harness import Call, Function, import_optional, torch

Shape = tuple[int, ...]


class Quantized(NamedTuple):
    """The arrays have the axes (row blocks, rows, column blocks, columns)."""

    codes: Array
    scales: Array
    tensor_scale: Array | None = None
    zero_points: Array | None = None


def quantize(x: Array, format: str, block_shape: Shape) -> Quantized:
    """The fastest plain expression. It ignores zero, subnormal and non-finite blocks."""
    fmt, lengths = BLOCK_FORMATS[format], (1, *block_shape)[-2:]
    rows, columns = (dim if n == -1 else n for n, dim in zip(lengths, x.shape, strict=True))
    x = jnp.pad(x, ((0, -x.shape[0] % rows), (0, -x.shape[1] % columns)))
    blocks = x.reshape(-1, rows, x.shape[1] // columns, columns).astype("float32")
    amax = jnp.abs(blocks).max((1, 3), keepdims=True)
    convert = functools.partial(baselines.convert, dtype=fmt.code_dtype.name)
    if fmt.is_mx:
        exponent = lax.bitcast_convert_type(amax, "int32") >> 23
        biased = jnp.maximum(exponent - int(np.log2(fmt.max_code)), 0)
        reciprocal = lax.bitcast_convert_type((254 + fmt.fraction_bits - biased) << 23, "float32")
        return Quantized(convert(blocks * reciprocal), biased.astype("uint8").view(fmt.scale_dtype))
    if fmt.has_tensor_scale:
        tensor_scale = amax.max() / 2688
        scales = jnp.clip(amax / 6 / tensor_scale, 2**-9, 448).astype(fmt.scale_dtype)
        return Quantized(
            convert(blocks / (scales.astype("float32") * tensor_scale)), scales, tensor_scale
        )
    if not fmt.has_zero_points:
        return Quantized(convert(blocks / (amax / fmt.max_code)), amax / fmt.max_code)
    low, high = (reduce((1, 3), keepdims=True, initial=0) for reduce in (blocks.min, blocks.max))
    scales = (high - low) / fmt.max_code
    zero_points = jnp.round(-low / scales)
    return Quantized(
        convert(blocks / scales + zero_points), scales, None, zero_points.astype("uint8")
    )


def dequantize(quantized: Quantized, shape: Shape, dtype: np.dtype) -> Array:
    codes, scales, tensor_scale, zero_points = quantized
    values = codes.astype("float32") - (0 if zero_points is None else zero_points.astype("float32"))
    values *= scales.astype("float32") * (1 if tensor_scale is None else tensor_scale)
    return values.astype(dtype).reshape(-1, values.shape[2] * values.shape[3])[
        : shape[0], : shape[1]
    ]


def fake_quantize(x: Array, format: str, block_shape: Shape) -> Array:
    return dequantize(quantize(x, format, block_shape), x.shape, x.dtype)


def make_qwix_functions(format: str, block_shape: Shape) -> tuple[Function, Function] | None:
    """Returns qwix's quantisation and its inverse, where it has the format."""
    qwix = import_optional("qwix")
    if qwix is None or format in ("mxint8", "mxfp8_e5m2", "uint8", "uint4") or "fp6" in format:
        return None
    tiles = {axis: n for axis, n in enumerate((1, *block_shape)[-2:]) if n > 1}
    channels = [axis for axis, n in enumerate((1, *block_shape)[-2:]) if n == 1]
    qtype = (
        format.removesuffix("_e4m3")
        if BLOCK_FORMATS[format].default_block_shape
        else jnp.dtype(format)
    )
    return functools.partial(
        qwix.quantize, qtype=qtype, channelwise_axes=channels, tiled_axes=tiles
    ), qwix.dequantize


def make_torchao_calls(x: np.ndarray, format: str) -> dict[str, Call]:
    """Returns torchao's quantisation and its inverse, where it has the format."""
    fmt = BLOCK_FORMATS[format]
    if (
        torch is None
        or not import_optional("torchao")
        or format not in ("mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4")
    ):
        return {}
    mx = import_optional("torchao.prototype.mx_formats.mx_tensor")
    nvfp4 = import_optional("torchao.prototype.mx_formats.nvfp4_tensor")
    assert mx
    assert nvfp4
    tensor = torch.as_tensor(to_tensor(x.copy()))
    code_dtype = getattr(torch, fmt.code_dtype.name + "_x2" * (fmt.bit_width == 4))

    def quantize() -> object:
        if format == "nvfp4":
            return nvfp4.NVFP4Tensor.to_nvfp4(
                tensor, per_tensor_scale=tensor.abs().max().float() / 2688
            )
        return mx.MXTensor.to_mx(tensor, code_dtype, 32)

    def dequantize(quantized: object) -> object:
        return getattr(quantized, "dequantize")(tensor.dtype)  # noqa: B009

    return {
        "quantize": quantize,
        "dequantize": functools.partial(dequantize, quantize()),
        "fake_quantize": lambda: dequantize(quantize()),
    }


def search_scales(x: Array, format: str, block_length: int) -> Quantized:
    """Tries the candidates of `scale_rule="mse"` for NVFP4 or int4, all at once."""
    blocks = x.reshape(len(x), 1, -1, block_length).astype("float32")
    amax, tensor_scale = jnp.abs(blocks).max(-1, keepdims=True), None
    if format == "nvfp4":
        tensor_scale = amax.max() / 1536
        default = (amax / 6 / tensor_scale).astype("float8_e4m3fn").view("int8")
        encodings = default + jnp.arange(-2, 7, dtype="int8").reshape(-1, 1, 1, 1, 1)
        scales = jnp.clip(encodings, 1, 126).view("float8_e4m3fn")
    else:
        peak = jnp.where(blocks.max(-1, keepdims=True) == amax, amax, -amax)
        scales = peak / (-8 * 1.035 ** jnp.arange(-3, 13).reshape(-1, 1, 1, 1, 1))
    convert = functools.partial(baselines.convert, dtype=BLOCK_FORMATS[format].code_dtype.name)
    steps = scales.astype("float32") * (1 if tensor_scale is None else tensor_scale)
    quotients = blocks / steps
    codes = jnp.clip(jnp.round(quotients), -8, 7) if format == "int4" else convert(quotients)
    errors = jnp.square(codes.astype("float32") * steps - blocks).sum(-1, keepdims=True)
    scales, steps = (
        jnp.take_along_axis(each, errors.argmin(0)[None], 0)[0] for each in (scales, steps)
    )
    return Quantized(convert(blocks / steps), scales, tensor_scale)
