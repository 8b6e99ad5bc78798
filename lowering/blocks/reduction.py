"""Reductions over each block."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backends import Backend
from ..formats.bits import get_magnitude_bits, to_bits
from ..formats.float_format import get_float_format
from ..indexing import resize_axis
from ..xla_workarounds import Kernel, map_without_padding, reduce_in_stages
from .formats import BlockSpec, Shape


class BlockRange(NamedTuple):
    """Float32 encodings, whose integer maximum ranks NaN above infinity and flushes nothing.

    Only a format with zero points measures the two sides separately. Otherwise both are `amax`.
    """

    positive: Array
    negative: Array  # its magnitude
    is_peak_positive: Array | None = None  # where the scale rule needs it

    @property
    def amax(self) -> Array:
        return jnp.maximum(self.positive, self.negative)


def measure_blocks(backend: Backend, spec: BlockSpec, x: Array) -> BlockRange:
    """`x` is float32."""
    fmt = spec.format
    reduce = functools.partial(
        reduce_blocks, backend, block_lengths=spec.get_block_lengths(x.shape)
    )
    if fmt.has_zero_points:  # values of the other sign are negative integers, so they do not count
        return BlockRange(
            reduce(to_bits(x)), reduce(to_bits(x) ^ get_float_format(x.dtype).sign_mask)
        )
    if not spec.uses_min_code:
        return BlockRange(amax := reduce(get_magnitude_bits(x)), amax)
    # With the sign rotated into the lowest bit, one maximum finds the peak, negative in a tie.
    # It is offset into int32, since the CPU's reduction of uint32 takes three times as long.
    sign_mask = np.int32(get_float_format(x.dtype).sign_mask)
    rotated = (to_bits(x) << 1) | lax.shift_right_logical(to_bits(x), np.int32(31))
    peak = reduce(rotated ^ sign_mask, initial=int(sign_mask)) ^ sign_mask
    amax = lax.shift_right_logical(peak, np.int32(1))
    return BlockRange(amax, amax, (peak & 1 == 0) & (peak != 0))


def reduce_blocks(
    backend: Backend, bits: Array, block_lengths: Shape, reduce: Kernel = jnp.max, initial: int = 0
) -> Array:
    """Reduces each block of int32, for which `initial` is neutral. The result keeps the rank."""

    def reduce_fully(bits: Array, axis: int) -> Array:
        return reduce(bits, axis, initial=initial).astype(jnp.int32)

    def reduce_axis(axis: int, bits: Array, length: int) -> Array:
        def reduce_part(start: int, stop: int) -> Array:
            part, dim = lax.slice_in_dim(bits, start, stop, axis=axis), stop - start
            is_one_block = dim == length or (isinstance(dim - length, int) and 0 < dim < length)
            count, part_length = (
                (1, dim) if is_one_block else ((dim + length - 1) // length, length)
            )
            part = resize_axis(part, axis, count * part_length, initial)  # if dim is symbolic
            part = part.reshape(*bits.shape[:axis], count, part_length, *bits.shape[axis + 1 :])
            if not backend.is_xla_cpu:
                return reduce_fully(part, axis + 1)
            shorten = functools.partial(reduce_axis, axis + 1)
            return reduce_in_stages(
                reduce_fully, shorten, part, axis + 1, is_cheap=reduce is jnp.max
            )

        return map_without_padding(reduce_part, bits.shape[axis], length, axis)

    for axis, length in zip(range(bits.ndim)[::-1], block_lengths[::-1], strict=False):
        bits = reduce_axis(axis, bits, length)
    return bits
