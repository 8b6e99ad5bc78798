"""The lax code behind jax_trunc's primitives.

The functions here are the exact kernels with no primitive around them, for Pallas kernels and
other contexts that accept only plain lax operations. They have no usable derivative.
"""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ..tiling.operations import Op, RoundingMode, get_round_op
from .backends import PALLAS
from .context import CallContext
from .formats.dtypes import check_input_dtype, is_integer
from .formats.host_arrays import is_lossy_without_x64
from .indexing import broadcast_like
from .quantization import kernels
from .quantization.operands import (
    Operands,
    broadcast_input,
    canonicalize_step,
    canonicalize_zero_point,
    get_key_data,
)
from .rounding.dispatch import apply_exact_op
from .rounding.stochastic import hash_indices, mix_key
from .specs import QuantizationSpec, RoundingName, make_cast_spec, make_quantize_spec
from .xla_workarounds import reencode_float4

__all__ = ["cast", "ceil", "floor", "frac", "quantize", "round", "sign", "trunc"]

Key = Array | Sequence[ArrayLike]


def trunc(x: Array) -> Array:
    """`jax_trunc.trunc(x)` in plain lax operations."""
    return _apply_op(Op.TRUNC, x)


def floor(x: Array) -> Array:
    """`jax_trunc.floor(x)` in plain lax operations."""
    return _apply_op(Op.FLOOR, x)


def ceil(x: Array) -> Array:
    """`jax_trunc.ceil(x)` in plain lax operations."""
    return _apply_op(Op.CEIL, x)


def round(x: Array, *, ties: Literal["even", "away"] = "even") -> Array:
    """`jax_trunc.round(x, ties=ties)` in plain lax operations."""
    return _apply_op(get_round_op(ties), x)


def sign(x: Array) -> Array:
    """`jax_trunc.sign(x)` in plain lax operations."""
    return _apply_op(Op.SIGN, x)


def frac(x: Array) -> Array:
    """`jax_trunc.frac(x)` in plain lax operations."""
    return _apply_op(Op.FRAC, x)


def cast(
    x: Array,
    dtype: DTypeLike,
    *,
    rounding: RoundingName,
    saturate: bool | None = None,
    key: Key | None = None,
    index_offset: ArrayLike = 0,
) -> Array:
    """`jax_trunc.cast` in plain lax operations.

    Args:
        key: A PRNG key, or its raw uint32 words as an array or, for Mosaic GPU, a sequence
            of scalars.
        index_offset: Added to each element's row-major index in `x`, modulo 2**32, so that the
            blocks of a kernel get different random bits.
    """
    return _quantize(make_cast_spec(dtype, rounding, saturate), x, None, None, key, index_offset)


def quantize(
    x: Array,
    step: ArrayLike | None = None,
    *,
    dtype: DTypeLike,
    rounding: RoundingName,
    zero_point: ArrayLike | None = None,
    bounds: tuple[int, int] | None = None,
    key: Key | None = None,
    index_offset: ArrayLike = 0,
) -> Array:
    """`jax_trunc.quantize` in plain lax operations. `key` and `index_offset` are as in `cast`."""
    spec = make_quantize_spec(dtype, rounding, bounds)
    return _quantize(spec, x, step, zero_point, key, index_offset)


def _apply_op(op: Op, x: Array) -> Array:
    return apply_exact_op(PALLAS, op, _as_input(op, x, allow_integers=True))


def _quantize(
    spec: QuantizationSpec,
    x: Array,
    step: ArrayLike | None,
    zero_point: ArrayLike | None,
    key: Key | None,
    index_offset: ArrayLike,
) -> Array:
    x = _as_input("cast or quantize", x)
    scaling = canonicalize_step(step, x.dtype), canonicalize_zero_point(zero_point, spec)
    arrays = jax.tree.map(lambda operand: reencode_float4(jnp.asarray(operand)), scaling)
    x = broadcast_input(x, step=arrays[0], zero_point=arrays[1])
    # Mosaic GPU cannot bitcast a scalar.
    operands = Operands(x, *jax.tree.map(lambda operand: broadcast_like(operand, x), arrays))
    if isinstance(key, Sequence) and spec.rounding is RoundingMode.STOCHASTIC:
        key_words: Array | list[Array] | None = [jnp.asarray(word, jnp.uint32) for word in key]
    else:
        key_words = get_key_data(spec.rounding, key)
    if key_words is not None:
        offset = jnp.asarray(
            np.uint32(index_offset % 2**32) if type(index_offset) is int else index_offset
        )
        if not is_integer(offset.dtype):
            raise TypeError(f"index_offset must be an integer, got {offset.dtype}")
        operands = operands._replace(random_bits=hash_indices(x, *mix_key(key_words), offset))
    return kernels.quantize(CallContext(PALLAS), operands, spec=spec)


def _as_input(name: str, x: ArrayLike, *, allow_integers: bool = False) -> Array:
    if is_lossy_without_x64(x):
        raise ValueError(
            "lax would downcast this 64-bit x before it is rounded; enable jax_enable_x64, or call "
            "the function of the same name in jax_trunc"
        )
    x = jnp.asarray(x)
    check_input_dtype(name, x.dtype, allow_integers=allow_integers)
    return reencode_float4(x)
