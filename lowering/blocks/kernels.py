"""The kernels of the block-scaled formats: the elementwise kernels, with a step per block."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from ..context import CallContext
from ..conversions import upcast_to_float32
from ..formats.bits import from_bits, to_bits
from ..formats.dtypes import E8M0, FLOAT32, FLOAT64
from ..formats.float_format import get_float_format
from ..indexing import repeat_blocks
from ..quantization import kernels
from ..quantization.cast import cast_to_nearest
from ..quantization.fast_path import is_in_fast_range
from ..quantization.operands import Operands
from ..rounding.stochastic import generate_random_bits
from ..specs import FloatSpec
from ..xla_workarounds import from_storage_dtype, map_without_padding, select_bits, to_storage_dtype
from .candidates import list_candidates
from .formats import BlockSpec, ScaleRule, Shape
from .packing import pack_codes, unpack_codes
from .reduction import measure_blocks
from .scales import BlockScales, compute_scales, compute_steps
from .search import search_scales

# The exact kernels hoist up to seven float32 terms per block: over a byte per element below this.
_MIN_HOISTING_BLOCK_SIZE = 32


class Inputs(NamedTuple):
    x: Array
    tensor_scale: Array | None = None
    key_data: Array | None = None


def quantize_blocks(
    context: CallContext, spec: BlockSpec, inputs: Inputs
) -> tuple[Array, BlockScales]:
    """Returns the packed codes and the scales."""
    x, _, key_data = inputs
    scales, operands = _prepare_operands(context, spec, inputs)
    code_spec, bit_width = spec.code_spec, spec.format.bit_width

    def encode_columns(context: CallContext, operands: Operands, start: int, stop: int) -> Array:
        def expand(per_block: Array, x: Array) -> Array:
            return context.expand(per_block, x)[..., start:stop]

        x = from_storage_dtype(to_storage_dtype(operands.x)[..., start:stop], operands.x.dtype)
        bits = None if key_data is None else _generate_bits(operands.x, key_data)[..., start:stop]
        operands = operands._replace(x=x, random_bits=bits)
        codes = kernels.quantize(context._replace(expand=expand), operands, spec=code_spec)
        if bit_width < 8:
            return pack_codes(codes, bit_width)
        if context.may_have_nan and isinstance(code_spec, FloatSpec):
            # As in the other formats, the codes of a block with a NaN scale are 0.
            is_nan = expand(jnp.isnan(kernels.convert_step(context, scales.scales, FLOAT32)), x)
            return from_bits(jnp.where(is_nan, 0, to_bits(codes)), codes.dtype)
        return codes

    def encode(context: CallContext, operands: Operands) -> Array:
        kernel = functools.partial(encode_columns, context, operands)
        return map_without_padding(kernel, x.shape[-1], 8 // bit_width, x.ndim - 1)

    data = _map_blocks(context, spec, encode, operands, x.shape, FLOAT32)
    stored = lax.bitcast_convert_type(scales.scales, spec.format.scale_dtype)
    return data, scales._replace(scales=stored)


def fake_quantize_blocks(context: CallContext, spec: BlockSpec, inputs: Inputs) -> Array:
    x, _, key_data = inputs
    _, operands = _prepare_operands(context, spec, inputs)

    def round_trip(context: CallContext, operands: Operands) -> Array:
        if key_data is not None:
            operands = operands._replace(random_bits=_generate_bits(operands.x, key_data))
        return kernels.fake_quantize(context, operands, spec=spec.code_spec, dtype=x.dtype)

    return _map_blocks(context, spec, round_trip, operands, x.shape, x.dtype)


def dequantize_blocks(
    context: CallContext, spec: BlockSpec, result: ShapedArray, data: Array, scales: BlockScales
) -> Array:
    fmt, code_spec, shape, dtype = spec.format, spec.code_spec, result.shape, result.dtype
    if isinstance(code_spec, FloatSpec):  # a checkpoint may contain infinite codes
        code_spec = code_spec._replace(saturate=not code_spec.format.has_infinity)

    def decode(context: CallContext, operands: Operands) -> Array:
        if fmt.bit_width < 8:
            codes = unpack_codes(data, fmt.bit_width, shape[-1], is_signed=not fmt.has_zero_points)
            operands = operands._replace(x=codes)
        return kernels.dequantize(context, operands, spec=code_spec, dtype=dtype)

    if fmt.is_mx:
        scales = scales._replace(scales=lax.bitcast_convert_type(scales.scales, jnp.uint8))
    operands = Operands(data, compute_steps(context, scales), scales.zero_points)
    return _map_blocks(context, spec, decode, operands, shape, dtype)


def _prepare_operands(
    context: CallContext, spec: BlockSpec, inputs: Inputs
) -> tuple[BlockScales, Operands]:
    backend = context.backend
    x = cast_to_nearest(backend, inputs.x, FLOAT32) if inputs.x.dtype == FLOAT64 else inputs.x
    block_range = measure_blocks(backend, spec, upcast_to_float32(backend, x))
    scales = compute_scales(backend, spec, block_range, inputs.tensor_scale)
    if spec.scale_rule is ScaleRule.MSE:
        candidates = list_candidates(backend, spec, x.shape, block_range, scales)
        scales = search_scales(context, spec, x, block_range, scales, candidates)
    steps = compute_steps(context, scales)
    if backend.is_xla_cpu:  # any step yields the codes of an all-zero block
        one = get_float_format(E8M0).one_bits if spec.format.is_mx else 1
        steps = select_bits(block_range.amax == 0, jnp.full_like(steps, one), steps)
    return scales, Operands(x, steps, scales.zero_points)


def _generate_bits(x: Array, key_data: Array) -> Array:
    """Call it within a branch, since XLA would store an operand of `lax.cond`."""
    generate: Callable[[Array, Array], Array] = generate_random_bits
    for _ in key_data.shape[:-1]:  # the batch axes
        generate = jax.vmap(generate)
    return generate(x, key_data)


def _map_blocks(
    context: CallContext,
    spec: BlockSpec,
    kernel: Callable[[CallContext, Operands], Array],
    operands: Operands,
    shape: Shape,
    product_dtype: np.dtype,
) -> Array:
    """Runs an elementwise kernel whose step and zero point have one element per block."""
    lengths = spec.get_block_lengths(shape)
    block_size = math.prod(lengths)
    context = context._replace(
        expand=lambda per_block, x: repeat_blocks(per_block, lengths, shape),
        has_encoded_steps=spec.format.is_mx,
        # These kernels have no instructions to spare for the subnormals of a folded constant.
        may_flush=not context.backend.preserves_subnormals,
    )
    # A finite scale also rules out NaN in its block.
    fast_context = context._replace(may_flush=False, may_overflow=False, may_have_nan=False)
    if not jax.export.is_symbolic_dim(block_size) and block_size < _MIN_HOISTING_BLOCK_SIZE:
        context = context._replace(stores_step_terms=False)
    if not context.backend.is_xla_cpu or context.is_sharded:  # the predicate needs a collective
        return kernel(context, operands)
    assert operands.step is not None
    steps = kernels.convert_step(context, operands.step, FLOAT32)
    is_fast = is_in_fast_range(spec.code_spec, steps, product_dtype)
    branches = (functools.partial(kernel, each) for each in (fast_context, context))
    result: Array = lax.cond(is_fast.all(), *branches, operands)
    return result
