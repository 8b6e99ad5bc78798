"""One case of the benchmark matrix: an operation, dtype, shape and interface."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_trunc import tiling
from jax_trunc.selfcheck.differential import (
    BASELINE_FUNCTIONS,
    LIBRARY_FUNCTIONS,
    Function,
    supports_input,
)
from jax_trunc.selfcheck.timing import time_interleaved
from jax_trunc.testing.torch_interop import to_tensor
from jax_trunc.tiling import Op

from .harness import Call, make_blocking_call, make_normal_array, torch

TARGETS = ("ascend310p", "ascend910b", "ascend950")
INTERFACES = ("eager", "jit", "donated", "fused", "vmap", "grad", "loop", "vmap-loop", *TARGETS)
BASELINES = ("jnp", "torch", "numpy")

ROWS = 64  # the batch, for a flat shape under vmap


class BenchmarkCase(NamedTuple):
    op: Op
    dtype: str
    shape: tuple[int, ...]
    interface: str

    def is_valid(self) -> bool:
        if self.interface in TARGETS:
            has_op = self.op in tiling.find_target(self.interface, None).ops
            return has_op and self.dtype in ("float16", "float32")
        return "loop" not in self.interface or self.get_min_scratch_bytes() > 0

    def get_min_scratch_bytes(self) -> int:
        return tiling.max_min_tmp_size((), np.dtype(self.dtype).itemsize, op=self.op).min_value

    def __str__(self) -> str:
        return f"{self.op} {self.dtype} {'x'.join(map(str, self.shape))} {self.interface}"


def measure(case: BenchmarkCase, rounds: int = 4) -> dict[str, float]:
    """Returns the seconds per call of jax_trunc, the baselines that can run, and a copy."""
    with jax.enable_x64(case.dtype == "float64"):
        return time_interleaved(_make_calls(case), rounds=rounds, batch_seconds=0.003)


def make_donated_calls(
    functions: Mapping[str, Function], x: Array, *extra_args: Array
) -> dict[str, Call]:
    """Returns calls that share one buffer, so that none allocates and all use the same memory."""
    state = [x]

    def call(fn: Function) -> None:
        state[0] = fn(state[0], *extra_args).block_until_ready()

    return {
        name: functools.partial(call, jax.jit(fn, donate_argnums=0))
        for name, fn in functions.items()
    }


def _make_calls(case: BenchmarkCase) -> dict[str, Call]:
    shape = case.shape
    if "vmap" in case.interface and len(shape) == 1:
        shape = (ROWS, shape[0] // ROWS)
    host = make_normal_array(shape, case.dtype)
    x = jnp.array(host)
    functions, extra_args = make_jax_functions(case, x)
    if not supports_input(BASELINE_FUNCTIONS[case.op][1], x):
        del functions["jnp"]
    # The limit: a bitwise NOT of as many bytes.
    same_bytes = jnp.zeros(x.size * jax.dtypes.itemsize_bits(x.dtype) // 512 * 64, "uint8")
    is_fresh = case.interface in ("eager", "jit")
    if is_fresh:
        is_jitted = case.interface == "jit"
        calls = {
            name: make_blocking_call(jax.jit(fn) if is_jitted else fn, x)
            for name, fn in functions.items()
        }
        calls["copy"] = make_blocking_call(jnp.invert, same_bytes)
    else:
        calls = make_donated_calls(functions, x, *extra_args) | make_donated_calls(
            {"copy": jnp.invert}, same_bytes
        )
    if case.op in _NUMPY_FUNCTIONS and (is_fresh or case.interface == "donated"):
        calls |= _make_host_library_calls(case.op, host, in_place=not is_fresh)
    return calls


def make_jax_functions(
    case: BenchmarkCase, x: Array
) -> tuple[dict[str, Function], tuple[Array, ...]]:
    """Returns jax_trunc's and the `jax.numpy` function, with any further arguments."""
    library, baseline = LIBRARY_FUNCTIONS[case.op], BASELINE_FUNCTIONS[case.op][1]
    pair = {"jax_trunc": library, "jnp": baseline}
    match case.interface:
        case "fused":
            return {name: _wrap_in_products(fn) for name, fn in pair.items()}, ()
        case "grad":
            if case.op is not Op.FRAC:
                pair["jax_trunc"] = functools.partial(library, straight_through=True)
                pair["jnp"] = lambda x: x + jax.lax.stop_gradient(baseline(x) - x)
            return {name: jax.grad(_make_squared_loss(fn)) for name, fn in pair.items()}, ()
        case "vmap":
            counts = np.random.default_rng(1).integers(x[0].size, size=len(x), dtype="int32")

            def apply_masked(row: Array, count: Array) -> Array:
                mask = jnp.arange(row.size, dtype="int32").reshape(row.shape) < count
                return jnp.where(mask, baseline(row), row)

            pair = {"jax_trunc": lambda row, count: library(row, count=count), "jnp": apply_masked}
            return {name: jax.vmap(fn) for name, fn in pair.items()}, (jnp.array(counts),)
        case "loop" | "vmap-loop":
            looped = functools.partial(library, tmp_bytes=case.get_min_scratch_bytes())
            pair["jax_trunc"] = looped if case.interface == "loop" else jax.vmap(looped)
        case target if target in TARGETS:
            pair["jax_trunc"] = functools.partial(library, target=target)
    return pair, ()


def _wrap_in_products(fn: Function) -> Function:
    return lambda x: fn(x * 1.7) * 0.5


def _make_squared_loss(fn: Function) -> Function:
    return lambda x: (fn(x) ** 2).sum() / 2


_NUMPY_FUNCTIONS: dict[Op, np.ufunc] = {
    Op.TRUNC: np.trunc,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.ROUND: np.rint,
    Op.SIGN: np.sign,
    Op.FRAC: np.modf,
}


def _make_host_library_calls(op: Op, host: np.ndarray, *, in_place: bool) -> dict[str, Call]:
    array, ufunc = host.copy(), _NUMPY_FUNCTIONS[op]
    outputs = (array, np.empty_like(array))[: ufunc.nout] if in_place else (None,) * ufunc.nout
    calls: dict[str, Call] = {"numpy": lambda: ufunc(array, out=outputs)}
    if torch and host.itemsize > 1:  # PyTorch does not round 8-bit floats
        calls["torch"] = getattr(to_tensor(host.copy()), f"{op}_" if in_place else op)
    return calls
