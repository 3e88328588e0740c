"""MPEG-DASH manifests (ISO/IEC 23009-1), with local segments."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from surefoot.base.errors import InputError
from surefoot.streaming.readers.manifests import ManifestFiles, Rendition, build_video, resolve_uri
from surefoot.streaming.video import MAX_LEVELS, Video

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


def parse_dash(files: ManifestFiles, name: str, text: str) -> Video:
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
    sets = [
        [
            Hierarchy(mpd, periods[0], adaptation_set, representation)
            for representation in adaptation_set.findall("Representation")
            if _is_video(adaptation_set, representation)
        ]
        for adaptation_set in periods[0].findall("AdaptationSet")
    ]
    # Several sets are one ladder if each has a single level, and otherwise alternatives.
    levels = [s[0] for s in sets if s] if all(len(s) <= 1 for s in sets) else max(sets, key=len)
    if not 2 <= len(levels) <= MAX_LEVELS:
        raise InputError(f"{label} has {len(levels)} video levels. It needs 2 to {MAX_LEVELS}.")
    renditions = [_rendition(files, name, level) for level in levels]
    return build_video(files.video_name, renditions, "DASH")


def _is_video(adaptation_set: Element, representation: Element) -> bool:
    attributes = adaptation_set.attrib | representation.attrib
    is_trick_mode = any("trickmode" in child.get("schemeIdUri", "") for child in adaptation_set)
    if is_trick_mode or "maxPlayoutRate" in attributes:
        return False
    return attributes.get("contentType", attributes.get("mimeType", "video")).startswith("video")


def _rendition(files: ManifestFiles, base: str, level: Hierarchy) -> Rendition:
    attributes = level.representation.attrib
    identifier = attributes.get("id") or attributes.get("bandwidth", "")
    location = f"{files.label(base)}, Representation {identifier!r}"
    for element in level:
        if url := element.findtext("BaseURL", "").strip():
            base = resolve_uri(base, url, location)
    segments = []
    try:
        for index, (uri, byte_range, seconds) in enumerate(_segments(level, location)):
            name = resolve_uri(base, uri, location) if uri else base
            size = files.segment_size(name, index, location)
            first, last = map(int, byte_range.split("-")) if byte_range else (0, size - 1)
            if last >= size:
                raise InputError(f"{location}: the range {byte_range} lies beyond its file's end.")
            segments.append((last - first + 1, seconds))
        return Rendition(location, float(attributes["bandwidth"]), segments)
    except InputError:
        raise
    except (KeyError, ValueError, ArithmeticError) as error:
        message = f"{location}: an attribute is missing or is not a usable number: {error}."
        raise InputError(message) from None


def _segments(level: Hierarchy, location: str) -> Iterator[tuple[str | None, str | None, float]]:
    """Each segment's URI, byte range and seconds. Inner elements override outer ones."""
    elements = [
        c for parent in level for c in parent if c.tag in ("SegmentTemplate", "SegmentList")
    ]
    if not elements:
        raise InputError(
            f"{location}: it has no SegmentTemplate or SegmentList, and sizes are not read from a "
            "media file's index. Package the video in segments."
        )
    attributes = {key: value for element in elements for key, value in element.attrib.items()}
    timescale = float(attributes.get("timescale", 1))
    urls = elements[-1].findall("SegmentURL")
    timelines = [element.findall("SegmentTimeline/S") for element in reversed(elements)]
    timeline = [entry.attrib for entry in next(filter(None, timelines), [])]
    if not timeline:  # A fixed duration repeats for each URL, or with none, to the period's end.
        start = attributes.get("presentationTimeOffset", "0")
        timeline = [{"t": start, "d": attributes["duration"], "r": str(len(urls) - 1)}]
    for index, (time, duration) in enumerate(_expand_timeline(timeline, level, attributes)):
        if not urls:
            fields = {
                "Number": int(attributes.get("startNumber", 1)) + index,
                "Time": time,
                "RepresentationID": level.representation.get("id", ""),
                "Bandwidth": level.representation.attrib["bandwidth"],
                "": "$",
            }
            yield _fill_template(attributes["media"], fields), None, duration / timescale
        elif index < len(urls):
            yield urls[index].get("media"), urls[index].get("mediaRange"), duration / timescale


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
            is_last = index + 1 == len(timeline)
            end = _period_end(level, attributes) if is_last else float(timeline[index + 1]["t"])
            count = math.ceil((end - time) / duration - 1e-6)
        for _ in range(count):
            yield time, duration
            time += int(duration)


def _period_end(level: Hierarchy, attributes: dict[str, str]) -> float:
    text = level.period.get("duration") or level.mpd.attrib["mediaPresentationDuration"]
    if not (match := _ISO_DURATION.fullmatch(text)):
        raise ValueError(text)
    days, hours, minutes, seconds = (float(part or 0) for part in match.groups())
    total_seconds = 86400 * days + 3600 * hours + 60 * minutes + seconds
    offset = float(attributes.get("presentationTimeOffset", 0))
    return total_seconds * float(attributes.get("timescale", 1)) + offset
