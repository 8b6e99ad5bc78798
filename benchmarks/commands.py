"""Times the commands as whole processes, with their peak memory. Needs a POSIX system."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from jax_trunc import console

X, GOLDEN = "input/input_x.bin", "output/golden.bin"
ISCLOSE = f"""
import numpy as np
x, y = np.fromfile("{X}", "float16"), np.fromfile("{GOLDEN}", "float16")
assert np.isclose(y, np.trunc(x), rtol=1e-4, atol=1e-5, equal_nan=True).all()
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=10**9, help="of float16")
    size = parser.parse_args().elements
    commands = {
        "plan": ("plan --target A2 --dtype half --shape 1000000,1000000", 0),
        "golden": (f"golden trunc --dtype half --target A2 --shape {size} --out .", 0),
        "verify": (f"verify trunc {X} {GOLDEN} --dtype half --target A2", 0),
        "verify, a faulty kernel": (f"verify floor {X} {GOLDEN} --dtype half --target A2", 1),
        "check": ("check", 0),
    }
    runs = {name: (["-m", "jax_trunc", *line.split()], s) for name, (line, s) in commands.items()}
    runs["fromfile, trunc, isclose"] = ["-W", "ignore", "-c", ISCLOSE], 0
    with tempfile.TemporaryDirectory() as directory:
        steps = console.track_progress(runs.items(), len(runs), "Running")
        rows = [(name, *_run(arguments, status, directory)) for name, (arguments, status) in steps]
    console.print_table(f"Files of {2 * size:,} bytes", ("command", "seconds", "peak MB"), rows)


def _run(arguments: list[str], expected_status: int, directory: str) -> tuple[str, int]:
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=directory, stdout=subprocess.DEVNULL
    ) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) != expected_status:
        raise RuntimeError(f"{arguments} ended with wait status {status}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{time.perf_counter() - start:.2f}", peak_bytes // 10**6


if __name__ == "__main__":
    main()
