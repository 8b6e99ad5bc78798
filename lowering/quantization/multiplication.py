"""Correctly rounded multiplication of a code by a step of any magnitude.

`code` is an integer or a float of at most 8 bits, converted to the dtype of `step`. `is_exact`
states that a subnormal product needs no rounding, as with an integer code or a power-of-two step.
The magnitude of the product is clamped to `limit`.
"""

import jax.numpy as jnp
from jax import Array

from ..context import CallContext
from ..formats.bits import copy_sign, from_bits, get_sign_bit, to_bits
from ..formats.float_format import get_float_format
from ..xla_workarounds import (
    clear_sign_bit,
    prevent_excess_precision,
    prevent_fma_contraction,
)
from .cast import clamp_magnitude
from .prescaling import get_prescale_exponent, get_prescaled_min_subnormal, prescale_step


def multiply(context: CallContext, code: Array, step: Array, limit: Array, is_exact: bool) -> Array:
    if not context.may_flush:
        product = code * context.expand_terms((step,), code)[0]
        clamped = clamp_magnitude(product, limit) if context.may_overflow else product
        return prevent_fma_contraction(clamped)
    step, inverse_prescale, min_normal = context.expand_terms(_compute_step_terms(step), code)
    product = code * step
    magnitude = clear_sign_bit(product)
    normal = to_bits(clamp_magnitude(prevent_excess_precision(product) * inverse_prescale, limit))
    if not is_exact:
        magnitude = _break_false_tie(
            clear_sign_bit(code), clear_sign_bit(step), magnitude, min_normal
        )
    # The ULP of this sum is the prescaled smallest subnormal.
    subnormal = to_bits(magnitude + min_normal) - to_bits(min_normal)
    if is_exact:  # where the result is subnormal, `normal` is equal to it or a zero of its sign
        return from_bits(normal | jnp.where(magnitude < min_normal, subnormal, 0), code.dtype)
    bits = jnp.where(magnitude < min_normal, subnormal | get_sign_bit(product), normal)
    return from_bits(bits, code.dtype)


def _compute_step_terms(step: Array) -> tuple[Array, ...]:
    """Returns the prescaled step, the inverse of the prescale, and the prescaled `min_normal`."""
    prescaled, min_normal = prescale_step(step), get_float_format(step.dtype).min_normal
    inverse = jnp.where(prescaled.is_tiny, 2.0 ** -get_prescale_exponent(step), jnp.ones_like(step))
    return prescaled.step, inverse, prescaled.prescale * min_normal


def _break_false_tie(code: Array, step: Array, product: Array, min_normal: Array) -> Array:
    """Moves a rounded `product` off the midpoint of two subnormals, toward the exact product.

    `code` has at most 8 significant bits, so its products with both halves of `step` are exact.
    """
    mantissa_bits = get_float_format(step.dtype).mantissa_bits
    step_high = from_bits(to_bits(step) & -(1 << mantissa_bits // 2), step.dtype)
    error = (code * step_high - product) + code * (step - step_high)
    half_ulp = jnp.full_like(step, get_prescaled_min_subnormal(step) / 2)
    nearest = prevent_excess_precision(product + min_normal) - min_normal
    is_false_tie = (clear_sign_bit(product - nearest) == half_ulp) & (error != 0)
    return jnp.where(is_false_tie, product + copy_sign(half_ulp, error), product)
