"""The primitives of the block-scaled formats.

Their operands are named by the param `operand_names`. Blocks span trailing axes, so `vmap` adds a
leading axis to every operand, and `spec.batch_rank` counts those axes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypedDict, TypeVar, Unpack, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad

from ..lowering.blocks import kernels
from ..lowering.blocks.formats import BlockSpec, Shape
from ..lowering.blocks.packing import get_packed_length
from ..lowering.blocks.scales import BlockScales
from ..lowering.context import CallContext
from ..lowering.formats.dtypes import FLOAT32, can_carry_tangent, get_compute_dtype
from ..lowering.indexing import repeat_blocks
from . import common
from .common import Tangent
from .dequantize import zero_non_finite
from .narrow_tangent import convert_tangent

Result = TypeVar("Result")


class QuantizeParams(TypedDict):
    """The operands are `kernels.Inputs`, and the results the format's other `array_names`."""

    operand_names: tuple[str, ...]
    spec: BlockSpec


class DequantizeParams(TypedDict):
    """The operands are `data`, then those of `BlockScales`. `padding` counts unused nibbles."""

    operand_names: tuple[str, ...]
    spec: BlockSpec
    padding: int
    dtype: np.dtype


def get_unpacked_shape(spec: BlockSpec, data_shape: Shape, padding: int) -> Shape:
    if spec.format.bit_width != 4 or not data_shape:
        return data_shape
    return (*data_shape[:-1], 2 * data_shape[-1] - padding)


def resize_aval(aval: ShapedArray, shape: Shape, dtype: np.dtype) -> ShapedArray:
    """Keeps the sharding of each leading axis whose new length its shards still divide."""

    def is_divisible(dim: int, axes: str | tuple[str, ...] | None) -> bool:
        names = (axes,) if isinstance(axes, str) else axes or ()
        return dim % math.prod(aval.sharding.mesh.shape[name] for name in names) == 0

    pairs = zip(shape, aval.sharding.spec, strict=False)
    spec = jax.P(*(axes if is_divisible(dim, axes) else None for dim, axes in pairs))
    sharding = aval.sharding.update(spec=spec)
    result: ShapedArray = aval.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)
    return result


def _quantize_blocks_abstract_eval(
    x: ShapedArray, *others: ShapedArray, **params: Unpack[QuantizeParams]
) -> list[ShapedArray]:
    common.check_reduced("quantize_blocks", x)
    fmt, scale_shape = params["spec"].format, params["spec"].get_scale_shape(x.shape)
    data_shape = (*x.shape[:-1], get_packed_length(x.shape[-1], fmt.bit_width))
    types = {
        "data": (data_shape, fmt.data_dtype),
        "scales": (scale_shape, fmt.scale_dtype),
        "zero_points": (scale_shape, np.dtype("uint8")),
        "tensor_scale": (x.shape[: params["spec"].batch_rank], FLOAT32),
    }
    return [
        resize_aval(x, *types[name])
        for name in fmt.array_names
        if name not in params["operand_names"]
    ]


def _quantize_blocks_lower(
    context: CallContext, *arrays: Array, **params: Unpack[QuantizeParams]
) -> list[Array]:
    inputs = kernels.Inputs(**dict(zip(params["operand_names"], arrays, strict=True)))
    data, scales = kernels.quantize_blocks(context, params["spec"], inputs)
    is_given = inputs.tensor_scale is not None
    return jax.tree.leaves([data, scales._replace(tensor_scale=None) if is_given else scales])


def _quantize_blocks_jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], **params: Unpack[QuantizeParams]
) -> tuple[list[Array], list[ad.Zero]]:
    results = quantize_blocks_p.bind(*primals, **params)
    return results, list(map(common.make_zero_tangent, results))


def _fake_quantize_blocks_abstract_eval(
    x: ShapedArray, *others: ShapedArray, **params: Unpack[QuantizeParams]
) -> ShapedArray:
    common.check_reduced("fake_quantize_blocks", x)
    params["spec"].get_block_lengths(x.shape)  # raises if x has too few axes
    return x


def _fake_quantize_blocks_lower(
    context: CallContext, *arrays: Array, **params: Unpack[QuantizeParams]
) -> Array:
    inputs = kernels.Inputs(**dict(zip(params["operand_names"], arrays, strict=True)))
    return kernels.fake_quantize_blocks(context, params["spec"], inputs)


def _fake_quantize_blocks_jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], **params: Unpack[QuantizeParams]
) -> tuple[Array, Tangent]:
    return fake_quantize_blocks_p.bind(*primals, **params), tangents[0]


def _dequantize_blocks_abstract_eval(
    data: ShapedArray, *others: ShapedArray, **params: Unpack[DequantizeParams]
) -> ShapedArray:
    shape = get_unpacked_shape(params["spec"], data.shape, params["padding"])
    return resize_aval(data, shape, params["dtype"])


def _dequantize_blocks_lower(
    context: CallContext, data: Array, *others: Array, **params: Unpack[DequantizeParams]
) -> Array:
    scales = BlockScales(**dict(zip(params["operand_names"][1:], others, strict=True)))
    result = _dequantize_blocks_abstract_eval(jax.typeof(data), **params)
    return kernels.dequantize_blocks(context, params["spec"], result, data, scales)


def _dequantize_blocks_jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], **params: Unpack[DequantizeParams]
) -> tuple[Array, Tangent]:
    """The values are linear in the one operand that can have a derivative: the float32 scale."""
    values = dequantize_blocks_p.bind(*primals, **params)
    name = "tensor_scale" if params["spec"].format.has_tensor_scale else "scales"
    index = params["operand_names"].index(name)
    scale, scale_dot = primals[index], tangents[index]
    if isinstance(scale_dot, ad.Zero) or not can_carry_tangent(scale.dtype):
        return values, common.make_zero_tangent(values)
    compute_dtype = get_compute_dtype(params["dtype"])
    unit_primals = [*primals[:index], jnp.ones_like(scale), *primals[index + 1 :]]
    factor = zero_non_finite(
        dequantize_blocks_p.bind(*unit_primals, **{**params, "dtype": compute_dtype})
    )
    if name == "tensor_scale":
        scale_dot = jnp.expand_dims(scale_dot, range(scale.ndim, factor.ndim))
    else:
        lengths = params["spec"].get_block_lengths(factor.shape)
        repeat = functools.partial(repeat_blocks, block_lengths=lengths, shape=factor.shape)
        scale_dot = call_with_auto_axes(repeat, jax.typeof(factor), scale_dot)
    tangent = factor * scale_dot.astype(compute_dtype)
    return values, convert_tangent(tangent, compute_dtype, params["dtype"])


def call_with_auto_axes(
    fn: Callable[..., Result], result_avals: object, *operands: Array
) -> Result:
    """Lets XLA shard the reshapes in `fn`, which Explicit axes reject where blocks cross shards."""
    if not any(any(jax.typeof(operand).sharding.spec) for operand in operands):
        return fn(*operands)
    shardings = jax.tree.map(lambda aval: aval.sharding, result_avals)
    mesh = jax.tree.leaves(shardings)[0].mesh
    auto_fn = jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=shardings)
    return cast(Result, auto_fn(*operands))


def _define_block_primitive(
    name: str,
    abstract_eval: Callable[..., object],
    lower: Callable[..., object],
    jvp: Callable[..., tuple[object, object]],
    *,
    multiple_results: bool = False,
) -> Primitive:
    def lower_with_auto_axes(context: CallContext, *operands: Array, **params: object) -> object:
        result_avals = abstract_eval(*map(jax.typeof, operands), **params)
        kernel = functools.partial(lower, context, **params)
        return call_with_auto_axes(kernel, result_avals, *operands)

    def batch(operands: Sequence[Array], spec: BlockSpec, **params: object) -> object:
        params["spec"] = spec._replace(batch_rank=spec.batch_rank + 1)
        batch_size = operands[0].shape[0]
        operands = [jnp.broadcast_to(each, (batch_size, *each.shape[1:])) for each in operands]
        return common.bind_with_pcast(primitive, operands, **params)

    primitive = common.define_primitive(
        name,
        abstract_eval=abstract_eval,
        lower=lower_with_auto_axes,
        batch=batch,
        jvp=jvp,
        multiple_results=multiple_results,
        is_elementwise=False,
    )
    return primitive


quantize_blocks_p = _define_block_primitive(
    "quantize_blocks",
    _quantize_blocks_abstract_eval,
    _quantize_blocks_lower,
    _quantize_blocks_jvp,
    multiple_results=True,
)
fake_quantize_blocks_p = _define_block_primitive(
    "fake_quantize_blocks",
    _fake_quantize_blocks_abstract_eval,
    _fake_quantize_blocks_lower,
    _fake_quantize_blocks_jvp,
)
dequantize_blocks_p = _define_block_primitive(
    "dequantize_blocks",
    _dequantize_blocks_abstract_eval,
    _dequantize_blocks_lower,
    _dequantize_blocks_jvp,
)
