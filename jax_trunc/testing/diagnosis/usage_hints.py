"""Detects mismatches that come from the arguments of `verify` rather than from the kernel."""

from collections.abc import Iterator

import numpy as np

from ..arrays import Array, FlatArray
from ..comparison import ZERO_SIGN, Fault, Report
from ..kernel_spec import KernelSpec

_SAMPLE_BYTES = 2**16  # a usage error affects the whole file, so its start suffices
# A usage error makes most elements mismatch, except integers and large values, which round to
# themselves in any order and dtype.
_MIN_MISMATCH_RATE = 0.1
# Misread data matches partly by chance, so another reading must be several times better.
_MIN_IMPROVEMENT = 4


@np.errstate(all="ignore")
def generate_hints(
    spec: KernelSpec, inputs: FlatArray, outputs: FlatArray, report: Report, *, is_raw: bool
) -> Iterator[str]:
    """Yields suggestions. `is_raw` means that neither file records its dtype."""
    if ZERO_SIGN in report.kinds and spec.target is None:
        yield "Ascend targets return +0 where C returns -0: pass --target to accept that."
    if spec.to is not None and spec.to == spec.dtype:
        yield "Ascend's Cast within one dtype rounds to an integer: pass --target to verify that."
    if spec.is_cast:
        return
    length = min(len(inputs), _SAMPLE_BYTES // spec.dtype.itemsize)
    x, actual = inputs[:length], outputs[:length]
    mismatch_rate = len(spec.find_mismatches(x, actual)) / length

    def has_lower_mismatch_rate(dtype: np.dtype, x: Array, actual: Array) -> bool:
        usable = slice(x.nbytes // dtype.itemsize * dtype.itemsize)
        x, actual = (each.view(np.uint8)[usable].view(dtype) for each in (x, actual))
        other_spec = KernelSpec(spec.op, dtype, None if dtype == np.float64 else spec.target)
        return _MIN_IMPROVEMENT * len(other_spec.find_mismatches(x, actual)) < mismatch_rate * len(
            x
        )

    if mismatch_rate < _MIN_MISMATCH_RATE or report.fault not in (None, Fault.UNWRITTEN):
        return
    if not np.array_equal(x, actual, equal_nan=True) and has_lower_mismatch_rate(
        x.dtype, actual, x
    ):
        yield "The files look swapped: pass the kernel's input first, then its output."
    elif is_raw:
        for dtype in map(np.dtype, ("float32", "float16", "bfloat16", "float64")):
            if dtype != x.dtype and has_lower_mismatch_rate(dtype, x, actual):
                yield f"--dtype looks incorrect: the files match far better as {dtype}."
                break
