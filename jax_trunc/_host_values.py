"""Rounds 64-bit NumPy and Python values in a 32-bit program, before JAX can downcast them."""

import contextlib
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ._primitives.cast import cast_p
from ._primitives.quantize import quantize_p
from ._primitives.rounding import PRIMITIVES, check_dst_aval
from ._validation import convert_weak_scalar
from .lowering.formats.dtypes import FLOAT32, FLOAT64, allow_64_bits, is_integer
from .lowering.formats.host_arrays import downcast_checked
from .lowering.indexing import make_prefix_mask
from .lowering.specs import FloatSpec, IntegerSpec
from .tiling.operations import Op, RoundingMode


@contextlib.contextmanager
def _evaluate_in_64_bits() -> Iterator[None]:
    """On the CPU, since an accelerator may only emulate float64."""
    with jax.ensure_compile_time_eval(), jax.default_device("cpu"), allow_64_bits():
        yield


def is_float64_without_x64(x: ArrayLike) -> bool:
    return not jax.enable_x64.value and getattr(x, "dtype", type(x)) in (FLOAT64, float)


def downcast_result(values: ArrayLike) -> np.ndarray:
    """Converts to 32 bits, to nearest. Raises if that overflows, or changes an integer."""
    values = np.asarray(values)
    dtype = np.dtype(f"{values.dtype.kind}4")
    return downcast_checked("the result", values, dtype, allow_underflow=True)


def downcast_codes(codes: ArrayLike) -> np.ndarray:
    codes = np.asarray(codes)
    dtype = jax.dtypes.canonicalize_dtype(codes.dtype)
    return codes if dtype == codes.dtype else downcast_checked("codes", codes, dtype)


def round_before_downcast(op: Op, x: ArrayLike) -> np.ndarray:
    """Returns a 32-bit stand-in for `x`, on which `op` yields the result for `x`, rounded once."""
    x = np.asarray(x)
    with _evaluate_in_64_bits():
        exact = np.asarray(PRIMITIVES[op].bind(x))
        nearest = downcast_result(exact)
        if is_integer(x.dtype) or op is Op.SIGN:
            return nearest
        if op is Op.FRAC:  # an integer stays one, as targets treat it differently from zero
            spec = FloatSpec.from_dtype(FLOAT32, RoundingMode.TRUNC, saturate=False)
            return np.asarray(
                cast_p.bind(np.where(exact == 0, x, exact), operand_names=("x",), spec=spec)
            )
        codes = IntegerSpec(FLOAT32, RoundingMode(op), bounds=None)
        directed = np.asarray(
            quantize_p.bind(x, operand_names=("x",), spec=codes, straight_through=False)
        )
    if (overflows := np.isinf(directed) & np.isfinite(x)).any():
        raise ValueError(f"float32 cannot represent {op}({x[overflows][0]}); enable jax_enable_x64")
    return directed


def round_decimals_before_downcast(
    op: Op, x: ArrayLike, decimals: int, count: ArrayLike | None, dst: ArrayLike | None
) -> Array:
    """The result is converted to nearest, so that it still prints as its decimal.

    It cannot stand in for `x`, since float32 accepts fewer `decimals`.
    """
    with _evaluate_in_64_bits():
        exact = np.asarray(PRIMITIVES[op].bind(np.asarray(x), decimals=decimals))
    rounded = downcast_result(exact)
    _check_printed_decimals(
        exact.ravel()[: count if isinstance(count, np.integer) else None], decimals
    )
    result = jnp.asarray(rounded.item() if type(x) is float else rounded)
    if dst is not None:
        dst = convert_weak_scalar(dst, result.dtype)
        check_dst_aval(jax.typeof(dst), jax.typeof(result))
    if count is None:
        return result
    passthrough = jnp.full_like(result, downcast_result(x) if dst is None else dst)
    return lax.select(make_prefix_mask(result, jnp.asarray(count)), result, passthrough)


def _check_printed_decimals(exact: np.ndarray, decimals: int) -> None:
    # float32 preserves any six significant digits, so only longer results are printed.
    long_results = exact[np.isfinite(exact) & (np.abs(exact) >= 10.0 ** (6 - decimals))]
    printed = long_results.astype(FLOAT32).astype(str)
    if (differs := printed.astype(FLOAT64) != long_results).any():
        raise ValueError(
            f"float32 would turn the result {long_results[differs][0]} into {printed[differs][0]}; "
            "enable jax_enable_x64, or reduce decimals"
        )


def check_float32_range(
    fn: Callable[..., Array], x: ArrayLike, *operands: ArrayLike | None
) -> None:
    """Raises if the float64 result of `fn` overflows float32. If it is traced, `x` is checked."""
    if not any(isinstance(operand, jax.core.Tracer) for operand in operands):
        with _evaluate_in_64_bits():
            x = fn(x, *operands)
    downcast_result(x)
