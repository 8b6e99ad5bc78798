"""Times the block-scaled formats against `jax.numpy`, qwix and torchao."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array

import jax_trunc
from jax_trunc.lowering.blocks.formats import BLOCK_FORMATS

from . import block_baselines
from .block_baselines import Shape
from .harness import (
    Call,
    Case,
    Function,
    make_blocking_call,
    make_jitted_calls,
    make_normal_array,
    run_groups,
)

SHAPE = (2048, 1024)
# The other formats differ from one of these only in constants, or have no jax.numpy dtype.
FORMATS = (
    "mxfp4",
    "nvfp4",
    "mxfp8",
    "mxfp8_e5m2",
    "mxint8",
    "float8_e4m3fn",
    "int8",
    "int4",
    "uint8",
    "uint4",
)
DIRECTIONS = ("quantize", "dequantize", "fake_quantize")


def make_calls(
    direction: str,
    format: str,
    block_shape: Shape | None = None,
    shape: Shape = SHAPE,
    dtype: str = "bfloat16",
    transform: Callable[[Function], Function] = jax.jit,
) -> dict[str, Call]:
    block_shape = block_shape or BLOCK_FORMATS[format].default_block_shape or (128,)
    host = make_normal_array(shape, dtype)
    x, options = jnp.asarray(host), {"format": format, "block_shape": block_shape}
    library: dict[str, Function] = {
        name: getattr(jax_trunc, f"{name}_blocks") for name in DIRECTIONS
    }
    baseline: Function = block_baselines.quantize
    pairs: dict[str, tuple[Function, Function]] = {
        "jax_trunc": (functools.partial(library["quantize"], **options), library["dequantize"]),
        "jnp": (
            functools.partial(baseline, **options),
            functools.partial(block_baselines.dequantize, shape=shape, dtype=x.dtype),
        ),
    }
    is_standard = shape[-1] % 128 == 0 and (len(block_shape) == 1 or format not in FORMATS[:5])
    if is_standard and (qwix := block_baselines.make_qwix_functions(format, block_shape)):
        pairs["qwix"] = qwix

    def make_call(name: str, quantize: Function, dequantize: Function) -> Call:
        if direction == "quantize":
            return make_blocking_call(transform(quantize), x)
        if direction == "dequantize":
            return make_blocking_call(transform(dequantize), jax.jit(quantize)(x))
        if name == "jax_trunc":
            return make_blocking_call(
                transform(functools.partial(library[direction], **options)), x
            )
        return make_blocking_call(transform(lambda x: dequantize(quantize(x))), x)

    calls = {name: make_call(name, *pair) for name, pair in pairs.items()}
    if is_standard and (torchao := block_baselines.make_torchao_calls(host, format)):
        calls["torchao"] = torchao[direction]
    return calls


def list_format_cases() -> Iterator[Case]:
    """2**21 bfloat16 elements. Formats without a default have blocks of 128"""
    for direction in DIRECTIONS:
        for format in FORMATS:
            yield f"{direction} {format}", make_calls(direction, format)


def list_layout_cases() -> Iterator[Case]:
    """Other inputs, block shapes and interfaces"""
    for direction in DIRECTIONS:
        make = functools.partial(make_calls, direction)
        for format in FORMATS[:3]:
            yield f"{direction} {format} float32", make(format, dtype="float32")
            yield f"{direction} {format} columns", make(format, (32, 1))
            yield f"{direction} {format} 1501x777", make(format, shape=(1501, 777))
            yield (
                f"{direction} {format} eager 64x256",
                make(format, shape=(64, 256), transform=lambda fn: fn),
            )
        yield f"{direction} float8 128x128", make("float8_e4m3fn", (128, 128))
        yield (
            f"{direction} float8 128x128, 1501x777",
            make("float8_e4m3fn", (128, 128), (1501, 777)),
        )
        yield f"{direction} int8 per row", make("int8", (-1,))


def list_stochastic_cases() -> Iterator[Case]:
    """Stochastic rounding of 2**21 bfloat16 elements, against the baselines' rounding to nearest"""
    x, key = jnp.asarray(make_normal_array(SHAPE, "bfloat16")), jax.random.key(0)

    def quantize(format: str, x: Array, key: Array) -> object:
        return jax_trunc.quantize_blocks(x, format, rounding="stochastic", key=key)

    for format in FORMATS[:3]:
        call = make_blocking_call(jax.jit(functools.partial(quantize, format)), x, key)
        yield format, make_calls("quantize", format) | {"jax_trunc": call}


def list_search_cases() -> Iterator[Case]:
    """scale_rule="mse" on 2**21 bfloat16 elements, against the default rule and jax.numpy"""
    x = make_normal_array(SHAPE, "bfloat16")
    for format, length in (("nvfp4", 16), ("int4", 128), ("uint4", 128), ("mxfp4", 32)):
        default = functools.partial(jax_trunc.quantize_blocks, format=format, block_shape=length)
        functions: dict[str, Function] = {
            "jax_trunc": functools.partial(default, scale_rule="mse"),
            "default": default,
        }
        if format in ("nvfp4", "int4"):
            functions["jnp"] = functools.partial(
                block_baselines.search_scales, format=format, block_length=length
            )
        yield format, make_jitted_calls(functions, x)


if __name__ == "__main__":
    run_groups(
        __doc__,
        {
            "format": list_format_cases,
            "layout": list_layout_cases,
            "search": list_search_cases,
            "stochastic": list_stochastic_cases,
        },
    )
