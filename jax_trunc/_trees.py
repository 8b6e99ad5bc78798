"""The public functions that round every leaf of a pytree."""

import functools
import hashlib
import itertools
from collections.abc import Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ._primitives.cast import cast_p
from ._primitives.elementwise import bind_operands
from ._validation import as_float_array
from .lowering.formats.dtypes import FLOAT32, FLOAT64, allow_64_bits, get_bit_width
from .lowering.quantization.operands import Operands, get_key_data
from .lowering.rounding.stochastic import hash_indices, mix_key
from .lowering.specs import QuantizationSpec, RoundingName, make_cast_spec
from .tiling.operations import RoundingMode

__all__ = ["apply_updates", "cast_tree"]

Tree = TypeVar("Tree")
# A mixed key, which all leaves share, and a constant that is combined with it for one leaf.
_LeafKey = tuple[Array, np.ndarray] | None


def cast_tree(
    tree: Tree,
    dtype: DTypeLike,
    *,
    rounding: RoundingName,
    saturate: bool | None = None,
    key: Array | None = None,
) -> Tree:
    """Applies `cast` to every floating leaf, with independent random bits for each.

    Args:
        tree: Any pytree. Leaves that are not floats are returned unchanged.
        dtype, rounding, saturate: As in `cast`.
        key: One PRNG key for the whole tree, for `"stochastic"` only.

    Returns:
        A pytree of the same structure, in which each leaf keeps its sharding.

    See also:
        `cast`; `apply_updates`, which rounds each leaf into its own dtype.

    Examples:
        >>> tree = cast_tree({"w": jnp.float32(1.001), "step": 3}, "bfloat16", rounding="ceil")
        >>> tree["w"].item(), tree["step"]
        (1.0078125, 3)
    """
    spec = make_cast_spec(dtype, rounding, saturate)
    leaf_keys = _generate_leaf_keys(spec.rounding, key)

    def cast_leaf(leaf: ArrayLike) -> ArrayLike:
        leaf_key = next(leaf_keys)
        if not _is_float(leaf):
            return leaf
        x = as_float_array("cast_tree", leaf)
        with allow_64_bits(x.dtype == FLOAT64):  # as in `cast`
            result: Array = _cast_leaf(spec, x, leaf_key)
        return result

    result: Tree = jax.tree.map(cast_leaf, tree)
    return result


def apply_updates(params: Tree, updates: object, *, key: Array) -> Tree:
    """Replaces `optax.apply_updates`, and preserves on average the updates that it would lose.

    A parameter narrower than float32 is updated in float32, and rounded stochastically into its
    own dtype. Other leaves, and `None`, behave as in optax.

    Args:
        params: A pytree of parameters.
        updates: A pytree of the same structure.
        key: One PRNG key for the whole tree. Use a new one for each step.

    Returns:
        The updated parameters, each with its dtype and sharding.

    See also:
        `cast_tree`.

    Examples:
        >>> params, updates = jnp.ones(10_000, "bfloat16"), jnp.full(10_000, 0.001)
        >>> updated = apply_updates(params, updates, key=jax.random.key(0))
        >>> print(f"{updated.mean(dtype='float32'):.3f}")
        1.001
    """
    leaf_keys = _generate_leaf_keys(RoundingMode.STOCHASTIC, key)

    def update_leaf(param: Array | None, update: Array | None) -> Array | None:
        if param is None:
            return None
        if update is None:
            raise TypeError("updates has None where params has an array; pass zeros for it")
        leaf_key, dtype = next(leaf_keys), jnp.result_type(param)
        if not _is_float(param) or get_bit_width(dtype) >= 32:
            return jnp.asarray(param + update).astype(dtype)
        result: Array = _update_leaf(
            make_cast_spec(dtype, "stochastic", None), param, update, leaf_key
        )
        return result

    result: Tree = jax.tree.map(update_leaf, params, updates, is_leaf=lambda leaf: leaf is None)
    return result


def _is_float(leaf: object) -> bool:
    dtype = getattr(leaf, "dtype", None)
    return isinstance(leaf, float) or (
        isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating)
    )


def _generate_leaf_keys(rounding: RoundingMode, key: Array | None) -> Iterator[_LeafKey]:
    """Splitting the key would make every leaf's kernel distinct, so XLA would compile each.

    A constant array is an operand instead, and leaves of one shape share a kernel.
    """
    key_data = get_key_data(rounding, key)
    if key_data is None:
        return itertools.repeat(None)
    mixed_key = _mix_key(key_data)
    return ((mixed_key, _make_leaf_constant(index)) for index in itertools.count())


@functools.cache
def _make_leaf_constant(index: int) -> np.ndarray:
    return np.frombuffer(hashlib.blake2s(str(index).encode(), digest_size=8).digest(), "<u4")


@jax.jit
def _mix_key(key_data: Array) -> Array:
    return jnp.stack(mix_key(key_data))


@functools.partial(jax.jit, static_argnums=0)
def _cast_leaf(spec: QuantizationSpec, x: Array, leaf_key: _LeafKey) -> Array:
    random_bits = None if leaf_key is None else hash_indices(x, *(leaf_key[0] ^ leaf_key[1]))
    return bind_operands(cast_p, Operands(x, random_bits=random_bits), spec=spec)


@functools.partial(jax.jit, static_argnums=0)
def _update_leaf(spec: QuantizationSpec, param: Array, update: Array, leaf_key: _LeafKey) -> Array:
    result: Array = _cast_leaf(spec, param.astype(FLOAT32) + update.astype(FLOAT32), leaf_key)
    return result
