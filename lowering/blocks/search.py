"""Searches for the scale with the least squared error in each block.

Errors are summed as fixed-point integers. Unlike a float sum, that fuses on the CPU, and does not
depend on the order of summation, so every platform selects the same scale.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..context import CallContext, run_loop
from ..conversions import upcast_to_float32
from ..formats.bits import from_bits, to_bits
from ..formats.dtypes import FLOAT32, is_integer
from ..formats.float_format import get_float_format
from ..indexing import repeat_blocks
from ..quantization import kernels
from ..quantization.division import divide
from ..xla_workarounds import (
    from_storage_dtype,
    prevent_fma_contraction,
    prevent_loop_hoisting,
    select_bits,
    to_storage_dtype,
)
from .formats import BlockSpec
from .reduction import BlockRange, reduce_blocks
from .scales import BlockScales, compute_steps

_FLOAT32 = get_float_format(FLOAT32)
# With a step in this range, no subnormal and no overflow can affect an error.
_MIN_STEP, _MAX_STEP = 2.0**-100, 2.0**100
# The base-2 logarithm of how far a candidate may clip, in ULPs of the largest code.
_MAX_INTEGER_CLIP_EXPONENT, _MAX_FLOAT_CLIP_EXPONENT = 4, 2


class Candidates(NamedTuple):
    """`get_scales` returns each block's scale for an index below `length`, which may be traced."""

    length: int
    get_scales: Callable[[Array], Array]


def search_scales(
    context: CallContext,
    spec: BlockSpec,
    x: Array,
    block_range: BlockRange,
    default: BlockScales,
    candidates: Candidates,
) -> BlockScales:
    """Replaces a `default` scale only where a candidate is better beyond any rounding error.

    `context` may assume fast steps, since a candidate with an extreme one is never selected.
    """
    fmt, lengths = spec.format, spec.get_block_lengths(x.shape)
    context = context._replace(stores_step_terms=False)
    block_size = jnp.asarray(math.prod(lengths), jnp.int32)
    clip_exponent = (
        _MAX_INTEGER_CLIP_EXPONENT if is_integer(fmt.code_dtype) else _MAX_FLOAT_CLIP_EXPONENT
    )
    code_unit, max_code = 2.0**-fmt.fraction_bits, fmt.max_code * 2**fmt.fraction_bits
    ulp_exponent = math.frexp(max_code)[1] - 1 - fmt.mantissa_bits
    magic_bits = _compute_magic_bits(2 * (ulp_exponent + clip_exponent), block_size)

    def compute_steps_and_reciprocals(scales: Array) -> tuple[Array, Array]:
        steps = compute_steps(context, default._replace(scales=scales))
        encoded = context._replace(has_encoded_steps=fmt.is_mx)
        steps = kernels.convert_step(encoded, steps, FLOAT32) * code_unit
        return steps, divide(context, jnp.ones_like(steps), steps)

    def sum_squared_errors(index: Array, reciprocals: Array) -> Array:
        stored, zero_points = prevent_loop_hoisting(
            (to_storage_dtype(x), default.zero_points), index
        )
        values = upcast_to_float32(context.backend, from_storage_dtype(stored, x.dtype))
        expand = functools.partial(repeat_blocks, block_lengths=lengths, shape=x.shape)
        quotient = prevent_fma_contraction(values * expand(reciprocals))
        zero_points = None if zero_points is None else expand(zero_points)
        error = quotient - kernels.round_quotient(context, spec.code_spec, quotient, zero_points)
        aligned = prevent_fma_contraction(error * error) + from_bits(magic_bits, FLOAT32)
        return reduce_blocks(context.backend, to_bits(aligned) - magic_bits, lengths, jnp.sum)

    def is_measurable(steps: Array, reciprocals: Array) -> Array:
        """False where the sum may have overflowed, or may depend on the platform."""
        limit = max_code + 2.0 ** (ulp_exponent + clip_exponent)
        zero = 0 if default.zero_points is None else default.zero_points.astype(FLOAT32)
        limits = limit - zero, limit - (max_code - zero if fmt.has_zero_points else 0)
        ends = (from_bits(end, FLOAT32) * jnp.abs(reciprocals) for end in block_range[:2])
        is_within_limits = jnp.logical_and(*map(jnp.less_equal, ends, limits))
        return is_within_limits & (jnp.abs(steps) >= _MIN_STEP) & (jnp.abs(steps) <= _MAX_STEP)

    _, default_reciprocals = compute_steps_and_reciprocals(default.scales)

    def try_candidate(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        is_default = index < 0
        scales = select_bits(
            is_default, default.scales, candidates.get_scales(jnp.maximum(index, 0))
        )
        steps, reciprocals = compute_steps_and_reciprocals(scales)
        # Each element's term is within one unit, so these are a lower and an upper bound.
        bound = sum_squared_errors(index, reciprocals) + jnp.where(
            is_default, -block_size, block_size
        )
        error = bound.astype(FLOAT32) * jnp.square(steps * default_reciprocals)
        error = jnp.where(
            is_measurable(steps, reciprocals), error, jnp.where(is_default, -np.inf, np.inf)
        )
        is_better = error < best[0]
        return jnp.where(is_better, error, best[0]), jnp.where(is_better, to_bits(scales), best[1])

    initial = jnp.full_like(default_reciprocals, np.inf), to_bits(default.scales)
    _, best_bits = run_loop(-1, candidates.length, try_candidate, initial)
    return default._replace(scales=from_bits(best_bits, default.scales.dtype))


def _compute_magic_bits(max_exponent: int, block_size: Array) -> Array:
    """Returns the encoding of a power of two whose ULP is the unit of the fixed-point terms.

    A term of up to `2**max_exponent` then fits its mantissa, and the sum of a block fits int32.
    """
    size_bit_count = 32 - lax.clz(block_size - 1)
    term_bit_count = jnp.minimum(30 - size_bit_count, _FLOAT32.mantissa_bits - 1)
    exponent = max_exponent - term_bit_count + _FLOAT32.mantissa_bits
    return (exponent + _FLOAT32.bias) << _FLOAT32.mantissa_bits
