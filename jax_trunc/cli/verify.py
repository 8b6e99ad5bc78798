"""`jax-trunc verify`: a kernel's output against the oracle."""

import dataclasses
import textwrap
from argparse import Namespace
from collections.abc import Iterator

import numpy as np

from .. import console, tiling
from ..console import quote_path
from ..testing import Report
from ..testing.arrays import BLOCK_LENGTH, Array
from ..testing.comparison import format_decimal, format_hex
from ..testing.coverage import Coverage
from ..testing.diagnosis.mismatch_runs import MismatchRuns
from ..testing.diagnosis.overrun import count_leading_results
from ..testing.diagnosis.tile_summary import TileMismatchSummary
from ..testing.diagnosis.usage_hints import generate_hints
from ..testing.kernel_spec import KernelSpec
from ..testing.verification import verify_output
from ..tiling.cores import BLOCK_BYTES, split_blocks
from ..tiling.dtype_names import parse_bit_width
from ..tiling.integers import check_static_int, round_up
from . import reading
from .arguments import resolve_op
from .reading import Tensor
from .serialization import serialize_report

_RUNS_SHOWN, _RUNS_IN_JSON = 4, 100


def run(args: Namespace) -> int:
    source, result = _open_pair(args)
    count = reading.resolve_count(args.count, len(source))
    op = resolve_op(args.op, args.target, source.dtype, args.to)
    spec = KernelSpec(op, source.dtype, args.target, args.to, args.saturate)
    runs, tile_summary = MismatchRuns(len(source)), _make_tile_summary(args, spec, len(source))

    def on_mismatch(indices: Array) -> None:
        runs.add(indices)
        if tile_summary:
            tile_summary.add(indices)

    def track_blocks(blocks: list[slice]) -> Iterator[slice]:
        return iter(console.track_progress(blocks, len(blocks), "Verifying"))

    coverage = Coverage(spec)
    report = verify_output(
        spec,
        source,
        result,
        count,
        on_mismatch=on_mismatch,
        on_inputs=coverage.add,
        progress=track_blocks,
    )
    if report and report.not_judged == report.total:
        reason = f"{args.target} leaves every input unspecified" if count else "--count is 0"
        raise ValueError(f"nothing could be verified, since {reason}; try the data of golden")
    location = tile_summary.describe(spec, source, result) if tile_summary and not report else None
    is_raw = not (source.offset or result.offset)
    hints = [] if report else list(generate_hints(spec, source, result, report, is_raw=is_raw))
    past = slice(count, min(count + BLOCK_LENGTH, len(source)))
    if report and (result_count := count_leading_results(spec, source[past], result[past])):
        hints.append(
            f"The output also has {result_count} of its own results just past --count. Chance "
            "could explain so few: to rule out an overrun, zero the output buffer first."
        )
    may_be_packed = reading.is_4_bit(result.dtype) and not result.is_packed
    if (
        not report
        and may_be_packed
        and _are_sizes_compatible(source, dataclasses.replace(result, shape=(2 * len(result),)))
    ):
        hints.append(
            "The size of the output also fits two elements per byte: if so, pass --packed."
        )
    shape = max(source.shape, result.shape if len(result) == len(source) else (), key=len)

    if args.json:
        fields = {"op": op, "dtype": source.dtype.name, "target": args.target}
        location_fields = {
            "past_count": len(source) - count,
            "to": None if args.to is None else args.to.name,
            "shape": shape,
            "runs": [{"start": r.start, "stop": r.stop} for r in runs.runs[:_RUNS_IN_JSON]],
            "run_count": runs.run_count,
            "period": runs.find_period(),
            "map": runs.format_map(),
            "place": location,
            "hints": hints,
            "coverage": coverage.to_fields(),
        }
        console.print_json(fields | serialize_report(report) | location_fields)
        return 0 if report else 1
    verdict, style = ("PASS", "bold green") if report else ("FAIL", "bold red")
    destination = "" if args.to is None else f" to {args.to}"
    console.print_lines(f"{verdict}: {op} of {source.dtype}{destination}", style=style)
    _print_wrapped(*report.format_summary(), str(coverage), *hints)
    if past_count := len(source) - count:
        console.print_lines(
            f"{past_count:,} elements past --count were checked only for an overrun"
        )
    if not report:
        _print_locations(runs, location, shape)
        _print_examples(report, shape)
    return 0 if report else 1


def _open_pair(args: Namespace) -> tuple[Tensor, Tensor]:
    source = reading.open_input(args.input, args.dtype, args.shape, packed=args.packed)
    expected_dtype, option = (args.dtype, "--dtype") if args.to is None else (args.to, "--to")
    result = reading.open_tensor(args.output, expected_dtype, option)
    names = quote_path(source.path), quote_path(result.path)
    if args.to is None and source.dtype != result.dtype:
        raise ValueError(
            f"{names[0]} contains {source.dtype}, but {names[1]} contains {result.dtype}; "
            "for a cast, pass --to"
        )
    reading.check_packed_option(args.packed, source.dtype, result.dtype)
    # Without --packed, a 4-bit file is packed if only that makes the sizes agree.
    if reading.is_4_bit(result.dtype) and (
        args.packed or not _are_sizes_compatible(source, result)
    ):
        packed = reading.as_packed(result, len(source))
        result = packed if args.packed or _are_sizes_compatible(source, packed) else result
    is_size_known = source.is_packed or args.shape or _are_sizes_compatible(source, result)
    if reading.is_4_bit(source.dtype) and not is_size_known:
        packed = reading.as_packed(source, len(result))
        source = packed if _are_sizes_compatible(packed, result) else source
    if not _are_sizes_compatible(source, result):
        raise ValueError(
            f"the sizes differ: {names[0]} has {len(source)} {source.dtype} elements, "
            f"but {names[1]} has {len(result)}"
        )
    if reading.are_shapes_incompatible(source.shape, result.shape):
        raise ValueError(
            f"the shapes differ: {names[0]} has {source.shape}, but {names[1]} has {result.shape}"
        )
    return source, result


def _get_block_length(dtype: np.dtype) -> int:
    return 8 * BLOCK_BYTES // parse_bit_width(dtype.name)


def _are_sizes_compatible(source: Tensor, result: Tensor) -> bool:
    """The output may be padded to a whole block of either dtype, packed or not."""
    dtypes = source.dtype, result.dtype
    multiples = (
        1,
        *map(_get_block_length, dtypes),
        *(BLOCK_BYTES // dtype.itemsize for dtype in dtypes),
    )
    return any(len(result) == round_up(len(source), multiple) for multiple in multiples)


def _make_tile_summary(args: Namespace, spec: KernelSpec, size: int) -> TileMismatchSummary | None:
    """Uses the tiling that `plan` would choose, unless the options override it."""
    profile = None if args.target is None else tiling.find_target(args.target, None)
    if profile is None and args.cores is None and args.tile is None:
        return None
    cores = (profile.cores if profile else 1) if args.cores is None else args.cores
    if args.tile is not None:
        tile = check_static_int("--tile", args.tile, 1)
    elif profile and profile.ub_bytes:
        type_size = spec.dtype.name if spec.is_cast else spec.dtype.itemsize
        tile = tiling.plan(
            size, type_size, target=profile, to=args.to, ops=spec.op, cores=cores
        ).tile_length
    else:
        tile = size  # one tile per core
    tile, block = min(tile, size), max(map(_get_block_length, (spec.dtype, spec.result_dtype)))
    return TileMismatchSummary(split_blocks(size, block, cores, tile), tile, size)


def _print_locations(runs: MismatchRuns, location: str | None, shape: tuple[int, ...]) -> None:
    console.print_lines("", "Mismatches (. none, x some, # most)", style="bold")
    console.print_lines(f"[{runs.format_map()}]")
    if location:
        _print_wrapped(f"On the plan: {location}")
    period = runs.find_period()
    run_count_text = "1 run" if runs.run_count == 1 else f"{runs.run_count:,} runs"
    console.print_lines(
        run_count_text + (f", repeating every {period:,} elements:" if period else ":")
    )
    for run in runs.runs[:_RUNS_SHOWN]:
        line = f"  {run.start} to {run[-1]} ({len(run):,} long)"
        if len(shape) > 1:
            first, last = (_format_multi_index(index, shape) for index in (run.start, run[-1]))
            line += f", at {first} to {last}"
        _print_wrapped(line)
    if runs.run_count > _RUNS_SHOWN:
        console.print_lines("  ...")


def _print_examples(report: Report, shape: tuple[int, ...]) -> None:
    rows = [
        (
            f"{at}\n{_format_multi_index(at, shape) if len(shape) > 1 else ''}",
            *(
                f"{format_decimal(value)}\n{format_hex(value)}"
                for value in values
                if value is not None
            ),
        )
        for at, *values in report.examples
    ]
    if rows:
        console.print_table("First differences", ("index", "input", "expected", "actual"), rows)


def _format_multi_index(index: int, shape: tuple[int, ...]) -> str:
    return str([int(each) for each in np.unravel_index(index, shape)])


def _print_wrapped(*lines: str) -> None:
    console.print_lines(*(textwrap.fill(line, 80, subsequent_indent="    ") for line in lines))
