"""Checks and rounding for the integers that tiling works with."""

import math
import operator
from collections.abc import Iterable
from typing import SupportsIndex

Shape = int | Iterable[int]


def check_static_int(name: str, value: SupportsIndex, minimum: int | None = 0) -> int:
    """Returns `value` as a Python integer, or raises an error that names the argument."""
    if isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value}")
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(
            f"{name} must be a static integer, got {type(value).__name__}; pass a Python int "
            f"(under jit, list {name} in static_argnames)"
        ) from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    return number


def count_elements(shape: Shape) -> int:
    lengths = shape if isinstance(shape, Iterable) else (shape,)
    return math.prod(check_static_int("shape", length) for length in lengths)


def check_type_size(type_size: int) -> int:
    size = check_static_int("type_size", type_size)
    if size not in (1, 2, 4, 8):
        raise ValueError(f"type_size is the bytes per element (1, 2, 4 or 8), got {size}")
    return size


def round_down(value: int, multiple: int) -> int:
    return value // multiple * multiple


def round_up(value: int, multiple: int) -> int:
    return -round_down(-value, multiple)
