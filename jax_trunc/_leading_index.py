"""Applies a NumPy index to the axes of a `QuantizedArray` that its blocks do not span."""

import functools
import operator
from types import EllipsisType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .lowering.blocks.formats import Shape
from .lowering.blocks.scales import align_tensor_scale
from .lowering.xla_workarounds import from_storage_dtype, to_storage_dtype

# A slice is a tuple here, since it is not hashable before Python 3.12. A mask must be concrete.
_StaticItem = tuple[int | None, int | None, int | None] | EllipsisType | bool | None
_Item = _StaticItem | np.ndarray | Array
Arrays = tuple[Array, Array, Array | None, Array | None]  # as in `QuantizedArray`

_WHOLE_AXIS = (None, None, None)


def index_leading_axes(arrays: Arrays, index: object, shape: Shape, block_rank: int) -> Arrays:
    items = [_parse_item(item) for item in (index if isinstance(index, tuple) else [index])]
    indexed_rank = _check_items(items, shape, block_rank)
    static_items: list[_StaticItem] = []
    operands: dict[int, np.ndarray | Array] = {}
    for item in items:
        if not isinstance(item, np.ndarray | Array):
            static_items.append(item)
            continue
        for indices in item.nonzero() if item.dtype == bool else [item]:
            operands[len(static_items)] = indices
            static_items.append(None)
    results: Arrays = _gather(arrays, operands, tuple(static_items), indexed_rank)
    return results


def _parse_item(item: object) -> _Item:
    if isinstance(item, slice):
        bounds = item.start, item.stop, item.step
        start, stop, step = (operator.index(b) if isinstance(b, Array) else b for b in bounds)
        return start, stop, step
    if item is None or item is Ellipsis or isinstance(item, Array):
        return item
    array = np.asarray(item)
    if array.dtype == bool and not array.ndim:
        return bool(array)
    if array.size and array.dtype.kind not in "biu":
        raise IndexError(f"an index must be integers, slices or a mask, got {item!r}")
    return array if array.size else array.astype(int)


def _count_axes(item: _Item) -> int:
    if isinstance(item, np.ndarray | Array):
        return item.ndim if item.dtype == bool else 1
    return int(isinstance(item, tuple))


def _check_items(items: list[_Item], shape: Shape, block_rank: int) -> int:
    """Returns the number of axes up to the last one that `items` select from."""
    leading_rank, axis, indexed_rank = len(shape) - block_rank, 0, 0
    if (omitted_count := len(shape) - sum(map(_count_axes, items))) < 0:
        raise IndexError(f"too many indices for a QuantizedArray of shape {shape}")
    for item in items:
        start = axis
        axis += omitted_count if item is Ellipsis else _count_axes(item)
        if item is Ellipsis or (isinstance(item, tuple) and item == _WHOLE_AXIS):
            continue
        if axis > leading_rank:
            raise IndexError(
                f"the blocks of a QuantizedArray of shape {shape} span its axes from "
                f"{leading_rank} on, so index the result of dequantize_blocks instead"
            )
        indexed_rank, dims = axis, shape[start:axis]
        if isinstance(item, np.ndarray | Array) and item.dtype == bool:
            if item.shape != dims:
                raise IndexError(f"a mask for axis {start} needs shape {dims}, got {item.shape}")
        elif isinstance(item, np.ndarray) and not jax.export.is_symbolic_dim(dims[0]):
            invalid = item[(item < -dims[0]) | (item >= dims[0])]
            if invalid.size:
                raise IndexError(
                    f"index {invalid[0]} is out of range for axis {start} of shape {shape}"
                )
    return indexed_rank


@functools.partial(jax.jit, static_argnums=(2, 3))
def _gather(
    arrays: Arrays,
    operands: dict[int, Array],
    static_items: tuple[_StaticItem, ...],
    indexed_rank: int,
) -> Arrays:
    index = tuple(
        slice(*item) if isinstance(item, tuple) else operands.get(position, item)
        for position, item in enumerate(static_items)
    )

    def gather(array: Array) -> Array:
        return from_storage_dtype(to_storage_dtype(array)[index], array.dtype)

    data, scales, zero_points, tensor_scale = arrays
    if tensor_scale is not None and tensor_scale.ndim:
        rank = max(tensor_scale.ndim, indexed_rank)
        unit_dims = (1,) * (data.ndim - rank)  # so that the same index applies
        aligned = align_tensor_scale(tensor_scale, scales)
        tensor_scale = gather(jnp.broadcast_to(aligned, data.shape[:rank] + unit_dims))
        tensor_scale = lax.squeeze(tensor_scale, range(-len(unit_dims), 0))
    return gather(data), gather(scales), jax.tree.map(gather, zero_points), tensor_scale
