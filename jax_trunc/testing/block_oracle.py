"""The expected results of the block-scaled formats, in NumPy. Shares no code with `lowering`."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from .arrays import Array, is_integer, pack_nibbles, upcast_to_native
from .oracle import ROUNDINGS, reference, round_to_format

MX_CODE_DTYPES = {
    "mxfp8_e4m3": "float8_e4m3fn",
    "mxfp8_e5m2": "float8_e5m2",
    "mxfp6_e2m3": "float6_e2m3fn",
    "mxfp6_e3m2": "float6_e3m2fn",
    "mxfp4": "float4_e2m1fn",
    "mxint8": "int8",
}
CODE_DTYPES = {
    **MX_CODE_DTYPES,
    "nvfp4": "float4_e2m1fn",
    **{name: name for name in ("float8_e4m3fn", "float8_e5m2", "int8", "int4", "uint8", "uint4")},
}
_MIN_SCALE = np.float32(2.0**-126)


class ExpectedBlocks(NamedTuple):
    """The arrays of a `QuantizedArray`, and its `values` in the dtype of the input."""

    data: Array
    scales: Array
    zero_points: Array | None
    tensor_scale: Array | None
    values: Array


@np.errstate(all="ignore")
def compute_expected_blocks(
    x: Array,
    format: str,
    block_shape: tuple[int, ...],
    rounding: str = "round",
    scale_rule: str | None = None,
    scale_dtype: str | None = None,
    tensor_scale: ArrayLike | None = None,
    searched_scales: Array | None = None,
) -> ExpectedBlocks:
    """Returns what `quantize_blocks` and `dequantize_blocks` must return, unless stochastic.

    It does not search. For `"mse"` it uses `searched_scales`, or else the default rule's scales.
    """
    is_search = scale_rule == "mse"
    if scale_rule in (None, "mse"):
        int4_rule = "amax" if rounding in ("floor", "ceil") else "signed_max"
        other_rule = "rceil" if format in MX_CODE_DTYPES else "amax"
        scale_rule = {"mxfp4": "even", "int4": int4_rule}.get(format, other_rule)
    code_dtype, values = np.dtype(CODE_DTYPES[format]), x.astype(np.float32)
    code_unit = np.float32(1 / 64 if format == "mxint8" else 1)
    info = ml_dtypes.iinfo(code_dtype) if is_integer(code_dtype) else ml_dtypes.finfo(code_dtype)
    max_code = np.float32(info.max)
    uses_min_code = scale_rule == "signed_max" or (is_search and format in ("int4", "int8"))
    min_code = info.min if uses_min_code else max(info.min, -max_code)
    axes = range(x.ndim - len(block_shape), x.ndim)
    lengths = [x.shape[axis] if n == -1 else n for axis, n in zip(axes, block_shape, strict=True)]

    def reduce_blocks(magnitudes: Array) -> Array:
        for axis, length in zip(axes, lengths, strict=True):
            magnitudes = np.maximum.reduceat(magnitudes, range(0, x.shape[axis], length), axis)
        return np.asarray(np.maximum(magnitudes, 0))

    def expand_blocks(per_block: Array) -> Array:
        for axis, length in zip(axes, lengths, strict=True):
            per_block = per_block.take(np.arange(x.shape[axis]) // length, axis)
        return per_block

    amax = reduce_blocks(np.abs(values))
    is_finite, zero_points, global_scale = np.isfinite(amax), None, None
    amax = np.where(is_finite, amax, np.nan)
    if format in MX_CODE_DTYPES:
        mantissa_bits = 6 if format == "mxint8" else ml_dtypes.finfo(code_dtype).nmant
        scales = _compute_mx_scales(amax, max_code * code_unit, mantissa_bits, scale_rule)
    elif format == "nvfp4":
        divisor = np.float32(1536 if is_search else 2688)
        default = np.maximum(amax.max(initial=0, where=is_finite) / divisor, _MIN_SCALE)
        global_scale = np.asarray(default if tensor_scale is None else tensor_scale, np.float32)
        aligned_scale = global_scale.reshape(
            global_scale.shape + (1,) * (x.ndim - global_scale.ndim)
        )
        scales = np.clip(amax / max_code / aligned_scale, 2.0**-9, 448).astype("float8_e4m3fn")
    elif info.min == 0:
        high, low = reduce_blocks(values), reduce_blocks(-values)
        scales = np.where(
            np.isinf(high + low), (high / 2 + low / 2) / max_code * 2, (high + low) / max_code
        )
        scales = _round_scales(np.where(is_finite, scales, np.nan), scale_dtype)
        zero_points = reference("round", low / upcast_to_native(scales), to=code_dtype).astype(
            np.uint8
        )
    elif scale_rule == "signed_max":
        is_peak_positive = reduce_blocks(values) > reduce_blocks(-values)
        scales = _round_scales(
            np.where(is_peak_positive, -amax, amax) / (max_code + 1), scale_dtype
        )
    else:
        scales = _round_scales(amax / max_code, scale_dtype)
    scales = scales if searched_scales is None else searched_scales

    step = expand_blocks(upcast_to_native(scales) * (1 if global_scale is None else aligned_scale))
    step, zero_point = step * code_unit, 0 if zero_points is None else expand_blocks(zero_points)
    quotient = np.where(np.isnan(step), 0, values / step).astype(np.float64)
    # A quotient that underflows is still non-zero.
    has_underflowed = (quotient == 0) & (values != 0) & ~np.isnan(step)
    quotient = np.where(has_underflowed, np.copysign(1e-50, quotient), quotient)
    if is_integer(code_dtype):
        rounded = ROUNDINGS[rounding](quotient) + zero_point
        codes = np.clip(rounded, min_code, max_code).astype(int).astype(code_dtype)
    else:
        codes = round_to_format(rounding, quotient, code_dtype, saturate=True)
    compute_dtype = np.float64 if x.dtype == np.float64 else np.float32
    products = (codes.astype(compute_dtype) - zero_point) * step
    dequantized = reference("round", products, to=x.dtype, saturate=True)
    return ExpectedBlocks(_pack(codes, info.bits), scales, zero_points, global_scale, dequantized)


def _round_scales(scales: Array, dtype: str | None) -> Array:
    min_scale = max(_MIN_SCALE, np.float32(ml_dtypes.finfo(dtype or "float32").smallest_subnormal))
    rounded = np.copysign(np.maximum(np.abs(scales), min_scale), scales).astype(dtype or "float32")
    return np.where(np.isinf(rounded), np.array(np.nan, rounded.dtype), rounded)


def _compute_mx_scales(amax: Array, max_code: np.float32, mantissa_bits: int, rule: str) -> Array:
    (fraction, exponent), (max_fraction, max_exponent) = np.frexp(amax), np.frexp(max_code)
    is_doubled = {
        "floor": False,
        "rceil": fraction > max_fraction,
        "even": 2 * fraction >= 2 - 2.0 ** -(mantissa_bits + 1),
    }[rule]
    biased = np.clip(exponent - max_exponent + is_doubled + 127, 0, 254)
    biased = np.select([np.isnan(amax), amax == 0], [255, 0], biased)
    return np.asarray(biased.astype(np.uint8).view("float8_e8m0fnu"))


def _pack(codes: Array, bit_width: int) -> Array:
    if bit_width == 6:
        return np.asarray(codes.view(np.uint8) & 0x3F)
    return pack_nibbles(codes) if bit_width == 4 else codes
