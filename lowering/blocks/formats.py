"""The block-scaled formats, and the static options of a call."""

import enum
from collections.abc import Iterable
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from ...tiling.integers import check_static_int
from ...tiling.operations import ReprStrEnum, RoundingMode
from ..formats.dtypes import BFLOAT16, E8M0, FLOAT16, FLOAT32, get_integer_range, is_integer
from ..formats.float_format import get_float_format
from ..specs import FloatSpec, IntegerSpec, QuantizationSpec, parse_rounding_mode

Shape = tuple[int, ...]
ScaleRuleName = Literal["floor", "rceil", "even", "amax", "signed_max", "mse"]

FLOAT_SCALE_DTYPES = (FLOAT32, BFLOAT16, FLOAT16)
_ONE_SIDED_MODES = (RoundingMode.FLOOR, RoundingMode.CEIL)  # which a negative scale would reverse
_E4M3 = np.dtype("float8_e4m3fn")


class ScaleRule(ReprStrEnum):
    """How a block's scale follows from its largest magnitude, `amax`. MX has the first three."""

    FLOOR = enum.auto()  # puts amax in the top binade of the codes, so it may be clipped
    RCEIL = enum.auto()  # the smallest scale at which amax is not clipped
    EVEN = enum.auto()  # as FLOOR, after amax is rounded to the precision of the codes
    AMAX = enum.auto()  # maps amax, or for unsigned codes the range, to the largest code
    SIGNED_MAX = enum.auto()  # maps the peak to the most negative code, so it may be negative
    MSE = enum.auto()  # searches for the least squared error


class BlockFormat(NamedTuple):
    """A code dtype and a scale dtype. An integer code counts units of `2**-fraction_bits`."""

    code_dtype: np.dtype
    scale_dtype: np.dtype
    default_block_shape: Shape | None = None
    fraction_bits: int = 0

    @property
    def bit_width(self) -> int:
        return jax.dtypes.itemsize_bits(self.code_dtype)

    @property
    def data_dtype(self) -> np.dtype:
        return self.code_dtype if self.bit_width == 8 else np.dtype("uint8")

    @property
    def is_mx(self) -> bool:
        return self.scale_dtype == E8M0

    @property
    def has_tensor_scale(self) -> bool:
        """A second, float32 scale extends the range of a narrow one."""
        return self.scale_dtype.itemsize == 1 and not self.is_mx

    @property
    def has_zero_points(self) -> bool:
        return is_integer(self.code_dtype) and get_integer_range(self.code_dtype)[0] == 0

    @property
    def array_names(self) -> list[str]:
        optional = {"zero_points": self.has_zero_points, "tensor_scale": self.has_tensor_scale}
        return ["data", "scales", *(name for name in optional if optional[name])]

    @property
    def max_code(self) -> float:
        if is_integer(self.code_dtype):
            return get_integer_range(self.code_dtype)[1] * 2.0**-self.fraction_bits
        return get_float_format(self.code_dtype).max_finite

    @property
    def mantissa_bits(self) -> int:
        """The precision of the codes in their top binade."""
        if is_integer(self.code_dtype):
            return get_integer_range(self.code_dtype)[1].bit_length() - 1
        return get_float_format(self.code_dtype).mantissa_bits

    @property
    def scale_rules(self) -> list[ScaleRule]:
        if self.is_mx:
            return [ScaleRule.FLOOR, ScaleRule.RCEIL, ScaleRule.EVEN, ScaleRule.MSE]
        if not is_integer(self.code_dtype):  # float8 codes are equally precise at any float scale
            return [ScaleRule.AMAX, *[ScaleRule.MSE] * self.has_tensor_scale]
        return [ScaleRule.AMAX, *[ScaleRule.SIGNED_MAX] * (not self.has_zero_points), ScaleRule.MSE]

    def get_default_rule(self, rounding: RoundingMode) -> ScaleRule:
        """The most accurate rule without a search. Clipping would bias stochastic rounding."""
        may_clip = self.bit_width == 4 and rounding is not RoundingMode.STOCHASTIC
        if self.is_mx:
            return ScaleRule.EVEN if may_clip else ScaleRule.RCEIL
        is_signed_max = may_clip and ScaleRule.SIGNED_MAX in self.scale_rules
        return (
            ScaleRule.SIGNED_MAX
            if is_signed_max and rounding not in _ONE_SIDED_MODES
            else ScaleRule.AMAX
        )


BLOCK_FORMATS = {
    "mxfp8": BlockFormat(_E4M3, E8M0, (32,)),
    "mxfp8_e4m3": BlockFormat(_E4M3, E8M0, (32,)),
    "mxfp8_e5m2": BlockFormat(np.dtype("float8_e5m2"), E8M0, (32,)),
    "mxfp6_e2m3": BlockFormat(np.dtype("float6_e2m3fn"), E8M0, (32,)),
    "mxfp6_e3m2": BlockFormat(np.dtype("float6_e3m2fn"), E8M0, (32,)),
    "mxfp4": BlockFormat(np.dtype("float4_e2m1fn"), E8M0, (32,)),
    "mxint8": BlockFormat(np.dtype("int8"), E8M0, (32,), fraction_bits=6),
    "nvfp4": BlockFormat(np.dtype("float4_e2m1fn"), _E4M3, (16,)),
    **{
        name: BlockFormat(np.dtype(name), FLOAT32)
        for name in ("float8_e4m3fn", "float8_e5m2", "int8", "int4", "uint8", "uint4")
    },
}


class BlockSpec(NamedTuple):
    """The static options of a call. In `block_shape`, -1 stands for a whole axis."""

    format: BlockFormat
    block_shape: Shape
    rounding: RoundingMode = RoundingMode.ROUND
    scale_rule: ScaleRule = ScaleRule.AMAX
    batch_rank: int = 0  # the leading axes that index separate tensors

    @property
    def uses_min_code(self) -> bool:
        """Whether signed integer codes include the one that has no positive counterpart."""
        has_signed_scales = ScaleRule.SIGNED_MAX in self.format.scale_rules
        return has_signed_scales and self.scale_rule is not ScaleRule.AMAX

    @property
    def code_spec(self) -> QuantizationSpec:
        """Codes of under 8 bits are computed as bytes, since XLA's own packing is scalar."""
        fmt = self.format
        byte_dtype = np.dtype("uint8" if fmt.has_zero_points else "int8")
        if is_integer(fmt.code_dtype):
            quant_min, quant_max = get_integer_range(fmt.code_dtype)
            bounds = quant_min if self.uses_min_code else max(quant_min, -quant_max), quant_max
            return IntegerSpec(byte_dtype, self.rounding, bounds, fmt.fraction_bits)
        dtype = fmt.code_dtype if fmt.bit_width == 8 else byte_dtype
        return FloatSpec(get_float_format(fmt.code_dtype), dtype, self.rounding, saturate=True)

    def get_block_lengths(self, shape: Shape) -> Shape:
        """Returns the length of a block along each trailing axis of an array of `shape`."""
        if len(self.block_shape) > len(shape):
            raise ValueError(
                f"block_shape {self.block_shape} has more axes than the array, of shape {shape}; "
                "pass one length for each trailing axis"
            )
        pairs = zip(self.block_shape, shape[len(shape) - len(self.block_shape) :], strict=True)
        return tuple(jax.core.max_dim(dim, 1) if length == -1 else length for length, dim in pairs)

    def get_scale_shape(self, shape: Shape) -> Shape:
        lengths = self.get_block_lengths(shape)
        lengths = (1,) * (len(shape) - len(lengths)) + lengths
        pairs = zip(shape, lengths, strict=True)
        return tuple(1 if dim == length else (dim + length - 1) // length for dim, length in pairs)

    def check_tensor_scale(self, dims: Shape, shape: Shape) -> None:
        """Raises unless a `tensor_scale` of shape `dims` fits a tensor of `shape`."""
        leading_dims = shape[: -len(self.block_shape)]
        pairs = zip(dims, leading_dims, strict=False)
        if len(dims) > len(leading_dims) or any(dim not in (1, leading) for dim, leading in pairs):
            raise ValueError(
                f"tensor_scale must be a scalar, or match leading axes of {leading_dims}, "
                f"got shape {dims}"
            )


def make_block_spec(
    format: str,
    block_shape: int | Iterable[int] | None,
    rounding: str = "round",
    scale_rule: str | None = None,
    scale_dtype: DTypeLike | None = None,
) -> BlockSpec:
    if not isinstance(format, str) or format not in BLOCK_FORMATS:
        raise ValueError(
            f"unknown format {format!r}; set format to one of {', '.join(BLOCK_FORMATS)}"
        )
    block_format, mode = BLOCK_FORMATS[format], parse_rounding_mode(rounding)
    block_shape = block_format.default_block_shape if block_shape is None else block_shape
    if block_shape is None:
        raise ValueError(
            f"format {format!r} needs a block_shape, such as (128,), or (-1,) for rows"
        )
    lengths = block_shape if isinstance(block_shape, Iterable) else (block_shape,)
    lengths = tuple(check_static_int("block_shape", length, -1) for length in lengths)
    if not lengths or 0 in lengths:
        raise ValueError(
            f"block_shape needs positive lengths, or -1 for a whole axis, got {lengths}"
        )
    rule = _parse_scale_rule(format, mode, scale_rule)
    if scale_dtype is not None:
        block_format = block_format._replace(scale_dtype=_parse_scale_dtype(format, scale_dtype))
    return BlockSpec(block_format, lengths, mode, rule)


def _parse_scale_rule(format: str, mode: RoundingMode, name: str | None) -> ScaleRule:
    if name is None:
        return BLOCK_FORMATS[format].get_default_rule(mode)
    if name not in (rules := BLOCK_FORMATS[format].scale_rules):
        raise ValueError(
            f"format {format!r} has no scale_rule {name!r}; use one of {', '.join(rules)}"
        )
    if name == ScaleRule.MSE and mode is not RoundingMode.ROUND:
        raise ValueError(f"scale_rule 'mse' needs rounding='round', got {mode!r}")
    if name == ScaleRule.SIGNED_MAX and mode in _ONE_SIDED_MODES:
        raise ValueError(
            f"a negative scale would reverse rounding={mode!r}; set scale_rule to 'amax'"
        )
    return ScaleRule(name)


def _parse_scale_dtype(format: str, requested: DTypeLike) -> np.dtype:
    if (format_dtype := BLOCK_FORMATS[format].scale_dtype) != FLOAT32:
        raise ValueError(f"format {format!r} has {format_dtype} scales; omit scale_dtype")
    for dtype in FLOAT_SCALE_DTYPES:
        if requested in (dtype.name, dtype.type):
            return dtype
    raise ValueError(f"scale_dtype must be float32, bfloat16 or float16, got {requested!r}")
