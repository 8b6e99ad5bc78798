"""The primitive of `dequantize`. Its `x` holds the codes. Params: `spec` and `dtype`."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import ad

from ..lowering.formats.dtypes import can_carry_tangent, get_compute_dtype
from ..lowering.indexing import broadcast_like
from ..lowering.quantization import kernels
from ..lowering.quantization.fast_path import select_by_step
from ..lowering.quantization.operands import Operands
from ..lowering.specs import QuantizationSpec
from .common import Tangent, make_zero_tangent
from .elementwise import bind_operands, define_elementwise_primitive
from .narrow_tangent import convert_tangent


def zero_non_finite(factor: Array) -> Array:
    """A non-finite factor would turn even a zero cotangent into NaN."""
    return jnp.where(jnp.isfinite(factor), factor, 0)


def _dequantize_tangent(
    values: Array,
    operands: Operands,
    codes_dot: Tangent,
    step_dot: Array | None,
    *,
    spec: QuantizationSpec,
    dtype: np.dtype,
) -> Tangent:
    compute_dtype, terms = get_compute_dtype(dtype), []
    if can_carry_tangent(spec.dtype) and not isinstance(codes_dot, ad.Zero):
        terms.append((jnp.asarray(operands.step).astype(compute_dtype), codes_dot))
    if step_dot is not None:
        unit_step = operands._replace(step=jnp.ones((), compute_dtype))
        terms.append(
            (bind_operands(dequantize_p, unit_step, spec=spec, dtype=compute_dtype), step_dot)
        )
    if not terms:
        return make_zero_tangent(values)
    products = [
        broadcast_like(zero_non_finite(factor), values)
        * broadcast_like(jnp.asarray(dot, compute_dtype), values)
        for factor, dot in terms
    ]
    return convert_tangent(sum(products[1:], products[0]), compute_dtype, dtype)


dequantize_p = define_elementwise_primitive(
    "dequantize",
    functools.partial(select_by_step, kernels.dequantize),
    compute_tangent=_dequantize_tangent,
)
