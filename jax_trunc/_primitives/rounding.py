"""The rounding primitives, one for each `Op`.

Operands: `x`, then optionally `count`, then optionally `dst`. The axes of `count` are batch axes
that `vmap` moved to the front.
"""

import functools
from collections.abc import Sequence
from typing import TypedDict, Unpack

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad

from ..lowering.ascend.cast_chains import ASCEND_DTYPES, emulate_ascend_op
from ..lowering.ascend.split_loop import LoopConfig, run_split_loop
from ..lowering.context import CallContext
from ..lowering.formats.bits import from_bits, to_bits
from ..lowering.formats.dtypes import check_input_dtype, is_integer
from ..lowering.indexing import (
    broadcast_like,
    get_index_dtype,
    make_prefix_mask,
    make_prefix_mask_rowwise,
)
from ..lowering.quantization.decimal_kernels import check_decimals, round_to_decimals
from ..lowering.rounding.dispatch import apply_exact_op
from ..lowering.xla_workarounds import select_bits
from ..tiling import TARGETS, Chain, Op
from ..tiling.operations import ROUNDING_OPS, RoundingMode
from . import common
from .common import Tangent


class Params(TypedDict, total=False):
    """`bind` may omit any of these.

    Attributes:
        chain: A target's `Chain`, or None for the exact kernel.
        split: The `LoopConfig` of the split loop, or None for a single pass.
    """

    chain: str | None
    split: tuple[int, int | None] | None
    straight_through: bool
    decimals: int


def check_dst_aval(dst: ShapedArray, x: ShapedArray) -> None:
    if dst.dtype != x.dtype:
        raise TypeError(f"dst has dtype {dst.dtype} but x has {x.dtype}; convert dst to {x.dtype}")
    if not _can_broadcast(dst.shape, x.shape):
        raise ValueError(f"dst of shape {dst.shape} must broadcast to the shape of x, {x.shape}")


def _can_broadcast(shape: tuple[int, ...], x_shape: tuple[int, ...]) -> bool:
    trailing_dims = zip(reversed(shape), reversed(x_shape), strict=False)
    return len(shape) <= len(x_shape) and all(dim in (1, x_dim) for dim, x_dim in trailing_dims)


def _parse_chain_param(params: Params) -> Chain | None:
    chain = params.get("chain")
    if chain not in (None, *Chain):
        raise ValueError(f"unknown chain {chain!r}; set chain to None or one of {list(Chain)}")
    return None if chain is None else Chain(chain)


def _parse_split_param(params: Params) -> LoopConfig | None:
    match params.get("split"):
        case None:
            return None
        case (int(split_count), int() | None as length) if split_count > 0 and (length or 0) >= 0:
            return LoopConfig(split_count, length)
        case split:
            raise ValueError(f"split must be None or (split_count, length or None), got {split!r}")


def _rounding_abstract_eval(
    op: Op, x: ShapedArray, *others: ShapedArray, **params: Unpack[Params]
) -> ShapedArray:
    check_input_dtype(op, x.dtype, allow_integers=True)
    common.check_reduced(op, x, *others)
    if unknown := params.keys() - Params.__optional_keys__:
        raise TypeError(f"unknown params {unknown}; use any of {sorted(Params.__optional_keys__)}")
    if not isinstance(flag := params.get("straight_through", False), bool):
        raise TypeError(f"straight_through must be True or False, got {flag!r}")
    if decimals := params.get("decimals"):
        check_decimals(decimals, x.dtype)
        if op not in ROUNDING_OPS or params.get("chain"):
            raise ValueError(
                "only a rounding without a target has decimals; omit target or decimals"
            )
    if chain := _parse_chain_param(params):
        if not any(target.chain is chain and op in target.ops for target in TARGETS):
            raise ValueError(f"no target with chain {chain!r} has {op}; set chain to None")
        if x.dtype not in ASCEND_DTYPES:
            raise TypeError(
                f"targets accept float16 and float32, got {x.dtype}; convert x, or omit target"
            )
    if split := _parse_split_param(params):
        get_index_dtype(x.size)  # raises if x is too large to index
        if split.length is not None and (not others or split.length > x.size):
            raise ValueError(f"the length in split {split} must be None, or the value of count")
    if others:
        count, *dst = others
        if len(dst) > 1 or not is_integer(count.dtype):
            raise TypeError("the operands after x must be an integer count and, optionally, dst")
        if not _can_broadcast(count.shape, x.shape[: count.ndim]):
            raise ValueError(f"count of shape {count.shape} must match the leading axes of x")
        if dst:
            check_dst_aval(dst[0], x)
    return x


def _rounding_lower(
    op: Op,
    context: CallContext,
    x: Array,
    count: Array | None = None,
    dst: Array | None = None,
    **params: Unpack[Params],
) -> Array:
    kernel = functools.partial(apply_exact_op, context.backend, op)
    if chain := _parse_chain_param(params):
        kernel = functools.partial(emulate_ascend_op, context.backend, chain, op)
    if decimals := params.get("decimals"):
        kernel = functools.partial(round_to_decimals, context.backend, RoundingMode(op), decimals)
    # The loop would gather a sharded array, and never changes a result.
    split = None if context.is_sharded else _parse_split_param(params)
    if count is None:
        return run_split_loop(kernel, x, split) if split else context.map_elementwise(kernel, x)

    mask = (make_prefix_mask_rowwise if context.backend.is_xla_cpu else make_prefix_mask)(x, count)
    passthrough = x if dst is None else from_bits(broadcast_like(to_bits(dst), x), x.dtype)
    if split is None:
        return context.map_elementwise(
            lambda x, mask, passthrough: select_bits(mask, kernel(x), passthrough),
            x,
            mask,
            passthrough,
        )
    result = run_split_loop(kernel, x, split)
    if dst is None and split.length is not None:  # the loop stopped at the count
        return result
    return context.map_elementwise(select_bits, mask, result, passthrough)


def _rounding_batch(op: Op, operands: Sequence[Array], **params: Unpack[Params]) -> Array:
    if split := _parse_split_param(params):
        # One loop covers the whole batch; the count mask then restores the rest of each row.
        params["split"] = split._replace(length=None)
    x, count, *dst = operands
    aligned = [x, count, *(common.pad_rank(each, x.ndim) for each in dst)]
    return common.bind_with_pcast(PRIMITIVES[op], aligned, **params)


def _rounding_jvp(
    op: Op, primals: Sequence[Array], tangents: Sequence[Tangent], **params: Unpack[Params]
) -> tuple[Array, Tangent]:
    result = PRIMITIVES[op].bind(*primals, **params)
    zero = common.make_zero_tangent(result)
    has_unit_derivative = op is Op.FRAC or params.get("straight_through")
    rounded_dot = tangents[0] if has_unit_derivative else zero
    dst_dot = tangents[2] if len(primals) == 3 else tangents[0]
    if len(primals) == 1 or rounded_dot is dst_dot:
        return result, rounded_dot
    if isinstance(rounded_dot, ad.Zero) and isinstance(dst_dot, ad.Zero):
        return result, zero
    x, count = jnp.asarray(primals[0]), jnp.asarray(primals[1])
    branches = (broadcast_like(ad.instantiate_zeros(dot), x) for dot in (rounded_dot, dst_dot))
    return result, lax.select(make_prefix_mask(x, count), *branches)


PRIMITIVES = {
    op: common.define_primitive(
        op,
        abstract_eval=functools.partial(_rounding_abstract_eval, op),
        lower=functools.partial(_rounding_lower, op),
        batch=functools.partial(_rounding_batch, op),
        jvp=functools.partial(_rounding_jvp, op),
    )
    for op in Op
}
trunc_p = PRIMITIVES[Op.TRUNC]
