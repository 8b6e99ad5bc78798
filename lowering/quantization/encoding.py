"""Integer codes: adding the zero point, clipping and converting, and the inverse.

A `zero_point` has the shape of the codes, and comes from `clamp_zero_point`.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ...tiling.operations import DIRECTED_MODES
from ..backends import Backend
from ..context import CallContext
from ..formats.bits import round_with_magic_number, to_bits
from ..formats.dtypes import FLOAT32, FLOAT64, get_bit_width, get_integer_range, is_integer
from ..formats.float_format import get_float_format
from ..rounding.rules import RoundingRule
from ..specs import FloatSpec, IntegerSpec
from ..xla_workarounds import clear_sign_bit, prevent_excess_precision
from .cast import cast_to_float


def clamp_zero_point(zero_point: Array, dtype: np.dtype) -> Array:
    """Clamps `zero_point` to the code `dtype`, and converts it if that has 8 bits or more."""
    zero_point = to_bits(zero_point)
    own_range, code_range = get_integer_range(zero_point.dtype), get_integer_range(dtype)
    common_range = max(own_range[0], code_range[0]), min(own_range[1], code_range[1])
    if common_range != own_range:
        zero_point = _clip(zero_point, *map(zero_point.dtype.type, common_range))
    return zero_point if get_bit_width(dtype) < 8 else zero_point.astype(dtype)


def fits_float32_significand(spec: IntegerSpec, zero_point: Array | None) -> bool:
    """Whether the codes, and any zero point, are small enough for exact float32 arithmetic."""
    limits = spec.limits if zero_point is None else get_integer_range(spec.dtype)
    return is_integer(spec.dtype) and max(map(abs, limits)) < 2**22


def encode_integer(
    context: CallContext,
    spec: IntegerSpec,
    rule: RoundingRule,
    quotient: Array,
    zero_point: Array | None,
) -> Array:
    """Returns `clip(round(quotient) + zero_point)` in the dtype of `spec`."""
    code = rule.round_to_integral(quotient)
    if fits_float32_significand(spec, zero_point):
        return convert_with_magic_number(context, spec, code, zero_point)
    if is_integer(spec.dtype):
        return _encode_wide_integer(context.backend, spec, code, zero_point)
    code = _add_zero_point(code.astype(_get_wider_dtype(spec.dtype, code.dtype)), zero_point)
    if code.dtype != spec.dtype:
        # float32 omits integers above 2**24. To nearest, rounding `code` would round twice.
        source = code if spec.rounding in DIRECTED_MODES else _add_zero_point(quotient, zero_point)
        large_code = cast_to_float(
            context.backend, FloatSpec.from_dtype(spec.dtype, spec.rounding, False), rule, source
        )
        is_large = clear_sign_bit(code) > float(get_integer_range(spec.dtype)[1])
        code = jnp.where(is_large, large_code, code.astype(spec.dtype))
    if spec.bounds is None:
        return code
    return _clip(code, *map(float, spec.bounds))


def convert_with_magic_number(
    context: CallContext, spec: IntegerSpec, value: Array, zero_point: Array | None
) -> Array:
    """Rounds to nearest and converts, in fewer instructions than XLA's conversion."""
    code = _add_zero_point(
        jnp.where(value == value, value, 0) if context.may_have_nan else value, zero_point
    )
    quant_min, quant_max = spec.limits
    code = jnp.where(code > quant_min, code, quant_min)
    code = jnp.where(code < quant_max, code, quant_max)
    return round_with_magic_number(code).astype(spec.dtype)


def convert_to_integer(backend: Backend, rounded: Array, dtype: np.dtype) -> Array:
    """Saturates, and converts NaN to 0. Neither StableHLO nor Mosaic specifies that."""
    if backend.conversion_saturates:
        return rounded.astype(dtype)
    dtype_min, dtype_max = get_integer_range(dtype)
    is_too_small, is_too_large = rounded < float(dtype_min), rounded >= float(dtype_max + 1)
    is_undefined = is_too_small | is_too_large | (rounded != rounded)
    converted = jnp.where(is_undefined, 0, rounded).astype(dtype)
    converted = jnp.where(is_too_small, dtype.type(dtype_min), converted)
    return jnp.where(is_too_large, dtype.type(dtype_max), converted)


def center_code(code: Array, zero_point: Array | None, dtype: np.dtype) -> tuple[Array, Array]:
    """Returns `code - zero_point`, rounded to the float `dtype`, and where that may be exact."""
    if not is_integer(code.dtype) or get_bit_width(code.dtype) <= 16:
        centered = code.astype(_get_wider_dtype(code.dtype, dtype))
        if zero_point is not None:
            centered = _add_zero_point(
                prevent_excess_precision(centered), -zero_point.astype(centered.dtype)
            )
        return centered.astype(dtype), centered == centered
    zero_point = jnp.zeros_like(code) if zero_point is None else zero_point
    # The difference may wrap around in the dtype of the code, but fits its unsigned counterpart.
    distance = jnp.maximum(code, zero_point) - jnp.minimum(code, zero_point)
    distance = distance.astype(f"uint{get_bit_width(code.dtype)}")
    lowest_set_bit = distance & (~distance + 1)
    is_exact = (distance >> (get_float_format(dtype).mantissa_bits + 1)) <= lowest_set_bit - 1
    return jnp.where(code < zero_point, -distance.astype(dtype), distance.astype(dtype)), is_exact


def _clip(x: Array, minimum: ArrayLike, maximum: ArrayLike) -> Array:
    """Unlike `jnp.clip`, it keeps -0, and needs no unsigned minimum, which Mosaic lacks on TPU."""
    return jnp.where(x < minimum, minimum, jnp.where(x > maximum, maximum, x))


def _get_wider_dtype(*float_dtypes: np.dtype) -> np.dtype:
    return FLOAT64 if FLOAT64 in float_dtypes else FLOAT32


def _add_zero_point(value: Array, zero_point: Array | None) -> Array:
    if zero_point is None:
        return value
    return value + zero_point.astype(value.dtype)


def _encode_wide_integer(
    backend: Backend, spec: IntegerSpec, rounded: Array, zero_point: Array | None
) -> Array:
    """For codes too large to add as floats."""
    dtype = spec.dtype
    dtype_min, dtype_max = map(dtype.type, get_integer_range(dtype))
    if zero_point is None:
        code = convert_to_integer(backend, rounded, dtype)
    else:
        # Distances within the dtype are unsigned, and wrap around to the correct code.
        unsigned = np.dtype(f"uint{get_bit_width(dtype)}")
        distance = convert_to_integer(backend, clear_sign_bit(rounded), unsigned)
        downward = _clip(distance, 0, (zero_point - dtype_min).astype(unsigned)).astype(dtype)
        upward = _clip(distance, 0, (dtype_max - zero_point).astype(unsigned)).astype(dtype)
        code = jnp.where(rounded < 0, zero_point - downward, zero_point + upward)
    return _clip(code, *map(dtype.type, spec.limits))
