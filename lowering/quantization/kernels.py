"""The elementwise kernels of `cast`, `quantize`, `fake_quantize` and `dequantize`."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...tiling.operations import RoundingMode
from ..backends import Backend
from ..context import CallContext
from ..conversions import decode_codes, decode_power_of_two, upcast_to_float32
from ..formats.bits import get_magic_number, to_bits
from ..formats.dtypes import E8M0, FLOAT64, get_compute_dtype, is_integer
from ..formats.float_format import get_float_format
from ..indexing import broadcast_like
from ..rounding.rules import RoundingRule, get_rules, identity
from ..rounding.stochastic import make_stochastic_rule
from ..specs import FloatSpec, IntegerSpec, QuantizationSpec
from ..xla_workarounds import clear_sign_bit, prevent_excess_precision
from . import encoding
from .cast import cast_to_float, cast_to_nearest, clamp_magnitude, round_to_format
from .division import divide, divide_by_power_of_two
from .multiplication import multiply
from .operands import Operands


class _Quotient(NamedTuple):
    """`x / step`, the rule that rounds it, the step, and the zero point in the shape of `x`."""

    value: Array
    rule: RoundingRule
    step: Array | None
    zero_point: Array | None


def quantize(context: CallContext, operands: Operands, *, spec: QuantizationSpec) -> Array:
    """Returns the codes. Without a step and a zero point, this is `cast`."""
    quotient, rule, step, zero_point = _divide_by_step(context, spec, operands)
    if isinstance(spec, FloatSpec):
        return cast_to_float(
            context.backend, spec, rule, quotient, may_have_nan=context.may_have_nan
        )
    # A quotient cannot be contracted into the conversion's sum, which rounds to nearest itself.
    is_nearest_quotient = spec.rounding is RoundingMode.ROUND and step is not None
    if is_nearest_quotient and zero_point is None and encoding.fits_float32_significand(spec, None):
        return encoding.convert_with_magic_number(context, spec, quotient, None)
    return encoding.encode_integer(context, spec, rule, quotient, zero_point)


def fake_quantize(
    context: CallContext, operands: Operands, *, spec: QuantizationSpec, dtype: np.dtype
) -> Array:
    """Returns `(code - zero_point) * step` in `dtype`."""
    quotient = _divide_by_step(context, spec, operands)
    assert quotient.step is not None
    centered_code, _ = _round_and_clip(context, spec, quotient)
    return _multiply_by_step(context, spec, centered_code, quotient.step, dtype)


def dequantize(
    context: CallContext, operands: Operands, *, spec: QuantizationSpec, dtype: np.dtype
) -> Array:
    """As `fake_quantize`, but `operands.x` holds the codes."""
    code, step, zero_point, _ = operands
    assert step is not None
    if isinstance(spec, IntegerSpec):
        zero_point = _prepare_zero_point(context, spec, zero_point, code)
        centered_code, _ = encoding.center_code(code, zero_point, get_compute_dtype(dtype))
    elif code.dtype in context.backend.native_dtypes:
        centered_code = upcast_to_float32(context.backend, code)
    else:
        centered_code = decode_codes(context.backend, to_bits(code).astype(jnp.int32), spec.format)
    return _multiply_by_step(context, spec, centered_code, step, dtype)


def compute_clip_mask(context: CallContext, operands: Operands, *, spec: QuantizationSpec) -> Array:
    """True where the code is finite and was not clipped: the derivative with respect to `x`."""
    quotient = _divide_by_step(context, spec, operands)
    centered_code, is_in_range = _round_and_clip(context, spec, quotient)
    return is_in_range & _has_finite_factors(context, spec, centered_code, quotient.step)


def compute_step_derivative(
    context: CallContext, operands: Operands, *, spec: QuantizationSpec
) -> Array:
    """Returns the derivative of `fake_quantize` with respect to the step."""
    quotient = _divide_by_step(context, spec, operands)
    centered_code, is_in_range = _round_and_clip(context, spec, quotient)
    is_finite = _has_finite_factors(context, spec, centered_code, quotient.step)
    value = quotient.value
    if _needs_extremes(spec) and quotient.step is not None:  # a tiny quotient may be too large
        x = upcast_to_float32(context.backend, operands.x)
        exact = _divide(context, x, quotient.step, keeps_extremes=False)
        value = jnp.where(clear_sign_bit(value) < 1, exact, value)
    derivative = jnp.where(is_in_range, centered_code - value, centered_code)
    return jnp.where(is_finite & (centered_code == centered_code), derivative, 0)


def round_quotient(
    context: CallContext, spec: QuantizationSpec, quotient: Array, zero_point: Array | None
) -> Array:
    """Returns `code - zero_point` as a float, for a deterministic rounding."""
    rule = get_rules(context.backend)[spec.rounding]
    return _round_and_clip(context, spec, _Quotient(quotient, rule, None, zero_point))[0]


def select_rule(
    backend: Backend, mode: RoundingMode, x: Array, random_bits: Array | None
) -> RoundingRule:
    if random_bits is None:
        return get_rules(backend)[mode]
    return make_stochastic_rule(backend, random_bits, x)


def convert_step(context: CallContext, step: Array, dtype: np.dtype) -> Array:
    """Converts a step of any dtype to float32 or float64."""
    if context.has_encoded_steps:
        step = decode_power_of_two(step)
    if is_integer(step.dtype):
        return step.astype(dtype)
    return cast_to_nearest(context.backend, upcast_to_float32(context.backend, step), dtype)


def _divide_by_step(context: CallContext, spec: QuantizationSpec, operands: Operands) -> _Quotient:
    x, step, zero_point, random_bits = operands
    x = upcast_to_float32(context.backend, x)
    rule = select_rule(context.backend, spec.rounding, x, random_bits)
    zero_point = _prepare_zero_point(context, spec, zero_point, x)
    if step is None:
        return _Quotient(x, rule, None, zero_point)
    quotient = _divide(context, x, step, _needs_extremes(spec))
    if isinstance(spec, IntegerSpec) and spec.fraction_bits:
        quotient *= 2**spec.fraction_bits
    return _Quotient(quotient, rule._replace(preprocess=identity), step, zero_point)


def _needs_extremes(spec: QuantizationSpec) -> bool:
    """Whether the code depends on a tiny quotient's being non-zero, or on a huge one's value."""
    is_directed = spec.rounding in (RoundingMode.FLOOR, RoundingMode.CEIL, RoundingMode.ODD)
    return is_directed or not spec.is_bounded


def _divide(context: CallContext, x: Array, step: Array, keeps_extremes: bool) -> Array:
    if _is_power_of_two(context, step):
        return divide_by_power_of_two(context, x, step, keeps_extremes)
    return divide(context, x, convert_step(context, step, x.dtype), keeps_extremes)


def _multiply_by_step(
    context: CallContext, spec: QuantizationSpec, code: Array, step: Array, dtype: np.dtype
) -> Array:
    fmt = get_float_format(dtype)
    is_exact = isinstance(spec, IntegerSpec) or _is_power_of_two(context, step)
    code = code.astype(FLOAT64) if dtype == FLOAT64 else code
    if isinstance(spec, IntegerSpec) and spec.fraction_bits:
        code *= 2.0**-spec.fraction_bits
    is_finite = _has_finite_factors(context, spec, code, step)
    limit = jnp.where(is_finite, code.dtype.type(fmt.max_finite), np.inf)
    product = multiply(context, code, convert_step(context, step, code.dtype), limit, is_exact)
    nearest = FloatSpec.from_dtype(dtype, RoundingMode.ROUND, saturate=fmt.bit_width <= 8)
    rule = get_rules(context.backend)[nearest.rounding]
    return cast_to_float(context.backend, nearest, rule, product, may_have_nan=context.may_have_nan)


def _is_power_of_two(context: CallContext, step: Array) -> bool:
    return context.has_encoded_steps or step.dtype == E8M0


def _prepare_zero_point(
    context: CallContext, spec: QuantizationSpec, zero_point: Array | None, x: Array
) -> Array | None:
    if zero_point is None:
        return None
    return context.expand(encoding.clamp_zero_point(zero_point, spec.dtype), x)


def _round_and_clip(
    context: CallContext, spec: QuantizationSpec, quotient: _Quotient
) -> tuple[Array, Array]:
    """Returns `code - zero_point` as a float that preserves NaN, and where it was not clipped."""
    value, rule, _, zero_point = quotient
    if isinstance(spec, FloatSpec):
        round_code = functools.partial(round_to_format, context.backend, spec, rule)
        limit = spec.format.max_finite
        return round_code(clamp_magnitude(value, limit)), clear_sign_bit(round_code(value)) <= limit
    rounded = rule.round_to_integral(value)
    if encoding.fits_float32_significand(spec, zero_point):
        offset = 0 if zero_point is None else zero_point.astype(value.dtype)
        low, high = (float(limit) - offset for limit in spec.limits)
        unclipped = value if spec.rounding is RoundingMode.ROUND else rounded
        clipped = jnp.where(unclipped < low, low, unclipped)
        clipped = jnp.where(clipped > high, high, clipped)
        is_in_range = (rounded >= low) & (rounded <= high)
        # The sum rounds to nearest. It also turns -0 into +0, as an integer code would.
        magic_number = get_magic_number(value.dtype)
        return prevent_excess_precision(clipped + magic_number) - magic_number, is_in_range
    code = encoding.encode_integer(context, spec, rule, value, zero_point)
    centered_code, is_exact = encoding.center_code(code, zero_point, value.dtype)
    is_in_range = is_exact if spec.bounds is None else is_exact & (centered_code == rounded)
    return jnp.where(rounded == rounded, centered_code, rounded), is_in_range


def _has_finite_factors(
    context: CallContext, spec: QuantizationSpec, code: Array, step: Array | None
) -> Array:
    is_finite = broadcast_like(jnp.bool(True), code)
    if step is not None:
        magnitude = clear_sign_bit(convert_step(context, step, code.dtype))
        is_finite = context.expand(magnitude < np.inf, code)
    return is_finite if spec.is_bounded else is_finite & (clear_sign_bit(code) < np.inf)
