"""MPEG-DASH manifests (ISO/IEC 23009-1), with local segments."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from surefoot.base.errors import InputError
from surefoot.streaming.readers.codecs import choose_ladder, is_audio_only, video_codec
from surefoot.streaming.readers.manifests import ManifestFiles, Rendition, build_video, resolve_uri
from surefoot.streaming.readers.segment_index import read_segment_index
from surefoot.streaming.video import MAX_CHUNKS, MAX_LEVELS, Video

MAX_AUDIO_OVERHANG = 1.0
"""The seconds by which a period may outlast its video."""
_SEGMENT_TAGS = ("SegmentTemplate", "SegmentList", "SegmentBase")
_SWITCHING = re.compile(r"adaptation-?set-?switching", re.I)
_ISO_DURATION = re.compile(
    r"P(?:0+Y)?(?:0+M)?(?:([\d.]+)D)?(?:T(?:([\d.]+)H)?(?:([\d.]+)M)?(?:([\d.]+)S)?)?"
)
_TEMPLATE_FIELD = re.compile(r"\$(?P<name>\w*)(?:%0(?P<width>\d\d?)d)?\$")


class Hierarchy(NamedTuple):
    """A Representation, and the elements that it inherits from."""

    mpd: Element
    period: Element
    adaptation_set: Element
    representation: Element

    @property
    def attributes(self) -> dict[str, str]:
        return self.adaptation_set.attrib | self.representation.attrib

    @property
    def identifier(self) -> str:
        return self.representation.get("id") or self.representation.get("bandwidth", "")


def parse_dash(files: ManifestFiles, name: str, text: str, codec: str | None = None) -> Video:
    label = files.label(name)
    try:
        mpd = ElementTree.fromstring(text.lstrip(), forbid_dtd=True)
    except DefusedXmlException:
        raise InputError(f"{label}: a DOCTYPE is not allowed.") from None
    except ElementTree.ParseError as error:
        raise InputError(f"{label} is not valid XML: {error}.") from None
    for element in mpd.iter():  # Remove the namespace from every tag.
        element.tag = element.tag.rpartition("}")[2]
    periods = mpd.findall("Period")
    if len(periods) != 1:
        raise InputError(f"{label} has {len(periods)} periods. It must have one.")
    representations = [
        Hierarchy(mpd, periods[0], adaptation_set, representation)
        for adaptation_set in periods[0].findall("AdaptationSet")
        for representation in adaptation_set.findall("Representation")
    ]
    by_kind = defaultdict(list)
    for each in representations:
        by_kind[_kind(each)].append(each)
    if by_kind["trick play"]:
        files.notes.append("its trick-play representations were left out")
    by_codec = defaultdict(list)
    main = [each for each in by_kind["video"] if not _is_supplement(each)] or by_kind["video"]
    if len(main) < len(by_kind["video"]):
        files.notes.append("its video in other roles than the main one was left out")
    for each in main:
        by_codec[video_codec(each.attributes.get("codecs", "")) or ""].append(each)
    ladders = {name: _switchable(each) for name, each in by_codec.items()}
    levels = choose_ladder(ladders, codec, label, files.notes)
    alike = [x for each in by_codec.values() if set(each) & set(levels) for x in each]
    if others := [level.identifier for level in alike if level not in levels]:
        files.notes.append(
            f"the representations {', '.join(others)} were left out, as their adaptation sets are "
            "not linked to the one with the most levels"
        )
    if not 2 <= len(levels) <= MAX_LEVELS:
        raise InputError(f"{label} has {len(levels)} video levels. It needs 2 to {MAX_LEVELS}.")
    renditions = [_rendition(files, name, level) for level in levels]
    audio = _audio_bitrate(files, label, by_kind["audio"])
    return build_video(files.video_name, renditions, "DASH", audio)


def _kind(level: Hierarchy) -> str:
    attributes = level.attributes
    is_trick_mode = any("trickmode" in c.get("schemeIdUri", "") for c in level.adaptation_set)
    if is_trick_mode or not re.fullmatch(r"1(\.0*)?", attributes.get("maxPlayoutRate", "1")):
        return "trick play"
    default = "audio" if is_audio_only(attributes.get("codecs", "")) else "video"
    return attributes.get("contentType", attributes.get("mimeType", default)).partition("/")[0]


def _is_supplement(level: Hierarchy) -> bool:
    roles = {role.get("value") for role in level.adaptation_set.findall("Role")}
    return bool(roles) and "main" not in roles


def _switchable(levels: list[Hierarchy]) -> list[Hierarchy]:
    """The levels of the largest group of adaptation sets that a player may switch between."""
    sets = list(dict.fromkeys(level.adaptation_set for level in levels))
    if len(sets) == len(levels):  # Sets of one level each can only be meant as one ladder.
        return levels
    group_of = {each: frozenset([each]) for each in sets}
    by_id = {each.get("id"): each for each in sets}
    for each in sets:
        links = (c.get("value", "") for c in each if _SWITCHING.search(c.get("schemeIdUri", "")))
        for other in (by_id.get(part.strip()) for link in links for part in link.split(",")):
            if other is not None:
                merged = group_of[each] | group_of[other]
                group_of |= dict.fromkeys(merged, merged)
    ladders = ([x for x in levels if x.adaptation_set in group_of[each]] for each in sets)
    return max(ladders, key=len)


def _audio_bitrate(files: ManifestFiles, label: str, tracks: list[Hierarchy]) -> float:
    """Of the best representation in the first adaptation set."""
    first_set = [track for track in tracks if track.adaptation_set is tracks[0].adaptation_set]
    try:
        bitrate = max((float(track.attributes["bandwidth"]) for track in first_set), default=0.0)
    except (KeyError, ValueError):
        raise InputError(f"{label}: an audio Representation has no usable bandwidth.") from None
    if len(tracks) > 1:
        files.notes.append(
            f"of {len(tracks)} audio representations, one of {bitrate / 1000:g} kbit/s is played"
        )
    return bitrate


def _rendition(files: ManifestFiles, base: str, level: Hierarchy) -> Rendition:
    location = f"{files.label(base)}, Representation {level.identifier!r}"
    for element in level:
        if url := element.findtext("BaseURL", "").strip():
            base = resolve_uri(base, url, location)
    elements = [child for parent in level for child in parent if child.tag in _SEGMENT_TAGS]
    try:
        if elements and elements[-1].tag != "SegmentBase":
            segments = _listed_segments(files, base, level, elements, location)
        elif any(element.find("BaseURL") is not None for element in level):
            files.segment_size(base, 0, location)
            index_range = elements[-1].get("indexRange", "0") if elements else "0"
            with files.open(base) as file:
                segments = read_segment_index(file, int(index_range.partition("-")[0]), location)
        else:
            raise InputError(
                f"{location}: it has no SegmentTemplate or SegmentList, and no BaseURL of a media "
                "file with an index."
            )
        return Rendition(location, float(level.attributes["bandwidth"]), segments)
    except InputError:
        raise
    except (KeyError, ValueError, ArithmeticError) as error:
        message = f"{location}: an attribute is missing or is not a usable number: {error}."
        raise InputError(message) from None


class Segment(NamedTuple):
    uri: str | None
    byte_range: str | None
    seconds: float
    may_be_absent: bool
    """It would hold the period's last moments, which may be those of a longer audio track."""


def _listed_segments(
    files: ManifestFiles, base: str, level: Hierarchy, elements: list[Element], location: str
) -> list[tuple[int, float]]:
    segments = []
    for index, segment in enumerate(_segments(level, elements)):
        name = resolve_uri(base, segment.uri, location) if segment.uri else base
        if segment.may_be_absent and not files.size(name):
            files.notes.append("the video ends a little before its period does")
            break
        size, byte_range = files.segment_size(name, index, location), segment.byte_range
        first, last = map(int, byte_range.split("-")) if byte_range else (0, size - 1)
        if last >= size:
            raise InputError(f"{location}: the range {byte_range} lies beyond its file's end.")
        segments.append((last - first + 1, segment.seconds))
    return segments


def _segments(level: Hierarchy, elements: list[Element]) -> Iterator[Segment]:
    """Inner elements override outer ones."""
    attributes = {key: value for element in elements for key, value in element.attrib.items()}
    timescale = float(attributes.get("timescale", 1))
    urls = elements[-1].findall("SegmentURL")
    timelines = [element.findall("SegmentTimeline/S") for element in reversed(elements)]
    timeline = [entry.attrib for entry in next(filter(None, timelines), [])]
    if not timeline:  # A fixed duration repeats for each URL, or with none, to the period's end.
        start = attributes.get("presentationTimeOffset", "0")
        timeline = [{"t": start, "d": attributes["duration"], "r": str(len(urls) - 1)}]
    runs_to_the_end = int(timeline[-1].get("r", 0)) < 0 and "endNumber" not in attributes
    end = _period_end(level, attributes) if runs_to_the_end else math.inf
    for index, (time, duration) in enumerate(_expand_timeline(timeline, level, attributes)):
        number, seconds = int(attributes.get("startNumber", 1)) + index, duration / timescale
        if number > int(attributes.get("endNumber", number)) or 0 < len(urls) <= index:
            return
        if urls:
            yield Segment(urls[index].get("media"), urls[index].get("mediaRange"), seconds, False)
            continue
        fields = {
            "Number": number,
            "Time": time,
            "RepresentationID": level.representation.get("id", ""),
            "Bandwidth": level.attributes["bandwidth"],
            "": "$",
        }
        is_sliver = end - time < min(MAX_AUDIO_OVERHANG * timescale, duration / 2)
        yield Segment(_fill_template(attributes["media"], fields), None, seconds, is_sliver)


def _fill_template(template: str, fields: Mapping[str, object]) -> str:
    return _TEMPLATE_FIELD.sub(
        lambda match: str(fields[match["name"]]).zfill(int(match["width"] or 0)), template
    )


def _expand_timeline(
    timeline: list[dict[str, str]], level: Hierarchy, attributes: dict[str, str]
) -> Iterator[tuple[int, float]]:
    """Each segment's start and duration, in units of the timescale."""
    time = 0
    for index, entry in enumerate(timeline):
        time = int(entry.get("t", time))
        duration = float(entry["d"])
        count = int(entry.get("r", 0)) + 1
        if count < 1:  # It repeats until the next entry, or the end of the period.
            if index + 1 < len(timeline):
                end = float(timeline[index + 1]["t"])
            elif "endNumber" in attributes:
                end = time + duration * (MAX_CHUNKS + 1)
            else:
                end = _period_end(level, attributes)
            count = math.ceil((end - time) / duration - 1e-6)
        for _ in range(count):
            yield time, duration
            time += int(duration)


def _period_end(level: Hierarchy, attributes: dict[str, str]) -> float:
    if duration := level.period.get("duration"):
        seconds = _seconds(duration)
    else:
        seconds = _seconds(level.mpd.attrib["mediaPresentationDuration"])
        seconds -= _seconds(level.period.get("start", "PT0S"))
    offset = float(attributes.get("presentationTimeOffset", 0))
    return seconds * float(attributes.get("timescale", 1)) + offset


def _seconds(duration: str) -> float:
    if not (match := _ISO_DURATION.fullmatch(duration)):
        raise ValueError(duration)
    days, hours, minutes, seconds = (float(part or 0) for part in match.groups())
    return 86400 * days + 3600 * hours + 60 * minutes + seconds
