"""Compares the block-scaled formats with their oracle."""

import functools
import itertools
from collections.abc import Callable
from typing import TypeVar

import jax
import ml_dtypes
import numpy as np
from jax.typing import ArrayLike

import jax_trunc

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
    x: Array, format: str, block_shape: tuple[int, ...], **options: object
) -> Report:
    """Compares every array of `quantize_blocks`, and the values of both ways to dequantise.

    The scales of `"mse"` have no oracle, so each row must instead be no worse than by default.
    """

    def apply(fn: Callable[..., Result], x: ArrayLike, **more_options: object) -> Result:
        return fn(x, format, block_shape=block_shape, **options, **more_options)

    @jax.jit
    def apply_all(x: jax.Array) -> tuple[jax_trunc.QuantizedArray, jax.Array, jax.Array]:
        quantized = apply(jax_trunc.quantize_blocks, x)
        values = jax_trunc.dequantize_blocks(quantized)
        return quantized, values, apply(jax_trunc.fake_quantize_blocks, x)

    results, expected, reports = apply_all(x), apply(compute_expected_blocks, x), []
    if options.get("scale_rule") == "mse":
        default_errors = _sum_squared_errors(expected.values, x)
        expected = apply(compute_expected_blocks, x, searched_scales=np.asarray(results[0].scales))
        errors = _sum_squared_errors(expected.values, x)
        reports.append(compare(errors, np.minimum(errors, default_errors * (1 + 2.0**-10))))
    pairs = zip(
        jax.tree.leaves(results), jax.tree.leaves([*expected, expected.values]), strict=True
    )
    return functools.reduce(Report.merge_report, [*itertools.starmap(compare, pairs), *reports])


def sweep_block_format(format: str, scale_rule: str) -> Report:
    """Blocks of 24 leave a partial one in each row."""
    x = generate_block_inputs(np.dtype("float32"))
    return compare_blocks(
        x, format, (24,), scale_rule=None if scale_rule == "default" else scale_rule
    )


@np.errstate(all="ignore")
def _sum_squared_errors(values: Array, x: Array) -> Array:
    return np.asarray(np.square(values.astype(np.float64) - x.astype(np.float64)).sum(-1))
