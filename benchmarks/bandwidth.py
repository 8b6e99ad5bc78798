"""Times each function on a GPU, against a device copy and `jax.numpy`. Needs 16 GB there."""

import argparse
import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from jax_trunc import console
from jax_trunc.selfcheck.timing import time_interleaved

from .gpu_cases import GROUPS, SHAPE, Case, describe_float8_product
from .harness import Function, describe_machine

# Calls are queued, so that the wait for the last one is a small part of the time.
QUEUED = 8


@functools.lru_cache(maxsize=6)
def _make_operand(aval: jax.ShapeDtypeStruct, seed: int) -> Array:
    key = jax.random.key(seed)
    if jnp.issubdtype(aval.dtype, jnp.integer):  # counts, codes, or the words of a key
        return jax.random.randint(
            key, aval.shape, 0, SHAPE[1] if aval.shape else math.prod(SHAPE), aval.dtype
        )
    values = jax.random.normal(key, aval.shape, "float32") * 3
    return (values if aval.shape == SHAPE else abs(values) / 30 + 0.01).astype(aval.dtype)


def _run_queued(fn: Function, *args: object) -> None:
    for _ in range(QUEUED - 1):
        fn(*args)
    jax.block_until_ready(fn(*args))


def _make_row(case: Case) -> tuple[object, ...]:
    with jax.enable_x64(case.needs_x64):
        avals, treedef = jax.tree.flatten(case.operands)
        args = jax.tree.unflatten(treedef, map(_make_operand, avals, range(len(avals))))
        byte_count = case.count_moved_bytes()
        functions = {"jax_trunc": case.library, **case.baselines}
        calls = {
            name: functools.partial(_run_queued, jax.jit(fn), *args)
            for name, fn in functions.items()
        }
        calls["copy"] = functools.partial(
            _run_queued, jnp.copy, jnp.ones(byte_count // 8, "uint32")
        )
        seconds = time_interleaved(calls, rounds=3, batch_seconds=0)
    library = seconds.pop("jax_trunc")
    ratios = ", ".join(f"{name} {time / library:.2f}" for name, time in seconds.items())
    return case.name, f"{QUEUED * byte_count / library / 1e12:.2f}", ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--group", action="append", choices=GROUPS, help="may repeat")
    chosen = parser.parse_args().group or GROUPS
    console.print_lines(describe_machine(), describe_float8_product())
    for name in chosen:
        rows = [_make_row(case) for case in console.track_progress(GROUPS[name](), None, name)]
        console.print_table(
            name, ("case", "jax_trunc, TB/s", "baseline time / jax_trunc time"), rows
        )


if __name__ == "__main__":
    main()
