"""Scratch-buffer bounds, and how a kernel splits its work to fit a given buffer."""

from typing import NamedTuple

from .integers import Shape, check_static_int, check_type_size, count_elements, round_down
from .operations import OPERATIONS, Chain, Op, find_op
from .targets import TargetLike, find_target

REPEAT_BYTES = 256  # what one repeat of a vector instruction covers
SPLIT_MULTIPLE = 32  # elements, whatever their size

# Only Round's host functions depend on the target.
_FACTORS_BY_CHAIN = {(Op.ROUND, Chain.V200): (1, 2), (Op.ROUND, Chain.DIRECT): (0, 0)}


class TmpSize(NamedTuple):
    """Scratch bounds in bytes. Zero means that the operation needs no scratch."""

    max_value: int
    min_value: int


class Factor(NamedTuple):
    """Scratch as a multiple of the data in one pass, plus a fixed number of bytes."""

    max_live_node_count: int
    extra_buf: int


class Split(NamedTuple):
    """`loop_count` full passes of `split_count` elements, then `tail` elements."""

    split_count: int
    loop_count: int
    tail: int


def tmp_buffer_factor_size(
    type_size: int, *, op: str = "trunc", target: TargetLike | None = None
) -> Factor:
    """Ascend's `Get<Op>TmpBufferFactorSize`. With no target, architecture 2201's figures apply."""
    op = find_op(op)
    default_factors = OPERATIONS[op].scratch_factors
    float_factor, half_factor = _FACTORS_BY_CHAIN.get((op, _get_chain(op, target)), default_factors)
    return Factor(half_factor if _get_effective_type_size(type_size) == 2 else float_factor, 0)


def max_min_tmp_size(
    shape: Shape,
    type_size: int,
    is_reuse_source: bool = False,
    *,
    op: str = "trunc",
    target: TargetLike | None = None,
) -> TmpSize:
    """Ascend's `Get<Op>MaxMinTmpSize`. `is_reuse_source` is reserved and has no effect."""
    factor = tmp_buffer_factor_size(type_size, op=op, target=target).max_live_node_count
    data_bytes = count_elements(shape) * _get_effective_type_size(type_size)
    return TmpSize(factor * max(data_bytes, REPEAT_BYTES), factor * REPEAT_BYTES)


def current_shape_size(curr_buff: int, type_size: int, *factors: tuple[int, int]) -> int | None:
    """The most elements that one call can take with `curr_buff` bytes of scratch.

    With several operations' factors it is the minimum of their results, and None if none needs
    scratch. A result under 256 bytes is rounded up to 256, as Ascend C prescribes, although
    that many elements need `min_value` bytes.
    """
    curr_buff, size = check_static_int("curr_buff", curr_buff), _get_effective_type_size(type_size)
    if not factors:
        raise TypeError("pass at least one result of tmp_buffer_factor_size as factors")
    lengths = [
        (curr_buff - check_static_int("extra_buf", extra)) // nodes // size
        for live, extra in factors
        if (nodes := check_static_int("max_live_node_count", live))
    ]
    return max(min(lengths), REPEAT_BYTES // size) if lengths else None


def split_count(
    tmp_bytes: int, type_size: int, *, op: str = "trunc", target: TargetLike | None = None
) -> int | None:
    """Elements per pass with `tmp_bytes` of scratch, or None where the kernel never splits.

    Raises:
        ValueError: `tmp_bytes` is below `min_value`.
    """
    tmp_bytes, size = check_static_int("tmp_bytes", tmp_bytes), _get_effective_type_size(type_size)
    minimum = max_min_tmp_size((), size, op=op, target=target).min_value
    if tmp_bytes < minimum:
        raise ValueError(
            f"{op} of {type_size}-byte elements needs at least {minimum} bytes of scratch, "
            f"got {tmp_bytes}; increase tmp_bytes"
        )
    if minimum == 0 or _get_chain(op, target) is Chain.DIRECT:
        return None
    bytes_per_element = minimum // REPEAT_BYTES * size
    if op in (Op.ROUND, Op.ROUND_AWAY) and size == 2:
        bytes_per_element *= 2  # this kernel uses twice what its host function reports
    return round_down(tmp_bytes // bytes_per_element, SPLIT_MULTIPLE)


def split(
    count: int,
    tmp_bytes: int,
    type_size: int,
    *,
    op: str = "trunc",
    target: TargetLike | None = None,
) -> Split:
    """How the kernel divides `count` elements into passes. A single pass is `(count, 1, 0)`."""
    count = check_static_int("count", count)
    elements_per_iteration = split_count(tmp_bytes, type_size, op=op, target=target)
    if elements_per_iteration is None or elements_per_iteration >= count:
        return Split(count, 1, 0)
    return Split(elements_per_iteration, *divmod(count, elements_per_iteration))


def _get_chain(op: str, target: TargetLike | None) -> Chain:
    return Chain.V220 if target is None else find_target(target, op).chain


def _get_effective_type_size(type_size: int) -> int:
    """Types narrower than half are sized as half."""
    return max(check_type_size(type_size), 2)
