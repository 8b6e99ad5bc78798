"""Rounds the leaves of a pytree one by one, with independent random bits from a single key."""

import functools
import hashlib
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._primitives.cast import cast_p
from ._primitives.elementwise import bind_operands
from .lowering.formats.dtypes import get_bit_width
from .lowering.quantization.operands import Operands
from .lowering.rounding.stochastic import hash_indices, mix_key
from .lowering.specs import QuantizationSpec


def is_float(leaf: object) -> bool:
    dtype = getattr(leaf, "dtype", None)
    return isinstance(leaf, float) or (
        isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating)
    )


def is_narrow_float(leaf: object) -> bool:
    return is_float(leaf) and get_bit_width(jnp.result_type(leaf)) < 32


def generate_leaf_keys(key_data: Array | None, tree: object) -> Iterator[Array | None]:
    """Yields two words for each leaf of `tree`."""
    if key_data is None:
        return itertools.repeat(None)
    leaf_keys: list[Array] = _split_key(key_data, len(jax.tree.leaves(tree)))
    return iter(leaf_keys)


@jax.jit
def advance_key(key_data: Array) -> Array:
    """Returns two pseudorandom words. On two words it is a permutation, so it can be iterated."""
    return jnp.stack(mix_key(key_data))


@functools.partial(jax.jit, static_argnums=0)
def cast_leaf(spec: QuantizationSpec, x: Array, leaf_key: Array | None) -> Array:
    random_bits = None if leaf_key is None else hash_indices(x, *leaf_key)
    return bind_operands(cast_p, Operands(x, random_bits=random_bits), spec=spec)


@functools.partial(jax.jit, static_argnums=1)
def _split_key(key_data: Array, count: int) -> list[Array]:
    """`jax.random.split` would make every leaf's kernel distinct, so XLA would compile each.

    A constant array is an operand instead, and leaves of one shape share a kernel.
    """
    digests = (hashlib.blake2s(str(i).encode(), digest_size=8).digest() for i in range(count))
    mixed_key = advance_key(key_data)
    return [mixed_key ^ np.frombuffer(digest, "<u4") for digest in digests]
