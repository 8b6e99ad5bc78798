"""Rounds into any float format, and returns the value in a wider dtype."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backends import Backend
from ..context import CallContext
from ..conversions import downcast_exact, upcast_to_float32
from ..formats.bits import copy_sign, from_bits, get_magnitude_bits, to_bits
from ..formats.dtypes import get_compute_dtype
from ..formats.float_format import FloatFormat, get_float_format
from ..rounding.bitwise_kernels import RoundingBits
from ..rounding.rules import RoundingRule, identity
from ..specs import FloatSpec
from ..xla_workarounds import clear_sign_bit, prevent_excess_precision, select_bits
from .cast import can_overflow, cast_to_float, clamp_magnitude, round_to_format
from .kernels import select_rule
from .methods import Method, reaches_subnormals, select_method
from .operands import Operands


def fake_cast(context: CallContext, operands: Operands, *, spec: FloatSpec) -> Array:
    """Returns the value of `x` in `spec.format`, in `spec.dtype`."""
    backend, fmt, result_format = context.backend, spec.format, get_float_format(spec.dtype)
    x = upcast_to_float32(backend, operands.x)
    rule, limit = select_rule(backend, spec.rounding, x, operands.random_bits), _get_limit(spec)
    if select_method(backend, fmt, spec.rounding, x) is Method.NATIVE and spec.dtype == x.dtype:
        (dtype,) = (each for each in backend.native_dtypes if get_float_format(each) == fmt)
        narrow = cast_to_float(backend, spec._replace(dtype=dtype), rule, x)
        return upcast_to_float32(backend, narrow)
    if spec.saturate and not reaches_subnormals(fmt, x) and fmt.max_finite == limit:
        value = _round_unbounded(backend, spec, rule, x, limit)
    else:
        value = _round_unbounded(backend, spec, rule, x)
        if spec.saturate or not _carries_into_infinity(spec, x):
            non_finite = np.inf if fmt.has_infinity else np.nan
            overflow = jnp.where(
                not spec.saturate and can_overflow(rule, x), non_finite, jnp.full_like(x, limit)
            )
            value = select_bits(clear_sign_bit(value) > limit, copy_sign(overflow, x), value)
    if not fmt.has_negative_zero:
        value = jnp.where(value == 0, 0, value)
    if result_format.bit_width > 8 and get_compute_dtype(spec.dtype) == x.dtype:
        return prevent_excess_precision(downcast_exact(backend, value, spec.dtype))
    result_spec = FloatSpec.from_dtype(spec.dtype, spec.rounding, not result_format.has_nan)
    return cast_to_float(backend, result_spec, rule, value)


def compute_saturation_mask(context: CallContext, operands: Operands, *, spec: FloatSpec) -> Array:
    """True where `fake_cast` returns its limit for a value that rounds beyond it."""
    backend, x = context.backend, upcast_to_float32(context.backend, operands.x)
    rule = select_rule(backend, spec.rounding, x, operands.random_bits)
    is_beyond_limit = clear_sign_bit(_round_unbounded(backend, spec, rule, x)) > _get_limit(spec)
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
    formats = spec.format, get_float_format(spec.dtype), get_float_format(x.dtype)
    return spec.format.has_infinity and len({fmt.bias for fmt in formats}) == 1


def _round_unbounded(
    backend: Backend, spec: FloatSpec, rule: RoundingRule, x: Array, limit: float | None = None
) -> Array:
    """Rounds as if the format had no largest exponent. A narrower range may be given a `limit`."""
    source, fmt = get_float_format(x.dtype), spec.format
    if not reaches_subnormals(fmt, x):
        # Clamping keeps the reciprocal ULP normal. Any value past this bound overflows anyway.
        clamped = clamp_magnitude(rule.preprocess(x), limit or 2.0 ** (fmt.max_exponent + 2))
        # Mantissa bits that `x` lacks only extend the subnormal range.
        excess = max(fmt.mantissa_bits - source.mantissa_bits, 0)
        fmt = dataclasses.replace(
            fmt, mantissa_bits=fmt.mantissa_bits - excess, extra_bias=fmt.extra_bias + excess
        )
        spec, rule = spec._replace(format=fmt), rule._replace(preprocess=identity)
        return round_to_format(backend, spec, rule, clamped)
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
    fmt_min_ulp, source_min_ulp = (each.min_exponent - each.mantissa_bits for each in (fmt, source))
    subnormal_length = max(fmt_min_ulp - source_min_ulp, 0)
    absolute_length = subnormal_length - (jnp.maximum(magnitude >> source.mantissa_bits, 1) - 1)
    return (1 << jnp.maximum(jnp.maximum(relative_length, absolute_length), 0)) - 1
