"""Messages on stderr. A stream that is closed, or cannot encode the text, never ends a run."""

import contextlib
import inspect
import io
import os
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

Notify = Callable[[str], None]
"""Receives the notices and warnings of a run."""


def log_message(message: str) -> None:
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):
            print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """For input that is likely a mistake. Unlike a notice, it is shown by a quiet run too."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("surefoot."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def ignore_message(message: str) -> None:
    """The `Notify` of a quiet run."""


class TolerantFile(io.FileIO):
    """Discards what cannot be written, as to a pipe with no reader or a terminal that closed."""

    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            return super().write(data)
        except OSError:
            return memoryview(data).nbytes


def tolerant_stream(descriptor: int, like: TextIO | None) -> TextIO:
    """A text stream on an open file descriptor, with the encoding of `like`, that never raises."""
    buffer = io.BufferedWriter(TolerantFile(descriptor, "w", closefd=False))
    encoding = None if like is None else like.encoding
    return io.TextIOWrapper(buffer, encoding, errors="backslashreplace", line_buffering=True)


def protect_standard_streams() -> None:
    """In a process of our own, make every `print` safe, including those in users' code."""
    # A closed standard descriptor would go to the next file opened, and receive the output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout, sys.stderr = tolerant_stream(1, sys.stdout), tolerant_stream(2, sys.stderr)
