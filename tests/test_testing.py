"""`jax_trunc.testing` and `jax-trunc check`."""

import functools
import json
import math

import jax.numpy as jnp
import numpy as np
import pytest
from support import TARGET_NAMES, TARGET_OPS, assert_same_bits

import jax_trunc as jt
from jax_trunc.selfcheck import differential
from jax_trunc.testing import assert_exact, bit_patterns, check, compare, reference


@pytest.mark.parametrize(
    ("op", "scalar"),
    [
        ("trunc", math.trunc),
        ("floor", math.floor),
        ("ceil", math.ceil),
        ("round", round),
        ("round_away", lambda x: math.floor(abs(x) + 0.5)),
        ("sign", lambda x: x != 0),
        ("frac", lambda x: math.fmod(x, 1)),
    ],
)
def test_oracle_agrees_with_pythons_own_arithmetic(op, scalar):
    x = bit_patterns("float16")
    x = x[np.isfinite(x)]
    expected = [math.copysign(scalar(value), value) for value in x.tolist()]
    assert_same_bits(reference(op, x), np.array(expected, "float16"))


@pytest.mark.parametrize(("dtype", "mantissa_bits"), [("float32", 23), ("float64", 52)])
def test_wide_patterns_have_every_exponent_and_the_hard_mantissas(dtype, mantissa_bits):
    x = bit_patterns(dtype)
    heads = x.view(f"uint{8 * x.itemsize}") >> mantissa_bits
    assert len(np.unique(heads)) == 2 ** (8 * x.itemsize - mantissa_bits)
    below_half = np.nextafter(np.array(0.5, dtype), np.array(0, dtype))
    assert all(
        value in x
        for value in (2.5, -3.5, below_half, 2.0**mantissa_bits - 0.5, 2.0**mantissa_bits + 1)
    )


def test_compare_sorts_differences_by_kind():
    actual = np.array([0.0, np.nan, 1, 3, 9, -np.nan, 5], "float16")
    expected = np.array([-0.0, 1, np.nan, 2, 2, np.nan, 5], "float16")
    report = compare(actual, expected)
    kinds = ("sign of zero", "unexpected NaN", "missing NaN", "off by one", "other value")
    assert report.kinds == dict.fromkeys(kinds, 1)
    assert (report.total, report.differences, bool(report)) == (7, 5, False)
    assert "[0] expected -0.0 (0x8000), got 0.0 (0x0000)" in str(report)


def test_compare_rejects_another_dtype_or_shape():
    with pytest.raises(TypeError, match="dtype"):
        compare(np.ones(2, "float16"), np.ones(2, "float32"))
    with pytest.raises(ValueError, match="shape"):
        compare(np.ones((2, 1)), np.ones(2))


def test_check_finds_the_subnormal_fault_of_jnp_floor(on_cpu):
    report = check(jnp.floor, "floor", "bfloat16")
    assert report.differences == 127
    assert "subnormal" in report.cause
    with pytest.raises(AssertionError, match="subnormal"):
        assert_exact(jnp.floor, "floor", jnp.float32)


@pytest.mark.parametrize("fn", [jt.floor, np.floor, lambda x: np.floor(x, out=x)])
def test_check_passes_an_exact_implementation(fn):
    assert check(fn, "floor", "float16").total == 65536
    assert_exact(fn, "floor", "float32")


def test_check_accepts_pytorch_functions():
    torch = pytest.importorskip("torch")
    assert check(torch.trunc, "trunc", "bfloat16")
    assert check(lambda t: t.round_(), "round", torch.float16)
    assert "tie rule" in check(torch.round, "round_away", "float32").cause


def test_compare_accepts_pytorch_tensors():
    torch = pytest.importorskip("torch")
    x = torch.tensor([[1.5, -2.5], [3.0, 0.0]], dtype=torch.bfloat16, requires_grad=True).T
    assert compare(x.floor(), np.array([[1, 3], [-3, 0]], "bfloat16"))
    assert compare(x.floor(), x.trunc()).kinds == {"off by one": 1}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("target", TARGET_NAMES)
def test_target_accepts_its_own_results_and_those_of_c(target, dtype):
    for op in TARGET_OPS:
        for model in (None, target):
            kernel = functools.partial(reference, op, target=model)
            assert_exact(kernel, op, dtype, target=target)


@pytest.mark.parametrize(
    ("op", "dtype", "target", "not_judged"),
    [
        ("trunc", "float16", "A2", 2048),  # NaN and infinities
        ("trunc", "float16", "950", 0),
        ("floor", "float16", "950", 0),
        ("floor", "bfloat16", "950", 2 * 127),  # subnormals
        ("trunc", "bfloat16", "A2", 0),
        ("trunc", "bfloat16", "310P", 2 * 98 * 128),  # from 2**31 up
        ("sign", "bfloat16", "310P", 2 * 127),
    ],
)
def test_check_counts_a_targets_unspecified_cases_separately(op, dtype, target, not_judged):
    assert check(getattr(jt, op), op, dtype, target=target).not_judged == not_judged


@pytest.mark.parametrize("op", ["floor", "ceil", "sign", "frac"])
def test_only_a_target_permits_flushed_subnormals(op):
    def flush_and_round(x):
        return reference(op, np.where(abs(x) < np.finfo("float32").tiny, x * 0, x))

    assert check(flush_and_round, op, "float32", target="A2")
    assert check(flush_and_round, op, "float32").fault == "subnormal"


def test_check_verifies_a_cast():
    assert check(lambda x: x.astype("bfloat16"), "round", "float32", to="bfloat16")
    assert (
        check(lambda x: x.astype("bfloat16"), "trunc", "float32", to="bfloat16").fault == "rounding"
    )
    overflowing = functools.partial(check, lambda x: x.astype("float8_e4m3fn"), "round", "float16")
    assert overflowing(to="float8_e4m3fn", saturate=False)
    assert not overflowing(to="float8_e4m3fn")
    with pytest.raises(TypeError, match="must return int8"):
        check(np.floor, "floor", "float16", to="int8")


def test_unspecified_sign_does_not_permit_a_incorrect_value():
    report = check(
        lambda x: np.where(abs(x) < 1, x, np.trunc(x)) + 0, "trunc", "float16", target="A2"
    )
    assert report.differences == 2 * 0x3BFF


def test_check_never_lets_float64_be_narrowed():
    with pytest.raises(TypeError, match="jax_enable_x64"):
        check(jnp.floor, "floor", "float64")


@pytest.mark.usefixtures("fast_compilation")
def test_check_command_passes_and_reports_jnp_as_a_finding(cli, on_cpu):
    status, out, _ = cli("check --op trunc --op sign")
    assert status == 0
    assert "[9.33 -8.07 -6.38 8.45 5.83 6.46 4.18 1.93] → [9 -8 -6 8 5 6 4 1]" in out
    assert "jnp.sign" in out[out.index("Findings about jax.numpy") :]
    assert max(map(len, out.splitlines())) <= 80


@pytest.mark.usefixtures("fast_compilation")
def test_check_command_fails_when_a_library_function_is_incorrect(cli, monkeypatch):
    monkeypatch.setitem(differential.LIBRARY_FUNCTIONS, "round_away", jt.round)
    status, out, _ = cli("check --op round_away --json")
    fields = json.loads(out)
    assert (status, fields["ok"]) == (1, False)
    assert all(sweep["oracle"]["differences"] for sweep in fields["sweeps"])
    assert all(form["differences"] for form in fields["call_forms"])


@pytest.mark.usefixtures("fast_compilation")
def test_check_command_fails_when_a_cast_is_incorrect(cli, monkeypatch):
    monkeypatch.setattr(jt, "cast", lambda x, to, rounding: x.astype("float32").astype(to))
    status, out, _ = cli("check --op floor --to int8")
    assert status == 1
    assert "FAIL: floor of bfloat16 to int8" in out


def test_exhaustive_blocks_count_through_all_the_patterns():
    end = 0
    for block in differential.iter_pattern_blocks(np.dtype("float32"), exhaustive=True):
        np.testing.assert_array_equal(block.view("uint32")[[0, -1]], [end, end + len(block) - 1])
        end += len(block)
    assert end == 2**32
