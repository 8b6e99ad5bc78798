"""Detects mismatches that are the expected results of other indices."""

import math

import numpy as np

from ..arrays import BLOCK_LENGTH, Array, FlatArray, iter_block_slices, upcast_to_native
from ..kernel_spec import KernelSpec

# A match is so long that about one search in two to this power finds one by chance.
_FALSE_MATCH_BITS = 16
# The search stops after reading the input this many times, so that its time stays linear.
_MAX_PASSES = 8
# Every search reads at least a block, so a small input gets this many more: one per core and tile.
_EXTRA_BLOCK_READS = 256
# Nearly constant results would need an unbounded window. This caps it at four times the usual.
_MIN_ENTROPY_BITS = 0.25
# A probe this many windows long separates repeated data, at a small multiple of the cost.
_PROBE_WINDOW_COUNT = 4
# Offsets repeat from tile to tile, with at most one for each slot of two double-buffered queues.
_RECENT_OFFSET_COUNT = 4


def find_offsets(
    spec: KernelSpec, inputs: FlatArray, outputs: FlatArray, count: int
) -> list[int] | None:
    """Returns the offset of each run of mismatches from its source, or None if one has none."""
    search = _OffsetSearch(spec, inputs)
    for block in iter_block_slices(0, count):
        mismatches = spec.find_mismatches(inputs[block], outputs[block]) + block.start
        # A run may cross the block boundary.
        start, stop = max(block.start - search.window, 0), min(block.stop + search.window, count)
        if len(mismatches) and not search.match_offsets(
            _normalize_values(outputs[start:stop]), start, mismatches - start
        ):
            return None
    return list(search.offsets)


class _OffsetSearch:
    def __init__(self, spec: KernelSpec, inputs: FlatArray) -> None:
        self._spec, self._inputs = spec, inputs
        self._remaining_reads = _MAX_PASSES * len(inputs) + _EXTRA_BLOCK_READS * BLOCK_LENGTH
        self.offsets: dict[int, None] = {}
        # The fewer values that results take, as with sign, the longer a match must be.
        _, counts = np.unique(
            self._compute_results(0, min(len(inputs), BLOCK_LENGTH)), return_counts=True
        )
        entropy_bits = -math.log2(np.sum((counts / counts.sum()) ** 2))
        self.window = math.ceil(
            (_FALSE_MATCH_BITS + math.log2(len(inputs))) / max(entropy_bits, _MIN_ENTROPY_BITS)
        )

    def match_offsets(self, actual: Array, start: int, mismatches: Array) -> bool:
        while len(mismatches):
            offset = self._find_offset_at(actual, start, int(mismatches[0]))
            if offset is None:
                return False
            self.offsets[offset] = None
            differs = actual != self._compute_results(start + offset, start + offset + len(actual))
            run_index = np.cumsum(differs)
            is_explained = ~differs & (np.bincount(run_index, ~differs) >= self.window)[run_index]
            mismatches = mismatches[~is_explained[mismatches]]
        return True

    def _find_offset_at(self, actual: Array, start: int, index: int) -> int | None:
        """Returns an offset that fits a window of values that begins, or else ends, at `index`."""
        for first in (index, index + 1 - self.window):
            if 0 <= first <= len(actual) - self.window:
                found = self._find_probe(
                    actual[first : first + _PROBE_WINDOW_COUNT * self.window], start + first
                )
                if found is not None:
                    return found - (start + first)
        return None

    def _find_probe(self, probe: Array, index: int) -> int | None:
        """Returns where the results match the longest prefix of `probe`, of a window or more."""
        for candidate in (index + offset for offset in list(self.offsets)[-_RECENT_OFFSET_COUNT:]):
            if np.array_equal(
                self._compute_results(candidate, candidate + self.window), probe[: self.window]
            ):
                return candidate
        # Faulty offsets point nearby, or to the start of the tensor.
        blocks = iter_block_slices(0, len(self._inputs))
        for block in sorted(blocks, key=lambda b: min(abs(b.start - index), b.start)):
            if self._remaining_reads < 0:
                break
            results = self._compute_results(block.start, block.stop + len(probe))
            found = np.flatnonzero(results[: -len(probe)] == probe[0])
            for step, value in enumerate(probe[1:], 1):
                longer = found[results[found + step] == value]
                if not len(longer) and step >= self.window:
                    break
                found = longer
            if len(found):
                return int(block.start + found[np.abs(found + block.start - index).argmin()])
        return None

    def _compute_results(self, start: int, stop: int) -> Array:
        """Returns the expected results, with NaN, which equals nothing, outside the tensor."""
        self._remaining_reads -= stop - start
        first, last = np.clip([start, stop], 0, len(self._inputs))
        inside = _normalize_values(self._spec.compute_expected(self._inputs[first:last]))
        before = min(max(-start, 0), stop - start)
        return np.pad(inside, (before, stop - start - before - len(inside)), constant_values=np.nan)


def _normalize_values(results: Array) -> Array:
    """Returns floats on which C and the targets agree: they differ only in zeros and NaN."""
    values = upcast_to_native(results)
    return np.where(np.isnan(values), 0.0, values)
