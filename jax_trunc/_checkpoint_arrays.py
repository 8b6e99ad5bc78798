"""Converts the arrays that checkpoints hold into those that a `QuantizedArray` stores."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ._primitives.blocks import call_with_auto_axes, resize_aval
from ._validation import as_array
from .lowering.blocks.formats import BlockFormat
from .lowering.blocks.packing import get_packed_length, pack_from_dtype
from .lowering.formats.dtypes import FLOAT32, is_integer
from .lowering.formats.host_arrays import downcast_checked

_UINT8 = np.dtype("uint8")


def is_unpacked(fmt: BlockFormat, data: ArrayLike) -> bool:
    has_code_dtype = isinstance(data, Array | np.ndarray) and data.dtype == fmt.code_dtype
    return fmt.bit_width < 8 and has_code_dtype and np.ndim(data) > 0


def convert_data(fmt: BlockFormat, value: ArrayLike) -> Array:
    data = _narrow_host_value("data", value, fmt.data_dtype)
    if is_unpacked(fmt, data):
        # NumPy stores each code in a byte, and JAX may lack arrays of its dtype.
        packed: Array = _pack(data if isinstance(data, Array) else data.view(_UINT8), fmt)
        return packed
    if data.dtype in (_UINT8, np.int8) and not is_integer(fmt.code_dtype):
        data = data.view(fmt.data_dtype)
    if data.dtype != fmt.data_dtype and is_integer(data.dtype):
        hint = ", and for compressed-tensors' int4 also format 'uint4' and zero_points=8"
        raise TypeError(
            f"data of dtype {data.dtype} is ambiguous for {fmt.code_dtype} codes: if it holds "
            f"their bytes, pass data.view('{fmt.data_dtype}')"
            f"{hint * (fmt.code_dtype == jnp.int4 and data.dtype == np.int32)}; if each element "
            f"is the value of one code, pass data.astype('{fmt.code_dtype}')"
        )
    return jnp.asarray(data)


def convert_scales(fmt: BlockFormat, value: ArrayLike) -> Array:
    scales = _narrow_host_value("scales", value, fmt.scale_dtype)
    if scales.dtype != _UINT8:
        return jnp.asarray(scales)
    if fmt.scale_dtype == FLOAT32:
        raise TypeError(
            "scales of dtype uint8 are ambiguous for a format with float32 scales: if they are "
            "E8M0 exponents, pass scales.view('float8_e8m0fnu'); if they are integer factors, pass "
            "scales.astype('float32')"
        )
    return jnp.asarray(scales.view(fmt.scale_dtype))


def convert_zero_points(value: ArrayLike, scales: Array) -> Array:
    zero_points = jnp.asarray(_narrow_host_value("zero_points", value, _UINT8))
    return (
        zero_points if zero_points.ndim else jnp.full_like(scales, zero_points, zero_points.dtype)
    )


def convert_tensor_scale(value: ArrayLike) -> Array:
    return jnp.asarray(_narrow_host_value("tensor_scale", value, FLOAT32))


def _narrow_host_value(name: str, value: ArrayLike, dtype: np.dtype) -> Array | np.ndarray:
    """Converts Python and 64-bit host values to `dtype`, or to the bytes of an 8-bit float."""
    if isinstance(array := as_array(name, value), Array):
        return array
    array = np.asarray(array)
    if array.dtype.itemsize != 8 or not (dtype == FLOAT32 or is_integer(array.dtype)):
        return array
    if dtype == FLOAT32:
        return downcast_checked(name, array.astype(float), dtype, f"change {name}")
    return downcast_checked(name, array, dtype if is_integer(dtype) else _UINT8, f"change {name}")


@functools.partial(jax.jit, static_argnums=1)
def _pack(codes: Array, fmt: BlockFormat) -> Array:
    shape = (*codes.shape[:-1], get_packed_length(codes.shape[-1], fmt.bit_width))
    pack = functools.partial(pack_from_dtype, bit_width=fmt.bit_width)
    return call_with_auto_axes(pack, resize_aval(jax.typeof(codes), shape, _UINT8), codes)
