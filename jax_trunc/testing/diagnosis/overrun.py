"""Detects a kernel that ignores its count."""

import numpy as np

from ...tiling.dtype_names import parse_bit_width
from ..arrays import Array, upcast_to_native, view_as_uint
from ..kernel_spec import KernelSpec

# Away from the count, a shorter run of results may be stale data that matches by chance. Even for
# sign, with two non-zero results, a run of this length has probability 2**-32.
_MIN_OVERRUN_LENGTH = 32
_MAX_CHANCE = 1e-4  # of a false overrun that starts at the count
_SAMPLE_LENGTH = 4096  # of the buffer, for the frequency of each value in it


def find_overrun_indices(
    spec: KernelSpec, x: Array, actual: Array, *, starts_at_count: bool
) -> Array:
    """Any value is allowed past the count, so only results without another explanation count."""
    is_evidence, run_index = _find_evidence(spec, x, actual)
    is_overrun = np.bincount(run_index, weights=is_evidence) >= _MIN_OVERRUN_LENGTH
    if starts_at_count and not is_overrun[0]:
        results, buffer = actual[is_evidence & (run_index == 0)], actual[run_index > 0]
        is_overrun[0] = _estimate_chance(results, buffer[:_SAMPLE_LENGTH]) < _MAX_CHANCE
    return np.flatnonzero(is_evidence & is_overrun[run_index])


def count_leading_results(spec: KernelSpec, x: Array, actual: Array) -> int:
    """Returns how many elements at the start look rounded, whether or not by chance."""
    is_evidence, run_index = _find_evidence(spec, x, actual)
    return int(np.count_nonzero(is_evidence[run_index == 0]))


@np.errstate(all="ignore")
def _find_evidence(spec: KernelSpec, x: Array, actual: Array) -> tuple[Array, Array]:
    """Marks the elements that look rounded, and numbers the runs between mismatches."""
    is_mismatch = np.zeros(len(x), bool)
    is_mismatch[spec.find_mismatches(x, actual)] = True
    values = upcast_to_native(actual)
    is_evidence = ~is_mismatch & ~spec.is_unspecified(x) & (values != 0) & ~np.isnan(values)
    if spec.to is None:
        is_evidence &= view_as_uint(actual) != view_as_uint(x)
    if is_mismatch.any():
        is_evidence &= values != values[is_mismatch.argmax()]  # the buffer's fill value
    return is_evidence, np.cumsum(is_mismatch)


def _estimate_chance(results: Array, buffer: Array) -> float:
    """Returns how likely random bits, or values like the rest of the buffer, equal `results`."""
    matches = view_as_uint(results)[:, None] == view_as_uint(buffer)
    frequencies = matches.sum(1) / max(len(buffer), 1)
    return float(np.maximum(frequencies, 2.0 ** -parse_bit_width(results.dtype.name)).prod())
