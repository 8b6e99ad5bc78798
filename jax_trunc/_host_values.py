"""Rounds 64-bit NumPy and Python values in a 32-bit program, before JAX can downcast them.

They all take one route, `apply_in_64_bits`, which yields a 32-bit result.
"""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ._primitives.cast import cast_p
from ._primitives.quantize import quantize_p
from ._primitives.rounding import PRIMITIVES
from .lowering.formats.dtypes import FLOAT32, FLOAT64, allow_64_bits, is_integer
from .lowering.formats.host_arrays import check_float32_range, downcast_checked
from .lowering.specs import FloatSpec, IntegerSpec
from .tiling.operations import Op, RoundingMode


def is_float64_without_x64(x: ArrayLike) -> bool:
    return not jax.enable_x64.value and getattr(x, "dtype", type(x)) in (FLOAT64, float)


def apply_in_64_bits(fn: Callable[..., Array], x: Array | np.ndarray, *operands: object) -> Array:
    """Calls `fn` on all the bits of `x`. Unless an operand is traced, the result is concrete."""
    if x.dtype.itemsize < 8 or isinstance(x, jax.core.Tracer):
        return fn(x, *operands)
    with jax.ensure_compile_time_eval(), allow_64_bits():
        return fn(x, *operands)


@np.errstate(all="ignore")
def check_overflow(result: Array, x: ArrayLike, step: ArrayLike | None = None) -> None:
    """Raises if a float32 `result` saturated or overflowed. If it is traced, `x` is checked."""
    if isinstance(result, jax.core.Tracer):
        return check_float32_range("x", x)
    magnitude, x = np.abs(np.asarray(result)), np.broadcast_to(np.asarray(x), result.shape)
    is_lost = (magnitude >= np.finfo(FLOAT32).max) & np.isfinite(x)
    is_lost &= np.isinf(magnitude) | (magnitude != np.abs(x.astype(FLOAT32)))
    if (is_lost := is_lost & (step is None or np.asarray(step) != 0)).any():
        raise ValueError(
            f"float32 cannot represent the result for {x[is_lost][0]}; enable jax_enable_x64"
        )


def downcast(name: str, values: ArrayLike) -> np.ndarray:
    """Converts to JAX's dtype, to nearest. Raises if that overflows, or changes an integer."""
    values = np.asarray(values)
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    if dtype == values.dtype:
        return values
    return downcast_checked(name, values, dtype, allow_underflow=True)


def round_host_value(op: Op, x: ArrayLike, decimals: int, count: np.integer | None) -> np.ndarray:
    """Returns the 32-bit result of `op`, rounded once. A second `op` leaves it unchanged."""
    x = np.asarray(x)
    with jax.default_device("cpu"):  # an accelerator may only emulate float64
        result = apply_in_64_bits(functools.partial(_bind_rounding, op, decimals), x)
    if result.dtype == FLOAT32 and op is not Op.FRAC:
        check_overflow(result, x)
    narrowed = downcast("the result", result)
    if decimals:
        _check_printed_decimals(np.asarray(result).ravel()[:count], decimals)
    return narrowed


def _bind_rounding(op: Op, decimals: int, x: np.ndarray) -> Array:
    """Where nearest is not the direction of `op`, the primitive narrows the result itself."""
    result: Array
    if decimals or is_integer(x.dtype) or op is Op.SIGN:
        result = PRIMITIVES[op].bind(x, decimals=decimals)
    elif op is Op.FRAC:  # an integer stays one, as targets treat it differently from zero
        fraction = np.asarray(PRIMITIVES[op].bind(x))
        spec = FloatSpec.from_dtype(FLOAT32, RoundingMode.TRUNC, saturate=False)
        result = cast_p.bind(np.where(fraction == 0, x, fraction), operand_names=("x",), spec=spec)
    else:
        codes = IntegerSpec(FLOAT32, RoundingMode(op), bounds=None)
        result = quantize_p.bind(x, operand_names=("x",), spec=codes, straight_through=False)
    return result


def _check_printed_decimals(exact: np.ndarray, decimals: int) -> None:
    # float32 preserves any six significant digits, so only longer results are printed.
    long_results = exact[np.isfinite(exact) & (np.abs(exact) >= 10.0 ** (6 - decimals))]
    printed = long_results.astype(FLOAT32).astype(str)
    if (differs := printed.astype(FLOAT64) != long_results).any():
        raise ValueError(
            f"float32 would turn the result {long_results[differs][0]} into {printed[differs][0]}; "
            "enable jax_enable_x64, or reduce decimals"
        )
