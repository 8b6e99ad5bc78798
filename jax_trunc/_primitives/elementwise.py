"""Primitives that apply kernels of `lowering.quantization` to `Operands`.

Their operands are the fields that are not None, which the param `operand_names` lists.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad

from ..lowering.context import CallContext
from ..lowering.quantization.operands import Operands
from ..lowering.specs import QuantizationSpec
from ..lowering.xla_workarounds import Kernel
from .common import Tangent, bind_named, bind_with_pcast, check_reduced, define_primitive, pad_rank

Names = tuple[str, ...]


def bind_operands(primitive: Primitive, operands: Operands, **params: object) -> Array:
    return bind_named(primitive, operands._asdict(), **params)


def _get_result_dtypes(
    x_dtype: np.dtype, spec: QuantizationSpec, dtype: np.dtype | None = None, **params: object
) -> list[np.dtype]:
    return [spec.dtype if dtype is None else dtype]


def define_elementwise_primitive(
    name: str,
    *kernels: Kernel,
    get_dtypes: Callable[..., Sequence[np.dtype]] = _get_result_dtypes,
    keeps_weak_type: bool = False,
    compute_tangent: Callable[..., object],
) -> Primitive:
    """Creates a primitive with one result for each kernel.

    Args:
        kernels: Each takes a `CallContext`, the `Operands` and the params.
        get_dtypes: Takes the dtype of `x` and the params, and returns that of each result.
        compute_tangent: Takes the result, the `Operands`, the tangent of `x`, that of the step
            (None if it is absent or zero) and the params.
    """

    def abstract_eval_rule(*avals: ShapedArray, operand_names: Names, **params: object) -> object:
        check_reduced(name, *avals)
        x = avals[0]
        results = [
            x.update(dtype=dtype, weak_type=keeps_weak_type and x.weak_type and dtype == x.dtype)
            for dtype in get_dtypes(x.dtype, **params)
        ]
        return results if primitive.multiple_results else results[0]

    def lower(
        context: CallContext, *arrays: Array, operand_names: Names, **params: object
    ) -> object:
        def apply(kernel: Kernel, *arrays: Array) -> Array:
            return kernel(context, _name_operands(operand_names, arrays), **params)

        results = [
            context.map_elementwise(functools.partial(apply, kernel), *arrays) for kernel in kernels
        ]
        return results if primitive.multiple_results else results[0]

    def batch(arrays: Sequence[Array], **params: object) -> object:
        return bind_with_pcast(
            primitive, [pad_rank(array, arrays[0].ndim) for array in arrays], **params
        )

    def jvp(
        primals: Sequence[Array],
        tangents: Sequence[Tangent],
        operand_names: Names,
        **params: object,
    ) -> tuple[object, object]:
        result = primitive.bind(*primals, operand_names=operand_names, **params)
        has_step_dot = "step" in operand_names and not isinstance(tangents[1], ad.Zero)
        operands = _name_operands(operand_names, primals)
        step_dot = tangents[1] if has_step_dot else None
        return result, compute_tangent(result, operands, tangents[0], step_dot, **params)

    primitive = define_primitive(
        name,
        abstract_eval=abstract_eval_rule,
        lower=lower,
        batch=batch,
        jvp=jvp,
        multiple_results=len(kernels) > 1,
    )
    return primitive


def _name_operands(operand_names: Names, arrays: Sequence[Array]) -> Operands:
    return Operands(**dict(zip(operand_names, arrays, strict=True)))
