"""Ascend's split loop, as a `lax.fori_loop`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..context import run_loop
from ..indexing import get_index_dtype
from ..rounding.float_kernels import UnaryFn
from ..xla_workarounds import from_storage_dtype, to_storage_dtype


class LoopConfig(NamedTuple):
    """Each iteration takes `split_count` of the first `length` elements (None for all)."""

    split_count: int
    length: int | None


def run_split_loop(kernel: UnaryFn, x: Array, config: LoopConfig) -> Array:
    """Applies `kernel`, which must be idempotent, in place and block by block.

    The tail is one more full block, which overlaps the previous one: a shorter block after the
    loop, or a mask inside it, is several times slower.
    """
    index_dtype = get_index_dtype(x.size)
    length = x.size if config.length is None else config.length
    block_length = jax.core.min_dim(config.split_count, length)

    def process_block(block_index: Array, flat: Array) -> Array:
        last_start = jnp.asarray(length - block_length, index_dtype)
        start = (jnp.minimum(block_index * config.split_count, last_start),)
        values = lax.dynamic_slice(flat, start, (block_length,), allow_negative_indices=False)
        results = to_storage_dtype(kernel(from_storage_dtype(values, x.dtype)))
        return lax.dynamic_update_slice(flat, results, start, allow_negative_indices=False)

    iteration_count = -(-length // config.split_count)
    flat = to_storage_dtype(x).ravel()
    flat = run_loop(index_dtype.type(0), iteration_count, process_block, flat)
    return from_storage_dtype(flat.reshape(x.shape), x.dtype)
