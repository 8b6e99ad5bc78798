"""Sizes and splits. The expected values are those of Ascend C's own tests, docs and source."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import TARGET_OPS, run_python

from jax_trunc import tiling

SQUARE = (128, 128)


@pytest.mark.parametrize(
    ("op", "target", "shape", "type_size", "bounds", "factor"),
    [
        ("trunc", None, SQUARE, 4, (65536, 256), 1),
        ("trunc", None, SQUARE, 2, (65536, 512), 2),
        ("trunc", None, (512,), 2, (2048, 512), 2),
        ("ceil", None, SQUARE, 4, (65536, 256), 1),
        ("ceil", None, SQUARE, 2, (65536, 512), 2),
        ("ceil", None, (512,), 2, (2048, 512), 2),
        ("floor", None, SQUARE, 4, (0, 0), 0),
        ("floor", None, SQUARE, 2, (65536, 512), 2),
        ("floor", None, (512,), 2, (2048, 512), 2),
        ("sign", None, SQUARE, 4, (196608, 768), 3),
        ("sign", None, SQUARE, 2, (98304, 768), 3),
        ("frac", None, SQUARE, 4, (0, 0), 0),
        ("frac", None, SQUARE, 2, (131072, 1024), 4),
        ("round", 2201, SQUARE, 4, (0, 0), 0),
        ("round", 2201, SQUARE, 2, (32768, 256), 1),
        ("round", 2002, SQUARE, 4, (65536, 256), 1),
        ("round", 2002, SQUARE, 2, (65536, 512), 2),
        # Where upstream is silent.
        ("round", 3510, SQUARE, 2, (0, 0), 0),
        ("trunc", 3510, SQUARE, 2, (65536, 512), 2),
        ("trunc", None, (0, 4), 2, (512, 512), 2),
        ("trunc", None, SQUARE, 1, (65536, 512), 2),
        ("trunc", None, SQUARE, 8, (131072, 256), 1),
        ("trunc", None, np.array([2**20, 2**20], "int32"), 4, (2**42, 256), 1),
    ],
)
def test_scratch_bounds_and_factors(op, target, shape, type_size, bounds, factor):
    for reuse in (False, True):
        assert tiling.max_min_tmp_size(shape, type_size, reuse, op=op, target=target) == bounds
    assert tiling.tmp_buffer_factor_size(type_size, op=op, target=target) == (factor, 0)


@pytest.mark.parametrize(
    ("curr_buff", "type_size", "factors", "expected"),
    [
        (8192, 2, [(2, 0)], 2048),
        (8192, 2, [(2, 0), (3, 2048)], 1024),
        (8192, 4, [(0, 0), (1, 0)], 2048),
        (8192, 4, [(0, 0)], None),
        (100, 2, [(2, 0)], 128),
        (100, 4, [(1, 0)], 64),
    ],
)
def test_current_shape_size(curr_buff, type_size, factors, expected):
    assert tiling.current_shape_size(curr_buff, type_size, *factors) == expected


@pytest.mark.parametrize(
    ("tmp_bytes", "count", "expected"),
    [
        (256, 256, (64, 4, 0)),
        (400, 100, (96, 1, 4)),
        (512, 1024, (128, 8, 0)),
        (4000, 1000, (992, 1, 8)),
        (4096, 1024, (1024, 1, 0)),
        (4096, 10, (10, 1, 0)),
        (256, 0, (0, 1, 0)),
    ],
)
def test_trunc_splits(tmp_bytes, count, expected):
    assert tiling.split(count, tmp_bytes, 4) == expected


def test_hosts_minimum_applies_although_the_kernel_could_run_on_128_bytes():
    with pytest.raises(ValueError, match="at least 256 bytes"):
        tiling.split(100, 128, 4)


@pytest.mark.parametrize(
    ("op", "target", "for_float", "for_half"),
    [
        ("trunc", None, 1536, 1536),
        ("ceil", 2002, 1536, 1536),
        ("floor", None, None, 1536),
        ("round", 2201, None, 1536),
        ("round", 2002, 1536, 768),
        ("sign", None, 512, 1024),
        ("frac", None, None, 768),
        ("sign", 3510, None, None),
    ],
)
def test_elements_per_pass_with_6200_bytes(op, target, for_float, for_half):
    assert tiling.split_count(6200, 4, op=op, target=target) == for_float
    assert tiling.split_count(6200, 2, op=op, target=target) == for_half


@given(
    st.integers(0, 2**40),
    st.integers(0, 2**20),
    st.sampled_from([1, 2, 4, 8]),
    st.sampled_from(TARGET_OPS),
    st.sampled_from([None, 2002, 2201, 3510]),
)
def test_any_allowed_scratch_covers_the_count(count, extra_bytes, type_size, op, target):
    minimum = tiling.max_min_tmp_size(count, type_size, op=op, target=target).min_value
    split_count, passes, tail = tiling.split(
        count, minimum + extra_bytes, type_size, op=op, target=target
    )
    assert split_count * passes + tail == count
    assert (passes, tail) == (1, 0) or (split_count % 32 == 0 and tail < split_count < count)


@pytest.mark.parametrize(
    ("canonical", "spellings"),
    [
        ("ascend310p", ["Ascend310P3", "310p", 2002, "Atlas inference"]),
        (
            "ascend910b",
            ["Ascend910B", "910B3", "Ascend910B4-1", "910b2c", "a2", " Atlas A2", "2201"],
        ),
        ("ascend910_93", ["Ascend910_9391", "910_93", "Atlas A3", "A3"]),
        ("ascend950", ["Ascend950PR_9599", "950DT", "ASCEND950", np.int32(3510)]),
        ("ascend310b", ["Ascend310B4", "Atlas 200I/500 A2", 3002]),
    ],
)
def test_target_spellings(canonical, spellings):
    assert {tiling.find_target(name, "floor").name for name in spellings} == {canonical}


def list_soc_names(family, names):
    return [f"Ascend{family}{name}" for name in names.split()]


@pytest.mark.parametrize(
    ("arch", "cores", "names"),
    [
        (3002, 1, list_soc_names("310B", "1 2 3 4")),
        (2002, 10, ["Ascend310P1"]),
        (2002, 8, list_soc_names("310P", "3 5 7")),
        (3510, 28, ["Ascend350_354f"]),
        (3510, 32, ["Ascend350_355e"]),
        (
            2201,
            48,
            list_soc_names("910B", "1 2 2C") + list_soc_names("910_", "9381 9382 9391 9392"),
        ),
        (2201, 40, list_soc_names("910B", "3 4 4-1") + list_soc_names("910_", "9362 9363 9372")),
        (3510, 8, ["Ascend950PR_950z"]),
        (3510, 16, list_soc_names("950DT_950", "x y")),
        (
            3510,
            56,
            list_soc_names("950DT_957", "1 2 3 4 5 6 7 8")
            + list_soc_names("950PR_957", "9 b bx c d"),
        ),
        (
            3510,
            64,
            list_soc_names("950DT_958", "1 1x 2 2x 3 4 5 6 7 8")
            + list_soc_names("950PR_958", "9 b"),
        ),
        (
            3510,
            72,
            list_soc_names("950DT_95", "91 92 95 96 A1 A2") + list_soc_names("950PR_", "9599"),
        ),
        (3113, 1, ["Kirin9030"]),
        (3003, 1, ["KirinX90"]),
    ],
)
def test_each_soc_has_its_own_architecture_and_cores(arch, cores, names):
    profiles = [tiling.find_target(name, "floor") for name in names]
    assert [(profile.arch, profile.cores) for profile in profiles] == [(arch, cores)] * len(names)


@pytest.mark.parametrize("row", tiling.TARGETS, ids=lambda row: row.name)
def test_every_name_in_the_output_is_a_target(row):
    assert tiling.find_target(row.name, "floor") == tiling.find_target(row.product, "floor") == row
    assert tiling.find_target(f"dav-{row.arch}", "floor").arch == row.arch


def test_each_architectures_usable_buffer():
    assert {row.arch: row.ub_bytes for row in tiling.TARGETS} == {
        **dict.fromkeys((2002, 3510), 253_952),
        2201: 188_160,
        **dict.fromkeys((3002, 5102), 245_760),
        **dict.fromkeys((3003, 3113), 112_640),
        **dict.fromkeys((5162, 9201), None),
    }
    assert tiling.find_target("950", "trunc").ub_bytes == 253_952


def test_newer_architectures_share_3510s_kernels():
    archs = (9201, 5102, 5162, 3003, 3113)
    assert {tiling.find_target(arch, "trunc").chain for arch in archs} == {"3510"}


@pytest.mark.parametrize("name", ["Ascend910", "Atlas training", 1001, "310P Vector Core", "310B"])
def test_products_without_the_operation_are_rejected(name):
    with pytest.raises(ValueError, match=r"ceil is not supported.*ascend910b"):
        tiling.find_target(name, "ceil")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tiling.max_min_tmp_size((4, -1), 2), ValueError, "shape must be at least 0"),
        (lambda: tiling.max_min_tmp_size((4.0,), 2), TypeError, "shape must be a static integer"),
        (lambda: tiling.max_min_tmp_size(4, 16), ValueError, "type_size is the bytes"),
        (lambda: tiling.max_min_tmp_size(4, 2, op="abs"), ValueError, "set op to one of"),
        (lambda: tiling.current_shape_size(512, 2), TypeError, "factors"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("statement", "unloaded"),
    [
        ("import jax_trunc.tiling", "jax numpy jax_trunc.lowering"),
        ("import jax_trunc.lowering", "jax_trunc.testing jax_trunc._rounding"),
        ("import jax_trunc.cli.verify, jax_trunc.cli.golden", "jax jax_trunc.lowering"),
        ("from jax_trunc import *", "rich tiling lowering"),
    ],
)
def test_each_layer_imports_only_what_it_needs(statement, unloaded):
    loaded = run_python(f"{statement}; import sys; print(*sys.modules)").split()
    assert not set(unloaded.split()) & set(loaded)
