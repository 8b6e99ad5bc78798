"""Times `cast`, `quantize` and `fake_quantize` against what a user would write instead."""

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax import Array

import jax_trunc
from jax_trunc.testing.torch_interop import to_tensor
from jax_trunc.tiling.operations import DETERMINISTIC_MODES

from . import baselines
from .harness import (
    Call,
    Case,
    Function,
    make_eager_calls,
    make_jitted_calls,
    make_normal_array,
    run_groups,
    torch,
)

SHAPE = (2048, 1024)
OTHER_SHAPES = ((64, 256), (301, 777), (1500, 2304))
KEY = jax.random.key(0)
cast: Callable[..., Array] = jax_trunc.cast


def stochastic_bfloat16(x: Array, key: Array) -> Array:
    return cast(x, "bfloat16", rounding="stochastic", key=key)


STOCHASTIC = {"jax_trunc": stochastic_bfloat16, "random.bits": baselines.stochastic_bfloat16}
CODES = {"jax_trunc": baselines.library_quantize, "jnp": baselines.quantize}
FAKE_CODES = {"jax_trunc": baselines.library_fake_quantize, "jnp": baselines.fake_quantize}


def _make_cast_functions(to: str, rounding: str) -> dict[str, Function]:
    return {
        "jax_trunc": functools.partial(cast, dtype=to, rounding=rounding),
        "jnp": functools.partial(baselines.convert, dtype=to),
    }


def _compute_steps(x: np.ndarray, axis: int | None = 1) -> np.ndarray:
    return np.asarray(np.abs(x.astype("float32")).max(axis, keepdims=True) / 127)


def list_format_cases() -> Iterator[Case]:
    """cast of 2**21 float32 elements, against astype (to nearest, and clipped for 8 bits)"""
    x = make_normal_array(SHAPE)
    for to in ("bfloat16", "float16", "float8_e4m3fn", "float4_e2m1fn", "int8"):
        for rounding in DETERMINISTIC_MODES:
            yield f"{to} {rounding}", make_jitted_calls(_make_cast_functions(to, rounding), x)
    yield "bfloat16 stochastic", make_jitted_calls(STOCHASTIC, x, KEY)


def list_quantize_cases() -> Iterator[Case]:
    """quantize of 2**21 elements, against the expression in float32"""
    for dtype in ("float32", "bfloat16"):
        x = make_normal_array(SHAPE, dtype)
        for name, axis in {"row": 1, "column": 0, "tensor": None}.items():
            yield (
                f"{dtype} to int8 per {name}",
                make_jitted_calls(CODES, x, _compute_steps(x, axis)),
            )
        yield (
            f"{dtype} to int8 per element",
            make_jitted_calls(CODES, x, np.abs(make_normal_array(SHAPE)) + 1),
        )


def _add_gradients(fn: Function, gradient_count: int) -> Function:
    def call(x: Array, step: Array, cotangent: Array) -> object:
        values, vjp = jax.vjp(fn, x, step)
        return values, vjp(cotangent)[:gradient_count]

    return call


def _make_pytorch_calls(x: np.ndarray, steps: np.ndarray, *, learns_step: bool) -> dict[str, Call]:
    if torch is None or x.dtype != np.float32:
        return {}
    autograd, weights, scales = torch.autograd, to_tensor(x.copy()), to_tensor(steps.ravel())
    weights, scales = (torch.as_tensor(each).requires_grad_() for each in (weights, scales))
    zeros, cotangent = torch.zeros(len(x)), to_tensor(x.copy())
    if learns_step:
        learnable = torch._fake_quantize_learnable_per_channel_affine
        forward = functools.partial(learnable, weights, scales, zeros, 0, -128, 127)
    else:
        fixed = torch.fake_quantize_per_channel_affine
        forward = functools.partial(
            fixed, weights, torch.as_tensor(steps.ravel()), zeros.int(), 0, -128, 127
        )
    inputs = (weights, scales)[: 1 + learns_step]
    return {"torch": lambda: autograd.grad(forward(), inputs, cotangent)}


def list_training_cases() -> Iterator[Case]:
    """fake_quantize per row, and an optimiser's step, on 2**21 elements"""
    for dtype in ("float32", "bfloat16"):
        x = make_normal_array(SHAPE, dtype)
        yield f"{dtype} value", make_jitted_calls(FAKE_CODES, x, _compute_steps(x))
        for gradient_count, name in enumerate(("x", "x and step"), 1):
            both = {
                baseline_name: _add_gradients(fn, gradient_count)
                for baseline_name, fn in FAKE_CODES.items()
            }
            baseline_calls = _make_pytorch_calls(
                x, _compute_steps(x), learns_step=gradient_count == 2
            )
            yield (
                f"{dtype} value, gradient wrt {name}",
                make_jitted_calls(both, x, _compute_steps(x), x) | baseline_calls,
            )

    def apply_sgd_step(narrow: Function, weights: Array, gradient: Array, key: Array) -> object:
        return narrow(weights.astype("float32") - 1e-3 * gradient, key)

    narrowings = STOCHASTIC | {"astype": lambda x, key: x.astype("bfloat16")}
    steps = {name: functools.partial(apply_sgd_step, fn) for name, fn in narrowings.items()}
    yield (
        "SGD on bfloat16, stochastic",
        make_jitted_calls(
            steps, make_normal_array(SHAPE, "bfloat16"), make_normal_array(SHAPE), KEY
        ),
    )


def list_interface_cases() -> Iterator[Case]:
    """Eager, jit and vmap, on other shapes and sources"""
    for shape, dtype in itertools.product(OTHER_SHAPES, ("float32", "bfloat16", "float16")):
        x = make_normal_array(shape, dtype)
        calls: dict[str, tuple[dict[str, Function], tuple[np.ndarray, ...]]] = {
            "cast to float8": (_make_cast_functions("float8_e4m3fn", "round"), (x,)),
            "quantize": (dict(CODES), (x, _compute_steps(x))),
            "fake_quantize": (dict(FAKE_CODES), (x, _compute_steps(x))),
        }
        for name, (functions, args) in calls.items():
            label = f"{name} {dtype} {shape[0]}x{shape[1]}"
            mapped = {baseline_name: jax.vmap(fn) for baseline_name, fn in functions.items()}
            yield f"{label} eager", make_eager_calls(functions, *args)
            yield f"{label} jit", make_jitted_calls(functions, *args)
            yield f"{label} vmap", make_jitted_calls(mapped, *args)
    keys, mapped = jax.random.split(KEY, 301), {n: jax.vmap(fn) for n, fn in STOCHASTIC.items()}
    yield (
        "stochastic, vmap over keys",
        make_jitted_calls(mapped, make_normal_array((301, 777)), keys),
    )


if __name__ == "__main__":
    run_groups(
        __doc__,
        {
            "format": list_format_cases,
            "quantize": list_quantize_cases,
            "training": list_training_cases,
            "interface": list_interface_cases,
        },
    )
