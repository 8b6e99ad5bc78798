"""The scales that each format offers to the search."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backends import Backend
from ..formats.bits import from_bits, to_bits
from ..formats.dtypes import FLOAT32
from ..formats.float_format import get_float_format
from .float_scales import compute_float_scales, round_scales
from .formats import BlockSpec, ScaleRule, Shape
from .reduction import BlockRange
from .scales import BlockScales, compute_mx_scales
from .search import Candidates

# Integer candidates map a block's range to more codes than there are, by this ratio per step.
_CLIPPING_RATIO = 1.035


def list_candidates(
    backend: Backend, spec: BlockSpec, shape: Shape, block_range: BlockRange, default: BlockScales
) -> Candidates:
    """A longer block has more to gain from clipping its peak, so it gets more small scales."""
    fmt, block_size = spec.format, math.prod(spec.get_block_lengths(shape))
    is_long = jax.export.is_symbolic_dim(block_size) or block_size > max(
        fmt.default_block_shape or (128,)
    )
    if fmt.is_mx:
        floor = compute_mx_scales(fmt, ScaleRule.FLOOR, block_range.amax).astype(jnp.int32)
        # The default exponent is `floor` or `floor + 1`, and this is the other of the two.
        alternative = 2 * floor + 1 - default.scales.astype(jnp.int32)

        def get_exponents(index: Array) -> Array:
            exponents = jnp.where(index == 0, alternative, floor - index)
            return jnp.clip(exponents, 0, get_float_format(fmt.scale_dtype).max_finite_bits).astype(
                jnp.uint8
            )

        return Candidates(2 if is_long else 1, get_exponents)
    if fmt.has_tensor_scale:
        # An offset of 7 or more doubles a scale that is already tried, and only halves its codes.
        offsets = np.array([*range(-8 if is_long else -2, 0), *range(1, 7)], np.int32)

        def get_neighbours(index: Array) -> Array:
            encodings = to_bits(default.scales).astype(jnp.int32) + jnp.asarray(offsets)[index]
            max_encoding = get_float_format(fmt.scale_dtype).max_finite_bits
            return from_bits(jnp.clip(encodings, 1, max_encoding), fmt.scale_dtype)

        return Candidates(len(offsets), get_neighbours)
    # Codes of 8 bits clip by as many codes as those of 4 bits, not by the same fraction.
    code_count, span = (fmt.max_code, 15) if fmt.has_zero_points else (fmt.max_code + 1, 8)
    exponents = np.arange(-3, (10 if fmt.has_zero_points else 13) + 8 * is_long)
    ratios = code_count / (code_count + span * (_CLIPPING_RATIO**exponents - 1))
    rule = ScaleRule.AMAX if fmt.has_zero_points else ScaleRule.SIGNED_MAX
    full_range = compute_float_scales(backend, fmt, rule, block_range)

    def get_clipping_scales(index: Array) -> Array:
        return round_scales(backend, spec, full_range * jnp.asarray(ratios.astype(FLOAT32))[index])

    return Candidates(len(ratios), get_clipping_scales)
