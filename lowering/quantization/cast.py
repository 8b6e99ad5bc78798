"""Rounds float32 or float64 into another float format, with a single rounding."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...tiling.operations import RoundingMode
from ..backends import Backend
from ..conversions import count_truncated_bits, to_float64, upcast_to_float32
from ..formats.bits import (
    copy_sign,
    from_bits,
    get_magnitude_bits,
    round_with_magic_number,
    to_bits,
)
from ..formats.dtypes import FLOAT32
from ..formats.float_format import FloatFormat, get_float_format
from ..rounding.bitwise_kernels import RoundingBits, shift_right_rounded
from ..rounding.rules import RoundingRule, get_rules
from ..specs import FloatSpec
from ..xla_workarounds import (
    clear_sign_bit,
    make_non_constant_nan,
    prevent_excess_precision,
    prevent_implicit_saturation,
)
from .methods import Method, select_method


def cast_to_float(
    backend: Backend, spec: FloatSpec, rule: RoundingRule, x: Array, *, may_have_nan: bool = True
) -> Array:
    """`rule` implements `spec.rounding`."""
    fmt = spec.format
    if fmt.bit_width > get_float_format(x.dtype).bit_width:
        x = to_float64(x)
    clamped = _saturate_to_finite(x, fmt.max_finite) if spec.saturate else x
    if spec.dtype == x.dtype:
        return clamped
    match method := select_method(backend, fmt, spec.rounding, x):
        case Method.EXPONENT:
            return _cast_to_e8m0(spec, rule, x)
        case Method.DISCARD_BITS:
            return _cast_by_shifting(spec, rule, clamped, may_have_nan)
        case Method.NATIVE:
            if spec.saturate:
                x = jnp.clip(x, -fmt.max_finite, fmt.max_finite)
            elif not fmt.has_infinity:
                x = prevent_implicit_saturation(x, fmt)
            return prevent_excess_precision(prevent_excess_precision(x).astype(spec.dtype))
        case Method.NATIVE_UNTIED:
            with_sticky_bit = from_bits(to_bits(clamped) | 1, FLOAT32)  # turns infinity into NaN
            untied = jnp.where(with_sticky_bit == with_sticky_bit, with_sticky_bit, clamped)
            return prevent_excess_precision(untied.astype(spec.dtype))
        case Method.NATIVE_CORRECTED:
            return _cast_natively_and_correct(backend, spec, rule.preprocess(clamped))
    code = _MAGNITUDE_ENCODERS[method](spec, rule, x)
    return from_bits(_add_sign_and_nan(fmt, code, x, may_have_nan), spec.dtype)


def cast_to_nearest(backend: Backend, x: Array, dtype: np.dtype) -> Array:
    spec = FloatSpec.from_dtype(dtype, RoundingMode.ROUND, saturate=False)
    return cast_to_float(backend, spec, get_rules(backend)[spec.rounding], x)


def _round_to_ulps(rule: RoundingRule, x: Array, fmt: FloatFormat) -> tuple[Array, Array]:
    """Rounds `x` to a multiple of its ULP in `fmt`.

    Returns:
        The signed multiple as a float, and the encoding of the ULP in the dtype of `x`.
    """
    source = get_float_format(x.dtype)
    exponent_mask = source.max_non_nan_bits
    binade_bits = jnp.maximum(to_bits(x) & exponent_mask, source.encode_scalar(fmt.min_normal))
    ulp_bits = binade_bits - fmt.mantissa_bits * source.min_normal_bits
    reciprocal_ulp = from_bits(2 * source.one_bits - ulp_bits, x.dtype)
    return rule.float_kernel(rule.preprocess(x) * reciprocal_ulp), ulp_bits


def round_to_format(backend: Backend, spec: FloatSpec, rule: RoundingRule, x: Array) -> Array:
    """Returns the rounded value in the dtype of `x`, as if the format had no largest exponent."""
    fmt = spec.format
    if select_method(backend, fmt, spec.rounding, x) is Method.FIXED_POINT:
        magnitude = clear_sign_bit(x)  # a subnormal must lose the same bits as in `cast_to_float`
        subnormal = prevent_excess_precision(_align_subnormal(magnitude, fmt)) - fmt.min_normal
        x = copy_sign(jnp.where(magnitude < fmt.min_normal, subnormal, magnitude), x)
    ulp_count, ulp_bits = _round_to_ulps(rule, x, fmt)
    return ulp_count * from_bits(ulp_bits, x.dtype)


def can_overflow(rule: RoundingRule, x: Array) -> Array:
    """A finite value does not overflow on a side where even the largest fraction is discarded."""
    if rule.random_bits is not None:
        return jnp.ones_like(x, bool)
    discard_mask = get_float_format(x.dtype).min_normal_bits
    threshold = rule.threshold(RoundingBits(discard_mask, 0, 0, to_bits(x) < 0))
    return (threshold < discard_mask) | (clear_sign_bit(x) == np.inf)


def clamp_magnitude(x: Array, limit: Array | float) -> Array:
    """Preserves NaN, but may flush a subnormal. It takes fewer instructions than `jnp.clip`."""
    x = jnp.where(x > limit, limit, x)
    return jnp.where(x < -limit, -limit, x)


def _saturate_to_finite(x: Array, limit: float) -> Array:
    """Clamps the magnitude of `x` to `limit`, and preserves NaN."""
    # A select on the bits, since a float minimum would flush subnormals.
    limit_bits = get_float_format(x.dtype).encode_scalar(limit)
    magnitude = jnp.where(clear_sign_bit(x) > limit, limit_bits, get_magnitude_bits(x))
    return copy_sign(from_bits(magnitude, x.dtype), x)


def _add_sign_and_nan(fmt: FloatFormat, code: Array, x: Array, may_have_nan: bool) -> Array:
    """Completes the encoding of a magnitude. The bits above the width of `fmt` are arbitrary."""
    source = get_float_format(x.dtype)
    sign = (to_bits(x) >> (source.bit_width - fmt.bit_width)) & fmt.sign_mask
    is_nan = get_magnitude_bits(x) > source.max_non_nan_bits
    if not may_have_nan and fmt.has_negative_zero:
        return code | sign
    if not fmt.has_nan:
        return jnp.where(is_nan, 0, code | sign)
    code = jnp.where(is_nan, fmt.nan_bits, code)
    return code | (sign if fmt.has_negative_zero else jnp.where(code == 0, 0, sign))


def _encode_magnitude(spec: FloatSpec, rule: RoundingRule, x: Array) -> Array:
    """The encoding is the significand, plus an offset for each lower binade."""
    source, fmt = get_float_format(x.dtype), spec.format
    ulp_count, ulp_bits = _round_to_ulps(rule, x, fmt)
    significand = round_with_magic_number(clear_sign_bit(ulp_count))
    binade_offset = ulp_bits - source.encode_scalar(fmt.min_subnormal)
    code = significand + (binade_offset >> (source.mantissa_bits - fmt.mantissa_bits))
    return jnp.minimum(code, _get_max_code(spec, rule, x))


def _encode_nearest_magnitude(spec: FloatSpec, rule: RoundingRule, x: Array) -> Array:
    """Adds a float so large that its ULP is that of `x` in the format.

    The sum's lowest bits are then the rounded significand. The addend's own lowest bits count the
    encodings of the lower binades, which turns that significand into the encoding.
    """
    source, fmt, magnitude = get_float_format(x.dtype), spec.format, _clamp_to_encodable(spec, x)
    min_normal_bits = source.encode_scalar(fmt.min_normal)
    shift = source.mantissa_bits - fmt.mantissa_bits
    binade_bits = jnp.maximum(to_bits(magnitude) & source.max_non_nan_bits, min_normal_bits)
    constant = shift * source.min_normal_bits - (min_normal_bits >> shift)
    return to_bits(magnitude + from_bits(binade_bits + constant + (binade_bits >> shift), x.dtype))


def _encode_stochastic_magnitude(spec: FloatSpec, rule: RoundingRule, x: Array) -> Array:
    """Rebiases `x`, so that its bits are the encoding as a fixed-point number, and adds noise."""
    source, fmt, magnitude = get_float_format(x.dtype), spec.format, _clamp_to_encodable(spec, x)
    subnormal = to_bits(_align_subnormal(magnitude, fmt))
    normal = to_bits(magnitude) + source.min_normal_bits
    fixed_point = jnp.maximum(subnormal, normal) - source.encode_scalar(fmt.min_normal)
    assert rule.random_bits is not None
    shift = source.mantissa_bits - fmt.mantissa_bits
    return (fixed_point + ((1 << shift) - 1) - (rule.random_bits >> fmt.mantissa_bits)) >> shift


_MAGNITUDE_ENCODERS = {
    Method.SCALE: _encode_magnitude,
    Method.MAGIC_NUMBER: _encode_nearest_magnitude,
    Method.FIXED_POINT: _encode_stochastic_magnitude,
}


def _align_subnormal(magnitude: Array, fmt: FloatFormat) -> Array:
    """Moves a subnormal of `fmt` into its lowest binade, where the mantissa is fixed-point."""
    return magnitude + fmt.min_normal


def _clamp_to_encodable(spec: FloatSpec, x: Array) -> Array:
    """Returns `abs(x)`, clamped. One ULP above the largest finite value lies infinity or NaN."""
    fmt = spec.format
    limit = fmt.max_finite + (not spec.saturate) * 2.0 ** (fmt.max_exponent - fmt.mantissa_bits)
    return jnp.where(clear_sign_bit(x) < limit, clear_sign_bit(x), limit)


def _get_max_code(spec: FloatSpec, rule: RoundingRule, x: Array) -> Array | int:
    """Returns the encoding of the largest finite value, or the next one: infinity or NaN."""
    if spec.saturate:
        return spec.format.max_finite_bits
    return spec.format.max_finite_bits + can_overflow(rule, x).astype(to_bits(x).dtype)


def _cast_natively_and_correct(backend: Backend, spec: FloatSpec, x: Array) -> Array:
    """Rounds to nearest in hardware, and moves one ULP back where that was the wrong direction."""
    nearest = prevent_excess_precision(x).astype(spec.dtype)
    bits, value = to_bits(nearest), upcast_to_float32(backend, nearest)
    if spec.rounding in (RoundingMode.TRUNC, RoundingMode.ODD):
        bits -= (to_bits(value) > to_bits(x)).astype(bits.dtype)  # ordered by magnitude
        is_inexact = spec.rounding is RoundingMode.ODD and to_bits(value) != to_bits(x)
        return from_bits(bits | jnp.asarray(is_inexact, bits.dtype), spec.dtype)
    upward_increment = (bits >> (spec.format.bit_width - 1)) | 1
    if spec.rounding is RoundingMode.FLOOR:
        return from_bits(bits - jnp.where(value > x, upward_increment, 0), spec.dtype)
    return from_bits(bits + jnp.where(value < x, upward_increment, 0), spec.dtype)


def _cast_by_shifting(spec: FloatSpec, rule: RoundingRule, x: Array, may_have_nan: bool) -> Array:
    """For a format with the exponents of `x`, so subnormals and overflow need no special case."""
    # The default NaN has a mantissa bit that survives, and none that could carry into the sign.
    has_constant_increment = spec.rounding in (RoundingMode.TRUNC, RoundingMode.ROUND_AWAY)
    nan = make_non_constant_nan(x) if has_constant_increment else jnp.full_like(x, np.nan)
    x = prevent_excess_precision(x)
    bits = to_bits(lax.select(x != x, nan, x) if may_have_nan else x)
    bit_count = count_truncated_bits(spec.format, get_float_format(x.dtype))
    return from_bits(shift_right_rounded(rule.threshold, bits, bit_count), spec.dtype)


def _cast_to_e8m0(spec: FloatSpec, rule: RoundingRule, x: Array) -> Array:
    source, fmt = get_float_format(x.dtype), spec.format
    magnitude = jnp.maximum(get_magnitude_bits(x), source.encode_scalar(2.0**-fmt.bias))
    # In float32 the lowest binade of E8M0 is subnormal. This normalises its mantissa.
    is_subnormal = magnitude < source.min_normal_bits
    magnitude = jnp.where(is_subnormal, 2 * magnitude - source.min_normal_bits, magnitude)

    def threshold(bits: RoundingBits) -> Array | int:
        return rule.threshold(bits._replace(is_even=0))  # every significand is 1

    clamped = jnp.minimum(magnitude, source.max_non_nan_bits)
    exponent = shift_right_rounded(threshold, clamped, source.mantissa_bits)
    code = jnp.minimum(exponent - (source.bias - fmt.bias), _get_max_code(spec, rule, x))
    is_negative = (to_bits(x) < 0) & (get_magnitude_bits(x) != 0)
    is_invalid = is_negative | (magnitude > source.max_non_nan_bits)
    code = jnp.maximum(code, jnp.where(is_invalid, fmt.nan_bits, 0))
    return lax.bitcast_convert_type(code.astype(jnp.uint8), spec.dtype)
