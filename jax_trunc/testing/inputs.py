"""Generates the inputs that expose faults in rounding kernels."""

import functools
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from .arrays import Array, is_integer, iter_block_slices, upcast_to_native, view_as_uint
from .cases import list_covering_cases, list_edge_cases
from .kernel_spec import KernelSpec

_TAIL_LENGTH = 64
_TEMPLATE_COUNT = 2**16
_SPECIAL_TEMPLATE_COUNT = _TEMPLATE_COUNT // 16  # of edge cases, and again of other cases
# The last element of a tile is the last of such a group. It is kept free of covering cases.
_GROUP_LENGTH = 16
_MAX_CASE_SPACING = 256  # in a huge tensor the coverage is then complete early, and not recounted
_FIXED_MANTISSA_BITS = 3  # of a template, so that its variants stay in the range of a cast


def generate_test_inputs(spec: KernelSpec, size: int, count: int, seed: int) -> Iterator[Array]:
    """Yields `size` inputs in blocks, none of which `spec` omits.

    The edge cases come first, and the covering cases are spread over the rest of `count`. Most
    other values are detectable: their result is neither zero nor the input, so an unwritten element
    is a mismatch. Those on both sides of `count`, and those before `size`, all are.
    """
    rng = np.random.default_rng(seed)
    edges, cases = list_edge_cases(spec), list_covering_cases(spec, rng)
    detectable = _sample_detectable_values(spec, rng)
    templates = rng.choice(detectable, _TEMPLATE_COUNT)
    specials = [rng.choice(each, _SPECIAL_TEMPLATE_COUNT) for each in (edges, cases)]
    templates[: 2 * _SPECIAL_TEMPLATE_COUNT] = np.concatenate(specials)
    tails = [(end - min(_TAIL_LENGTH, max(1, end // 4)), end) for end in (count, size)]
    # Cases are often not detectable, so they fill half the tensor only if that completes them.
    case_count = len(cases) if 2 * len(cases) <= count else max(len(edges), count // 4)
    indices = _place_cases(
        len(edges), case_count, min(tails[0][0], _MAX_CASE_SPACING * len(cases)), rng
    )
    for part in iter_block_slices(0, size):
        block = _sample_templates(templates, part.stop - part.start, rng)
        for first, end in [*tails, (count, count + _TAIL_LENGTH)]:
            tail = block[max(first - part.start, 0) : max(end - part.start, 0)]
            tail[:] = rng.choice(detectable, len(tail))
        in_block = slice(*np.searchsorted(indices, [part.start, part.stop]))
        block[indices[in_block] - part.start] = cases[in_block]
        yield block


def _place_cases(edge_count: int, case_count: int, stop: int, rng: np.random.Generator) -> Array:
    """Returns increasing indices below `stop`: consecutive for the edge cases, then spread."""
    slots_per_group = _GROUP_LENGTH - 1
    first_slot, stop_slot = (index - index // _GROUP_LENGTH for index in (edge_count, stop))
    spread_count = min(case_count - edge_count, stop_slot - first_slot)
    if spread_count <= 0:
        return np.arange(min(edge_count, stop))
    bounds = first_slot + np.arange(spread_count + 1) * (stop_slot - first_slot) // spread_count
    slots = rng.integers(bounds[:-1], bounds[1:])
    return np.concatenate([np.arange(edge_count), slots + slots // slots_per_group])


def _sample_templates(templates: Array, length: int, rng: np.random.Generator) -> Array:
    """Above 16 bits, each detectable template gets a new random mantissa."""
    choices = _generate_random_words(length, np.dtype(np.uint16), rng)
    bits = view_as_uint(templates).take(choices)
    if templates.itemsize > 2:
        random_bit_count = ml_dtypes.finfo(templates.dtype).nmant - _FIXED_MANTISSA_BITS
        noise = _generate_random_words(length, bits.dtype, rng)
        noise &= 2**random_bit_count - 2  # the lowest bit stays set
        noise *= choices >= 2 * _SPECIAL_TEMPLATE_COUNT
        bits ^= noise
        bits = bits.take(_get_resampling_indices(length))
    return np.asarray(bits).view(templates.dtype)


def _generate_random_words(length: int, dtype: np.dtype, rng: np.random.Generator) -> Array:
    """Several times faster than `rng.integers`."""
    return rng.bit_generator.random_raw(-(-length * dtype.itemsize // 8)).view(dtype)[:length]


@functools.lru_cache(maxsize=1)
def _get_resampling_indices(length: int) -> Array:
    """Makes most values occur twice, which tells a fault of an index from a fault of a value."""
    return np.random.default_rng(0).integers(length, size=length)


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
def _sample_detectable_values(spec: KernelSpec, rng: np.random.Generator) -> Array:
    """Both signs of every binade that has an integer part and a fraction, if a result fits."""
    max_exponent, to = float(ml_dtypes.finfo(spec.dtype).nmant), spec.to
    if to is not None:
        max_finite = ml_dtypes.iinfo(to).max + 1 if is_integer(to) else ml_dtypes.finfo(to).max
        max_exponent = min(
            max_exponent, np.log2(float(max_finite) * (1 - 2.0**-_FIXED_MANTISSA_BITS))
        )
    magnitudes = 2.0 ** rng.uniform(0, max_exponent, _TEMPLATE_COUNT // 4)
    values = np.asarray(magnitudes * rng.choice([-1, 1], len(magnitudes)), spec.dtype)
    if values.itemsize > 2:  # with its lowest bit set, no variant of a template is an integer
        values = (view_as_uint(values) | 1).view(spec.dtype)
    results = upcast_to_native(spec.compute_expected(values))
    is_detectable = (results != 0) & np.isfinite(results) & ~spec.is_omitted(values)
    if to is None:
        is_detectable &= results != upcast_to_native(values)
    return np.asarray(values[is_detectable])
