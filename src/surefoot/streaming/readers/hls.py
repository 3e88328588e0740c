"""HLS playlists, with their local segments."""

import re
from collections.abc import Iterator

from surefoot.base.errors import InputError
from surefoot.streaming.readers.renditions import Rendition
from surefoot.streaming.readers.shelf import Shelf
from surefoot.streaming.video import MAX_CHUNKS, MAX_LEVELS

VARIANT = "#EXT-X-STREAM-INF"
_SOUND_ONLY = re.compile(r'CODECS="(?:\s*(?:mp4a|ac-3|ec-3|opus|flac|alac)[^,"]*,?)+"', re.I)


def read_hls(shelf: Shelf, name: str, text: str) -> list[Rendition]:
    renditions: dict[str, Rendition] = {}
    codecs: set[str] = set()
    for where, tags, reference in _entries(shelf.label(name), text):
        said = tags.get(VARIANT, "")
        rates = dict(re.findall(r"(?:^|,)\s*((?:AVERAGE-)?BANDWIDTH)=(\d+)", said.upper()))
        if not rates:
            raise InputError(f"{where}: this level has no {VARIANT} with a BANDWIDTH.")
        playlist = shelf.resolve(name, reference, where)
        if _SOUND_ONLY.search(said) or playlist in renditions:  # The same video, with other audio.
            continue
        if (listing := shelf.text(playlist)) is None:
            raise InputError(f"{where}: the playlist {shelf.label(playlist)} is missing or empty.")
        if len(renditions) == MAX_LEVELS:
            raise InputError(f"{where}: there are over {MAX_LEVELS} levels, the limit.")
        codecs.update(
            re.findall(r"\b(avc|hvc|hev|av0|vp0|dvh)", said.lower().replace("hev", "hvc"))
        )
        if len(codecs) > 1:
            raise InputError(f"{where}: the levels mix video codecs. Give a playlist with one.")
        bits = float(rates.get("AVERAGE-BANDWIDTH") or rates["BANDWIDTH"])
        renditions[playlist] = Rendition(where, bits, *_segments(shelf, playlist, listing))
    if not renditions:
        raise InputError(f"{shelf.label(name)} lists no level with video.")
    return list(renditions.values())


def _segments(shelf: Shelf, name: str, text: str) -> tuple[list[int], list[float]]:
    sizes: list[int] = []
    seconds, end = [], 0
    for where, tags, reference in _entries(shelf.label(name), text):
        if len(sizes) == MAX_CHUNKS:
            raise InputError(f"{where}: it has over {MAX_CHUNKS:,} segments, the limit.")
        size = shelf.segment_size(shelf.resolve(name, reference, where), where)
        try:
            seconds.append(float(tags["#EXTINF"].partition(",")[0]))
            part, _, offset = tags.get("#EXT-X-BYTERANGE", str(size)).partition("@")
            sizes.append(int(part))
            end = int(part) + int(offset or (end if "#EXT-X-BYTERANGE" in tags else 0))
        except (KeyError, ValueError):
            raise InputError(
                f"{where}: this segment's #EXTINF or byte range is not a number."
            ) from None
        if end > size:
            raise InputError(f"{where}: the byte range lies beyond the end of its file.")
    return sizes, seconds


def _entries(label: str, text: str) -> Iterator[tuple[str, dict[str, str], str]]:
    """Each reference, with its place and the tags since the last one."""
    tags = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line.startswith("#"):
            tag, _, value = line.partition(":")
            tags[tag.upper()] = value
        elif line:
            yield f"{label}, line {number}", tags, line
            tags = {}
