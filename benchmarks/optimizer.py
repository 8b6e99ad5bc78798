"""Times one donated AdamW step on a real model's parameters. Downloads the model."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_trunc
from jax_trunc import console
from jax_trunc.selfcheck.timing import time_interleaved
from jax_trunc.testing.torch_interop import to_tensor

from .harness import Call, describe_machine, import_optional, torch
from .weights import MODEL, load_weights

Carry = tuple[object, object]  # the parameters and the optimiser's state


def make_step(optimizer: optax.GradientTransformation) -> Callable[[Carry, object], Carry]:
    def step(carry: Carry, gradients: object) -> Carry:
        updates, state = optimizer.update(gradients, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return step


def _make_optax_call(
    optimizer: optax.GradientTransformation, weights: list[np.ndarray], dtype: str
) -> tuple[Call, str]:
    """Also returns the bytes per parameter of the parameters with their state, and of scratch."""
    params = [jnp.array(weight, dtype) for weight in weights]
    gradients, carry = [param / 100 for param in params], (params, optimizer.init(params))
    compiled = jax.jit(make_step(optimizer), donate_argnums=0).lower(carry, gradients).compile()

    def call() -> None:
        nonlocal carry
        carry = jax.block_until_ready(compiled(carry, gradients))

    memory, size = compiled.memory_analysis(), sum(weight.size for weight in weights)
    assert memory is not None
    return (
        call,
        f"{memory.output_size_in_bytes / size:.1f} + {memory.temp_size_in_bytes / size:.1f}",
    )


def _make_torchao_calls(weights: list[np.ndarray]) -> dict[str, tuple[Call, str]]:
    if torch is None or not import_optional("torchao"):
        return {}
    optim = import_optional("torchao.optim")
    assert optim is not None
    params = [torch.nn.Parameter(to_tensor(weight.copy())) for weight in weights]
    for param in params:
        param.grad = param.detach() / 100
    return {"torchao": (optim._AdamW(params, bf16_stochastic_round=True).step, "-")}


def main() -> None:
    weights, adamw = load_weights(), optax.adamw(1e-3)
    make_call = functools.partial(_make_optax_call, weights=weights)
    wrapped = jax_trunc.wrap_optimizer(adamw, key=jax.random.key(0))
    cases = {
        "wrap_optimizer": make_call(wrapped, dtype="bfloat16"),
        "float32 optax": make_call(adamw, dtype="float32"),
        "bfloat16 optax": make_call(adamw, dtype="bfloat16"),
        **_make_torchao_calls(weights),
    }
    calls = {name: call for name, (call, _) in cases.items()}
    seconds = time_interleaved(calls, rounds=12, batch_seconds=0.05)
    console.print_lines(describe_machine())
    console.print_table(
        MODEL,
        ("optimiser", "ms", "time / wrap_optimizer time", "bytes per parameter + scratch"),
        [
            (name, f"{time * 1e3:.0f}", f"{time / seconds['wrap_optimizer']:.2f}", cases[name][1])
            for name, time in seconds.items()
        ],
    )


if __name__ == "__main__":
    main()
