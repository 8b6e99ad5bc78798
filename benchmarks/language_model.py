"""A Llama-style language model in plain JAX, with its downloaded weights and some text."""

import functools
import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import Array
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Layers = dict[str, Array]  # each array is stacked over the layers


class Config(NamedTuple):
    num_hidden_layers: int
    num_attention_heads: int
    rms_norm_eps: float
    rope_theta: float


class Model(NamedTuple):
    embedding: Array  # also the output projection
    final_norm: Array
    layers: Layers


def load_model() -> tuple[Config, Model]:
    fields = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text("utf-8"))
    config = Config._make(fields[name] for name in Config._fields)
    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    names = [name.split(".", 3)[3] for name in tensors if name.startswith("model.layers.0.")]
    indices = range(config.num_hidden_layers)
    layers = {
        name.split(".")[-2]: jnp.stack([tensors[f"model.layers.{i}.{name}"] for i in indices])
        for name in names
    }
    embedding, norm = (
        jnp.asarray(tensors[f"model.{name}.weight"]) for name in ("embed_tokens", "norm")
    )
    return config, Model(embedding, norm, layers)


def load_tokens(sequence_count: int, length: int) -> np.ndarray:
    """Returns evenly spaced passages of Python's built-in help topics."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokens = np.array(tokenizer.encode("".join(topics.values())).ids)
    starts = np.linspace(0, len(tokens) - length, sequence_count, dtype=int)
    return np.asarray(tokens[starts[:, None] + np.arange(length)])


@functools.partial(jax.jit, static_argnums=0)
def predict_tokens(config: Config, model: Model, tokens: Array) -> Array:
    """Returns the log-probabilities of each next token, computed in float32."""

    def normalize(x: Array, gain: Array) -> Array:
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + config.rms_norm_eps) * gain

    def rotate(heads: Array) -> Array:
        first, second = jnp.split(heads, 2, -1)
        frequencies = config.rope_theta ** -(jnp.arange(first.shape[-1]) / first.shape[-1])
        angles = jnp.arange(len(heads))[:, None, None] * frequencies
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def apply_layer(hidden: Array, layer: Layers) -> tuple[Array, None]:
        x = normalize(hidden, layer["input_layernorm"])
        head_shape = len(x), -1, x.shape[-1] // config.num_attention_heads
        query, key, value = ((x @ layer[f"{name}_proj"].T).reshape(head_shape) for name in "qkv")
        attended = jax.nn.dot_product_attention(rotate(query), rotate(key), value, is_causal=True)
        hidden += attended.reshape(x.shape) @ layer["o_proj"].T
        x = normalize(hidden, layer["post_attention_layernorm"])
        gated = jax.nn.silu(x @ layer["gate_proj"].T) * (x @ layer["up_proj"].T)
        return hidden + gated @ layer["down_proj"].T, None

    hidden, _ = jax.lax.scan(apply_layer, model.embedding[tokens], model.layers)
    return jax.nn.log_softmax(normalize(hidden, model.final_norm) @ model.embedding.T)
