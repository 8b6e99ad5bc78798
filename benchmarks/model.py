"""Quantises a real model's weights into each block-scaled format: the error, size and time."""

import functools
from collections.abc import Callable

import jax
import numpy as np
import safetensors.numpy
from jax import Array
from jax.typing import ArrayLike

import jax_trunc
from jax_trunc import console
from jax_trunc.lowering.blocks.formats import BLOCK_FORMATS, ScaleRuleName
from jax_trunc.selfcheck.timing import time_interleaved
from jax_trunc.testing.block_oracle import CODE_DTYPES

from . import block_baselines
from .harness import Function, describe_machine, make_jitted_calls
from .weights import MODEL, load_weights


def save_and_load(quantized: jax_trunc.QuantizedArray) -> tuple[jax_trunc.QuantizedArray, int]:
    """Returns the array after a round trip through safetensors, and the size of the file."""
    arrays = {path[0].name: np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(quantized)}
    raw = {name: a.view("uint8") if "float8" in a.dtype.name else a for name, a in arrays.items()}
    file = safetensors.numpy.save(raw)
    construct: Function = jax_trunc.QuantizedArray
    loaded = construct(
        **safetensors.numpy.load(file), format=quantized.format, block_shape=quantized.block_shape
    )
    assert isinstance(loaded, jax_trunc.QuantizedArray)
    return loaded, len(file)


def _measure_error(weights: list[Array], fn: Callable[[Array], ArrayLike]) -> str:
    """Returns the relative RMS error of the values that `fn` returns."""
    squared_error = squared_norm = 0.0
    for weight in weights:
        exact = np.asarray(weight, "float64")
        squared_error += np.square(np.asarray(fn(weight)) - exact).sum()
        squared_norm += np.square(exact).sum()
    return f"{np.sqrt(squared_error / squared_norm):.2%}"


def fit_int4_scales(weight: Array) -> np.ndarray:
    """llama.cpp's `make_qx_quants`, unweighted: refits 19 scales by least squares in each block."""
    blocks = np.asarray(weight, "float32").reshape(-1, 128)
    peak = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1)
    best = np.zeros_like(blocks)
    for peak_code in -8 - np.arange(-9, 10, dtype="float32") / 10:
        codes = np.clip(np.rint(blocks * peak_code / peak), -8, 7)
        values = codes * ((codes * blocks).sum(1) / np.square(codes).sum(1))[:, None]
        is_better = np.square(values - blocks).sum(1) < np.square(best - blocks).sum(1)
        best[is_better] = values[is_better]
    return best.reshape(weight.shape)


def _make_row(weights: list[Array], format: str) -> tuple[object, ...]:
    block_shape = BLOCK_FORMATS[format].default_block_shape or (128,)
    quantize = functools.partial(jax_trunc.quantize_blocks, format=format, block_shape=block_shape)

    def round_trip(rule: ScaleRuleName | None, weight: Array) -> Array:
        return jax_trunc.dequantize_blocks(save_and_load(quantize(weight, scale_rule=rule))[0])

    byte_count = sum(save_and_load(quantize(weight))[1] for weight in weights)
    has_search = "mse" in BLOCK_FORMATS[format].scale_rules
    functions: dict[str, Function] = {"jax_trunc": quantize}
    if "fp6" not in format:
        functions["jnp"] = functools.partial(
            block_baselines.quantize, format=format, block_shape=block_shape
        )
    if qwix := block_baselines.make_qwix_functions(format, block_shape):
        functions["qwix"] = qwix[0]
    mapped = {name: functools.partial(jax.tree.map, fn) for name, fn in functions.items()}
    seconds = time_interleaved(make_jitted_calls(mapped, weights), rounds=3, batch_seconds=0.05)
    return (
        format,
        f"{8 * byte_count / sum(weight.size for weight in weights):.2f}",
        _measure_error(weights, functools.partial(round_trip, None)),
        _measure_error(weights, functools.partial(round_trip, "mse")) if has_search else "-",
        f"{seconds['jax_trunc'] * 1e3:.0f}",
        *(
            f"{seconds[name] / seconds['jax_trunc']:.1f}" if name in seconds else "-"
            for name in ("jnp", "qwix")
        ),
    )


def main() -> None:
    weights = jax.device_put(load_weights())
    console.print_lines(describe_machine())
    console.print_table(
        f"{MODEL} (baseline time / jax_trunc time)",
        ("format", "bits per weight", "relative RMS error", "with mse", "ms", "jnp", "qwix"),
        [_make_row(weights, format) for format in CODE_DTYPES],
    )
    console.print_lines(f"int4 by llama.cpp's search: {_measure_error(weights, fit_int4_scales)}")


if __name__ == "__main__":
    main()
