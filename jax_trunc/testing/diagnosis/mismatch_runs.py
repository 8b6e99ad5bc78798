"""The distribution of an output's mismatches: their runs, their period and a map."""

import numpy as np

from ..arrays import Array

# Fewer consecutive matches than this may occur by chance, and do not end a run.
MIN_RUN_GAP = 32
_MAX_STORED_RUNS = 1000  # bounds the memory, and spans many periods
_MAP_WIDTH = 64  # fits an 80-column terminal
# One period may contain several runs, such as the ends of the full tiles and of a last tile.
_MAX_RUNS_PER_PERIOD = 4
_MIN_PERIOD_COUNT = 3  # two periods would be a single repetition
# The other distances cross a core boundary, or end at an element that matches by chance.
_MIN_PERIODIC_FRACTION = 0.7
_MAX_RELATIVE_JITTER = 1 / 32  # so that a short period is not confused with its neighbours
# Gaps within a run are short, so a few of them are periodic by chance.
_MIN_GAP_COUNT = 17


class MismatchRuns:
    """Receives the mismatching indices in order, and keeps a summary of bounded size.

    Attributes:
        runs: The first runs, each from a mismatch to just past one.
        run_count: How many there are in all.
    """

    def __init__(self, size: int) -> None:
        self.runs: list[range] = []
        self.run_count = 0
        self._last_index = -MIN_RUN_GAP - 1
        self._first_indices: Array = np.empty(0, int)
        cell_count = min(size, _MAP_WIDTH)
        self._cell_edges = np.arange(cell_count + 1) * size // cell_count
        self._cell_mismatch_counts = np.zeros(cell_count, int)

    def add(self, indices: Array) -> None:
        self._cell_mismatch_counts += np.diff(np.searchsorted(indices, self._cell_edges))
        run_starts = np.flatnonzero(np.diff(indices, prepend=self._last_index) > MIN_RUN_GAP)
        stops = indices[np.append(run_starts, len(indices)) - 1] + 1
        extends_last_run = not len(run_starts) or run_starts[0] > 0
        if extends_last_run and self.run_count == len(self.runs):
            self.runs[-1] = range(self.runs[-1].start, stops[0])
        remaining_capacity = _MAX_STORED_RUNS - len(self.runs)
        self.runs += map(range, indices[run_starts[:remaining_capacity]], stops[1:])
        self.run_count += len(run_starts)
        self._last_index = indices[-1]
        if not len(self._first_indices):
            self._first_indices = indices[:_MAX_STORED_RUNS].copy()

    def find_period(self) -> int | None:
        """Returns the distance at which the first runs, or the gaps within them, mostly repeat."""
        indices = self._first_indices
        contiguous_starts = indices[np.diff(indices, prepend=-2) > 1]
        starts = np.array([run.start for run in self.runs], int)
        return _find_period(starts) or (
            _find_period(contiguous_starts) if len(contiguous_starts) >= _MIN_GAP_COUNT else None
        )

    def format_map(self) -> str:
        """Returns one character per part: `.` for no mismatches, `x` for some, `#` for most."""
        is_mostly_mismatched = 2 * self._cell_mismatch_counts > np.diff(self._cell_edges)
        return "".join(
            np.select([is_mostly_mismatched, self._cell_mismatch_counts > 0], ["#", "x"], ".")
        )


def _find_period(starts: Array) -> int | None:
    for runs_per_period in range(
        1, min(_MAX_RUNS_PER_PERIOD, len(starts) // _MIN_PERIOD_COUNT) + 1
    ):
        distances = starts[runs_per_period:] - starts[:-runs_per_period]
        values, counts = np.unique(distances, return_counts=True)
        modal_distance = int(values[counts.argmax()])
        tolerance = min(MIN_RUN_GAP // 2, int(modal_distance * _MAX_RELATIVE_JITTER))
        if (
            counts.max() > 1
            and np.mean(np.abs(distances - modal_distance) <= tolerance) > _MIN_PERIODIC_FRACTION
        ):
            return modal_distance
    return None
