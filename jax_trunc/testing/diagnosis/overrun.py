"""Detects a kernel that ignores its count."""

import numpy as np

from ..arrays import Array, upcast_to_native, view_as_uint
from ..kernel_spec import KernelSpec

# Away from the count, a shorter run of results may be stale data that matches by chance. Even for
# sign, with two non-zero results, a run of this length has probability 2**-32.
_MIN_OVERRUN_LENGTH = 32


def find_overrun_indices(
    spec: KernelSpec, x: Array, actual: Array, *, starts_at_count: bool
) -> Array:
    """Any value is allowed past the count, so only results without another explanation count."""
    is_mismatch = np.zeros(len(x), bool)
    is_mismatch[spec.find_mismatches(x, actual)] = True
    values = upcast_to_native(actual)
    is_evidence = ~is_mismatch & ~spec.is_unspecified(x) & (values != 0) & ~np.isnan(values)
    if spec.to is None:
        is_evidence &= view_as_uint(actual) != view_as_uint(x)
    if is_mismatch.any():
        is_evidence &= values != values[is_mismatch.argmax()]  # the buffer's fill value
    run_index = np.cumsum(is_mismatch)
    is_overrun = np.bincount(run_index, weights=is_evidence) >= _MIN_OVERRUN_LENGTH
    is_overrun[0] |= starts_at_count
    return np.flatnonzero(is_evidence & is_overrun[run_index])
