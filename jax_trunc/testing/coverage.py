"""Counts how much of a dtype some inputs cover."""

import ml_dtypes
import numpy as np

from .arrays import Array, bit_patterns, view_as_uint
from .kernel_spec import KernelSpec


class Coverage:
    """Counts bit patterns up to 16 bits. Above that it counts binades, each sign separately."""

    def __init__(self, spec: KernelSpec) -> None:
        self._spec, self._info = spec, ml_dtypes.finfo(spec.dtype)
        self._counts_patterns = self._info.bits <= 16
        if self._counts_patterns:
            representatives = bit_patterns(spec.dtype)
        else:
            powers = np.ldexp(
                1.0, np.arange(self._info.minexp - self._info.nmant, self._info.maxexp)
            )
            representatives = np.concatenate([powers, -powers]).astype(spec.dtype)
        self._total = len(representatives)
        # Unspecified inputs are not verified, so they never count.
        self._is_missing = np.zeros(2**16, bool)
        self._is_missing[self._classify(representatives[~spec.is_unspecified(representatives)])] = (
            True
        )
        self._specified_count = int(self._is_missing.sum())

    def add(self, x: Array) -> None:
        if self._is_missing.any():
            classes = self._classify(x)
            self._is_missing[classes[self._is_missing.take(classes)]] = False

    def to_fields(self) -> dict[str, object]:
        """The keys are a stored format."""
        covered = self._specified_count - int(self._is_missing.sum())
        unit = "patterns" if self._counts_patterns else "binades"
        return {"unit": unit, "covered": covered, "total": self._total}

    def __str__(self) -> str:
        unit = "bit patterns" if self._counts_patterns else "signed binades"
        counts = "{covered:,} of {total:,}".format_map(self.to_fields())
        return f"The input covers {counts} {self._spec.dtype} {unit}"

    def _classify(self, x: Array) -> Array:
        """Returns the pattern, or the sign and exponent, as an index below 2**16."""
        if self._counts_patterns:
            return view_as_uint(x)
        classes = (view_as_uint(x) >> self._info.nmant).astype(np.uint16)
        indices = np.flatnonzero((classes & (2**self._info.nexp - 1) == 0) & (x != 0))
        # The subnormal binades follow all the values of the exponent field.
        depths = self._info.minexp - np.frexp(x[indices])[1]
        classes[indices] = 2 ** (self._info.nexp + 1) + 2 * depths + (x[indices] < 0)
        return np.asarray(classes)
