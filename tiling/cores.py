"""Divides a tensor over cores in whole 32-byte blocks."""

from typing import NamedTuple

from .integers import check_static_int, check_type_size, round_up

BLOCK_BYTES = 32


class CoreGroup(NamedTuple):
    """`cores` cores that each take `length` elements: `tiles` full tiles, then `last_tile`."""

    cores: int
    length: int
    tiles: int
    last_tile: int


class BigSmall(NamedTuple):
    """The same split, under the names that most of Huawei's operators give it.

    Of `blockDim` cores, the first `tailBlockNum` are the big ones. A count of tiles includes the
    last tile, which is a whole one, never 0, where the length divides evenly.
    """

    blockDim: int
    tailBlockNum: int
    tileDataNum: int
    bigCoreDataNum: int
    finalBigTileNum: int
    bigTailDataNum: int
    smallCoreDataNum: int
    finalSmallTileNum: int
    smallTailDataNum: int


def as_big_small(former: CoreGroup, tail: CoreGroup, tile_length: int) -> BigSmall:
    def get_fields(core_group: CoreGroup) -> tuple[int, int, int]:
        last_tile = core_group.last_tile or min(core_group.length, tile_length)
        return core_group.length, core_group.tiles + bool(core_group.last_tile), last_tile

    cores = former.cores + tail.cores
    return BigSmall(cores, former.cores, tile_length, *get_fields(former), *get_fields(tail))


def core_split(
    total: int, type_size: int, cores: int, tile_length: int
) -> tuple[CoreGroup, CoreGroup]:
    """Returns the former cores, which take one block more, and the tail cores that follow them.

    `total` is padded up to a whole block. Cores that would get nothing are omitted.
    """
    return split_blocks(total, BLOCK_BYTES // check_type_size(type_size), cores, tile_length)


def split_blocks(
    total: int, block: int, cores: int, tile_length: int
) -> tuple[CoreGroup, CoreGroup]:
    """As `core_split`, for blocks of `block` elements."""
    blocks = round_up(check_static_int("total", total, 1), block) // block
    cores = min(check_static_int("cores", cores, 1), blocks)
    tile_length = check_static_int("tile_length", tile_length, 1)
    blocks_per_core, former = divmod(blocks, cores)

    def make_group(core_count: int, length: int) -> CoreGroup:
        return CoreGroup(core_count, length, *divmod(length, tile_length))

    return (
        make_group(former, (blocks_per_core + 1) * block if former else 0),
        make_group(cores - former, blocks_per_core * block),
    )
