"""Compiles each function for an H100, on a machine that needs none, and reads the PTX.

Needs the cuda-compiler extra, the newest JAX, and a CUDA toolkit for ptxas and libdevice.
"""

import argparse
import functools
import math
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental import topologies

from jax_trunc import console

from .gpu_cases import GROUPS, SHAPE, Case, describe_float8_product
from .harness import Function

# An H100 issues about this many instructions in the time that it moves one byte.
INSTRUCTIONS_PER_BYTE = 11
_INSTRUCTION = re.compile(r"^\s+(?:@!?%\w+\s+)?[a-z][\w.:]*(?:\s[^;]*)?;", re.MULTILINE)
_STORE = re.compile(r"st\.global\S*?(?:\.v(\d))?\.[a-z](\d+)\s")


class Compiled(NamedTuple):
    """A pass is a kernel that reads or writes a whole array. Small ones prepare keys and steps."""

    pass_count: int
    small_kernel_count: int
    scratch_bytes: int
    instructions: float  # per element, in the pass that writes the result
    float64_count: int  # of its instructions
    division_count: int
    inexact_count: int  # approximate divisions, and instructions that flush subnormals


@functools.cache
def _get_h100_sharding() -> jax.sharding.Sharding:
    config = Path(__file__).with_name("h100.txtpb").read_text()
    topology = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")
    return jax.NamedSharding(jax.sharding.Mesh(topology.devices, "device"), jax.P())


def compile_for_h100(fn: Function, operands: list[object]) -> Compiled:
    avals = jax.tree.map(lambda aval: aval.update(sharding=_get_h100_sharding()), operands)
    with tempfile.TemporaryDirectory() as directory:
        dump: dict[str, str | bool] = {"xla_dump_to": directory, "xla_dump_emitter_re": "ptx"}
        compiled = jax.jit(lambda *args: fn(*args)).lower(*avals).compile(dump)
        ptx = "".join(path.read_text() for path in Path(directory).glob("*.ptx"))
    kernels = {text.partition("(")[0].strip(): text for text in ptx.split(".entry")[1:]}
    passes = _find_passes(compiled.as_text() or "")
    last_pass = kernels[re.sub(r"\W", "_", passes[-1])]
    stored_bits = sum(int(lanes or 1) * int(bits) for lanes, bits in _STORE.findall(last_pass))
    result = jax.tree.leaves(jax.eval_shape(fn, *operands))[0]
    result_bits = result.size * jax.dtypes.itemsize_bits(result.dtype) / math.prod(SHAPE)
    memory = compiled.memory_analysis()
    return Compiled(
        pass_count=len(passes),
        small_kernel_count=len(kernels) - len(passes),
        scratch_bytes=memory.temp_size_in_bytes if memory else 0,
        instructions=round(len(_INSTRUCTION.findall(last_pass)) * result_bits / stored_bits, 1),
        float64_count=len(re.findall(r"\.f64\b", last_pass)),
        division_count=len(re.findall(r"\b(?:div|rcp)\.\S*f\d\d", last_pass)),
        inexact_count=len(re.findall(r"\b(?:div\.full|\w+\.approx|\w[\w.]*\.ftz)\b", ptx)),
    )


def _find_passes(hlo: str) -> list[str]:
    """Returns the names of the fusions with an operand or result of at least half of `SHAPE`."""
    large_values, passes = set(), []
    for name, definition in re.findall(r"%([\w.-]+) = (.*)", hlo.partition("ENTRY")[2]):
        shapes = re.findall(r"\w\[([\d,]+)\]", definition.partition("%")[0])
        if any(2 * math.prod(map(int, shape.split(","))) >= math.prod(SHAPE) for shape in shapes):
            large_values.add(name)
        if " fusion(" in definition and large_values & {
            name,
            *re.findall(r"%([\w.-]+)", definition),
        }:
            passes.append(name)
    return passes


def _make_row(case: Case) -> list[object]:
    with jax.enable_x64(case.needs_x64):
        library = compile_for_h100(case.library, case.operands)
        limit = INSTRUCTIONS_PER_BYTE * case.count_moved_bytes() / math.prod(SHAPE)
        baseline = (
            compile_for_h100(case.baselines["jnp"], case.operands) if case.baselines else None
        )
    return [
        case.name,
        *library,
        f"{limit:.0f}",
        f"{baseline.instructions} in {baseline.pass_count}" if baseline else "-",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--group", action="append", choices=GROUPS, help="may repeat")
    parser.add_argument("--toolkit", default="/usr/local/cuda", help="default: %(default)s")
    args = parser.parse_args()
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={args.toolkit}"
    jax.config.update("jax_platforms", "cpu")
    header = ("case", "passes", "small", "scratch", "PTX", "f64", "div", "inexact", "limit", "jnp")
    console.print_lines(describe_float8_product(_get_h100_sharding()))
    for name in args.group or GROUPS:
        rows = [_make_row(case) for case in console.track_progress(GROUPS[name](), None, name)]
        console.print_table(f"{name}: compiled for an H100 by jax {jax.__version__}", header, rows)


if __name__ == "__main__":
    main()
