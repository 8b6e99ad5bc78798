"""Faulty kernels, on `golden`'s data: each fails, and `verify` reports the cause and location."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from jax_trunc import tiling
from jax_trunc.testing import reference
from jax_trunc.testing.arrays import BLOCK_LENGTH

SIZE, TILE = 300_007, 2048  # more than one of verify's blocks
INPUT = "data/input/input_x.bin"


@pytest.fixture
def verify_kernel(cli):
    def run(op, dtype, kernel, options="--target 910B3", size=SIZE, text=False):
        shared = f"--dtype {dtype} {options}"
        assert cli(f"golden {op} --shape {size} --out data {shared}")[0] == 0
        with np.errstate(all="ignore"):
            np.asarray(kernel(np.fromfile(INPUT, dtype)), dtype).tofile("y.bin")
        command = f"verify {op} {INPUT} y.bin --shape {size} --tile {TILE} {shared}"
        status, out, _ = cli(command if text else f"{command} --json")
        assert status == 1
        return out if text else json.loads(out)

    return run


class Tile:
    """One pass of a kernel. A fault changes where it reads and writes, or how much."""

    def __init__(self, plan, core, number):
        former, tail = plan.former, plan.tail
        group = former if core < former.cores else tail
        self.plan, self.core, self.number, self.is_tail_core = plan, core, number, group is tail
        self.core_start = core * tail.length + min(core, former.cores) * (
            former.length - tail.length
        )
        self.is_last = number == group.tiles
        self.source = self.target = self.core_start + number * TILE
        self.length = min(group.last_tile if self.is_last else TILE, SIZE - self.source)


def make_tiled_kernel(op, fault, fill=0):
    def kernel(x):
        plan = tiling.plan(SIZE, x.itemsize, target="910B3", tile_length=TILE)
        expected_output = np.append(reference(op, x), np.zeros(TILE, x.dtype))
        y = (
            np.append(x, expected_output[:TILE])
            if fill == "input"
            else np.full_like(expected_output, fill)
        )
        for core in range(40):
            for number in range(plan.tail.tiles + 1):
                t = Tile(plan, core, number)
                vars(t).update(fault(t))
                y[t.target : t.target + t.length] = expected_output[t.source : t.source + t.length]
        return y[:SIZE]

    return kernel


def drop_tiles(when):
    return lambda t: {"length": 0} if when(t) else {}


def offset_by_former_length(t):
    return t.core * t.plan.former.length + t.number * TILE


LAYOUT_FAULTS = {
    "dropped tail": (
        drop_tiles(lambda t: t.core == 39 and t.is_last),
        "core 39, all of the last tile",
    ),
    "dropped last tiles": (drop_tiles(lambda t: t.is_last), "cores 0 to 39, all of the last tile"),
    "dropped tile": (drop_tiles(lambda t: (t.core, t.number) == (7, 1)), "core 7, all of tile 1"),
    "dropped core": (drop_tiles(lambda t: t.core == 34), "core 34, all of each tile"),
    "dropped odd cores": (
        drop_tiles(lambda t: t.core % 2),
        "20 cores from 1 to 39, all of each tile",
    ),
    "short tiles on some cores": (
        lambda t: {"length": t.length - 16 * (t.core >= 24)},
        "cores 24 to 39, the last 16 elements of each tile",
    ),
    "off by one": (
        lambda t: {"length": t.length - 1},
        "cores 0 to 39, the last element of (each|nearly every) tile",
    ),
    "bytes as elements": (
        lambda t: {"length": t.length // 2},
        "cores 0 to 39, part of the last 1,024 elements of each tile",
    ),
    "copy rounded down": (
        lambda t: {"length": t.length // 8 * 8},
        "core 39, the last 7 elements of the last tile",
    ),
    "former length for tail cores": (
        lambda t: dict.fromkeys(("source", "target"), offset_by_former_length(t)),
        r"cores {first_shifted_core} to 39, part of the first 1\d\d elements of tile 0",
    ),
}
MISPLACING_FAULTS = {
    "no core offset": lambda t: {"source": t.source - t.core_start},
    "no tile offset": lambda t: {"source": t.core_start},
    "incorrect core offset": lambda t: {"source": t.core * t.plan.tail.length + t.number * TILE},
    "reads shifted": lambda t: {"source": t.source - 8 * (t.core == 5)},
    "stale double buffer": lambda t: {"source": t.source - 2 * TILE * (t.number >= 2)},
    "previous tile": lambda t: {"source": t.source - TILE * (t.number > 0)},
}
KERNELS = [("trunc", "float16"), ("sign", "float32"), ("frac", "bfloat16")]


@pytest.mark.parametrize("name", LAYOUT_FAULTS)
@pytest.mark.parametrize(
    ("op", "dtype", "fill"),
    [("trunc", "float16", 0), ("sign", "float32", np.nan), ("floor", "bfloat16", "input")],
)
def test_unwritten_elements(verify_kernel, name, op, dtype, fill):
    fault, location = LAYOUT_FAULTS[name]
    fields = verify_kernel(op, dtype, make_tiled_kernel(op, fault, fill))
    assert fields["fault"] == "unwritten"
    plan = tiling.plan(SIZE, np.dtype(dtype).itemsize, target="910B3")
    assert re.fullmatch(location.format(first_shifted_core=plan.former.cores + 1), fields["place"])


@pytest.mark.parametrize("name", MISPLACING_FAULTS)
@pytest.mark.parametrize(("op", "dtype"), KERNELS)
def test_misplaced_elements(verify_kernel, name, op, dtype):
    fields = verify_kernel(op, dtype, make_tiled_kernel(op, MISPLACING_FAULTS[name]))
    assert fields["fault"] == "misplaced"
    assert name != "stale double buffer" or f"offset {-2 * TILE}" in fields["cause"]


@pytest.mark.parametrize(("op", "dtype"), KERNELS)
def test_misplaced_elements_in_a_small_tensor(verify_kernel, op, dtype):
    fields = verify_kernel(op, dtype, lambda x: np.tile(reference(op, x[:256]), 4), size=1024)
    assert (fields["fault"], fields["runs"][0]["start"] // 8) == ("misplaced", 32)


@pytest.mark.parametrize(("op", "dtype"), KERNELS)
@pytest.mark.parametrize("rounded", [slice(None), slice(1008), slice(1002)])
def test_ignored_count(verify_kernel, op, dtype, rounded):
    def kernel(x):
        y = np.zeros_like(x)
        y[rounded] = reference(op, x[rounded])
        return y

    fields = verify_kernel(op, dtype, kernel, "--count 1001", size=3000)
    assert (fields["fault"], fields["runs"][0]["start"]) == ("overrun", 1001)


def test_count_that_only_later_cores_ignore(verify_kernel):
    def kernel(x):
        return np.concatenate([np.trunc(x[:1001]), x[1001:2000], np.trunc(x[2000:])])

    assert (
        verify_kernel("trunc", "float32", kernel, "--count 1001", size=3000)["fault"] == "overrun"
    )


def replace_where(condition, faulty_fn, op):
    return lambda x: np.where(condition(x), faulty_fn(x), reference(op, x))


def flush_subnormals(x):
    return np.where(abs(x) < np.finfo(x.dtype).tiny, x * 0, x)


def is_negative_fraction(x):
    return (x > -1) & (x < 0)


def is_negative_integer(x):
    return (x < 0) & (x == np.trunc(x))


TARGET_OPTION = "--target 910B3"
ARITHMETIC_FAULTS = [
    ("trunc", np.floor, TARGET_OPTION, "rounding"),
    ("floor", np.trunc, "", "rounding"),
    ("ceil", np.rint, TARGET_OPTION, "rounding"),
    ("round", lambda x: reference("round_away", x), TARGET_OPTION, "rounding"),
    ("round_away", np.rint, "", "rounding"),
    ("round", lambda x: np.floor(x + 0.5), "", "rounding"),
    ("round_away", lambda x: np.sign(x) * np.floor(abs(x) + 0.5), "", "rounding"),
    ("frac", lambda x: x - np.floor(x), TARGET_OPTION, "rounding"),
    ("sign", lambda x: np.where(x >= 0, 1, -1), TARGET_OPTION, "rounding"),
    ("ceil", replace_where(is_negative_fraction, np.ones_like, "ceil"), TARGET_OPTION, "rounding"),
    (
        "floor",
        replace_where(is_negative_fraction, np.zeros_like, "floor"),
        TARGET_OPTION,
        "rounding",
    ),
    ("trunc", replace_where(is_negative_fraction, np.floor, "trunc"), TARGET_OPTION, "rounding"),
    (
        "floor",
        replace_where(is_negative_integer, lambda x: x - 1, "floor"),
        TARGET_OPTION,
        "rounding",
    ),
    (
        "trunc",
        replace_where(is_negative_integer, lambda x: x + 1, "trunc"),
        TARGET_OPTION,
        "rounding",
    ),
    ("round", replace_where(lambda x: x == -0.5, np.floor, "round"), TARGET_OPTION, "rounding"),
    ("ceil", replace_where(lambda x: x == -0.5, np.ones_like, "ceil"), TARGET_OPTION, "rounding"),
    ("trunc", lambda x: np.trunc(x.astype("float16")), TARGET_OPTION, "narrowed"),
    ("floor", lambda x: np.floor(x).astype("bfloat16"), TARGET_OPTION, "narrowed"),
    ("sign", lambda x: np.sign(x.astype("float16")), TARGET_OPTION, "narrowed"),
    ("floor", lambda x: reference("floor", x, target="310P"), TARGET_OPTION, "narrowed"),
    ("trunc", lambda x: np.where(abs(x) < 2**31, np.trunc(x), -(2**31)), "", "narrowed"),
    ("frac", lambda x: reference("frac", x, target="310P"), TARGET_OPTION, "narrowed"),
    ("floor", lambda x: np.floor(flush_subnormals(x)), "", "subnormal"),
    ("sign", lambda x: reference("sign", flush_subnormals(x)), "", "subnormal"),
    ("frac", lambda x: reference("frac", flush_subnormals(x)), "", "subnormal"),
    ("trunc", lambda x: np.trunc(x) + 0, "", "zero_sign"),
    ("trunc", lambda x: np.where(abs(x) < 1, -0.0, np.trunc(x)), TARGET_OPTION, "zero_sign"),
    ("round", replace_where(np.isnan, np.zeros_like, "round"), TARGET_OPTION, "nan"),
    ("sign", replace_where(np.isnan, np.zeros_like, "sign"), "", "nan"),
    ("ceil", replace_where(np.isinf, lambda x: x - x, "ceil"), TARGET_OPTION, "nan"),
    # These follow no known rule, and must not be blamed on one.
    (
        "trunc",
        replace_where(lambda x: x == -0.5, lambda x: x * 0 + 7, "trunc"),
        TARGET_OPTION,
        None,
    ),
    ("ceil", replace_where(is_negative_fraction, lambda x: x, "ceil"), TARGET_OPTION, None),
    ("sign", lambda x: reference("sign", x) * 2, TARGET_OPTION, None),
    (
        "sign",
        replace_where(lambda x: abs(x) >= 2**31, lambda x: 2**31 + 0 * x, "sign"),
        TARGET_OPTION,
        None,
    ),
    ("trunc", lambda x: np.append(np.floor(x[:-99]), np.full(99, 77)), TARGET_OPTION, None),
]


@pytest.mark.parametrize(("op", "kernel", "options", "fault"), ARITHMETIC_FAULTS)
def test_incorrect_arithmetic(verify_kernel, op, kernel, options, fault):
    fields = verify_kernel(op, "float32", kernel, options, size=20_000)
    assert (fields["fault"], fields["cause"] is None) == (fault, fault is None)


def test_runs_their_period_and_the_map(cli):
    x = np.full((6, BLOCK_LENGTH // 4), 1.5, "float32")
    y = np.trunc(x)
    y[:, :100] = y[:, -50:] = 7
    np.save("x", x), np.save("y", y)
    row = x.shape[1]
    fields = json.loads(cli("verify trunc x.npy y.npy --json")[1])
    inner = [(start - 50, start + 100) for start in range(row, x.size, row)]
    expected = [(0, 100), *inner, (x.size - 50, x.size)]
    assert [(run["start"], run["stop"]) for run in fields["runs"]] == expected
    assert (fields["run_count"], fields["period"], fields["shape"]) == (7, row, [6, row])
    assert fields["map"].startswith("x.........x..........x")
    assert f"at [0, {row - 50}] to [1, 99]" in cli("verify trunc x.npy y.npy")[1]


def test_location_follows_the_plan_unless_overridden(cli):
    x = np.full(10**6, 1.5, "float16")
    plan = tiling.plan(x.size, 2, target="910B3")
    y = np.trunc(x)
    y[plan.tile_length : plan.former.length] = 0
    np.save("x", x), np.save("y", y)

    def get_location(options):
        return json.loads(cli(f"verify trunc x.npy y.npy --json {options}")[1])["place"]

    assert get_location("--target 910B3") == "core 0, all of the last tile"
    assert (
        get_location("--target 910B3 --cores 1 --tile 50000")
        == "core 0, elements 15,680 to 25,007 of tile 0"
    )
    assert get_location("") is None


def test_report_fits_80_columns(verify_kernel):
    out = verify_kernel(
        "trunc",
        "float16",
        make_tiled_kernel("trunc", MISPLACING_FAULTS["no core offset"]),
        text=True,
    )
    assert "On the plan: cores 1 to 39, all of each tile" in out
    assert max(map(len, out.splitlines())) <= 80


@pytest.mark.parametrize(
    ("files", "dtype", "hint"),
    [
        ("output/golden.bin input/input_x.bin", "float", "look swapped"),
        ("input/input_x.bin output/golden.bin", "half", "as float32"),
        ("input/input_x.bin input/input_x.bin", "float", None),
    ],
)
def test_hints_at_a_incorrect_command(cli, files, dtype, hint):
    cli(f"golden floor --dtype float --shape 5000 --out {Path()}")
    hints = json.loads(cli(f"verify floor {files} --dtype {dtype} --target A2 --json")[1])["hints"]
    assert hint in hints[0] if hint else hints == []


@pytest.mark.parametrize(
    ("faulty_count", "period"), [(64, 128), (1, 2), (16, 32), (7, 8), (2000, 2048)]
)
def test_periodic_fault_is_not_reported_as_a_range(verify_kernel, faulty_count, period):
    def kernel(x):
        # The phase puts correct elements inside each tile.
        return np.where((np.arange(len(x)) + 64) % period < faulty_count, 0, np.trunc(x))

    fields = verify_kernel("trunc", "float16", kernel, size=40 * 4 * TILE)
    assert fields["place"] == "cores 0 to 39, here and there in each tile"
