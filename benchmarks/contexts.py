"""Times narrow floats, eager calls, jax_trunc beside other operations, and the compiler."""

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax

import jax_trunc
from jax_trunc.selfcheck.differential import BASELINE_FUNCTIONS, LIBRARY_FUNCTIONS

from . import baselines
from .harness import (
    Case,
    Function,
    make_eager_calls,
    make_jitted_calls,
    make_normal_array,
    run_groups,
)
from .matrix_cases import make_donated_calls

Elementwise = Callable[[Array], Array]


def list_narrow_float_cases() -> Iterator[Case]:
    """2**21 elements in place, against jnp as it is and through float32"""
    for op, dtype in itertools.product(
        list(BASELINE_FUNCTIONS)[:2], ("float16", "bfloat16", "float8_e4m3fn")
    ):
        functions: dict[str, Elementwise] = {
            "jax_trunc": LIBRARY_FUNCTIONS[op],
            "jnp": BASELINE_FUNCTIONS[op][1],
            "widened": functools.partial(baselines.apply_in_float32, BASELINE_FUNCTIONS[op][1]),
        }
        yield (
            f"{op} {dtype}",
            make_donated_calls(functions, jnp.array(make_normal_array((2**21,), dtype))),
        )


def list_eager_cases() -> Iterator[Case]:
    """Eager calls on 1,024 float32 elements"""
    x, step, index = make_normal_array((1024,)), jnp.float32(0.37), jnp.arange(1024)
    trunc, cast = jax_trunc.trunc, jax_trunc.cast
    yield "trunc", make_eager_calls({"jax_trunc": trunc, "jnp": jnp.trunc}, x)
    yield (
        "trunc with count and dst",
        make_eager_calls(
            {
                "jax_trunc": lambda x, dst: trunc(x, count=700, dst=dst),
                "jnp": lambda x, dst: jnp.where(index < 700, jnp.trunc(x), dst),
            },
            x,
            -x,
        ),
    )
    blocked = functools.partial(trunc, target="Ascend910B3", tmp_bytes=1024)
    yield (
        "trunc with target and tmp_bytes",
        make_eager_calls({"jax_trunc": blocked, "jnp": jnp.trunc}, x),
    )
    for to in ("bfloat16", "float8_e4m3fn"):
        library = functools.partial(cast, dtype=to, rounding="round")
        baseline = functools.partial(baselines.convert, dtype=to)
        yield f"cast to {to}", make_eager_calls({"jax_trunc": library, "jnp": baseline}, x)
    yield (
        "quantize",
        make_eager_calls(
            {"jax_trunc": baselines.library_quantize, "jnp": baselines.quantize}, x, step
        ),
    )
    yield (
        "quantize by a Python float",
        make_eager_calls(
            {"jax_trunc": baselines.library_quantize, "jnp": baselines.quantize}, x, 0.37
        ),
    )
    yield (
        "fake_quantize",
        make_eager_calls(
            {"jax_trunc": baselines.library_fake_quantize, "jnp": baselines.fake_quantize}, x, step
        ),
    )


CONTEXTS: dict[str, Callable[[Elementwise, Array], Array]] = {
    "astype(int32)": lambda fn, x: fn(x).astype("int32"),
    "sum(1)": lambda fn, x: fn(x).sum(1),
    "max(0)": lambda fn, x: fn(x).max(0),
    "of a transpose": lambda fn, x: fn(x.T),
    "into a product": lambda fn, x: fn(x) @ x[:64].T,
    "of a product": lambda fn, x: fn(x[:, :64] @ x[:64]),
    "in a scan": lambda fn, x: lax.scan(lambda total, row: (fn(total + row), None), x[0], x)[0],
}


def list_fusion_cases() -> Iterator[Case]:
    """Beside other operations, on 1,800 x 1,100 elements"""
    step = jnp.abs(make_normal_array((1100,))) / 9 + 0.01
    pairs: dict[str, tuple[Elementwise, Elementwise]] = {
        "floor": (jax_trunc.floor, jnp.floor),
        "trunc": (jax_trunc.trunc, jnp.trunc),
        "round": (jax_trunc.round, jnp.round),
        "fake_quantize": (
            lambda x: baselines.library_fake_quantize(x, step[0]),
            lambda x: baselines.fake_quantize(x, step[0]),
        ),
    }
    for dtype, name in itertools.product(("float32", "bfloat16"), pairs):
        for context, apply_in_context in CONTEXTS.items():
            library, baseline = (functools.partial(apply_in_context, fn) for fn in pairs[name])
            calls = make_jitted_calls(
                {"jax_trunc": library, "jnp": baseline}, make_normal_array((1800, 1100), dtype)
            )
            yield f"{dtype} {name} {context}", calls
    voxels: dict[str, Function] = {
        "jax_trunc": functools.partial(jax_trunc.quantize, dtype="int32", rounding="floor"),
        "jnp": lambda points, size: jnp.floor(points / size).astype("int32"),
    }
    for points in (120_000, 700_000, 700_001):
        yield (
            f"voxel indices of {points:,} points",
            make_jitted_calls(voxels, make_normal_array((points, 3)), step[:3]),
        )


def list_compile_cases() -> Iterator[Case]:
    """Tracing and lowering 300 calls; compiling one call"""
    sizes = itertools.count(2**16, 64)  # a new shape each time defeats every cache

    def lower(fn: Elementwise, dtype: str, calls: int) -> jax.stages.Lowered:
        def program(x: Array) -> Array:
            return functools.reduce(lambda y, _: fn(y * 1.5), range(calls), x)

        return jax.jit(program).lower(jax.ShapeDtypeStruct((next(sizes),), dtype))

    def compile_one(fn: Elementwise, dtype: str) -> None:
        lower(fn, dtype, 1).compile()

    for op, dtype in itertools.product(list(BASELINE_FUNCTIONS)[:4], ("float32", "bfloat16")):
        pair = {"jax_trunc": LIBRARY_FUNCTIONS[op], "jnp": BASELINE_FUNCTIONS[op][1]}
        yield (
            f"lower {op} {dtype}",
            {n: functools.partial(lower, f, dtype, 300) for n, f in pair.items()},
        )
        yield (
            f"compile {op} {dtype}",
            {n: functools.partial(compile_one, f, dtype) for n, f in pair.items()},
        )


if __name__ == "__main__":
    run_groups(
        __doc__,
        {
            "narrow_float": list_narrow_float_cases,
            "eager": list_eager_cases,
            "fusion": list_fusion_cases,
            "compile": list_compile_cases,
        },
    )
