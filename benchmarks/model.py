"""Quantises a real model's weights into each block-scaled format: the error, size and time."""

import functools

import jax
import numpy as np
import safetensors.numpy
from jax import Array

import jax_trunc
from jax_trunc import console
from jax_trunc.lowering.blocks.formats import BLOCK_FORMATS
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


def _make_row(weights: list[Array], format: str) -> tuple[object, ...]:
    block_shape = BLOCK_FORMATS[format].default_block_shape or (128,)
    quantize = functools.partial(jax_trunc.quantize_blocks, format=format, block_shape=block_shape)
    squared_error = squared_norm = byte_count = 0.0
    for weight in weights:
        loaded, file_size = save_and_load(quantize(weight))
        exact = np.asarray(weight, "float64")
        squared_error += np.square(np.asarray(jax_trunc.dequantize_blocks(loaded)) - exact).sum()
        squared_norm, byte_count = squared_norm + np.square(exact).sum(), byte_count + file_size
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
        f"{np.sqrt(squared_error / squared_norm):.2%}",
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
        ("format", "bits per weight", "relative RMS error", "ms", "jnp", "qwix"),
        [_make_row(weights, format) for format in CODE_DTYPES],
    )


if __name__ == "__main__":
    main()
