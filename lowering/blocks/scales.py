"""Computes each block's scale, exactly on the bits or with correctly rounded float32 operations.

Magnitudes are float32 encodings, as in `BlockRange`.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...tiling.operations import RoundingMode
from ..backends import Backend
from ..context import CallContext
from ..formats.bits import from_bits, to_bits
from ..formats.dtypes import E8M0, FLOAT32
from ..formats.float_format import get_float_format
from ..quantization import kernels
from ..quantization.division import divide
from ..quantization.operands import Operands
from ..specs import FloatSpec
from .float_scales import (
    cast_to_scale_dtype,
    compute_float_scales,
    compute_zero_points,
    divide_magnitude,
    is_finite,
    round_scales,
)
from .formats import BlockFormat, BlockSpec, ScaleRule
from .reduction import BlockRange

_FLOAT32 = get_float_format(FLOAT32)


class BlockScales(NamedTuple):
    """`scales` and `zero_points` have one element per block, `tensor_scale` one per tensor.

    Within the kernels, MX scales are bytes, since TPUs lack `float8_e8m0fnu`.
    """

    scales: Array
    zero_points: Array | None = None
    tensor_scale: Array | None = None


def compute_scales(
    backend: Backend, spec: BlockSpec, block_range: BlockRange, tensor_scale: Array | None
) -> BlockScales:
    """For `"mse"`, these are the default rule's. A block with NaN or infinity gets a NaN scale."""
    fmt = spec.format
    is_search = spec.scale_rule is ScaleRule.MSE
    rule = fmt.get_default_rule(spec.rounding) if is_search else spec.scale_rule
    if fmt.is_mx:
        return BlockScales(compute_mx_scales(fmt, rule, block_range.amax))
    if fmt.has_tensor_scale:
        return _compute_two_level_scales(backend, spec, block_range.amax, tensor_scale)
    scales = compute_float_scales(backend, fmt, rule, block_range)
    if fmt.has_zero_points:
        return BlockScales(*compute_zero_points(backend, spec, block_range, scales))
    return BlockScales(round_scales(backend, spec, scales))


def compute_steps(context: CallContext, scales: BlockScales) -> Array:
    """Returns each block's scale, times the tensor scale if there is one."""
    if scales.tensor_scale is None:
        return scales.scales
    operands = Operands(scales.scales, align_tensor_scale(scales.tensor_scale, scales.scales))
    spec = FloatSpec.from_dtype(scales.scales.dtype, RoundingMode.ROUND, saturate=True)
    context = CallContext(
        context.backend,
        stores_step_terms=False,
        may_flush=context.may_flush,
        may_overflow=context.may_overflow,
    )
    return kernels.dequantize(context, operands, spec=spec, dtype=FLOAT32)


def replace_invalid_tensor_scale(tensor_scale: Array) -> tuple[Array, Array]:
    """Returns it, but 1 unless it is positive and finite, and where it is so."""
    bits = to_bits(tensor_scale)
    is_valid = (bits > 0) & is_finite(bits)
    return from_bits(jnp.where(is_valid, bits, _FLOAT32.one_bits), FLOAT32), is_valid


def compute_mx_scales(fmt: BlockFormat, rule: ScaleRule, amax: Array) -> Array:
    max_code_bits = _FLOAT32.encode_scalar(fmt.max_code)
    # The increment carries into the exponent from the significand at which the scale doubles.
    increments = {
        ScaleRule.FLOOR: 0,
        ScaleRule.RCEIL: ~max_code_bits % _FLOAT32.min_normal_bits,
        ScaleRule.EVEN: _FLOAT32.min_normal_bits >> (fmt.mantissa_bits + 1),
    }
    # The top subnormal binade is normalised; the lower ones all get the smallest scale.
    normalized = jnp.where(
        amax < _FLOAT32.min_normal_bits, 2 * amax - _FLOAT32.min_normal_bits, amax
    )
    exponent = (normalized + increments[rule]) >> _FLOAT32.mantissa_bits
    code_exponent, e8m0 = math.frexp(fmt.max_code)[1] - 1, get_float_format(E8M0)
    biased = jnp.clip(exponent - code_exponent, 0, e8m0.max_finite_bits)
    biased = jnp.where(is_finite(amax), biased, e8m0.nan_bits)
    return biased.astype(jnp.uint8)


def _compute_two_level_scales(
    backend: Backend, spec: BlockSpec, amax: Array, tensor_scale: Array | None
) -> BlockScales:
    fmt, max_code = get_float_format(spec.format.scale_dtype), int(spec.format.max_code)
    if tensor_scale is None:
        finite_amax = jnp.where(is_finite(amax), amax, 0)
        tensor_amax = finite_amax.max(tuple(range(spec.batch_rank, amax.ndim)), initial=0)
        # The search needs room above the largest scale, so that is at the start of its binade.
        max_scale = 2.0**fmt.max_exponent if spec.scale_rule is ScaleRule.MSE else fmt.max_finite
        tensor_scale = divide_magnitude(backend, tensor_amax, max_code * max_scale)
    else:
        tensor_scale, is_valid = replace_invalid_tensor_scale(tensor_scale)
        amax = jnp.where(align_tensor_scale(is_valid, amax) | (amax == 0), amax, _FLOAT32.nan_bits)
    is_subnormal = amax < _FLOAT32.encode_scalar(max_code * _FLOAT32.min_normal)
    normal = to_bits(divide_magnitude(backend, amax, max_code))
    step = from_bits(jnp.where(is_subnormal, _divide_to_subnormal(amax, max_code), normal), FLOAT32)
    ratio = divide(
        CallContext(backend, stores_step_terms=False), step, align_tensor_scale(tensor_scale, step)
    )
    ratio = jnp.where(ratio < fmt.min_subnormal, fmt.min_subnormal, ratio)
    return BlockScales(cast_to_scale_dtype(backend, spec, ratio, saturate=True), None, tensor_scale)


def _divide_to_subnormal(bits: Array, divisor: int) -> Array:
    """Returns the encoding of a subnormal quotient, by an integer division with ties to even."""
    shift = jnp.maximum(bits >> _FLOAT32.mantissa_bits, 1) - 1
    ulp_count = (bits - (shift << _FLOAT32.mantissa_bits)) << shift
    is_odd = lax.div(ulp_count, jnp.int32(divisor)) & 1
    return lax.div(ulp_count + (divisor // 2 - 1) + is_odd, jnp.int32(divisor))


def align_tensor_scale(tensor_scale: Array, scales: Array) -> Array:
    """Its axes are the leading ones of `scales`."""
    return lax.expand_dims(tensor_scale, range(tensor_scale.ndim, scales.ndim))
