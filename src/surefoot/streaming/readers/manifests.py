"""What the DASH and HLS readers share: a manifest's local files, and the ladder of its levels."""

import posixpath
import re
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, cast
from urllib.parse import unquote

import numpy as np

from surefoot.base.errors import InputError
from surefoot.streaming.readers.files import (
    File,
    disk_file,
    list_files,
    match_subpath,
    split_archive,
)
from surefoot.streaming.video import MAX_CHUNKS, Video

MAX_MANIFEST_BYTES = 16 << 20


class ManifestFiles:
    """A video's files, on disk or in an archive. Of media files, sizes and indexes are read.

    `names` lists the other files under the path. Every name is relative to `root`. `notes` say
    what was left out.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.video_name = path, path.absolute().name
        self.notes: list[str] = []
        self._archive_sizes: dict[str, int] = {}
        self._archive_texts: dict[str, str | None] = {}
        if archive := split_archive(path):
            self.root, subpath = archive
            budget = 16 * MAX_MANIFEST_BYTES
            for file in list_files(self.root, limit_size=False):
                self._archive_sizes[file.name] = file.size
                # A tar archive is read in one pass, so texts are kept.
                if file.size <= min(MAX_MANIFEST_BYTES, budget) and file.may_be_manifest:
                    self._archive_texts[file.name] = file.read_text()
                    budget -= file.size
            self.names = [n for n in self._archive_texts if match_subpath(subpath, n) is not None]
        else:
            self.root = path if path.is_dir() else path.parent
            self.names = [f.name for f in list_files(path, limit_size=False) if f.may_be_manifest]

    def label(self, name: str) -> str:
        return str(self.root / name)

    def read_text(self, name: str) -> str | None:
        """None if the file is absent, too large for a manifest, or binary."""
        if self._archive_sizes:
            return self._archive_texts.get(name)
        file = disk_file(self.root / name, name)
        return file.read_text() if file and 0 < file.size <= MAX_MANIFEST_BYTES else None

    def size(self, name: str) -> int:
        """0 if the file is absent."""
        file = None if self._archive_sizes else disk_file(self.root / name, name)
        return file.size if file else self._archive_sizes.get(name, 0)

    def segment_size(self, name: str, index: int, location: str) -> int:
        """The bytes in the file that holds a level's segment number `index`."""
        if index == MAX_CHUNKS:
            raise InputError(f"{location}: it has over {MAX_CHUNKS:,} segments, the limit.")
        if not (size := self.size(name)):
            raise InputError(f"{location}: the segment {self.label(name)} is missing or empty.")
        return size

    @contextmanager
    def open(self, name: str) -> Iterator[File]:
        """A file that is known to be there."""
        if not self._archive_sizes:
            yield cast(File, disk_file(self.root / name, name))
            return
        listing = list_files(self.root, limit_size=False)
        with closing(cast(Generator[File, None, None], listing)):
            yield next(file for file in listing if file.name == name)


def is_url(uri: str) -> bool:
    return re.match(r"([a-z][a-z0-9+.-]*:)?//", uri, re.I) is not None


def resolve_uri(base: str, uri: str, location: str) -> str:
    """The name of the file that `uri` refers to, in a manifest named `base`."""
    if is_url(uri):
        raise InputError(
            f"{location}: {uri[:100]} is a URL, and nothing is fetched. Use local, relative paths."
        )
    joined = posixpath.join(posixpath.dirname(base), unquote(re.split("[?#]", uri)[0]))
    return posixpath.normpath(joined) + ("/" if joined.endswith("/") else "")


class Rendition(NamedTuple):
    """One level of the bitrate ladder."""

    location: str
    """Where the manifest declares it, for messages."""
    bits_per_second: float
    segments: list[tuple[int, float]]
    """The bytes and the seconds of each."""


def build_video(name: str, renditions: list[Rendition], format: str, audio: float) -> Video:
    """`audio` is in bit/s."""
    renditions = sorted(renditions, key=lambda level: level.bits_per_second)
    lowest = renditions[0]
    for lower, level in pairwise(renditions):
        if len(level.segments) != len(lowest.segments):
            raise InputError(
                f"{level.location}: the ladder is uneven. This level has {len(level.segments)} "
                f"segments, and the lowest {len(lowest.segments)}."
            )
        if level.bits_per_second == lower.bits_per_second:
            raise InputError(f"{level.location}: another level has the same bandwidth. Keep one.")
    if len(lowest.segments) < 2:
        raise InputError(f"{lowest.location}: a video needs two segments or more.")
    sizes, seconds = np.array([level.segments for level in renditions], float).T
    durations = seconds[:, 0]
    for level, own in zip(renditions, seconds[:-1].T, strict=True):
        if (differs := ~np.isclose(own, durations[:-1], rtol=0.25)).any():
            index = differs.argmax()
            raise InputError(
                f"{level.location}: the ladder is uneven. Segment {index + 1} lasts {own[index]:g} "
                f"s in this level, and {durations[index]:g} s in the lowest."
            )
    typical = float(np.median(durations[:-1]))  # The last segment may be shorter.
    is_even = np.allclose(durations[:-1], typical, rtol=0.02)
    return Video(
        name,
        np.array([level.bits_per_second for level in renditions]) / 1e6,
        sizes,
        typical if is_even else float(np.mean(durations[:-1])),
        format=format,
        audio=audio / 1e6,
        durations=None if is_even else durations,
    )
