"""The `jax-trunc` command. Exit status: 0 for success, 1 for a difference, 2 for bad input."""

import importlib
import io
import sys
from collections.abc import Sequence

from .. import console
from .arguments import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        args = build_parser().parse_args(argv)
        # Imported by name, so that only `check` pays for loading JAX.
        status: int = importlib.import_module(f".{args.command}", __name__).run(args)
    except (ValueError, TypeError, OSError) as error:
        console.print_error(" ".join(["jax-trunc: error:", *str(error).splitlines()]))
        return 2
    except KeyboardInterrupt:
        return 130
    return status
