"""Chooses a kernel's tile length and lays out its Unified Buffer."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterable
from typing import NamedTuple, SupportsIndex

from .casts import check_cast
from .cores import BLOCK_BYTES, BigSmall, CoreGroup, as_big_small, split_blocks
from .dtype_names import canonicalize_dtype_name, parse_bit_width
from .integers import Shape, check_static_int, check_type_size, count_elements, round_up
from .operations import DETERMINISTIC_MODES, Chain
from .scratch import Split, TmpSize, max_min_tmp_size, split
from .targets import TargetLike, find_target


class Buffer(NamedTuple):
    """A region of the Unified Buffer, in bytes."""

    name: str
    offset: int
    size: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """The tiling of one elementwise kernel. Lengths count elements.

    Attributes:
        target: The target's canonical name.
        total_length: The tensor's elements.
        padding: Elements past the tensor's end up to a whole 32-byte block of src and of dst.
        tile_length: Elements in one full tile.
        tmp_bytes: The scratch buffer that all the operations share.
        tmp_bounds: The bounds on `tmp_bytes` for one full tile.
        ub_bytes: The target's usable Unified Buffer.
        used_bytes: The part of it that `buffers` take.
        buffers: The layout, in address order.
        former: The first cores, which take one block more.
        tail: The other cores.
        splits: Each operation's split loop over one full tile. A `Cast` has none.
        big_small: `former` and `tail` in the other common convention.
    """

    target: str
    total_length: int
    padding: int
    tile_length: int
    tmp_bytes: int
    tmp_bounds: TmpSize
    ub_bytes: int
    used_bytes: int
    buffers: tuple[Buffer, ...]
    former: CoreGroup
    tail: CoreGroup
    splits: dict[str, Split]
    big_small: BigSmall


def plan(
    shape: Shape,
    type_size: int | str,
    *,
    target: TargetLike,
    to: object = None,
    ops: str | Iterable[str] = ("trunc",),
    cores: int | None = None,
    double_buffer: bool = True,
    reserved_bytes: int = 0,
    tile_length: int | None = None,
) -> Plan:
    """Finds the longest tile whose src, dst and scratch fit the target's Unified Buffer.

    Scratch is `max_value` for the tile, or `min_value` on targets whose kernels never use it.
    A tile is never longer than one core's share of the tensor.

    Args:
        shape: The tensor's shape.
        type_size: Bytes per element, 2 for half and 4 for float, or the name of the dtype.
        target: The target's name.
        to: Plans a `Cast`, which needs no scratch, to this dtype: its name or bytes per element.
        ops: The operations that share the scratch buffer.
        cores: Cores to use; by default the target's vector cores.
        double_buffer: Whether src and dst each get two slots.
        reserved_bytes: Unified Buffer that the kernel needs for other things.
        tile_length: Plans this tile instead of the longest.

    Raises:
        ValueError: `tile_length`, or even one 32-byte block, does not fit. The message states
            how many bytes are missing.
    """
    ops = (ops,) if isinstance(ops, str) else tuple(ops)
    if not ops:
        raise ValueError("ops must contain at least one operation, got ops=()")
    profile, *_ = (find_target(target, op if to is None else None) for op in ops)
    name, capacity = profile.name, profile.ub_bytes
    if capacity is None:
        raise ValueError(f"{profile.product} has no published buffer size; plan for another target")
    src_name, src_bits = _resolve_dtype(type_size)
    dst_name, dst_bits = _resolve_dtype(type_size if to is None else to)
    if to is None and (src_name not in (None, "float16", "float32") or src_bits not in (16, 32)):
        raise ValueError(
            f"targets round half and float only, got {type_size}; set the dtype to half or float "
            "(type_size 2 or 4), or plan a Cast"
        )
    if to is not None and (others := [op for op in ops if op not in DETERMINISTIC_MODES]):
        raise ValueError(f"a Cast cannot round by {others[0]}; omit to, or change ops")
    if to is not None and src_name and dst_name:
        check_cast(profile, src_name, dst_name)
    total = count_elements(shape)
    if total == 0:
        raise ValueError("an empty tensor needs no kernel; pass a shape without zeros")
    cores = profile.cores if cores is None else check_static_int("cores", cores, 1)
    reserved = round_up(check_static_int("reserved_bytes", reserved_bytes), BLOCK_BYTES)
    slots = ("src0", "src1", "dst0", "dst1") if double_buffer else ("src", "dst")

    def get_tmp_bounds(tile: int) -> TmpSize:
        if to is not None:
            return TmpSize(0, 0)
        # Both bounds grow with the same factor, so one operation has the largest of each.
        return max(max_min_tmp_size(tile, src_bits // 8, op=op, target=profile) for op in ops)

    def compute_buffer_sizes(tile: int) -> dict[str, int]:
        bounds = get_tmp_bounds(tile)
        scratch = bounds.min_value if profile.chain is Chain.DIRECT else bounds.max_value
        sizes = {slot: tile * (src_bits if "src" in slot else dst_bits) // 8 for slot in slots}
        return {**sizes, "tmp": scratch, "reserved": reserved}

    def count_used_bytes(tile: int) -> int:
        return sum(compute_buffer_sizes(tile).values())

    block = 8 * BLOCK_BYTES // min(src_bits, dst_bits)  # whole blocks of the wider dtype too
    elements_per_core = round_up(total, block * cores) // cores
    lengths = range(block, min(elements_per_core, 8 * capacity) + 1, block)
    feasible_count = bisect.bisect_right(lengths, capacity, key=count_used_bytes)
    if not feasible_count:
        raise ValueError(
            f"{count_used_bytes(block) - capacity} bytes are missing: the smallest tile, its "
            f"scratch and the reserved bytes take {count_used_bytes(block)}, and {name} has "
            f"{capacity}; reserve fewer bytes"
        )
    longest = lengths[feasible_count - 1]
    tile = longest if tile_length is None else check_static_int("tile_length", tile_length, 1)
    if tile % block:
        raise ValueError(
            f"a tile is whole 32-byte blocks; make tile_length a multiple of {block}, got {tile}"
        )
    if count_used_bytes(tile) > capacity:
        raise ValueError(
            f"a tile of {tile} elements is {count_used_bytes(tile) - capacity} bytes over the "
            f"{capacity} of {name}; use a tile_length such as {longest}"
        )
    tmp_bytes = compute_buffer_sizes(tile)["tmp"]
    former, tail = split_blocks(total, block, cores, tile)
    return Plan(
        target=name,
        total_length=total,
        padding=round_up(total, block) - total,
        tile_length=tile,
        tmp_bytes=tmp_bytes,
        tmp_bounds=get_tmp_bounds(tile),
        ub_bytes=capacity,
        used_bytes=count_used_bytes(tile),
        buffers=_allocate_buffers(compute_buffer_sizes(tile)),
        former=former,
        tail=tail,
        splits={
            op: split(tile, tmp_bytes, src_bits // 8, op=op, target=profile)
            for op in ops
            if to is None
        },
        big_small=as_big_small(former, tail, tile),
    )


def _resolve_dtype(dtype: object) -> tuple[str | None, int]:
    """Returns the canonical name, unless `dtype` is a number of bytes, and the bit width."""
    if isinstance(dtype, SupportsIndex) and not isinstance(dtype, type):
        return None, 8 * check_type_size(dtype.__index__())
    name = canonicalize_dtype_name(dtype)
    return name, parse_bit_width(name)


def _allocate_buffers(sizes: dict[str, int]) -> tuple[Buffer, ...]:
    offsets = itertools.accumulate(sizes.values(), initial=0)
    buffers = map(Buffer, sizes, offsets, sizes.values())
    return tuple(buffer for buffer in buffers if buffer.size)
