"""Compares the block-scaled formats with their oracle."""

import functools
import itertools
from collections.abc import Callable
from typing import TypeVar

import jax
import ml_dtypes
import numpy as np

import jax_trunc

from ..lowering.specs import RoundingName
from ..testing import Report, compare
from ..testing.arrays import Array
from ..testing.block_oracle import compute_expected_blocks

Result = TypeVar("Result")

_BLOCK_COUNT, _BLOCK_LENGTH = 4096, 32


@functools.cache
@np.errstate(all="ignore")
def generate_block_inputs(dtype: np.dtype) -> Array:
    """Returns rows from every binade: random, one-signed, widely spread, tied, and special."""
    rng, info = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    x = rng.uniform(-2, 2, (_BLOCK_COUNT, _BLOCK_LENGTH))
    x[1::7], x[2::7] = np.abs(x[1::7]), -np.abs(x[2::7])
    x[3::7] *= 2.0 ** -rng.integers(0, 30, x[3::7].shape)
    x[4::7] = np.round(x[4::7] * 32) / 32
    exponents = rng.integers(info.minexp - info.nmant - 1, info.maxexp, (_BLOCK_COUNT, 1))
    x = np.clip(x * 2.0**exponents, float(info.min), float(info.max))
    specials = [np.nan, np.inf, -np.inf, float(info.max), float(info.min), -0.0, 1.0]
    x[5::49, 3] = np.resize(specials, len(x[5::49]))
    x[6::49] = 0
    return np.asarray(x.astype(dtype))


def compare_blocks(
    x: Array,
    format: str,
    block_shape: tuple[int, ...],
    rounding: RoundingName = "round",
    tensor_scale: float | None = None,
) -> Report:
    """Compares every array of `quantize_blocks`, and the values of both ways to dequantise."""

    def apply(fn: Callable[..., Result], x: jax.Array) -> Result:
        return fn(x, format, block_shape=block_shape, rounding=rounding, tensor_scale=tensor_scale)

    @jax.jit
    def apply_all(x: jax.Array) -> list[object]:
        quantized = apply(jax_trunc.quantize_blocks, x)
        return [
            quantized,
            jax_trunc.dequantize_blocks(quantized),
            apply(jax_trunc.fake_quantize_blocks, x),
        ]

    expected = compute_expected_blocks(x, format, block_shape, rounding, tensor_scale=tensor_scale)
    pairs = zip(
        jax.tree.leaves(apply_all(x)), jax.tree.leaves([*expected, expected.values]), strict=True
    )
    return functools.reduce(Report.merge_report, itertools.starmap(compare, pairs))


def sweep_block_format(format: str, dtype: np.dtype) -> Report:
    """Blocks of 24 leave a partial one in each row."""
    return compare_blocks(generate_block_inputs(dtype), format, (24,))
