"""The rule of each deterministic `RoundingMode`."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ...tiling.operations import RoundingMode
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


def make_rules(floor: UnaryFn, ceil: UnaryFn) -> dict[RoundingMode, RoundingRule]:
    """Returns the rules for a platform with these two instructions, or emulations of them."""
    return {
        RoundingMode.TRUNC: RoundingRule(
            functools.partial(float_kernels.trunc, floor), lambda bits: bits.discard_mask
        ),
        RoundingMode.FLOOR: RoundingRule(
            floor,
            lambda bits: jnp.where(bits.is_negative, 0, bits.discard_mask),
            float_kernels.clamp_negative_subnormals,
            prevent_fma_contraction,
        ),
        RoundingMode.CEIL: RoundingRule(
            ceil,
            lambda bits: jnp.where(bits.is_negative, bits.discard_mask, 0),
            float_kernels.clamp_positive_subnormals,
            prevent_fma_contraction,
        ),
        RoundingMode.ROUND: RoundingRule(
            float_kernels.round_half_even,
            lambda bits: bits.half_ulp_minus_one + bits.is_even,
            preprocess_float16=prevent_fma_contraction,
        ),
        RoundingMode.ROUND_AWAY: RoundingRule(
            functools.partial(float_kernels.round_half_away, floor),
            lambda bits: bits.half_ulp_minus_one,
            prevent_fma_contraction,
        ),
        RoundingMode.ODD: RoundingRule(
            functools.partial(float_kernels.round_to_odd, floor),
            lambda bits: bits.discard_mask * (1 - bits.is_even),
            float_kernels.clamp_subnormals,
        ),
    }
