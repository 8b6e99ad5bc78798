"""The operations. `Op` is the key of every table that describes one, in every layer."""

import enum
from typing import NamedTuple


class ReprStrEnum(enum.StrEnum):
    """An enum whose members equal, and print as, the plain strings that users pass."""

    def __repr__(self) -> str:
        return repr(self.value)


class Op(ReprStrEnum):
    TRUNC = "trunc"
    FLOOR = "floor"
    CEIL = "ceil"
    ROUND = "round"
    SIGN = "sign"  # -1, 0 or 1
    FRAC = "frac"  # x - trunc(x)
    ROUND_AWAY = "round_away"


class RoundingMode(ReprStrEnum):
    """How to choose between two neighbouring values. An `Op` of the same name applies it."""

    TRUNC = "trunc"  # toward zero
    FLOOR = "floor"  # toward negative infinity
    CEIL = "ceil"  # toward positive infinity
    ROUND = "round"  # to nearest, 2.5 to 2
    ROUND_AWAY = "round_away"  # to nearest, 2.5 to 3
    ODD = "odd"  # to the odd neighbour, 2.5 and 3.5 to 3
    STOCHASTIC = "stochastic"  # 2.25 to 3 with probability 0.25, else to 2


class Chain(ReprStrEnum):
    """Ascend C's three implementations of the operations, each with its own chain of casts."""

    V200 = "v200"  # through int32
    V220 = "v220"  # through float32
    DIRECT = "3510"  # in the dtype of the operand


class OpInfo(NamedTuple):
    """The platform-independent properties of an operation.

    Attributes:
        scratch_factors: Live temporaries per element on architecture 2201, for float and half.
        is_variant: It is an option of another operation's function.
    """

    scratch_factors: tuple[int, int]
    is_variant: bool = False


OPERATIONS = {
    Op.TRUNC: OpInfo((1, 2)),
    Op.FLOOR: OpInfo((0, 2)),
    Op.CEIL: OpInfo((1, 2)),
    Op.ROUND: OpInfo((0, 1)),
    Op.SIGN: OpInfo((3, 3)),
    Op.FRAC: OpInfo((0, 4)),
    Op.ROUND_AWAY: OpInfo((0, 1), is_variant=True),
}
OPS = tuple(op for op, info in OPERATIONS.items() if not info.is_variant)
DIRECTED_MODES = (RoundingMode.TRUNC, RoundingMode.FLOOR, RoundingMode.CEIL)
DETERMINISTIC_MODES = tuple(mode for mode in RoundingMode if mode is not RoundingMode.STOCHASTIC)
ROUNDING_OPS = tuple(op for op in Op if op.value in DETERMINISTIC_MODES)


def find_op(name: str) -> Op:
    try:
        return Op(name)
    except ValueError:
        raise ValueError(f"unknown operation {name!r}; set op to one of {', '.join(Op)}") from None


def get_round_op(ties: str) -> Op:
    """Returns the operation that rounds to nearest with this tie rule."""
    if ties not in ("even", "away"):
        raise ValueError(f"unknown tie rule {ties!r}; set ties to 'even' or 'away'")
    return Op.ROUND if ties == "even" else Op.ROUND_AWAY
