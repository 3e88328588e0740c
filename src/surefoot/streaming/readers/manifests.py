"""What the DASH and HLS readers share: the files that a manifest refers to, and its renditions."""

import posixpath
import re
import stat
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from surefoot.base.errors import InputError
from surefoot.streaming.readers.files import (
    File,
    disk_file,
    list_files,
    match_subpath,
    split_archive,
    stat_if_present,
)
from surefoot.streaming.video import Video

MAX_MANIFEST_BYTES = 16 << 20
_MEDIA_FILES = re.compile(r".*\.(m4[sva]|mp4|ts|webm|cmf[va]|aac)", re.I)


class ManifestFiles:
    """A video's files, on disk or in an archive. Of the media files, only the sizes are read.

    `names` lists the other files under the path. Every name is relative to `root`.
    """

    def __init__(self, path: Path) -> None:
        self._archive_sizes: dict[str, int] = {}
        self._archive_texts: dict[str, str | None] = {}
        if archive := split_archive(path):
            self.root, subpath = archive
            budget = (
                16 * MAX_MANIFEST_BYTES
            )  # A tar archive is read in one pass, so texts are kept.
            for file in list_files(self.root, limit_size=False):
                self._archive_sizes[file.name] = file.size
                if file.size <= min(MAX_MANIFEST_BYTES, budget) and _may_be_manifest(file):
                    self._archive_texts[file.name] = file.read_text()
                    budget -= file.size
            self.names = [n for n in self._archive_texts if match_subpath(subpath, n) is not None]
        else:
            self.root = path if path.is_dir() else path.parent
            self.names = [f.name for f in list_files(path, limit_size=False) if _may_be_manifest(f)]

    def label(self, name: str) -> str:
        return str(self.root / name)

    def read_text(self, name: str) -> str | None:
        """None if the file is absent, too large for a manifest, or binary."""
        if self._archive_sizes:
            return self._archive_texts.get(name)
        if 0 < (size := self._size(name)) <= MAX_MANIFEST_BYTES:
            return disk_file(self.root / name, name, size).read_text()
        return None

    def segment_size(self, name: str, location: str) -> int:
        if not (size := self._size(name)):
            raise InputError(f"{location}: the segment {self.label(name)} is missing or empty.")
        return size

    def _size(self, name: str) -> int:
        if self._archive_sizes:
            return self._archive_sizes.get(name, 0)
        status = stat_if_present(self.root / name)
        return status.st_size if status is not None and stat.S_ISREG(status.st_mode) else 0


def _may_be_manifest(file: File) -> bool:
    return not (file.is_hidden or _MEDIA_FILES.fullmatch(file.name))


def resolve_uri(base: str, uri: str, location: str) -> str:
    """The name of the file that `uri` refers to, in a manifest named `base`."""
    if re.match(r"([a-z][a-z0-9+.-]*:)?//", uri, re.I):
        raise InputError(
            f"{location}: {uri[:100]} is a URL, and nothing is fetched. Use local, relative paths."
        )
    joined = posixpath.join(posixpath.dirname(base), unquote(re.split("[?#]", uri)[0]))
    return posixpath.normpath(joined) + ("/" if joined.endswith("/") else "")


class Rendition(NamedTuple):
    """One level of the bitrate ladder, with the bytes and seconds of each of its segments."""

    location: str
    """Where the manifest declares it, for messages."""
    bits_per_second: float
    sizes: list[int]
    durations: list[float]


def build_video(name: str, renditions: list[Rendition], format: str) -> Video:
    renditions = sorted(renditions, key=lambda level: level.bits_per_second)
    lowest = renditions[0]
    for lower, level in pairwise(renditions):
        if len(level.sizes) != len(lowest.sizes):
            raise InputError(
                f"{level.location}: the ladder is uneven. This level has {len(level.sizes)} "
                f"segments, and the lowest {len(lowest.sizes)}."
            )
        if level.bits_per_second == lower.bits_per_second:
            raise InputError(f"{level.location}: another level has the same bandwidth. Keep one.")
    if len(lowest.sizes) < 2:
        raise InputError(f"{lowest.location}: a video needs two segments or more.")
    chunk_seconds = float(np.median(lowest.durations[:-1]))  # The last segment may be shorter.
    for level in renditions:
        if not np.allclose(durations := level.durations[:-1], chunk_seconds, rtol=0.25):
            raise InputError(
                f"{level.location}: the ladder is uneven. Segments last from {min(durations):g} to "
                f"{max(durations):g} s, and must all be near {chunk_seconds:g} s."
            )
    bitrates = np.array([level.bits_per_second for level in renditions]) / 1e6
    sizes = np.array([level.sizes for level in renditions]).T
    return Video(name, bitrates, sizes, chunk_seconds, format=format)
