"""Element indices, the `count` mask, and broadcasts that preserve sharding."""

import contextlib
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .formats.dtypes import allow_64_bits, get_bit_width

_INT32_MAX = 2**31 - 1


def needs_int64_index(size: int) -> bool:
    return jax.export.is_symbolic_dim(size) or size > _INT32_MAX


def get_index_dtype(size: int) -> np.dtype:
    """Returns an integer dtype that can represent `size`, which may be a symbolic dimension."""
    if not needs_int64_index(size):
        return np.dtype(np.int32)
    widest: np.dtype = jax.dtypes.canonicalize_dtype(np.int64)
    if not jax.export.is_symbolic_dim(size) and size > np.iinfo(widest).max:
        raise ValueError(
            f"32-bit indices cannot address {size} elements; enable jax_enable_x64, or omit count "
            "and tmp_bytes"
        )
    return widest


def broadcast_like(operand: Array, x: Array) -> Array:
    """Broadcasts `operand` to the shape and sharding of `x`."""
    sharding = jax.typeof(x).sharding
    if operand.shape != x.shape:
        axes = range(x.ndim - operand.ndim, x.ndim)
        operand = lax.broadcast_in_dim(operand, x.shape, tuple(axes), out_sharding=sharding)
    operand_sharding = jax.typeof(operand).sharding
    if operand_sharding.spec != sharding.spec:
        mesh = operand_sharding.mesh if sharding.mesh.empty else sharding.mesh
        operand = jax.sharding.reshard(operand, jax.NamedSharding(mesh, sharding.spec))
    return operand


def propagate_sharding(x: Array, operand: Array) -> Array:
    """Makes an Auto mesh shard `x`, which was broadcast against `operand`, like `operand`.

    XLA removes both selects, but only after it has chosen the shardings.
    """
    dummy_predicate = broadcast_like(operand.astype(bool), x)
    return lax.select(dummy_predicate, x, lax.select(dummy_predicate, jnp.zeros_like(x), x))


def resize_axis(x: Array, axis: int, length: int, fill: int = 0) -> Array:
    """Truncates an axis, or pads it with `fill`. `length` may be symbolic."""
    if length == x.shape[axis]:
        return x
    if not jax.export.is_symbolic_dim(length - x.shape[axis]) and length < x.shape[axis]:
        return lax.slice_in_dim(x, 0, length, axis=axis)
    padding = [(0, (length - x.shape[axis]) * (index == axis), 0) for index in range(x.ndim)]
    return lax.pad(x, jnp.array(fill, x.dtype), padding)


def repeat_blocks(
    per_block: Array, block_lengths: tuple[int, ...], shape: tuple[int, ...]
) -> Array:
    """Repeats each element over its block of the trailing axes, to fill `shape`."""
    for axis, length in enumerate(block_lengths, len(shape) - len(block_lengths)):
        if per_block.shape[axis] != 1:
            per_block = resize_axis(jnp.repeat(per_block, length, axis), axis, shape[axis])
    return jnp.broadcast_to(per_block, shape)


def compute_flat_indices(x: Array, start_axis: int = 0, stop_axis: int | None = None) -> Array:
    """Returns each element's row-major index over a range of axes, without communication."""
    dtype = get_index_dtype(math.prod(x.shape[start_axis:stop_axis]))
    axes, sharding = range(x.ndim)[start_axis:stop_axis], jax.typeof(x).sharding
    iotas = [lax.broadcasted_iota(dtype, x.shape, axis, out_sharding=sharding) for axis in axes]
    index = iotas[0] if iotas else broadcast_like(jnp.zeros((), dtype), x)
    for axis, iota in zip(axes[1:], iotas[1:], strict=True):
        index = index * jnp.asarray(x.shape[axis], dtype) + iota
    return index


def make_prefix_mask(x: Array, count: Array) -> Array:
    """True for the first `count` elements of `x`. The axes of `count` are leading batch axes."""
    with _convert_count_to_index(x, count) as limit:
        return compute_flat_indices(x, count.ndim) < broadcast_like(limit, x)


def make_prefix_mask_rowwise(x: Array, count: Array) -> Array:
    """As `make_prefix_mask`, but the CPU's inner loop compares nothing in full or empty rows."""
    if x.ndim - count.ndim < 2:
        return make_prefix_mask(x, count)
    with _convert_count_to_index(x, count) as limit:
        row = compute_flat_indices(x, count.ndim, x.ndim - 1)
        column = compute_flat_indices(x, x.ndim - 1)
        row_length = jnp.asarray(x.shape[-1], limit.dtype)
        full_row_count = broadcast_like(lax.div(limit, row_length), x)
        remainder = broadcast_like(lax.rem(limit, row_length), x)
        row, column = row.astype(limit.dtype), column.astype(limit.dtype)
        return (row < full_row_count) | ((row == full_row_count) & (column < remainder))


@contextlib.contextmanager
def _convert_count_to_index(x: Array, count: Array) -> Iterator[Array]:
    """Yields `count` with the rank of `x` and the dtype of its indices, clamped to not wrap."""
    size = math.prod(x.shape[count.ndim :])
    with allow_64_bits(needs_int64_index(size) or get_bit_width(count.dtype) == 64):
        if count.dtype != get_index_dtype(size):
            unsigned = jax.dtypes.canonicalize_dtype(np.uint64)
            count = jnp.minimum(jnp.maximum(count, 0).astype(unsigned), jnp.asarray(size, unsigned))
        yield lax.expand_dims(count.astype(get_index_dtype(size)), range(count.ndim, x.ndim))
