"""The calls that `ptx` compiles and `bandwidth` times."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jax_trunc
from jax_trunc.lowering.blocks.formats import BLOCK_FORMATS
from jax_trunc.lowering.formats.dtypes import FLOAT_DTYPES
from jax_trunc.selfcheck.differential import BASELINE_FUNCTIONS, LIBRARY_FUNCTIONS, supports_input

from . import baselines, block_baselines
from .harness import Function
from .optimizer import make_step

# Far larger than a GPU's cache, even at 4 bits.
SHAPE = (16384, 16384)
KEY = jax.ShapeDtypeStruct((2,), "uint32")


class Case(NamedTuple):
    """`baselines` take the same operands, which are pytrees of `jax.ShapeDtypeStruct`."""

    name: str
    library: Function
    baselines: dict[str, Function]
    operands: list[object]

    @property
    def needs_x64(self) -> bool:
        return self.name.endswith("float64")

    def count_moved_bytes(self) -> int:
        """Returns what the call must read and write."""
        arrays = jax.tree.leaves([self.operands, jax.eval_shape(self.library, *self.operands)])
        return (
            sum(math.prod(each.shape) * jax.dtypes.itemsize_bits(each.dtype) for each in arrays)
            // 8
        )


def _describe(dtype: object, shape: tuple[int, ...] = SHAPE) -> jax.ShapeDtypeStruct:
    with jax.enable_x64(True):
        return jax.ShapeDtypeStruct(shape, str(dtype))


def list_rounding_cases() -> Iterator[Case]:
    for dtype, op in itertools.product(FLOAT_DTYPES, BASELINE_FUNCTIONS):
        baseline, x = BASELINE_FUNCTIONS[op][1], _describe(dtype)
        with jax.enable_x64(True):
            is_supported = supports_input(baseline, x)
        baseline_functions: dict[str, Function] = {"jnp": baseline} if is_supported else {}
        yield Case(f"{op} {dtype}", LIBRARY_FUNCTIONS[op], baseline_functions, [x])


def list_option_cases() -> Iterator[Case]:
    def apply_masked(x: Array, count: Array, dst: Array) -> Array:
        return jnp.where(jnp.arange(x.size).reshape(x.shape) < count, jnp.trunc(x), dst)

    def apply_with_count(x: Array, count: Array, dst: Array) -> Array:
        return jax_trunc.trunc(x, count=count, dst=dst)

    for dtype in ("float32", "float16"):
        x = _describe(dtype)
        yield Case(
            f"count, dst {dtype}",
            apply_with_count,
            {"jnp": apply_masked},
            [x, _describe("int32", ()), x],
        )
        per_row: list[object] = [x, _describe("int32", SHAPE[:1]), x]
        yield Case(
            f"vmap of it {dtype}",
            jax.vmap(apply_with_count),
            {"jnp": jax.vmap(apply_masked)},
            per_row,
        )
        for target in ("310P", "A2", "950"):
            yield Case(
                f"on {target} {dtype}", functools.partial(jax_trunc.trunc, target=target), {}, [x]
            )
        for fn in (jax_trunc.trunc, jax_trunc.round):
            to_decimals = functools.partial(fn, decimals=2)
            yield Case(
                f"{fn.__name__} to 2 decimals {dtype}",
                to_decimals,
                {"jnp": functools.partial(jnp.round, decimals=2)},
                [x],
            )


def list_cast_cases() -> Iterator[Case]:
    cast: Function = jax_trunc.cast
    destinations = ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int8")
    for dtype, to in itertools.product(("float32", "bfloat16"), destinations):
        x, nearest = _describe(dtype), functools.partial(baselines.convert, dtype=to)
        for rounding in ("round", "floor", "odd") * (to != dtype):
            library = functools.partial(cast, dtype=to, rounding=rounding)
            yield Case(
                f"{dtype} {rounding} {to}",
                library,
                {"jnp": nearest} if rounding == "round" else {},
                [x],
            )
        if to != dtype:
            baseline_functions: dict[str, Function] = (
                {"jnp": baselines.stochastic_bfloat16} if to == "bfloat16" else {}
            )
            yield Case(
                f"{dtype} stochastic {to}",
                _bind_stochastic(cast, dtype=to),
                baseline_functions,
                [x, KEY],
            )
    x = _describe("bfloat16")
    yield Case(
        "apply_updates",
        lambda *args: jax_trunc.apply_updates(*args[:2], key=args[2]),
        {},
        [x, x, KEY],
    )
    optimizer = jax_trunc.wrap_optimizer(optax.adamw(1e-3), key=jax.random.key(0))
    yield Case("AdamW step", make_step(optimizer), {}, [(x, jax.eval_shape(optimizer.init, x)), x])


def list_quantize_cases() -> Iterator[Case]:
    floored = functools.partial(jax_trunc.quantize, dtype="int8", rounding="floor")
    for dtype in ("float32", "bfloat16"):
        x = _describe(dtype)
        per_row: list[object] = [x, _describe(dtype, (SHAPE[0], 1))]
        power_of_two: list[object] = [x, _describe("float8_e8m0fnu", (SHAPE[0], 1))]
        yield Case(
            f"{dtype} quantize", baselines.library_quantize, {"jnp": baselines.quantize}, per_row
        )
        yield Case(f"{dtype} quantize, floor", floored, {}, per_row)
        yield Case(f"{dtype} quantize by E8M0", baselines.library_quantize, {}, power_of_two)
        yield Case(f"{dtype} quantize by E8M0, floor", floored, {}, power_of_two)
        yield Case(
            f"{dtype} quantize by 0.25",
            functools.partial(baselines.library_quantize, step=0.25),
            {},
            [x],
        )
        yield Case(
            f"{dtype} fake_quantize",
            baselines.library_fake_quantize,
            {"jnp": baselines.fake_quantize},
            per_row,
        )
        dequantize = functools.partial(jax_trunc.dequantize, dtype=dtype)
        yield Case(f"{dtype} dequantize", dequantize, {}, [_describe("int8"), per_row[1]])
        for to in ("float8_e4m3fn", "float4_e2m1fn"):
            fake_cast = functools.partial(jax_trunc.fake_cast, dtype=to, rounding="round")
            yield Case(
                f"{dtype} fake_cast {to}",
                fake_cast,
                {"jnp": functools.partial(baselines.convert_round_trip, dtype=to)},
                [x],
            )


def list_block_cases() -> Iterator[Case]:
    x = _describe("bfloat16")
    layouts = [
        (name, BLOCK_FORMATS[name].default_block_shape or (128,))
        for name in ("mxfp4", "nvfp4", "mxfp8", "int4", "uint4")
    ]
    for format, block_shape in [
        *layouts,
        ("mxfp8", (32, 1)),
        ("float8_e4m3fn", (128, 128)),
        ("int8", (-1,)),
    ]:
        name = f"{format} {block_shape}"
        quantize = functools.partial(
            jax_trunc.quantize_blocks, format=format, block_shape=block_shape
        )
        fake_quantize = functools.partial(
            jax_trunc.fake_quantize_blocks, format=format, block_shape=block_shape
        )
        others: dict[str, Function] = {
            "jnp": functools.partial(
                block_baselines.quantize, format=format, block_shape=block_shape
            )
        }
        if block_shape != (32, 1) and (
            qwix := block_baselines.make_qwix_functions(format, block_shape)
        ):
            others["qwix"] = qwix[0]
        yield Case(f"quantize {name}", quantize, others, [x])
        yield Case(
            f"dequantize {name}", jax_trunc.dequantize_blocks, {}, [jax.eval_shape(quantize, x)]
        )
        baseline = functools.partial(
            block_baselines.fake_quantize, format=format, block_shape=block_shape
        )
        yield Case(f"fake_quantize {name}", fake_quantize, {"jnp": baseline}, [x])
    for format, block_shape in layouts:
        search = functools.partial(
            jax_trunc.quantize_blocks, format=format, block_shape=block_shape, scale_rule="mse"
        )
        yield Case(f"search {format} {block_shape}", search, {}, [x])
    yield Case(
        "quantize mxfp4 stochastic",
        _bind_stochastic(jax_trunc.quantize_blocks, format="mxfp4"),
        {},
        [x, KEY],
    )


def describe_float8_product(sharding: jax.sharding.Sharding | None = None) -> str:
    """States whether XLA multiplies the codes of `quantize` as float8."""

    def multiply(lhs: Array, rhs: Array, step: Array) -> Array:
        codes = [
            jax_trunc.quantize(x, step, dtype="float8_e4m3fn", rounding="round")
            for x in (lhs, rhs.T)
        ]
        return jnp.matmul(*codes, preferred_element_type="float32") * step**2

    x, step = (
        jax.ShapeDtypeStruct(shape, "float32", sharding=sharding) for shape in ((4096, 4096), ())
    )
    hlo = jax.jit(multiply).lower(x, x, step).compile().as_text() or ""
    is_float8 = "cublas$lt$matmul$f8" in hlo or any(
        all(re.search(rf"{re.escape(name)} = f8", hlo) for name in operands)
        for operands in re.findall(r" dot\((%\S+), (%[^\s)]+)\)", hlo)
    )
    return f"float8 codes {'reach' if is_float8 else 'do not reach'} XLA's float8 matrix product"


def _bind_stochastic(fn: Function, **options: str) -> Function:
    return lambda x, key: fn(x, rounding="stochastic", key=key, **options)


GROUPS: dict[str, Callable[[], Iterator[Case]]] = {
    "block": list_block_cases,
    "cast": list_cast_cases,
    "quantize": list_quantize_cases,
    "option": list_option_cases,
    "rounding": list_rounding_cases,
}
