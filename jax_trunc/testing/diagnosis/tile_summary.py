"""Locates an output's mismatches on a kernel's cores and tiles."""

import itertools
import math

import numpy as np

from ...tiling import CoreGroup
from ..arrays import BLOCK_LENGTH, Array, FlatArray, view_as_uint
from ..kernel_spec import KernelSpec
from .mismatch_runs import MIN_RUN_GAP

# A faulty element matches by chance where the faulty value happens to be the expected one. A run of
# matches that is less probable than this contradicts a fault there.
_MIN_PROBABILITY = 1e-9
# The chance rate comes from a sample, so this multiple of it, plus these deviations, is allowed.
_CHANCE_RATE_MARGIN, _STANDARD_DEVIATIONS = 1.5, 4
# A fault in a single element of each tile leaves about this many tiles without a mismatch.
_MAX_UNAFFECTED_TILE_FRACTION = 0.2
_MAX_CORE_RANGES = 4  # more do not fit a line


class TileMismatchSummary:
    """Receives the mismatching indices in order, and describes the affected parts of tiles."""

    def __init__(self, groups: tuple[CoreGroup, CoreGroup], tile_length: int, size: int) -> None:
        lengths = [group.length for group in groups for _ in range(group.cores)]
        self._core_edges = np.minimum(list(itertools.accumulate(lengths, initial=0)), size)
        self._tile_length, self._padding = tile_length, sum(lengths) - size
        self._cores: set[int] = set()
        self._first_index = self._mismatch_count = self._affected_tile_count = 0
        self._spanned_count = 0  # elements from each tile's first mismatch to its last
        self._max_gap = 0  # the longest run of matches within those
        # The minimum and maximum of each measure over the affected tiles.
        self._ranges: dict[str, tuple[int, int]] = {}
        # The latest tile, which the next call may continue. The rows are as in `_add_tiles`.
        self._pending: Array = np.empty((5, 0), int)

    def add(self, indices: Array) -> None:
        self._first_index = self._first_index if self._mismatch_count else int(indices[0])
        self._mismatch_count += len(indices)
        bounds = np.searchsorted(indices, self._core_edges)
        for core in np.flatnonzero(np.diff(bounds)):
            self._cores.add(int(core))
            self._add_core(indices[bounds[core] : bounds[core + 1]], *self._core_edges[core:][:2])

    def describe(self, spec: KernelSpec, inputs: FlatArray, outputs: FlatArray) -> str:
        self._add_tiles(self._pending)
        self._pending = self._pending[:, :0]
        sample = slice(self._first_index, min(self._first_index + BLOCK_LENGTH, len(inputs)))
        part = self._describe_part(_estimate_chance_rate(spec, inputs[sample], outputs[sample]))
        return f"{self._describe_cores()}, {part} {self._describe_tiles()}"

    def _add_core(self, indices: Array, core_start: int, core_stop: int) -> None:
        first_tile, last_tile = (indices[[0, -1]] - core_start) // self._tile_length
        tile_indices = np.arange(first_tile, last_tile + 2)
        edges = np.minimum(core_start + tile_indices * self._tile_length, core_stop)
        bounds = np.searchsorted(indices, edges)
        affected = np.flatnonzero(np.diff(bounds))
        extents = indices[bounds[affected]], indices[bounds[affected + 1] - 1]
        tiles = np.stack([tile_indices[affected], edges[affected], edges[affected + 1], *extents])
        gaps = np.diff(indices, prepend=indices[0]) - 1
        gaps[bounds[affected]] = 0  # these cross a tile boundary
        if self._pending.size and self._pending[1, 0] == tiles[1, 0]:
            gaps[0], tiles[3, 0] = tiles[3, 0] - self._pending[4, 0] - 1, self._pending[3, 0]
        else:
            self._add_tiles(self._pending)
        self._max_gap = max(self._max_gap, int(gaps.max()))
        self._add_tiles(tiles[:, :-1])
        self._pending = tiles[:, -1:]

    def _add_tiles(self, tiles: Array) -> None:
        tile_index, start, stop, first, last = tiles
        self._affected_tile_count += len(start)
        self._spanned_count += int(np.sum(last + 1 - first))
        measures = {
            "tile": tile_index,
            "is_last_tile": np.isin(stop, self._core_edges),
            "leading_matches": first - start,
            "trailing_matches": stop - 1 - last,
            "prefix_length": last + 1 - start,
            "suffix_length": stop - first,
        }
        # A tile that is affected up to its boundary is merely too short for a longer fault.
        measures["inner_prefix_length"] = (last + 1 - start)[stop - 1 - last >= MIN_RUN_GAP]
        # The kernel's last tile may include the padding, in which a fault does not show.
        padded_stop = stop + self._padding * (stop == self._core_edges[-1])
        measures["inner_suffix_length"] = (padded_stop - first)[first - start >= MIN_RUN_GAP]
        for name, values in measures.items():
            if len(values):
                low, high = self._ranges.get(name, (values.min(), values.max()))
                self._ranges[name] = int(min(low, values.min())), int(max(high, values.max()))

    def _describe_cores(self) -> str:
        cores = sorted(self._cores)
        if len(cores) == 1:
            return f"core {cores[0]}"
        groups = itertools.groupby(enumerate(cores), lambda pair: pair[1] - pair[0])
        runs = [[core for _, core in group] for _, group in groups]
        if len(runs) > _MAX_CORE_RANGES:
            return f"{len(cores)} cores from {cores[0]} to {cores[-1]}"
        return "cores " + ", ".join(f"{r[0]} to {r[-1]}" if r[1:] else str(r[0]) for r in runs)

    def _describe_tiles(self) -> str:
        lengths = np.diff(self._core_edges)[sorted(self._cores)]
        tile_count = int(np.sum(-(-lengths // self._tile_length)))
        low, high = self._ranges["tile"]
        if self._affected_tile_count == tile_count:
            return "each tile" if tile_count > 1 else "its one tile"
        if self._ranges["is_last_tile"][0]:
            return "the last tile"
        if self._affected_tile_count == (high + 1 - low) * len(self._cores):
            return f"tile {low}" if low == high else f"tiles {low} to {high}"
        if self._affected_tile_count > (1 - _MAX_UNAFFECTED_TILE_FRACTION) * tile_count:
            return "nearly every tile"
        return f"{self._affected_tile_count:,} of {tile_count:,} tiles"

    def _describe_part(self, chance_rate: float) -> str:
        """Names a range only if chance explains every match in it, in every affected tile."""
        max_chance_run = math.log(_MIN_PROBABILITY, chance_rate) if 0 < chance_rate < 1 else 0
        tolerance = min(max_chance_run, MIN_RUN_GAP - 1)
        expected_matches = chance_rate * self._spanned_count
        max_matches = _CHANCE_RATE_MARGIN * expected_matches + _STANDARD_DEVIATIONS * math.sqrt(
            expected_matches
        )
        if self._max_gap > tolerance or self._spanned_count - self._mismatch_count > max_matches:
            return "here and there in"

        leading, trailing = self._ranges["leading_matches"], self._ranges["trailing_matches"]
        prefix, suffix = self._ranges["prefix_length"][1], self._ranges["suffix_length"][1]
        shortest_prefix = self._ranges.get("inner_prefix_length", (prefix,))[0]
        shortest_suffix = self._ranges.get("inner_suffix_length", (suffix,))[0]
        # In a short tile, a few matching elements are a large part.
        edge_tolerance = min(tolerance, self._tile_length // 8)
        is_at_start, is_at_end = leading[0] <= edge_tolerance, trailing[0] <= edge_tolerance
        if is_at_start and is_at_end and abs(prefix - suffix) <= edge_tolerance:
            return "all of" if max(leading[1], trailing[1]) <= tolerance else "part of"
        if is_at_end and suffix < prefix:
            text = f"the last {_format_count(suffix)} of"
            deviations = (suffix - shortest_suffix, trailing[1])
        elif is_at_start:
            text = f"the first {_format_count(prefix)} of"
            deviations = (leading[1], prefix - shortest_prefix)
        else:
            text = f"elements {leading[0]:,} to {prefix - 1:,} of"
            deviations = leading[1] - leading[0], prefix - shortest_prefix
        return text if max(deviations) <= tolerance else f"part of {text}"


def _estimate_chance_rate(spec: KernelSpec, x: Array, actual: Array) -> float:
    """Returns how often a value like those of the mismatches is the expected one."""
    mismatches = spec.find_mismatches(x, actual)
    if not len(mismatches):  # an overrun, which shows wherever the result is not zero
        return 1 - len(spec.find_mismatches(x, np.zeros_like(actual))) / len(x)
    is_input = (
        x.dtype == actual.dtype and (view_as_uint(x) == view_as_uint(actual))[mismatches].all()
    )
    faulty_values = x if is_input else np.random.default_rng(0).choice(actual[mismatches], len(x))
    return 1 - len(spec.find_mismatches(x, faulty_values)) / len(x)


def _format_count(count: int) -> str:
    return "element" if count == 1 else f"{count:,} elements"
