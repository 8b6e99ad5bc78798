"""Kernels on the encoding of a float, without conversion: the fastest method up to 8 bits.

Each takes the signed integers from `to_bits`. A carry out of the mantissa increments the exponent,
so it yields the next power of two, or infinity.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..formats.float_format import FloatFormat


class RoundingBits(NamedTuple):
    """What a rounding decision depends on, apart from the discarded bits themselves."""

    discard_mask: Array | int
    half_ulp_minus_one: Array | int  # the largest discarded value that is below half an ULP
    is_even: Array | int  # 1 where the lowest retained bit is clear, else 0
    is_negative: Array


# Returns the largest discarded value that rounds toward zero. Larger ones round away from zero.
RoundingThresholdFn = Callable[[RoundingBits], Array | int]


def round_to_integral(threshold: RoundingThresholdFn, bits: Array, fmt: FloatFormat) -> Array:
    mask, half_bits = _compute_fraction_mask(bits, fmt), fmt.encode_scalar(0.5)
    is_below_one = mask == ~fmt.sign_mask
    # With this offset, the bit above the fraction is the parity of the integer part from 0.5 up.
    offset_from_half = (bits & ~fmt.sign_mask) - half_bits
    integer_lsb = offset_from_half & (mask + 1)
    rounding_bits = RoundingBits(
        discard_mask=mask,
        half_ulp_minus_one=jnp.where(is_below_one, half_bits - 1, mask >> 1),
        is_even=(integer_lsb == 0).astype(bits.dtype),
        is_negative=bits < 0,
    )
    increment = jnp.minimum(mask, fmt.one_bits - 1) + 1
    return (bits & ~mask) + jnp.where((bits & mask) > threshold(rounding_bits), increment, 0)


def shift_right_rounded(threshold: RoundingThresholdFn, bits: Array, bit_count: int) -> Array:
    """Discards the `bit_count` lowest bits, with a carry if their value exceeds the threshold."""
    mask = (1 << bit_count) - 1
    rounding_bits = RoundingBits(mask, mask >> 1, 1 - ((bits >> bit_count) & 1), bits < 0)
    return (bits + (mask - threshold(rounding_bits))) >> bit_count


def sign(bits: Array, fmt: FloatFormat) -> Array:
    magnitude = bits & ~fmt.sign_mask
    is_zero_or_nan = (magnitude == 0) | (magnitude > fmt.max_non_nan_bits)
    return (bits & fmt.sign_mask) | jnp.where(is_zero_or_nan, magnitude, fmt.one_bits)


def frac(bits: Array, fmt: FloatFormat) -> Array:
    magnitude, mantissa_bits = bits & ~fmt.sign_mask, fmt.mantissa_bits
    # The fraction of a magnitude of at least one, as a fixed-point number with mantissa_bits bits.
    fraction = magnitude
    for exponent in range(1, mantissa_bits + 1):
        is_in_binade = magnitude >= fmt.one_bits + exponent * fmt.min_normal_bits
        fraction = jnp.where(is_in_binade, magnitude << exponent, fraction)
    fraction &= fmt.min_normal_bits - 1
    # An encoding is a concave, piecewise linear function of its value, with one piece per binade.
    # So it is the minimum of those linear functions.
    encoded = jnp.where(fraction == 0, fraction, fmt.one_bits)
    for exponent in range(mantissa_bits):
        start, stop = (fmt.encode_scalar(2.0 ** (exponent + i - mantissa_bits)) for i in (0, 1))
        slope, intercept = (stop - start) >> exponent, 2 * start - stop
        encoded = jnp.minimum(encoded, fraction * slope + intercept)
    is_passthrough = (magnitude < fmt.one_bits) | (magnitude > fmt.max_non_nan_bits)
    return jnp.where(is_passthrough, bits, (bits & fmt.sign_mask) | encoded)


def _compute_fraction_mask(bits: Array, fmt: FloatFormat) -> Array:
    """Masks the bits below the binary point: for a magnitude below one, all but the sign.

    It takes one select per binade, because x86 has no variable shift for narrow integers.
    """
    magnitude = bits & ~fmt.sign_mask
    mask = jnp.full_like(bits, ~fmt.sign_mask)
    for exponent in range(fmt.mantissa_bits + 1):
        is_in_binade = magnitude >= fmt.one_bits + exponent * fmt.min_normal_bits
        mask = jnp.where(is_in_binade, (fmt.min_normal_bits >> exponent) - 1, mask)
    return mask
