"""The kernels of the block-scaled formats: the elementwise kernels, with a step per block."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backends.config import BackendConfig
from ..backends.portable import PORTABLE
from ..formats.bits import from_bits, to_bits
from ..formats.conversions import upcast_to_float32
from ..formats.dtypes import E8M0, FLOAT32, FLOAT64
from ..formats.float_format import get_float_format
from ..formats.packing import pack_codes, unpack_codes
from ..indexing import repeat_blocks
from ..quantization import kernels
from ..quantization.cast import cast_to_nearest
from ..quantization.division import divide_natively_in_float64, multiply_by_reciprocal
from ..quantization.fast_path import assume_ordinary_steps, is_ordinary_step
from ..quantization.multiplication import multiply_natively
from ..quantization.operands import Operands
from ..rounding.stochastic import generate_random_bits
from ..specs import FloatSpec
from ..xla_workarounds import from_storage_dtype, select_bits, to_storage_dtype
from .formats import BlockSpec, Shape
from .scales import BlockScales, compute_scales, compute_steps

# The exact kernels hoist up to seven float32 terms per block: over a byte per element below this.
_MIN_HOISTING_BLOCK_SIZE = 32


def quantize_blocks(
    backend: BackendConfig,
    spec: BlockSpec,
    batch_rank: int,
    x: Array,
    tensor_scale: Array | None = None,
    key_data: Array | None = None,
) -> tuple[Array, BlockScales]:
    """Returns the packed codes and the scales. The first `batch_rank` axes index tensors."""
    scales, operands = _prepare_operands(backend, spec, batch_rank, x, tensor_scale)
    code_spec = spec.format.make_code_spec(spec.rounding)

    def encode_columns(backend: BackendConfig, operands: Operands, columns: slice) -> Array:
        def broadcast(per_block: Array, x: Array) -> Array:
            return backend.broadcast(per_block, x)[..., columns]

        x = from_storage_dtype(to_storage_dtype(operands.x)[..., columns], operands.x.dtype)
        random_bits = None if operands.random_bits is None else operands.random_bits[..., columns]
        operands = operands._replace(x=x, random_bits=random_bits)
        codes = kernels.quantize(backend._replace(broadcast=broadcast), operands, spec=code_spec)
        if spec.format.bit_width < 8:
            return pack_codes(codes, spec.format.bit_width)
        if backend.may_have_nan and isinstance(code_spec, FloatSpec):
            # As in the other formats, the codes of a block with a NaN scale are 0.
            is_nan = broadcast(jnp.isnan(kernels.convert_step(backend, scales.scales, FLOAT32)), x)
            return from_bits(jnp.where(is_nan, 0, to_bits(codes)), codes.dtype)
        return codes

    def encode(backend: BackendConfig, operands: Operands) -> Array:
        operands = _add_random_bits(operands, key_data)
        if spec.format.bit_width != 4 or x.shape[-1] % 2 != 1:
            return encode_columns(backend, operands, slice(None))
        # Padding the whole row to an even length would make its loop scalar.
        parts = [encode_columns(backend, operands, part) for part in (slice(-1), slice(-1, None))]
        return jnp.concatenate(parts, -1)

    data = _map_blocks(backend, spec, encode, operands, x.shape, FLOAT32)
    return data, scales._replace(
        scales=lax.bitcast_convert_type(scales.scales, spec.format.scale_dtype)
    )


def fake_quantize_blocks(
    backend: BackendConfig,
    spec: BlockSpec,
    batch_rank: int,
    x: Array,
    tensor_scale: Array | None = None,
    key_data: Array | None = None,
) -> Array:
    _, operands = _prepare_operands(backend, spec, batch_rank, x, tensor_scale)
    code_spec = spec.format.make_code_spec(spec.rounding)

    def round_trip(backend: BackendConfig, operands: Operands) -> Array:
        operands = _add_random_bits(operands, key_data)
        return kernels.fake_quantize(backend, operands, spec=code_spec, dtype=x.dtype)

    return _map_blocks(backend, spec, round_trip, operands, x.shape, x.dtype)


def dequantize_blocks(
    backend: BackendConfig,
    spec: BlockSpec,
    shape: Shape,
    dtype: np.dtype,
    data: Array,
    scales: BlockScales,
) -> Array:
    fmt, code_spec = spec.format, spec.format.make_code_spec(spec.rounding)
    if isinstance(code_spec, FloatSpec):  # a checkpoint may contain infinite codes
        code_spec = code_spec._replace(saturate=not code_spec.format.has_infinity)

    def decode(backend: BackendConfig, operands: Operands) -> Array:
        if fmt.bit_width < 8:
            codes = unpack_codes(
                operands.x, fmt.bit_width, shape[-1], is_signed=not fmt.has_zero_points
            )
            operands = operands._replace(x=codes)
        return kernels.dequantize(backend, operands, spec=code_spec, dtype=dtype)

    if fmt.has_scale_rule:
        scales = scales._replace(scales=lax.bitcast_convert_type(scales.scales, jnp.uint8))
    operands = Operands(data, compute_steps(backend, scales), scales.zero_points)
    return _map_blocks(backend, spec, decode, operands, shape, dtype)


def _prepare_operands(
    backend: BackendConfig,
    spec: BlockSpec,
    batch_rank: int,
    x: Array,
    tensor_scale: Array | None,
) -> tuple[BlockScales, Operands]:
    x = cast_to_nearest(backend, x, FLOAT32) if x.dtype == FLOAT64 else x
    x_float32 = upcast_to_float32(x, backend.native_conversion_dtypes)
    scales, amax_bits = compute_scales(backend, spec, x_float32, tensor_scale, batch_rank)
    steps = compute_steps(backend, scales)
    if backend.has_fast_path:  # any step yields the codes of an all-zero block
        one = get_float_format(E8M0).one_bits if spec.format.has_scale_rule else 1
        steps = select_bits(amax_bits == 0, jnp.full_like(steps, one), steps)
    return scales, Operands(x, steps, scales.zero_points)


def _add_random_bits(operands: Operands, key_data: Array | None) -> Operands:
    """Called within a branch, since XLA would store an operand of `lax.cond`."""
    if key_data is None:
        return operands
    generate: Callable[[Array, Array], Array] = generate_random_bits
    for _ in key_data.shape[:-1]:  # the batch axes
        generate = jax.vmap(generate)
    return operands._replace(random_bits=generate(operands.x, key_data))


def _map_blocks(
    backend: BackendConfig,
    spec: BlockSpec,
    kernel: Callable[[BackendConfig, Operands], Array],
    operands: Operands,
    shape: Shape,
    product_dtype: np.dtype,
) -> Array:
    """Runs an elementwise kernel whose step and zero point have one element per block."""
    lengths = spec.get_block_lengths(shape)
    backend = backend._replace(
        broadcast=lambda per_block, x: repeat_blocks(per_block, lengths, shape),
        has_encoded_steps=spec.format.has_scale_rule,
    )
    if backend.preserves_subnormals:
        backend = backend._replace(
            divide=divide_natively_in_float64,
            divide_by_power_of_two=multiply_by_reciprocal,
            multiply=multiply_natively,
        )
    # A finite scale also rules out NaN in its block.
    fast_backend = assume_ordinary_steps(backend)._replace(may_have_nan=False)
    block_size = math.prod(lengths)
    if not jax.export.is_symbolic_dim(block_size) and block_size < _MIN_HOISTING_BLOCK_SIZE:
        backend = backend._replace(hoist=PORTABLE.hoist)
    if not backend.has_fast_path or backend.is_sharded:  # the predicate would need a collective
        return kernel(backend, operands)
    assert operands.step is not None
    steps = kernels.convert_step(backend, operands.step, FLOAT32)
    is_ordinary = is_ordinary_step(spec.format.make_code_spec(spec.rounding), steps, product_dtype)
    branches = (functools.partial(kernel, each) for each in (fast_backend, backend))
    result: Array = lax.cond(is_ordinary.all(), *branches, operands)
    return result
