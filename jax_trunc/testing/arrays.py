"""NumPy helpers: dtype predicates, views, blocks, and the bit patterns that test a format."""

from collections.abc import Iterator
from typing import Protocol, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

Array: TypeAlias = np.ndarray

BLOCK_LENGTH = 2**18
_RANDOM_MANTISSA_COUNT = 64
_FLOAT16_VALUES = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


class FlatArray(Protocol):
    """A flat array, which may be in a file."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> Array: ...


def iter_block_slices(start: int, stop: int) -> Iterator[slice]:
    return (slice(i, min(i + BLOCK_LENGTH, stop)) for i in range(start, stop, BLOCK_LENGTH))


def is_integer(dtype: np.dtype) -> bool:
    return dtype.name.startswith(("int", "uint"))


def is_cast_result(dtype: np.dtype) -> bool:
    return is_integer(dtype) or is_supported_float(dtype) or dtype == ml_dtypes.float8_e8m0fnu


def is_supported_float(dtype: np.dtype) -> bool:
    if "float" not in dtype.name:
        return False
    info = ml_dtypes.finfo(dtype.type)
    return info.bits in (4, 8, 16, 32, 64) and info.nmant > 0


def view_as_uint(x: Array) -> Array:
    return x.view(f"uint{8 * x.itemsize}")


def clear_sign_extension(x: Array) -> Array:
    """Accepts int4 and int2 that were sign-extended to bytes. NumPy keeps their high bits clear."""
    if x.dtype not in (ml_dtypes.int4, ml_dtypes.int2):
        return x
    info, signed = ml_dtypes.iinfo(x.dtype), x.view(np.int8)
    is_extended = (signed < 0) & (signed >= info.min)
    return np.where(is_extended, signed & (2**info.bits - 1), signed).view(x.dtype)


def pack_nibbles(x: Array) -> Array:
    """Packs 4-bit elements along the last axis, the earlier in the low nibble of each uint8."""
    nibbles = x.view(np.uint8) & 0xF
    packed: Array = nibbles[..., ::2].copy()
    packed[..., : x.shape[-1] // 2] |= nibbles[..., 1::2] << 4
    return packed


def upcast_to_native(x: Array) -> Array:
    """Returns the same values in a dtype that NumPy computes with natively."""
    if x.dtype == np.float16:
        return np.asarray(_FLOAT16_VALUES.take(view_as_uint(x)))  # faster than NumPy's conversion
    return x if x.itemsize >= 4 else x.astype(np.float32)


def is_subnormal(x: Array) -> Array:
    magnitude = np.abs(upcast_to_native(x))
    result: Array = (magnitude > 0) & (magnitude < float(ml_dtypes.finfo(x.dtype).smallest_normal))
    return result


def bit_patterns(dtype: DTypeLike) -> Array:
    """Returns every value of a float of up to 16 bits.

    For float32 and float64: both signs of every exponent, each with seeded random mantissas and
    with those on and next to a tie or an integer at every position of the binary point.
    """
    dtype = np.dtype(dtype)
    if not is_supported_float(dtype):
        raise TypeError(f"{dtype} is not a float that jax_trunc supports; choose another dtype")
    info, unsigned = ml_dtypes.finfo(dtype), np.dtype(f"uint{8 * dtype.itemsize}")
    if info.bits <= 16:
        return np.arange(2**info.bits, dtype=unsigned).view(dtype)
    mantissa_count = 2**info.nmant
    # 0.5 and 1.5 ULPs: the ties above an even and an odd integer.
    ties = [
        half_ulp_count << bit_index for bit_index in range(info.nmant) for half_ulp_count in (1, 3)
    ]
    boundary_mantissas = {
        (tie + delta) % mantissa_count for tie in (0, *ties) for delta in (-1, 0, 1)
    }
    sign_and_exponent = (
        np.arange(2 ** (info.bits - info.nmant), dtype=unsigned)[:, None] << info.nmant
    )
    random = np.random.default_rng(0).integers(
        mantissa_count, size=(len(sign_and_exponent), _RANDOM_MANTISSA_COUNT)
    )
    groups = [
        sign_and_exponent | np.array(sorted(boundary_mantissas), unsigned),
        sign_and_exponent | random.astype(unsigned),
    ]
    return np.concatenate(groups, axis=1).ravel().view(dtype)
