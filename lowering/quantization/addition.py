"""Adds an update to a parameter in float32, with the same result on every platform."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..context import CallContext
from ..conversions import upcast_to_float32
from ..formats.bits import copy_sign, from_bits, get_magnitude_bits, get_sign_bit, to_bits
from ..formats.dtypes import FLOAT32, get_bit_width, is_integral
from ..formats.float_format import get_float_format
from ..indexing import broadcast_like
from ..xla_workarounds import clear_sign_bit
from .cast import clamp_magnitude
from .kernels import convert_step

_FLOAT32 = get_float_format(FLOAT32)
_PRESCALE_BITS = 64 * _FLOAT32.min_normal_bits  # added to an encoding, it multiplies by 2**64


def get_sum_dtype(param_dtype: np.dtype) -> np.dtype:
    is_narrow = not is_integral(param_dtype) and get_bit_width(param_dtype) < 32
    return FLOAT32 if is_narrow else param_dtype


def add_update(context: CallContext, param: Array, update: Array) -> Array:
    """For a `param` of 8 bits or fewer, a finite sum is clamped to the range of its dtype."""
    if get_sum_dtype(param.dtype) == param.dtype:
        return (param + broadcast_like(update, param)).astype(param.dtype)
    update = convert_step(context, update, FLOAT32)
    total = _add_exactly(upcast_to_float32(context.backend, param), broadcast_like(update, param))
    if (fmt := get_float_format(param.dtype)).bit_width > 8:
        return total
    return jnp.where(jnp.isinf(total), total, clamp_magnitude(total, fmt.max_finite))


def _add_exactly(left: Array, right: Array) -> Array:
    """IEEE 754's sum, also where subnormals are flushed.

    Two tiny operands are prescaled by adding to their exponents. Otherwise a subnormal operand is
    negligible, and the sum is not subnormal.
    """
    # The exponent field of the union is below that of the prescale only if both of theirs are.
    is_tiny = get_magnitude_bits(left) | get_magnitude_bits(right) < _PRESCALE_BITS
    prescale_bits = jnp.where(is_tiny, np.int32(_PRESCALE_BITS), 0)
    min_normal_bits = prescale_bits + _FLOAT32.min_normal_bits
    min_normal = from_bits(min_normal_bits, FLOAT32)

    def prescale(x: Array) -> Array:
        normal_bits = get_magnitude_bits(x) + prescale_bits
        # A subnormal has gained an implicit bit, which this removes.
        subnormal = 2 * from_bits(normal_bits, FLOAT32) - min_normal
        return from_bits(jnp.minimum(normal_bits, to_bits(subnormal)) | get_sign_bit(x), FLOAT32)

    total = prescale(left) + prescale(right)
    # This sum has the ULP of the subnormals, so its mantissa encodes one.
    subnormal_bits = to_bits(clear_sign_bit(total) + min_normal) - min_normal_bits
    magnitude_bits = jnp.maximum(subnormal_bits, get_magnitude_bits(total) - prescale_bits)
    return copy_sign(from_bits(magnitude_bits, FLOAT32), total)
