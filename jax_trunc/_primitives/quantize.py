"""The primitive of `quantize`. Params: `spec` and `straight_through`."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..lowering.backends import PORTABLE
from ..lowering.context import CallContext
from ..lowering.quantization import kernels
from ..lowering.quantization.operands import Operands
from ..lowering.quantization.prescaling import prescale_step
from ..lowering.specs import QuantizationSpec
from .common import Tangent, make_zero_tangent
from .elementwise import bind_operands, define_elementwise_primitive
from .residuals import residuals_p, upcast_and_broadcast


def _quantize_tangent(
    codes: Array,
    operands: Operands,
    x_dot: Tangent,
    step_dot: Array | None,
    *,
    spec: QuantizationSpec,
    straight_through: bool,
) -> Tangent:
    if not straight_through:
        return make_zero_tangent(codes)
    is_in_range, _ = bind_operands(residuals_p, operands, spec=spec)
    tangent = jnp.where(is_in_range, upcast_and_broadcast(x_dot, operands.x), 0)
    if operands.step is None:
        return tangent.astype(codes.dtype)
    x, step = (upcast_and_broadcast(value, operands.x) for value in (operands.x, operands.step))
    exact_step = kernels.convert_step(
        CallContext(PORTABLE), lax.stop_gradient(operands.step), x.dtype
    )
    prescaled = prescale_step(upcast_and_broadcast(exact_step, x))
    # Arithmetic reads a subnormal step as zero, so that one is taken from its bits.
    divisor = jnp.where(step == 0, prescaled.step, step * prescaled.prescale)
    has_derivative = is_in_range & ((x != 0) | (prescaled.step != 0))
    reciprocal = prescaled.prescale / jnp.where(has_derivative, divisor, np.inf)
    if step_dot is not None:
        tangent -= jnp.where(has_derivative, x, 0) * reciprocal * upcast_and_broadcast(step_dot, x)
    return (tangent * reciprocal).astype(codes.dtype)


quantize_p = define_elementwise_primitive(
    "quantize",
    lambda context, operands, spec, straight_through: kernels.quantize(
        context, operands, spec=spec
    ),
    compute_tangent=_quantize_tangent,
)
