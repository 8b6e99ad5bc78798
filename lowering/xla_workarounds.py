"""Every workaround for XLA and LLVM, each with its symptom and the JAX releases that show it."""

import functools
import os
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .formats.bits import copy_sign, from_bits, get_magnitude_bits, get_sign_bit, to_bits
from .formats.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, get_bit_width, is_integral
from .formats.float_format import FloatFormat, get_float_format

Kernel = Callable[..., Array]
Operands = TypeVar("Operands")
Results = TypeVar("Results")

_STORAGE_DTYPES = (FLOAT64, FLOAT32, FLOAT16, *[BFLOAT16] * (jax.__version_info__ >= (0, 11, 2)))
# Below this many elements XLA never uses a second thread, and may compile a loop as one kernel.
_MIN_PARALLEL_SIZE = 4096
_MIN_UNCACHED_SIZE = 2**18  # a strided loop over fewer elements stays in the cache
# Longer rows are vectorised however the threads divide them.
_MAX_SCALAR_ROW_LENGTH = 16
_MIN_HOISTING_ROW_LENGTH = 128
_MAX_FUSED_REDUCTION_LENGTH = 32
_LANE_COUNT = 8  # of 32 bits, in the vectors that LLVM prefers


def prevent_excess_precision(x: Array) -> Array:
    """Returns `x`, guaranteed to be rounded to its dtype.

    XLA (0.10.2 to 0.12.2) removes a downcast that an upcast follows, and a bare pair of bitcasts
    too. It keeps these two masks, which LLVM then removes. They also keep 0.10.2 from merging two
    constant factors into one, which may be subnormal.
    """
    return from_bits(get_sign_bit(x) | get_magnitude_bits(x), x.dtype)


def prevent_fma_contraction(x: Array) -> Array:
    """Returns `x` through an integer operation that LLVM cannot remove. It changes only one NaN.

    LLVM (0.10.2 to 0.12.2) removes masks. It then contracts a product and the next sum into an FMA,
    or folds an upcast and a downcast into a scalar float16 loop.
    """
    max_nan_bits = ~get_float_format(x.dtype).sign_mask
    return from_bits(jnp.minimum(to_bits(x), max_nan_bits - 1), x.dtype)


def prevent_reciprocal_rewrite(dividend: Array, divisor: Array) -> Array:
    """Returns `dividend / divisor` by a true division.

    XLA (0.10.2 to 0.12.2) would multiply by the reciprocal of a constant or a broadcast, which
    rounds twice. So the divisor depends on the dividend and, since that may be one too, on a NaN
    test of the index. Both are free, as LLVM knows their outcomes.
    """
    dependent_zero = get_sign_bit(dividend) & get_magnitude_bits(dividend)
    divisor = from_bits(to_bits(divisor) | dependent_zero, divisor.dtype)
    shape, sharding = dividend.shape, jax.typeof(dividend).sharding
    for axis in range(dividend.ndim):
        index = lax.broadcasted_iota(FLOAT32, shape, axis, out_sharding=sharding)
        divisor = jnp.where(index != index, 0, divisor)
    # A bitcast is then the only user of the dividend and of the quotient; see `clear_sign_bit`.
    return prevent_excess_precision(prevent_excess_precision(dividend) / divisor)


def prevent_implicit_saturation(x: Array, fmt: FloatFormat) -> Array:
    """Replaces with NaN what overflows when it is rounded to nearest in `fmt`.

    In XLA's Triton fusions (0.12.2), the conversion to `float8_e4m3fn` always saturates.
    """
    half_ulp = 2.0 ** (fmt.max_exponent - fmt.mantissa_bits - 1)
    return jnp.where(clear_sign_bit(x) > fmt.max_finite + half_ulp, np.nan, x)


def clear_sign_bit(x: Array) -> Array:
    """`abs(x)`, computed so that a bitcast is the only user of `x`.

    XLA (0.10.2 to 0.12.2) does not fuse an expensive producer, such as a division, with two users.
    """
    return from_bits(get_magnitude_bits(x), x.dtype)


def select_bits(mask: Array, on_true: Array, on_false: Array) -> Array:
    """Preserves NaN payloads, which XLA's select (0.10.2 to 0.12.2) loses in narrow floats."""
    return from_bits(lax.select(mask, to_bits(on_true), to_bits(on_false)), on_true.dtype)


def make_non_constant_nan(x: Array) -> Array:
    """Returns NaN with the sign of `x`.

    On 0.10.2, a loop that selects a constant NaN before a constant rounding increment is scalar.
    """
    return copy_sign(jnp.full_like(x, np.nan), x)


def hoist_loop_invariants(terms: tuple[Array, ...], x: Array) -> tuple[Array, ...]:
    """Keeps the arithmetic on small arrays of normal floats out of the loop over `x`.

    XLA (0.10.2 to 0.12.2) fuses it in, and LLVM then repeats it for each element if it varies along
    the rows. A barrier prevents that only on the newer releases; a division does on all.
    """
    shape = terms[0].shape
    is_hoisted = not shape or (shape[-1] == 1 and _is_long_row(x.shape[-1]))
    if is_hoisted or shape == x.shape:
        return terms
    ones = lax.optimization_barrier(jnp.ones_like(terms[0]))
    return tuple(term / ones for term in terms)


def prevent_loop_hoisting(operands: Operands, index: Array) -> Operands:
    """Makes arrays depend on the index of a loop.

    XLA (0.10.2 to 0.12.2) would move their upcast out of the loop, and so store a float32 copy.
    """
    tied: Operands = lax.optimization_barrier((operands, index))[0]
    return tied


def to_storage_dtype(x: Array) -> Array:
    """Returns `x` in a dtype that XLA slices and concatenates without conversion.

    For each such operation XLA upcasts a whole array of 8- or 4-bit floats, which would make the
    split loop quadratic. Before 0.11.2 it did so for bfloat16 too.
    """
    return x if x.dtype in _STORAGE_DTYPES else to_bits(x)


def from_storage_dtype(x: Array, dtype: np.dtype) -> Array:
    return x if x.dtype == dtype else from_bits(x, dtype)


def reencode_float4(x: Array) -> Array:
    """Rebuilds the encoding of a small array of 4-bit floats from its values.

    XLA:CPU (0.10.2 to 0.11.2) compiles a small loop as one kernel, in which a bitcast of such an
    array fails in LLVM with "Invalid bitcast".
    """
    is_small = jax.export.is_symbolic_dim(x.size) or x.size < _MIN_PARALLEL_SIZE
    if x.dtype != jnp.float4_e2m1fn or not is_small or jax.__version_info__ >= (0, 12, 2):
        return x
    value = lax.optimization_barrier(x).astype(FLOAT32)
    doubled = (2 * jnp.abs(value)).astype(jnp.int32)  # 0, 1, 2, 3, 4, 6, 8 or 12
    code = jnp.minimum(doubled, jnp.minimum(doubled // 2 + 2, doubled // 4 + 4))
    return from_bits(jnp.where(to_bits(value) < 0, code - 8, code), x.dtype)


def check_float6_support(dtype: np.dtype) -> None:
    """Before 0.12.2, XLA rejects float6 arrays or aborts the process."""
    if jax.__version_info__ < (0, 12, 2):
        raise TypeError(
            f"jax {jax.__version__} has no {dtype} arrays; upgrade to jax 0.12.2, or read the "
            "encodings from data"
        )


def unfuse_subbyte_packing(kernel: Kernel, *operands: Array) -> Array:
    """Runs `kernel`, and packs a result of under 8 bits in a separate pass.

    The CPU's packing loop is scalar (0.10.2 to 0.12.2), and so is anything fused into it.
    """
    result = kernel(*operands)
    # Rounding an integer is too little work to justify another pass.
    if get_bit_width(result.dtype) >= 8 or is_integral(operands[0].dtype):
        return result
    return from_bits(lax.optimization_barrier(to_bits(result)), result.dtype)


def peel_last_row(kernel: Kernel, *operands: Array) -> Array:
    """As `unfuse_subbyte_packing`, but computes the last of an odd number of short rows separately.

    When XLA:CPU (0.10.2 to 0.12.2) divides such an array between two threads, it checks bounds on
    every element and runs up to fifteen times slower. The concatenation costs one more array.
    """
    x = operands[0]
    unit_axes = [axis for axis, length in enumerate(x.shape) if length == 1]

    def slice_rows(operand: Array, rows: slice) -> Array:
        aligned = lax.expand_dims(to_storage_dtype(operand), range(x.ndim - operand.ndim))
        values = lax.squeeze(aligned, unit_axes)
        return from_storage_dtype(values if len(values) == 1 else values[rows], operand.dtype)

    def concatenate_parts(*operands: Array) -> Array:
        parts = [
            kernel(*(slice_rows(operand, rows) for operand in operands))
            for rows in (slice(-1), slice(-1, None))
        ]
        result = lax.concatenate([to_storage_dtype(part) for part in parts], 0)
        return from_storage_dtype(result.reshape(x.shape), parts[0].dtype)

    is_peeled = _has_uneven_thread_partition(x)
    return unfuse_subbyte_packing(concatenate_parts if is_peeled else kernel, *operands)


def combine_nibbles(nibbles: Array) -> Array:
    """Returns a byte for each pair along the last axis, with the earlier in the low nibble.

    XLA:CPU vectorises this sum on every release (0.10.2 to 0.12.2), unlike two strided slices.
    """
    pairs = nibbles.reshape(*nibbles.shape[:-1], nibbles.shape[-1] // 2, 2)
    shifts = 4 * lax.broadcasted_iota(jnp.int32, pairs.shape, pairs.ndim - 1)
    return (pairs << shifts).sum(-1, dtype=jnp.int32)


def map_without_padding(
    kernel: Callable[[int, int], Array], length: int, multiple: int, axis: int
) -> Array:
    """Concatenates `kernel(start, stop)` for the whole multiples in an axis, and for the rest.

    XLA:CPU (0.10.2 to 0.12.2) does not vectorise a loop that pads its input.
    """
    rest = 0 if length == multiple else length % multiple
    if jax.export.is_symbolic_dim(rest) or rest in (0, length):
        return kernel(0, length)
    parts = kernel(0, length - rest), kernel(length - rest, length)
    return from_storage_dtype(
        lax.concatenate(list(map(to_storage_dtype, parts)), axis), parts[0].dtype
    )


def reduce_in_stages(
    reduce: Kernel, reduce_blocks: Kernel, x: Array, axis: int, *, is_cheap: bool
) -> Array:
    """Returns `reduce(x, axis)`. `reduce_blocks(x, length)` reduces blocks along that axis.

    XLA:CPU (0.10.2 to 0.12.2) stores the whole input of a long reduction, instead of fusing it.
    And it takes up to ten times as long over adjacent elements as across the lanes of a vector.
    For a short axis that holds only if `x` is cheap to compute; otherwise the reverse does.
    """
    length, is_innermost = x.shape[axis], axis == x.ndim - 1
    if jax.export.is_symbolic_dim(length):
        return reduce(x, axis)
    vector_count, rest = divmod(length, _LANE_COUNT)
    min_length = _LANE_COUNT if is_cheap else _MAX_FUSED_REDUCTION_LENGTH
    if (
        is_innermost
        and not rest
        and min_length < length <= _LANE_COUNT * _MAX_FUSED_REDUCTION_LENGTH
    ):
        return reduce(reduce(x.reshape(*x.shape[:-1], vector_count, _LANE_COUNT), axis), axis)
    if length <= _MAX_FUSED_REDUCTION_LENGTH:
        return reduce(x, axis)
    uses_lanes = is_innermost and vector_count > _MAX_FUSED_REDUCTION_LENGTH
    stage_length = _MAX_FUSED_REDUCTION_LENGTH * (_LANE_COUNT if uses_lanes else 1)
    return reduce(lax.optimization_barrier(reduce_blocks(x, stage_length)), axis)


def unfuse_producers(kernel: Callable[[Operands], Results], operands: Operands) -> Results:
    """Runs `kernel` in a conditional, whose operands XLA:CPU (0.10.2 to 0.12.2) must store.

    It would fuse a transpose into a reduction, untiled and at up to ten times the cost, even
    through an optimisation barrier.
    """
    x = jax.tree.leaves(operands)[0]
    if jax.export.is_symbolic_dim(x.size) or x.size < _MIN_UNCACHED_SIZE:
        return kernel(operands)
    make_zeros = functools.partial(jax.tree.map, jnp.zeros_like, jax.eval_shape(kernel, operands))
    results: Results = lax.cond(
        lax.optimization_barrier(True), kernel, lambda _: make_zeros(), operands
    )
    return results


def is_odd_length_row(x: Array) -> bool:
    """Whether threads would share the last axis, which is scalar if its length is odd."""
    return x.size == x.shape[-1] and _has_uneven_thread_partition(x)


def get_cpu_count() -> int | None:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def _is_long_row(length: int) -> bool:
    """Whether work that LLVM hoists out of the loop over a row is negligible."""
    return jax.export.is_symbolic_dim(length) or length >= _MIN_HOISTING_ROW_LENGTH


def _has_uneven_thread_partition(x: Array) -> bool:
    # XLA gives a memory-bound loop ceil(sqrt(cpu_count)) threads.
    is_parallel = not jax.export.is_symbolic_dim(x.size) and x.size >= _MIN_PARALLEL_SIZE
    if get_cpu_count() not in (2, 3, 4) or not is_parallel:
        return False
    row_count = next(length for length in x.shape if length > 1)
    return row_count % 2 == 1 and x.size // row_count <= _MAX_SCALAR_ROW_LENGTH
