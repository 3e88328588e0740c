"""`read_video`: from a path or a ladder to a video."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path, PurePosixPath

import numpy as np

from surefoot.base.checks import finite_number, whole_number
from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.streaming.readers.dash import read_dash
from surefoot.streaming.readers.hls import VARIANT, read_hls
from surefoot.streaming.readers.renditions import to_video
from surefoot.streaming.readers.shelf import Shelf
from surefoot.streaming.readers.tables import read_table
from surefoot.streaming.video import LADDER, MAX_CHUNKS, Video

VideoLike = str | PathLike[str] | Sequence[float] | Video | None
_LADDER = re.compile(r"\s*[\d.]+(\s*,\s*[\d.]+)+\s*")
_NUMBERED = re.compile(r"(video_?size|chunk_?vmaf)_?(\d+)(\.txt|\.csv)?", re.I)


def read_video(
    source: VideoLike = None,
    *,
    bitrates: Sequence[float] | str | None = None,
    chunk_seconds: float | None = None,
    chunks: int | None = None,
    notify: Callable[[str], None] = log_message,
) -> Video:
    """Read a Pensieve folder, a Sabre movie, a DASH manifest or an HLS playlist; or make one up.

    Args:
        source: A path, which may lead into an archive; or a ladder, such as "0.3,0.75,1.2", in
            Mbit/s, kbit/s or bit/s, as its size shows. By default Pensieve's ladder.
        bitrates: The ladder of a Pensieve folder, whose files do not give it.
        chunk_seconds: For such a folder or a made-up video. By default 4.
        chunks: Play only so many.
        notify: Is told of what had to be assumed.
    """
    seconds = 4.0 if chunk_seconds is None else finite_number("chunk_seconds", chunk_seconds)
    chunks = None if chunks is None else whole_number("chunks", chunks, least=2)
    if isinstance(source, Video):
        video = source
    elif not isinstance(source, str | PathLike) or _LADDER.fullmatch(str(source)):
        ladder = _ladder(LADDER if source is None else source)  # type: ignore[arg-type]
        video = Video.from_ladder(ladder, seconds, min(chunks or 48, MAX_CHUNKS))
    else:
        shelf, name = Shelf(Path(source)), Path(source).absolute().name
        if any(_numbered(shelf, "video")):
            video = _pensieve(
                name, shelf, None if bitrates is None else _ladder(bitrates), seconds, notify
            )
            if video.chunks == 49 and chunks is None:  # Pensieve's own files have a spare row.
                chunks = 48
        else:
            video = _from_manifest(name, Path(source), shelf)
    if (bitrates is not None and video.format != "Pensieve") or (
        chunk_seconds not in (None, video.chunk_seconds)
    ):
        raise InputError(f"{video.name} has its own bitrates and chunk length. Leave those out.")
    measured = video.sizes.mean(axis=0) * 8e-6 / video.chunk_seconds
    if not 1 / 3 < (ratio := float(np.median(measured / video.bitrates))) < 3:
        notify(
            f"warning: The chunks of {video.name} are {ratio:.2g} times as large as its bitrates "
            "imply."
        )
    return video if chunks is None else video.first(chunks)


def _ladder(given: Sequence[float] | str) -> list[float]:
    parts = given.split(",") if isinstance(given, str) else given
    ladder = sorted(finite_number("bitrates", part) for part in parts)
    top = max(ladder, default=0)
    return [rate / (1e6 if top >= 2e5 else 1000 if top >= 200 else 1) for rate in ladder]


def _from_manifest(name: str, path: Path, shelf: Shelf) -> Video:
    marks = {"<MPD": "DASH", ":MPD": "DASH", VARIANT: "HLS", "SEGMENT_SIZES_BITS": "Sabre"}
    found = [
        (file, text, kind)
        for file in shelf.names[:1000]
        if (text := shelf.text(file))
        if (kind := next((kind for mark, kind in marks.items() if mark in text.upper()), None))
    ]
    if len(found) > 1:
        raise InputError(
            f"{path} holds several videos. Name one: {', '.join(f for f, *_ in found[:5])}."
        )
    if not found:
        raise InputError(
            f"{path} is not a video. The forms are a folder of video_size_0 and up, a Sabre movie, "
            "a DASH manifest, an HLS master playlist (each up to 16 MiB), and a ladder such as "
            "0.3,0.75,1.2."
        )
    ((file, text, kind),) = found
    if kind == "Sabre":
        return _sabre(name, shelf.label(file), text)
    return to_video(name, (read_dash if kind == "DASH" else read_hls)(shelf, file, text), kind)


def _sabre(name: str, label: str, text: str) -> Video:
    try:
        movie = {key.lower(): value for key, value in json.loads(text).items()}
        bitrates, rows = np.array(movie["bitrates_kbps"], float) / 1000, movie["segment_sizes_bits"]
        odd = next((index for index, row in enumerate(rows) if len(row) != len(bitrates)), None)
        sizes = np.array(rows[:odd], float).reshape(-1, len(bitrates)) / 8
        seconds = float(movie["segment_duration_ms"]) / 1000
    except (
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        RecursionError,
        OverflowError,
    ) as error:
        raise InputError(
            f"{label} is not a Sabre movie: {type(error).__name__}: {error}."
        ) from None
    if odd is not None:
        raise InputError(
            f"{label}, segment {odd + 1}: the ladder is uneven, with {len(rows[odd])} sizes for "
            f"{len(bitrates)} levels."
        )
    order = bitrates.argsort()
    return Video(name, bitrates[order], sizes[:, order], seconds, format="Sabre")


def _numbered(shelf: Shelf, kind: str) -> dict[int, str]:
    matches = [
        (m, name) for name in shelf.names if (m := _NUMBERED.fullmatch(PurePosixPath(name).name))
    ]
    found = [(int(m[2]), name) for m, name in matches if m[1].lower().startswith(kind)]
    if len(dict(found)) < len(found):
        raise InputError(f"{shelf.root} holds several videos. Name the folder of one.")
    return dict(sorted(found))


def _columns(shelf: Shelf, kind: str, rows: int | None = None) -> np.ndarray:
    """A column for each file, with the lowest level first."""
    files, columns = _numbered(shelf, kind), []
    if gaps := [n for n in files if n - 1 not in files and n > 1]:
        raise InputError(
            f"{shelf.label(files[gaps[0]])} has no file numbered {gaps[0] - 1} before it."
        )
    for name in files.values():
        table = read_table(
            shelf.label(name),
            re.sub(r"(?m)^(\d+),(\d+)$", r"\1.\2", shelf.text(name) or "")
            if kind == "chunk"
            else shelf.text(name) or "",
        )
        if table is None:
            raise InputError(f"{shelf.label(name)} holds no numbers.")
        if wide := [row for row, cells in enumerate(table.rows) if len(cells) > 1]:
            raise table.error(wide[0], "it must hold one number.")
        columns.append(values := table.numbers(0, large=kind == "video"))
        if (
            wrong := (values <= 0) | (values % 1 != 0)
            if kind == "video"
            else (values < 0) | (values > 110)
        ).any():
            raise table.error(
                int(wrong.argmax()),
                "a size must be a whole number above 0, and a VMAF from 0 to 100.",
            )
        if len(values) != (rows := rows or len(values)):
            raise table.error(
                -1,
                f"the ladder is uneven. This file has {len(values)} chunks, and the first {rows}.",
            )
    return np.array(sorted(columns, key=np.mean)).T


def _pensieve(
    name: str,
    shelf: Shelf,
    ladder: list[float] | None,
    seconds: float,
    notify: Callable[[str], None],
) -> Video:
    sizes = _columns(shelf, "video")
    measured = sizes.mean(axis=0) * 8e-6 / seconds
    if ladder is None and len(measured) == len(LADDER) and np.allclose(measured, LADDER, rtol=0.25):
        ladder = list(LADDER)
    elif ladder is None:
        ladder = [float(f"{rate:.3g}") for rate in measured]
        notify(
            f"The ladder of {name} is taken from its sizes, in chunks of {seconds:g} s. To set it: "
            "--bitrates, --chunk-seconds."
        )
    if len(ladder) != len(measured):
        raise InputError(f"bitrates has {len(ladder)} levels, and {name} has {len(measured)}.")
    video = Video(name, np.array(ladder), sizes, seconds, format="Pensieve")
    return (
        replace(video, vmaf=_columns(shelf, "chunk", len(sizes)))
        if _numbered(shelf, "chunk")
        else video
    )
