"""The files of a video, on disk or in an archive. Only their sizes and small texts are read."""

import posixpath
import re
from pathlib import Path
from urllib.parse import unquote

from surefoot.base.errors import InputError
from surefoot.streaming.readers.files import list_files, on_disk, place_of, split_archive

MAX_MANIFEST = 16 << 20
_MEDIA = re.compile(r".*\.(m4[sva]|mp4|ts|webm|cmf[va]|aac)", re.I)


class Shelf:
    """`names` are the files that the path stands for. All names are relative to `root`."""

    def __init__(self, path: Path) -> None:
        self._sizes: dict[str, int] | None = None
        self._texts: dict[str, str | None] = {}
        if archive := split_archive(path):
            (self.root, inner), self._sizes, room = archive, {}, 16 * MAX_MANIFEST
            for file in list_files(self.root, limited=False):
                self._sizes[file.name] = file.size
                if file.size <= min(MAX_MANIFEST, room) and not (
                    file.is_hidden or _MEDIA.fullmatch(file.name)
                ):
                    self._texts[file.name], room = file.text(), room - file.size
            self.names = [name for name in self._texts if place_of(inner, name) is not None]
        else:
            self.root = path if path.is_dir() else path.parent
            files = list_files(path, limited=False)
            self.names = [f.name for f in files if not (f.is_hidden or _MEDIA.fullmatch(f.name))]

    def label(self, name: str) -> str:
        return str(self.root / name)

    def text(self, name: str) -> str | None:
        """None if it is absent, too large for a manifest, or not text."""
        if self._sizes is not None:
            return self._texts.get(name)
        path = self.root / name
        return on_disk(path).text() if 0 < self._size(name) <= MAX_MANIFEST else None

    def resolve(self, base: str, reference: str, where: str) -> str:
        """`reference`, as a manifest at `base` means it."""
        if re.match(r"([a-z][a-z0-9+.-]*:)?//", reference, re.I):
            raise InputError(
                f"{where}: {reference[:100]} is a URL, and nothing is fetched. Use local, relative "
                "paths."
            )
        joined = posixpath.join(posixpath.dirname(base), unquote(re.split("[?#]", reference)[0]))
        return posixpath.normpath(joined) + "/" * joined.endswith("/")

    def segment_size(self, name: str, where: str) -> int:
        if not (size := self._size(name)):
            raise InputError(f"{where}: the segment {self.label(name)} is missing or empty.")
        return size

    def _size(self, name: str) -> int:
        if self._sizes is not None:
            return self._sizes.get(name, 0)
        try:
            return (self.root / name).stat().st_size if (self.root / name).is_file() else 0
        except (OSError, ValueError):
            return 0
