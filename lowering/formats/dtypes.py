"""The accepted dtypes, and their properties."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np

from .float_format import FLOAT_FORMATS, get_float_format

# JAX cannot compute with, or bitcast, floats whose width is not a power of two.
ARRAY_FLOAT_DTYPES = tuple(
    dtype for dtype, fmt in FLOAT_FORMATS.items() if fmt.bit_width.bit_count() == 1
)
# The floats that `x` may have. An unsigned one can only be a step or the result of a cast.
FLOAT_DTYPES = tuple(dtype for dtype in ARRAY_FLOAT_DTYPES if get_float_format(dtype).is_signed)
FLOAT64, FLOAT32, FLOAT16, BFLOAT16, E8M0 = map(
    np.dtype, ("float64", "float32", "float16", "bfloat16", "float8_e8m0fnu")
)


def check_input_dtype(name: str, dtype: np.dtype, *, allow_integers: bool = False) -> None:
    if dtype not in FLOAT_DTYPES and not (allow_integers and is_integral(dtype)):
        accepted = ", ".join(["integers", "bool"] * allow_integers + list(map(str, FLOAT_DTYPES)))
        raise TypeError(f"{name} does not accept dtype {dtype}; convert x to one of {accepted}")


@functools.cache
def is_integer(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.integer)


def is_integral(dtype: np.dtype) -> bool:
    return is_integer(dtype) or dtype == np.dtype(bool)


def get_bit_width(dtype: np.dtype) -> int:
    return jax.dtypes.itemsize_bits(dtype)


@functools.cache
def get_integer_range(dtype: np.dtype) -> tuple[int, int]:
    """Returns the limits of the consecutive integers that `dtype` can represent."""
    if is_integer(dtype):
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    limit = 2 << get_float_format(dtype).mantissa_bits
    return -limit, limit


def can_carry_tangent(dtype: np.dtype) -> bool:
    """False for integers, and for floats in which small tangents are zero and large ones NaN."""
    return not is_integral(dtype) and get_bit_width(dtype) > 8


def get_compute_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the float dtype in which arithmetic on `dtype` is done."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def allow_64_bits(is_needed: bool = True) -> contextlib.AbstractContextManager[None]:
    """Makes 64-bit dtypes available within a `with` block, even in a 32-bit program."""
    context: contextlib.AbstractContextManager[None] = jax.enable_x64(
        jax.enable_x64.value or is_needed
    )
    return context
