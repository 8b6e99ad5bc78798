"""Sweeps the library's functions against the oracle and `jax.numpy`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

import jax_trunc

from ..lowering.ascend.cast_chains import ASCEND_DTYPES
from ..lowering.formats.dtypes import E8M0, FLOAT32
from ..testing import Report, bit_patterns, compare, reference
from ..testing.arrays import BLOCK_LENGTH, Array
from ..testing.comparison import build_report, find_differing_indices
from ..testing.inputs import generate_decimal_inputs
from ..tiling import OPS, Op
from ..tiling.operations import RoundingMode
from .timing import time_interleaved

Function = Callable[..., jax.Array]

LIBRARY_FUNCTIONS: dict[Op, Function] = {
    **{op: getattr(jax_trunc, op) for op in OPS},
    Op.ROUND_AWAY: functools.partial(jax_trunc.round, ties="away"),
}
# JAX's nearest equivalent, where it has one, and its name.
BASELINE_FUNCTIONS: dict[Op, tuple[str, Function]] = {
    Op.TRUNC: ("jnp.trunc", jnp.trunc),
    Op.FLOOR: ("jnp.floor", jnp.floor),
    Op.CEIL: ("jnp.ceil", jnp.ceil),
    Op.ROUND: ("jnp.round", jnp.round),
    Op.SIGN: ("jnp.sign", jnp.sign),
    Op.FRAC: ("jnp.modf", lambda x: jnp.modf(x)[0]),
    Op.ROUND_AWAY: ("lax.round", jax.lax.round),
}
CALL_SIGNATURES = ("plain", "count, dst", "tmp_bytes", "all three")


@dataclasses.dataclass(frozen=True)
class Sweep:
    """One operation on one dtype. The last two are None where JAX has no equivalent."""

    op: Op
    dtype: np.dtype
    against_oracle: Report
    baseline_against_library: Report | None
    speedup: float | None


def compile_pair(op: Op, dtype: np.dtype) -> dict[str, Function]:
    """Compiles the library's function and, if it accepts `dtype`, the baseline, for one block."""
    with jax.enable_x64(dtype == np.float64):
        block = jax.ShapeDtypeStruct((BLOCK_LENGTH,), dtype)
        pair = {"jax_trunc": LIBRARY_FUNCTIONS[op]}
        if op in BASELINE_FUNCTIONS and supports_input(BASELINE_FUNCTIONS[op][1], block):
            pair["baseline"] = BASELINE_FUNCTIONS[op][1]
        return {name: jax.jit(fn).lower(block).compile() for name, fn in pair.items()}


def sweep_op(
    op: Op, dtype: np.dtype, implementations: dict[str, Function], blocks: Iterable[Array]
) -> Sweep:
    """Runs every block through the compiled pair, then times them on random values."""
    with jax.enable_x64(dtype == np.float64):
        sample = jnp.asarray(_make_timing_sample(dtype))
        against_oracle, against_library = Report(), Report()
        for x in blocks:
            padded = jnp.asarray(np.tile(x, -(-BLOCK_LENGTH // len(x)))[:BLOCK_LENGTH])
            library, *baseline = (
                np.asarray(fn(padded))[: len(x)] for fn in implementations.values()
            )
            against_oracle = against_oracle.merge_report(_compare(library, reference(op, x), x))
            if baseline:
                against_library = against_library.merge_report(_compare(baseline[0], library, x))
        if "baseline" not in implementations:
            return Sweep(op, dtype, against_oracle, None, None)
        calls = {
            name: functools.partial(_run_blocking, fn, sample)
            for name, fn in implementations.items()
        }
        seconds = time_interleaved(calls, rounds=2, batch_seconds=0.002)
    return Sweep(
        op, dtype, against_oracle, against_library, seconds["baseline"] / seconds["jax_trunc"]
    )


def sweep_casts(
    ops: Sequence[RoundingMode],
    dtype: np.dtype,
    results: Sequence[np.dtype],
    blocks: Iterable[Array],
) -> dict[tuple[RoundingMode, np.dtype], Report]:
    """Casts every block to each dtype of `results`, by each rounding."""
    reports = {
        (op, to): Report() for to in results for op in ops if (op, to) != (RoundingMode.ODD, E8M0)
    }
    if not reports:
        raise ValueError(f"{E8M0} has no mantissa bit to set; choose another rounding than odd")
    cast: Function = jax_trunc.cast
    with jax.enable_x64(any(each.itemsize == 8 for each in (dtype, *results))):
        apply_all_casts = jax.jit(lambda x: [cast(x, to, rounding=op) for op, to in reports])
        for x in blocks:
            for (op, to), actual in zip(reports, apply_all_casts(x), strict=True):
                report = _compare(np.asarray(actual), reference(op, x, to=to), x)
                reports[op, to] = reports[op, to].merge_report(report)
    return reports


def sweep_decimals(op: Op, decimals: int) -> Report:
    x = generate_decimal_inputs(FLOAT32, decimals, 2000)
    return _compare(
        np.asarray(LIBRARY_FUNCTIONS[op](x, decimals)), reference(op, x, decimals=decimals), x
    )


def supports_input(fn: Function, x: jax.Array | jax.ShapeDtypeStruct) -> bool:
    try:
        jax.eval_shape(fn, x)
    except (TypeError, ValueError, NotImplementedError):
        return False
    return True


def iter_pattern_blocks(dtype: np.dtype, *, exhaustive: bool) -> Iterator[Array]:
    """Yields `bit_patterns` in blocks; with `exhaustive`, all 2**32 patterns for float32."""
    if exhaustive and dtype == np.float32:
        first = np.arange(BLOCK_LENGTH, dtype=np.uint32)
        return ((first + np.uint32(start)).view(dtype) for start in range(0, 2**32, BLOCK_LENGTH))
    patterns = bit_patterns(dtype)
    return (patterns[i : i + BLOCK_LENGTH] for i in range(0, len(patterns), BLOCK_LENGTH))


def sweep_call_signatures(op: Op, target: str | None) -> dict[str, Report]:
    """Runs Ascend's four call forms over the patterns of float16 and float32."""
    reports = dict.fromkeys(CALL_SIGNATURES, Report())
    for dtype in ASCEND_DTYPES:
        x = bit_patterns(dtype)
        count, dst = len(x) * 3 // 4 + 1, x[::-1]
        expected_all = reference(op, x, target=target)
        expected_prefix = np.concatenate([expected_all[:count], dst[count:]])
        results = jax.jit(functools.partial(_run_call_signatures, op, target, count))(x, dst)
        for form, actual, expected in zip(
            CALL_SIGNATURES, results, (expected_all, expected_prefix) * 2, strict=True
        ):
            reports[form] = reports[form].merge_report(compare(actual, expected))
    return reports


def _run_call_signatures(
    op: Op, target: str | None, count: int, x: jax.Array, dst: jax.Array
) -> list[jax.Array]:
    counted = {"count": count, "dst": dst}
    blocked = {"tmp_bytes": 4000}  # leaves a tail
    return [
        LIBRARY_FUNCTIONS[op](x, target=target, **form)
        for form in ({}, counted, blocked, counted | blocked)
    ]


def _compare(actual: Array, expected: Array, x: Array) -> Report:
    return build_report(find_differing_indices(actual, expected), actual, expected, x)


@functools.lru_cache(maxsize=1)
def _make_timing_sample(dtype: np.dtype) -> Array:
    return np.random.default_rng(0).uniform(-6, 6, BLOCK_LENGTH).astype(dtype)


def _run_blocking(fn: Function, x: jax.Array) -> None:
    fn(x).block_until_ready()
