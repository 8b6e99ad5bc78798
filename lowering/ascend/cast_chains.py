"""Each Ascend architecture's chain of casts for float16 and float32, and its special values."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...tiling.operations import Chain, Op
from ..backends import Backend
from ..conversions import downcast_exact, upcast_to_float32
from ..formats.bits import (
    canonicalize_negative_zero,
    copy_sign,
    from_bits,
    get_magnitude_bits,
    to_bits,
)
from ..formats.dtypes import FLOAT16, FLOAT32
from ..formats.float_format import get_float_format
from ..quantization.encoding import convert_to_integer
from ..rounding.dispatch import apply_bitwise_kernel, apply_float_kernel
from ..rounding.rules import get_floor
from ..xla_workarounds import clear_sign_bit, prevent_fma_contraction, select_bits

ASCEND_DTYPES = (FLOAT16, FLOAT32)


def emulate_ascend_op(backend: Backend, chain: Chain, op: Op, x: Array) -> Array:
    """Returns the result of `op` on a target that implements it with `chain`."""
    fmt = get_float_format(x.dtype)
    if op is Op.SIGN:
        return _emulate_sign(backend, x)
    if op is Op.FRAC:
        return downcast_exact(
            backend, _emulate_frac(backend, chain, upcast_to_float32(backend, x)), x.dtype
        )
    if chain is Chain.DIRECT and fmt.bit_width < 32:
        return _clear_negative_zero(apply_bitwise_kernel(backend, op, x))
    rounded = apply_float_kernel(backend, op, x)
    if chain is not Chain.V200:
        return downcast_exact(backend, _clear_negative_zero(rounded), x.dtype)
    rounded = _round_trip_int32(backend, rounded)
    if fmt.bit_width < 32:
        rounded = jnp.clip(rounded, -fmt.max_finite, fmt.max_finite)  # its downcast saturates
    return downcast_exact(backend, rounded, x.dtype)


def _round_trip_int32(backend: Backend, rounded: Array) -> Array:
    """The target's conversion saturates and converts NaN to 0."""
    return convert_to_integer(backend, rounded, np.dtype("int32")).astype(rounded.dtype)


def _emulate_sign(backend: Backend, x: Array) -> Array:
    """The targets compare with zero twice, so NaN and both zeros yield +0."""
    result = apply_bitwise_kernel(backend, Op.SIGN, x)
    is_unit = get_magnitude_bits(result) == get_float_format(x.dtype).one_bits
    return from_bits(jnp.where(is_unit, to_bits(result), 0), x.dtype)


def _emulate_frac(backend: Backend, chain: Chain, x: Array) -> Array:
    """`x - trunc(x)`, in which equal operands yield +0 and infinities NaN."""
    magnitude = clear_sign_bit(x)
    integer_part = get_floor(backend)(magnitude)
    if chain is Chain.V200:
        integer_part = _round_trip_int32(backend, integer_part)
    difference = prevent_fma_contraction(magnitude) - integer_part
    # Below one the result is x itself, which may be subnormal.
    fraction = copy_sign(select_bits(magnitude < 1, magnitude, difference), x)
    bits = canonicalize_negative_zero(to_bits(fraction), to_bits(x), get_float_format(x.dtype))
    return from_bits(bits, x.dtype)


def _clear_negative_zero(x: Array) -> Array:
    bits = to_bits(x)
    return from_bits(jnp.where(bits == get_float_format(x.dtype).sign_mask, 0, bits), x.dtype)
