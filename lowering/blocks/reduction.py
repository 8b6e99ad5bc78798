"""The maximum of each block."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..backends.config import BackendConfig
from ..indexing import resize_axis
from .formats import Shape


def reduce_blocks(backend: BackendConfig, bits: Array, block_lengths: Shape) -> Array:
    """Returns the maximum of zero and each block of integers. The result keeps the rank."""
    for axis, length in zip(range(bits.ndim)[::-1], block_lengths[::-1], strict=False):
        bits = _reduce_axis(backend, bits, axis, length)
    return bits


def _reduce_axis(backend: BackendConfig, bits: Array, axis: int, length: int) -> Array:
    dim = bits.shape[axis]
    if dim == length:
        return jnp.expand_dims(_compute_maximum(backend, bits, axis), axis)
    if jax.export.is_symbolic_dim(dim % length):
        dim = (dim + length - 1) // length * length
        bits = resize_axis(bits, axis, dim)
    full_count, tail_length = dim // length, dim % length
    blocks = resize_axis(bits, axis, dim - tail_length)
    blocks = blocks.reshape(*bits.shape[:axis], full_count, length, *bits.shape[axis + 1 :])
    maxima = _compute_maximum(backend, blocks, axis + 1)
    if tail_length == 0:
        return maxima
    # Padding instead would make the loop over the full blocks scalar.
    tail = lax.slice_in_dim(bits, dim - tail_length, dim, axis=axis)
    return lax.concatenate([maxima, _reduce_axis(backend, tail, axis, tail_length)], axis)


def _compute_maximum(backend: BackendConfig, bits: Array, axis: int) -> Array:
    length, limit = bits.shape[axis], backend.max_fused_reduction_length
    if limit and not jax.export.is_symbolic_dim(length) and length > limit:
        bits = lax.optimization_barrier(_reduce_axis(backend, bits, axis, limit))
    return bits.max(axis, initial=0)
