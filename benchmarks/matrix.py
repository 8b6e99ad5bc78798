"""Times operation x dtype x shape x interface, and lists the worst ratios first."""

import argparse
import itertools
import json
import math
import statistics
from pathlib import Path

import numpy as np

from jax_trunc import console
from jax_trunc.selfcheck.differential import BASELINE_FUNCTIONS
from jax_trunc.tiling import Op

from .harness import describe_machine
from .matrix_cases import BASELINES, INTERFACES, BenchmarkCase, measure

Seconds = dict[str, float]

OPS = tuple(BASELINE_FUNCTIONS)
DTYPES = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn")
SHAPES = ((2**10,), (2**16,), (300, 777), (2**21 + 77,), (699051, 3), (8, 512, 768), (2**25,))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Each filter may repeat.")
    parser.add_argument("--op", action="append", type=Op, choices=OPS)
    parser.add_argument("--dtype", action="append", type=lambda text: np.dtype(text).name)
    parser.add_argument(
        "--shape", action="append", type=lambda text: tuple(map(int, text.split(",")))
    )
    parser.add_argument("--interface", action="append", choices=INTERFACES)
    parser.add_argument("--worst", type=int, default=15, help="how many cases to list")
    parser.add_argument("--save", type=Path, help="write every time to this JSON file")
    args = parser.parse_args()

    axes = args.dtype or DTYPES, args.shape or SHAPES, args.op or OPS, args.interface or INTERFACES
    cases = [
        BenchmarkCase(op, dtype, shape, interface)
        for dtype, shape, op, interface in itertools.product(*axes)
    ]
    cases = [case for case in cases if case.is_valid()]
    times = {case: measure(case) for case in console.track_progress(cases, len(cases), "Timing")}
    if args.save:
        args.save.write_text(json.dumps([c._asdict() | t for c, t in times.items()], indent=1))

    console.print_lines(describe_machine())
    comparable = {case: seconds for case, seconds in times.items() if "jnp" in seconds}
    # On small arrays every JAX call loses to NumPy on dispatch alone.
    large = [case for case in comparable if math.prod(case.shape) >= 2**20]
    for title, chosen, baseline_names in (
        ("Worst against jax.numpy", comparable, ["jnp"]),
        ("Worst against any baseline, from 2**20 elements", large, BASELINES),
    ):
        ranked = sorted((compute_speedup(times[case], *baseline_names), case) for case in chosen)
        console.print_table(
            f"{title} (baseline time / jax_trunc time)",
            ("case", "jax_trunc, us", *BASELINES, "copy"),
            [_make_row(case, times[case]) for _, case in ranked[: args.worst]],
        )
    dtypes = list(dict.fromkeys(case.dtype for case in comparable))
    interfaces = dict.fromkeys(case.interface for case in comparable)
    console.print_table(
        "Against jax.numpy: geometric mean over operations and shapes",
        ("interface", *dtypes),
        [
            (interface, *(_format_mean_speedup(comparable, dtype, interface) for dtype in dtypes))
            for interface in interfaces
        ],
    )
    large_case_times = [t for case, t in comparable.items() if math.prod(case.shape) >= 2**16]
    slower_count = sum(compute_speedup(seconds, "jnp") < 0.9 for seconds in large_case_times)
    console.print_lines(
        "",
        f"{slower_count} of {len(large_case_times)} cases from 2**16 elements are under 0.9.",
    )


def compute_speedup(seconds: Seconds, *baseline_names: str) -> float:
    """Returns the speedup over the fastest of these implementations."""
    return min(seconds[name] for name in baseline_names if name in seconds) / seconds["jax_trunc"]


def _make_row(case: BenchmarkCase, seconds: Seconds) -> tuple[object, ...]:
    ratios = (
        f"{compute_speedup(seconds, n):.2f}" if n in seconds else "-" for n in (*BASELINES, "copy")
    )
    return case, round(seconds["jax_trunc"] * 1e6), *ratios


def _format_mean_speedup(times: dict[BenchmarkCase, Seconds], dtype: str, interface: str) -> str:
    chosen = (t for case, t in times.items() if (case.dtype, case.interface) == (dtype, interface))
    ratios = [compute_speedup(seconds, "jnp") for seconds in chosen]
    return f"{statistics.geometric_mean(ratios):.2f}" if ratios else "-"


if __name__ == "__main__":
    main()
