"""Writes a set of files atomically."""

import contextlib
import errno
import os
import shutil
import signal
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import BinaryIO


@contextlib.contextmanager
def write_atomically(
    output_directory: Path, paths: Sequence[Path], size: int
) -> Iterator[list[BinaryIO]]:
    """Opens temporary files that replace `paths`, in `output_directory`, once all are complete."""
    for path in paths:
        if path.is_dir():
            raise IsADirectoryError(errno.EISDIR, "the output path is a directory", str(path))
    existing = next(parent for parent in paths[0].absolute().parents if parent.exists())
    if size > (free_bytes := shutil.disk_usage(existing).free):
        raise ValueError(
            f"the files need {size:,} bytes, but the disk has {free_bytes:,} free; "
            "use a smaller --shape or another --out"
        )
    temporary_paths = [path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial") for path in paths]
    with (
        _install_signal_handler(_raise_system_exit, signal.SIGTERM),
        contextlib.ExitStack() as cleanup,
    ):
        with contextlib.ExitStack() as files:
            for temporary_path in temporary_paths:
                temporary_path.parent.mkdir(parents=True, exist_ok=True)
                cleanup.callback(temporary_path.unlink, missing_ok=True)
            yield [
                files.enter_context(temporary_path.open("xb")) for temporary_path in temporary_paths
            ]
        # Neither another run nor a signal may interrupt the renames.
        with (
            _lock_directory(output_directory),
            _install_signal_handler(lambda *_: None, signal.SIGTERM, signal.SIGINT),
        ):
            for temporary_path, path in zip(temporary_paths, paths, strict=True):
                temporary_path.replace(path)


def _raise_system_exit(signal_number: int, frame: FrameType | None) -> None:
    """Unwinds the stack, which the default handler would not."""
    raise SystemExit(128 + signal_number)


@contextlib.contextmanager
def _install_signal_handler(
    handler: Callable[[int, FrameType | None], None], *signal_numbers: int
) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for signal_number in signal_numbers:
                restore.callback(
                    signal.signal, signal_number, signal.signal(signal_number, handler)
                )
        yield


@contextlib.contextmanager
def _lock_directory(output_directory: Path) -> Iterator[None]:
    with contextlib.ExitStack() as release:
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(output_directory, os.O_RDONLY)
            release.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
