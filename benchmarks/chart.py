"""Draws the throughput chart in the README."""

import functools
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jax_trunc
from jax_trunc import console
from jax_trunc.selfcheck.timing import time_interleaved

from . import baselines, blocks, casts
from .harness import Call, Function, describe_machine, make_jitted_calls, make_normal_array

SHAPE = blocks.SHAPE
BARS = {"jax_trunc": "#0072b2", "strongest baseline": "#e69f00"}


def list_cases() -> Iterator[tuple[str, str, dict[str, Call]]]:
    """Yields the name, the dtype of the input, and each implementation's call."""
    for format in ("mxfp4", "nvfp4", "mxfp8", "int4"):
        yield f"quantize_blocks, {format}", "bfloat16", blocks.make_calls("quantize", format)
    x = make_normal_array(SHAPE)
    calls = make_jitted_calls(casts.STOCHASTIC, x, casts.KEY)
    yield "stochastic cast to bfloat16", "float32", calls
    fake_cast_functions: dict[str, Function] = {
        "jax_trunc": functools.partial(
            jax_trunc.fake_cast, dtype="float4_e2m1fn", rounding="round"
        ),
        "jnp": functools.partial(baselines.convert_round_trip, dtype="float4_e2m1fn"),
    }
    yield "fake_cast to float4", "float32", make_jitted_calls(fake_cast_functions, x)
    trunc_functions: dict[str, Function] = {
        "jax_trunc": jax_trunc.trunc,
        "jnp": jnp.trunc,
        "jnp in float32": functools.partial(baselines.apply_in_float32, jnp.trunc),
    }
    for dtype in ("float8_e4m3fn", "bfloat16", "float32"):
        calls = make_jitted_calls(trunc_functions, make_normal_array(SHAPE, dtype))
        yield f"trunc of {dtype}", dtype, calls


def main() -> None:
    speeds = {}
    for name, dtype, calls in console.track_progress(list_cases(), None, "Timing"):
        same_bytes = jnp.zeros(SHAPE, f"uint{jax.dtypes.itemsize_bits(dtype)}")
        copy = make_jitted_calls({"copy": jnp.invert}, same_bytes)
        seconds = time_interleaved({**calls, **copy}, rounds=30, batch_seconds=0.004)
        copy_time, library_time = seconds.pop("copy"), seconds.pop("jax_trunc")
        speeds[name] = copy_time / library_time, copy_time / min(seconds.values())
    figure, axes = plt.subplots(figsize=(9, 5), layout="constrained")
    for index, (label, colour) in enumerate(BARS.items()):
        rows = np.arange(len(speeds)) + (index - 0.5) * 0.4
        bars = axes.barh(
            rows, [pair[index] for pair in speeds.values()], 0.4, label=label, color=colour
        )
        if index == 0:
            speedups = [f"{library / baseline:.1f}x" for library, baseline in speeds.values()]
            axes.bar_label(bars, speedups, label_type="center", color="white")
    axes.axvline(1, color="black", linestyle="--", label="a copy of the input")
    axes.set_yticks(range(len(speeds)), list(speeds))
    axes.invert_yaxis()
    axes.set_xlabel("speed relative to the copy; each label is the speedup over the baseline")
    axes.margins(x=0.08)
    figure.legend(loc="outside lower center", ncols=3)
    figure.suptitle(f"{SHAPE[0]} x {SHAPE[1]} elements; {describe_machine()}", fontsize=10)
    figure.savefig(Path(__file__).parents[1] / "docs/throughput.png", dpi=90)


if __name__ == "__main__":
    main()
