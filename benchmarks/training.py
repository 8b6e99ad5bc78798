"""Times decimals, `fake_cast` and `apply_updates`. Downloads a model."""

import functools
import itertools
import operator
from collections.abc import Iterator

import gfloat.formats
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jax_trunc

from . import baselines
from .harness import (
    Case,
    Function,
    make_eager_calls,
    make_jitted_calls,
    make_normal_array,
    run_groups,
)
from .weights import load_weights

SHAPE, OTHER_SHAPES = (2048, 1024), ((301, 777), (3000, 2304))
KEY = jax.random.key(0)


def _list_interfaces(
    name: str, functions: dict[str, Function], dtype: str = "float32"
) -> Iterator[Case]:
    def wrap_in_products(fn: Function) -> Function:
        return lambda x: operator.mul(fn(x * 1.7), 0.5)

    x = make_normal_array(SHAPE, dtype)
    fused = {key: wrap_in_products(fn) for key, fn in functions.items()}
    yield f"{name} fused", make_jitted_calls(fused, x)
    yield f"{name} eager 1024", make_eager_calls(functions, make_normal_array((1024,), dtype))
    for shape in OTHER_SHAPES:
        yield (
            f"{name} {shape[0]}x{shape[1]}",
            make_jitted_calls(functions, make_normal_array(shape, dtype)),
        )


def list_decimal_cases() -> Iterator[Case]:
    """2**21 elements to 2 decimals, against the inexact expressions"""
    pairs: dict[str, dict[str, Function]] = {
        "trunc": {
            "jax_trunc": lambda x: jax_trunc.trunc(x, 2),
            "jnp": lambda x: jnp.trunc(x * 100) / 100,
        },
        "round": {"jax_trunc": lambda x: jax_trunc.round(x, 2), "jnp": lambda x: jnp.round(x, 2)},
    }
    for name, functions in pairs.items():
        for dtype in ("float32", "float16", "bfloat16", "float64"):
            x = make_normal_array(SHAPE, dtype)
            with jax.enable_x64(dtype == "float64"):
                yield (
                    f"{name} {dtype}",
                    make_jitted_calls(functions, x)
                    | {"np.round": functools.partial(np.round, x, 2)},
                )
        yield from _list_interfaces(name, functions)


def list_fake_cast_cases() -> Iterator[Case]:
    """fake_cast of 2**21 float32 elements, against astype there and back"""
    x = make_normal_array(SHAPE)
    fake_cast = functools.partial(jax_trunc.fake_cast, rounding="round")
    names = {
        "bfloat16": "bfloat16",
        "float16": "binary16",
        "float8_e4m3fn": "ocp_e4m3",
        "float4_e2m1fn": "ocp_e2m1",
    }
    for dtype, gfloat_name in names.items():
        functions: dict[str, Function] = {
            "jax_trunc": functools.partial(fake_cast, dtype=dtype),
            "astype": functools.partial(baselines.convert_round_trip, dtype=dtype),
        }
        info = getattr(gfloat.formats, f"format_info_{gfloat_name}")
        yield (
            dtype,
            make_jitted_calls(functions, x)
            | {"gfloat": functools.partial(gfloat.round_ndarray, info, x, sat=True)},
        )
        if dtype == "float8_e4m3fn":
            yield from _list_interfaces(dtype, functions)
    for fmt in (jax_trunc.FloatFormat(8, 10), jax_trunc.FloatFormat(6, 5)):
        reduce_precision = functools.partial(
            jax.lax.reduce_precision,
            exponent_bits=fmt.exponent_bits,
            mantissa_bits=fmt.mantissa_bits,
        )
        functions = {
            "jax_trunc": functools.partial(fake_cast, dtype=fmt),
            "reduce_precision": reduce_precision,
        }
        yield f"e{fmt.exponent_bits}m{fmt.mantissa_bits}", make_jitted_calls(functions, x)


def _apply_with_random_bits(params: list[Array], updates: list[Array], key: Array) -> list[Array]:
    leaves = zip(params, updates, jax.random.split(key, len(params)), strict=True)
    return [baselines.stochastic_bfloat16(p.astype("float32") + u, k) for p, u, k in leaves]


UPDATE_FUNCTIONS: dict[str, Function] = {
    "jax_trunc": lambda params, updates, key: jax_trunc.apply_updates(params, updates, key=key),
    "optax": lambda params, updates, key: optax.apply_updates(params, updates),
}


def list_update_cases() -> Iterator[Case]:
    """apply_updates on a real model's bfloat16 weights"""
    params = jax.device_put(load_weights())
    for dtype in ("bfloat16", "float32"):
        args = params, [(-1e-3 * param).astype(dtype) for param in params], KEY
        yield (
            f"{dtype} updates",
            make_jitted_calls(UPDATE_FUNCTIONS | {"random.bits": _apply_with_random_bits}, *args),
        )
    yield "float32 updates, eager", make_eager_calls(UPDATE_FUNCTIONS, *args)


def list_compile_cases() -> Iterator[Case]:
    """Tracing and compiling apply_updates, for leaves of ten shapes"""
    row_counts = itertools.count(64)  # a new shape each time defeats every cache

    def compile_update(fn: Function, leaf_count: int) -> None:
        row_count = next(row_counts)
        leaves = [
            jax.ShapeDtypeStruct((row_count, 128 * (1 + i % 10)), "bfloat16")
            for i in range(leaf_count)
        ]
        jax.jit(fn).lower(leaves, leaves, KEY).compile()

    for leaf_count in (500, 2000):
        yield (
            f"{leaf_count} leaves",
            {
                name: functools.partial(compile_update, fn, leaf_count)
                for name, fn in UPDATE_FUNCTIONS.items()
            },
        )


if __name__ == "__main__":
    run_groups(
        __doc__,
        {
            "decimals": list_decimal_cases,
            "fake_cast": list_fake_cast_cases,
            "update": list_update_cases,
            "compile": list_compile_cases,
        },
    )
