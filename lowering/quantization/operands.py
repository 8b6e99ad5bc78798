"""The front end of `cast` and `quantize`, shared by the primitives and the Pallas API."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ...tiling.operations import RoundingMode
from ..formats.dtypes import (
    ARRAY_FLOAT_DTYPES,
    FLOAT64,
    get_bit_width,
    get_compute_dtype,
    is_integer,
)
from ..formats.host_arrays import downcast_checked
from ..indexing import propagate_sharding
from ..rounding.stochastic import generate_random_bits
from ..specs import FloatSpec, QuantizationSpec


class Operands(NamedTuple):
    """The arrays of one call. `x` has the shape of the result, and the others broadcast to it."""

    x: Array
    step: Array | None = None
    zero_point: Array | None = None
    random_bits: Array | None = None


def canonicalize_step(step: ArrayLike | None, x_dtype: np.dtype) -> ArrayLike | None:
    """Rounds a 64-bit host step to the dtype of the division, before JAX can downcast it."""
    if step is None:
        return None
    if type(step) is float and 1e-44 < step < 1e38 and x_dtype != FLOAT64:
        return np.float32(step)  # the usual case, without the cost of the checks
    if not isinstance(step, Array):
        step = np.asarray(float(step) if type(step) is int else step)
    if step.dtype not in ARRAY_FLOAT_DTYPES and not is_integer(step.dtype):
        raise TypeError(f"step must be a float or an integer, got {step.dtype}; convert step")
    if isinstance(step, Array) or get_bit_width(step.dtype) < 64:
        return step
    suggestion = "x is divided in that dtype, so convert x to float64, with jax_enable_x64"
    return downcast_checked("step", step.astype(FLOAT64), get_compute_dtype(x_dtype), suggestion)


def canonicalize_zero_point(
    zero_point: ArrayLike | None, spec: QuantizationSpec
) -> ArrayLike | None:
    """Checks the dtype, and the values unless they are traced or in other processes."""
    if zero_point is None:
        return None
    if isinstance(spec, FloatSpec):
        raise ValueError(f"{spec.dtype} codes have their own zero; omit zero_point")
    values = zero_point if isinstance(zero_point, Array) else np.asarray(zero_point)
    if not is_integer(values.dtype) and type(zero_point) is not int:
        raise TypeError(f"zero_point must be an integer, got {values.dtype}; round and convert it")
    if isinstance(values, jax.core.Tracer) or not getattr(values, "is_fully_addressable", True):
        return values
    host, (quant_min, quant_max) = np.asarray(values), spec.limits
    for extreme in (int(host.min()), int(host.max())) if host.size else ():
        if not quant_min <= extreme <= quant_max:
            raise ValueError(f"zero_point must lie within the bounds {spec.limits}, got {extreme}")
    if isinstance(values, Array) or get_bit_width(host.dtype) < 64:
        return values
    return host.astype(spec.dtype if is_integer(spec.dtype) else f"int{get_bit_width(spec.dtype)}")


def prepare_operands(
    rounding: RoundingMode,
    x: Array,
    step: Array | None,
    zero_point: Array | None,
    key: Array | None,
) -> Operands:
    """Broadcasts `x` to the shape of the result, and generates its random bits."""
    x, key_data = broadcast_input(x, step=step, zero_point=zero_point), get_key_data(rounding, key)
    random_bits = None if key_data is None else generate_random_bits(x, key_data)
    return Operands(x, step, zero_point, random_bits)


def broadcast_input(x: Array, **operands: Array | None) -> Array:
    for name, operand in operands.items():
        if operand is None:
            continue
        try:
            shape = jnp.broadcast_shapes(x.shape, operand.shape)
        except ValueError:
            raise ValueError(
                f"{name} of shape {operand.shape} does not broadcast against shape {x.shape}; "
                f"reshape {name}, for example with keepdims=True where it is computed"
            ) from None
        if shape != x.shape:
            x = propagate_sharding(jnp.broadcast_to(x, shape), operand)
    return x


def get_key_data(rounding: RoundingMode, key: object) -> Array | None:
    """Returns the words of `key`, which exactly the stochastic mode needs."""
    if rounding is not RoundingMode.STOCHASTIC:
        if key is not None:
            raise ValueError(f"key is only valid with rounding='stochastic', got {rounding=}")
        return None
    if key is None:
        raise ValueError("rounding='stochastic' needs a key, such as key=jax.random.key(0)")
    return canonicalize_key(key)


def canonicalize_key(key: object) -> Array:
    """Returns the uint32 words of one PRNG key."""
    if isinstance(key, Array) and key.dtype == np.uint32 and key.shape == (2,):
        return key  # Mosaic GPU cannot lower the wrapping that key_data would add
    try:
        key_data = jax.random.key_data(cast(Array, key))
    except TypeError as error:
        raise TypeError(f"key must be a JAX PRNG key, such as jax.random.key(0): {error}") from None
    if key_data.ndim != 1:
        raise ValueError(f"key must be one key, got shape {key_data.shape[:-1]}; vmap over keys")
    return key_data
