"""Generates the inputs that expose faults in rounding kernels."""

from collections.abc import Iterator

import ml_dtypes
import numpy as np

from .arrays import Array, is_integer, iter_block_slices, upcast_to_native, view_as_uint
from .kernel_spec import KernelSpec
from .oracle import INT32_LIMIT

_TAIL_LENGTH = 64
_NORMAL_VALUE_COUNT = 4096


def generate_test_inputs(spec: KernelSpec, size: int, count: int, seed: int) -> Iterator[Array]:
    """Yields `size` inputs in blocks, none of them unspecified for the target of `spec`.

    The edge cases come first, and again scattered among normal values so that every tile has
    some. The elements on both sides of `count`, and those before `size`, are normal values, whose
    result is neither zero nor the input, so a dropped tail or an overrun is always detected.
    """
    rng = np.random.default_rng(seed)
    edges, normal_values = _list_edge_cases(spec), _sample_normal_values(spec, rng)
    mixed = np.concatenate([normal_values, np.resize(edges, len(normal_values) // 2)])
    tails = [(end - min(_TAIL_LENGTH, max(1, end // 4)), end) for end in (count, size)]
    for part in iter_block_slices(0, size):
        block = rng.choice(mixed, part.stop - part.start)
        if part.start == 0:
            block[: len(edges)] = edges[: len(block)]
        for first, end in [*tails, (count, count + _TAIL_LENGTH)]:
            tail = block[max(first - part.start, 0) : max(end - part.start, 0)]
            tail[:] = rng.choice(normal_values, len(tail))
        yield block


@np.errstate(all="ignore")
def generate_decimal_inputs(dtype: np.dtype, decimals: int, count: int) -> Array:
    """Returns the floats at and beside `count` multiples and midpoints, and powers of two."""
    rng, info = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    # Half lie where the multiples are about as dense as the floats.
    exponents = rng.uniform(np.resize([0, info.nmant - 5], count), info.nmant + 3)
    endings = rng.choice(["00", "50", "50", "45", "55"], count)
    centres = [
        float(f"{int(2**exponent)}{ending}e{-decimals - 2}")
        for exponent, ending in zip(exponents, endings, strict=True)
    ]
    specials = [0, np.inf, np.nan, float(info.max), float(info.smallest_subnormal)]
    bits = view_as_uint(np.array([*centres, *specials, *2.0 ** np.arange(-130, 130)]).astype(dtype))
    x = np.concatenate([bits - 1, bits, bits + 1]).view(dtype)
    return np.where(rng.random(len(x)) < 0.5, -x, x)


@np.errstate(all="ignore")
def _list_edge_cases(spec: KernelSpec) -> Array:
    """Ordered by the faults that they expose, since a small tensor holds only a few."""
    dtype, info = spec.dtype, ml_dtypes.finfo(spec.dtype)
    integer_threshold = 2.0**info.nmant  # no fractions from here up
    ties = [2.5, 0.5, 1.5, 1, 3.5, integer_threshold - 0.5, integer_threshold - 1.5]
    integers = [2, 3, integer_threshold, integer_threshold + 1, 2 * integer_threshold, INT32_LIMIT]
    extremes = [0, info.smallest_subnormal, info.smallest_normal, info.max, np.inf, np.nan]
    centres = np.array([*_get_boundary_values(spec.to), *ties, *integers]).astype(dtype)
    below, above = (np.nextafter(centres, np.array(end, dtype)) for end in (0, info.max))
    groups = [centres[:4], np.array([1.75, 0.25, 0.75], dtype), below, above, centres[4:]]
    positive = np.concatenate([*groups, np.array(extremes, np.float64).astype(dtype)])
    edges = np.stack([positive, -positive], axis=1).ravel()
    return np.asarray(edges[~spec.is_unspecified(edges)])


def _get_boundary_values(to: np.dtype | None) -> list[float]:
    """Returns the ties and limits of a cast to `to`."""
    if to is None:
        return []
    if is_integer(to):
        return [
            2.5,
            0.5,
            1.5,
            *(ml_dtypes.iinfo(to).max + delta for delta in (-0.5, 0, 0.5, 1, 1.5)),
        ]
    info = ml_dtypes.finfo(to)
    ulp = 2.0**-info.nmant
    min_subnormal = float(info.smallest_subnormal)
    max_finite = float(info.max)
    max_ulp = ulp * 2.0 ** (np.frexp(max_finite)[1] - 1)
    near_one = [1 + ulp / 2, 1 + 1.5 * ulp, 2 - ulp / 2, 1 + ulp]
    near_zero = [
        min_subnormal / 2,
        min_subnormal,
        1.5 * min_subnormal,
        2.5 * min_subnormal,
        float(info.smallest_normal) - min_subnormal / 2,
    ]
    return [*near_one, *near_zero, max_finite, max_finite + max_ulp / 2, max_finite + max_ulp]


@np.errstate(all="ignore")
def _sample_normal_values(spec: KernelSpec, rng: np.random.Generator) -> Array:
    """Both signs of every binade that has an integer part and a fraction, if a result fits."""
    max_exponent, to = float(ml_dtypes.finfo(spec.dtype).nmant), spec.to
    if to is not None:
        max_finite = ml_dtypes.iinfo(to).max + 1 if is_integer(to) else ml_dtypes.finfo(to).max
        max_exponent = min(max_exponent, np.log2(float(max_finite)))
    magnitudes = 2.0 ** rng.uniform(0, max_exponent, _NORMAL_VALUE_COUNT)
    values = np.asarray(magnitudes * rng.choice([-1, 1], _NORMAL_VALUE_COUNT), spec.dtype)
    results = upcast_to_native(spec.compute_expected(values))
    is_detectable = (results != 0) & np.isfinite(results) & ~spec.is_unspecified(values)
    return np.asarray(
        values[
            is_detectable & (results != upcast_to_native(values)) if to is None else is_detectable
        ]
    )
