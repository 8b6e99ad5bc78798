"""The commands as processes: closed pipes, signals and concurrent runs."""

import concurrent.futures
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals, pipes and locks")
ROOT = Path(__file__).parents[1]


def start_process(*arguments, **options):
    return subprocess.Popen([sys.executable, "-m", "jax_trunc", *arguments], cwd=ROOT, **options)


@pytest.mark.parametrize(("op", "status"), [("trunc", 0), ("frac", 1), ("abs", 2)])
def test_closed_pipe_does_not_change_the_status(tmp_path, op, status):
    np.save(path := tmp_path / "x.npy", np.ones(4))
    reader, writer = os.pipe()
    os.close(reader)
    with start_process("verify", op, path, path, stdout=writer, stderr=writer) as child:
        os.close(writer)
    assert child.returncode == status


def test_sigterm_leaves_no_partial_file(tmp_path):
    with start_process(
        "golden", "trunc", "--dtype=half", "--shape=200000000", "--out", tmp_path
    ) as child:
        while not any(tmp_path.glob("output/*")):
            assert child.poll() is None
            time.sleep(0.01)
        child.terminate()
    assert child.returncode == 143
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_two_runs_into_one_directory_leave_a_matching_pair(cli, monkeypatch):
    replace, first_is_between_renames = Path.replace, threading.Event()

    def delayed_replace(draft, path):
        replace(draft, path)
        if not first_is_between_renames.is_set():
            first_is_between_renames.set()
            time.sleep(0.3)

    monkeypatch.setattr(Path, "replace", delayed_replace)
    golden = "golden trunc --dtype half --shape 1000 --out data --seed"
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert [status for status, *_ in pool.map(cli, [golden] * 2, "12")] == [0, 0]
    files = "data/input/input_x.bin data/output/golden.bin"
    assert cli(f"verify trunc {files} --dtype half")[0] == 0
