"""The maximum of each block."""

from jax import Array, lax

from ..backends import Backend
from ..indexing import resize_axis
from ..xla_workarounds import map_without_padding, shorten_reduction
from .formats import Shape


def reduce_blocks(backend: Backend, bits: Array, block_lengths: Shape) -> Array:
    """Returns the maximum of zero and each block of integers. The result keeps the rank."""
    for axis, length in zip(range(bits.ndim)[::-1], block_lengths[::-1], strict=False):
        bits = _reduce_axis(backend, bits, axis, length)
    return bits


def _reduce_axis(backend: Backend, bits: Array, axis: int, length: int) -> Array:
    def reduce_part(start: int, stop: int) -> Array:
        part, dim = lax.slice_in_dim(bits, start, stop, axis=axis), stop - start
        is_one_block = dim == length or (isinstance(dim - length, int) and 0 < dim < length)
        if not is_one_block:
            count = (dim + length - 1) // length
            part = resize_axis(part, axis, count * length)  # pads only a symbolic length
            part = part.reshape(*bits.shape[:axis], count, length, *bits.shape[axis + 1 :])
        inner = axis if is_one_block else axis + 1
        if backend.is_xla_cpu:
            part = shorten_reduction(
                lambda x, n: _reduce_axis(backend, x, inner, n), part, part.shape[inner]
            )
        return part.max(inner, initial=0, keepdims=is_one_block)

    return map_without_padding(reduce_part, bits.shape[axis], length, axis)
