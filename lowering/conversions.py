"""Moves between float formats that lose nothing, subnormals included.

`by_hardware` lists the formats that the platform converts to and from float32 in an instruction.
XLA's own code for the others is many times slower than this.
"""

from collections.abc import Container

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array, lax

from .dtypes import BFLOAT16, E8M0, FLOAT16, FLOAT32, FLOAT64
from .formats import format_of, from_bits, magnitude_bits, to_bits, with_sign_of
from .workarounds import pin_precision

_SINGLE = format_of(FLOAT32)


def widen(x: Array, by_hardware: Container[np.dtype] = (FLOAT16,)) -> Array:
    """The value of `x` as float32. Wider floats stay as they are."""
    if x.dtype in by_hardware:
        return pin_precision(x).astype(FLOAT32)
    if x.dtype == BFLOAT16:
        return from_bits(to_bits(x).astype(jnp.int32) << 16, FLOAT32)
    if x.dtype == E8M0:
        return _decode_power_of_two(x)
    return _decode(x) if x.dtype.itemsize == 1 else x


def narrow(x: Array, dtype: np.dtype, by_hardware: Container[np.dtype] = (FLOAT16,)) -> Array:
    """Undoes `widen`, for a `dtype` that holds every value of `x`."""
    if dtype == BFLOAT16 and dtype not in by_hardware:
        return from_bits(to_bits(x) >> 16, dtype)
    return x.astype(dtype)


def to_float64(x: Array) -> Array:
    """The value of a float32 or float64 `x`. The CPU's own conversion reads a subnormal as zero."""
    if x.dtype == FLOAT64:
        return x
    normal, units = pin_precision(x).astype(FLOAT64), magnitude_bits(x)
    subnormal = with_sign_of(normal, units.astype(FLOAT64) * 2.0**-149)
    return jnp.where(units < _SINGLE.binade, subnormal, normal)


def _decode(x: Array) -> Array:
    small = format_of(x.dtype)
    bits = to_bits(x).astype(jnp.int32)
    magnitude = bits & ~small.sign
    extra_places = _SINGLE.mantissa_bits - small.mantissa_bits
    normal = ((magnitude - small.one) << extra_places) + _SINGLE.one
    subnormal = magnitude.astype(FLOAT32) * float(ml_dtypes.finfo(x.dtype).smallest_subnormal)
    result = jnp.where(magnitude < small.binade, to_bits(subnormal), normal)
    if small.has_infinity:
        result = jnp.where(magnitude == small.largest, _SINGLE.largest, result)
    is_nan = magnitude > small.largest if small.has_negative_zero else bits == small.sign
    result = jnp.where(is_nan, _SINGLE.pattern(np.nan), result)
    return from_bits(result | (bits & _SINGLE.sign), FLOAT32)


def _decode_power_of_two(x: Array) -> Array:
    exponent = lax.bitcast_convert_type(x, jnp.uint8).astype(jnp.int32)
    # The least exponent is a subnormal in float32, and the greatest is NaN.
    is_extreme = (exponent == 0) | (exponent == 255)
    top_of_mantissa = jnp.where(is_extreme, np.int32(_SINGLE.binade // 2), 0)
    return from_bits((exponent << _SINGLE.mantissa_bits) | top_of_mantissa, FLOAT32)
