"""Verifies a whole output, a block at a time."""

import dataclasses
from collections.abc import Callable, Iterable

import numpy as np

from .arrays import Array, FlatArray, iter_block_slices
from .comparison import PAST_COUNT, Cause, Fault, Report, build_report
from .diagnosis.classifier import FaultClassifier
from .diagnosis.overrun import find_overrun_indices
from .kernel_spec import KernelSpec


@np.errstate(all="ignore")
def verify_output(
    spec: KernelSpec,
    inputs: FlatArray,
    outputs: FlatArray,
    count: int,
    *,
    on_mismatch: Callable[[Array], None] = lambda indices: None,
    on_inputs: Callable[[Array], None] = lambda x: None,
    progress: Callable[[list[slice]], Iterable[slice]] = iter,
) -> Report:
    """Reports on the first `count` outputs, and on any later ones that were rounded nevertheless.

    Args:
        on_mismatch: Receives each block's mismatching indices, in order.
        on_inputs: Receives each block of the first `count` inputs.
        progress: Wraps the iteration over the blocks.
    """
    report, classifier = Report(), FaultClassifier(spec, inputs, outputs, count)
    overrun_count = 0
    for block in progress([*iter_block_slices(0, count), *iter_block_slices(count, len(inputs))]):
        x, actual = inputs[block], outputs[block]
        if block.start < count:
            expected = spec.compute_expected(x)
            mismatches = spec.find_mismatches(x, actual, expected)
            on_inputs(x)
            not_judged = int(np.count_nonzero(spec.is_unspecified(x)))
            part = build_report(mismatches, actual, expected, x)
            report = report.merge_report(dataclasses.replace(part, not_judged=not_judged))
            classifier.add(block.start, x, actual, mismatches)
        else:
            mismatches = find_overrun_indices(spec, x, actual, starts_at_count=block.start == count)
            overrun_count += len(mismatches)
        if len(mismatches):
            on_mismatch(mismatches + block.start)

    if not overrun_count:
        cause = None if report else classifier.classify(report)
    else:
        message = f"the count is ignored: elements from {count:,} on were rounded too"
        cause = Cause(Fault.OVERRUN, message) if report else None
        report = dataclasses.replace(report, kinds=report.kinds | {PAST_COUNT: overrun_count})
    return dataclasses.replace(report, fault=cause.fault, cause=cause.message) if cause else report
