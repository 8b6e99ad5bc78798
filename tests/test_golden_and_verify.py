import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support import (
    ROUNDINGS,
    TARGET_NAMES,
    TARGET_OPS,
    assert_same_bits,
    compute_expected,
    make_random_array,
)

from jax_trunc.testing import reference
from jax_trunc.testing.arrays import BLOCK_LENGTH

INPUT, GOLDEN = Path("data/input/input_x.bin"), Path("data/output/golden.bin")


@pytest.fixture
def verify(cli):
    def run(op, x, actual, options=""):
        x.tofile("x.bin")
        actual.astype(x.dtype).tofile("y.bin")
        status, out, _ = cli(f"verify {op} x.bin y.bin --dtype {x.dtype} --json {options}")
        fields = json.loads(out)
        assert status == (0 if fields["ok"] else 1)
        return fields

    return run


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_ties_away_from_zero_among_100000_other_values(verify):
    x = make_random_array(100_010) * 1000
    x[x % 1 == 0.5] = 1
    x[500:510] = np.arange(-4.5, 5)
    fields = verify("round", x, reference("round_away", x))
    assert fields["kinds"] == {"off by one": 6}
    assert "tie rule" in fields["cause"]
    assert "away from zero" in fields["cause"]


@pytest.mark.parametrize("initial_content", ["zeros", "the input", "NaN"])
@pytest.mark.parametrize("size", [100_007, 2 * BLOCK_LENGTH + 7])
def test_tail_that_was_never_written(verify, initial_content, size):
    x = make_random_array(size) * 100
    actual = np.trunc(x)
    start = 100_000
    fills = {"zeros": 0, "the input": x[start:], "NaN": np.nan}
    actual[start:] = fills[initial_content]
    assert "tail from index 100000" in verify("trunc", x, actual)["cause"]


def test_tail_is_found_where_its_first_elements_are_equal_by_chance(verify):
    x = np.array([2.5] * 16 + [0.5, 0.25, 3.5], "float32")
    assert "tail from index 16" in verify("trunc", x, np.array([2] * 16 + [0] * 3))["cause"]


@pytest.mark.parametrize("position", [0, 50, 99])
def test_off_by_one_that_a_relative_tolerance_hides(verify, position):
    x = make_random_array(100)
    x[position] = 20000.5
    actual = np.trunc(x)
    actual[position] = 20001
    fields = verify("trunc", x, actual)
    assert fields["fault"] == "rounding"
    assert fields["examples"] == [
        {
            "index": position,
            "input": {"value": "20000.5", "hex": "0x469c4100"},
            "expected": {"value": "20000.0", "hex": "0x469c4000"},
            "actual": {"value": "20001.0", "hex": "0x469c4200"},
        }
    ]


@pytest.mark.parametrize("position", [0, 50, 99])
def test_one_nan(verify, position):
    x = make_random_array(100, "float16")
    actual = np.ceil(x)
    actual[position] = np.nan
    fields = verify("ceil", x, actual, "--target A2")
    assert fields["kinds"] == {"unexpected NaN": 1}
    assert "NaN" in fields["cause"]


@pytest.mark.parametrize(
    ("op", "kernel", "cause"),
    [
        ("trunc", np.floor, "another rounding mode: down (floor)"),
        ("floor", np.trunc, "toward zero (trunc)"),
        ("trunc", np.rint, "ties to even"),
        ("round", lambda x: np.floor(x + 0.5), "floor(x + 0.5)"),
        ("ceil", lambda x: np.ceil(x) + 0, "a lost sign of zero"),
        ("trunc", lambda x: reference("trunc", x, target="310P"), "int32 saturation"),
        ("sign", lambda x: np.sign(np.where(abs(x) < 1e-38, x * 0, x)), "subnormal"),
        ("frac", np.zeros_like, "tail from index 0"),
    ],
)
def test_golden_inputs_expose_each_classic_fault(cli, verify, op, kernel, cause):
    cli(f"golden {op} --dtype float --shape 1000 --out data")
    x = np.fromfile(INPUT, "float32")
    with np.errstate(invalid="ignore"):
        assert cause in verify(op, x, kernel(x))["cause"]


def test_scattered_mismatches_have_no_cause(verify):
    x = make_random_array(1000)
    actual = np.trunc(x)
    actual[[10, 500]] = 77, -1234
    fields = verify("trunc", x, actual)
    assert (fields["differences"], fields["cause"]) == (2, None)


def test_unspecified_cases_are_counted_separately(verify):
    x = np.array([np.nan, 3e9, -0.5, 1.5], "float32")
    fields = verify("trunc", x, np.array([5, 5, 0, 1]), "--target 310P")
    assert (fields["ok"], fields["not_judged"]) == (True, 2)


def test_elements_past_count_are_not_verified(verify):
    x, actual = np.full(8, 1.5, "float16"), np.array([1] * 5 + [9] * 3)
    assert verify("trunc", x, actual, "--count 5")["ok"]
    assert not verify("trunc", x, actual, "--count 6")["ok"]


@pytest.mark.parametrize("target", [None, *TARGET_NAMES])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_golden_data_is_correct_specified_and_shows_a_dropped_tail(cli, target, dtype):
    options = f"--dtype {dtype} --count 900" + (f" --target {target}" if target else "")
    for op in TARGET_OPS:
        assert cli(f"golden {op} --shape 10,101 --out data {options}")[0] == 0
        x, golden = np.fromfile(INPUT, dtype), np.fromfile(GOLDEN, dtype)
        assert_same_bits(golden, compute_expected(op, x, 900, target=target))
        assert np.all((golden[880:900] != 0) & (golden[880:900] != x[880:900]))
        status, out, _ = cli(f"verify {op} {INPUT} {GOLDEN} {options} --json")
        assert (status, json.loads(out)["not_judged"]) == (0, 0)


@pytest.mark.parametrize("dtype", ["bf16", "double", "float8_e4m3fnuz", "float4_e2m1fn"])
@pytest.mark.parametrize("size", [1, 300_001])
def test_golden_and_verify_agree_on_other_dtypes(cli, dtype, size):
    assert cli(f"golden round_away --dtype {dtype} --shape {size} --out data")[0] == 0
    assert cli(f"verify round_away {INPUT} {GOLDEN} --dtype {dtype}")[0] == 0
    assert cli(f"verify round_away {INPUT} {INPUT} --dtype {dtype}")[0] == 1


@pytest.mark.parametrize(
    ("to", "target"),
    [
        *((to, "") for to in ("half", "int8", "uint2", "float8_e4m3fn", "float8_e8m0fnu")),
        *((to, "--target A2") for to in ("half", "bf16", "int16", "float")),
    ],
)
def test_golden_distinguishes_the_roundings_of_a_cast(cli, to, target):
    options = f"--dtype float --to {to} --count 1900 {target}"
    # Powers of two have one tie rule, and neither they nor unsigned integers are negative.
    equivalent_modes = {"float8_e8m0fnu": ("floor", "round_away"), "uint2": ("floor",)}.get(to, ())
    roundings = [each for each in ROUNDINGS if each not in equivalent_modes]
    for written in roundings:
        assert cli(f"golden {written} --shape 2000 --out data {options}")[0] == 0
        for verified in roundings:
            fields = json.loads(cli(f"verify {verified} {INPUT} {GOLDEN} {options} --json")[1])
            expected = (True, None) if verified == written else (False, "rounding")
            assert (fields["ok"], fields["fault"]) == expected, (written, verified)


def test_output_may_be_padded_to_a_whole_block(verify):
    x = make_random_array(1001, "float16")
    padded = np.append(np.trunc(x), [9] * 7)
    fields = verify("trunc", x, padded)
    assert (fields["ok"], fields["total"]) == (True, 1001)
    padded[1000] += 1
    assert verify("trunc", x, padded)["differences"] == 1


@pytest.mark.parametrize("op", ["trunc", "sign"])
@pytest.mark.parametrize("fill", [0, 1, -1, np.nan, "the input", "noise"])
def test_initial_buffer_content_is_not_overrun(verify, op, fill):
    x = make_random_array(2000)
    x[1000:1050] = 1.5
    actual = reference(op, x)
    actual[1000:] = {"the input": x[1000:], "noise": make_random_array(1000, seed=1)}.get(
        fill, fill
    )
    assert verify(op, x, actual, "--count 1000")["ok"]


def test_stale_results_that_match_by_chance_are_not_overrun(verify):
    x = make_random_array(2000)
    actual = np.append(np.sign(x[:1004]), np.sign(make_random_array(996, seed=1)))
    assert verify("sign", x, actual, "--count 1000")["ok"]


def test_seed_decides_the_data(cli):
    def generate_data(seed):
        cli(f"golden trunc --dtype half --shape 500 --seed {seed} --out data")
        return INPUT.read_bytes()

    assert generate_data(1) == generate_data(1) != generate_data(2)


@pytest.mark.parametrize(
    "saved",
    [
        make_random_array((4, 5), "bfloat16"),
        make_random_array((4, 5), ">f4"),
        make_random_array((4, 5), "float16").T,
        np.array([1 - 2.0**-40, 2.0**40 + 0.5]),
        np.float32(2.5),
    ],
    ids=["bfloat16", "big-endian", "transposed", "float64", "scalar"],
)
def test_npy_files_in_common_layouts(cli, saved):
    x = np.ascontiguousarray(saved, saved.dtype.name)
    np.save("x.npy", saved)
    np.save("y.npy", reference("trunc", x))
    assert cli("verify trunc x.npy y.npy")[0] == 0
    assert cli("golden trunc --input x.npy --out data")[0] == 0
    assert (INPUT.read_bytes(), GOLDEN.read_bytes()) == (
        x.tobytes(),
        reference("trunc", x).tobytes(),
    )


@pytest.mark.parametrize(
    ("dtype", "names"),
    [("float16", "half fp16 Float16 DT_FLOAT16 f16"), ("float32", "float FP32 torch.float32")],
)
def test_dtype_names_in_common_spellings(cli, dtype, names):
    np.save("x.npy", np.ones(2, dtype))
    assert {cli(f"verify Trunc x.npy x.npy --dtype {name}")[0] for name in names.split()} == {0}


def test_text_report_fits_80_columns_and_keeps_file_names_as_text(cli):
    out = cli("golden trunc --dtype double --shape 500 --out [red]x:smile:")[1]
    assert "[red]x:smile:" in out
    np.save("x.npy", np.array([-1.2345678901234567e-300, -0.5]))
    np.save("y.npy", np.array([-1.2345678901234567e-300, 0]))
    status, out, _ = cli("verify trunc x.npy y.npy")
    assert status == 1
    assert all(part in out for part in ("FAIL", "0x8000000000000000", "pass --target"))
    assert max(map(len, out.splitlines())) <= 80


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("verify trunc x.bin missing.bin --dtype half", "does not exist"),
        ("verify trunc x.bin . --dtype half", "not a regular file"),
        ("verify trunc x.bin empty.bin --dtype half", "is empty"),
        ("verify trunc x.bin odd.bin --dtype half", "truncated"),
        ("verify trunc x.npy cut.npy", "truncated"),
        ("verify trunc x.npy headless.npy", "truncated"),
        ("verify trunc x.bin short.bin --dtype half", "sizes differ"),
        ("verify trunc x.bin x.bin", "pass --dtype"),
        ("verify trunc x.npy x.bin --dtype float", "contains float16, but --dtype is float32"),
        ("verify trunc x.npy wide.npy", "contains float16, but 'wide.npy' contains float64"),
        ("verify trunc x.npy pickled.npy", "not a .npy of numbers"),
        ("verify trunc ints.npy ints.npy", "not a supported float"),
        ("verify trunc x.npy x.npz --dtype half", "not raw or .npy"),
        ("verify trunc x.npy x.npy --count 9", "only 8 elements"),
        ("verify trunc wide.npy wide.npy --target A2", "float16 and float32"),
        ("verify round_away x.npy x.npy --target A2", "ties to even only"),
        ("verify trunc x.npy x.npy --count 0", "nothing could be verified"),
        ("verify trunc huge.npy huge.npy --target 310P3", "nothing could be verified"),
        ("verify trunc 2x4.npy 4x2.npy", "shapes differ"),
        ("verify trunc 2x4.npy 2x4.npy --shape 4,2", "--shape is (4, 2)"),
        ("verify trunc x.npy twice.npy", "bytes after its array"),
        ("verify trunc x.npy unclosed.npy", "not a .npy of numbers"),
        ("verify trunc x.npy endless.npy", "not a .npy of numbers"),
        ("verify trunc x.npy negative.npy", "not a .npy of numbers"),
        ("verify trunc x.npy vast.npy", "truncated"),
        ("verify trunc x.npy x.npy --to int8", "contains float16, but --to is int8"),
        ("verify sign x.npy x.npy --to half", "a cast cannot round by sign"),
        ("verify trunc x.npy x.npy --saturate", "only a cast can saturate"),
        ("verify trunc x.npy x.npy --tile 0", "--tile must be at least 1"),
        ("golden trunc --dtype half --shape 8 --to bool --out data", "not a type to cast to"),
        ("golden trunc --dtype half --shape 8 --out ~nobody-here/x", "no user's home"),
        ("verify abs x.npy x.npy", "invalid choice"),
        ("golden trunc --out data", "pass --dtype and --shape"),
        ("golden trunc --input x.npy --shape 9 --out data", "--shape is 9"),
        ("golden trunc --dtype half --shape 8 --target gpu --out data", "unknown target"),
        ("golden trunc --dtype half --shape 1000000x1000000x1000 --out data", "free"),
        ("golden trunc --dtype half --shape 8 --out x.bin", "x.bin"),
    ],
)
def test_bad_input_is_one_line_and_status_2(cli, command, cause):
    x = make_random_array(8, "float16")
    arrays = {"x": x, "wide": x.astype(float), "ints": x.astype(int), "huge": np.float32([3e38])}
    for name, array in (arrays | {"2x4": x.reshape(2, 4), "4x2": x.reshape(4, 2)}).items():
        np.save(name, array)
    np.save("pickled", np.array([{}], object))
    np.savez("x", x)
    raw, npy = x.tobytes(), Path("x.npy").read_bytes()
    contents = {"x.bin": raw, "empty.bin": b"", "odd.bin": raw[:-1], "short.bin": raw[:-2]}
    contents |= {
        "cut.npy": npy[:-2],
        "headless.npy": npy[:20],
        "twice.npy": npy + npy,
        "unclosed.npy": npy.replace(b"}", b"("),
        "endless.npy": b"\x93NUMPY\x02\x00\xff\xff\xff\xff" + npy[10:],
        "negative.npy": npy.replace(b"(8,), }   ", b"(-2,-4),} "),
        "vast.npy": npy.replace(b"(8,), }" + b" " * 30, b"(8" + b"0" * 30 + b",), }"),
    }
    for name, content in contents.items():
        Path(name).write_bytes(content)
    before = read_all_files()
    status, out, err = cli(command)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err
    assert read_all_files() == before


def test_golden_never_overwrites_its_own_input(cli):
    cli("golden trunc --dtype half --shape 100 --out data")
    before, inode = read_all_files(), INPUT.stat().st_ino
    assert cli(f"golden floor --dtype half --input {GOLDEN} --out data")[0] == 2
    assert read_all_files() == before
    assert cli(f"golden floor --dtype half --input {INPUT} --out data")[0] == 0
    assert (INPUT.read_bytes(), INPUT.stat().st_ino) == (before[INPUT], inode)
    assert GOLDEN.read_bytes() != before[GOLDEN]


def test_interrupted_golden_leaves_the_old_files_and_no_others(cli, monkeypatch):
    def generate_then_interrupt(spec, *_):
        yield np.ones(10, spec.dtype)
        raise KeyboardInterrupt

    cli("golden trunc --dtype half --shape 100 --out data")
    before = read_all_files()
    monkeypatch.setattr("jax_trunc.cli.golden.generate_test_inputs", generate_then_interrupt)
    assert cli("golden floor --dtype half --shape 100 --out data")[0] == 130
    assert read_all_files() == before


def test_files_are_streamed(cli):
    size = 64 * BLOCK_LENGTH
    tracemalloc.start()
    cli(f"golden trunc --dtype half --shape {size} --out data")
    status = cli(f"verify trunc {INPUT} {GOLDEN} --dtype half")[0]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert status == 0
    assert peak < INPUT.stat().st_size / 3
