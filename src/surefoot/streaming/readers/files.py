"""The files that a path stands for: itself, a folder's, or an archive's, read in place."""

import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from lzma import LZMAError
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from surefoot.base.errors import InputError, did_you_mean
from surefoot.base.text import decode

MAX_FILE = 64 << 20
MAX_TOTAL = 2 << 30
"""Bytes in all the files under one path; for a tar archive, in all that it holds."""
MAX_FILES = 100_000
_BROKEN = (
    OSError,
    EOFError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    LZMAError,
    RuntimeError,
)


class File(NamedTuple):
    name: str
    """Within the folder or archive, with forward slashes."""
    label: str
    """For messages."""
    size: int
    open: Callable[[], IO[bytes] | None]
    """Valid only until the next file is listed."""

    def text(self) -> str | None:
        """None if it is not text."""
        try:
            with self.open() as stream:  # type: ignore[union-attr]
                data = stream.read(4096)
                if "\0" in (decode(data[: len(data) // 2 * 2]) or "\0"):
                    return None
                data += b"" if self.size > MAX_FILE else stream.read(MAX_FILE)
        except _BROKEN as error:
            raise _unreadable(self.label, error) from None
        if max(self.size, len(data)) > MAX_FILE:
            raise InputError(f"{self.label} is over {MAX_FILE >> 20} MiB, the limit for one file.")
        return (decode(data) or "").replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")

    @property
    def is_hidden(self) -> bool:
        return any(part.startswith((".", "__MACOSX")) for part in PurePosixPath(self.name).parts)


def split_archive(path: Path) -> tuple[Path, str] | None:
    """For `logs.zip` or `logs.zip/train`: the archive, and the part of it that is meant."""
    file = next((each for each in (path, *path.parents) if os.path.exists(each)), path)  # noqa: PTH110
    try:
        if file.is_file() and (zipfile.is_zipfile(file) or tarfile.is_tarfile(file)):
            return file, "/".join(path.relative_to(file).parts)
    except _BROKEN as error:
        raise _unreadable(file, error) from None
    if file != path:
        near = did_you_mean(path.name, (other.name for other in file.glob("*")))
        raise InputError(f"There is no file or folder {path}.{near}")
    return None


def list_files(path: Path, *, limited: bool = True) -> Iterator[File]:
    """Media is never read, so a video's folder need not be `limited` in size."""
    archive, count, total, found = split_archive(path), 0, 0, set()
    inner = archive[1] if archive else ""
    try:
        for file in _in_archive(archive[0]) if archive else _on_disk(path):
            count, total = count + 1, total + file.size * limited
            if count > MAX_FILES or total > MAX_TOTAL:
                raise InputError(
                    f"{path} holds over {MAX_FILES:,} files or {MAX_TOTAL >> 30} GiB, the limit. "
                    "Name a part of it."
                )
            if (place := place_of(inner, file.name)) is not None:
                found.add(place)
                if len(found) > 1:
                    raise InputError(
                        f"{path} may mean any of {', '.join(sorted(found))}. Give its whole path."
                    )
                yield file
    except _BROKEN as error:
        raise _unreadable(path, error) from None
    if not found:
        raise InputError(f"{path} holds no files.")


def place_of(inner: str, name: str) -> str | None:
    """The path to `inner` if `name` lies in it. A folder that wraps it may be left out."""
    if not inner or f"{name}/".startswith(f"{inner}/"):
        return inner
    wrapper, _, rest = name.partition("/")
    return (
        f"{wrapper}/{inner}"
        if f"{rest}/".startswith(f"{inner}/") and wrapper != "__MACOSX"
        else None
    )


def on_disk(path: Path, name: str | None = None) -> File:
    return File(name or path.name, str(path), path.stat().st_size, lambda: path.open("rb"))


def _on_disk(path: Path) -> Iterator[File]:
    if path.is_file():
        yield on_disk(path, path.name.lstrip("."))
    seen = set()
    for folder, below, names in os.walk(path, followlinks=True):
        if (real := Path(folder).resolve()) in seen:  # A link that leads back.
            below.clear()
            continue
        seen.add(real)
        below[:] = sorted(name for name in below if not name.startswith("."))
        for file in (Path(folder, name) for name in sorted(names)):
            if file.is_file():
                yield on_disk(file, file.relative_to(path).as_posix())


def _in_archive(path: Path) -> Iterator[File]:
    def file(name: str, size: int, opener: Callable[[], IO[bytes] | None]) -> File:
        name = PurePosixPath(name.replace("\\", "/")).as_posix()
        return File(name, f"{path}/{name}", size, opener)

    if tarfile.is_tarfile(path):
        with tarfile.open(path) as tar:
            for member in tar:
                if member.isfile():
                    yield file(member.name, member.size, partial(tar.extractfile, member))
        return
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if not entry.is_dir():
                yield file(entry.filename, entry.file_size, partial(archive.open, entry))


def _unreadable(label: object, error: Exception) -> InputError:
    return InputError(f"Cannot read {label}: {getattr(error, 'strerror', None) or error}.")
