"""Exact conversions between float formats, subnormals included.

Unless a format is native to the platform, XLA's own conversion is many times slower than these.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .backends import Backend
from .formats.bits import copy_sign, from_bits, get_magnitude_bits, to_bits
from .formats.dtypes import E8M0, FLOAT16, FLOAT32, FLOAT64
from .formats.float_format import FloatFormat, get_float_format
from .xla_workarounds import prevent_excess_precision

_FLOAT32_FORMAT = get_float_format(FLOAT32)


def count_truncated_bits(fmt: FloatFormat, source: FloatFormat = _FLOAT32_FORMAT) -> int:
    """Returns `n` if `fmt` is `source` without its `n` lowest bits, as bfloat16 is; otherwise 0."""
    has_same_exponents = fmt.has_infinity and fmt.bias == source.bias
    return max(source.mantissa_bits - fmt.mantissa_bits, 0) if has_same_exponents else 0


def upcast_to_float32(backend: Backend, x: Array) -> Array:
    """Returns the value of `x` as float32. Wider floats are returned unchanged."""
    fmt = get_float_format(x.dtype)
    if x.dtype in backend.native_dtypes:
        return prevent_excess_precision(x).astype(FLOAT32)
    if shift := count_truncated_bits(fmt):
        return from_bits(to_bits(x).astype(jnp.int32) << shift, FLOAT32)
    if not fmt.is_signed:
        return decode_power_of_two(x)
    return x if fmt.bit_width >= 32 else decode_minifloat(to_bits(x).astype(jnp.int32), fmt)


def downcast_exact(backend: Backend, x: Array, dtype: np.dtype) -> Array:
    """Inverts `upcast_to_float32`, for a `dtype` that can represent every value of `x`."""
    shift = count_truncated_bits(get_float_format(dtype))
    if shift and dtype not in backend.native_dtypes:
        return from_bits(to_bits(x) >> shift, dtype)
    return x.astype(dtype)


def to_float64(x: Array) -> Array:
    """Converts float32 or float64. The CPU's own conversion reads a subnormal as zero."""
    if x.dtype == FLOAT64:
        return x
    normal, magnitude = prevent_excess_precision(x).astype(FLOAT64), get_magnitude_bits(x)
    subnormal = copy_sign(magnitude.astype(FLOAT64) * _FLOAT32_FORMAT.min_subnormal, normal)
    return jnp.where(magnitude < _FLOAT32_FORMAT.min_normal_bits, subnormal, normal)


def decode_minifloat(bits: Array, fmt: FloatFormat) -> Array:
    """Returns the float32 values of encodings in `fmt` that are sign-extended to int32."""
    magnitude = bits & ~fmt.sign_mask
    shift = _FLOAT32_FORMAT.mantissa_bits - fmt.mantissa_bits
    normal = ((magnitude - fmt.one_bits) << shift) + _FLOAT32_FORMAT.one_bits
    subnormal = magnitude.astype(FLOAT32) * fmt.min_subnormal
    result = jnp.where(magnitude < fmt.min_normal_bits, to_bits(subnormal), normal)
    if fmt.has_infinity:
        is_infinite = magnitude == fmt.max_non_nan_bits
        result = jnp.where(is_infinite, _FLOAT32_FORMAT.max_non_nan_bits, result)
    is_nan = magnitude > fmt.max_non_nan_bits if fmt.has_negative_zero else bits == fmt.nan_bits
    result = jnp.where(is_nan, _FLOAT32_FORMAT.nan_bits, result)
    return from_bits(result | (bits & _FLOAT32_FORMAT.sign_mask), FLOAT32)


def decode_codes(backend: Backend, bits: Array, fmt: FloatFormat) -> Array:
    """As `decode_minifloat`, in fewer instructions where `fmt` embeds in float16."""
    float16 = get_float_format(FLOAT16)
    has_same_specials = fmt.has_infinity == (fmt.exponent_bits == float16.exponent_bits)
    if not (backend.has_float16_subnormals and fmt.has_negative_zero and has_same_specials):
        return decode_minifloat(bits, fmt)
    shift = float16.mantissa_bits - fmt.mantissa_bits
    embedded = (bits.astype(jnp.int16) << shift) & (float16.sign_mask | (~fmt.sign_mask << shift))
    if fmt.has_nan and not fmt.has_infinity:
        is_nan = (embedded & ~float16.sign_mask) == fmt.nan_bits << shift
        embedded |= jnp.where(is_nan, np.int16(float16.nan_bits), 0)
    # The mask keeps XLA from merging the rebiasing with a later constant factor.
    return prevent_excess_precision(
        from_bits(embedded, FLOAT16).astype(FLOAT32) * 2.0 ** (float16.bias - fmt.bias)
    )


def decode_power_of_two(x: Array) -> Array:
    """Returns the float32 value of `float8_e8m0fnu`, or of its bytes."""
    exponent = lax.bitcast_convert_type(x, jnp.uint8).astype(jnp.int32)
    # In float32, the least value (a subnormal) and NaN both have only the top mantissa bit set.
    has_mantissa = (exponent == 0) | (exponent == get_float_format(E8M0).nan_bits)
    mantissa = jnp.where(has_mantissa, np.int32(_FLOAT32_FORMAT.min_normal_bits // 2), 0)
    return from_bits((exponent << _FLOAT32_FORMAT.mantissa_bits) | mantissa, FLOAT32)
