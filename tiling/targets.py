"""The Ascend products: their names, architectures, memory, cores and supported operations."""

import dataclasses
import re
from typing import TypeAlias

from .operations import Chain, Op, find_op

KIB = 1024


@dataclasses.dataclass(frozen=True)
class Target:
    """One row of the product support matrix.

    Attributes:
        name: The canonical spelling for `target=`.
        product: The product family.
        arch: `__NPU_ARCH__`.
        chain: Which of Ascend C's three kernel implementations it runs.
        ub_bytes: Unified Buffer that a kernel may allocate, or None if unpublished.
        cores: Vector cores; for a family, those of a common member.
        ops: The operations it has.
    """

    name: str
    product: str
    arch: int
    chain: Chain
    ub_bytes: int | None
    cores: int
    ops: tuple[Op, ...]


TargetLike: TypeAlias = Target | str | int

_ALL_OPS = (Op.TRUNC, Op.FLOOR, Op.CEIL, Op.ROUND, Op.SIGN, Op.FRAC)
# Every target with published figures reserves about 8 KiB of its Unified Buffer.
_RESERVED_BYTES = 8 * KIB
_A2_BYTES = 192 * KIB - 256 - _RESERVED_BYTES


def _get_usable_bytes(kib: int) -> int:
    return kib * KIB - _RESERVED_BYTES


# An architecture number selects the first target that has it.
TARGETS = (
    Target("ascend310p", "Atlas inference", 2002, Chain.V200, _get_usable_bytes(256), 8, _ALL_OPS),
    Target("ascend910b", "Atlas A2", 2201, Chain.V220, _A2_BYTES, 40, _ALL_OPS),
    Target("ascend910_93", "Atlas A3", 2201, Chain.V220, _A2_BYTES, 48, _ALL_OPS),
    Target(
        "ascend950", "Ascend 950PR/950DT", 3510, Chain.DIRECT, _get_usable_bytes(256), 56, _ALL_OPS
    ),
    Target("ascend350", "Ascend 350", 3510, Chain.DIRECT, _get_usable_bytes(256), 28, _ALL_OPS),
    Target(
        "ascend310b", "Atlas 200I/500 A2", 3002, Chain.V220, _get_usable_bytes(248), 1, (Op.FLOOR,)
    ),
    Target("3003", "Kirin X90", 3003, Chain.DIRECT, _get_usable_bytes(118), 1, _ALL_OPS),
    Target("3113", "Kirin 9030", 3113, Chain.DIRECT, _get_usable_bytes(118), 1, _ALL_OPS),
    Target("5102", "architecture 5102", 5102, Chain.DIRECT, _get_usable_bytes(248), 1, _ALL_OPS),
    Target("5162", "architecture 5162", 5162, Chain.DIRECT, None, 1, _ALL_OPS),
    Target("9201", "architecture 9201", 9201, Chain.DIRECT, None, 1, _ALL_OPS),
)

# A target's aliases, after `_normalise`. They also match SoCs that are not listed below.
_ALIAS_PATTERNS = {
    "ascend310p": r"310p\d?|inference(aicore)?",
    "ascend910b": r"910b([1-4]|2c|41)?|a2",
    "ascend910_93": r"91093(\d\d)?|a3",
    "ascend950": r"950(pr|dt)?(95\w\wx?)?",
    "ascend350": r"350(35\w\w)?",
    "ascend310b": r"310b[1-4]?|(200i|500|200i500)a2",
}

# The SoCs whose vector cores differ from their target's, by Huawei's platform files.
_SOCS_BY_CORES = {
    8: "950PR_950z",
    10: "310P1",
    16: "950DT_950x 950DT_950y",
    32: "350_355e",
    40: "910_9362 910_9363 910_9372",
    48: "910B1 910B2 910B2C",
    64: "950PR_9589 950PR_958b 950DT_9581 950DT_9581x 950DT_9582 950DT_9582x 950DT_9583 "
    "950DT_9584 950DT_9585 950DT_9586 950DT_9587 950DT_9588",
    72: "950PR_9599 950DT_9591 950DT_9592 950DT_9595 950DT_9596 950DT_95A1 950DT_95A2",
}

# Ascend C compiles every operation to nothing on Atlas training and the inference Vector Core.
_UNSUPPORTED_TARGET_PATTERN = (
    r"910(a|pro[ab]|premiuma)?|1001|training|(310p\d?|inference)?vectorcore"
)


def find_target(target: TargetLike, op: str | None) -> Target:
    """Looks up a target by short, SoC or product name or architecture number, in any case.

    Raises:
        ValueError: The target is unknown, or does not have `op`. None asks for no operation.
    """
    op = None if op is None else find_op(op)
    if op is Op.ROUND_AWAY:
        raise ValueError("targets round ties to even only; use ties='even', or omit target")
    found = _lookup(target)
    if found is not None and op in (None, *found.ops):
        return found
    if found is not None or re.fullmatch(_UNSUPPORTED_TARGET_PATTERN, _normalise(target)):
        cause = f"{op or 'rounding'} is not supported on target {getattr(target, 'name', target)!r}"
    else:
        cause = f"unknown target {target!r}"
    supported = ", ".join(entry.name for entry in TARGETS if op in (None, *entry.ops))
    suggestion = f"set target to one of {supported}" if supported else "omit target"
    raise ValueError(f"{cause}; {suggestion}")


def _lookup(target: TargetLike) -> Target | None:
    if isinstance(target, Target):
        return target
    name = _normalise(target)
    for entry in TARGETS:
        pattern = _ALIAS_PATTERNS.get(entry.name, entry.name)
        if name in (str(entry.arch), _normalise(entry.product)) or re.fullmatch(pattern, name):
            return dataclasses.replace(entry, cores=_SOC_CORES.get(name, entry.cores))
    return None


def _normalise(name: object) -> str:
    prefixes = r"^(ascend|atlas|dav|architecture)"
    return re.sub(rf"{prefixes}|[\s_/-]", "", str(name).strip().lower())


_SOC_CORES = {
    _normalise(soc): cores for cores, socs in _SOCS_BY_CORES.items() for soc in socs.split()
}
