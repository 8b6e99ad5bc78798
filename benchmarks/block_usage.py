"""Times the block-scaled formats as a model uses them: other layouts, lookups and compilation."""

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_trunc

from . import block_baselines
from .harness import (
    Call,
    Case,
    Function,
    make_blocking_call,
    make_eager_calls,
    make_jitted_calls,
    make_normal_array,
    run_groups,
)

BLOCK_LENGTHS = {"mxfp4": 32, "nvfp4": 16, "mxfp8": 32, "int8": 32, "uint4": 32}
# Each has about 2**21 elements: its shape, the block's other lengths, and whether it is transposed.
LAYOUTS: dict[str, tuple[tuple[int, ...], tuple[int, ...], bool]] = {
    "usual": ((2048, 1024), (), False),
    "odd length": ((2**21 + 77,), (), False),
    "convolution": ((448, 512, 3, 3), (1, 1), False),
    "transposed": ((1504, 1408), (), True),
    "transposed 1024x2048": ((1024, 2048), (), True),
}


def list_shape_cases() -> Iterator[Case]:
    """Other layouts against the usual one, in bfloat16"""

    def make_call(fn: Function, format: str, layout: str) -> Call:
        shape, trailing, is_transposed = LAYOUTS[layout]
        block_shape = (BLOCK_LENGTHS[format], *trailing)
        jitted = jax.jit(lambda x: fn(x.T if is_transposed else x, format, block_shape=block_shape))
        return make_blocking_call(jitted, jnp.asarray(make_normal_array(shape, "bfloat16")))

    for name, format in itertools.product(("quantize", "fake_quantize"), BLOCK_LENGTHS):
        fn = getattr(jax_trunc, f"{name}_blocks")
        yield f"{name} {format}", {layout: make_call(fn, format, layout) for layout in LAYOUTS}


def list_lookup_cases() -> Iterator[Case]:
    """Eight rows of a table of 32,000 x 4,096, against gathering its arrays"""
    x, ids = jnp.ones((32_000, 4096), "bfloat16"), np.arange(8, dtype="int32") * 4000
    functions: dict[str, Function] = {
        "jax_trunc": lambda table, ids: table[ids],
        "arrays": lambda table, ids: jax.tree.map(lambda a: a[ids] if a.ndim else a, table),
    }
    for format, length in BLOCK_LENGTHS.items():
        table = jax_trunc.quantize_blocks(x, format, block_shape=length)
        yield f"{format} jit", make_jitted_calls(functions, table, ids)
        yield f"{format} eager", make_eager_calls(functions, table, ids)


def list_compile_cases() -> Iterator[Case]:
    """Compiling the gradient of 24 fake-quantised layers"""
    sizes = itertools.count(512, 32)  # a new shape each time defeats every cache

    def compile_gradient(fake_quantize: Callable[[Array], Array]) -> None:
        def compute_loss(weights: list[Array], x: Array) -> Array:
            return functools.reduce(lambda x, w: jnp.tanh(x @ fake_quantize(w)), weights, x).sum()

        x = jax.ShapeDtypeStruct((next(sizes),) * 2, "bfloat16")
        jax.jit(jax.grad(compute_loss)).lower([x] * 24, x).compile()

    def fake_quantize_with_jnp(x: Array, format: str, block_shape: tuple[int]) -> Array:
        return x + jax.lax.stop_gradient(block_baselines.fake_quantize(x, format, block_shape) - x)

    for format, length in BLOCK_LENGTHS.items():
        bound = {
            name: functools.partial(fn, format=format, block_shape=(length,))
            for name, fn in (
                ("jax_trunc", jax_trunc.fake_quantize_blocks),
                ("jnp", fake_quantize_with_jnp),
            )
        }
        yield format, {name: functools.partial(compile_gradient, fn) for name, fn in bound.items()}


if __name__ == "__main__":
    run_groups(
        __doc__,
        {"shape": list_shape_cases, "lookup": list_lookup_cases, "compile": list_compile_cases},
    )
