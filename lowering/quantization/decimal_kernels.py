"""Rounds the shortest decimal that identifies a float, without computing that decimal.

Let `below` and `above` be the floats nearest to the two multiples of `10**-decimals` around `x`.
If either equals `x`, its shortest decimal is such a multiple, so `x` is the result. Otherwise that
decimal lies strictly between them, and only a tie needs more than the binary value of `x`.

`x * 10**decimals` must be exact. It is either a sum of two floats, or a narrower `x` is widened to
float64.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...tiling.operations import DIRECTED_MODES, RoundingMode
from ..backends import Backend
from ..context import CallContext
from ..conversions import downcast_exact, upcast_to_float32
from ..formats.bits import copy_sign, from_bits, to_bits
from ..formats.dtypes import FLOAT64, allow_64_bits, get_bit_width, is_integral
from ..formats.float_format import get_float_format
from ..xla_workarounds import (
    clear_sign_bit,
    prevent_excess_precision,
    prevent_fma_contraction,
    select_bits,
)
from .cast import cast_to_nearest
from .division import divide

ALL_DECIMALS = 1074  # no float has more, so rounding to these changes nothing
# The largest exponents for which `10**n` times a float32, and `10**n` itself, are exact in float64.
_MAX_FLOAT32_DECIMALS, _MAX_FLOAT64_DECIMALS = 12, 22
_MAX_TWO_TERM_DECIMALS = 10  # `10**n` is exact in float32
# `k / 10**n` is at least `2**-25 / 5**n` from a float32 rounding boundary, in relative terms. Up to
# this `n`, that exceeds the error of a product with the reciprocal.
_MAX_RECIPROCAL_DECIMALS = 10
# The gap above a power of two is twice the gap below, so the multiple above may identify it while a
# nearer one below does not. That occurs only for these pairs of mantissa bits and decimals;
# a test derives them.
_ASYMMETRIC_CASES = {(10, 5), (52, -11), (52, -21)}


class _ScaledValue(NamedTuple):
    """`x * 10**decimals` is `integer_part + 0.5 + midpoint_offset / unit`.

    At an exact tie, `nearest_integer` may be either neighbour.
    """

    integer_part: Array
    nearest_integer: Array
    midpoint_offset: Array
    unit: float = 1


def check_decimals(decimals: int, dtype: np.dtype) -> None:
    if is_integral(dtype):
        if decimals < 0:
            raise TypeError(f"decimals={decimals} needs a float, got {dtype}; convert x")
        return
    if get_bit_width(dtype) < 16:
        raise TypeError(f"decimals needs a float of 16 bits or more, got {dtype}; convert x")
    limit = _MAX_FLOAT64_DECIMALS if get_bit_width(dtype) == 64 else _MAX_FLOAT32_DECIMALS
    if abs(decimals) > limit and decimals != ALL_DECIMALS:
        raise ValueError(f"decimals must be in [-{limit}, {limit}] for {dtype}, got {decimals}")


def round_to_decimals(backend: Backend, mode: RoundingMode, decimals: int, x: Array) -> Array:
    if is_integral(x.dtype) or decimals == ALL_DECIMALS:
        return x
    value = upcast_to_float32(backend, x)
    magnitude, precision = clear_sign_bit(value), get_float_format(value.dtype).mantissa_bits
    fmt = get_float_format(x.dtype)
    is_widened = fmt.bit_width < 64 and abs(decimals) > _MAX_TWO_TERM_DECIMALS
    if (is_widened or fmt.bit_width == 64) and not backend.has_float64:
        raise ValueError(
            f"decimals={decimals} of {x.dtype} needs float64, which this platform lacks; keep x "
            f"within 32 bits, and abs(decimals) within {_MAX_TWO_TERM_DECIMALS}"
        )
    is_widened |= fmt.bit_width == 32 and backend.has_float64  # there it is the faster method

    def to_nearest_float(multiple: Array) -> Array:
        if decimals > (_MAX_RECIPROCAL_DECIMALS if is_widened else 0):
            unscaled = _divide_exactly(backend, multiple, 10.0**decimals)
        else:
            unscaled = multiple * 10.0**-decimals
        if fmt.bit_width == 32:  # it is never subnormal, so the hardware's conversion is exact
            return unscaled.astype(x.dtype)
        return upcast_to_float32(backend, cast_to_nearest(backend, unscaled, x.dtype))

    def equals_x(candidate: Array) -> Array:
        return to_bits(candidate) == to_bits(magnitude)  # a float comparison would flush

    def round_to_nearest(scaled: _ScaledValue) -> Array:
        integer_part, nearest_integer, midpoint_offset, unit = scaled
        midpoint = integer_part + 0.5
        tie_integer = integer_part + 1 if mode is RoundingMode.ROUND_AWAY else jnp.rint(midpoint)
        # The midpoint is the shortest decimal if it identifies x, and no other decimal of its
        # length is closer. From 2**precision on it is not a float, but always identifies x.
        is_closest = jnp.abs(midpoint_offset) <= unit / 20
        identifies_x = equals_x(to_nearest_float(midpoint))
        if not is_widened:
            identifies_x |= integer_part >= 2.0**precision
        nearest = to_nearest_float(nearest_integer)
        tied = to_nearest_float(jnp.where(is_closest, tie_integer, nearest_integer))
        result = jnp.where(identifies_x & ~equals_x(nearest), tied, nearest)
        if (fmt.mantissa_bits, decimals) not in _ASYMMETRIC_CASES:
            return result
        above = to_nearest_float(integer_part + 1)
        return jnp.where(equals_x(above), above, result)

    def round_directed(integer_part: Array) -> Array:
        below, above = to_nearest_float(integer_part), to_nearest_float(integer_part + 1)
        is_negative = to_bits(value) < 0
        is_away_by_mode = {RoundingMode.FLOOR: is_negative, RoundingMode.CEIL: ~is_negative}
        is_away = is_away_by_mode.get(mode, jnp.bool(False))
        return jnp.where(equals_x(above) | (is_away & ~equals_x(below)), above, below)

    with allow_64_bits(is_widened):
        scale = _scale_in_float64 if is_widened else _scale_in_two_terms
        scaled = scale(backend, magnitude, decimals)
        is_directed = mode in DIRECTED_MODES
        result = round_directed(scaled.integer_part) if is_directed else round_to_nearest(scaled)
        if not is_widened:  # there the multiples are denser than the floats, or have overflowed
            result = select_bits(scaled.integer_part < 2.0 ** (precision + 1), result, magnitude)
    return downcast_exact(backend, copy_sign(result, value), x.dtype)


def _scale_in_float64(backend: Backend, magnitude: Array, decimals: int) -> _ScaledValue:
    """For negative `decimals` the product is inexact, but only where `x` is a multiple or a tie."""
    scaled = magnitude.astype(FLOAT64) * 10.0**decimals
    integer_part = lax.floor(scaled)
    return _ScaledValue(integer_part, jnp.rint(scaled), scaled - (integer_part + 0.5))


def _scale_in_two_terms(backend: Backend, magnitude: Array, decimals: int) -> _ScaledValue:
    power = 10.0 ** abs(decimals)
    if decimals > 0:
        product, error = _multiply_exactly(magnitude, power)
        integer_part, unit = lax.floor(product), 1.0
        is_too_large = (product == integer_part) & (error < 0) & (integer_part > 0)
        fraction = product - integer_part + is_too_large.astype(magnitude.dtype)
        offset = prevent_excess_precision(fraction - 0.5) + error
    else:
        integer_part, unit = lax.floor(_divide_exactly(backend, magnitude, power)), power
        product, error = _multiply_exactly(integer_part, power)
        remainder = magnitude - product - error
        is_too_large = remainder < 0
        offset = remainder + jnp.where(is_too_large, power / 2, -power / 2)
    integer_part -= is_too_large.astype(magnitude.dtype)
    nearest_integer = jnp.where(offset > 0, integer_part + 1, integer_part)
    return _ScaledValue(integer_part, nearest_integer, offset, unit)


def _multiply_exactly(x: Array, constant: float) -> tuple[Array, Array]:
    """Dekker's product: returns the rounded product and its error, from half-length factors."""
    low_bit_count = (get_float_format(x.dtype).mantissa_bits + 2) // 2
    half, mask = 1 << (low_bit_count - 1), -(1 << low_bit_count)
    x_high = from_bits((to_bits(x) + half) & mask, x.dtype)
    constant_bits = np.array(constant, x.dtype).view(to_bits(x).dtype)
    constant_high = float(((constant_bits + half) & mask).view(x.dtype))
    x_low, constant_low = x - x_high, constant - constant_high
    product = prevent_fma_contraction(x * constant)
    error = x_high * constant_high - product + x_high * constant_low + x_low * constant_high
    return product, error + x_low * constant_low


def _divide_exactly(backend: Backend, x: Array, constant: float) -> Array:
    """No subnormal `x` matters here."""
    return divide(CallContext(backend, may_flush=False), x, jnp.asarray(constant, x.dtype))
