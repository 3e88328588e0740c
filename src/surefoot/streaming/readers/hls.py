"""HLS playlists (RFC 8216), with local segments."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from surefoot.base.errors import InputError
from surefoot.base.text import format_count
from surefoot.streaming.readers.codecs import choose_ladder, is_audio_only, video_codec
from surefoot.streaming.readers.manifests import (
    ManifestFiles,
    Rendition,
    build_video,
    is_url,
    resolve_uri,
)
from surefoot.streaming.video import MAX_LEVELS, Video

STREAM_INF = "#EXT-X-STREAM-INF"
_ATTRIBUTE = re.compile(r'([\w-]+)\s*=\s*("[^"]*"|[^,]*)')
_MEDIA = re.compile(r"^\s*#EXT-X-MEDIA:(.*)", re.I | re.M)
MAX_AUDIO_BITRATE = 200_000
Attributes = dict[str, str]


class Variant(NamedTuple):
    location: str
    attributes: Attributes
    uri: str

    @property
    def bits_per_second(self) -> float:
        return float(self.attributes.get("AVERAGE-BANDWIDTH") or self.attributes["BANDWIDTH"])

    @property
    def ladder(self) -> str:
        """Players switch neither the codec nor the dynamic range."""
        codec = video_codec(self.attributes.get("CODECS", "")) or ""
        dynamic_range = self.attributes.get("VIDEO-RANGE", "sdr").lower()
        return codec if dynamic_range == "sdr" else f"{codec}-{dynamic_range}"


def parse_hls(files: ManifestFiles, name: str, text: str, codec: str | None = None) -> Video:
    label, media = files.label(name), [_attributes(each) for each in _MEDIA.findall(text)]
    tracks = [each for each in media if each.get("TYPE", "").upper() == "AUDIO"]
    separate = [track for track in tracks if "URI" in track]
    listed = list(_variants(label, text))
    if "#EXT-X-I-FRAME-STREAM-INF" in text.upper():
        files.notes.append("its I-frame variants were left out")
    by_codec = defaultdict(list)
    for variant in listed:
        if any(variant.uri == track["URI"] for track in separate) or _has_no_video(variant, listed):
            files.notes.append(f"the audio-only variant {variant.uri} was left out")
        else:
            by_codec[variant.ladder].append(variant)
    if not by_codec:
        raise InputError(f"{label} lists no level with video.")
    ladders = {key: _distinct(variants, files.notes) for key, variants in by_codec.items()}
    variants = choose_ladder(ladders, codec, label, files.notes)
    if len(variants) > MAX_LEVELS:
        raise InputError(f"{label} has over {MAX_LEVELS} levels, the limit.")

    renditions = []
    for variant in variants:
        segments = _read_playlist(files, name, variant.uri, variant.location)
        # With an audio group, the declared bandwidth also covers the audio, and often a margin.
        has_group = any(t.get("GROUP-ID") == variant.attributes.get("AUDIO") for t in separate)
        bitrate = _mean_bitrate(segments) if has_group else variant.bits_per_second
        renditions.append(Rendition(variant.location, bitrate, segments))
    audio = _audio_bitrate(files, name, variants, tracks)
    return build_video(files.video_name, renditions, "HLS", audio)


def _attributes(text: str) -> Attributes:
    return {key.upper(): value.strip().strip('"') for key, value in _ATTRIBUTE.findall(text)}


def _variants(label: str, text: str) -> Iterator[Variant]:
    for location, tags, uri in _entries(label, text):
        attributes = _attributes(tags.get(STREAM_INF, ""))
        declared = attributes.get("AVERAGE-BANDWIDTH") or attributes.get("BANDWIDTH", "")
        if not re.fullmatch(r"\d+(\.\d*)?", declared):
            raise InputError(f"{location}: this level has no {STREAM_INF} with a BANDWIDTH.")
        yield Variant(location, attributes, uri)


def _has_no_video(variant: Variant, listed: list[Variant]) -> bool:
    """With no CODECS, a small variant is audio if it alone has no RESOLUTION."""
    if "CODECS" in variant.attributes:
        return is_audio_only(variant.attributes["CODECS"])
    unsized = [each for each in listed if "RESOLUTION" not in each.attributes]
    is_lowest = variant.bits_per_second <= min(
        MAX_AUDIO_BITRATE, *(x.bits_per_second for x in listed)
    )
    return len(listed) > 2 and unsized == [variant] and is_lowest


def _distinct(variants: list[Variant], notes: list[str]) -> list[Variant]:
    """A playlist is listed again for each audio group, and a level for each backup server."""
    kept: list[Variant] = []
    backups: list[Variant] = []
    seen_uris, seen_levels = set(), set()
    for variant in sorted(variants, key=lambda each: is_url(each.uri)):
        level = variant.bits_per_second, variant.attributes.get("RESOLUTION")
        if variant.uri not in seen_uris:
            (backups if level in seen_levels else kept).append(variant)
            seen_uris.add(variant.uri)
            seen_levels.add(level)
    if backups:
        count = format_count(len(backups), "backup variant")
        notes.append(f"{count}, such as {backups[0].uri[:100]}, went unused")
    return kept


def _audio_bitrate(
    files: ManifestFiles, name: str, variants: list[Variant], tracks: list[Attributes]
) -> float:
    """Of the default track in the middle level's audio group; 0 if the video's segments hold it."""
    middle = sorted(variants, key=lambda each: each.bits_per_second)[len(variants) // 2]
    group = [track for track in tracks if track.get("GROUP-ID") == middle.attributes.get("AUDIO")]
    if not group:
        return 0.0
    uri = max(group, key=lambda track: track.get("DEFAULT", "").upper() == "YES").get("URI")
    if len(tracks) > 1:
        files.notes.append(f"of {len(tracks)} audio tracks, {uri or 'the built-in one'} is played")
    if uri is None:
        return 0.0
    try:
        return _mean_bitrate(_read_playlist(files, name, uri, middle.location))
    except InputError as error:
        files.notes.append(f"the audio was left out; give its Mbit/s with --audio ({error})")
        return 0.0


def _read_playlist(
    files: ManifestFiles, master: str, uri: str, location: str
) -> list[tuple[int, float]]:
    name = resolve_uri(master, uri, location)
    segments = list(_segments(files, name, files.read_text(name) or ""))
    if not segments:
        label = files.label(name)
        raise InputError(f"{location}: the playlist {label} is missing, empty or not text.")
    return segments


def _mean_bitrate(segments: list[tuple[int, float]]) -> float:
    """In bit/s, to four digits."""
    size, seconds = map(sum, zip(*segments, strict=True))
    return float(f"{8 * size / max(seconds, 1e-9):.4g}")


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
