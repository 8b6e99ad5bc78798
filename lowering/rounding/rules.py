"""The rule of each deterministic `RoundingMode`."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ...tiling.operations import RoundingMode
from ..backends import Backend
from ..xla_workarounds import prevent_fma_contraction
from . import float_kernels
from .bitwise_kernels import RoundingThresholdFn
from .float_kernels import UnaryFn


def identity(x: Array) -> Array:
    return x


class RoundingRule(NamedTuple):
    """How one mode chooses between two neighbouring values.

    Attributes:
        float_kernel: Rounds a preprocessed float32 or float64, or a quotient, to an integer.
        threshold: Makes the same choice on the bits.
        preprocess: Keeps subnormals, or an unrounded product, from `float_kernel`.
        preprocess_float16: Replaces it after a native upcast, which yields neither. It keeps a
            bare rounding instruction vectorised.
        random_bits: For the stochastic mode, a uniform fraction of an ULP with 23 bits.
    """

    float_kernel: UnaryFn
    threshold: RoundingThresholdFn
    preprocess: UnaryFn = identity
    preprocess_float16: UnaryFn = identity
    random_bits: Array | None = None

    def round_to_integral(self, x: Array) -> Array:
        return self.float_kernel(self.preprocess(x))


def get_floor(backend: Backend) -> UnaryFn:
    return lax.floor if backend.has_floor else float_kernels.emulate_floor


@functools.cache
def get_rules(backend: Backend) -> dict[RoundingMode, RoundingRule]:
    floor, ceil = get_floor(backend), lax.ceil if backend.has_floor else float_kernels.emulate_ceil
    round_away = functools.partial(float_kernels.round_half_away, floor)
    # A platform with that instruction has no sum here to contract, and rounds float16 natively.
    prevent_folding = identity if backend.has_round_away else prevent_fma_contraction
    return {
        RoundingMode.TRUNC: RoundingRule(
            functools.partial(float_kernels.trunc, floor), lambda bits: bits.discard_mask
        ),
        RoundingMode.FLOOR: RoundingRule(
            floor,
            lambda bits: jnp.where(bits.is_negative, 0, bits.discard_mask),
            float_kernels.clamp_negative_subnormals,
            prevent_folding,
        ),
        RoundingMode.CEIL: RoundingRule(
            ceil,
            lambda bits: jnp.where(bits.is_negative, bits.discard_mask, 0),
            float_kernels.clamp_positive_subnormals,
            prevent_folding,
        ),
        RoundingMode.ROUND: RoundingRule(
            float_kernels.round_half_even,
            lambda bits: bits.half_ulp_minus_one + bits.is_even,
            preprocess_float16=prevent_folding,
        ),
        RoundingMode.ROUND_AWAY: RoundingRule(
            lax.round if backend.has_round_away else round_away,
            lambda bits: bits.half_ulp_minus_one,
            prevent_folding,
        ),
        RoundingMode.ODD: RoundingRule(
            functools.partial(float_kernels.round_to_odd, floor),
            lambda bits: bits.discard_mask * (1 - bits.is_even),
            float_kernels.clamp_subnormals,
        ),
    }
