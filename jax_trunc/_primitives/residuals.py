"""The primitive that returns the residuals for the JVPs of `quantize` and `fake_quantize`.

It has their operands and the param `spec`, and returns the clip mask and the step derivative. XLA
removes whichever is unused.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from ..lowering.formats.dtypes import get_compute_dtype
from ..lowering.indexing import broadcast_like
from ..lowering.quantization import kernels
from .common import Tangent, make_zero_tangent
from .elementwise import define_elementwise_primitive


def upcast_and_broadcast(value: Tangent, x: Array) -> Array:
    """Returns `value` with the shape of `x`, in the dtype in which tangents of `x` are computed."""
    dtype = jax.dtypes.canonicalize_dtype(get_compute_dtype(jax.typeof(x).dtype))
    return broadcast_like(jnp.asarray(ad.instantiate_zeros(value)).astype(dtype), x)


residuals_p = define_elementwise_primitive(
    "quantize_residuals",
    kernels.compute_clip_mask,
    kernels.compute_step_derivative,
    get_dtypes=lambda x_dtype, spec: [jnp.dtype(bool), get_compute_dtype(x_dtype)],
    compute_tangent=lambda results, *_, spec: list(map(make_zero_tangent, results)),
)
