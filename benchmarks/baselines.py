"""What a user would write in `jax.numpy` instead of jax_trunc's casts."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_trunc


def convert(x: Array, dtype: str) -> Array:
    """To nearest, saturating where `cast` does."""
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.round(x).astype(dtype)
    if jnp.dtype(dtype).itemsize == 1:
        max_finite = float(jnp.finfo(dtype).max)
        x = jnp.clip(x, -max_finite, max_finite)
    return x.astype(dtype)


def convert_round_trip(x: Array, dtype: str) -> Array:
    return convert(x, dtype).astype(x.dtype)


def apply_in_float32(fn: Callable[[Array], Array], x: Array) -> Array:
    return fn(x.astype("float32")).astype(x.dtype)


def stochastic_bfloat16(x: Array, key: Array) -> Array:
    noisy_bits = lax.bitcast_convert_type(x, "uint32") + jax.random.bits(key, x.shape, "uint16")
    return lax.bitcast_convert_type((noisy_bits >> 16).astype("uint16"), "bfloat16")


def quantize(x: Array, step: Array | float, dtype: str = "int8") -> Array:
    """Divided in float32, since a narrow division is both slow and wrong."""
    upcast = x.astype(jnp.promote_types("float32", x.dtype) if x.itemsize > 1 else "float32")
    info = jnp.iinfo(dtype)
    return jnp.clip(jnp.round(upcast / step), info.min, info.max).astype(dtype)


def library_quantize(x: Array, step: Array | float, dtype: str = "int8") -> Array:
    return jax_trunc.quantize(x, step, dtype=dtype, rounding="round")


def fake_quantize(x: Array, step: Array) -> Array:
    quotient = jnp.clip(x.astype("float32") / step, -128, 127)
    return ((quotient + lax.stop_gradient(jnp.round(quotient) - quotient)) * step).astype(x.dtype)


def library_fake_quantize(x: Array, step: Array) -> Array:
    return jax_trunc.fake_quantize(x, step, dtype="int8", rounding="round")
