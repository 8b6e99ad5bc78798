"""The specification of a kernel: the accepted results for each input, and unspecified inputs."""

import functools
from collections.abc import Callable

import numpy as np

from ..tiling import TargetLike
from .arrays import Array, upcast_to_native, view_as_uint
from .comparison import find_differing_indices
from .oracle import reference, value_is_unspecified

ArrayFn = Callable[[Array], Array]


class KernelSpec:
    """One operation on one dtype. C's result is always accepted, and so is the target's.

    Attributes:
        to: The dtype whose values the kernel rounds into, or None if it rounds to integers.
        compute_expected: Returns the target's result, or C's if there is no target.
        is_unspecified: Marks the inputs whose value the target leaves unspecified.
    """

    def __init__(
        self,
        op: str,
        dtype: np.dtype,
        target: TargetLike | None = None,
        to: np.dtype | None = None,
        saturate: bool | None = None,
        decimals: int = 0,
    ) -> None:
        compute = functools.partial(reference, op, decimals=decimals)
        compute_on_target = functools.partial(compute, target=target, to=to, saturate=saturate)
        compute_on_target(np.empty(0, dtype))  # raises for an invalid combination
        self.op, self.dtype, self.target, self.decimals = op, dtype, target, decimals
        self.is_cast, self.result_dtype = to is not None, dtype if to is None else to
        rounds_to_integer = target is not None and to is not None and to == dtype
        self.to, self.saturate = (None, None) if rounds_to_integer else (to, saturate)
        self.compute_expected = _build_lookup_table(compute_on_target, dtype)
        self._ieee_reference = _build_lookup_table(
            functools.partial(compute, to=self.to, saturate=self.saturate), dtype
        )
        self.is_unspecified: ArrayFn = functools.partial(np.zeros_like, dtype=bool)
        if target is not None or saturate is False:
            self.is_unspecified = _build_lookup_table(
                lambda x: value_is_unspecified(op, x, target, to, saturate), dtype
            )

    @np.errstate(all="ignore")
    def find_mismatches(self, x: Array, actual: Array, expected: Array | None = None) -> Array:
        """Returns the indices of the mismatching elements of `actual`."""
        candidates = find_differing_indices(
            actual, self.compute_expected(x) if expected is None else expected
        )
        if self.target is None or not len(candidates):
            return np.asarray(candidates[~self.is_unspecified(x[candidates])])
        x, actual = x[candidates], actual[candidates]
        ieee_reference = self._ieee_reference(x)
        is_mismatch = np.zeros(len(x), bool)
        is_mismatch[find_differing_indices(actual, ieee_reference)] = True
        # No target guarantees the -0 of C.
        is_positive_zero = (view_as_uint(actual) == 0) & (upcast_to_native(ieee_reference) == 0)
        return np.asarray(candidates[is_mismatch & ~is_positive_zero & ~self.is_unspecified(x)])

    def to_result_dtype(self, values: Array) -> Array:
        """Converts `values` to the dtype of the results."""
        return np.asarray(values).astype(self.result_dtype)


def _build_lookup_table(fn: ArrayFn, dtype: np.dtype) -> ArrayFn:
    """Up to 16 bits, a look-up table is many times faster than NumPy's arithmetic."""
    if dtype.itemsize > 2:
        return fn
    encodings = np.arange(256**dtype.itemsize, dtype=f"uint{8 * dtype.itemsize}")
    get_table = functools.cache(lambda: fn(encodings.view(dtype)))
    return lambda x: get_table().take(view_as_uint(x))
