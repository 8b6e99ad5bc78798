"""The primitive of `fake_quantize`. Params: `spec`, and the `dtype` of the result."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..lowering.quantization import kernels
from ..lowering.quantization.fast_path import select_by_step
from ..lowering.quantization.operands import Operands
from ..lowering.specs import QuantizationSpec
from .common import Tangent
from .elementwise import bind_operands, define_elementwise_primitive
from .residuals import residuals_p, upcast_and_broadcast


def _fake_quantize_tangent(
    values: Array,
    operands: Operands,
    x_dot: Tangent,
    step_dot: Array | None,
    *,
    spec: QuantizationSpec,
    dtype: np.dtype,
) -> Array:
    x = operands.x
    is_in_range, step_derivative = bind_operands(residuals_p, operands, spec=spec)
    tangent = jnp.where(is_in_range, upcast_and_broadcast(x_dot, x), 0)
    if step_dot is not None:
        tangent += upcast_and_broadcast(step_derivative, x) * upcast_and_broadcast(step_dot, x)
    return tangent.astype(dtype)


fake_quantize_p = define_elementwise_primitive(
    "fake_quantize",
    functools.partial(select_by_step, kernels.fake_quantize),
    keeps_weak_type=True,
    compute_tangent=_fake_quantize_tangent,
)
