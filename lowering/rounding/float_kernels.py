"""Kernels on float32 and float64 that use the hardware's rounding instructions.

Two rules keep them exact. CPU arithmetic and comparisons read a subnormal as zero, so whatever
depends on one is decided on the bits. And `x` is never a direct operand of a sum, which LLVM could
contract with the product that produced `x`.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from ..formats.bits import copy_sign, from_bits, to_bits
from ..formats.float_format import get_float_format
from ..xla_workarounds import clear_sign_bit, select_bits

UnaryFn = Callable[[Array], Array]


def emulate_floor(x: Array) -> Array:
    """For Mosaic GPU, whose only rounding instruction is to nearest."""
    nearest = round_half_even(x)
    return jnp.where(nearest > x, nearest - 1, nearest)


def emulate_ceil(x: Array) -> Array:
    nearest = round_half_even(x)
    return copy_sign(clear_sign_bit(jnp.where(nearest < x, nearest + 1, nearest)), x)


def trunc(floor: UnaryFn, x: Array) -> Array:
    return copy_sign(floor(clear_sign_bit(x)), x)


def round_half_even(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def round_half_away(floor: UnaryFn, x: Array) -> Array:
    # Adding 0.5 itself would round 0.49999997 up to 1.
    just_below_half = 0.5 - 2.0 ** -(get_float_format(x.dtype).mantissa_bits + 2)
    return copy_sign(floor(clear_sign_bit(x) + just_below_half), x)


def round_to_odd(floor: UnaryFn, x: Array) -> Array:
    magnitude = clear_sign_bit(x)
    odd_neighbour = 2 * floor(magnitude / 2) + 1
    return copy_sign(jnp.where(floor(magnitude) == magnitude, magnitude, odd_neighbour), x)


def frac(floor: UnaryFn, x: Array) -> Array:
    # No float above the limit has a fraction, and clamping gives infinity none either.
    limit, magnitude = 2.0 ** get_float_format(x.dtype).mantissa_bits, clear_sign_bit(x)
    clamped = jnp.where(magnitude > limit, limit, magnitude)
    # Below one the result is x itself, which may be subnormal.
    return copy_sign(select_bits(magnitude < 1, magnitude, clamped - floor(clamped)), x)


def clamp_negative_subnormals(x: Array) -> Array:
    fmt = get_float_format(x.dtype)
    # As signed integers, the negative subnormals are the smallest encodings after -0.
    return from_bits(_clamp_nonzero_bits(to_bits(x), fmt.sign_mask + fmt.min_normal_bits), x.dtype)


def clamp_positive_subnormals(x: Array) -> Array:
    fmt = get_float_format(x.dtype)
    # As unsigned integers, the positive subnormals are the smallest encodings after +0.
    unsigned = lax.bitcast_convert_type(x, f"uint{fmt.bit_width}")
    return lax.bitcast_convert_type(_clamp_nonzero_bits(unsigned, fmt.min_normal_bits), x.dtype)


def clamp_subnormals(x: Array) -> Array:
    return clamp_negative_subnormals(clamp_positive_subnormals(x))


def _clamp_nonzero_bits(bits: Array, minimum: int) -> Array:
    """`max(bits, minimum)`, except that the dtype's minimum, a zero, wraps around and is kept."""
    # A select, because Mosaic has no unsigned maximum on TPU.
    return jnp.where(bits - 1 < minimum - 1, minimum - 1, bits - 1) + 1
