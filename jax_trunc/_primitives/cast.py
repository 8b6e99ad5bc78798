"""The primitive of `cast`. Operands: `x` and optionally `random_bits`. Param: `spec`."""

from jax import Array
from jax.interpreters import ad

from ..lowering.quantization import kernels
from ..lowering.quantization.operands import Operands
from ..lowering.specs import IntegerSpec, QuantizationSpec
from .common import Tangent, make_zero_tangent
from .elementwise import define_elementwise_primitive
from .narrow_tangent import convert_tangent


def _cast_tangent(
    result: Array, operands: Operands, x_dot: Tangent, step_dot: None, *, spec: QuantizationSpec
) -> Tangent:
    if isinstance(spec, IntegerSpec) or not spec.format.is_signed:  # the latter is a scale
        return make_zero_tangent(result)
    return convert_tangent(ad.instantiate_zeros(x_dot), operands.x.dtype, spec.dtype)


cast_p = define_elementwise_primitive("cast", kernels.quantize, compute_tangent=_cast_tangent)
