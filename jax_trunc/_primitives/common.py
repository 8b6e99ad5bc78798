"""Definition, batching and lowering, as all primitives share them.

The first operand, `x`, determines the shape and sharding of the results.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import ad, batching, mlir, xla
from jax.typing import ArrayLike

from ..lowering.backends import CPU, CUDA, PORTABLE, ROCM, Backend
from ..lowering.context import CallContext
from ..lowering.formats.dtypes import allow_64_bits, get_bit_width
from ..lowering.indexing import propagate_sharding
from ..lowering.xla_workarounds import reencode_float4

BatchAxes = Sequence[int | None]
Tangent = Array | ad.Zero
Value: TypeAlias = "ir.Value[ir.RankedTensorType]"

_BACKENDS = {None: PORTABLE, "cpu": CPU, "cuda": CUDA, "rocm": ROCM}


def define_primitive(
    name: str,
    *,
    abstract_eval: Callable[..., object],
    lower: Callable[..., object],
    batch: Callable[..., object],
    jvp: Callable[..., tuple[object, object]],
    multiple_results: bool = False,
    is_elementwise: bool = True,
) -> Primitive:
    """Creates a primitive and registers its rules.

    Args:
        lower: lax code that takes a `CallContext`, then the operands and params.
        batch: Takes operands that all have their batch axis first.
        is_elementwise: Whether the result has the shape of `x`, and the other operands broadcast
            to it.
    """
    primitive = Primitive(f"jax_trunc.{name}")
    primitive.multiple_results = multiple_results
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(abstract_eval)
    for platform, backend in _BACKENDS.items():
        rule = functools.partial(_lower_to_mlir, lower, backend, multiple_results)
        # Not inline: a program with many calls then contains each kernel once, and lowers faster.
        mlir.register_lowering(primitive, rule, platform=platform, inline=False)
    batching.fancy_primitive_batchers[primitive] = functools.partial(
        _batch, primitive, batch, is_elementwise
    )
    ad.primitive_jvps[primitive] = jvp
    return primitive


def bind_with_pcast(primitive: Primitive, operands: Sequence[ArrayLike], **params: object) -> Array:
    """Binds operands that, inside `shard_map`, may vary over different mesh axes."""
    varying_axes = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    if any(varying_axes):
        all_varying_axes = frozenset().union(*varying_axes)
        operands = [
            lax.pcast(operand, tuple(all_varying_axes - axes), to="varying")
            for operand, axes in zip(operands, varying_axes, strict=True)
        ]
    result: Array = primitive.bind(*operands, **params)
    return result


def bind_named(
    primitive: Primitive, operands: Mapping[str, Array | None], **params: object
) -> Array:
    """Binds the operands that are not None, and lists them in the param `operand_names`."""
    present = {name: array for name, array in operands.items() if array is not None}
    return bind_with_pcast(primitive, [*present.values()], operand_names=(*present,), **params)


def check_reduced(name: str, *avals: jax.core.ShapedArray) -> None:
    if any(aval.sharding.spec.unreduced or aval.manual_axis_type.unreduced for aval in avals):
        raise ValueError(f"{name} is not linear, so it cannot accept partial sums; reduce x first")


def pad_rank(batched: Array, rank: int) -> Array:
    """Inserts axes after the batch axis, so that `batched` still broadcasts from the right."""
    return lax.expand_dims(batched, range(1, 1 + rank - batched.ndim))


def make_zero_tangent(primal: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(primal).to_tangent_aval())


def _batch(
    primitive: Primitive,
    rule: Callable[..., object],
    is_elementwise: bool,
    axis_data: object,
    operands: Sequence[Array],
    axes: BatchAxes,
    **params: object,
) -> tuple[object, object]:
    if all(axis is None for axis in axes[1:]) and (
        axes[0] is None or (is_elementwise and len(axes) == 1)
    ):
        result, axis = primitive.bind(*operands, **params), axes[0]
    else:
        result, axis = rule(_move_batch_axes_to_front(operands, axes, is_elementwise), **params), 0
    return result, [axis] * len(result) if primitive.multiple_results else axis


def _move_batch_axes_to_front(
    operands: Sequence[Array], axes: BatchAxes, is_elementwise: bool
) -> list[Array]:
    """An operand without a batch axis gets one: of full size for `x`, otherwise of size one."""
    x, *others = operands
    others = [batching.bdim_at_front(*pair, 1) for pair in zip(others, axes[1:], strict=True)]
    if axes[0] is not None:
        return [jnp.moveaxis(x, axes[0], 0), *others]
    batched = next(other for other, axis in zip(others, axes[1:], strict=True) if axis is not None)
    batch_sharding, x_sharding = jax.typeof(batched).sharding, jax.typeof(x).sharding
    mesh = x_sharding.mesh if batch_sharding.mesh.empty else batch_sharding.mesh
    sharding = jax.NamedSharding(mesh, jax.P(batch_sharding.spec[0], *x_sharding.spec))
    x = lax.broadcast(x, batched.shape[:1], out_sharding=sharding)
    return [propagate_sharding(x, pad_rank(batched, x.ndim)) if is_elementwise else x, *others]


def _lower_to_mlir(
    lower: Callable[..., object],
    backend: Backend,
    multiple_results: bool,
    ctx: mlir.LoweringRuleContext,
    x: Value,
    *others: Value,
    **params: object,
) -> Sequence[Value]:
    context = CallContext(backend, is_sharded=not _is_unsharded(ctx))
    # Before 0.12.1, JAX can be switched to the older partitioner, which has no barrier.
    has_shardy = jax.__version_info__ >= (0, 12, 1) or jax.config.jax_use_shardy_partitioner  # type: ignore[attr-defined,unused-ignore]
    if context.is_sharded and has_shardy:
        # On an Auto mesh, the other shardings would compete with that of x for the result.
        backward = sdy.PropagationDirection.BACKWARD
        others = tuple(sdy.propagation_barrier(operand, backward) for operand in others)

    def lower_operands(*operands: Array) -> object:
        # A 64-bit host value may be an operand in a 32-bit program.
        has_64_bits = any(get_bit_width(operand.dtype) == 64 for operand in operands)
        # Tracing is faster without the `jit` that wraps each function of `jax.numpy`.
        with jax.disable_jit(), allow_64_bits(has_64_bits):
            return lower(context, *map(reencode_float4, operands), **params)

    results: Sequence[Value] = mlir.lower_fun(lower_operands, multiple_results)(ctx, x, *others)
    return results


def _is_unsharded(ctx: mlir.LoweringRuleContext) -> bool:
    """False if `x` is or may be sharded. Nothing else is read from the lowering context."""
    x, devices = ctx.avals_in[0], ctx.module_context.axis_context
    assert isinstance(x, jax.core.ShapedArray)
    sharding = x.sharding
    if isinstance(devices, mlir.ShardingContext) and devices.num_devices == 1:
        return not any(sharding.spec)
    return not (sharding.mesh.empty or sharding.mesh.auto_axes or any(sharding.spec))
