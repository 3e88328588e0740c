"""DASH manifests, with their local segments."""

import math
import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from surefoot.base.errors import InputError
from surefoot.streaming.readers.renditions import Rendition
from surefoot.streaming.readers.shelf import Shelf
from surefoot.streaming.video import MAX_CHUNKS, MAX_LEVELS

_DURATION = re.compile(
    r"P(?:0+Y)?(?:0+M)?(?:([\d.]+)D)?(?:T(?:([\d.]+)H)?(?:([\d.]+)M)?(?:([\d.]+)S)?)?"
)


def read_dash(shelf: Shelf, name: str, text: str) -> list[Rendition]:
    root, label = _parse(shelf.label(name), text), shelf.label(name)
    periods = root.findall("Period")
    if len(periods) != 1:
        raise InputError(f"{label} has {len(periods)} periods. It must have one.")
    sets = [
        [
            [root, periods[0], group, level]
            for level in group.findall("Representation")
            if _is_video(group, level)
        ]
        for group in periods[0].findall("AdaptationSet")
    ]
    # Several sets are one ladder if each has a single level, and otherwise alternatives.
    chains = [s[0] for s in sets if s] if all(len(s) <= 1 for s in sets) else max(sets, key=len)
    if not 2 <= len(chains) <= MAX_LEVELS:
        raise InputError(f"{label} has {len(chains)} video levels. It needs 2 to {MAX_LEVELS}.")
    return [_rendition(shelf, name, chain) for chain in chains]


def _parse(label: str, text: str) -> Element:
    """Tags lose their namespace, and gain their line as the attribute `@`."""
    parser, builder = expat.ParserCreate("utf-8"), TreeBuilder()

    def refuse(*_: object) -> None:
        raise InputError(f"{label}, line {parser.CurrentLineNumber}: a DOCTYPE is not allowed.")

    def start(tag: str, attributes: dict[str, str]) -> None:
        builder.start(
            tag.rpartition(":")[2],
            attributes | {"@": f"{label}, line {parser.CurrentLineNumber + skipped}"},
        )

    parser.StartDoctypeDeclHandler, parser.StartElementHandler = refuse, start
    parser.EndElementHandler, parser.CharacterDataHandler = (
        lambda tag: builder.end(tag.rpartition(":")[2]),
        builder.data,
    )
    skipped = text[: len(text) - len(text.lstrip())].count("\n")
    try:
        parser.Parse(text.lstrip().encode(), True)
    except expat.ExpatError as error:
        raise InputError(f"{label} is not valid XML: {error}.") from None
    return builder.close()


def _is_video(group: Element, level: Element) -> bool:
    said = group.attrib | level.attrib
    if "maxPlayoutRate" in said or any(
        "trickmode" in each.get("schemeIdUri", "") for each in group
    ):
        return False
    return said.get("contentType", said.get("mimeType", "video")).startswith("video")


def _rendition(shelf: Shelf, base: str, chain: list[Element]) -> Rendition:
    level, where = chain[-1], chain[-1].attrib["@"]
    for element in chain:
        if url := (element.findtext("BaseURL") or "").strip():
            base = shelf.resolve(base, url, where)
    try:
        sizes: list[int] = []
        seconds = []
        for reference, span, length in _segments(chain):
            if len(sizes) == MAX_CHUNKS:
                raise InputError(f"{where}: it has over {MAX_CHUNKS:,} segments, the limit.")
            size = shelf.segment_size(
                shelf.resolve(base, reference, where) if reference else base, where
            )
            first, last = map(int, span.split("-")) if span else (0, size - 1)
            if last >= size:
                raise InputError(f"{where}: the range {span} lies beyond the end of its file.")
            sizes.append(last - first + 1)
            seconds.append(length)
        return Rendition(where, float(level.attrib["bandwidth"]), sizes, seconds)
    except InputError:
        raise
    except (KeyError, ValueError, ArithmeticError) as error:
        raise InputError(
            f"{where}: an attribute is missing or is not a usable number: {error}."
        ) from None


def _segments(chain: list[Element]) -> Iterator[tuple[str | None, str | None, float]]:
    """Each one's file, byte range and seconds. Inner elements' attributes win."""
    found = [
        each
        for element in chain
        for each in element
        if each.tag in ("SegmentTemplate", "SegmentList")
    ]
    if not found:
        raise InputError(
            f"{chain[-1].attrib['@']}: it has no SegmentTemplate or SegmentList, and sizes are not "
            "read from a media file's index. Package the video in segments."
        )
    said = {key: value for each in found for key, value in each.attrib.items()}
    scale, listed = float(said.get("timescale", 1)), found[-1].findall("SegmentURL")
    timeline = next((s for each in reversed(found) if (s := each.findall("SegmentTimeline/S"))), [])
    times = _times(chain, said, timeline, len(listed))
    for index, (time, length) in enumerate(times):
        if listed:
            if index < len(listed):
                yield listed[index].get("media"), listed[index].get("mediaRange"), length / scale
            continue
        values = {"Number": int(said.get("startNumber", 1)) + index, "Time": time, "": "$"}
        values |= {
            "RepresentationID": chain[-1].get("id", ""),
            "Bandwidth": chain[-1].attrib["bandwidth"],
        }
        yield _filled(said["media"], values), None, length / scale


def _filled(template: str, values: dict[str, object]) -> str:
    return re.sub(
        r"\$(\w*)(?:%0(\d\d?)d)?\$", lambda m: str(values[m[1]]).zfill(int(m[2] or 0)), template
    )


def _times(
    chain: list[Element], said: dict[str, str], timeline: list[Element], count: int
) -> Iterator[tuple[int, float]]:
    def end() -> float:
        text = chain[1].get("duration") or chain[0].attrib["mediaPresentationDuration"]
        if not (parts := _DURATION.fullmatch(text)):
            raise ValueError(text)
        seconds = sum(
            float(x or 0) * unit
            for x, unit in zip(parts.groups(), (86400, 3600, 60, 1), strict=True)
        )
        return seconds * float(said.get("timescale", 1)) + float(
            said.get("presentationTimeOffset", 0)
        )

    time = 0 if timeline else int(said.get("presentationTimeOffset", 0))
    entries = [each.attrib for each in timeline] or [{"d": said["duration"], "r": str(count - 1)}]
    for index, entry in enumerate(entries):
        time, length, repeats = int(entry.get("t", time)), float(entry["d"]), int(entry.get("r", 0))
        if repeats < 0:  # Until the next entry, or the end.
            until = float(entries[index + 1]["t"]) if index + 1 < len(entries) else end()
            repeats = math.ceil((until - time) / length - 1e-6) - 1
        for _ in range(repeats + 1):
            yield time, length
            time += int(length)
