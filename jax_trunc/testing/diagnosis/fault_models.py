"""Models of the incorrect arithmetic that kernels are known to contain."""

import functools
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from ...tiling import Op
from ...tiling.operations import RoundingMode
from ..arrays import Array, is_integer, is_subnormal, upcast_to_native
from ..comparison import Cause, Fault
from ..kernel_spec import ArrayFn, KernelSpec
from ..oracle import ROUNDINGS, reference

_MODE_DESCRIPTIONS: dict[str, str] = {
    RoundingMode.ROUND: "ties to even (round, CAST_RINT)",
    RoundingMode.ROUND_AWAY: "ties away from zero (round_away, CAST_ROUND)",
    RoundingMode.TRUNC: "toward zero (trunc)",
    RoundingMode.FLOOR: "down (floor)",
    RoundingMode.CEIL: "up (ceil)",
    RoundingMode.ODD: "to odd (odd)",
}
_INCORRECT_FORMULAS: dict[str, ArrayFn] = {
    "floor(x + 0.5)": lambda x: np.floor(x + 0.5),
    "ceil(x - 0.5)": lambda x: np.ceil(x - 0.5),
    "trunc(x + 0.5)": lambda x: np.trunc(x + 0.5),
    "trunc(x + copysign(0.5, x))": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "trunc(x) - (x < 0)": lambda x: np.trunc(x) - (x < 0),
    "trunc(x) + (x > 0)": lambda x: np.trunc(x) + (x > 0),
    "trunc(x) - (x != trunc(x))": lambda x: np.trunc(x) - (x != np.trunc(x)),
    "trunc(x) + (x != trunc(x))": lambda x: np.trunc(x) + (x != np.trunc(x)),
    "floor(x) + (x < 0)": lambda x: np.floor(x) + (x < 0),
    "floor(x) + 1": lambda x: np.floor(x) + 1,
    "ceil(x) - 1": lambda x: np.ceil(x) - 1,
}
_INCORRECT_FORMULAS_BY_OP: dict[str, dict[str, ArrayFn]] = {
    Op.FRAC: {
        "x - floor(x)": lambda x: x - np.floor(x),
        "x - round(x)": lambda x: x - np.rint(x),
        "x - trunc(x)": lambda x: x - np.trunc(x),
    },
    Op.SIGN: {
        "x >= 0 ? 1 : -1": lambda x: np.where(x >= 0, 1, -1),
        "x > 0 ? 1 : -1": lambda x: np.where(x > 0, 1, -1),
        "copysign(1, x)": lambda x: np.copysign(1, x),
    },
}

FaultModel = tuple[Cause, ArrayFn]


def list_fault_models(spec: KernelSpec) -> list[FaultModel]:
    """Each maps inputs to values, in any dtype. The likeliest come first."""
    if spec.decimals:
        return list(_iter_rounding_models(spec))
    return [
        *_iter_rounding_models(spec),
        *_iter_saturation_models(spec),
        *_iter_flush_models(spec),
        *_iter_integer_models(spec),
        *_iter_narrow_float_models(spec),
    ]


def _iter_rounding_models(spec: KernelSpec) -> Iterator[FaultModel]:
    nearest, to = (Op.ROUND, Op.ROUND_AWAY), spec.to
    formulas = _INCORRECT_FORMULAS_BY_OP.get(spec.op, {})
    if spec.op in ROUNDINGS:
        for mode, description in _MODE_DESCRIPTIONS.items():
            if mode == RoundingMode.ODD and (to is None or to == ml_dtypes.float8_e8m0fnu):
                continue
            message = f"another rounding mode: {description}"
            if mode in nearest and spec.op in nearest:
                message = (
                    f"another tie rule: {description} instead of {_MODE_DESCRIPTIONS[spec.op]}"
                )
            yield (
                Cause(Fault.ROUNDING, message),
                KernelSpec(
                    mode, spec.dtype, None, to, spec.saturate, spec.decimals
                ).compute_expected,
            )
        formulas = _INCORRECT_FORMULAS if to is None or is_integer(to) else {}
    if spec.decimals:
        power = 10.0**spec.decimals
        formulas = {
            f"{spec.op}(x * {power:g}) / {power:g}": lambda x: ROUNDINGS[spec.op](x * power) / power
        }
    for text, formula in formulas.items():
        cause = Cause(Fault.ROUNDING, f"the incorrect formula {text}")
        yield cause, _compose_functions(formula, spec.to_result_dtype)  # in the dtype of x
        yield cause, _compose_functions(upcast_to_native, formula, spec.to_result_dtype)


def _iter_saturation_models(spec: KernelSpec) -> Iterator[FaultModel]:
    to = spec.to
    if to is None or to == ml_dtypes.float4_e2m1fn:
        return
    saturates = is_integer(to) or to.itemsize == 1 if spec.saturate is None else spec.saturate
    other = KernelSpec(spec.op, spec.dtype, None, to, not saturates).compute_expected
    behaviour = "wraps around" if is_integer(to) else "overflows"
    message = f"the result {behaviour} instead of saturating, as with --no-saturate"
    cause = Cause(
        Fault.SATURATION, message if saturates else "the result saturates, as with --saturate"
    )
    yield cause, other
    if saturates and is_integer(to):  # kernels differ in the low bits of an infinity
        yield cause, lambda x: other(np.where(np.isinf(x), np.zeros_like(x), x))
        if to.itemsize < 4:
            yield cause, lambda x: reference(spec.op, x, to=np.int32).astype(to)


def _iter_flush_models(spec: KernelSpec) -> Iterator[FaultModel]:
    def flush(x: Array) -> Array:
        return np.where(is_subnormal(x), np.zeros_like(x), x)

    inputs, results = (
        Cause(Fault.SUBNORMAL, f"subnormal {side} are flushed to zero")
        for side in ("inputs", "results")
    )
    yield inputs, _compose_functions(flush, spec.compute_expected)
    if spec.to is not None and not is_integer(spec.to):
        yield results, _compose_functions(spec.compute_expected, flush)


def _iter_integer_models(spec: KernelSpec) -> Iterator[FaultModel]:
    if spec.op == Op.SIGN or (spec.to is not None and not is_integer(spec.to)):
        return

    def apply_through_integer(convert: ArrayFn, x: Array) -> Array:
        values_64 = upcast_to_native(x).astype(np.float64)
        if spec.op == Op.FRAC:
            return spec.to_result_dtype(
                values_64 - convert(np.trunc(values_64)).astype(upcast_to_native(x).dtype)
            )
        return spec.to_result_dtype(convert(ROUNDINGS[spec.op](values_64)))

    for bits in (32, 16, 8):
        for overflow_mode, convert in _iter_integer_conversions(
            bits, float(ml_dtypes.finfo(spec.dtype).max)
        ):
            message = f"int{bits} {overflow_mode}: values pass through an int{bits}"
            yield Cause(Fault.NARROWED, message), functools.partial(apply_through_integer, convert)


def _iter_integer_conversions(bits: int, max_float: float) -> Iterator[tuple[str, ArrayFn]]:
    """Yields each way in which a round trip through an integer of `bits` bits can overflow."""
    limit = 2.0 ** (bits - 1)

    def clip(low: float, high: float) -> ArrayFn:
        return lambda x: np.clip(np.nan_to_num(x), low, high)

    yield "saturation", clip(-limit, limit - 1)
    # The maximum may convert to the float32 below it, and half may saturate once more.
    yield "saturation", clip(-limit, float(np.nextafter(np.float32(limit), 0) // 1))
    yield "saturation", clip(-min(limit, max_float), min(limit - 1, max_float))
    yield "overflow", lambda x: np.where(np.abs(x) < limit, x, -limit)
    yield "overflow", lambda x: np.nan_to_num((x % (2 * limit) + limit) % (2 * limit) - limit)


def _iter_narrow_float_models(spec: KernelSpec) -> Iterator[FaultModel]:
    def round_trip_cast(to: np.dtype, saturate: bool, x: Array) -> Array:
        return reference(Op.ROUND, x, to=to, saturate=saturate).astype(x.dtype)

    for narrow in map(np.dtype, ("float32", "float16", "bfloat16")):
        if narrow.itemsize > spec.dtype.itemsize or narrow == spec.dtype:
            continue
        cause = Cause(Fault.NARROWED, f"values pass through a {narrow}")
        for saturate in (False, True):
            narrowed = functools.partial(round_trip_cast, narrow, saturate)
            yield cause, _compose_functions(narrowed, spec.compute_expected)
            if spec.to is None:
                yield cause, _compose_functions(spec.compute_expected, narrowed)


def _compose_functions(*steps: ArrayFn) -> ArrayFn:
    return lambda x: functools.reduce(lambda value, step: step(value), steps, x)
