"""`jax-trunc check`: runs the differential test and prints it."""

import statistics
from argparse import Namespace

import jax
import numpy as np

from .. import console
from ..selfcheck.differential import BASELINE_FUNCTIONS, CALL_SIGNATURES, LIBRARY_FUNCTIONS, Sweep
from ..selfcheck.runner import Blocks, Casts, Decimals, Forms, Results, run_check
from ..testing import compare, reference
from ..testing.arrays import Array
from ..testing.comparison import format_decimal
from ..tiling import Op
from ..tiling.casts import CAST_MODES
from .serialization import serialize_report

_EXAMPLE = np.array([9.33, -8.07, -6.38, 8.45, 5.83, 6.46, 4.18, 1.93], np.float32)


def run(args: Namespace) -> int:
    names = [str(CAST_MODES.get(name, name)) for name in args.op or ()]
    example_op = next((Op(name) for name in names if name in list(Op)), Op.TRUNC)
    example = np.asarray(LIBRARY_FUNCTIONS[example_op](_EXAMPLE))
    results = run_check(names, args.to, exhaustive=args.exhaustive)
    reports = {"the example": compare(example, reference(example_op, _EXAMPLE))}
    failures = {
        name: report for name, report in (reports | results.list_reports()).items() if not report
    }
    if args.json:
        console.print_json({"ok": not failures, **_build_json_report(example, results)})
        return 1 if failures else 0

    console.print_lines(f"{example_op} on {jax.default_backend()}, jax {jax.__version__}")
    console.print_lines(f"{_format_values(_EXAMPLE)} → {_format_values(example)}")
    if results.sweeps:
        _print_sweeps(results.sweeps)
        _print_findings(results.sweeps)
        _print_forms(results.forms)
    if results.casts:
        _print_casts(results.casts)
    _print_reports("Decimals of float32", ("operation", "decimals"), results.decimals)
    _print_reports("Block-scaled formats of float32", ("format", "scale rule"), results.blocks)
    for name, report in failures.items():
        console.print_lines("", f"FAIL: {name}: {report}", style="bold red")
    if not failures:
        console.print_lines("", "PASS: every result equals the oracle's bits", style="bold green")
    return 1 if failures else 0


def _print_sweeps(sweeps: list[Sweep]) -> None:
    ops = list(dict.fromkeys(sweep.op for sweep in sweeps))
    by_op = {op: [sweep for sweep in sweeps if sweep.op == op] for op in ops}
    baseline_name = BASELINE_FUNCTIONS[ops[0]][0] if ops[0] in BASELINE_FUNCTIONS else "JAX"
    console.print_table(
        f"{ops[0]}: differences, and speed against {baseline_name}",
        ("dtype", "patterns", "from oracle", f"from {baseline_name}", "speed"),
        [(sweep.dtype, *_sum_results([sweep])) for sweep in by_op[ops[0]]],
    )
    if len(ops) > 1:
        console.print_table(
            "All dtypes together (speed is the geometric mean; --op shows one in full)",
            ("operation", "patterns", "from oracle", "from JAX", "speed"),
            [(op, *_sum_results(by_op[op])) for op in ops],
        )


def _sum_results(sweeps: list[Sweep]) -> tuple[object, ...]:
    library = [sweep.against_oracle for sweep in sweeps]
    baseline = [
        sweep.baseline_against_library
        for sweep in sweeps
        if sweep.baseline_against_library is not None
    ]
    speedups = [sweep.speedup for sweep in sweeps if sweep.speedup]
    return (
        sum(report.total for report in library),
        sum(report.differences for report in library),
        sum(report.differences for report in baseline) if baseline else "raises",
        f"{statistics.geometric_mean(speedups):.1f}x" if speedups else "-",
    )


def _print_findings(sweeps: list[Sweep]) -> None:
    """One example for each JAX function that differs where jax_trunc equals the oracle."""
    findings: dict[str, tuple[str, ...]] = {}
    for sweep in sorted(sweeps, key=lambda sweep: sweep.dtype != np.float32):
        if sweep.op not in BASELINE_FUNCTIONS:
            continue
        baseline_name, report = BASELINE_FUNCTIONS[sweep.op][0], sweep.baseline_against_library
        if report is None:
            findings.setdefault(
                f"{baseline_name} raises", (baseline_name, sweep.dtype.name, "any", "", "an error")
            )
        elif sweep.against_oracle and not report:
            values = (format_decimal(each) for each in report.examples[0][1:] if each is not None)
            findings.setdefault(baseline_name, (baseline_name, sweep.dtype.name, *values))
    if findings:
        console.print_table(
            "Findings about jax.numpy, not failures of jax_trunc (one example each)",
            ("function", "dtype", "input", "expected", "actual"),
            findings.values(),
        )


def _print_forms(forms: Forms) -> None:
    def count_differences(target: str | None, form: str) -> int:
        return sum(by_form[form].differences for (_, t), by_form in forms.items() if t == target)

    targets = dict.fromkeys(target for _, target in forms)
    console.print_table(
        "Call forms and targets, float16 and float32: differences from the oracle",
        ("target", *CALL_SIGNATURES),
        [
            (target or "none", *(count_differences(target, form) for form in CALL_SIGNATURES))
            for target in targets
        ],
    )


def _print_casts(casts: Casts) -> None:
    ops = dict.fromkeys(op for op, _, _ in casts)

    def make_row(result: np.dtype) -> tuple[object, ...]:
        by_op = [[r for (o, _, to), r in casts.items() if (o, to) == (op, result)] for op in ops]
        differences = (
            sum(report.differences for report in reports) if reports else "-" for reports in by_op
        )
        return (
            result,
            max(sum(report.total for report in reports) for reports in by_op),
            *differences,
        )

    results = dict.fromkeys(to for _, _, to in casts)
    console.print_table(
        "Casts: differences from the oracle", ("to", "patterns", *ops), map(make_row, results)
    )


def _print_reports(title: str, header: tuple[str, str], reports: Decimals | Blocks) -> None:
    if rows := [(*case, report.total, report.differences) for case, report in reports.items()]:
        console.print_table(title, (*header, "elements", "differences"), rows)


def _build_json_report(example: Array, results: Results) -> dict[str, object]:
    sweeps, forms, decimals, casts, blocks = results
    return {
        "backend": jax.default_backend(),
        "jax": jax.__version__,
        "example": {"input": _EXAMPLE.tolist(), "output": example.tolist()},
        "sweeps": [
            {
                "op": sweep.op,
                "dtype": sweep.dtype.name,
                "oracle": serialize_report(sweep.against_oracle),
                "jax": None
                if sweep.baseline_against_library is None
                else serialize_report(sweep.baseline_against_library),
                "speedup": sweep.speedup,
            }
            for sweep in sweeps
        ],
        "call_forms": [
            {"op": op, "target": target, "form": form, "differences": report.differences}
            for (op, target), by_form in forms.items()
            for form, report in by_form.items()
        ],
        "casts": [
            {"op": op, "dtype": dtype.name, "to": to.name, "oracle": serialize_report(report)}
            for (op, dtype, to), report in casts.items()
        ],
        "decimals": [
            {"op": op, "decimals": count, "oracle": serialize_report(report)}
            for (op, count), report in decimals.items()
        ],
        "blocks": [
            {
                "format": format,
                "dtype": "float32",
                "scale_rule": rule,
                "oracle": serialize_report(report),
            }
            for (format, rule), report in blocks.items()
        ],
    }


def _format_values(values: Array) -> str:
    return f"[{' '.join(f'{value:.3g}' for value in values)}]"
