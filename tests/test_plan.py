import json
import re

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import TARGET_OPS

import jax_trunc as jt
from jax_trunc import tiling


@pytest.mark.parametrize(
    ("total", "former", "tail"),
    [
        (256000, (0, 0, 0, 0), (8, 32000, 10, 0)),
        (260096, (0, 0, 0, 0), (8, 32512, 10, 512)),
        (256064, (4, 32016, 10, 16), (4, 32000, 10, 0)),
        (258112, (4, 32272, 10, 272), (4, 32256, 10, 256)),
    ],
)
def test_documented_core_splits(total, former, tail):
    assert tiling.core_split(total, 2, cores=8, tile_length=3200) == (former, tail)
    plan = tiling.plan(total, 2, target="A2", cores=8)
    assert (plan.former[:2], plan.tail[:2]) == (former[:2], tail[:2])


@given(
    total=st.integers(1, 10**5) | st.integers(1, 10**12),
    dtype=st.sampled_from(["float16", "float32"]),
    target=st.sampled_from(["310P3", "910B2", "A3", "950", "3003"]),
    ops=st.lists(st.sampled_from(TARGET_OPS), min_size=1, unique=True),
    cores=st.none() | st.integers(1, 72),
    double_buffer=st.booleans(),
    reserved_bytes=st.integers(0, 110_000),
)
def test_every_plan_fits_is_aligned_and_covers_each_element_once(total, dtype, **options):
    size = 2 if dtype == "float16" else 4
    plan = tiling.plan((total,), size, **options)

    end = 0
    for buffer in plan.buffers:
        assert buffer.offset >= end
        assert buffer.offset % 32 == buffer.size % 32 == 0
        end = buffer.offset + buffer.size
    assert end == plan.used_bytes <= plan.ub_bytes
    sizes = {buffer.name: buffer.size for buffer in plan.buffers}
    assert sizes.pop("reserved", 0) >= options["reserved_bytes"]
    assert sizes.pop("tmp", 0) == plan.tmp_bytes
    assert list(sizes.values()) == [plan.tile_length * size] * (
        4 if options["double_buffer"] else 2
    )

    groups = (plan.former, plan.tail)
    assert sum(group.cores * group.length for group in groups) == total + plan.padding
    assert 0 <= plan.padding * size < 32
    for group in groups:
        assert group.tiles * plan.tile_length + group.last_tile == group.length
        assert group.length * size % 32 == 0

    # One more block a tile would take at most 8 x 32 more bytes.
    is_whole_share = plan.tile_length == max(group.length for group in groups)
    assert is_whole_share or plan.ub_bytes - plan.used_bytes < 8 * 32

    tile = jax.ShapeDtypeStruct((plan.tile_length,), dtype)
    for op in options["ops"]:
        call = getattr(jt, op)
        jax.eval_shape(
            lambda x, call=call: call(x, tmp_bytes=plan.tmp_bytes, target=plan.target), tile
        )


def iter_former_tail_tiles(plan):
    """The (start, length) of each tile, from those fields alone."""
    former, tail = plan.former, plan.tail
    for core in range(former.cores + tail.cores):
        group = former if core < former.cores else tail
        start = min(core, former.cores) * former.length + max(core - former.cores, 0) * tail.length
        yield from ((start + i * plan.tile_length, plan.tile_length) for i in range(group.tiles))
        if group.last_tile:
            yield start + group.tiles * plan.tile_length, group.last_tile


def iter_big_small_tiles(plan):
    t = plan.big_small
    for core in range(t.blockDim):
        start, tiles, last = core * t.bigCoreDataNum, t.finalBigTileNum, t.bigTailDataNum
        if core >= t.tailBlockNum:
            start -= (t.bigCoreDataNum - t.smallCoreDataNum) * (core - t.tailBlockNum)
            tiles, last = t.finalSmallTileNum, t.smallTailDataNum
        for i in range(tiles):
            yield start + i * t.tileDataNum, last if i == tiles - 1 else t.tileDataNum


@pytest.mark.parametrize("kernel", [iter_former_tail_tiles, iter_big_small_tiles])
@given(
    total=st.integers(1, 20_000) | st.sampled_from([2048, 4096, 4112]),
    cores=st.integers(1, 48),
    tile_length=st.sampled_from([None, 16, 64, 256, 4000]),
)
def test_kernel_that_reads_only_its_own_fields_covers_the_tensor(kernel, total, **options):
    plan, end = tiling.plan(total, 2, target="A2", **options), 0
    for start, length in kernel(plan):
        assert start == end
        assert 0 < length <= plan.tile_length
        end += length
    assert end == total + plan.padding


def test_chosen_tile_is_planned():
    plan = tiling.plan(10**6, 2, target="A2", tile_length=4096)
    assert (plan.tile_length, plan.tmp_bytes, plan.used_bytes) == (4096, 16384, 49152)


def test_operations_share_the_largest_scratch():
    plan = tiling.plan(10**9, 2, target="910B3", ops=("trunc", "sign"))
    assert plan.tile_length == 188160 // (4 + 3) // 2
    assert plan.tmp_bytes == 3 * 2 * plan.tile_length


def test_target_that_never_uses_scratch_gets_the_minimum():
    assert tiling.plan(10**9, 2, target="950").tmp_bytes == 512


@pytest.mark.parametrize(("target", "cores"), [("910B3", 40), ("910B2", 48), ("950PR_9599", 72)])
def test_default_is_the_targets_own_cores(target, cores):
    plan = tiling.plan(10**9, 4, target=target)
    assert plan.former.cores + plan.tail.cores == cores


def test_what_cannot_fit_says_how_many_bytes_are_missing():
    with pytest.raises(ValueError, match=r"^480 bytes are missing"):
        tiling.plan(1000, 2, target="A2", reserved_bytes=188000)
    assert tiling.plan(1000, 2, target="A2", reserved_bytes=188000 - 480).used_bytes == 188160


PLAN = "plan --target Ascend910B3 --dtype half --shape"


def test_command_prints_the_plan_within_80_columns(cli):
    status, out, _ = cli(f"{PLAN} 1000000,1000000 --op trunc --op Sign --reserved 1000")
    assert status == 0
    assert re.search(r"\[s+d+t+r\]", out)
    assert "25,000,000,000" in out
    assert max(map(len, out.splitlines())) <= 80


def test_json_has_the_same_fields(cli):
    fields = json.loads(cli(f"{PLAN} 1024,100 --cores 2 --no-double-buffer --json")[1])
    plan = tiling.plan((1024, 100), 2, target="910B3", cores=2, double_buffer=False)
    assert (fields["tile_length"], fields["tmp_bytes"]) == (plan.tile_length, plan.tmp_bytes)
    assert fields["ub_bytes"] == 188160
    assert fields["big_small"] == plan.big_small._asdict()
    assert fields["buffers"] == [buffer._asdict() for buffer in plan.buffers]


@pytest.mark.parametrize("shape", ["1024x100", "[1024, 100]", "(102400,)", "1024 100", "102_400"])
def test_shapes_in_common_spellings(cli, shape):
    assert cli(PLAN, shape) == cli(PLAN, "1024,100")


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("1,024", "thousands separators"),
        ("0", "positive integers"),
        ("8 --cores 0", "cores must be at least 1"),
        ("8 --reserved 200000", "bytes are missing"),
        ("8 --tile 16000", "3840 bytes over"),
        ("8 --tile 100", "a multiple of 16"),
        ("8 --dtype bf16", "set the dtype to half or float"),
        ("8 --dtype int8", "not a supported float"),
        ("8 --target 310B", "not supported on target"),
        ("8 --target 9201", "no published buffer size"),
    ],
)
def test_bad_input_is_one_line_and_status_2(cli, ending, cause):
    status, out, err = cli(f"{PLAN} {ending}")
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err
