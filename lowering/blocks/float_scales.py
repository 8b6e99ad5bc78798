"""The scales that are floats of 16 or 32 bits, and their zero points."""

import jax.numpy as jnp
from jax import Array

from ...tiling.operations import RoundingMode
from ..backends import Backend
from ..context import CallContext
from ..formats.bits import from_bits, get_magnitude_bits, to_bits
from ..formats.dtypes import FLOAT32
from ..formats.float_format import get_float_format
from ..quantization import kernels
from ..quantization.cast import cast_to_float
from ..quantization.division import divide, divide_by_power_of_two
from ..quantization.operands import Operands
from ..rounding.rules import get_rules
from ..specs import FloatSpec
from .formats import BlockFormat, BlockSpec, ScaleRule
from .reduction import BlockRange

_FLOAT32 = get_float_format(FLOAT32)


def compute_float_scales(
    backend: Backend, fmt: BlockFormat, rule: ScaleRule, block_range: BlockRange
) -> Array:
    """Returns float32 scales, for `"amax"` or `"signed_max"`."""
    positive, negative, is_peak_positive = block_range
    if rule is ScaleRule.AMAX:
        addend = jnp.minimum(positive, negative) if fmt.has_zero_points else None
        return divide_magnitude(backend, block_range.amax, fmt.max_code, addend)
    assert is_peak_positive is not None
    magnitude = divide_magnitude(backend, block_range.amax, fmt.max_code + 1)
    return jnp.where(is_peak_positive & is_finite(block_range.amax), -magnitude, magnitude)


def round_scales(backend: Backend, spec: BlockSpec, scales: Array) -> Array:
    """Rounds float32 scales into their dtype, but not to zero. One that overflows becomes NaN."""
    dtype = spec.format.scale_dtype
    if dtype == scales.dtype:
        return scales
    fmt = get_float_format(dtype)
    min_bits = _FLOAT32.encode_scalar(fmt.min_subnormal)
    magnitude = from_bits(jnp.maximum(get_magnitude_bits(scales), min_bits), FLOAT32)
    bits = to_bits(cast_to_scale_dtype(backend, spec, magnitude, saturate=False))
    bits = jnp.where(to_bits(scales) < 0, bits | fmt.sign_mask, bits)
    return from_bits(
        jnp.where(bits & ~fmt.sign_mask > fmt.max_finite_bits, fmt.nan_bits, bits), dtype
    )


def cast_to_scale_dtype(
    backend: Backend, spec: BlockSpec, magnitude: Array, *, saturate: bool
) -> Array:
    # Rounding a magnitude down would clip the peak, and bias stochastic rounding.
    mode = RoundingMode.CEIL if spec.rounding is RoundingMode.STOCHASTIC else RoundingMode.ROUND
    scale_spec = FloatSpec.from_dtype(spec.format.scale_dtype, mode, saturate=saturate)
    return cast_to_float(backend, scale_spec, get_rules(backend)[mode], magnitude)


def compute_zero_points(
    backend: Backend, spec: BlockSpec, block_range: BlockRange, scales: Array
) -> tuple[Array, Array]:
    """Returns the final scales for float32 `scales` of unsigned codes, and the zero points."""
    max_positive, max_negative, _ = block_range

    def quantize_minimum(scales: Array, rounding: RoundingMode) -> Array:
        operands = Operands(from_bits(max_negative, FLOAT32), scales)
        code_spec = spec._replace(rounding=rounding).code_spec
        return kernels.quantize(CallContext(backend), operands, spec=code_spec)

    if spec.rounding is not RoundingMode.STOCHASTIC:
        scales = round_scales(backend, spec, scales)
        return scales, quantize_minimum(scales, RoundingMode.ROUND)

    def cover_range(zero_point: Array) -> tuple[Array, Array]:
        """Returns the encoding of the least scale that clips neither end, and its zero point."""
        max_code = int(spec.format.max_code)
        # An end that is not zero needs at least one code.
        zero_point = jnp.clip(zero_point, jnp.sign(max_negative), max_code - jnp.sign(max_positive))
        ends = (max_negative, zero_point), (max_positive, max_code - zero_point)
        bounds = (divide_magnitude(backend, end, jnp.maximum(count, 1)) for end, count in ends)
        return jnp.maximum(*map(to_bits, bounds)), zero_point

    # Rounding the zero point to nearest would clip one end, and bias stochastic rounding.
    below = quantize_minimum(scales, RoundingMode.FLOOR).astype(jnp.int32)
    lower, upper = cover_range(below), cover_range(below + 1)
    scales = round_scales(backend, spec, from_bits(jnp.minimum(lower[0], upper[0]), FLOAT32))
    zero_points = jnp.where(upper[0] < lower[0], upper[1], lower[1])
    return scales, jnp.where(jnp.isnan(scales), 0, zero_points).astype(jnp.uint8)


def divide_magnitude(
    backend: Backend, amax: Array, divisor: Array | float, addend: Array | None = None
) -> Array:
    """Returns `max((amax + addend) / divisor, 2**-126)`, or NaN if `amax` is not finite.

    `addend` is at most `amax`. Both are scaled by the binade of `amax`, so nothing overflows.
    """
    exponent = amax >> _FLOAT32.mantissa_bits
    exponent_offset = (exponent - _FLOAT32.bias) << _FLOAT32.mantissa_bits
    dividend = from_bits(amax - exponent_offset, FLOAT32)
    if addend is not None:
        binade = exponent.astype(jnp.uint8)
        dividend += divide_by_power_of_two(CallContext(backend), from_bits(addend, FLOAT32), binade)
    quotient = divide(CallContext(backend), dividend, jnp.asarray(divisor, FLOAT32))
    bits = jnp.maximum(to_bits(quotient) + exponent_offset, _FLOAT32.min_normal_bits)
    return from_bits(jnp.where(is_finite(amax), bits, _FLOAT32.nan_bits), FLOAT32)


def is_finite(magnitude_bits: Array) -> Array:
    return magnitude_bits <= _FLOAT32.max_finite_bits
