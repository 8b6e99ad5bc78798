"""Printing: text, tables, JSON and progress bars."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

Item = TypeVar("Item")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Overrides Rich's exit with status 1, which here means a mismatch."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def quote_path(path: Path) -> str:
    return repr(str(path))


def print_error(line: str) -> None:
    _make_console(stderr=True).print(line, soft_wrap=True)


def print_lines(*lines: str, style: str | None = None) -> None:
    """Prints text verbatim: file names must never be interpreted as markup."""
    _make_console().print("\n".join(lines), style=style, soft_wrap=True)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, name in enumerate(header):
        table.add_column(name, justify="right" if column else "left", overflow="fold")
    for row in rows:
        table.add_row(*(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row))
    print_lines("", title, style="bold")
    _make_console().print(table)


def print_json(fields: object) -> None:
    print_lines(json.dumps(fields, indent=2))


def track_progress(items: Iterable[Item], total: int | None, label: str) -> Iterable[Item]:
    """Shows a bar on a terminal's standard error, and nothing in a pipe."""
    console = _make_console(stderr=True)
    return track(
        items, label, total, console=console, transient=True, disable=not console.is_terminal
    )


def _make_console(*, stderr: bool = False) -> Console:
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)
