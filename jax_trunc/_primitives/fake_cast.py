"""The primitive of `fake_cast`, and that of its residual. Operands and params: as for `cast`."""

import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from ..lowering.quantization import fake_cast
from ..lowering.quantization.operands import Operands
from ..lowering.specs import FloatSpec
from .common import Tangent, make_zero_tangent
from .elementwise import bind_operands, define_elementwise_primitive


def _fake_cast_tangent(
    values: Array, operands: Operands, x_dot: Tangent, step_dot: None, *, spec: FloatSpec
) -> Array:
    is_saturated = bind_operands(saturation_mask_p, operands, spec=spec)
    return jnp.where(is_saturated, 0, ad.instantiate_zeros(x_dot))


fake_cast_p = define_elementwise_primitive(
    "fake_cast",
    fake_cast.fake_cast,
    keeps_weak_type=True,
    compute_tangent=_fake_cast_tangent,
)
saturation_mask_p = define_elementwise_primitive(
    "saturation_mask",
    fake_cast.compute_saturation_mask,
    get_dtypes=lambda x_dtype, spec: [jnp.dtype(bool)],
    compute_tangent=lambda mask, *_, spec: make_zero_tangent(mask),
)
