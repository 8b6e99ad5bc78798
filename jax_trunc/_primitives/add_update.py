"""The primitive of the sum in `apply_updates`. Operands: the parameter and its update."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from ..lowering.indexing import broadcast_like
from ..lowering.quantization.addition import add_update, get_sum_dtype
from . import common
from .common import Tangent


def _add_update_abstract_eval(param: ShapedArray, update: ShapedArray) -> ShapedArray:
    common.check_reduced("apply_updates", param, update)
    result: ShapedArray = param.update(dtype=get_sum_dtype(param.dtype), weak_type=False)
    return result


def _add_update_batch(operands: Sequence[Array]) -> Array:
    param, update = operands
    return common.bind_with_pcast(add_update_p, [param, common.pad_rank(update, param.ndim)])


def _add_update_jvp(primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Tangent]:
    total = add_update_p.bind(*primals)
    terms = [
        broadcast_like(jnp.asarray(dot, total.dtype), total)
        for dot in tangents
        if not isinstance(dot, ad.Zero) and jnp.issubdtype(total.dtype, jnp.inexact)
    ]
    return total, sum(terms[1:], terms[0]) if terms else common.make_zero_tangent(total)


add_update_p = common.define_primitive(
    "add_update",
    abstract_eval=_add_update_abstract_eval,
    lower=add_update,
    batch=_add_update_batch,
    jvp=_add_update_jvp,
)
