"""Bit-level descriptions of floating-point formats."""

import dataclasses
import math

import ml_dtypes  # noqa: F401  (registers the dtype names with NumPy)
import numpy as np

from ...tiling.integers import check_static_int

__all__ = ["FloatFormat"]


@dataclasses.dataclass(frozen=True)
class FloatFormat:
    """A binary float format for `fake_cast`, with subnormals, infinities and NaN as in IEEE 754.

    Args:
        exponent_bits: From 2 to 32. The bias is `2**(exponent_bits - 1) - 1`.
        mantissa_bits: From 1 to 1024, without the implicit bit.

    See also:
        `fake_cast`.

    Examples:
        >>> fake_cast(jnp.array([1.3, 100.0]), FloatFormat(3, 2), rounding="round").tolist()
        [1.25, inf]
    """

    # Only the two counts are public. Other names that end in `_bits` or `_mask` are encodings, as
    # the signed integers that `to_bits` returns. Encodings of magnitudes are ordered by value.
    exponent_bits: int
    mantissa_bits: int
    _: dataclasses.KW_ONLY
    extra_bias: int = 0
    has_infinity: bool = True
    has_nan: bool = True
    has_negative_zero: bool = True  # else it encodes NaN
    is_signed: bool = True

    def __post_init__(self) -> None:
        # It takes a mantissa bit to tell NaN from infinity, and two exponent bits for normals.
        limits = {"exponent_bits": (2, 32), "mantissa_bits": (int(self.has_infinity), 1024)}
        for name, (minimum, maximum) in limits.items():
            count = check_static_int(name, getattr(self, name), minimum)
            if count > maximum:
                raise ValueError(f"{name} must be at most {maximum}, got {count}")
            object.__setattr__(self, name, count)

    def __repr__(self) -> str:
        """Omits the defaults. A jaxpr shows this, so it must tell formats apart."""
        fields = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return f"FloatFormat({', '.join(f'{f.name}={getattr(self, f.name)}' for f in fields)})"

    @property
    def bit_width(self) -> int:
        return self.is_signed + self.exponent_bits + self.mantissa_bits

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1 + self.extra_bias

    @property
    def sign_mask(self) -> int:
        """Negative: the sign bit and all bits above it."""
        return -(1 << (self.exponent_bits + self.mantissa_bits))

    @property
    def min_normal_bits(self) -> int:
        """Also the number of encodings in a binade, and the value of the implicit bit."""
        return 1 << self.mantissa_bits

    @property
    def one_bits(self) -> int:
        return self.bias << self.mantissa_bits

    @property
    def max_non_nan_bits(self) -> int:
        """The encoding of infinity, or of the largest finite value if there is no infinity."""
        if self.has_infinity:
            return -self.sign_mask - self.min_normal_bits
        return ~self.sign_mask - (self.has_nan and self.has_negative_zero)

    @property
    def max_finite_bits(self) -> int:
        return self.max_non_nan_bits - self.has_infinity

    @property
    def nan_bits(self) -> int:
        if self.has_infinity:
            return self.max_non_nan_bits + self.min_normal_bits // 2
        return ~self.sign_mask if self.has_negative_zero else self.sign_mask

    @property
    def min_exponent(self) -> int:
        return 1 - self.bias

    @property
    def max_exponent(self) -> int:
        return (self.max_finite_bits >> self.mantissa_bits) - self.bias

    @property
    def min_subnormal(self) -> float:
        return math.ldexp(1, self.min_exponent - self.mantissa_bits)

    @property
    def min_normal(self) -> float:
        return math.ldexp(1, self.min_exponent)

    @property
    def max_finite(self) -> float:
        significand = 1 + self.max_finite_bits % self.min_normal_bits / self.min_normal_bits
        return math.ldexp(significand, self.max_exponent)

    def encode_scalar(self, value: float) -> int:
        """Returns the encoding of a positive finite `value`, rounded toward zero."""
        exponent = max(math.frexp(value)[1] - 1, self.min_exponent)
        significand = int(math.ldexp(value, self.mantissa_bits - exponent))
        return (exponent - self.min_exponent) * self.min_normal_bits + significand


def _make_fnuz_format(exponent_bits: int, mantissa_bits: int, extra_bias: int) -> FloatFormat:
    """The "fnuz" formats are finite, and use the encoding of -0 for their only NaN."""
    ieee = FloatFormat(exponent_bits, mantissa_bits, extra_bias=extra_bias)
    return dataclasses.replace(ieee, has_infinity=False, has_negative_zero=False)


FLOAT_FORMATS: dict[np.dtype, FloatFormat] = {
    np.dtype("float64"): FloatFormat(11, 52),
    np.dtype("float32"): FloatFormat(8, 23),
    np.dtype("float16"): FloatFormat(5, 10),
    np.dtype("bfloat16"): FloatFormat(8, 7),
    np.dtype("float8_e3m4"): FloatFormat(3, 4),
    np.dtype("float8_e4m3"): FloatFormat(4, 3),
    np.dtype("float8_e4m3fn"): FloatFormat(4, 3, has_infinity=False),
    np.dtype("float8_e4m3fnuz"): _make_fnuz_format(4, 3, extra_bias=1),
    np.dtype("float8_e4m3b11fnuz"): _make_fnuz_format(4, 3, extra_bias=4),
    np.dtype("float8_e5m2"): FloatFormat(5, 2),
    np.dtype("float8_e5m2fnuz"): _make_fnuz_format(5, 2, extra_bias=1),
    np.dtype("float6_e2m3fn"): FloatFormat(2, 3, has_infinity=False, has_nan=False),
    np.dtype("float6_e3m2fn"): FloatFormat(3, 2, has_infinity=False, has_nan=False),
    np.dtype("float4_e2m1fn"): FloatFormat(2, 1, has_infinity=False, has_nan=False),
    # Powers of two. It has no zero and no subnormals: encoding 0 is 2**-bias.
    np.dtype("float8_e8m0fnu"): FloatFormat(8, 0, has_infinity=False, is_signed=False),
}


def get_float_format(dtype: np.dtype) -> FloatFormat:
    return FLOAT_FORMATS[dtype]
