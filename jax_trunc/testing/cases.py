"""The inputs on which kernels fail, ordered by the faults that they expose."""

import ml_dtypes
import numpy as np

from .arrays import Array, bit_patterns, is_integer, view_as_uint
from .kernel_spec import KernelSpec
from .oracle import INT32_LIMIT


@np.errstate(all="ignore")
def list_edge_cases(spec: KernelSpec) -> Array:
    """Returns the few values that even a small tensor should have."""
    dtype, info = spec.dtype, ml_dtypes.finfo(spec.dtype)
    integer_threshold = 2.0**info.nmant  # no fractions from here up
    ties = [2.5, 0.5, 1.5, 1, 3.5, integer_threshold - 0.5, integer_threshold - 1.5]
    integers = [2, 3, integer_threshold, integer_threshold + 1, 2 * integer_threshold, INT32_LIMIT]
    extremes = [0, info.smallest_subnormal, info.smallest_normal, info.max, np.inf, np.nan]
    centres = np.array([*_get_boundary_values(spec.to), *ties, *integers]).astype(dtype)
    below, above = (np.nextafter(centres, np.array(end, dtype)) for end in (0, info.max))
    fractions = np.array([1.75, 0.1, 0.25, 0.75], dtype)
    groups = [centres[:4], fractions, np.array(extremes, np.float64).astype(dtype)]
    groups += [below, above, centres[4:], _list_nans(dtype)]
    return _select_cases(spec, _with_both_signs(np.concatenate(groups)))


@np.errstate(all="ignore")
def list_covering_cases(spec: KernelSpec, rng: np.random.Generator) -> Array:
    """Returns the edge cases, then every binade and its ties, then every pattern up to 16 bits."""
    info = ml_dtypes.finfo(spec.dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    powers = np.ldexp(1.0, exponents[np.argsort(np.abs(exponents), kind="stable")])
    magnitudes = [
        (powers * rng.uniform(1, 2, len(powers))).astype(spec.dtype),
        _list_lone_bits(spec),
        _with_neighbours(_list_ties(spec, powers, rng)),
        powers.astype(spec.dtype),
        np.nextafter(powers.astype(spec.dtype), np.zeros((), spec.dtype)),
    ]
    groups = [list_edge_cases(spec), _with_both_signs(np.concatenate(magnitudes))]
    if info.bits <= 16:
        groups.append(rng.permutation(bit_patterns(spec.dtype)))
    return _select_cases(spec, np.concatenate(groups))


def _get_boundary_values(to: np.dtype | None) -> list[float]:
    """Returns the ties and limits of a cast to `to`. An overflow is among the first three."""
    if to is None:
        return []
    if is_integer(to):
        limit = ml_dtypes.iinfo(to).max + 1
        return [2.5, 1.5, 2.75 * limit, 0.5, *(limit + half / 2 for half in range(-3, 2))]
    info = ml_dtypes.finfo(to)
    ulp, max_finite = 2.0**-info.nmant, float(info.max)
    min_subnormal = float(info.smallest_subnormal)
    max_ulp = ulp * 2.0 ** (np.frexp(max_finite)[1] - 1)
    near_one = [1 + ulp / 2, 1 + 1.5 * ulp, max_finite + max_ulp, 2 - ulp / 2, 1 + ulp]
    near_zero = [min_subnormal * multiple for multiple in (0.5, 1, 1.5, 2.5)]
    below_normal = float(info.smallest_normal) - min_subnormal / 2
    return [*near_one, *near_zero, below_normal, max_finite, max_finite + max_ulp / 2]


def _get_result_ulps(spec: KernelSpec, powers: Array) -> Array:
    """Returns the spacing of the results in the binades that start at `powers`."""
    if spec.to is None or is_integer(spec.to):
        return np.ones_like(powers)
    info = ml_dtypes.finfo(spec.to)
    ulps = np.maximum(powers * 2.0**-info.nmant, float(info.smallest_subnormal))
    return np.asarray(np.where(powers <= float(info.max), ulps, np.nan))


def _list_ties(spec: KernelSpec, powers: Array, rng: np.random.Generator) -> Array:
    """Returns a tie above an even and an odd result, in each binade where `spec.dtype` has one."""
    ulps = _get_result_ulps(spec, powers)
    even = 2 * np.floor(powers / ulps * rng.uniform(0.5, 1, len(powers)))
    multiples = np.stack([even + 0.5, even + 1.5], axis=1)
    ties = (multiples * ulps[:, None])[multiples % 1 == 0.5]
    return np.asarray(ties[ties.astype(spec.dtype).astype(np.float64) == ties], spec.dtype)


def _list_lone_bits(spec: KernelSpec) -> Array:
    """Sets each mantissa bit alone: in 1, in a tie, and where a cast discards every one."""
    ulp, min_ulp = _get_result_ulps(spec, np.array([2.0, 0.0]))
    bases = view_as_uint(np.array([1, 2 + ulp / 2, min_ulp]).astype(spec.dtype))
    bits = 1 << np.arange(ml_dtypes.finfo(spec.dtype).nmant, dtype=bases.dtype)
    return np.asarray(bases[:, None] | bits).ravel().view(spec.dtype)


def _list_nans(dtype: np.dtype) -> Array:
    """The lowest payloads vanish when they are truncated, and the highest carry when rounded."""
    infinity, nmant = view_as_uint(np.array([np.inf]).astype(dtype)), ml_dtypes.finfo(dtype).nmant
    payloads = np.array([1, 2 ** (nmant // 2), 2 ** (nmant - 1), 2**nmant - 1], infinity.dtype)
    return np.asarray(infinity | payloads).view(dtype)


def _with_neighbours(values: Array) -> Array:
    ends = (np.array(end).astype(values.dtype) for end in (0.0, np.inf))
    return np.stack([values, *(np.nextafter(values, end) for end in ends)], axis=1).ravel()


def _with_both_signs(magnitudes: Array) -> Array:
    return np.stack([magnitudes, -magnitudes], axis=1).ravel()


def _select_cases(spec: KernelSpec, values: Array) -> Array:
    """Keeps the first occurrence of each input that `golden` may write."""
    values = values[np.sort(np.unique(view_as_uint(values), return_index=True)[1])]
    return np.asarray(values[~spec.is_omitted(values)])
