"""The files under a path: a single file, a folder, or an archive, which is read in place."""

import gzip
import os
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from lzma import LZMAError
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple, NoReturn, cast

from surefoot.base.errors import InputError, did_you_mean
from surefoot.base.paths import StrPath, wrap_read_error
from surefoot.base.text import decode

MAX_FILE_BYTES = 64 << 20
MAX_TOTAL_BYTES = 2 << 30
"""The limit on all the files under one path. For a tar archive, all that it holds counts."""
MAX_FILES = 100_000
_HEAD_BYTES = 4096
_GZIP_MAGIC = b"\x1f\x8b"
_MEDIA_FILES = re.compile(r".*\.(m4[sva]|mp4|ts|webm|cmf[va]|aac)", re.I)
_ARCHIVE_ERRORS = (
    gzip.BadGzipFile,
    EOFError,
    RuntimeError,
    tarfile.TarError,
    zipfile.error,
    zlib.error,
    LZMAError,
)


class File(NamedTuple):
    name: str
    """The path within the folder or archive, with forward slashes."""
    label: str
    """The whole path, for messages."""
    size: int
    open: Callable[[], IO[bytes]]
    """In an archive, this is valid only until the next file is listed."""

    def read_text(self) -> str | None:
        """The text, unzipped, with plain spaces and line ends; None for a binary file."""
        with _wrap_archive_error(self.label), self.open() as stream:
            data = stream.read(_HEAD_BYTES if self.size > MAX_FILE_BYTES else MAX_FILE_BYTES + 1)
            if data.startswith(_GZIP_MAGIC):
                stream.seek(0)
                data = gzip.GzipFile(fileobj=stream).read(MAX_FILE_BYTES + 1)
        text = decode(data)
        if text is None or "\0" in text[:_HEAD_BYTES]:
            return None
        if max(self.size, len(data)) > MAX_FILE_BYTES:
            limit = f"{MAX_FILE_BYTES >> 20} MiB"
            raise InputError(f"{self.label} is over {limit}, the limit for one file.")
        # Unlike in `str.splitlines`, CRCRLF ends one line.
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
        return text.replace("\N{NO-BREAK SPACE}", " ")

    def read_bytes(self, start: int, count: int) -> bytes:
        with _wrap_archive_error(self.label), self.open() as stream:
            stream.seek(start)
            return stream.read(count)

    @property
    def is_hidden(self) -> bool:
        return any(part.startswith((".", "__MACOSX")) for part in PurePosixPath(self.name).parts)

    @property
    def may_be_manifest(self) -> bool:
        return not (self.is_hidden or _MEDIA_FILES.fullmatch(self.name))


def _stat_if_present(path: Path) -> os.stat_result | None:
    """None if nothing is there. Unlike `exists`, it names a path that may not be read."""
    with wrap_read_error(path), suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return path.stat()
    return None


def split_archive(path: Path) -> tuple[Path, str] | None:
    """The archive and the path within it, for `logs.zip` or `logs.zip/train`; otherwise None."""
    existing = next((each for each in (path, *path.parents) if _stat_if_present(each)), path)
    with _wrap_archive_error(existing):
        if existing.is_file() and (zipfile.is_zipfile(existing) or tarfile.is_tarfile(existing)):
            return existing, "/".join(path.relative_to(existing).parts)
    if existing != path:
        hint = did_you_mean(path.name, (other.name for other in existing.glob("*")))
        raise InputError(f"There is no file or folder {path}.{hint}")
    return None


def list_files(path: Path, *, limit_size: bool = True) -> Iterator[File]:
    """Media files are never read, so a video's folder is listed without `limit_size`."""
    archive, subpath = split_archive(path) or (None, "")
    total_bytes, matches = 0, set()
    with _wrap_archive_error(path):
        for count, file in enumerate(_list_archive(archive) if archive else _list_disk(path), 1):
            total_bytes += file.size
            if count > MAX_FILES or (limit_size and total_bytes > MAX_TOTAL_BYTES):
                raise too_much(path)
            if (match := match_subpath(subpath, file.name)) is not None:
                matches.add(match)
                if len(matches) > 1:
                    raise InputError(
                        f"{path} may mean any of {', '.join(sorted(matches))}. Give its whole path."
                    )
                yield file
    if not matches:
        raise InputError(f"{path} holds no files.")


def too_much(path: Path) -> InputError:
    limit = f"{MAX_FILES:,} files or {MAX_TOTAL_BYTES >> 30} GiB"
    return InputError(f"{path} holds over {limit}, the limit. Name a part of it.")


def match_subpath(subpath: str, name: str) -> str | None:
    """The whole path to `subpath` if `name` lies in it. It may omit the archive's top folder."""
    if not subpath or f"{name}/".startswith(f"{subpath}/"):
        return subpath
    top, _, rest = name.partition("/")
    if f"{rest}/".startswith(f"{subpath}/") and top != "__MACOSX":
        return f"{top}/{subpath}"
    return None


def disk_file(path: Path, name: str) -> File | None:
    """None unless it is a regular file. A broken link has no size, and is named when opened."""
    status = _stat_if_present(path)
    if status is not None and not stat.S_ISREG(status.st_mode):
        return None
    return File(name, str(path), 0 if status is None else status.st_size, lambda: path.open("rb"))


def _list_disk(root: Path) -> Iterator[File]:
    def reraise(error: OSError) -> NoReturn:
        raise error

    if file := disk_file(root, root.name.lstrip(".")):  # One that the user names is not hidden.
        yield file
    if not root.is_dir():
        return
    visited = set()
    for folder, subfolders, names in os.walk(root, onerror=reraise, followlinks=True):
        if (real := Path(folder).resolve()) in visited:  # A symbolic link has led back.
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for path in (Path(folder, name) for name in sorted(names)):
            if file := disk_file(path, path.relative_to(root).as_posix()):
                yield file


def _list_archive(path: Path) -> Iterator[File]:
    def member_file(name: str, size: int, opener: Callable[[], IO[bytes]]) -> File:
        name = PurePosixPath(name.replace("\\", "/")).as_posix()
        return File(name, f"{path}/{name}", size, opener)

    if tarfile.is_tarfile(path):
        with tarfile.open(path) as tar:
            extract = cast(Callable[[tarfile.TarInfo], IO[bytes]], tar.extractfile)
            for member in tar:
                if member.isfile():
                    yield member_file(member.name, member.size, partial(extract, member))
        return
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if not entry.is_dir():
                yield member_file(entry.filename, entry.file_size, partial(archive.open, entry))


@contextmanager
def _wrap_archive_error(path: StrPath) -> Iterator[None]:
    """`wrap_read_error`, and the errors of a damaged or encrypted archive as well."""
    try:
        with wrap_read_error(path):
            yield
    except _ARCHIVE_ERRORS as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
