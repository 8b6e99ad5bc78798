"""Classifies the fault that explains all mismatches of an output, block by block."""

import numpy as np

from ...tiling.cores import BLOCK_BYTES
from ..arrays import Array, FlatArray, iter_block_slices, upcast_to_native, view_as_uint
from ..comparison import ZERO_SIGN, Cause, Fault, Report, format_decimal
from ..kernel_spec import KernelSpec
from .fault_models import FaultModel, list_fault_models
from .offsets import find_offsets

# A fault model is tested on this many mismatches first, which rejects most models cheaply.
_SAMPLE_SIZE = 64
# Each model costs a pass over every block. Models that agree on this many mismatches are
# equivalent in practice, so only the best is kept.
_PRUNING_THRESHOLD = 50_000
# Test inputs are shuffled, so the mismatches of an arithmetic fault are rarely adjacent. Unwritten
# output is contiguous, apart from elements that match by chance: up to half, for sign.
_MIN_ADJACENT_FRACTION = 0.6
# With fewer mismatches than this, adjacency is common by chance.
_MIN_ADJACENCY_SAMPLE_SIZE = 4


class FaultClassifier:
    """Keeps the explanations that fit every difference so far."""

    def __init__(self, spec: KernelSpec, inputs: FlatArray, outputs: FlatArray, count: int) -> None:
        self._spec, self._inputs, self._outputs, self._count = spec, inputs, outputs, count
        self._first_index: int | None = None
        self._mismatch_total = 0
        # Each model that predicts every mismatch, and how many other elements it mispredicts.
        self._mismatch_counts: dict[FaultModel, int] = {}
        self._fill_value: Array = np.empty(0)
        self._equals_fill = self._equals_input = self._involves_nan = True
        self._depends_on_index = False

    def add(self, start: int, x: Array, actual: Array, mismatches: Array) -> None:
        """Adds the block at `start`, with the indices of its mismatches."""
        if not len(mismatches):
            return
        if self._first_index is None:
            self._first_index, self._fill_value = start + int(mismatches[0]), actual[mismatches[:1]]
            self._mismatch_counts = dict.fromkeys(list_fault_models(self._spec), 0)
            self._depends_on_index = _depends_on_index(x, actual, mismatches)
        mismatch_inputs, actual_values = x[mismatches], actual[mismatches]
        self._equals_fill &= _has_same_bits(actual_values, self._fill_value)
        self._equals_input &= actual_values.dtype == x.dtype and _has_same_bits(
            actual_values, mismatch_inputs
        )
        if self._involves_nan:
            is_nan = np.isnan(upcast_to_native(mismatch_inputs)) | np.isnan(
                upcast_to_native(actual_values)
            )
            self._involves_nan = bool(is_nan.all())
        self._test_fault_models(x, actual, mismatches)

    def classify(self, report: Report) -> Cause | None:
        """Returns the likeliest cause. Those that predict the most elements take precedence."""
        if set(report.kinds) == {ZERO_SIGN}:
            return Cause(Fault.ZERO_SIGN, "a lost sign of zero")
        nan = Cause(Fault.NAN, "NaN is lost, or is written where a number belongs")
        best = min(self._mismatch_counts, key=self._mismatch_counts.__getitem__, default=None)
        is_lost_nan = self._involves_nan and set(report.kinds) == {"missing NaN"}
        if best and not self._mismatch_counts[best] and not is_lost_nan:
            return best[0]
        if unwritten := self._detect_unwritten_output():
            return unwritten
        if self._involves_nan:
            return nan
        if offsets := find_offsets(self._spec, self._inputs, self._outputs, self._count):
            return Cause(Fault.MISPLACED, _describe_offsets(offsets))
        return best and Cause(best[0].fault, f"{best[0].message}, though not everywhere")

    def _test_fault_models(self, x: Array, actual: Array, mismatches: Array) -> None:
        for model in list(self._mismatch_counts):
            fn, sample = model[1], mismatches[:_SAMPLE_SIZE]
            if _is_unequal(fn(x[sample]), actual[sample]).any():
                del self._mismatch_counts[model]
                continue
            is_mispredicted = _is_unequal(fn(x), actual)
            if is_mispredicted[mismatches].any():
                del self._mismatch_counts[model]
            elif is_mispredicted.any():
                is_mispredicted &= ~self._spec.is_unspecified(x)
                if self._spec.is_cast:  # models keep NaN, which a target may turn into 0
                    is_mispredicted &= ~np.isnan(upcast_to_native(x))
                self._mismatch_counts[model] += int(np.count_nonzero(is_mispredicted))
        self._mismatch_total += len(mismatches)
        if self._mismatch_total > _PRUNING_THRESHOLD and self._mismatch_counts:
            self._mismatch_counts = dict(
                [min(self._mismatch_counts.items(), key=lambda item: item[1])]
            )

    def _detect_unwritten_output(self) -> Cause | None:
        if self._first_index is None or not (self._equals_fill or self._equals_input):
            return None
        evidence = "it still holds the input"
        if not self._equals_input:
            evidence = f"every element is {format_decimal(self._fill_value[0])}"
        # The elements just before the first mismatch may match by chance.
        block = BLOCK_BYTES // self._fill_value.itemsize
        aligned = self._first_index - self._first_index % block
        start = aligned if self._is_unwritten(aligned, self._first_index) else self._first_index
        is_long = self._count - start > 1 or start == aligned
        if is_long and self._is_unwritten(start, self._count):
            message = f"a dropped or unwritten tail from index {start}: {evidence}"
            return Cause(Fault.UNWRITTEN, message)
        if self._depends_on_index:
            return Cause(Fault.UNWRITTEN, f"part of the output is never written: {evidence}")
        return None

    def _is_unwritten(self, start: int, stop: int) -> bool:
        return all(
            _has_same_bits(
                self._outputs[part], self._inputs[part] if self._equals_input else self._fill_value
            )
            for part in iter_block_slices(start, stop)
        )


def _depends_on_index(x: Array, actual: Array, mismatches: Array) -> bool:
    """Whether the mismatches are adjacent, or their inputs yield correct results elsewhere."""
    is_mismatch = np.zeros(len(x), bool)
    is_mismatch[mismatches] = True
    matching_inputs = view_as_uint(x)[~is_mismatch]
    if (
        len(mismatches) > 1
        and np.isin(view_as_uint(x)[mismatches[:_SAMPLE_SIZE]], matching_inputs).any()
    ):
        return True
    adjacent_count = np.count_nonzero(np.diff(mismatches) == 1)
    return bool(
        len(mismatches) >= _MIN_ADJACENCY_SAMPLE_SIZE
        and adjacent_count > _MIN_ADJACENT_FRACTION * len(mismatches)
    )


def _describe_offsets(offsets: list[int]) -> str:
    first = offsets[0]
    where = f"{abs(first):,} elements {'later' if first > 0 else 'earlier'} (offset {first})"
    others = f", or at others of {len(offsets)} offsets in all" if len(offsets) > 1 else ""
    return f"misplaced results: they belong {where}{others}"


def _has_same_bits(values: Array, others: Array) -> bool:
    return bool(np.all(view_as_uint(values) == view_as_uint(others)))


def _is_unequal(values: Array, others: Array) -> Array:
    """By value, with NaN equal to NaN: a model may return either zero."""
    values, others = upcast_to_native(values), upcast_to_native(others)
    return np.asarray((values != others) & ~(np.isnan(values) & np.isnan(others)))
