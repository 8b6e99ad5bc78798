"""The static options of a cast or a quantisation, validated once by these constructors."""

import operator
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from ..tiling.operations import RoundingMode
from .formats.dtypes import (
    ARRAY_FLOAT_DTYPES,
    FLOAT32,
    FLOAT64,
    FLOAT_DTYPES,
    get_integer_range,
    is_integer,
)
from .formats.float_format import FLOAT_FORMATS, FloatFormat, get_float_format

RoundingName = Literal["trunc", "floor", "ceil", "round", "round_away", "odd", "stochastic"]

_SIMULATED_FORMATS = {dtype.name: fmt for dtype, fmt in FLOAT_FORMATS.items() if fmt.is_signed}
_SIMULATED_FORMATS["tf32"] = FloatFormat(8, 10)


class FloatSpec(NamedTuple):
    """Rounds into `format`. The result has its `dtype`, or holds its encodings as integers."""

    format: FloatFormat
    dtype: np.dtype
    rounding: RoundingMode
    saturate: bool

    @classmethod
    def from_dtype(cls, dtype: np.dtype, rounding: RoundingMode, saturate: bool) -> "FloatSpec":
        return cls(get_float_format(dtype), dtype, rounding, saturate)

    @property
    def is_bounded(self) -> bool:
        return self.saturate


class IntegerSpec(NamedTuple):
    """Rounds into the integers within `bounds`, if any, stored as integers, float32 or float64."""

    dtype: np.dtype
    rounding: RoundingMode
    bounds: tuple[int, int] | None
    fraction_bits: int = 0  # a code counts units of step / 2**fraction_bits

    @property
    def is_bounded(self) -> bool:
        return self.bounds is not None

    @property
    def limits(self) -> tuple[int, int]:
        return self.bounds or get_integer_range(self.dtype)


QuantizationSpec = FloatSpec | IntegerSpec


def make_cast_spec(dtype: DTypeLike, rounding: str, saturate: bool | None) -> QuantizationSpec:
    dtype, mode = canonicalize_dtype(dtype), parse_rounding_mode(rounding)
    fmt = get_float_format(dtype) if dtype in ARRAY_FLOAT_DTYPES else None
    if fmt is None and not is_integer(dtype):
        floats = ", ".join(map(str, ARRAY_FLOAT_DTYPES))
        raise TypeError(f"cannot cast to {dtype}; set dtype to an integer type or one of {floats}")
    if fmt is None:
        _resolve_saturate(saturate, dtype, default=True, can_overflow=False)
        return IntegerSpec(dtype, mode, get_integer_range(dtype))
    if mode is RoundingMode.ODD and not fmt.mantissa_bits:
        raise ValueError(f"{dtype} has no mantissa bit to set; choose another rounding than 'odd'")
    saturate = _resolve_saturate(
        saturate, dtype, default=fmt.bit_width <= 8, can_overflow=fmt.has_nan
    )
    return FloatSpec(fmt, dtype, mode, saturate)


def make_fake_cast_spec(
    dtype: DTypeLike | FloatFormat, rounding: str, saturate: bool | None, result_dtype: np.dtype
) -> FloatSpec:
    if isinstance(dtype, FloatFormat):
        fmt, default = dtype, False
    else:
        is_name = dtype is None or (isinstance(dtype, str) and dtype not in np.sctypeDict)
        name = str(dtype) if is_name or dtype in _SIMULATED_FORMATS else np.dtype(dtype).name
        if name not in _SIMULATED_FORMATS:
            choices = ", ".join(_SIMULATED_FORMATS)
            raise TypeError(f"dtype must be a FloatFormat or one of {choices}, got {name}")
        fmt = _SIMULATED_FORMATS[name]
        default = fmt.bit_width <= 8
    saturate = _resolve_saturate(saturate, dtype, default=default, can_overflow=fmt.has_nan)
    return FloatSpec(fmt, result_dtype, parse_rounding_mode(rounding), saturate)


def make_quantize_spec(
    dtype: DTypeLike, rounding: str, bounds: tuple[int, int] | None
) -> QuantizationSpec:
    dtype, mode = canonicalize_dtype(dtype), parse_rounding_mode(rounding)
    if is_integer(dtype) or dtype in (FLOAT32, FLOAT64):
        return IntegerSpec(dtype, mode, _validate_bounds(bounds, dtype))
    if dtype not in FLOAT_DTYPES or get_float_format(dtype).bit_width > 8:
        raise TypeError(
            f"codes cannot have dtype {dtype}; use an integer type, a signed float of 8 or 4 bits, "
            "float32 or float64"
        )
    if bounds is not None:
        raise ValueError(f"{dtype} codes saturate at the limits of their format; omit bounds")
    return FloatSpec.from_dtype(dtype, mode, saturate=True)


def make_dequantize_spec(code_dtype: np.dtype) -> QuantizationSpec:
    """Describes any codes of `code_dtype`, which may be infinite if that has an infinity."""
    spec = make_quantize_spec(code_dtype, RoundingMode.ROUND, None)
    if isinstance(spec, IntegerSpec):
        return spec
    return spec._replace(saturate=not spec.format.has_infinity)


def canonicalize_result_dtype(requested: DTypeLike) -> np.dtype:
    dtype = canonicalize_dtype(requested)
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be one of {', '.join(map(str, FLOAT_DTYPES))}, got {dtype}")
    return dtype


def canonicalize_dtype(requested: DTypeLike) -> np.dtype:
    if requested is None:  # NumPy would read it as float64
        raise TypeError("dtype must be the dtype of the result, got None")
    dtype = np.dtype(requested)
    canonical: np.dtype = jax.dtypes.canonicalize_dtype(dtype)
    if canonical != dtype and requested is not int and requested is not float:
        raise TypeError(f"{dtype} needs jax_enable_x64; enable it, or use dtype={canonical}")
    return canonical


def parse_rounding_mode(name: str) -> RoundingMode:
    try:
        return RoundingMode(name)
    except ValueError:
        choices = ", ".join(RoundingMode)
        raise ValueError(f"unknown rounding {name!r}; set rounding to one of {choices}") from None


def _resolve_saturate(
    saturate: bool | None, dtype: object, *, default: bool, can_overflow: bool
) -> bool:
    if saturate not in (None, True, False):
        raise TypeError(f"saturate must be True, False or None, got {saturate!r}")
    if saturate is not None and not saturate and not can_overflow:
        raise ValueError(f"{dtype} has no infinity or NaN to overflow to; omit saturate=False")
    return default if saturate is None else bool(saturate)


def _validate_bounds(bounds: tuple[int, int] | None, dtype: np.dtype) -> tuple[int, int] | None:
    dtype_min, dtype_max = dtype_range = get_integer_range(dtype)
    if bounds is None:
        return dtype_range if is_integer(dtype) else None
    try:
        quant_min, quant_max = map(operator.index, bounds)
    except (TypeError, ValueError):
        raise TypeError(f"bounds must be two static integers, (low, high), got {bounds}") from None
    if quant_min > quant_max:
        raise ValueError(f"bounds {bounds} are reversed; pass them as (low, high)")
    if quant_min < dtype_min or quant_max > dtype_max:
        raise ValueError(f"bounds {bounds} must lie within {dtype}'s range, {dtype_range}")
    return quant_min, quant_max
