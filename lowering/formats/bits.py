"""Bitcasts between floats and signed integers, and operations on the sign bit."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .dtypes import get_bit_width, is_integral
from .float_format import FloatFormat, get_float_format


def to_bits(x: Array) -> Array:
    """Returns the encoding of `x` as signed integers of 8 bits or more. Integers are unchanged."""
    if not is_integral(x.dtype):
        x = lax.bitcast_convert_type(x, f"int{get_bit_width(x.dtype)}")
    return x.astype(jnp.int8) if get_bit_width(x.dtype) < 8 else x


def from_bits(bits: Array, dtype: np.dtype) -> Array:
    if is_integral(dtype):
        return bits.astype(dtype)
    return lax.bitcast_convert_type(bits.astype(f"int{get_bit_width(dtype)}"), dtype)


def get_magnitude_bits(x: Array) -> Array:
    return to_bits(x) & ~get_float_format(x.dtype).sign_mask


def get_sign_bit(x: Array) -> Array:
    return to_bits(x) & get_float_format(x.dtype).sign_mask


def copy_sign(magnitude: Array, x: Array) -> Array:
    """Returns `magnitude`, whose sign bit must be clear, with the sign of `x`."""
    return from_bits(to_bits(magnitude) | get_sign_bit(x), x.dtype)


def get_magic_number(dtype: np.dtype) -> float:
    """Returns a float whose sum with any value below `2**(mantissa_bits - 1)` has ULP 1."""
    return 1.5 * 2.0 ** get_float_format(dtype).mantissa_bits


def round_with_magic_number(x: Array) -> Array:
    """Returns the nearest integer to a small `x`, from the low bits of its sum with that float."""
    magic_number = get_magic_number(x.dtype)
    return to_bits(x + magic_number) - get_float_format(x.dtype).encode_scalar(magic_number)


def canonicalize_negative_zero(result_bits: Array, input_bits: Array, fmt: FloatFormat) -> Array:
    """Replaces the encoding of -0 with +0, unless the input had that encoding too."""
    return jnp.where((result_bits == fmt.sign_mask) & (input_bits != fmt.sign_mask), 0, result_bits)
