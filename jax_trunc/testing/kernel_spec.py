"""The specification of a kernel: the accepted results for each input, and unspecified inputs."""

import functools
from collections.abc import Callable

import ml_dtypes
import numpy as np

from ..tiling import TargetLike
from .arrays import Array, is_integer, upcast_to_native, view_as_uint
from .comparison import find_differing_indices
from .oracle import reference, value_is_unspecified

ArrayFn = Callable[[Array], Array]


class KernelSpec:
    """One operation on one dtype. C's result is always accepted, and so is the target's.

    Attributes:
        to: The dtype whose values the kernel rounds into, or None if it rounds to integers.
        compute_expected: Returns the target's result, or C's if there is no target.
        is_unspecified: Marks the inputs whose value the target leaves unspecified.
        accepts_either_saturation: Whether a target's saturation mode matters, and is not stated.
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
        alternatives = [functools.partial(compute, to=self.to, saturate=self.saturate)]
        is_to_float = self.to is not None and not is_integer(self.to)
        self.accepts_either_saturation = target is not None and is_to_float and saturate is None
        if self.accepts_either_saturation and to != ml_dtypes.float4_e2m1fn:
            alternatives = [
                functools.partial(compute, to=to, saturate=False),
                functools.partial(compute, to=to, saturate=True),
                functools.partial(compute_on_target, saturate=True),  # NaN becomes 0
            ]
        self._alternatives = [_build_lookup_table(fn, dtype) for fn in alternatives]
        self.is_unspecified: ArrayFn = functools.partial(np.zeros_like, dtype=bool)
        if target is not None or saturate is False:
            self.is_unspecified = _build_lookup_table(
                lambda x: value_is_unspecified(op, x, target, to, saturate), dtype
            )

    @np.errstate(all="ignore")
    def is_omitted(self, x: Array) -> Array:
        """Marks the inputs that have no single expected result for `golden` to write."""
        if self.to is None or not self.accepts_either_saturation:
            return self.is_unspecified(x)
        is_in_range = np.abs(upcast_to_native(x)) <= float(ml_dtypes.finfo(self.to).max)
        return np.asarray(self.is_unspecified(x) | ~is_in_range)

    @np.errstate(all="ignore")
    def find_mismatches(self, x: Array, actual: Array, expected: Array | None = None) -> Array:
        """Returns the indices of the mismatching elements of `actual`."""
        candidates = find_differing_indices(
            actual, self.compute_expected(x) if expected is None else expected
        )
        for compute in self._alternatives if self.target is not None and len(candidates) else ():
            alternative, values = compute(x[candidates]), actual[candidates]
            # No target guarantees the -0 of C.
            is_positive_zero = (view_as_uint(values) == 0) & (upcast_to_native(alternative) == 0)
            differing = find_differing_indices(values, alternative)
            candidates = candidates[differing[~is_positive_zero[differing]]]
        return np.asarray(candidates[~self.is_unspecified(x[candidates])])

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
