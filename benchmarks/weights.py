"""Quantises a model's bfloat16 weights per row, with jax_trunc and each installed baseline.

A code is incorrect if it differs from that of NumPy's correctly rounded float32 quotient.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import Array
from safetensors.numpy import load_file

from jax_trunc import console
from jax_trunc.selfcheck.timing import time_interleaved
from jax_trunc.testing.torch_interop import to_tensor

from . import baselines
from .harness import describe_machine, import_optional, torch

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

Arrays = Sequence[np.ndarray]
ModelCall = Callable[[], Arrays]


def load_weights() -> list[np.ndarray]:
    """Returns the model's weight matrices as bfloat16."""
    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return [w.astype("bfloat16") for name, w in tensors.items() if w.ndim == 2 and "weight" in name]


def main() -> None:
    weights = load_weights()
    console.print_lines(describe_machine())
    console.print_table(
        f"{MODEL}: {len(weights)} matrices, {sum(w.size for w in weights):,} weights",
        ("codes", "implementation", "ms", "incorrect codes"),
        [row for dtype in ("int8", "int4") for row in _compare(weights, dtype)],
    )


def _compare(weights: Arrays, dtype: str) -> Iterator[tuple[str, str, str, int]]:
    low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    steps = [(np.abs(w).max(axis=1, keepdims=True) / high).astype(w.dtype) for w in weights]
    expected = [
        np.clip(np.rint(w.astype("float32") / step.astype("float32")), low, high)
        for w, step in zip(weights, steps, strict=True)
    ]
    calls = _make_jax_calls(weights, steps, dtype)
    if dtype == "int8":
        calls |= _make_onnx_runtime_calls(weights, steps) | _make_pytorch_calls(weights, steps)
    seconds = time_interleaved(calls, rounds=10, batch_seconds=0.02)
    for name, call in calls.items():
        pairs = zip(call(), expected, strict=True)
        mismatch_count = sum(
            int((np.asarray(codes).astype("int8") != expected_codes).sum())
            for codes, expected_codes in pairs
        )
        yield dtype, name, f"{seconds[name] * 1e3:.1f}", mismatch_count


def _make_jax_calls(weights: Arrays, steps: Arrays, dtype: str) -> dict[str, ModelCall]:
    def quantize_in_bfloat16(w: Array, step: Array) -> Array:
        info = jnp.iinfo(dtype)
        return jnp.clip(jnp.round(w / step), info.min, info.max).astype(dtype)

    implementations: dict[str, Callable[[Array, Array], Array]] = {
        "quantize": functools.partial(baselines.library_quantize, dtype=dtype),
        "jnp in float32": functools.partial(baselines.quantize, dtype=dtype),
        "jnp in bfloat16": quantize_in_bfloat16,
    }
    if import_optional("qwix"):
        implementations["qwix"] = functools.partial(_quantize_with_qwix, dtype)
    operands = jax.device_put((weights, steps))

    def make_model_call(fn: Callable[[Array, Array], Array]) -> ModelCall:
        jitted = jax.jit(functools.partial(jax.tree.map, fn))
        return lambda: jax.block_until_ready(jitted(*operands))

    return {name: make_model_call(fn) for name, fn in implementations.items()}


def _quantize_with_qwix(dtype: str, w: Array, step: Array) -> Array:
    # Its public function chooses the steps itself; this one accepts them as an argument.
    qarray = import_optional("qwix._src.core.qarray")
    assert qarray is not None
    codes: Array = qarray.quantize_with_scale_zero_point(w, jnp.dtype(dtype), step, None).qvalue
    return codes


def _make_onnx_runtime_calls(weights: Arrays, steps: Arrays) -> dict[str, ModelCall]:
    """It gets float32, which holds the same values, outside the timing."""
    runtime, onnx = import_optional("onnxruntime"), import_optional("onnx")
    if runtime is None or onnx is None:
        return {}
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 21]>
        codes (float[M, N] w, float[M] step, int8[M] zero) => (int8[M, N] y)
        { y = QuantizeLinear<axis = 0>(w, step, zero) }"""
    )
    options = runtime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = runtime.InferenceSession(model.SerializeToString(), options)
    feeds = [
        {
            "w": w.astype("float32"),
            "step": step.astype("float32").ravel(),
            "zero": np.zeros(len(w), "int8"),
        }
        for w, step in zip(weights, steps, strict=True)
    ]
    return {"ONNX Runtime": lambda: [session.run(None, feed)[0] for feed in feeds]}


def _make_pytorch_calls(weights: Arrays, steps: Arrays) -> dict[str, ModelCall]:
    if (pytorch := torch) is None:
        return {}
    operands = [
        (
            to_tensor(w.astype("float32")),
            to_tensor(step.astype("float64").ravel()),
            pytorch.zeros(len(w), dtype=pytorch.long),
        )
        for w, step in zip(weights, steps, strict=True)
    ]

    def call() -> Arrays:
        return [
            pytorch.quantize_per_channel(*each, 0, pytorch.qint8).int_repr() for each in operands
        ]

    return {"PyTorch": call}


if __name__ == "__main__":
    main()
