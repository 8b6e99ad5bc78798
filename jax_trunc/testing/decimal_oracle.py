"""The expected results of rounding to decimals, by Python's `decimal`."""

import decimal
import functools
import math
from decimal import Decimal

import ml_dtypes
import numpy as np

from .arrays import Array

_MODES = {
    "trunc": decimal.ROUND_DOWN,
    "floor": decimal.ROUND_FLOOR,
    "ceil": decimal.ROUND_CEILING,
    "round": decimal.ROUND_HALF_EVEN,
    "round_away": decimal.ROUND_HALF_UP,
}
_CONTEXT = decimal.Context(prec=400)  # exceeds the digits of any result


def round_shortest_decimals(op: str, x: Array, decimals: int) -> Array:
    """Returns `Decimal(str(x)).quantize(...)` as float64 that rounds correctly to `x.dtype`."""
    if op not in _MODES:
        raise ValueError(f"{op} has no decimals; set op to one of {', '.join(_MODES)}")
    unit, results = Decimal(1).scaleb(-decimals), x.astype(np.float64).ravel()
    is_finite = np.isfinite(results)
    read = _read_bfloat16 if x.dtype == ml_dtypes.bfloat16 else _read_float
    convert = float if x.dtype == np.float64 else _convert_to_odd
    results[is_finite] = [
        convert(read(value).quantize(unit, _MODES[op], _CONTEXT)) for value in x.ravel()[is_finite]
    ]
    return results.reshape(x.shape)


def _read_float(value: np.floating) -> Decimal:
    return Decimal(np.format_float_scientific(value, unique=True))


def _read_bfloat16(value: np.floating) -> Decimal:
    return _find_shortest_decimal(abs(float(value))).copy_sign(Decimal(float(value)))


@functools.cache
def _find_shortest_decimal(magnitude: float) -> Decimal:
    """NumPy prints six digits of a bfloat16, so this tries each length in turn."""
    exact, value = Decimal(magnitude), np.array(magnitude, ml_dtypes.bfloat16)
    below, above = (
        Decimal(float(np.nextafter(value, np.array(end, value.dtype)))) for end in (-np.inf, np.inf)
    )
    with decimal.localcontext(_CONTEXT):
        low, high = (below + exact) / 2, (exact + min(above, Decimal(2**128))) / 2
    owns_boundaries = value.view(np.uint16) % 2 == 0  # ties go to the even neighbour
    for digit_count in range(1, 5):
        for mode in (decimal.ROUND_HALF_EVEN, decimal.ROUND_FLOOR, decimal.ROUND_CEILING):
            candidate = decimal.Context(digit_count, mode).plus(exact)
            if low < candidate < high or (owns_boundaries and candidate in (low, high)):
                return candidate
    raise AssertionError("four digits identify any bfloat16")


def _convert_to_odd(value: Decimal) -> float:
    """Rounds to odd, after which rounding to a narrower float is not a double rounding."""
    nearest = float(value)
    if value == nearest or nearest / math.ulp(nearest) % 2:
        return nearest
    return math.nextafter(nearest, math.inf if value > nearest else -math.inf)
