"""Correctly rounded division by a step of any magnitude.

`x` is float32 or float64, and `step` has its dtype and broadcasts to its shape. Zero over zero is
zero. One prescale cannot serve both ends of the range, so `keeps_extremes` chooses. If it is true,
a quotient neither underflows to zero nor overflows early, but one below 2**-40 may be returned
larger than it is. If it is false, small quotients are exact, and one above 2**77 may overflow.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..context import CallContext
from ..conversions import decode_power_of_two
from ..formats.bits import copy_sign, from_bits, get_magnitude_bits, get_sign_bit, to_bits
from ..formats.dtypes import E8M0, FLOAT32, FLOAT64, allow_64_bits
from ..formats.float_format import get_float_format
from ..xla_workarounds import (
    clear_sign_bit,
    prevent_excess_precision,
    prevent_reciprocal_rewrite,
)
from .prescaling import (
    get_prescale_exponent,
    get_prescaled_min_subnormal,
    prescale_step,
    scale_magnitude,
    scale_subnormal,
)

_MAX_ERROR_ULPS = 4
_MAX_ACCURATE_DIVISOR = 2.0**111  # above it, a TPU before v6 is about 200 ULPs off


def divide(context: CallContext, x: Array, step: Array, keeps_extremes: bool = False) -> Array:
    method = context.backend.division if x.dtype == FLOAT32 else "exact"
    is_plain = not (context.may_flush or keeps_extremes)
    terms = (step,) if is_plain else _compute_step_terms(step, keeps_extremes)
    if method == "float64":
        if not is_plain:
            x = copy_sign(scale_magnitude(x, *context.expand_terms(terms[1:], x)), x)
        return _divide_in_float64(context, x, terms[0])
    divisor, *scaling = context.expand_terms(terms, x)
    if not is_plain:  # the divisor takes the sign of the quotient
        divisor = from_bits(to_bits(divisor) ^ get_sign_bit(x), x.dtype)
        x = scale_magnitude(x, *scaling)
    if method == "exact":
        return prevent_reciprocal_rewrite(x, divisor)
    factor = jnp.where(clear_sign_bit(divisor) > _MAX_ACCURATE_DIVISOR, 2.0**-32, jnp.ones_like(x))
    return correct_quotient(x, divisor, lax.div(x * factor, divisor * factor))


def _divide_in_float64(context: CallContext, x: Array, step: Array) -> Array:
    """A quotient of 24-bit numbers is never within 2**-49 of a rounding boundary.

    So a product with the float64 reciprocal rounds to the same float32.
    """
    with allow_64_bits():
        step = prevent_excess_precision(step).astype(FLOAT64)
        # The addend changes only a zero step, whose reciprocal is then huge but finite.
        reciprocal = 1 / copy_sign(clear_sign_bit(step) + 2.0**-500, step)
        product = prevent_excess_precision(x).astype(FLOAT64) * context.expand(reciprocal, x)
        return product.astype(FLOAT32)


def divide_by_power_of_two(
    context: CallContext, x: Array, step: Array, keeps_extremes: bool = False
) -> Array:
    """For a `step` in `float8_e8m0fnu` or its bytes, which needs only multiplications."""
    fmt, step_format = get_float_format(x.dtype), get_float_format(E8M0)
    biased = lax.bitcast_convert_type(step, jnp.uint8).astype(f"int{fmt.bit_width}")
    exponent = step_format.bias - biased  # of the reciprocal
    if not (context.may_flush or keeps_extremes) and x.dtype == FLOAT32:
        # Negating the exponent leaves NaN, 255, unchanged modulo 256.
        reciprocal = decode_power_of_two((2 * step_format.bias - biased).astype(jnp.uint8))
        return prevent_excess_precision(x) * context.expand_terms((reciprocal,), x)[0]

    def make_power(exponent: Array) -> Array:
        return from_bits((exponent + fmt.bias) << fmt.mantissa_bits, x.dtype)

    # The reciprocal may be subnormal, so it is split into two normal factors.
    first_factor = jnp.where(biased == step_format.nan_bits, np.nan, make_power(exponent >> 1))
    second_factor = make_power(exponent - (exponent >> 1))
    # Its lower limit keeps quotients from underflowing.
    scaled_ulp = make_power(
        jnp.maximum(exponent + fmt.min_exponent - fmt.mantissa_bits, fmt.min_exponent)
    )
    terms = context.expand_terms((first_factor, second_factor, scaled_ulp), x)
    normal = to_bits(clear_sign_bit(x * terms[0]) * terms[1])
    return copy_sign(from_bits(jnp.maximum(normal, scale_subnormal(x, terms[2])), x.dtype), x)


def _compute_step_terms(step: Array, keeps_extremes: bool) -> tuple[Array, ...]:
    """Returns the divisor, then the `factor` and `scaled_ulp` that scale the dividend."""
    fmt = get_float_format(step.dtype)
    prescaled = prescale_step(step, threshold=None if keeps_extremes else 1.0)
    exponent = get_prescale_exponent(step)
    # Unless the step is tiny, a lower limit on the dividend keeps quotients from underflowing.
    limit_offset = (exponent + fmt.mantissa_bits) * fmt.min_normal_bits
    limit = from_bits(get_magnitude_bits(step) - limit_offset, step.dtype)
    min_dividend = limit if keeps_extremes else jnp.zeros_like(step)
    scaled_ulp = jnp.where(prescaled.is_tiny, get_prescaled_min_subnormal(step), min_dividend)
    # A zero step becomes the smallest normal divisor, for which any non-zero dividend overflows.
    scaled_ulp = jnp.where(get_magnitude_bits(step) == 0, 2.0**exponent, scaled_ulp)
    divisor_bits = jnp.maximum(get_magnitude_bits(prescaled.step), fmt.min_normal_bits)
    return from_bits(divisor_bits | get_sign_bit(step), step.dtype), prescaled.prescale, scaled_ulp


def correct_quotient(dividend: Array, divisor: Array, estimate: Array) -> Array:
    """Returns the correctly rounded quotient, from an estimate with an error of up to 4 ULPs.

    The remainder of the 24-bit significands is small, so int32 yields it exactly even though its
    terms wrap around. The estimate is returned where any value is not a normal number.
    """
    fmt = get_float_format(estimate.dtype)
    dividend_exponent, dividend_significand = _decompose(dividend)
    divisor_exponent, divisor_significand = _decompose(divisor)
    estimate_exponent, quotient = _decompose(estimate)

    # Scale the quotient of the significands into [1, 2). The estimate may be in the next binade.
    is_smaller = (dividend_significand < divisor_significand).astype(jnp.int32)
    exponent = dividend_exponent - divisor_exponent - is_smaller + fmt.bias
    quotient = jnp.where(estimate_exponent > exponent, quotient << 1, quotient)
    quotient = jnp.where(estimate_exponent < exponent, quotient >> 1, quotient)
    scaled_dividend = dividend_significand << (is_smaller + fmt.mantissa_bits)
    twice_remainder = 2 * (scaled_dividend - quotient * divisor_significand)
    for half_ulp_count in range(1, 2 * _MAX_ERROR_ULPS, 2):  # a quotient is never exactly a tie
        quotient += (twice_remainder > half_ulp_count * divisor_significand).astype(jnp.int32)
        quotient -= (twice_remainder < -half_ulp_count * divisor_significand).astype(jnp.int32)

    exponents = (dividend_exponent, divisor_exponent, estimate_exponent, exponent)
    is_normal = [(each > 0) & (each <= fmt.max_exponent + fmt.bias) for each in exponents]
    are_all_normal = is_normal[0] & is_normal[1] & is_normal[2] & is_normal[3]
    magnitude = ((exponent - 1) << fmt.mantissa_bits) + quotient  # the implicit bit adds the 1
    corrected = from_bits(get_sign_bit(estimate) | magnitude, estimate.dtype)
    return jnp.where(are_all_normal, corrected, estimate)


def _decompose(x: Array) -> tuple[Array, Array]:
    """Returns the biased exponent of a normal float, and its significand as an integer."""
    fmt = get_float_format(x.dtype)
    mantissa = to_bits(x) & (fmt.min_normal_bits - 1)
    return get_magnitude_bits(x) >> fmt.mantissa_bits, mantissa | fmt.min_normal_bits
