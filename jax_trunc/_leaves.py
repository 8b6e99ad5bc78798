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

# A mixed key, which all leaves share, and a constant that is combined with it for one leaf.
LeafKey = tuple[Array, np.ndarray] | None


def is_float(leaf: object) -> bool:
    dtype = getattr(leaf, "dtype", None)
    return isinstance(leaf, float) or (
        isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating)
    )


def is_narrow_float(leaf: object) -> bool:
    return is_float(leaf) and get_bit_width(jnp.result_type(leaf)) < 32


def generate_leaf_keys(key_data: Array | None) -> Iterator[LeafKey]:
    """Splitting the key would make every leaf's kernel distinct, so XLA would compile each.

    A constant array is an operand instead, and leaves of one shape share a kernel.
    """
    if key_data is None:
        return itertools.repeat(None)
    mixed_key = advance_key(key_data)
    return ((mixed_key, _make_leaf_constant(index)) for index in itertools.count())


@jax.jit
def advance_key(key_data: Array) -> Array:
    """Returns two pseudorandom words. On two words it is a permutation, so it can be iterated."""
    return jnp.stack(mix_key(key_data))


@functools.partial(jax.jit, static_argnums=0)
def cast_leaf(spec: QuantizationSpec, x: Array, leaf_key: LeafKey) -> Array:
    random_bits = None if leaf_key is None else hash_indices(x, *(leaf_key[0] ^ leaf_key[1]))
    return bind_operands(cast_p, Operands(x, random_bits=random_bits), spec=spec)


@functools.cache
def _make_leaf_constant(index: int) -> np.ndarray:
    return np.frombuffer(hashlib.blake2s(str(index).encode(), digest_size=8).digest(), "<u4")
