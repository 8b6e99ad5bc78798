"""Runs `bandwidth`, `check` and the tests on the default device, and writes one report."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

# Each step has the device to itself. The timeouts, in seconds, add up to under ten minutes.
STEPS = (
    ("jax_trunc check", 70),
    ("pytest -q --tb=short --maxprocesses=12", 250),
    ("benchmarks.bandwidth", 260),
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="the text file to write")
    environment = os.environ | {"COLUMNS": "120", "PYTHONUNBUFFERED": "1"}
    statuses = []
    with parser.parse_args().report.open("w") as report:
        for command, timeout in STEPS:
            print(f"$ python -m {command}", file=report, flush=True)
            start, arguments = time.perf_counter(), [sys.executable, "-m", *command.split()]
            try:
                process = subprocess.run(
                    arguments, stdout=report, stderr=report, env=environment, timeout=timeout
                )
                statuses.append(f"status {process.returncode}")
            except subprocess.TimeoutExpired:
                statuses.append("timed out")
            summary = f"{command}: {statuses[-1]} after {time.perf_counter() - start:.0f} s"
            print(f"\n{summary}\n", file=report, flush=True)
            print(summary)
    return int(set(statuses) != {"status 0"})


if __name__ == "__main__":
    sys.exit(main())
