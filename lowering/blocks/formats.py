"""The block-scaled formats, and the static options of a call."""

import enum
from collections.abc import Iterable
from typing import Literal, NamedTuple

import jax
import numpy as np

from ...tiling.integers import check_static_int
from ...tiling.operations import ReprStrEnum, RoundingMode
from ..formats.dtypes import E8M0, FLOAT32, get_integer_range, is_integer
from ..formats.float_format import get_float_format
from ..specs import FloatSpec, IntegerSpec, QuantizationSpec, parse_rounding_mode

Shape = tuple[int, ...]
ScaleRuleName = Literal["floor", "rceil", "even"]

_E4M3 = np.dtype("float8_e4m3fn")


class ScaleRule(ReprStrEnum):
    """How an MX format chooses the power of two for a block's largest magnitude, `amax`."""

    FLOOR = enum.auto()  # puts amax in the top binade of the codes, so it may be clipped
    RCEIL = enum.auto()  # the smallest scale at which amax is not clipped
    EVEN = enum.auto()  # as FLOOR, after amax is rounded to the precision of the codes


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
    def has_scale_rule(self) -> bool:
        return self.scale_dtype == E8M0

    @property
    def has_tensor_scale(self) -> bool:
        """A second, float32 scale extends the range of a narrow one."""
        return self.scale_dtype not in (E8M0, FLOAT32)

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

    def make_code_spec(self, rounding: RoundingMode) -> QuantizationSpec:
        """Codes of under 8 bits are computed as bytes, since XLA's own packing is scalar."""
        byte_dtype = np.dtype("uint8" if self.has_zero_points else "int8")
        if is_integer(self.code_dtype):
            quant_max = get_integer_range(self.code_dtype)[1]
            bounds = (0 if self.has_zero_points else -quant_max, quant_max)
            return IntegerSpec(byte_dtype, rounding, bounds, self.fraction_bits)
        dtype = self.code_dtype if self.bit_width == 8 else byte_dtype
        return FloatSpec(get_float_format(self.code_dtype), dtype, rounding, saturate=True)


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
    scale_rule: ScaleRule | None = None
    batch_rank: int = 0  # the leading axes that index separate tensors

    @property
    def code_spec(self) -> QuantizationSpec:
        return self.format.make_code_spec(self.rounding)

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


def make_block_spec(
    format: str,
    block_shape: int | Iterable[int] | None,
    rounding: str = "round",
    scale_rule: str | None = None,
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
    if not block_format.has_scale_rule:
        if scale_rule is not None:
            raise ValueError(f"only MX formats have a scale_rule; omit it for {format!r}")
        return BlockSpec(block_format, lengths, mode)
    if scale_rule is None:  # clipping would bias stochastic rounding
        scale_rule = ScaleRule.RCEIL if mode is RoundingMode.STOCHASTIC else ScaleRule.FLOOR
    if scale_rule not in list(ScaleRule):
        raise ValueError(f"unknown scale_rule {scale_rule!r}; use one of {', '.join(ScaleRule)}")
    return BlockSpec(block_format, lengths, mode, ScaleRule(scale_rule))
