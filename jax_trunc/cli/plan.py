"""`jax-trunc plan`: prints `tiling.plan`."""

import dataclasses
from argparse import Namespace

from .. import console, tiling
from .arguments import resolve_op

_BAR_WIDTH = 60


def run(args: Namespace) -> int:
    ops = [resolve_op(op, args.target, args.dtype, args.to) for op in args.op or ()]
    plan = tiling.plan(
        args.shape,
        args.dtype.name,
        target=args.target,
        to=args.to,
        ops=ops or "trunc",
        cores=args.cores,
        double_buffer=args.double_buffer,
        reserved_bytes=args.reserved,
        tile_length=args.tile,
    )
    if args.json:
        console.print_json(_as_json(dataclasses.asdict(plan)))
        return 0
    max_bytes, min_bytes = plan.tmp_bounds
    tensor = f"{plan.total_length:,} {args.dtype}" + ("" if args.to is None else f" to {args.to}")
    console.print_lines(f"{', '.join(plan.splits) or 'Cast'} of {tensor} on {plan.target}")
    console.print_lines(
        f"Tile     {plan.tile_length:,} elements",
        f"Scratch  {plan.tmp_bytes:,} bytes (min {min_bytes:,}, max {max_bytes:,})",
        f"Padding  {plan.padding} elements"
        + (": pad the tensors, or copy the end with DataCopyPad" if plan.padding else ""),
    )
    title = f"Unified Buffer: {plan.used_bytes:,} of {plan.ub_bytes:,} bytes"
    console.print_table(title, ("buffer", "offset", "size"), plan.buffers)
    console.print_lines(f"[{_format_usage_bar(plan)}]", " s src, d dst, t tmp, r reserved, . free")
    groups = {"former": plan.former, "tail": plan.tail}
    console.print_table(
        "Cores" if args.cores else "Cores (if your target has another number, pass --cores)",
        ("group", "cores", "elements each", "full tiles", "last tile"),
        [(name, *group) for name, group in groups.items() if group.cores],
    )
    console.print_table(
        "The same as big and small cores (tile counts include the last tile)",
        ("field", "value"),
        [(name, str(value)) for name, value in plan.big_small._asdict().items()],
    )
    if not plan.splits:
        return 0
    console.print_table(
        "Split loop over one full tile",
        ("operation", "elements per pass", "full passes", "tail"),
        [(op, *split) for op, split in plan.splits.items()],
    )
    return 0


def _format_usage_bar(plan: tiling.Plan) -> str:
    """Each buffer's initial, in proportion to its size and at least once."""
    free_width = _BAR_WIDTH - len(plan.buffers)
    cells = (name[0] * (1 + size * free_width // plan.ub_bytes) for name, _, size in plan.buffers)
    bar = "".join(cells)
    is_full = (plan.ub_bytes - plan.used_bytes) * _BAR_WIDTH < plan.ub_bytes
    return bar if is_full else bar.ljust(_BAR_WIDTH, ".")


def _as_json(value: object) -> object:
    """Named tuples become objects, not lists."""
    fields = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(fields, dict):
        return {name: _as_json(field) for name, field in fields.items()}
    return [_as_json(item) for item in value] if isinstance(value, tuple) else value
