"""Measures how 4-bit formats change a language model's predictions, and draws the guide's plot.

Every linear layer is quantised along its inputs. The embedding stays in bfloat16.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax import Array

import jax_trunc
from jax_trunc import console

from .harness import Function, describe_machine, import_optional
from .language_model import MODEL, Config, Model, load_model, load_tokens, predict_tokens

SEQUENCE_COUNT, SEQUENCE_LENGTH = 32, 257  # 8,192 predictions
STYLES = {"default": "oC0", "mse": "^C2", "amax": "xC7", "floor": "xC7", "qwix": "sC1"}


class Scheme(NamedTuple):
    format: str
    block_length: int
    rule: str
    quantize: Function
    dequantize: Function


class Result(NamedTuple):
    bits_per_weight: float
    divergence: float
    perplexity: float


def list_schemes() -> Iterator[Scheme]:
    layouts = [
        ("mxfp4", 32),
        ("nvfp4", 16),
        ("int4", 64),
        ("int4", 32),
        ("uint4", 64),
        ("uint4", 32),
    ]
    for format, length in layouts:
        for rule in ("default", "mse", *{"mxfp4": ["floor"], "int4": ["amax"]}.get(format, [])):
            quantize: Function = jax_trunc.quantize_blocks
            quantize = functools.partial(
                quantize,
                format=format,
                block_shape=length,
                scale_rule=None if rule == "default" else rule,
                scale_dtype="float16" if "int" in format else None,
            )
            yield Scheme(format, length, rule, quantize, jax_trunc.dequantize_blocks)
    if qwix := import_optional("qwix"):
        for format, length in [*layouts[:4], ("nf4", 64), ("nf4", 32)]:
            qtype = jnp.int4 if format == "int4" else format
            quantize = functools.partial(
                qwix.quantize, qtype=qtype, channelwise_axes=[0], tiled_axes={1: length}
            )
            yield Scheme(format, length, "qwix", quantize, qwix.dequantize)


def round_model(model: Model, scheme: Scheme) -> tuple[Model, float]:
    """Returns the model after a round trip through the scheme, and the bits per weight."""
    weights = {name: array for name, array in model.layers.items() if array.ndim == 3}
    quantized = {name: jax.lax.map(scheme.quantize, array) for name, array in weights.items()}
    leaves = jax.tree.leaves(quantized)
    bit_count = sum(leaf.size * jax.dtypes.itemsize_bits(leaf.dtype) for leaf in leaves)
    layers = {name: jax.lax.map(scheme.dequantize, each) for name, each in quantized.items()}
    weight_count = sum(array.size for array in weights.values())
    return model._replace(layers=model.layers | layers), bit_count / weight_count


def predict_sequences(config: Config, model: Model, tokens: np.ndarray) -> Iterator[Array]:
    model = jax.tree.map(lambda array: array.astype("float32"), model)
    return (predict_tokens(config, model, sequence[:-1]) for sequence in tokens)


@jax.jit
def compare_predictions(actual: Array, expected: Array, tokens: Array) -> tuple[Array, Array]:
    """Returns the mean KL divergence, and the mean loss."""
    divergence = (jnp.exp(expected) * (expected - actual)).sum(-1).mean()
    return divergence, -jnp.take_along_axis(actual, tokens[1:, None], 1).mean()


def draw_plot(results: dict[Scheme, Result]) -> None:
    figure, axes = plt.subplots(figsize=(8, 5.5), layout="constrained")
    legend, default_divergence = {}, 0.0
    for scheme, (bits, divergence, _) in results.items():
        label = {"amax": "amax or floor", "floor": "amax or floor"}.get(scheme.rule, scheme.rule)
        (legend[label],) = axes.plot(bits, divergence, STYLES[scheme.rule])
        if scheme.rule == "mse":  # a line to the default stands for its label
            axes.plot([bits] * 2, [default_divergence, divergence], "C2", linewidth=0.7, zorder=0)
            continue
        default_divergence, is_left = divergence, scheme.rule == "qwix"
        axes.annotate(
            f"{scheme.format}, {scheme.block_length}",
            (bits, divergence),
            xytext=(-6 if is_left else 6, -3),
            textcoords="offset points",
            horizontalalignment="right" if is_left else "left",
            fontsize=8,
        )
    axes.set(xlabel="bits per weight", ylabel="KL divergence from bfloat16", title=MODEL)
    axes.margins(x=0.13)
    axes.legend(legend.values(), legend, title="scale rule")
    figure.savefig(Path(__file__).parents[1] / "docs/divergence.png", dpi=90)


def main() -> None:
    (config, model), tokens = load_model(), load_tokens(SEQUENCE_COUNT, SEQUENCE_LENGTH)
    expected = list(predict_sequences(config, model, tokens))

    def evaluate(model: Model, bits_per_weight: float) -> Result:
        comparisons = map(
            compare_predictions, predict_sequences(config, model, tokens), expected, tokens
        )
        divergence, loss = np.mean(list(comparisons), axis=0)
        return Result(bits_per_weight, divergence, np.exp(loss))

    schemes = list(list_schemes())
    results = {
        scheme: evaluate(*round_model(model, scheme))
        for scheme in console.track_progress(schemes, len(schemes), "Evaluating")
    }
    console.print_lines(describe_machine())
    console.print_table(
        f"{MODEL}, whose perplexity is {evaluate(model, 16).perplexity:.2f}",
        ("format", "block", "rule", "bits per weight", "KL divergence", "perplexity"),
        [(*scheme[:3], *(f"{value:.3f}" for value in row)) for scheme, row in results.items()],
    )
    draw_plot(results)


if __name__ == "__main__":
    main()
