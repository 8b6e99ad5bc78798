"""Rounds into any float format, and returns the value in a wider dtype."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...tiling.operations import RoundingMode
from ..backends.config import BackendConfig
from ..formats.bits import copy_sign, from_bits, get_magnitude_bits, to_bits
from ..formats.conversions import downcast_exact, upcast_to_float32
from ..formats.dtypes import FLOAT32, get_compute_dtype
from ..formats.float_format import FloatFormat, get_float_format
from ..rounding.bitwise_kernels import RoundingBits
from ..rounding.rules import RoundingRule, identity
from ..specs import FloatSpec
from ..xla_workarounds import clear_sign_bit, prevent_excess_precision, select_bits
from .cast import can_overflow, cast_to_float, clamp_magnitude, round_to_format
from .kernels import select_rule
from .operands import Operands


def fake_cast(backend: BackendConfig, operands: Operands, *, spec: FloatSpec) -> Array:
    """Returns the value of `x` in `spec.format`, in `spec.dtype`."""
    fmt, result_format = spec.format, get_float_format(spec.dtype)
    x = upcast_to_float32(operands.x, backend.native_conversion_dtypes)
    rule, limit = select_rule(backend, spec.rounding, x, operands.random_bits), _get_limit(spec)
    native_dtypes = {get_float_format(dtype): dtype for dtype in backend.native_conversion_dtypes}
    if (
        spec.dtype == x.dtype == FLOAT32
        and fmt in native_dtypes
        and spec.rounding is RoundingMode.ROUND
    ):
        narrow = cast_to_float(backend, spec._replace(dtype=native_dtypes[fmt]), rule, x)
        return upcast_to_float32(narrow, backend.native_conversion_dtypes)
    if spec.saturate and _has_narrower_range(fmt, x) and fmt.max_finite == limit:
        value = _round_unbounded(fmt, rule, x, limit)
    else:
        value = _round_unbounded(fmt, rule, x)
        if spec.saturate or not _carries_into_infinity(spec, x):
            non_finite = np.inf if fmt.has_infinity else np.nan
            overflow = jnp.where(
                not spec.saturate and can_overflow(rule, x), non_finite, jnp.full_like(x, limit)
            )
            value = select_bits(clear_sign_bit(value) > limit, copy_sign(overflow, x), value)
    if not fmt.has_negative_zero:
        value = jnp.where(value == 0, 0, value)
    if result_format.bit_width > 8 and get_compute_dtype(spec.dtype) == x.dtype:
        return prevent_excess_precision(
            downcast_exact(value, spec.dtype, backend.native_conversion_dtypes)
        )
    result_spec = FloatSpec.from_dtype(spec.dtype, spec.rounding, not result_format.has_nan)
    return cast_to_float(backend, result_spec, rule, value)


def compute_saturation_mask(
    backend: BackendConfig, operands: Operands, *, spec: FloatSpec
) -> Array:
    """True where `fake_cast` returns its limit for a value that rounds beyond it."""
    x = upcast_to_float32(operands.x, backend.native_conversion_dtypes)
    rule = select_rule(backend, spec.rounding, x, operands.random_bits)
    is_beyond_limit = clear_sign_bit(_round_unbounded(spec.format, rule, x)) > _get_limit(spec)
    return is_beyond_limit if spec.saturate else is_beyond_limit & ~can_overflow(rule, x)


def _get_limit(spec: FloatSpec) -> float:
    """Returns the largest value that `spec.format` and `spec.dtype` both represent."""
    formats = spec.format, get_float_format(spec.dtype)
    exponent = min(fmt.max_exponent for fmt in formats)
    precision = min(fmt.mantissa_bits for fmt in formats)
    mantissa = min(
        (fmt.max_finite_bits % fmt.min_normal_bits) >> (fmt.mantissa_bits - precision)
        for fmt in formats
        if fmt.max_exponent == exponent
    )
    return math.ldexp((1 << precision) + mantissa, exponent - precision)


def _carries_into_infinity(spec: FloatSpec, x: Array) -> bool:
    """Whether rounding the bits of `x` overflows correctly by itself."""
    return (
        spec.format.has_infinity
        and spec.format.bias == get_float_format(spec.dtype).bias == get_float_format(x.dtype).bias
    )


def _has_narrower_range(fmt: FloatFormat, x: Array) -> bool:
    """Whether even the smallest ULP of `fmt` exceeds every subnormal of the dtype of `x`."""
    return fmt.min_exponent - fmt.mantissa_bits > get_float_format(x.dtype).min_exponent


def _round_unbounded(
    fmt: FloatFormat, rule: RoundingRule, x: Array, limit: float | None = None
) -> Array:
    """Rounds as if `fmt` had no largest exponent. A narrower range may be given a `limit`."""
    source = get_float_format(x.dtype)
    if _has_narrower_range(fmt, x):
        # Clamping keeps the reciprocal ULP normal. Any value past this bound overflows anyway.
        clamped = clamp_magnitude(rule.preprocess(x), limit or 2.0 ** (fmt.max_exponent + 2))
        # Mantissa bits that `x` lacks only extend the subnormal range.
        excess = max(fmt.mantissa_bits - source.mantissa_bits, 0)
        fmt = dataclasses.replace(
            fmt, mantissa_bits=fmt.mantissa_bits - excess, extra_bias=fmt.extra_bias + excess
        )
        return round_to_format(rule._replace(preprocess=identity), clamped, fmt)
    bits, mask = to_bits(prevent_excess_precision(x)), _compute_discard_mask(fmt, x)
    is_even = (bits & (mask + 1) == 0).astype(bits.dtype)
    threshold = jnp.minimum(rule.threshold(RoundingBits(mask, mask >> 1, is_even, bits < 0)), mask)
    rounded = from_bits((bits + (mask - threshold)) & ~mask, x.dtype)
    return select_bits(get_magnitude_bits(x) > source.max_non_nan_bits, x, rounded)


def _compute_discard_mask(fmt: FloatFormat, x: Array) -> Array | int:
    """Masks the bits of `x` that are below its ULP in `fmt`. They are all in its mantissa."""
    source, magnitude = get_float_format(x.dtype), get_magnitude_bits(x)
    if fmt.min_exponent == source.min_exponent:
        return (source.min_normal_bits - 1) >> fmt.mantissa_bits
    # A subnormal has fewer significant bits than a normal value.
    significand_length = source.bit_width - lax.clz(jnp.minimum(magnitude, source.min_normal_bits))
    relative_length = significand_length - 1 - min(fmt.mantissa_bits, source.mantissa_bits)
    min_ulp_exponents = (each.min_exponent - each.mantissa_bits for each in (fmt, source))
    subnormal_length = max(next(min_ulp_exponents) - next(min_ulp_exponents), 0)
    absolute_length = subnormal_length - (jnp.maximum(magnitude >> source.mantissa_bits, 1) - 1)
    return (1 << jnp.maximum(jnp.maximum(relative_length, absolute_length), 0)) - 1
