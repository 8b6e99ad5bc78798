"""A linear primitive that raises only if its result is used.

It stands for a tangent that cannot be represented. Dead-code elimination removes it under
`stop_gradient` and in `has_aux`, so those programs raise nothing.
"""

from typing import NoReturn

import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..lowering.formats.dtypes import can_carry_tangent


def _raise_error(*operands: object, dtype: np.dtype) -> NoReturn:
    raise TypeError(
        f"rounding into {dtype} has no usable derivative: JAX gives a tangent the dtype of its "
        "primal, in which small values become zero and large ones NaN. Use fake_cast, which keeps "
        "the dtype of x, or define the derivative with jax.custom_vjp"
    )


def _narrow_tangent_abstract_eval(tangent: ShapedArray, *, dtype: np.dtype) -> ShapedArray:
    result: ShapedArray = tangent.update(dtype=dtype, weak_type=False)
    return result


def _narrow_tangent_transpose(
    cotangent: Array | ad.Zero, tangent: object, *, dtype: np.dtype
) -> list[None]:
    if not isinstance(cotangent, ad.Zero):
        _raise_error(dtype=dtype)
    return [None]


def convert_tangent(tangent: Array, source_dtype: np.dtype, dtype: np.dtype) -> Array:
    """Converts the tangent of a value that is rounded from `source_dtype` into `dtype`."""
    if can_carry_tangent(source_dtype) and not can_carry_tangent(dtype):
        tangent = narrow_tangent_p.bind(tangent, dtype=dtype)
    return tangent.astype(dtype)


narrow_tangent_p = Primitive("jax_trunc.narrow_tangent")
narrow_tangent_p.def_impl(_raise_error)
narrow_tangent_p.def_abstract_eval(_narrow_tangent_abstract_eval)
mlir.register_lowering(narrow_tangent_p, _raise_error)
ad.deflinear2(narrow_tangent_p, _narrow_tangent_transpose)
batching.defvectorized(narrow_tangent_p)
