"""`golden`, `verify` and `plan` for kernels that are an Ascend `Cast`."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest

from jax_trunc import tiling
from jax_trunc.testing import check, compare, reference

INPUT, GOLDEN = "data/input/input_x.bin", "data/output/golden.bin"


@pytest.fixture
def verify_kernel(cli):
    """Runs `kernel` on the data of `golden`, and returns the JSON of `verify`."""

    def run(op, dtype, options, kernel, size=3000, tiling_options=""):
        options = f"--dtype {dtype} --shape {size} {options}"
        assert cli(f"golden {op} --out data {options}")[0] == 0
        assert cli(f"verify {op} {INPUT} {GOLDEN} {options}")[0] == 0
        with np.errstate(all="ignore"):
            kernel(np.fromfile(INPUT, dtype)).tofile("y.bin")
        status, out, _ = cli(f"verify {op} {INPUT} y.bin --json {options} {tiling_options}")
        fields = json.loads(out)
        assert status == (0 if fields["ok"] else 1)
        return fields

    return run


def saturate_to_float8(x, nan=np.nan):
    return np.where(np.isnan(x), nan, np.clip(x, -448, 448)).astype("float8_e4m3fn")


def wrap_to_int8(x, through="int64"):
    return reference("round", x, to=through).astype("int8")


def round_half_to_odd(x):
    truncated = reference("trunc", x, to="float16")
    return (truncated.view("uint16") | (abs(truncated.astype(x.dtype)) < abs(x))).view("float16")


FLOAT8 = "--to fp8_e4m3fn_t --target 950"
KERNELS = [
    ("round", "float32", f"{FLOAT8} --saturate", lambda x: x.astype("float8_e4m3fn"), "saturation"),
    (
        "round",
        "float32",
        f"{FLOAT8} --saturate",
        functools.partial(saturate_to_float8, nan=0),
        "ok",
    ),
    ("round", "float32", f"{FLOAT8} --saturate", saturate_to_float8, "ok"),
    (
        "round",
        "float32",
        f"{FLOAT8} --saturate",
        functools.partial(saturate_to_float8, nan=448),
        "nan",
    ),
    ("round", "float32", f"{FLOAT8} --no-saturate", saturate_to_float8, "saturation"),
    ("round", "float32", FLOAT8, lambda x: x.astype("float8_e4m3fn"), "ok"),
    ("floor", "float32", "--to float --target A2", np.floor, "ok"),
    ("floor", "float32", "--to float --target A2", np.copy, "unwritten"),
    ("CAST_ROUND", "float32", "--to float --target 310B", np.rint, "rounding"),
    ("floor", "float32", "--to float", np.copy, "ok"),
    ("rint", "float16", "--to int8 --target A2 --no-saturate", wrap_to_int8, "ok"),
    ("rint", "float16", "--to int8 --target A2", wrap_to_int8, "saturation"),
    (
        "rint",
        "float16",
        "--to int8",
        lambda x: np.rint(x).astype("int64").astype("int8"),
        "saturation",
    ),
    ("CAST_ODD", "float32", "--to half --target 310P", round_half_to_odd, "ok"),
    ("CAST_NONE", "float32", "--to half --target 310P", round_half_to_odd, "rounding"),
    (
        "cast_trunc",
        "float64",
        "--to int32 --target 950",
        lambda x: reference("trunc", x, to="int32"),
        "ok",
    ),
    (
        "floor",
        "float32",
        "--to int8 --target 3003",
        lambda x: reference("floor", x, to="int8"),
        "ok",
    ),
]


@pytest.mark.parametrize(("op", "dtype", "options", "kernel", "verdict"), KERNELS)
def test_verdict_and_fault(verify_kernel, op, dtype, options, kernel, verdict):
    fields = verify_kernel(op, dtype, options, kernel)
    assert ("ok" if fields["ok"] else fields["fault"], fields["not_judged"]) == (verdict, 0)


def test_cause_says_that_the_kernel_wraps(verify_kernel):
    assert "wraps around" in verify_kernel("round", "float16", "--to int8", wrap_to_int8)["cause"]


@pytest.mark.parametrize(("op", "other"), [("round", "round_away"), ("CAST_ROUND", "round")])
def test_other_tie_rule_is_named_in_both_conventions(verify_kernel, op, other):
    cause = verify_kernel(
        op, "float16", "--to int8", functools.partial(reference, other, to="int8")
    )["cause"]
    assert all(name in cause for name in ("round, CAST_RINT", "round_away, CAST_ROUND"))


def test_wrapping_keeps_the_low_bits():
    x = np.float32([300.5, -129, 2.0**40 + 2**17, -(2.0**63), 2.0**64 + 2.0**41, np.nan])
    for to, bits in (("int4", 4), ("uint8", 8), ("int32", 32), ("int64", 64), ("uint64", 64)):
        results = reference("trunc", x, to=to, saturate=False).tolist()
        assert [value % 2**bits for value in results] == [
            int(v) % 2**bits for v in np.nan_to_num(x).tolist()
        ]


def test_testing_module_follows_the_same_rules():
    assert check(np.floor, "floor", "float32", to="float32", target="A2")
    assert not check(np.copy, "floor", "float32", to="float32", target="A2")
    assert check(wrap_to_int8, "round", "float16", to="int8", saturate=False)
    assert compare(np.int8([-1, -8, 7]).view("int4"), np.array([-1, -8, 7], "int4"))
    with pytest.raises(ValueError, match="no Cast from float32 to int8"):
        check(np.floor, "floor", "float32", to="int8", target="A2")


@pytest.mark.parametrize(
    ("content", "options", "status"),
    [
        ([0x0F, 0x0D, 0x02, 0x09], "", 0),
        ([0xFF, 0xFD, 0x02, 0xF9], "", 0),
        ([0xFF, 0xFD, 0x12, 0xF9], "", 1),
        ([0xDF, 0x92], "", 0),
        ([0xFD, 0x29], "", 1),
        ([0xDF, 0x92] + [0] * 30, "--packed", 0),
        ([0x0F, 0x0D, 0x02, 0x09] + [0] * 28, "", 0),
        ([0x0F, 0x0D, 0x02, 0x09], "--packed", 2),
        ([0xDF, 0x92, 0], "", 2),
    ],
)
@pytest.mark.parametrize("name", ["y.bin", "y.npy"])
def test_int4_layouts(cli, name, content, options, status):
    np.save("x", np.float16([-1, -3, 2, -7]))
    np.uint8(content).tofile("y.bin"), np.save("y", np.uint8(content))
    assert cli(f"verify round x.npy {name} --to int4b_t {options}")[0] == status


def test_ambiguous_size_gets_a_hint(cli):
    np.save("x", np.float16([-1, -3, 2, -7]))
    np.uint8([0xDF, 0x92] + [0] * 30).tofile("y.bin")
    status, out, _ = cli("verify round x.npy y.bin --to int4")
    assert (status, "--packed" in out) == (1, True)


@pytest.mark.parametrize("size", [1001, 2**18 + 2])
@pytest.mark.parametrize(
    ("types", "path"),
    [("--dtype bf16 --to fp4x2_e2m1_t", GOLDEN), ("--dtype fp4x2_e2m1_t --to bf16", INPUT)],
)
def test_golden_writes_packed_files(cli, types, path, size):
    options = f"{types} --target 950"
    assert cli(f"golden round --shape {size} --out data --packed {options}")[0] == 0
    assert Path(path).stat().st_size == (size + 1) // 2
    status, out, _ = cli(f"verify round {INPUT} {GOLDEN} {options} --json")
    assert (status, json.loads(out)["total"]) == (0, size)


@pytest.mark.parametrize("command", ["golden {op} --out data", "plan --op {op}"])
@pytest.mark.parametrize(
    ("op", "options", "cause"),
    [
        ("round", "--to int8", "float16 to int16, int32, float32, int4, int8, uint8; bfloat16 to"),
        ("odd", "--to bf16", "no mode odd"),
        ("CAST_NONE", "--to int32", "no mode CAST_NONE"),
        ("floor", "--to half --target 310P", "use odd (CAST_ODD), round (CAST_NONE)"),
        ("CAST_HYBRID", "--to half", "invalid choice"),
        ("sign", "--to half", "cannot round by sign"),
        (
            "round",
            "--to fp8_e4m3",
            "float8_e4m3fn (Ascend's fp8_e4m3fn_t, without infinity) or float8_e4m3 ",
        ),
    ],
)
def test_unsupported_cast_is_status_2(cli, command, op, options, cause):
    status, out, err = cli(
        f"{command.format(op=op)} --dtype float --shape 64 --target A2 {options}"
    )
    assert (status, out, cause in err) == (2, "", True)


def simulate_data_copy(plan, *bit_widths):
    """Returns the elements that arrive, when each copy is rounded down to whole 32-byte blocks."""
    is_written, start = np.zeros(plan.total_length + plan.padding, bool), 0
    for group in (plan.former, plan.tail):
        for length in ([plan.tile_length] * group.tiles + [group.last_tile]) * group.cores:
            is_written[
                start : start + min(length * bits // 256 * 256 // bits for bits in bit_widths)
            ] = True
            start += length
    return is_written[: plan.total_length]


@pytest.mark.parametrize("size", [1, 333_333, 5_000_001])
@pytest.mark.parametrize(
    ("dtype", "to", "bit_widths"),
    [
        ("half", "int8", (16, 8)),
        ("half", "int4b_t", (16, 4)),
        (4, 8, (32, 64)),
        ("bf16", np.float32, (16, 32)),
    ],
)
def test_planned_cast_loses_nothing_to_whole_block_copies(size, dtype, to, bit_widths):
    plan = tiling.plan(size, dtype, to=to, target="910B3")
    assert simulate_data_copy(plan, *bit_widths).all()
    src_bytes, dst_bytes = (plan.tile_length * bits // 8 for bits in bit_widths)
    assert [buffer.size for buffer in plan.buffers] == [src_bytes] * 2 + [dst_bytes] * 2
    assert all(buffer.offset % 32 == 0 for buffer in plan.buffers)
    assert plan.used_bytes <= plan.ub_bytes


def test_plan_for_the_wider_dtype_alone_loses_elements():
    assert not simulate_data_copy(tiling.plan(333_333, 2, target="910B3"), 16, 8).all()
    assert not simulate_data_copy(tiling.plan(333_333, 4, target="910B3"), 32, 16).all()
    documented = tiling.plan(333_333, 2, target="910B3", tile_length=4096, reserved_bytes=32768)
    assert simulate_data_copy(documented, 32, 16).all()  # the advice for bfloat16


def test_verify_locates_a_fault_on_the_plan_of_the_cast(verify_kernel, cli):
    size, options = 2_000_003, "--to int8 --target 910B3"
    plan = json.loads(cli(f"plan --dtype half --shape {size} {options} --json")[1])
    start = 3 * plan["former"]["length"]

    def drop_one_tile(x):
        y = reference("round", x, to="int8")
        y[start : start + plan["tile_length"]] = 0
        return y

    assert (
        verify_kernel("round", "float16", options, drop_one_tile, size)["place"]
        == "core 3, all of tile 0"
    )


def test_ignored_count_of_a_cast_is_an_overrun(verify_kernel):
    kernel = functools.partial(reference, "round", to="int8")
    fields = verify_kernel("rint", "float16", "--to int8 --target A2 --count 1001", kernel)
    assert (fields["fault"], fields["runs"][0]["start"]) == ("overrun", 1001)


def test_int64_that_saturates_at_int32_is_narrowed(verify_kernel):
    fields = verify_kernel(
        "rint", "float32", "--to int64", lambda x: reference("round", x, to="int32").astype("int64")
    )
    assert fields["fault"] == "narrowed"


@pytest.mark.parametrize(
    ("length", "fault", "hint_count"), [(0, None, 0), (3, None, 1), (6, "overrun", 0)]
)
def test_results_past_the_count_are_an_overrun_unless_chance_explains_them(
    verify_kernel, length, fault, hint_count
):
    def kernel(x):
        y, stop = reference("round", x, to="int4").view("uint8"), 1002 + length
        y[stop + 1 :] = np.random.default_rng(0).integers(16, size=len(y) - stop - 1)
        y[stop] = 0
        return y

    fields = verify_kernel("rint", "float16", "--to int4 --target A2 --count 1002", kernel)
    assert (fields["fault"], len(fields["hints"])) == (fault, hint_count)


def test_unwritten_end_of_each_tile_may_include_the_padding(verify_kernel):
    size, tile = 40 * 2048 - 25, 1024

    def kernel(x):
        return reference("round", x, to="uint8") * (np.arange(size) % tile < tile - 32)

    fields = verify_kernel(
        "rint", "float16", "--to uint8 --target A2", kernel, size, f"--tile {tile}"
    )
    assert fields["place"] == "cores 0 to 39, the last 32 elements of each tile"


@pytest.mark.parametrize("to", ["float8_e4m3fn", "float8_e5m2"])
def test_950_casts_to_float8_only_to_nearest_even(to):
    x = np.float32([1.1])
    assert reference("round", x, to=to, target="950") == x.astype(to)
    for rounding in ("trunc", "floor", "ceil", "round_away", "odd"):
        with pytest.raises(ValueError, match=r"has no mode .* use round \(CAST_RINT\)$"):
            reference(rounding, x, to=to, target="950")
