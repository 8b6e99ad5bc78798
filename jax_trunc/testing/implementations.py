"""Runs a user's implementation on a format's bit patterns."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..tiling import TargetLike
from .arrays import bit_patterns
from .comparison import Report
from .inputs import generate_decimal_inputs
from .kernel_spec import KernelSpec
from .torch_interop import is_from_torch, to_numpy, to_numpy_dtype, to_tensor
from .verification import verify_output

_DECIMAL_INPUT_COUNT = 20_000  # the oracle takes about a second for these


def check(
    fn: Callable[..., ArrayLike],
    op: str,
    dtype: DTypeLike,
    *,
    target: TargetLike | None = None,
    to: DTypeLike | None = None,
    saturate: bool | None = None,
    decimals: int = 0,
) -> Report:
    """Compares `fn` with the oracle on `bit_patterns(dtype)`.

    Args:
        fn: A JAX, NumPy or PyTorch function of one flat array. It receives a NumPy array, or a
            tensor if `fn` or `dtype` is PyTorch's own.
        op: trunc, floor, ceil, round, round_away, sign or frac; with `to`, also odd.
        dtype: A float dtype or its name.
        target: Also accepts this target's results, and counts unspecified cases separately.
        to: Verifies `fn` as a `cast` to this dtype, with `op` as its rounding.
        saturate: As in `cast`. For an integer `to`, False keeps the low bits.
        decimals: As in `trunc`. float32 and float64 are then tested around decimals instead.
    """
    needs_tensor = any(is_from_torch(each) for each in (fn, type(dtype)))
    x = bit_patterns(to_numpy_dtype(dtype))
    if decimals and x.itemsize > 2:  # binary boundaries miss the decimal ones
        x = generate_decimal_inputs(x.dtype, decimals, _DECIMAL_INPUT_COUNT)
    spec = KernelSpec(
        op, x.dtype, target, None if to is None else to_numpy_dtype(to), saturate, decimals
    )
    with np.errstate(all="ignore"):
        actual = to_numpy(fn(to_tensor(x.copy()) if needs_tensor else x.copy()))
    if actual.dtype != (expected_dtype := spec.result_dtype):
        hint = " (JAX needs jax_enable_x64 for 64 bits)" if expected_dtype.itemsize == 8 else ""
        raise TypeError(
            f"fn turned {x.dtype} into {actual.dtype}; it must return {expected_dtype}{hint}"
        )
    if actual.shape != x.shape:
        raise ValueError(f"fn turned shape {x.shape} into {actual.shape}; it must keep the shape")
    return verify_output(spec, x, actual, len(x))


def assert_exact(
    fn: Callable[..., ArrayLike],
    op: str,
    dtype: DTypeLike,
    *,
    target: TargetLike | None = None,
    to: DTypeLike | None = None,
    saturate: bool | None = None,
    decimals: int = 0,
) -> None:
    """Runs `check`, and raises `AssertionError` with its report if anything differs."""
    __tracebackhide__ = True
    if not (
        report := check(fn, op, dtype, target=target, to=to, saturate=saturate, decimals=decimals)
    ):
        raise AssertionError(f"not an exact {op} of {to_numpy_dtype(dtype)}: {report}")
