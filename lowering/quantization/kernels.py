"""The elementwise kernels of `cast`, `quantize`, `fake_quantize` and `dequantize`."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...tiling.operations import RoundingMode
from ..backends.config import BackendConfig
from ..formats.bits import get_magic_number, to_bits
from ..formats.conversions import (
    decode_minifloat,
    decode_power_of_two,
    decode_via_float16,
    upcast_to_float32,
)
from ..formats.dtypes import E8M0, FLOAT64, get_compute_dtype, is_integer
from ..formats.float_format import get_float_format
from ..indexing import broadcast_like
from ..rounding.rules import RoundingRule, identity
from ..rounding.stochastic import make_stochastic_rule
from ..specs import FloatSpec, IntegerSpec, QuantizationSpec
from ..xla_workarounds import clear_sign_bit, prevent_excess_precision
from . import encoding
from .cast import cast_to_float, cast_to_nearest, clamp_magnitude, round_to_format
from .operands import Operands


class _Quotient(NamedTuple):
    """`x / step`, the rule that rounds it, the step, and the zero point in the shape of `x`."""

    value: Array
    rule: RoundingRule
    step: Array | None
    zero_point: Array | None


def quantize(backend: BackendConfig, operands: Operands, *, spec: QuantizationSpec) -> Array:
    """Returns the codes. Without a step and a zero point, this is `cast`."""
    quotient, rule, step, zero_point = _divide_by_step(backend, spec, operands)
    if isinstance(spec, FloatSpec):
        return cast_to_float(backend, spec, rule, quotient)
    # A quotient cannot be contracted into the conversion's sum, which rounds to nearest itself.
    is_nearest_quotient = spec.rounding is RoundingMode.ROUND and step is not None
    if is_nearest_quotient and zero_point is None and encoding.fits_float32_significand(spec, None):
        return encoding.convert_with_magic_number(backend, spec, quotient, None)
    return encoding.encode_integer(backend, spec, rule, quotient, zero_point)


def fake_quantize(
    backend: BackendConfig, operands: Operands, *, spec: QuantizationSpec, dtype: np.dtype
) -> Array:
    """Returns `(code - zero_point) * step` in `dtype`."""
    quotient = _divide_by_step(backend, spec, operands)
    assert quotient.step is not None
    centered_code, _ = _round_and_clip(backend, spec, quotient)
    return _multiply_by_step(backend, spec, centered_code, quotient.step, dtype)


def dequantize(
    backend: BackendConfig, operands: Operands, *, spec: QuantizationSpec, dtype: np.dtype
) -> Array:
    """As `fake_quantize`, but `operands.x` holds the codes."""
    code, step, zero_point, _ = operands
    assert step is not None
    if isinstance(spec, IntegerSpec):
        zero_point = _prepare_zero_point(backend, spec, zero_point, code)
        centered_code, _ = encoding.center_code(code, zero_point, get_compute_dtype(dtype))
    elif code.dtype in backend.native_conversion_dtypes:
        centered_code = upcast_to_float32(code, backend.native_conversion_dtypes)
    else:
        decode = decode_via_float16 if backend.decodes_via_float16 else decode_minifloat
        centered_code = decode(to_bits(code).astype(jnp.int32), spec.format)
    return _multiply_by_step(backend, spec, centered_code, step, dtype)


def compute_clip_mask(
    backend: BackendConfig, operands: Operands, *, spec: QuantizationSpec
) -> Array:
    """True where the code is finite and was not clipped: the derivative with respect to `x`."""
    quotient = _divide_by_step(backend, spec, operands)
    centered_code, is_in_range = _round_and_clip(backend, spec, quotient)
    return is_in_range & _has_finite_factors(backend, spec, centered_code, quotient.step)


def compute_step_derivative(
    backend: BackendConfig, operands: Operands, *, spec: QuantizationSpec
) -> Array:
    """Returns the derivative of `fake_quantize` with respect to the step."""
    quotient = _divide_by_step(backend, spec, operands)
    centered_code, is_in_range = _round_and_clip(backend, spec, quotient)
    is_finite = _has_finite_factors(backend, spec, centered_code, quotient.step)
    value = quotient.value
    if _needs_extremes(spec) and quotient.step is not None:  # a tiny quotient may be too large
        x = upcast_to_float32(operands.x, backend.native_conversion_dtypes)
        value = jnp.where(
            clear_sign_bit(value) < 1, _divide(backend, x, quotient.step, False), value
        )
    derivative = jnp.where(is_in_range, centered_code - value, centered_code)
    return jnp.where(is_finite & (centered_code == centered_code), derivative, 0)


def select_rule(
    backend: BackendConfig, mode: RoundingMode, x: Array, random_bits: Array | None
) -> RoundingRule:
    return (
        backend.rules[mode]
        if random_bits is None
        else make_stochastic_rule(backend, random_bits, x)
    )


def convert_step(backend: BackendConfig, step: Array, dtype: np.dtype) -> Array:
    """Converts a step of any dtype to float32 or float64."""
    if backend.has_encoded_steps:
        step = decode_power_of_two(step)
    if is_integer(step.dtype):
        return step.astype(dtype)
    return cast_to_nearest(
        backend, upcast_to_float32(step, backend.native_conversion_dtypes), dtype
    )


def _divide_by_step(
    backend: BackendConfig, spec: QuantizationSpec, operands: Operands
) -> _Quotient:
    x, step, zero_point, random_bits = operands
    x = upcast_to_float32(x, backend.native_conversion_dtypes)
    rule = select_rule(backend, spec.rounding, x, random_bits)
    zero_point = _prepare_zero_point(backend, spec, zero_point, x)
    if step is None:
        return _Quotient(x, rule, None, zero_point)
    quotient = _divide(backend, x, step, _needs_extremes(spec))
    if isinstance(spec, IntegerSpec) and spec.fraction_bits:
        quotient *= 2**spec.fraction_bits
    return _Quotient(quotient, rule._replace(preprocess=identity), step, zero_point)


def _needs_extremes(spec: QuantizationSpec) -> bool:
    """Whether the code depends on a tiny quotient's being non-zero, or on a huge one's value."""
    is_directed = spec.rounding in (RoundingMode.FLOOR, RoundingMode.CEIL, RoundingMode.ODD)
    return is_directed or not spec.is_bounded


def _divide(backend: BackendConfig, x: Array, step: Array, keeps_extremes: bool) -> Array:
    if _is_power_of_two(backend, step):
        return backend.divide_by_power_of_two(backend, x, step, keeps_extremes)
    return backend.divide(backend, x, convert_step(backend, step, x.dtype), keeps_extremes)


def _multiply_by_step(
    backend: BackendConfig, spec: QuantizationSpec, code: Array, step: Array, dtype: np.dtype
) -> Array:
    fmt, is_exact = (
        get_float_format(dtype),
        isinstance(spec, IntegerSpec) or _is_power_of_two(backend, step),
    )
    code = code.astype(FLOAT64) if dtype == FLOAT64 else code
    if isinstance(spec, IntegerSpec) and spec.fraction_bits:
        code *= 2.0**-spec.fraction_bits
    is_finite = _has_finite_factors(backend, spec, code, step)
    limit = jnp.where(is_finite, code.dtype.type(fmt.max_finite), np.inf)
    product = backend.multiply(
        backend, code, convert_step(backend, step, code.dtype), limit, is_exact
    )
    return cast_to_nearest(backend, product, dtype, saturate=fmt.bit_width <= 8)


def _is_power_of_two(backend: BackendConfig, step: Array) -> bool:
    return backend.has_encoded_steps or step.dtype == E8M0


def _prepare_zero_point(
    backend: BackendConfig, spec: QuantizationSpec, zero_point: Array | None, x: Array
) -> Array | None:
    if zero_point is None:
        return None
    return backend.broadcast(encoding.clamp_zero_point(zero_point, spec.dtype), x)


def _round_and_clip(
    backend: BackendConfig, spec: QuantizationSpec, quotient: _Quotient
) -> tuple[Array, Array]:
    """Returns `code - zero_point` as a float that preserves NaN, and where it was not clipped."""
    value, rule, _, zero_point = quotient
    if isinstance(spec, FloatSpec):
        fmt = spec.format
        is_in_range = clear_sign_bit(round_to_format(rule, value, fmt)) <= fmt.max_finite
        return round_to_format(rule, clamp_magnitude(value, fmt.max_finite), fmt), is_in_range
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
    code = encoding.encode_integer(backend, spec, rule, value, zero_point)
    centered_code, is_exact = encoding.center_code(code, zero_point, value.dtype)
    is_in_range = is_exact if spec.bounds is None else is_exact & (centered_code == rounded)
    return jnp.where(rounded == rounded, centered_code, rounded), is_in_range


def _has_finite_factors(
    backend: BackendConfig, spec: QuantizationSpec, code: Array, step: Array | None
) -> Array:
    is_finite = broadcast_like(jnp.bool(True), code)
    if step is not None:
        is_finite = backend.broadcast(
            clear_sign_bit(convert_step(backend, step, code.dtype)) < np.inf, code
        )
    return is_finite if spec.is_bounded else is_finite & (clear_sign_bit(code) < np.inf)
