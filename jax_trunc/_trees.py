"""The public functions that round every leaf of a pytree."""

import functools
from typing import TypeVar

import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ._host_values import apply_in_64_bits
from ._leaves import cast_leaf, generate_leaf_keys, is_float, is_narrow_float
from ._primitives.add_update import add_update_p
from ._primitives.common import bind_with_pcast
from ._quantized_array import QuantizedArray
from ._validation import as_float_array
from .lowering.formats.float_format import get_float_format
from .lowering.formats.host_arrays import check_float32_range
from .lowering.quantization.operands import broadcast_input, canonicalize_key, get_key_data
from .lowering.specs import RoundingName, make_cast_spec

__all__ = ["apply_updates", "cast_tree"]

Tree = TypeVar("Tree")


def cast_tree(
    tree: Tree,
    dtype: DTypeLike,
    *,
    rounding: RoundingName,
    saturate: bool | None = None,
    key: Array | None = None,
) -> Tree:
    """Applies `cast` to every floating leaf, with random bits that depend on the leaf's index.

    Args:
        tree: Any pytree. A `QuantizedArray`, and any leaf that is not a float, is returned
            unchanged.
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
    leaf_keys = generate_leaf_keys(get_key_data(spec.rounding, key), tree)

    def cast_if_float(leaf: ArrayLike) -> ArrayLike:
        leaf_key = next(leaf_keys)
        if isinstance(leaf, QuantizedArray) or not is_float(leaf):
            return leaf
        x = as_float_array("cast_tree", leaf)
        return apply_in_64_bits(functools.partial(cast_leaf, spec), x, leaf_key)

    result: Tree = jax.tree.map(
        cast_if_float, tree, is_leaf=lambda leaf: isinstance(leaf, QuantizedArray)
    )
    return result


def apply_updates(params: Tree, updates: object, *, key: Array) -> Tree:
    """Replaces `optax.apply_updates`, and preserves on average the updates that it would lose.

    A parameter narrower than float32 is updated in float32, and rounded stochastically into its
    own dtype. In 8 bits or fewer a finite sum saturates, but a non-finite one stays so. Other
    leaves, and `None`, behave as in optax.

    Args:
        params: A pytree of parameters.
        updates: A pytree of the same structure.
        key: One PRNG key for the whole tree. Use a new one for each step.

    Returns:
        The updated parameters, each with its dtype and sharding.

    See also:
        `wrap_optimizer`, which an optimiser with state needs; `cast_tree`.

    Examples:
        >>> params, updates = jnp.ones(10_000, "bfloat16"), jnp.full(10_000, 0.001)
        >>> updated = apply_updates(params, updates, key=jax.random.key(0))
        >>> print(f"{updated.mean(dtype='float32'):.3f}")
        1.001
    """
    leaf_keys = generate_leaf_keys(canonicalize_key(key), params)

    def update_leaf(param: Array | None, update: Array | None) -> Array | None:
        if param is None:
            return None
        if update is None:
            raise TypeError("updates has None where params has an array; pass zeros for it")
        if not jax.enable_x64.value:
            check_float32_range("params", param)
            check_float32_range("updates", update)
        result: Array = _update_leaf(param, update, next(leaf_keys))
        return result

    result: Tree = jax.tree.map(update_leaf, params, updates, is_leaf=lambda leaf: leaf is None)
    return result


@jax.jit
def _update_leaf(param: Array, update: Array, leaf_key: Array) -> Array:
    total = bind_with_pcast(add_update_p, [broadcast_input(param, updates=update), update])
    if not is_narrow_float(param):
        return total
    spec = make_cast_spec(param.dtype, "stochastic", not get_float_format(param.dtype).has_nan)
    result: Array = cast_leaf(spec, total, leaf_key)
    return result
