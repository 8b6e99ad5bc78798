"""Stores codes of fewer than 8 bits in bytes. This layout is a stored format.

4-bit codes are packed two per byte along the last axis, the earlier in the low nibble, and an odd
length is padded with 0. A 6-bit code occupies the low bits of a byte.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..conversions import decode_minifloat
from ..formats.bits import from_bits
from ..formats.dtypes import ARRAY_FLOAT_DTYPES, get_bit_width, is_integer
from ..formats.float_format import get_float_format
from ..indexing import repeat_blocks, resize_axis
from ..xla_workarounds import check_float6_support, combine_nibbles


def get_packed_length(length: int, bit_width: int) -> int:
    return (length + 1) // 2 if bit_width == 4 else length


def pack_codes(codes: Array, bit_width: int) -> Array:
    """Packs the low `bit_width` bits of each integer into uint8."""
    codes = codes.astype(jnp.int32) & ((1 << bit_width) - 1)
    if bit_width != 4:
        return codes.astype(jnp.uint8)
    padded = resize_axis(codes, codes.ndim - 1, 2 * get_packed_length(codes.shape[-1], bit_width))
    return combine_nibbles(padded).astype(jnp.uint8)


def unpack_codes(data: Array, bit_width: int, length: int, *, is_signed: bool) -> Array:
    """Inverts `pack_codes`. Returns int8 with the top bit of each code extended, or uint8."""
    bits = data.astype(jnp.int32)
    if bit_width == 4:
        bits = repeat_blocks(bits, (2,), (*data.shape[:-1], length))
        bits >>= 4 * (lax.broadcasted_iota(jnp.int32, bits.shape, bits.ndim - 1) & 1)
    if not is_signed:
        return (bits & ((1 << bit_width) - 1)).astype(jnp.uint8)
    return (bits << (32 - bit_width) >> (32 - bit_width)).astype(jnp.int8)


def unpack_to_dtype(data: Array, dtype: np.dtype, length: int) -> Array:
    """Inverts `pack_codes`, into the codes' own `dtype`."""
    bits = unpack_codes(data, get_bit_width(dtype), length, is_signed=True)
    if is_integer(dtype) or dtype in ARRAY_FLOAT_DTYPES:
        return from_bits(bits, dtype)
    check_float6_support(dtype)
    return decode_minifloat(bits.astype(jnp.int32), get_float_format(dtype)).astype(dtype)


def pack_from_dtype(codes: Array, bit_width: int) -> Array:
    """Inverts `unpack_to_dtype`. XLA has no bitcast of float6, so floats are encoded by value."""
    if is_integer(codes.dtype):
        return pack_codes(codes, bit_width)
    sign_bit, values = 1 << (bit_width - 1), codes.astype(jnp.float32)
    encodings = jnp.where(jnp.signbit(values), sign_bit, jnp.int32(0))
    for magnitude in np.arange(1, sign_bit, dtype=np.uint8).view(codes.dtype):
        encodings += (jnp.abs(values) >= float(magnitude)).astype(jnp.int32)
    return pack_codes(encodings, bit_width)
