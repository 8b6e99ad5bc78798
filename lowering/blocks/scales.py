"""Computes each block's scale, exactly on the bits or with correctly rounded float32 operations.

Magnitudes are handled as float32 encodings, whose integer maximum ranks NaN above infinity and
does not flush subnormals.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...tiling.operations import RoundingMode
from ..backends import Backend
from ..context import CallContext
from ..formats.bits import from_bits, get_magnitude_bits, to_bits
from ..formats.dtypes import E8M0, FLOAT32
from ..formats.float_format import get_float_format
from ..quantization import kernels
from ..quantization.cast import cast_to_float
from ..quantization.division import divide, divide_by_power_of_two
from ..quantization.operands import Operands
from ..rounding.rules import get_rules
from ..specs import FloatSpec
from .formats import BlockSpec, ScaleRule
from .reduction import reduce_blocks

_FLOAT32 = get_float_format(FLOAT32)


class BlockScales(NamedTuple):
    """`scales` and `zero_points` have one element per block, `tensor_scale` one per tensor.

    Within the kernels, MX scales are bytes, since TPUs lack `float8_e8m0fnu`.
    """

    scales: Array
    zero_points: Array | None = None
    tensor_scale: Array | None = None


def compute_scales(
    backend: Backend, spec: BlockSpec, x: Array, tensor_scale: Array | None
) -> tuple[BlockScales, Array]:
    """Returns the scales of a float32 `x`, and the encoding of each block's largest magnitude.

    A block that contains NaN or infinity gets a NaN scale.
    """
    lengths = spec.get_block_lengths(x.shape)
    if spec.format.has_zero_points:
        # Values of the other sign are negative integers, so they do not count.
        positive = reduce_blocks(backend, to_bits(x), lengths)
        negative = reduce_blocks(backend, to_bits(x) ^ _FLOAT32.sign_mask, lengths)
        return _compute_affine_scales(backend, spec, positive, negative)
    amax = reduce_blocks(backend, get_magnitude_bits(x), lengths)
    if spec.format.has_scale_rule:
        return BlockScales(_compute_mx_scales(spec, amax)), amax
    if spec.format.has_tensor_scale:
        return _compute_two_level_scales(backend, spec, amax, tensor_scale), amax
    return BlockScales(_compute_float_scale(backend, amax, spec.format.max_code)), amax


def compute_steps(backend: Backend, scales: BlockScales) -> Array:
    """Returns each block's scale, times the tensor scale if there is one."""
    if scales.tensor_scale is None:
        return scales.scales
    operands = Operands(scales.scales, _align_tensor_scale(scales.tensor_scale, scales.scales))
    spec = FloatSpec.from_dtype(scales.scales.dtype, RoundingMode.ROUND, saturate=True)
    return kernels.dequantize(CallContext(backend), operands, spec=spec, dtype=FLOAT32)


def replace_invalid_tensor_scale(tensor_scale: Array) -> tuple[Array, Array]:
    """Returns it, but 1 unless it is positive and finite, and where it is so."""
    bits = to_bits(tensor_scale)
    is_valid = (bits > 0) & _is_finite(bits)
    return from_bits(jnp.where(is_valid, bits, _FLOAT32.one_bits), FLOAT32), is_valid


def _compute_mx_scales(spec: BlockSpec, amax: Array) -> Array:
    max_code_bits = _FLOAT32.encode_scalar(spec.format.max_code)
    # The increment carries into the exponent from the significand at which the scale doubles.
    increments: dict[ScaleRule | None, int] = {
        ScaleRule.FLOOR: 0,
        ScaleRule.RCEIL: ~max_code_bits % _FLOAT32.min_normal_bits,
        ScaleRule.EVEN: _FLOAT32.min_normal_bits >> (spec.format.mantissa_bits + 1),
    }
    # The top subnormal binade is normalised; the lower ones all get the smallest scale.
    normalized = jnp.where(
        amax < _FLOAT32.min_normal_bits, 2 * amax - _FLOAT32.min_normal_bits, amax
    )
    exponent = (normalized + increments[spec.scale_rule]) >> _FLOAT32.mantissa_bits
    code_exponent, fmt = math.frexp(spec.format.max_code)[1] - 1, get_float_format(E8M0)
    biased = jnp.clip(exponent - code_exponent, 0, fmt.max_finite_bits)
    biased = jnp.where(_is_finite(amax), biased, fmt.nan_bits)
    return biased.astype(jnp.uint8)


def _compute_two_level_scales(
    backend: Backend, spec: BlockSpec, amax: Array, tensor_scale: Array | None
) -> BlockScales:
    fmt, max_code = get_float_format(spec.format.scale_dtype), int(spec.format.max_code)
    if tensor_scale is None:
        finite_amax = jnp.where(_is_finite(amax), amax, 0)
        tensor_amax = finite_amax.max(tuple(range(spec.batch_rank, amax.ndim)), initial=0)
        tensor_scale = _compute_float_scale(backend, tensor_amax, max_code * fmt.max_finite)
    else:
        tensor_scale, is_valid = replace_invalid_tensor_scale(tensor_scale)
        amax = jnp.where(_align_tensor_scale(is_valid, amax) | (amax == 0), amax, _FLOAT32.nan_bits)
    is_subnormal = amax < _FLOAT32.encode_scalar(max_code * _FLOAT32.min_normal)
    normal = to_bits(_compute_float_scale(backend, amax, max_code))
    step = from_bits(jnp.where(is_subnormal, _divide_to_subnormal(amax, max_code), normal), FLOAT32)
    ratio = divide(CallContext(backend), step, _align_tensor_scale(tensor_scale, step))
    ratio = jnp.where(ratio < fmt.min_subnormal, fmt.min_subnormal, ratio)
    # Rounding the scale down would clip amax, and bias stochastic rounding.
    mode = RoundingMode.CEIL if spec.rounding is RoundingMode.STOCHASTIC else RoundingMode.ROUND
    scale_spec = FloatSpec.from_dtype(spec.format.scale_dtype, mode, saturate=True)
    return BlockScales(
        cast_to_float(backend, scale_spec, get_rules(backend)[mode], ratio), None, tensor_scale
    )


def _compute_affine_scales(
    backend: Backend, spec: BlockSpec, max_positive: Array, max_negative: Array
) -> tuple[BlockScales, Array]:
    amax, smaller = jnp.maximum(max_positive, max_negative), jnp.minimum(max_positive, max_negative)
    scales = _compute_float_scale(backend, amax, spec.format.max_code, addend=smaller)
    operands = Operands(from_bits(max_negative, FLOAT32), scales)
    zero_point_spec = spec.format.make_code_spec(RoundingMode.ROUND)
    if spec.rounding is not RoundingMode.STOCHASTIC:
        return BlockScales(
            scales, kernels.quantize(CallContext(backend), operands, spec=zero_point_spec)
        ), amax

    def cover_range(zero_point: Array) -> tuple[Array, Array]:
        """Returns the encoding of the least scale that clips neither end, and its zero point."""
        max_code = int(spec.format.max_code)
        # An end that is not zero needs at least one code.
        zero_point = jnp.clip(zero_point, jnp.sign(max_negative), max_code - jnp.sign(max_positive))
        ends = (max_negative, zero_point), (max_positive, max_code - zero_point)
        bounds = (_compute_float_scale(backend, end, jnp.maximum(count, 1)) for end, count in ends)
        return jnp.maximum(*map(to_bits, bounds)), zero_point

    # Rounding the zero point to nearest would clip one end, and bias stochastic rounding.
    floor_spec = spec.format.make_code_spec(RoundingMode.FLOOR)
    below = kernels.quantize(CallContext(backend), operands, spec=floor_spec).astype(jnp.int32)
    lower, upper = cover_range(below), cover_range(below + 1)
    zero_points = jnp.where(_is_finite(amax), jnp.where(upper[0] < lower[0], upper[1], lower[1]), 0)
    scales = from_bits(jnp.minimum(lower[0], upper[0]), FLOAT32)
    return BlockScales(scales, zero_points.astype(jnp.uint8)), amax


def _compute_float_scale(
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
    return from_bits(jnp.where(_is_finite(amax), bits, _FLOAT32.nan_bits), FLOAT32)


def _divide_to_subnormal(bits: Array, divisor: int) -> Array:
    """Returns the encoding of a subnormal quotient, by an integer division with ties to even."""
    shift = jnp.maximum(bits >> _FLOAT32.mantissa_bits, 1) - 1
    ulp_count = (bits - (shift << _FLOAT32.mantissa_bits)) << shift
    is_odd = lax.div(ulp_count, jnp.int32(divisor)) & 1
    return lax.div(ulp_count + (divisor // 2 - 1) + is_odd, jnp.int32(divisor))


def _is_finite(magnitude_bits: Array) -> Array:
    return magnitude_bits <= _FLOAT32.max_finite_bits


def _align_tensor_scale(tensor_scale: Array, scales: Array) -> Array:
    """Its axes are the leading ones of `scales`."""
    return lax.expand_dims(tensor_scale, range(tensor_scale.ndim, scales.ndim))
