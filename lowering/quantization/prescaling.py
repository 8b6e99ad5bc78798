"""Scales a tiny step out of the subnormal range, which some platforms flush to zero."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ..formats.bits import copy_sign, from_bits, get_magnitude_bits, to_bits
from ..formats.float_format import get_float_format
from ..xla_workarounds import clear_sign_bit


class PrescaledStep(NamedTuple):
    """A step multiplied by `prescale`, a power of two that is 1 unless `is_tiny`."""

    step: Array
    prescale: Array
    is_tiny: Array


def prescale_step(step: Array, threshold: float | None = None) -> PrescaledStep:
    """A step is tiny below `threshold`, which by default is the inverse of the prescale."""
    factor = 2.0 ** get_prescale_exponent(step)
    is_tiny = get_magnitude_bits(step) < get_float_format(step.dtype).encode_scalar(
        threshold or 1 / factor
    )
    prescale = jnp.where(is_tiny, factor, jnp.ones_like(step))
    magnitude = scale_magnitude(step, prescale, get_prescaled_min_subnormal(step))
    return PrescaledStep(copy_sign(magnitude, step), prescale, is_tiny)


def get_prescale_exponent(step: Array) -> int:
    """Returns `k` such that both operands are multiplied by `2**k` if `abs(step) < 2**-k`.

    The scaled dividend overflows only if `x / step` also overflows.
    """
    return 2 * get_float_format(step.dtype).mantissa_bits + 4


def get_prescaled_min_subnormal(step: Array) -> float:
    return math.ldexp(get_float_format(step.dtype).min_subnormal, get_prescale_exponent(step))


def scale_magnitude(x: Array, factor: Array, scaled_ulp: Array | float) -> Array:
    """Returns `abs(x) * factor`, but at least the encoding of `abs(x)` times `scaled_ulp`.

    The latter is the exact product for a subnormal, if `scaled_ulp` is `min_subnormal * factor`.
    """
    subnormal, normal = scale_subnormal(x, scaled_ulp), to_bits(clear_sign_bit(x) * factor)
    return from_bits(jnp.maximum(subnormal, normal), x.dtype)


def scale_subnormal(x: Array, scaled_ulp: Array | float) -> Array:
    """Returns the bits of the encoding of `abs(x)` times `scaled_ulp`."""
    fmt, bits = get_float_format(x.dtype), get_magnitude_bits(x)
    if fmt.bit_width == 32:
        ulp_count = bits.astype(x.dtype)
    else:  # AVX2 cannot convert 64-bit integers, so this is a magic-number conversion
        offset = 2.0**fmt.mantissa_bits
        offset_bits = jnp.minimum(bits, fmt.min_normal_bits) + fmt.encode_scalar(offset)
        ulp_count = from_bits(offset_bits, x.dtype) - offset
    return to_bits(ulp_count * scaled_ulp)
