"""Paths that users give."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from surefoot.base.errors import InputError

StrPath = str | os.PathLike[str]


def user_path(path: StrPath) -> Path:
    """`path` with a leading `~` expanded."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"{path!r:.200} must be a path.")
    # `Path.expanduser` would refuse a name such as "~draft.csv", for which there is no user.
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextlib.contextmanager
def wrap_read_error(path: StrPath) -> Iterator[None]:
    """Turn the system's refusal to read `path`, or a file in it, into an error that names it."""
    try:
        yield
    except OSError as error:
        if isinstance(error.filename, str | os.PathLike):
            path = error.filename
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
