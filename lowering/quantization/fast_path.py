"""Plain arithmetic for ordinary steps, with which no product is subnormal or overflows.

Handling every step exactly doubles the instructions on a CPU. So a kernel is emitted twice, and
the step selects at run time. Both versions return the same bits.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backends.config import BackendConfig
from ..formats.dtypes import get_bit_width, get_compute_dtype, get_integer_range
from ..formats.float_format import get_float_format
from ..indexing import broadcast_like
from ..specs import FloatSpec, QuantizationSpec
from ..xla_workarounds import (
    Kernel,
    clear_sign_bit,
    prevent_fma_contraction,
    prevent_reciprocal_rewrite,
    select_bits,
)
from .division import divide_prescaled, multiply_by_reciprocal
from .kernels import convert_step
from .operands import Operands
from .prescaling import get_prescale_exponent

_MIN_ELEMENTS_PER_STEP = 32  # below this, testing the steps costs more than it saves


def select_by_step(
    kernel: Kernel,
    backend: BackendConfig,
    operands: Operands,
    *,
    spec: QuantizationSpec,
    dtype: np.dtype,
) -> Array:
    """Runs `fake_quantize` or `dequantize`, on the fast path where the step allows.

    Unlike `lax.cond`, a select fuses with its neighbours. LLVM moves it out of the innermost loop,
    so only one side runs, provided that the predicate is constant along a row.
    """
    x, step = operands.x, operands.step
    assert step is not None
    exact = kernel(backend, operands, spec=spec, dtype=dtype)
    is_supported = (
        spec.is_bounded and get_bit_width(dtype) > 8 and not jax.export.is_symbolic_dim(x.size)
    )
    if not (
        backend.has_fast_path and is_supported and x.size >= _MIN_ELEMENTS_PER_STEP * step.size
    ):
        return exact
    is_ordinary = is_ordinary_step(
        spec, convert_step(backend, step, get_compute_dtype(dtype)), dtype
    )
    if not backend.is_sharded:
        is_ordinary = is_ordinary.all()
    elif step.shape[-1:] not in ((), (1,)):  # the reduction would need a collective
        return exact
    fast = kernel(assume_ordinary_steps(backend), operands, spec=spec, dtype=dtype)
    return select_bits(broadcast_like(is_ordinary, x), fast, exact)


def is_ordinary_step(spec: QuantizationSpec, step: Array, dtype: np.dtype) -> Array:
    """For a float32 or float64 `step`, bounded codes, and products of `dtype`."""
    if isinstance(spec, FloatSpec):
        max_code = spec.format.max_finite
    else:  # a code and a zero point may be at opposite ends of their dtype
        max_code = 2.0 * get_integer_range(spec.dtype)[1] + 1
    max_step = (
        min(get_float_format(dtype).max_finite, get_float_format(step.dtype).max_finite) / max_code
    )
    magnitude = clear_sign_bit(step)
    return (magnitude >= 2.0 ** -get_prescale_exponent(step)) & (
        magnitude < jnp.asarray(max_step, step.dtype)
    )


def assume_ordinary_steps(backend: BackendConfig) -> BackendConfig:
    return backend._replace(
        divide=_divide_directly,
        divide_by_power_of_two=multiply_by_reciprocal,
        multiply=_multiply_directly,
    )


def _divide_directly(backend: BackendConfig, x: Array, step: Array, keeps_extremes: bool) -> Array:
    if keeps_extremes:
        return divide_prescaled(backend, x, step, keeps_extremes)
    (divisor,) = backend.broadcast_terms((step,), x)
    return prevent_reciprocal_rewrite(x, divisor)


def _multiply_directly(
    backend: BackendConfig, code: Array, step: Array, limit: Array, is_exact: bool
) -> Array:
    (factor,) = backend.broadcast_terms((step,), code)
    return prevent_fma_contraction(code * factor)
