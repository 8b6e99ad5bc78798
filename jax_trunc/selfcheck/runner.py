"""Selects and runs the sweeps of the differential test."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from .. import console
from ..lowering.formats.dtypes import E8M0, FLOAT_DTYPES
from ..testing import Report
from ..testing.arrays import BLOCK_LENGTH, Array
from ..testing.block_oracle import CODE_DTYPES
from ..tiling import Op, find_target
from ..tiling.operations import DETERMINISTIC_MODES, ROUNDING_OPS, RoundingMode
from . import block_sweep, differential
from .differential import Sweep

_THREAD_COUNT = 4  # XLA's compiler takes most of the time, and releases the GIL
# No target, and one target for each chain of casts.
_TARGETS = (None, "ascend310p", "ascend910b", "ascend950")
# Without --to: one result for each way to cast, from the sources that models use.
_CAST_SOURCES = FLOAT_DTYPES[1:4]
_CAST_RESULTS = (
    *map(np.dtype, ("bfloat16", "float16", "float8_e4m3fn", "float4_e2m1fn", "int8", "int32")),
    E8M0,
)
# Besides each format's default: every other rule, and each kind of search.
_SCALE_RULE_CASES = (
    ("mxfp8_e4m3", "floor"),
    ("int4", "amax"),
    ("int8", "signed_max"),
    *((format, "mse") for format in ("mxfp4", "nvfp4", "int4", "uint4")),
)

Key = TypeVar("Key")
Option = TypeVar("Option")
Result = TypeVar("Result")
Forms = dict[tuple[Op, str | None], dict[str, Report]]
Decimals = dict[tuple[Op, int], Report]
Blocks = dict[tuple[str, str], Report]
Casts = dict[tuple[RoundingMode, np.dtype, np.dtype], Report]


class Results(NamedTuple):
    sweeps: list[Sweep]
    forms: Forms
    decimals: Decimals
    casts: Casts
    blocks: Blocks

    def list_reports(self) -> dict[str, Report]:
        """Returns each comparison with the oracle, by a description of its case."""
        return {
            **{f"{sweep.op} of {sweep.dtype}": sweep.against_oracle for sweep in self.sweeps},
            **{
                f"{op} with {form} on {target}": report
                for (op, target), by_form in self.forms.items()
                for form, report in by_form.items()
            },
            **{
                f"{op} to {count} decimals": report for (op, count), report in self.decimals.items()
            },
            **{
                f"{op} of {dtype} to {to}": report for (op, dtype, to), report in self.casts.items()
            },
            **{
                f"{format} with scale_rule={rule}": report
                for (format, rule), report in self.blocks.items()
            },
        }


def run_check(
    names: list[str] | None, destinations: list[np.dtype] | None, *, exhaustive: bool
) -> Results:
    """Tests these operations or roundings, or everything. With `destinations`, only casts."""
    selected = dict.fromkeys(names or [*Op, *DETERMINISTIC_MODES])
    ops = [] if destinations else [Op(name) for name in selected if name in list(Op)]
    roundings = [RoundingMode(name) for name in selected if name in DETERMINISTIC_MODES]
    if destinations and not roundings:
        raise ValueError(f"a cast cannot round by {', '.join(selected)}; omit --to, or change --op")
    return Results(
        sweeps=_run_sweeps(ops, exhaustive=exhaustive),
        forms=_run_forms(ops),
        decimals=_run_decimals([op for op in ops if op in ROUNDING_OPS]),
        casts=_run_casts(roundings, destinations, exhaustive=exhaustive) if roundings else {},
        blocks={} if destinations or names else _run_blocks(),
    )


def _run_sweeps(ops: list[Op], *, exhaustive: bool) -> list[Sweep]:
    cases = [(op, dtype) for dtype in FLOAT_DTYPES for op in ops]
    pairs = _map_in_threads(differential.compile_pair, cases, "Compiling")
    return [
        differential.sweep_op(op, dtype, pair, _iter_blocks(dtype, op, exhaustive=exhaustive))
        for (op, dtype), pair in pairs.items()
    ]


def _run_forms(ops: list[Op]) -> Forms:
    cases = [(op, t) for op in ops for t in _TARGETS if t is None or op in find_target(t, None).ops]
    return _map_in_threads(differential.sweep_call_signatures, cases, "Call forms")


def _run_decimals(ops: list[Op]) -> Decimals:
    return _map_in_threads(differential.sweep_decimals, [(op, 2) for op in ops], "Decimals")


def _run_blocks() -> Blocks:
    cases = [*dict.fromkeys(CODE_DTYPES, "default").items(), *_SCALE_RULE_CASES]
    return _map_in_threads(block_sweep.sweep_block_format, cases, "Block formats")


def _map_in_threads(
    fn: Callable[[Key, Option], Result], cases: list[tuple[Key, Option]], label: str
) -> dict[tuple[Key, Option], Result]:
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        results = console.track_progress(pool.map(lambda case: fn(*case), cases), len(cases), label)
        return dict(zip(cases, results, strict=True))


def _run_casts(
    ops: list[RoundingMode], chosen: list[np.dtype] | None, *, exhaustive: bool
) -> Casts:
    def sweep_source(dtype: np.dtype) -> Casts:
        blocks = _iter_blocks(dtype, "casts", exhaustive=exhaustive and bool(chosen))
        reports = differential.sweep_casts(ops, dtype, chosen or _CAST_RESULTS, blocks)
        return {(op, dtype, to): report for (op, to), report in reports.items()}

    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        by_source = pool.map(sweep_source, FLOAT_DTYPES if chosen else _CAST_SOURCES)
        return {case: report for casts in by_source for case, report in casts.items()}


def _iter_blocks(dtype: np.dtype, label: str, *, exhaustive: bool) -> Iterable[Array]:
    blocks = differential.iter_pattern_blocks(dtype, exhaustive=exhaustive)
    if exhaustive and dtype == np.float32:
        total = 2**32 // BLOCK_LENGTH
        return console.track_progress(blocks, total, f"Every float32: {label}")
    return blocks
