"""Checks that NumPy and Python values survive their conversion to a JAX dtype."""

import jax
import numpy as np
from jax.typing import ArrayLike

from .dtypes import FLOAT32, FLOAT64, is_integral
from .float_format import get_float_format


def is_lossy_without_x64(x: ArrayLike) -> bool:
    """Whether `x` is a 64-bit host value that JAX would change when it converts it to 32 bits."""
    if isinstance(x, jax.Array) or jax.enable_x64.value:
        return False
    host = np.asarray(x)
    if host.dtype not in (np.float64, np.int64, np.uint64):
        return False
    with np.errstate(all="ignore"):
        return not np.array_equal(host.astype(jax.dtypes.canonicalize_dtype(host.dtype)), host)


@np.errstate(all="ignore")
def downcast_checked(
    name: str,
    values: np.ndarray,
    dtype: np.dtype,
    suggestion: str = "enable jax_enable_x64",
    *,
    allow_underflow: bool = False,
) -> np.ndarray:
    """Converts `values`. A float may round to nearest, but not overflow; integers must be exact."""
    converted = values.astype(dtype)
    if is_integral(dtype) or is_integral(values.dtype):
        is_lost = (converted.astype(values.dtype) != values) | ((converted < 0) != (values < 0))
    else:
        fmt = get_float_format(dtype)
        is_lost = (np.isinf(converted) != np.isinf(values)) | (
            np.isnan(converted) != np.isnan(values)
        )
        is_lost |= (np.abs(values) > fmt.max_finite) & (not fmt.has_nan)  # astype saturates these
        is_lost |= (converted == 0) & (values != 0) & (not allow_underflow)
    if is_lost.any():
        raise ValueError(f"{dtype} cannot represent {name}, {values[is_lost][0]}; {suggestion}")
    return converted


def check_float32_range(name: str, x: ArrayLike, suggestion: str = "enable jax_enable_x64") -> None:
    """Raises if `x` is a float64 host value that overflows float32."""
    if not isinstance(x, jax.Array) and (host := np.asarray(x)).dtype == FLOAT64:
        downcast_checked(name, host, FLOAT32, suggestion, allow_underflow=True)
