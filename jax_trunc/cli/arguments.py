"""The command line's grammar, and parsers for the usual spellings of its values."""

import argparse
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import numpy as np

from .. import __version__
from ..testing.arrays import is_cast_result, is_supported_float
from ..tiling import Op, find_target
from ..tiling.casts import CAST_MODES, check_cast
from ..tiling.dtype_names import canonicalize_dtype_name
from ..tiling.operations import DETERMINISTIC_MODES

_OP_NAMES = [str(name) for name in dict.fromkeys([*Op, *DETERMINISTIC_MODES])]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def parse_dtype(text: str) -> np.dtype:
    dtype = _find_dtype(text)
    if dtype is None or not is_supported_float(dtype):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a supported float type; use half, float, bfloat16, float64 or a name "
            "such as float8_e4m3fn"
        )
    return dtype


def parse_result_dtype(text: str) -> np.dtype:
    dtype = _find_dtype(text)
    if dtype is None or not is_cast_result(dtype):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a type to cast to; use a name such as half, bfloat16, int8 or "
            "float8_e4m3fn"
        )
    return dtype


def _find_dtype(text: str) -> np.dtype | None:
    try:
        name = canonicalize_dtype_name(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return np.dtype(name) if name in np.sctypeDict else None


def parse_op(text: str) -> str:
    """Returns the name of an operation or a rounding, or Ascend's name of a mode in upper case."""
    name = text.strip().lower().removeprefix("ascendc::").removeprefix("roundmode::")
    if name.upper() in CAST_MODES:
        return name.upper()
    if name != "rint" and name not in _OP_NAMES:
        choices = ", ".join([*_OP_NAMES, "rint", *CAST_MODES])
        raise argparse.ArgumentTypeError(f"invalid choice: {text!r}; use one of {choices}")
    return Op.ROUND.value if name == "rint" else name


def resolve_op(name: str, target: str | None, dtype: np.dtype, to: np.dtype | None) -> str:
    """Converts a result of `parse_op` to the library's name, and checks a Cast's mode."""
    op = str(CAST_MODES.get(name, name))
    if target is not None and to is not None and op in DETERMINISTIC_MODES:
        check_cast(find_target(target, None), dtype.name, to.name, name)
    return op


def parse_shape(text: str) -> tuple[int, ...]:
    """Accepts `1024,100`, `1024x100`, `[1024, 100]` and the like."""
    lengths = re.split(r"\s*[,x*\uff0c\u00d7]\s*|\s+", text.lower().strip("()[]{}, \t"))
    # A leading zero means that the comma separated thousands, as in 1,024.
    if not all(re.fullmatch(r"[1-9]\d*(_\d+)*", length) for length in lengths):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a shape; pass positive integers without thousands separators, "
            "such as 1024,100"
        )
    return tuple(map(int, lengths))


def parse_natural(text: str) -> int:
    if not re.fullmatch(r"\d+(_\d+)*", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a non-negative integer")
    return int(text)


def parse_path(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"{text!r} names no user's home directory") from None


AddArgument = Callable[..., argparse.Action]


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jax-trunc", description="Exact rounding for JAX and Ascend C kernels.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str) -> AddArgument:
        add = commands.add_parser(name, help=summary, description=summary).add_argument
        add("--json", action="store_true", help="print the same fields as JSON")
        return add

    add = add_command("check", "test jax_trunc against the oracle and jax.numpy")
    add("--op", type=parse_op, action="append", help="test only this one; may repeat")
    add(
        "--to",
        action="append",
        type=parse_result_dtype,
        metavar="DTYPE",
        help="test only casts to it; may repeat",
    )
    add("--exhaustive", action="store_true", help="try all 2**32 float32 patterns")

    add = add_command("plan", "choose tile and scratch sizes for a target")
    _add_tensor(functools.partial(add, required=True))
    add("--op", type=parse_op, action="append", help="default: trunc; may repeat")
    _add_destination(add)
    _add_tiling(add)
    add("--no-double-buffer", dest="double_buffer", action="store_false", help="one slot per queue")
    add("--reserved", type=parse_natural, default=0, metavar="BYTES", help="buffer to keep free")

    add = add_command("golden", "write test inputs and their exact results")
    _add_kernel(add)
    add("--seed", type=parse_natural, default=0, metavar="K", help="default: 0")
    add("--input", type=parse_path, metavar="FILE", help="use your own .bin or .npy data")
    add("--out", type=parse_path, required=True, metavar="DIR", help="receives input/ and output/")

    add = add_command("verify", "compare a kernel's output with the oracle, bit for bit")
    _add_kernel(add)
    _add_tiling(add)
    add("input", type=parse_path, metavar="INPUT", help="the kernel's input: .bin or .npy")
    add("output", type=parse_path, metavar="OUTPUT", help="the kernel's output: .bin or .npy")
    return parser


def _add_tensor(add: AddArgument) -> None:
    add("--target", help="the Ascend product, such as Ascend910B3, A2 or 2201")
    add("--dtype", type=parse_dtype, help="such as half, float (32 bits) or bfloat16")
    add("--shape", type=parse_shape, help="such as 1024,100")


def _add_kernel(add: AddArgument) -> None:
    add("op", type=parse_op, metavar="OP", help=", ".join([*_OP_NAMES, "rint or a CAST_* mode"]))
    _add_tensor(add)
    add("--count", type=parse_natural, metavar="N", help="the kernel's calCount")
    _add_destination(add)
    add("--saturate", action=argparse.BooleanOptionalAction, help="whether that Cast saturates")
    add("--packed", action="store_true", help="4-bit files hold two elements per byte")


def _add_destination(add: AddArgument) -> None:
    add("--to", type=parse_result_dtype, metavar="DTYPE", help="the kernel is a Cast to this type")


def _add_tiling(add: AddArgument) -> None:
    add("--cores", type=parse_natural, metavar="N", help="default: the target's vector cores")
    add("--tile", type=parse_natural, metavar="N", help="elements; default: the most that fit")
