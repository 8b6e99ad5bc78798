"""`jax-trunc golden`: test data in the layout that Ascend's samples read."""

import math
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .. import console
from ..testing.arrays import BLOCK_LENGTH, Array, iter_block_slices, pack_nibbles
from ..testing.coverage import Coverage
from ..testing.inputs import generate_test_inputs
from ..testing.kernel_spec import KernelSpec
from . import reading, writing
from .arguments import resolve_op


def run(args: Namespace) -> int:
    paths = {"input": args.out / "input/input_x.bin", "golden": args.out / "output/golden.bin"}
    source = (
        reading.open_input(args.input, args.dtype, args.shape, packed=args.packed)
        if args.input
        else None
    )
    if source is None and (args.dtype is None or args.shape is None):
        raise ValueError("pass --dtype and --shape, or your own data with --input")
    dtype, size = (source.dtype, len(source)) if source else (args.dtype, math.prod(args.shape))
    count = reading.resolve_count(args.count, size)
    reading.check_packed_option(args.packed, dtype, args.to)
    op = resolve_op(args.op, args.target, dtype, args.to)
    spec = KernelSpec(op, dtype, args.target, args.to, args.saturate)
    blocks: Iterator[Array] = generate_test_inputs(spec, size, count, args.seed)
    written_paths = paths
    if source:
        written_paths = _exclude_source_path(paths, source)
        blocks = map(source.__getitem__, iter_block_slices(0, size))

    itemsizes = {"input": dtype.itemsize, "golden": spec.result_dtype.itemsize}
    byte_count = size * sum(itemsizes[name] for name in written_paths)
    remaining, unspecified, coverage = count, 0, Coverage(spec)
    with writing.write_atomically(args.out, list(written_paths.values()), byte_count) as files:
        for x in console.track_progress(blocks, -(-size // BLOCK_LENGTH), "Writing"):
            head, rest = x[:remaining], x[remaining:]
            coverage.add(head)
            unspecified += int(np.count_nonzero(spec.is_unspecified(head)))
            if args.to is not None:
                rest = np.zeros(len(rest) * args.to.itemsize, np.uint8).view(args.to)
            contents = {"input": x, "golden": np.concatenate([spec.compute_expected(head), rest])}
            for name, file in zip(written_paths, files, strict=True):
                is_packed = args.packed and reading.is_4_bit(contents[name].dtype)
                file.write(
                    (
                        pack_nibbles(contents[name]) if is_packed else contents[name].view(np.uint8)
                    ).data
                )
            remaining -= len(head)

    if args.json:
        fields = {"op": op, "dtype": dtype.name, "total": size, "count": count}
        names = {name: str(path) for name, path in paths.items()}
        to = None if args.to is None else args.to.name
        covered = {"unspecified": unspecified, "to": to, "coverage": coverage.to_fields()}
        console.print_json(fields | names | covered)
        return 0
    destination = "" if args.to is None else f" to {args.to}"
    console.print_lines(f"{op} of {count:,} of {size:,} {dtype} elements{destination}")
    console.print_lines(*(f"Wrote {console.quote_path(path)}" for path in written_paths.values()))
    console.print_lines(str(coverage))
    if spec.accepts_either_saturation and not source:
        console.print_lines("It omits overflow, infinity and NaN: pass --saturate or --no-saturate")
    if unspecified:
        console.print_lines(
            f"{unspecified:,} inputs are unspecified on this target; verify skips them."
        )
    return 0


def _exclude_source_path(paths: dict[str, Path], source: reading.Tensor) -> dict[str, Path]:
    """Returns the files to write. Raw input that is already at its path is not rewritten."""
    conflicts = [
        name for name, path in paths.items() if path.exists() and path.samefile(source.path)
    ]
    if "golden" in conflicts or (conflicts and source.offset):
        raise ValueError(
            f"this would overwrite {console.quote_path(source.path)}; choose another --out"
        )
    return {name: path for name, path in paths.items() if name not in conflicts}
