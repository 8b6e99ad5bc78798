"""Plain arithmetic for steps in the fast range, where no product is subnormal or overflows.

Handling every step exactly doubles the instructions on a CPU. So a kernel is emitted twice, and
the step selects at run time. Both versions return the same bits.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..context import CallContext
from ..formats.dtypes import get_bit_width, get_compute_dtype, get_integer_range
from ..formats.float_format import get_float_format
from ..indexing import broadcast_like
from ..specs import FloatSpec, QuantizationSpec
from ..xla_workarounds import Kernel, clear_sign_bit, select_bits
from .kernels import convert_step
from .operands import Operands
from .prescaling import get_prescale_exponent

_MIN_ELEMENTS_PER_STEP = 32  # below this, testing the steps costs more than it saves


def select_by_step(
    kernel: Kernel,
    context: CallContext,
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
    exact = kernel(context, operands, spec=spec, dtype=dtype)
    is_supported = context.backend.is_xla_cpu and spec.is_bounded and get_bit_width(dtype) > 8
    is_static = not jax.export.is_symbolic_dim(x.size)
    if not (is_supported and is_static and x.size >= _MIN_ELEMENTS_PER_STEP * step.size):
        return exact
    is_fast = is_in_fast_range(spec, convert_step(context, step, get_compute_dtype(dtype)), dtype)
    if not context.is_sharded:
        is_fast = is_fast.all()
    elif step.shape[-1:] not in ((), (1,)):  # the reduction would need a collective
        return exact
    fast_context = context._replace(may_flush=False, may_overflow=False)
    fast = kernel(fast_context, operands, spec=spec, dtype=dtype)
    return select_bits(broadcast_like(is_fast, x), fast, exact)


def is_in_fast_range(spec: QuantizationSpec, step: Array, dtype: np.dtype) -> Array:
    """For a float32 or float64 `step`, bounded codes, and products of `dtype`."""
    if isinstance(spec, FloatSpec):
        max_code = spec.format.max_finite
    else:  # a code and a zero point may be at opposite ends of their dtype
        max_code = 2.0 * get_integer_range(spec.dtype)[1] + 1
    max_product = min(get_float_format(each).max_finite for each in (dtype, step.dtype))
    magnitude, max_step = clear_sign_bit(step), jnp.asarray(max_product / max_code, step.dtype)
    return (magnitude >= 2.0 ** -get_prescale_exponent(step)) & (magnitude < max_step)
