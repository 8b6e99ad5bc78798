"""The kernels of the block-scaled formats: the elementwise kernels, with a step per block."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from ..context import CallContext
from ..conversions import upcast_to_float32
from ..formats.bits import from_bits, to_bits
from ..formats.dtypes import E8M0, FLOAT32, FLOAT64, is_integer
from ..formats.float_format import get_float_format
from ..indexing import repeat_blocks
from ..quantization import kernels
from ..quantization.cast import cast_to_nearest
from ..quantization.fast_path import is_in_fast_range
from ..quantization.operands import Operands
from ..rounding.stochastic import generate_random_bits
from ..specs import FloatSpec
from ..xla_workarounds import (
    from_storage_dtype,
    is_odd_length_row,
    map_without_padding,
    select_bits,
    to_storage_dtype,
    unfuse_producers,
)
from .candidates import list_candidates
from .formats import BlockSpec, ScaleRule, Shape
from .packing import pack_codes, unpack_codes
from .reduction import measure_blocks
from .scales import BlockScales, compute_scales, compute_steps
from .search import search_scales

# The exact kernels hoist up to seven float32 terms per block: over a byte per element below this.
_MIN_HOISTING_BLOCK_SIZE = 32


Results = TypeVar("Results")


class Inputs(NamedTuple):
    x: Array
    tensor_scale: Array | None = None
    key_data: Array | None = None


def _store_inputs(
    kernel: Callable[[CallContext, BlockSpec, Inputs], Results],
) -> Callable[[CallContext, BlockSpec, Inputs], Results]:
    """The choice of the fast path stores them anyway, but only after the blocks are measured."""

    @functools.wraps(kernel)
    def run_kernel(context: CallContext, spec: BlockSpec, inputs: Inputs) -> Results:
        bound = functools.partial(kernel, context, spec)
        return unfuse_producers(bound, inputs) if _is_unsharded_on_cpu(context) else bound(inputs)

    return run_kernel


@_store_inputs
def quantize_blocks(
    context: CallContext, spec: BlockSpec, inputs: Inputs
) -> tuple[Array, BlockScales]:
    """Returns the packed codes and the scales."""
    fmt, shape = spec.format, inputs.x.shape
    merged_spec, inputs = _merge_trailing_axes(context, spec, inputs)
    scales, operands = _prepare_operands(context, merged_spec, inputs)
    is_merged = inputs.x.shape != shape

    def encode(context: CallContext, operands: Operands) -> Array:
        codes = kernels.quantize(context, operands, spec=spec.code_spec)
        if fmt.bit_width < 8:
            return codes if is_merged else pack_codes(codes, fmt.bit_width)
        if context.may_have_nan and not is_integer(fmt.code_dtype):
            # As in the other formats, the codes of a block with a NaN scale are 0.
            is_nan = jnp.isnan(kernels.convert_step(context, scales.scales, FLOAT32))
            return from_bits(
                jnp.where(context.expand(is_nan, codes), 0, to_bits(codes)), codes.dtype
            )
        return codes

    codes_per_byte = 1 if is_merged else 8 // fmt.bit_width
    data = _map_blocks(
        context, merged_spec, encode, operands, inputs.key_data, FLOAT32, codes_per_byte
    )
    if is_merged:  # the bytes are packed along the original last axis
        data = data.reshape(shape)
        data = pack_codes(data, fmt.bit_width) if fmt.bit_width < 8 else data
    scale_shape, zero_points = spec.get_scale_shape(shape), scales.zero_points
    stored = lax.bitcast_convert_type(scales.scales, fmt.scale_dtype).reshape(scale_shape)
    zero_points = None if zero_points is None else zero_points.reshape(scale_shape)
    return data, BlockScales(stored, zero_points, scales.tensor_scale)


@_store_inputs
def fake_quantize_blocks(context: CallContext, spec: BlockSpec, inputs: Inputs) -> Array:
    shape, dtype = inputs.x.shape, inputs.x.dtype
    spec, inputs = _merge_trailing_axes(context, spec, inputs)
    _, operands = _prepare_operands(context, spec, inputs)
    round_trip = functools.partial(kernels.fake_quantize, spec=spec.code_spec, dtype=dtype)
    return _map_blocks(context, spec, round_trip, operands, inputs.key_data, dtype).reshape(shape)


def dequantize_blocks(
    context: CallContext, spec: BlockSpec, result: ShapedArray, data: Array, scales: BlockScales
) -> Array:
    """It has no conditional and stores nothing, so that a gather from its result reads little."""
    fmt, code_spec, shape, dtype = spec.format, spec.code_spec, result.shape, result.dtype
    if isinstance(code_spec, FloatSpec):  # a checkpoint may contain infinite codes
        code_spec = code_spec._replace(saturate=not code_spec.format.has_infinity)
    if fmt.is_mx:
        scales = scales._replace(scales=lax.bitcast_convert_type(scales.scales, jnp.uint8))
    if fmt.bit_width < 8:
        data = unpack_codes(data, fmt.bit_width, shape[-1], is_signed=not fmt.has_zero_points)

    def decode(context: CallContext) -> Array:
        operands = Operands(data, compute_steps(context, scales), scales.zero_points)
        return kernels.dequantize(context, operands, spec=code_spec, dtype=dtype)

    context = _make_block_context(context, spec, shape)._replace(stores_step_terms=False)
    if not _is_unsharded_on_cpu(context):
        return decode(context)
    fast_context = _assume_fast_steps(context)
    is_fast = _are_steps_fast(context, spec, compute_steps(fast_context, scales), dtype)
    return select_bits(is_fast, decode(fast_context), decode(context))


def _is_unsharded_on_cpu(context: CallContext) -> bool:
    """The fast path and the CPU's workarounds would need collectives for a sharded array."""
    return context.backend.is_xla_cpu and not context.is_sharded


def _merge_trailing_axes(
    context: CallContext, spec: BlockSpec, inputs: Inputs
) -> tuple[BlockSpec, Inputs]:
    """Merges the axes after the blocks, such as a convolution's window, into one longer loop."""
    count = len(list(itertools.takewhile(lambda length: length == 1, spec.block_shape[::-1])))
    if count < 2 or not _is_unsharded_on_cpu(context):
        return spec, inputs
    shape = (*inputs.x.shape[:-count], math.prod(inputs.x.shape[-count:]))
    return spec._replace(block_shape=spec.block_shape[: 1 - count]), inputs._replace(
        x=inputs.x.reshape(shape)
    )


def _prepare_operands(
    context: CallContext, spec: BlockSpec, inputs: Inputs
) -> tuple[BlockScales, Operands]:
    backend = context.backend
    x = cast_to_nearest(backend, inputs.x, FLOAT32) if inputs.x.dtype == FLOAT64 else inputs.x
    block_range = measure_blocks(backend, spec, upcast_to_float32(backend, x))
    scales = compute_scales(backend, spec, block_range, inputs.tensor_scale)
    if spec.scale_rule is ScaleRule.MSE:
        candidates = list_candidates(backend, spec, x.shape, block_range, scales)
        scales = search_scales(
            _assume_fast_steps(context), spec, x, block_range, scales, candidates
        )
    steps = compute_steps(context, scales)
    if backend.is_xla_cpu:
        steps = steps if spec.format.is_mx else upcast_to_float32(backend, steps)
        # Any step yields the codes of an all-zero block, and 1 is in the fast range.
        one = get_float_format(E8M0).one_bits if spec.format.is_mx else 1
        steps = select_bits(block_range.amax == 0, jnp.full_like(steps, one), steps)
        steps = lax.optimization_barrier(steps)  # or the test of that range computes them again
    return scales, Operands(x, steps, scales.zero_points)


def _generate_bits(x: Array, key_data: Array) -> Array:
    """Call it within a branch, since XLA would store an operand of `lax.cond`."""
    generate: Callable[[Array, Array], Array] = generate_random_bits
    for _ in key_data.shape[:-1]:  # the batch axes
        generate = jax.vmap(generate)
    return generate(x, key_data)


def _make_block_context(context: CallContext, spec: BlockSpec, shape: Shape) -> CallContext:
    """For a step and zero point that have one element per block."""
    lengths = spec.get_block_lengths(shape)
    return context._replace(
        expand=lambda per_block, x: repeat_blocks(per_block, lengths, shape),
        has_encoded_steps=spec.format.is_mx,
        # These kernels have no instructions to spare for the subnormals of a folded constant.
        may_flush=not context.backend.preserves_subnormals,
    )


def _assume_fast_steps(context: CallContext) -> CallContext:
    """A finite scale also rules out NaN in its block."""
    return context._replace(may_flush=False, may_overflow=False, may_have_nan=False)


def _are_steps_fast(context: CallContext, spec: BlockSpec, steps: Array, dtype: np.dtype) -> Array:
    return is_in_fast_range(
        spec.code_spec, kernels.convert_step(context, steps, FLOAT32), dtype
    ).all()


def _map_blocks(
    context: CallContext,
    spec: BlockSpec,
    kernel: Callable[[CallContext, Operands], Array],
    operands: Operands,
    key_data: Array | None,
    product_dtype: np.dtype,
    column_multiple: int = 1,
) -> Array:
    """Runs an elementwise kernel, separately on the remainder modulo `column_multiple`."""
    x, steps = operands.x, operands.step
    assert steps is not None
    context = _make_block_context(context, spec, x.shape)
    lengths = spec.get_block_lengths(x.shape)
    if _is_unsharded_on_cpu(context) and is_odd_length_row(x):
        column_multiple = 2 * lengths[-1] if 2 * lengths[-1] < x.size else 2

    def run_kernel(context: CallContext, start: int, stop: int) -> Array:
        def expand(per_block: Array, columns: Array) -> Array:
            if stop - start == x.shape[-1]:
                return context.expand(per_block, x)
            first, offset = divmod(start, lengths[-1])
            blocks = per_block[..., first : -(-stop // lengths[-1])]
            shape = (*x.shape[:-1], offset + stop - start)
            return repeat_blocks(blocks, lengths, shape)[..., offset:]

        columns = from_storage_dtype(to_storage_dtype(x)[..., start:stop], x.dtype)
        bits = None if key_data is None else _generate_bits(x, key_data)[..., start:stop]
        return kernel(
            context._replace(expand=expand), operands._replace(x=columns, random_bits=bits)
        )

    def map_columns(run_columns: Callable[[int, int], Array]) -> Array:
        return map_without_padding(run_columns, x.shape[-1], column_multiple, x.ndim - 1)

    if not _is_unsharded_on_cpu(context):
        size = math.prod(lengths)
        is_small = not jax.export.is_symbolic_dim(size) and size < _MIN_HOISTING_BLOCK_SIZE
        return map_columns(
            functools.partial(run_kernel, context._replace(stores_step_terms=not is_small))
        )
    is_fast = _are_steps_fast(context, spec, steps, product_dtype)
    # The exact kernel is rarely needed here, and compiles faster as one loop.
    contexts = _assume_fast_steps(context), context._replace(stores_step_terms=False)

    def run_fast_or_exact(start: int, stop: int) -> Array:
        """Each part has its own conditional: fused into the concatenation, it would be scalar."""
        branches = (functools.partial(run_kernel, each, start, stop) for each in contexts)
        result: Array = lax.cond(is_fast, *branches)
        return result

    return map_columns(run_fast_or_exact)
