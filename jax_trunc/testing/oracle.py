"""The expected results, in NumPy. Shares no code with `lowering`, on purpose."""

from collections.abc import Callable

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..tiling import Chain, Op, TargetLike, find_target
from ..tiling.casts import check_cast
from ..tiling.operations import ROUNDING_OPS, RoundingMode, find_op
from .arrays import (
    Array,
    is_cast_result,
    is_integer,
    is_subnormal,
    is_supported_float,
    upcast_to_native,
)
from .decimal_oracle import round_shortest_decimals

INT32_LIMIT = 2.0**31


def _round_away(x: Array) -> Array:
    truncated = np.trunc(x)
    return np.asarray(truncated + np.copysign(np.abs(x - truncated) >= 0.5, x))


def _round_to_odd(x: Array) -> Array:
    truncated = np.trunc(x)
    return np.asarray(truncated + np.copysign((truncated != x) & (truncated % 2 == 0), x))


ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    RoundingMode.TRUNC: np.trunc,
    RoundingMode.FLOOR: np.floor,
    RoundingMode.CEIL: np.ceil,
    RoundingMode.ROUND: np.rint,
    RoundingMode.ROUND_AWAY: _round_away,
    RoundingMode.ODD: _round_to_odd,
}
OPERATIONS: dict[str, Callable[[Array], Array]] = {
    **{op: ROUNDINGS[op] for op in ROUNDING_OPS},
    Op.SIGN: lambda x: np.copysign(np.sign(x), x),
    Op.FRAC: lambda x: np.modf(x)[0],
}


@np.errstate(all="ignore")
def reference(
    op: str,
    x: ArrayLike,
    *,
    target: TargetLike | None = None,
    to: DTypeLike | None = None,
    saturate: bool | None = None,
    decimals: int = 0,
) -> Array:
    """Returns the expected result of `op` for `x`: C's, or that of `target`.

    Args:
        op: trunc, floor, ceil, round, round_away, sign or frac; with `to`, a rounding of `cast`.
        to: Computes `cast(x, to, rounding=op, saturate=saturate)`, or the target's `Cast`.
        saturate: As in `cast`. For an integer `to`, False keeps the low bits.
        decimals: As in `trunc`. It excludes `target` and `to`.
    """
    x = np.asarray(x)
    if decimals and any(option is not None for option in (target, to, saturate)):
        raise ValueError("decimals excludes target, to and saturate; omit them")
    if decimals and is_supported_float(x.dtype) and x.itemsize > 1:
        rounded = round_shortest_decimals(op, x, decimals)
        return round_to_format(RoundingMode.ROUND, rounded, x.dtype, saturate=False)
    if decimals < 0 or (decimals and is_supported_float(x.dtype)):
        raise TypeError(f"decimals={decimals} needs a float of 16 bits or more, got {x.dtype}")
    if to is not None:
        return _cast(op, x, np.dtype(to), saturate, target)
    if op == RoundingMode.ODD:
        raise ValueError("only a cast can round to odd; pass to")
    op = find_op(op)
    chain = None if target is None else _get_chain(op, x.dtype, target)
    if saturate is not None:
        raise ValueError("only a cast can saturate; pass to, or omit saturate")
    if not is_supported_float(x.dtype):
        return _apply_to_integers(op, x)
    values = upcast_to_native(x)
    result = (
        OPERATIONS[op](values) if chain is None else _emulate_target(op, chain, values, x.dtype)
    )
    return np.asarray(result).astype(x.dtype, copy=False)


@np.errstate(all="ignore")
def value_is_unspecified(
    op: str, x: Array, target: TargetLike | None, to: np.dtype | None, saturate: bool | None
) -> Array:
    """Marks the inputs for which Ascend C does not specify the result."""
    magnitude, unspecified = np.abs(upcast_to_native(x)), np.zeros(x.shape, bool)
    if to is not None and is_integer(to) and saturate is False and to != np.int32:
        unspecified |= np.isinf(magnitude)  # it has no low bits; only int32's result is documented
    if target is None:
        return unspecified
    is_to_float = to is not None and not is_integer(to) and to != x.dtype
    depends_on_subnormals = is_to_float or op not in (Op.TRUNC, Op.ROUND, Op.ROUND_AWAY)
    if depends_on_subnormals and ml_dtypes.finfo(x.dtype).nexp >= 8:
        unspecified |= is_subnormal(x)
    if to is not None:
        return unspecified
    if (chain := find_target(target, op).chain) is Chain.V200 and op != Op.SIGN:
        unspecified |= ~(magnitude < INT32_LIMIT)
    elif x.dtype == np.float16 and chain is not Chain.DIRECT:
        unspecified |= ~np.isfinite(magnitude)
    return unspecified


def _get_chain(op: Op, dtype: np.dtype, target: TargetLike) -> Chain:
    profile = find_target(target, op)
    if dtype not in (np.float16, np.float32, ml_dtypes.bfloat16):
        raise TypeError(
            f"{profile.name} is verified on bfloat16, float16 and float32, got {dtype}; omit target"
        )
    return profile.chain


def _emulate_target(op: Op, chain: Chain, x: Array, dtype: np.dtype) -> Array:
    if op is Op.SIGN:
        return np.asarray((x > 0).astype(x.dtype) - (x < 0))
    if op is Op.FRAC:
        return np.asarray(x - _emulate_target(Op.TRUNC, chain, x, x.dtype))
    rounded = OPERATIONS[op](x)
    if chain is Chain.V200:
        limit = min(INT32_LIMIT, float(ml_dtypes.finfo(dtype).max))
        rounded = np.where(np.isnan(rounded), 0, np.clip(rounded, -limit, limit))
    return np.asarray(rounded + 0.0)  # -0 + 0 is +0


def _apply_to_integers(op: Op, x: Array) -> Array:
    if x.dtype != bool and not is_integer(x.dtype):
        raise TypeError(f"{op} does not accept dtype {x.dtype}; convert x to a real float")
    if op is Op.SIGN:
        return np.asarray((x > 0).astype(np.int8) - (x < 0)).astype(x.dtype)
    return np.zeros_like(x) if op is Op.FRAC else x.copy()


def _cast(
    op: str, x: Array, to: np.dtype, saturate: bool | None, target: TargetLike | None
) -> Array:
    if op not in ROUNDINGS:
        raise ValueError(f"a cast cannot round by {op}; set op to one of {', '.join(ROUNDINGS)}")
    if not is_supported_float(x.dtype):
        raise TypeError(f"a cast does not accept dtype {x.dtype}; convert x to a real float")
    if not is_cast_result(to):
        raise TypeError(f"cannot cast to {to}; `to` must be an integer or a supported float")
    if to == ml_dtypes.float4_e2m1fn and saturate is not None and not saturate:
        raise ValueError(f"{to} has no infinity or NaN to overflow to; omit saturate")
    if to == ml_dtypes.float8_e8m0fnu and op == RoundingMode.ODD:
        raise ValueError(f"{to} has no mantissa bit to set; choose another rounding than odd")
    values = upcast_to_native(x).astype(np.float64)
    if target is not None:
        check_cast(find_target(target, None), x.dtype.name, to.name, op)
        if to == x.dtype:  # Ascend's Cast within one dtype rounds to an integer; -0 + 0 is +0
            return np.asarray(ROUNDINGS[op](values) + 0.0, to)
    if is_integer(to) or to == ml_dtypes.float4_e2m1fn or (target is not None and saturate):
        values = np.where(np.isnan(values), 0, values)
    if is_integer(to):
        return _to_integer(ROUNDINGS[op](values), to, saturate is None or saturate)
    return round_to_format(op, values, to, to.itemsize == 1 if saturate is None else saturate)


def _to_integer(rounded: Array, to: np.dtype, saturate: bool) -> Array:
    info = ml_dtypes.iinfo(to)
    if not saturate:  # infinities saturate in either mode
        low_bits = np.fmod(np.where(np.isinf(rounded), 0, np.abs(rounded)), 2.0**info.bits)
        magnitude = low_bits.astype(np.uint64)
        wrapped = np.where(rounded < 0, -magnitude, magnitude).astype(to)
        return np.where(np.isinf(rounded), _to_integer(rounded, to, saturate=True), wrapped)
    in_range = np.where((rounded > info.min) & (rounded < info.max), rounded, 0).astype(to)
    return np.select(
        [rounded <= info.min, rounded >= info.max], np.array([info.min, info.max], to), in_range
    )


def round_to_format(op: str, x: Array, to: np.dtype, saturate: bool) -> Array:
    """Rounds float64 values into the float dtype `to`."""
    info = ml_dtypes.finfo(to)
    min_normal, max_finite = float(info.smallest_normal), float(info.max)
    if to == ml_dtypes.float8_e8m0fnu:
        x = np.where(x < 0, np.nan, np.maximum(x, min_normal))
    ulp_exponent = np.frexp(np.maximum(np.abs(x), min_normal))[1] - 1 - info.nmant
    rounded = np.ldexp(ROUNDINGS[op](np.ldexp(x, -ulp_exponent)), ulp_exponent)
    # IEEE's rule: a finite value never overflows by being rounded toward zero.
    toward_zero = np.where(x > 0, op == Op.FLOOR, op == Op.CEIL) | (
        op in (Op.TRUNC, RoundingMode.ODD)
    )
    overflow_value = np.where(saturate | (toward_zero & np.isfinite(x)), max_finite, np.inf)
    return np.asarray(
        np.where(np.abs(rounded) > max_finite, np.copysign(overflow_value, x), rounded), to
    )
