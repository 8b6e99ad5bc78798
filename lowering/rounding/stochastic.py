"""Stochastic rounding, with random bits that are a hash of the key and each element's index.

Unlike `jax.random.bits`, which costs as much as twenty casts, the hash fuses into its consumer.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...tiling.operations import RoundingMode
from ..backends import Backend
from ..formats.bits import copy_sign, from_bits
from ..formats.dtypes import allow_64_bits
from ..formats.float_format import get_float_format
from ..indexing import broadcast_like, compute_flat_indices, needs_int64_index
from ..xla_workarounds import clear_sign_bit
from .rules import RoundingRule, get_floor, get_rules

_RANDOM_BIT_COUNT = 23
_GOLDEN_RATIO = np.uint32(0x9E3779B9)


def generate_random_bits(x: Array, key_data: Array) -> Array:
    """Returns 23 random bits for each element of `x`."""
    return hash_indices(x, *mix_key(key_data))


def mix_key(key_data: Array | Sequence[Array]) -> tuple[Array, Array]:
    """A Feistel network, so that similar keys, such as seeds 0 and 1, share neither word."""
    left = right = jnp.uint32(0)
    words: list[Array | np.uint32] = [*(key_data[i] for i in range(len(key_data))), np.uint32(0)]
    for word in words:
        hashed = _finish_hash(_xorshift((right ^ word) + _GOLDEN_RATIO), np.uint32(0))
        left, right = right, left ^ hashed
    return left, right


def hash_indices(x: Array, left: Array, right: Array, index_offset: Array | None = None) -> Array:
    """As `generate_random_bits`, for the two words of a mixed key."""
    with allow_64_bits(is_huge := needs_int64_index(x.size)):
        index = compute_flat_indices(x)
        if index_offset is not None:
            index += index_offset.astype(index.dtype)
        if is_huge:
            right += (index >> 32).astype(jnp.uint32) * _GOLDEN_RATIO
        # The first step of the hash distributes over xor, so adjacent indices share its shift.
        hashed = _finish_hash(_xorshift(index.astype(jnp.uint32)) ^ _xorshift(left), right)
    return (hashed >> (32 - _RANDOM_BIT_COUNT)).astype(jnp.int32)


def make_stochastic_rule(backend: Backend, random_bits: Array, x: Array) -> RoundingRule:
    """Rounds values like `x` away from zero where their fraction exceeds a uniform variate."""
    fmt = get_float_format(x.dtype)
    shift = fmt.mantissa_bits - _RANDOM_BIT_COUNT
    random_bits = broadcast_like(random_bits, x).astype(f"int{fmt.bit_width}")
    mantissa = repeated = random_bits << shift if shift else random_bits
    # The bits repeat over a longer mantissa, so that any number of its low bits is uniform.
    for offset in range(_RANDOM_BIT_COUNT, fmt.mantissa_bits, _RANDOM_BIT_COUNT):
        repeated |= mantissa >> offset

    def round_to_integral(value: Array) -> Array:
        # The midpoints of 2**23 equal subintervals of [0, 1].
        half_interval = 2.0 ** -(_RANDOM_BIT_COUNT + 1)
        uniform = from_bits(mantissa | fmt.one_bits, x.dtype) - (1 - half_interval)
        magnitude = clear_sign_bit(value)
        truncated = get_floor(backend)(magnitude)
        return copy_sign(truncated + (magnitude - truncated > uniform).astype(x.dtype), value)

    # Like rounding half away from zero, it subtracts from or adds to its input.
    preprocess = get_rules(backend)[RoundingMode.ROUND_AWAY].preprocess
    return RoundingRule(
        round_to_integral,
        lambda bits: repeated & bits.discard_mask,
        preprocess,
        random_bits=random_bits,
    )


def _xorshift(word: Array) -> Array:
    return word ^ (word >> 16)


def _finish_hash(word: Array, salt: Array | np.uint32) -> Array:
    """After `_xorshift`, this is Chris Wellons's public-domain `lowbias32`, with a salt added."""
    word *= np.uint32(0x7FEB352D)
    return _xorshift(((word ^ (word >> 15)) + salt) * np.uint32(0x846CA68B))
