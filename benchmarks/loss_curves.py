"""Trains a small byte-level transformer in four ways, and draws the guide's loss curves.

The text is that of Python's built-in help topics. Each run has the same batches and initial
weights, and computes its activations in float32, so only the storage of the weights differs.
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import Array

import jax_trunc
from jax_trunc import console

WIDTH, HEAD_COUNT, LAYER_COUNT, CONTEXT_LENGTH, BATCH_SIZE = 64, 4, 2, 32, 32
STEP_COUNT, STEPS_PER_POINT = 8000, 250

Params = dict[str, Array]


def init_params(key: Array) -> Params:
    shapes = {
        "embedding": (256, WIDTH),
        "position": (CONTEXT_LENGTH, WIDTH),
        "attention_in": (LAYER_COUNT, WIDTH, 3 * WIDTH),
        "attention_out": (LAYER_COUNT, WIDTH, WIDTH),
        "mlp_in": (LAYER_COUNT, WIDTH, 4 * WIDTH),
        "mlp_out": (LAYER_COUNT, 4 * WIDTH, WIDTH),
        "output": (WIDTH, 256),
    }
    return {
        name: (jax.random.normal(leaf_key, shape) / math.sqrt(shape[-2])).astype("bfloat16")
        for leaf_key, (name, shape) in zip(jax.random.split(key, 7), shapes.items(), strict=True)
    }


def compute_loss(params: Params, tokens: Array) -> Array:
    params = optax.tree.cast(params, jnp.float32)
    hidden = params["embedding"][tokens[:, :-1]] + params["position"]
    for layer in range(LAYER_COUNT):
        heads = jax.nn.standardize(hidden) @ params["attention_in"][layer]
        query, key, value = jnp.split(heads.reshape(*hidden.shape[:2], 3 * HEAD_COUNT, -1), 3, 2)
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        hidden += attended.reshape(hidden.shape) @ params["attention_out"][layer]
        activations = jax.nn.relu(jax.nn.standardize(hidden) @ params["mlp_in"][layer])
        hidden += activations @ params["mlp_out"][layer]
    logits = jax.nn.standardize(hidden) @ params["output"]
    loss: Array = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
    return loss


def train(
    optimizer: optax.GradientTransformation, apply_updates: Callable[..., Params], dtype: str
) -> np.ndarray:
    """Returns the mean loss of each `STEPS_PER_POINT` batches."""
    text = jnp.asarray(np.frombuffer("".join(topics.values()).encode(), "uint8"))

    def step(carry: tuple[Params, object], key: Array) -> tuple[tuple[Params, object], Array]:
        (params, state), (batch_key, rounding_key) = carry, jax.random.split(key)
        starts = jax.random.randint(batch_key, (BATCH_SIZE, 1), 0, len(text) - CONTEXT_LENGTH)
        tokens = text[starts + jnp.arange(CONTEXT_LENGTH + 1)].astype("int32")
        loss, gradients = jax.value_and_grad(compute_loss)(params, tokens)
        updates, state = optimizer.update(gradients, state, params)
        return (apply_updates(params, updates, key=rounding_key), state), loss

    params = optax.tree.cast(init_params(jax.random.key(0)), jnp.dtype(dtype))
    keys = jax.random.split(jax.random.key(1), STEP_COUNT)
    _, losses = jax.lax.scan(step, (params, optimizer.init(params)), keys)
    return np.asarray(losses.reshape(-1, STEPS_PER_POINT).mean(1))


def main() -> None:
    def apply_to_nearest(params: Params, updates: Params, key: Array) -> Params:
        updated: Params = optax.apply_updates(params, updates)
        return updated

    adamw = optax.adamw(optax.cosine_decay_schedule(1e-3, STEP_COUNT, alpha=0.1))
    wrapped = jax_trunc.wrap_optimizer(adamw, key=jax.random.key(2))
    runs = {
        "bfloat16": functools.partial(train, adamw, apply_to_nearest, "bfloat16"),
        "apply_updates alone": functools.partial(train, adamw, jax_trunc.apply_updates, "bfloat16"),
        "wrap_optimizer": functools.partial(train, wrapped, apply_to_nearest, "bfloat16"),
        "float32": functools.partial(train, adamw, apply_to_nearest, "float32"),
    }
    curves = {name: runs[name]() for name in console.track_progress(runs, len(runs), "Training")}
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for (name, losses), style in zip(curves.items(), ["C3", "C1", "C0", "k:"], strict=True):
        steps = STEPS_PER_POINT * np.arange(1, len(losses) + 1)
        axes.plot(steps[3:], losses[3:], style, label=f"{name}: {losses[-1]:.3f}")
        console.print_lines(f"{name}: {losses[-1]:.4f}")
    axes.set(xlabel="step", ylabel="training loss, nats per byte")
    axes.legend(title="final loss")
    figure.savefig(Path(__file__).parents[1] / "docs/loss-curves.png", dpi=90)


if __name__ == "__main__":
    main()
