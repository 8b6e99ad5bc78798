"""The ways to round into a float format, and the choice among them."""

import enum

from jax import Array

from ...tiling.operations import RoundingMode
from ..backends import Backend
from ..formats.dtypes import FLOAT32
from ..formats.float_format import FloatFormat, get_float_format


class Method(enum.Enum):
    """The first three are needed for some format. A figure is the speedup over `SCALE` on a CPU."""

    SCALE = enum.auto()  # multiplies by the reciprocal of the ULP, and rounds to an integer
    DISCARD_BITS = enum.auto()  # for a format whose values reach the subnormals of `x`
    EXPONENT = enum.auto()  # for a format of powers of two, which has no zero
    NATIVE = enum.auto()  # the hardware's conversion to nearest: 2
    NATIVE_UNTIED = enum.auto()  # the same, after a sticky bit has broken each tie: 2.8
    NATIVE_CORRECTED = enum.auto()  # the same, then one ULP back if necessary: 1.8
    MAGIC_NUMBER = enum.auto()  # one addition rounds to nearest and encodes: 1.25
    FIXED_POINT = enum.auto()  # adds random bits to a fixed-point encoding: 1.5 to 1.9


def select_method(backend: Backend, fmt: FloatFormat, mode: RoundingMode, x: Array) -> Method:
    is_native = x.dtype == FLOAT32 and fmt in map(get_float_format, backend.native_dtypes)
    if not fmt.is_signed:
        return Method.EXPONENT
    if is_native and mode is RoundingMode.ROUND:
        return Method.NATIVE
    if reaches_subnormals(fmt, x):
        return Method.DISCARD_BITS
    if mode is RoundingMode.STOCHASTIC:
        # Up to 8 bits, at least 17 bits of float32 remain below the ULP even of a subnormal result.
        return Method.FIXED_POINT if x.dtype == FLOAT32 and fmt.bit_width <= 8 else Method.SCALE
    if is_native and fmt.bit_width == 16:
        return Method.NATIVE_UNTIED if mode is RoundingMode.ROUND_AWAY else Method.NATIVE_CORRECTED
    is_nearest = mode is RoundingMode.ROUND and fmt.has_negative_zero
    return Method.MAGIC_NUMBER if is_nearest else Method.SCALE


def reaches_subnormals(fmt: FloatFormat, x: Array) -> bool:
    return fmt.min_exponent - fmt.mantissa_bits <= get_float_format(x.dtype).min_exponent
