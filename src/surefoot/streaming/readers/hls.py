"""HLS playlists (RFC 8216), with local segments."""

import re
from collections.abc import Iterator

from surefoot.base.errors import InputError
from surefoot.streaming.readers.manifests import ManifestFiles, Rendition, build_video, resolve_uri
from surefoot.streaming.video import MAX_LEVELS, Video

STREAM_INF = "#EXT-X-STREAM-INF"
_BANDWIDTH = re.compile(r"(?:^|,)\s*((?:AVERAGE-)?BANDWIDTH)=(\d+)")
_AUDIO_ONLY = re.compile(r'CODECS="(?:\s*(?:mp4a|ac-3|ec-3|opus|flac|alac)[^,"]*,?)+"', re.I)
_VIDEO_CODEC = re.compile(r"\b(avc|hvc|av0|vp0|dvh)")


def parse_hls(files: ManifestFiles, name: str, text: str) -> Video:
    renditions: dict[str, Rendition] = {}
    codecs: set[str] = set()
    for location, tags, uri in _entries(files.label(name), text):
        attributes = tags.get(STREAM_INF, "")
        rates = dict(_BANDWIDTH.findall(attributes.upper()))
        if not rates:
            raise InputError(f"{location}: this level has no {STREAM_INF} with a BANDWIDTH.")
        playlist = resolve_uri(name, uri, location)
        # A playlist is listed again for each audio track that goes with it.
        if _AUDIO_ONLY.search(attributes) or playlist in renditions:
            continue
        if (playlist_text := files.read_text(playlist)) is None:
            label = files.label(playlist)
            raise InputError(f"{location}: the playlist {label} is missing, empty or not text.")
        if len(renditions) == MAX_LEVELS:
            raise InputError(f"{location}: there are over {MAX_LEVELS} levels, the limit.")
        codecs.update(_VIDEO_CODEC.findall(attributes.lower().replace("hev", "hvc")))
        if len(codecs) > 1:
            raise InputError(f"{location}: the levels mix video codecs. Give a playlist with one.")
        bits_per_second = float(rates.get("AVERAGE-BANDWIDTH") or rates["BANDWIDTH"])
        segments = list(_segments(files, playlist, playlist_text))
        renditions[playlist] = Rendition(location, bits_per_second, segments)
    if not renditions:
        raise InputError(f"{files.label(name)} lists no level with video.")
    return build_video(files.video_name, list(renditions.values()), "HLS")


def _segments(files: ManifestFiles, name: str, text: str) -> Iterator[tuple[int, float]]:
    range_end = 0
    for index, (location, tags, uri) in enumerate(_entries(files.label(name), text)):
        file_size = files.segment_size(resolve_uri(name, uri, location), index, location)
        length, _, offset = tags.get("#EXT-X-BYTERANGE", f"{file_size}@0").partition("@")
        try:
            seconds = float(tags["#EXTINF"].partition(",")[0])
            range_end = int(offset or range_end) + int(length)
        except (KeyError, ValueError):
            message = f"{location}: this segment's #EXTINF or byte range is not a number."
            raise InputError(message) from None
        if range_end > file_size:
            raise InputError(f"{location}: the byte range lies beyond the end of its file.")
        yield int(length), seconds


def _entries(label: str, text: str) -> Iterator[tuple[str, dict[str, str], str]]:
    """For each URI: its file and line, the tags since the previous URI, and the URI itself."""
    tags = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line.startswith("#"):
            tag, _, value = line.partition(":")
            tags[tag.upper()] = value
        elif line:
            yield f"{label}, line {number}", tags, line
            tags = {}
