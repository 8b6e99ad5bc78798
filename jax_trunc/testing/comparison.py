"""Compares arrays by their bits, and describes the differences."""

import dataclasses
import enum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..tiling.operations import ReprStrEnum
from .arrays import Array, is_integer, upcast_to_native, view_as_uint
from .torch_interop import to_numpy

MAX_EXAMPLES = 5
ZERO_SIGN = "sign of zero"
KINDS = (ZERO_SIGN, "unexpected NaN", "missing NaN", "off by one", "other value")
PAST_COUNT = "rounded past the count"


class Fault(ReprStrEnum):
    """What the mismatching elements have in common."""

    UNWRITTEN = enum.auto()  # they contain one fill value, or the input
    MISPLACED = enum.auto()  # they are the expected results of other indices
    ROUNDING = enum.auto()  # they follow another mode or tie rule, or a known incorrect formula
    NARROWED = enum.auto()  # they passed through a narrower float or integer
    SATURATION = enum.auto()  # they follow the other saturation mode
    SUBNORMAL = enum.auto()
    ZERO_SIGN = enum.auto()
    NAN = enum.auto()
    OVERRUN = enum.auto()  # they lie past the count, and were rounded nevertheless


class Cause(NamedTuple):
    fault: Fault
    message: str


class Difference(NamedTuple):
    """One mismatching element, at a row-major index. `input` is None where it is not known."""

    at: int
    input: np.generic | None
    expected: np.generic
    actual: np.generic

    def __str__(self) -> str:
        source = "" if self.input is None else f"input {_format_value(self.input)}, "
        outcome = f"expected {_format_value(self.expected)}, got {_format_value(self.actual)}"
        return f"[{self.at}] {source}{outcome}"


@dataclasses.dataclass(frozen=True)
class Report:
    """The outcome of a comparison. It is true when nothing differs.

    Attributes:
        total: The number of elements compared.
        kinds: How many differences there are of each kind that occurs.
        examples: The first few differences.
        not_judged: Elements that the target leaves unspecified. They never count as different.
        cause: The likely cause, when one explains every difference.
        fault: The kind of that cause.
    """

    total: int = 0
    kinds: dict[str, int] = dataclasses.field(default_factory=dict)
    examples: tuple[Difference, ...] = ()
    not_judged: int = 0
    cause: str | None = None
    fault: Fault | None = None

    @property
    def differences(self) -> int:
        return sum(self.kinds.values())

    @property
    def ok(self) -> bool:
        return not self.kinds

    def __bool__(self) -> bool:
        return self.ok

    def merge_report(self, later: "Report") -> "Report":
        """Returns the report on this data followed by the data of `later`."""
        shifted_examples = (each._replace(at=each.at + self.total) for each in later.examples)
        counts = {kind: self.kinds.get(kind, 0) + later.kinds.get(kind, 0) for kind in KINDS}
        return Report(
            total=self.total + later.total,
            kinds={kind: count for kind, count in counts.items() if count},
            examples=(*self.examples, *shifted_examples)[:MAX_EXAMPLES],
            not_judged=self.not_judged + later.not_judged,
        )

    def format_summary(self) -> list[str]:
        lines = [f"{self.differences:,} of {self.total:,} elements differ"]
        lines += [f"  {kind}: {count:,}" for kind, count in self.kinds.items()]
        if self.not_judged:
            lines.append(f"{self.not_judged:,} not verified: the target leaves them unspecified")
        if self.cause:
            lines.append(f"Likely cause: {self.cause}")
        return lines

    def __str__(self) -> str:
        return "\n".join([*self.format_summary(), *map(str, self.examples)])


def compare(actual: ArrayLike, expected: ArrayLike) -> Report:
    """Compares by bits, with any NaN equal to any NaN, and sorts the differences by kind."""
    actual, expected = to_numpy(actual), to_numpy(expected)
    if actual.dtype != expected.dtype:
        raise TypeError(f"actual has dtype {actual.dtype} but expected has {expected.dtype}")
    if actual.shape != expected.shape:
        raise ValueError(f"actual has shape {actual.shape} but expected has {expected.shape}")
    actual, expected = actual.ravel(), expected.ravel()
    return build_report(find_differing_indices(actual, expected), actual, expected)


@np.errstate(all="ignore")
def find_differing_indices(actual: Array, expected: Array) -> Array:
    """Returns the indices at which two flat arrays differ."""
    indices = np.flatnonzero(view_as_uint(actual) != view_as_uint(expected))
    is_nan = np.isnan(actual[indices])
    return indices[~(is_nan & np.isnan(expected[indices]))] if is_nan.any() else indices


@np.errstate(all="ignore")
def build_report(
    mismatches: Array, actual: Array, expected: Array, inputs: Array | None = None
) -> Report:
    actual_values = upcast_to_native(actual[mismatches])
    expected_values = upcast_to_native(expected[mismatches])
    distance = np.maximum(actual_values, expected_values) - np.minimum(
        actual_values, expected_values
    )
    predicates = (
        (actual_values == expected_values) & (not is_integer(actual.dtype)),
        np.isnan(actual_values),
        np.isnan(expected_values),
        distance == 1,
    )
    counts = [int(np.count_nonzero(predicate)) for predicate in predicates]
    counts.append(len(mismatches) - sum(counts))
    return Report(
        total=len(actual),
        kinds={kind: count for kind, count in zip(KINDS, counts, strict=True) if count},
        examples=tuple(
            Difference(int(i), None if inputs is None else inputs[i], expected[i], actual[i])
            for i in mismatches[:MAX_EXAMPLES]
        ),
    )


def _format_value(value: np.generic) -> str:
    return f"{format_decimal(value)} ({format_hex(value)})"


def format_decimal(value: np.generic) -> str:
    # Through float32, or float16's shortest form would show 65504 as 65500.
    is_narrow = value.dtype.itemsize < 4 and "float" in value.dtype.name
    return str(value.astype(np.float32) if is_narrow else value)


def format_hex(value: np.generic) -> str:
    return f"0x{int(view_as_uint(np.asarray(value))):0{2 * value.dtype.itemsize}x}"
