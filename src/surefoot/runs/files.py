"""Writing files so that a crash or a full disk leaves the old one whole."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from surefoot.base.errors import InputError, StorageError
from surefoot.base.paths import user_path

FORMAT_VERSION = 2
PARTIAL = ".*.partial"
"""The pattern of the names of files and folders that are still being written."""


class CorruptFileError(InputError):
    def __init__(self, path: Path, why: object) -> None:
        super().__init__(path, why)

    def __str__(self) -> str:
        path, why = self.args
        return f"{path} is damaged, or is not Surefoot's: {why}. Nothing has been changed."


@contextlib.contextmanager
def wrap_os_error(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write `path` into an error that says so."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is unchanged."
        ) from error


def partial_path(path: Path) -> Path:
    """A name beside `path` that no other thread or process will use."""
    return path.parent / PARTIAL.replace("*", secrets.token_hex(8))


def replace_file(path: Path, data: bytes) -> None:
    """Write `path` atomically, making its folder if need be."""
    path = user_path(path)
    partial = partial_path(path)
    with wrap_os_error(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def check_format(path: Path, version: object) -> None:
    if not isinstance(version, int):
        raise CorruptFileError(path, "it has no format version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this Surefoot reads up to "
            f"{FORMAT_VERSION}. Upgrade Surefoot."
        )
