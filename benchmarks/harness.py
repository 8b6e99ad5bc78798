"""What the benchmarks share: data, interleaved timing, and a table of ratios."""

import argparse
import functools
import importlib
import importlib.util
import os
import platform
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType

import jax
import numpy as np

from jax_trunc import console
from jax_trunc.selfcheck.timing import time_interleaved

Call = Callable[[], object]
Function = Callable[..., object]
# A name, and each implementation's call. The first implementation is jax_trunc.
Case = tuple[str, Mapping[str, Call]]


def import_optional(name: str) -> ModuleType | None:
    """Imports a baseline from one of the extras, if it is installed."""
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


# PyTorch's idle threads otherwise spin for milliseconds, on the next implementation's cores.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
torch = import_optional("torch")


@functools.lru_cache(maxsize=2)
def make_normal_array(shape: tuple[int, ...], dtype: str = "float32") -> np.ndarray:
    return np.asarray(np.random.default_rng(0).standard_normal(shape, "float32") * 3, dtype)


def make_blocking_call(fn: Function, *args: object) -> Call:
    return lambda: jax.block_until_ready(fn(*args))


def make_eager_calls(functions: Mapping[str, Function], *args: object) -> dict[str, Call]:
    on_device = [jax.device_put(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    return {name: make_blocking_call(fn, *on_device) for name, fn in functions.items()}


def make_jitted_calls(functions: Mapping[str, Function], *args: object) -> dict[str, Call]:
    return make_eager_calls({name: jax.jit(fn) for name, fn in functions.items()}, *args)


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    versions = f"jax {jax.__version__}, NumPy {np.__version__}"
    versions += f", PyTorch {torch.__version__}" if torch else ""
    device = jax.devices()[0].device_kind
    return f"{next(names, platform.machine())}, {os.cpu_count()} cores, on {device}; {versions}"


def run_groups(description: str | None, groups: Mapping[str, Callable[[], Iterable[Case]]]) -> None:
    """A command that times each group of cases. A group's docstring is its title."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--group", action="append", choices=groups, help="may repeat")
    chosen = parser.parse_args().group or groups
    console.print_lines(describe_machine())
    for name in chosen:
        rows = [_make_row(*case) for case in console.track_progress(groups[name](), None, name)]
        console.print_table(
            str(groups[name].__doc__),
            ("case", "jax_trunc, us", "baseline time / jax_trunc time"),
            rows,
        )


def _make_row(name: str, calls: Mapping[str, Call]) -> tuple[str, int, str]:
    (_, library), *others = time_interleaved(calls, rounds=12, batch_seconds=0.004).items()
    return (
        name,
        round(library * 1e6),
        ", ".join(f"{baseline_name} {t / library:.2f}" for baseline_name, t in others),
    )
