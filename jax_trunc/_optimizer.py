"""Wraps an optax optimiser, so that narrow parameters and state train as float32 ones would."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from ._leaves import advance_key, cast_leaf, generate_leaf_keys, is_float, is_narrow_float
from ._quantization import cast
from .lowering.formats.dtypes import BFLOAT16, FLOAT32
from .lowering.quantization.operands import canonicalize_key
from .lowering.specs import make_cast_spec

if TYPE_CHECKING:
    import optax

__all__ = ["wrap_optimizer"]


class WrappedState(NamedTuple):
    """The state of a wrapped optimiser. Checkpoints store these field names."""

    key_data: Array
    inner_state: object


def wrap_optimizer(
    optimizer: "optax.GradientTransformation | optax.MultiSteps",
    *,
    key: Array,
    state_dtype: DTypeLike | None = None,
) -> "optax.GradientTransformationExtraArgs":
    """Makes an optax optimiser train bfloat16 parameters as it would train float32 ones.

    `optimizer` sees narrow gradients, parameters and state in float32, and extra arguments
    unchanged. The updates of a narrow parameter are float32, and such that `optax.apply_updates`
    returns the stochastically rounded sum, unless a value is infinite or a float32 subnormal.

    The state has the fields `inner_state` and `key_data`, the raw uint32 words of the next step's
    key. An array that `optimizer` would have made bfloat16 is stored so, rounded stochastically.
    Scalars and other narrow floats are stored in float32.

    Args:
        optimizer: Any optax transformation. The result must be the outermost one.
        key: One PRNG key for the whole run. Each step and leaf gets independent random bits.
        state_dtype: `"bfloat16"` or `"float32"` stores the state as if every float parameter had
            that dtype.

    Returns:
        An `optax.GradientTransformationExtraArgs`, whose `update` needs `params`.

    See also:
        `apply_updates`, for updates that have no state.

    Examples:
        >>> optimizer = wrap_optimizer(optax.sgd(0.001), key=jax.random.key(0))
        >>> params = jnp.ones(10_000, "bfloat16")
        >>> updates, state = optimizer.update(-params, optimizer.init(params), params)
        >>> print(f"{optax.apply_updates(params, updates).mean(dtype='float32'):.3f}")
        1.001
    """
    try:
        import optax
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("wrap_optimizer needs optax; pip install optax") from error
    if not isinstance(optimizer, optax.MultiSteps):  # which would lose its extra arguments here
        if not isinstance(optimizer, optax.GradientTransformation):
            raise TypeError(
                f"optimizer must be an optax transformation, such as optax.adamw(1e-3), got "
                f"{type(optimizer).__name__}"
            )
        optimizer = optax.with_extra_args_support(optimizer)
    key_data = canonicalize_key(key)
    storage_dtype = None if state_dtype is None else _parse_state_dtype(state_dtype)

    def init_in_float32(params: object) -> object:
        return optimizer.init(jax.tree.map(_upcast, params))

    @jax.jit  # so that the float32 arrays are never stored
    def create_state(params: object, templates: object, key_data: Array) -> WrappedState:
        store = functools.partial(_store_state, generate_leaf_keys(key_data, templates))
        inner_state = jax.tree.map(store, init_in_float32(params), templates)
        inner_state = jax.tree.map(_copy_sharding, inner_state, templates)
        return WrappedState(advance_key(key_data), inner_state)

    def init(params: object) -> WrappedState:
        converted = params
        if storage_dtype is not None:
            converted = jax.tree.map(lambda leaf: _convert_float(leaf, storage_dtype), params)
        state: WrappedState = create_state(params, optimizer.init(converted), key_data)
        return state

    def update(
        updates: object, state: WrappedState, params: object = None, **extra_args: object
    ) -> tuple[object, WrappedState]:
        if params is None:
            raise ValueError(
                "wrap_optimizer rounds the updated parameters, so it needs params; call "
                "update(gradients, state, params)"
            )
        avals = jax.eval_shape(init_in_float32, params)
        updates, inner_state = optimizer.update(
            jax.tree.map(_upcast, updates),
            jax.tree.map(_load_state, state.inner_state, avals),
            jax.tree.map(_upcast, params),
            **extra_args,
        )
        leaf_keys = generate_leaf_keys(state.key_data, (updates, inner_state))
        round_update = functools.partial(_round_update, leaf_keys)
        updates = jax.tree.map(round_update, updates, params, is_leaf=lambda leaf: leaf is None)
        store = functools.partial(_store_state, leaf_keys)
        inner_state = jax.tree.map(store, inner_state, state.inner_state)
        return updates, WrappedState(advance_key(state.key_data), inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _parse_state_dtype(state_dtype: DTypeLike) -> np.dtype:
    for dtype in (BFLOAT16, FLOAT32):
        if state_dtype in (dtype.name, dtype.type):
            return dtype
    raise ValueError(
        f"state_dtype must be None, 'bfloat16' or 'float32', got {state_dtype!r}; a second moment "
        "underflows in float16 and narrower floats"
    )


def _convert_float(leaf: Array, dtype: np.dtype) -> Array:
    is_converted = is_float(leaf) and jnp.result_type(leaf) != dtype
    return cast(leaf, dtype, rounding="round") if is_converted else leaf


def _upcast(leaf: Array) -> Array:
    return _convert_float(leaf, FLOAT32) if is_narrow_float(leaf) else leaf


def _copy_sharding(leaf: Array, template: Array) -> Array:
    """Makes `leaf` depend on `template`. An Auto mesh would replicate constant zeros."""
    return jnp.where(jnp.isnan(template), np.nan, leaf) if is_float(leaf) else template


def _load_state(stored: Array, expected: jax.ShapeDtypeStruct) -> Array:
    return _convert_float(stored, expected.dtype)


def _store_state(leaf_keys: Iterator[Array | None], leaf: Array, template: Array) -> Array:
    """`template` is the leaf as the unwrapped optimiser would create it, or as it was stored."""
    dtype, leaf_key = jnp.result_type(template), next(leaf_keys)
    if dtype != BFLOAT16 or not np.ndim(template):
        return _convert_float(leaf, FLOAT32 if is_narrow_float(template) else dtype)
    rounded: Array = cast_leaf(make_cast_spec(dtype, "stochastic", None), leaf, leaf_key)
    return rounded


def _round_update(
    leaf_keys: Iterator[Array | None], update: Array | None, param: Array
) -> Array | None:
    if update is None or not is_narrow_float(param):
        return update
    spec = make_cast_spec(param.dtype, "stochastic", None)
    param, update = _upcast(param), _convert_float(update, FLOAT32)
    difference = _upcast(cast_leaf(spec, param + update, next(leaf_keys))) - param
    # Saturation must not hide a non-finite update.
    return jnp.where(jnp.isfinite(update), difference, update) if spec.is_bounded else difference
