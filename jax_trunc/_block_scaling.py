"""The public functions of the block-scaled formats."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike, DTypeLike

from ._primitives.blocks import (
    dequantize_blocks_p,
    fake_quantize_blocks_p,
    get_unpacked_shape,
    quantize_blocks_p,
)
from ._primitives.common import bind_named
from ._quantized_array import QuantizedArray, check_arrays, check_partial_blocks, get_spec
from ._validation import as_array, as_float_array
from .lowering.blocks.formats import BlockSpec, ScaleRuleName, make_block_spec
from .lowering.blocks.scales import replace_invalid_tensor_scale
from .lowering.formats.dtypes import FLOAT32
from .lowering.formats.host_arrays import check_float32_range
from .lowering.quantization.operands import get_key_data
from .lowering.specs import RoundingName, canonicalize_result_dtype

__all__ = ["dequantize_blocks", "fake_quantize_blocks", "quantize_blocks"]


def quantize_blocks(
    x: ArrayLike,
    format: str,
    *,
    block_shape: int | Iterable[int] | None = None,
    rounding: RoundingName = "round",
    scale_rule: ScaleRuleName | None = None,
    scale_dtype: DTypeLike | None = None,
    tensor_scale: ArrayLike | None = None,
    key: Array | None = None,
) -> QuantizedArray:
    """Quantises `x` with one scale per block, and packs the codes. The derivative is zero.

    A block that contains NaN or infinity gets a NaN scale, and affects no other block.

    Args:
        x: Floats of any dtype that `trunc` accepts. float64 is converted to float32 first.
        format: `"mxfp8"` (`"mxfp8_e4m3"`), `"mxfp8_e5m2"`, `"mxfp6_e2m3"`, `"mxfp6_e3m2"`,
            `"mxfp4"`, `"mxint8"` or `"nvfp4"`; or, with float32 scales, `"float8_e4m3fn"`,
            `"float8_e5m2"`, `"int8"`, `"int4"`, `"uint8"` or `"uint4"`.
        block_shape: One length for each trailing axis, or -1 for a whole axis. The default is
            `(32,)` for MX and `(16,)` for NVFP4. The last block of an axis may be partial.
        rounding: As in `cast`, for the codes.
        scale_rule: `"floor"` (the OCP rule), `"rceil"` or `"even"` for MX; `"amax"` for the others;
            `"signed_max"` for int4 and int8; or `"mse"`, a search for the least squared error, for
            all but float8 with float scales. The default is the most accurate without a search.
        scale_dtype: `"bfloat16"` or `"float16"` in place of float32 scales.
        tensor_scale: For NVFP4: a positive scalar, or one for each index of leading axes. The
            default is the largest magnitude of the finite blocks over 2688, or 1536 for `"mse"`.
            Pass 1 for a single level. A JAX array that is not positive and finite makes every
            non-zero block NaN.
        key: A PRNG key, for `"stochastic"` only.

    Returns:
        A `QuantizedArray`.

    See also:
        `dequantize_blocks`, its inverse; `fake_quantize_blocks`, for training.

    Examples:
        >>> quantized = quantize_blocks(jnp.array([1.0, -12.0, 3.2, 4.0]), "mxfp4")
        >>> quantized.codes.tolist(), quantized.scales.tolist()
        ([0.5, -6.0, 1.5, 2.0], [2.0])
    """
    spec = make_block_spec(format, block_shape, rounding, scale_rule, scale_dtype)
    x = _canonicalize_input("quantize_blocks", x)
    tensor_scale = _canonicalize_tensor_scale(spec, tensor_scale)
    result: QuantizedArray = _quantize_blocks(format, spec, x, tensor_scale, key)
    return result


def dequantize_blocks(quantized: QuantizedArray, dtype: DTypeLike | None = None) -> Array:
    """Computes the values of a `QuantizedArray`, with subnormal scales and products exact.

    The derivatives are those of the product, for scales of over 8 bits.

    Args:
        quantized: A result of `quantize_blocks`, or one built from a checkpoint.
        dtype: The float dtype of the result. The default is `quantized.dtype`.

    Returns:
        An array of shape `quantized.shape`. Blocks with a NaN scale are NaN, and others saturate.

    See also:
        `quantize_blocks`.

    Examples:
        >>> dequantize_blocks(quantize_blocks(jnp.array([1.0, -12.0, 3.2]), "mxfp4")).tolist()
        [1.0, -12.0, 3.0]
    """
    if not isinstance(quantized, QuantizedArray):
        raise TypeError(f"quantized must be a QuantizedArray, got {type(quantized).__name__}")
    check_partial_blocks(quantized)  # outside jit, whose cache cannot tell all metadata apart
    result: Array = _dequantize_blocks(
        quantized, None if dtype is None else canonicalize_result_dtype(dtype)
    )
    return result


def fake_quantize_blocks(
    x: ArrayLike,
    format: str,
    *,
    block_shape: int | Iterable[int] | None = None,
    rounding: RoundingName = "round",
    scale_rule: ScaleRuleName | None = None,
    scale_dtype: DTypeLike | None = None,
    tensor_scale: ArrayLike | None = None,
    key: Array | None = None,
) -> Array:
    """Computes `dequantize_blocks(quantize_blocks(x, ...))`, with the identity as its derivative.

    Args:
        x, format, block_shape, rounding, scale_rule, scale_dtype, tensor_scale, key: As in
            `quantize_blocks`.

    Returns:
        An array with the shape, dtype and sharding of `x`.

    See also:
        `quantize_blocks`; `fake_quantize`, which takes its steps as an argument.

    Examples:
        >>> fake_quantize_blocks(jnp.array([1.0, -12.0, 3.2]), "mxfp4").tolist()
        [1.0, -12.0, 3.0]
    """
    spec = make_block_spec(format, block_shape, rounding, scale_rule, scale_dtype)
    x = _canonicalize_input("fake_quantize_blocks", x)
    tensor_scale = _canonicalize_tensor_scale(spec, tensor_scale)
    result: Array = _bind_quantization(fake_quantize_blocks_p, spec, x, tensor_scale, key)
    return result


def _canonicalize_input(function_name: str, x: ArrayLike) -> ArrayLike:
    x = as_float_array(function_name, x)
    check_float32_range("x", x, "the block formats compute in float32, so scale x down")
    return x


def _canonicalize_tensor_scale(spec: BlockSpec, tensor_scale: ArrayLike | None) -> ArrayLike | None:
    if tensor_scale is None:
        return None
    if not spec.format.has_tensor_scale:
        raise ValueError("only format 'nvfp4' has a tensor_scale; omit it")
    array = as_array("tensor_scale", tensor_scale)
    if isinstance(array, Array):
        return jnp.asarray(lax.stop_gradient(array), FLOAT32)
    with np.errstate(over="ignore"):
        converted = np.asarray(array, FLOAT32)
    if not np.all((converted > 0) & (converted < np.inf)):
        raise ValueError(f"tensor_scale must be positive and finite in float32, got {array}")
    return converted


@functools.partial(jax.jit, static_argnums=(0, 1))
def _bind_quantization(
    primitive: Primitive, spec: BlockSpec, x: Array, tensor_scale: Array | None, key: Array | None
) -> Array:
    if tensor_scale is not None:
        spec.check_tensor_scale(tensor_scale.shape, x.shape)
    operands = {"x": x, "tensor_scale": tensor_scale, "key_data": get_key_data(spec.rounding, key)}
    return bind_named(primitive, operands, spec=spec)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _quantize_blocks(
    format: str, spec: BlockSpec, x: Array, tensor_scale: Array | None, key: Array | None
) -> QuantizedArray:
    results = _bind_quantization(quantize_blocks_p, spec, x, tensor_scale, key)
    # The primitive does not return a tensor_scale that is its operand.
    given = [] if tensor_scale is None else [replace_invalid_tensor_scale(tensor_scale)[0]]
    arrays = dict(zip(spec.format.array_names, [*results, *given], strict=True))
    return QuantizedArray(
        **arrays, format=format, block_shape=spec.block_shape, shape=x.shape, dtype=x.dtype
    )


@functools.partial(jax.jit, static_argnums=1)
def _dequantize_blocks(quantized: QuantizedArray, dtype: np.dtype | None) -> Array:
    check_arrays(quantized)  # tree operations may have changed them
    spec, names = get_spec(quantized), ("data", "scales", "zero_points", "tensor_scale")
    padding = get_unpacked_shape(spec, quantized.data.shape, 0)[-1] - quantized.shape[-1]
    operands = {name: getattr(quantized, name) for name in names}
    return bind_named(
        dequantize_blocks_p,
        operands,
        spec=spec,
        padding=padding,
        dtype=quantized.dtype if dtype is None else dtype,
    )
