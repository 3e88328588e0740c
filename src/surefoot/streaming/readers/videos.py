"""`read_video`: from a path or a bitrate ladder to a video."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from pathlib import PurePosixPath

import numpy as np
from jaxtyping import Float

from surefoot.base.checks import finite_number, whole_number
from surefoot.base.console import Notify, log_message
from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath, user_path
from surefoot.streaming.readers.dash import parse_dash
from surefoot.streaming.readers.delimited import parse_table
from surefoot.streaming.readers.hls import STREAM_INF, parse_hls
from surefoot.streaming.readers.manifests import ManifestFiles
from surefoot.streaming.video import LADDER, MAX_CHUNKS, Video

Ladder = Sequence[float] | str
VideoLike = StrPath | Sequence[float] | Video | None
_LADDER_TEXT = re.compile(r"\s*[\d.]+(\s*,\s*[\d.]+)+\s*")
_SIZE_FILE = re.compile(r"video_?size_?(?P<level>\d+)(\.txt|\.csv)?", re.I)
_VMAF_FILE = re.compile(r"chunk_?vmaf_?(?P<level>\d+)(\.txt|\.csv)?", re.I)


def read_video(
    source: VideoLike = None,
    *,
    bitrates: Ladder | None = None,
    chunk_seconds: float | None = None,
    chunks: int | None = None,
    codec: str | None = None,
    notify: Notify = log_message,
) -> Video:
    """Read a Pensieve folder, a Sabre movie, a DASH manifest or an HLS playlist.

    Args:
        source: A path, which may lead into an archive. A bitrate ladder such as "0.3,0.75,1.2"
            gives a synthetic video, and its magnitude shows whether it is in Mbit/s, kbit/s or
            bit/s. The default is Pensieve's ladder.
        bitrates: The ladder of a Pensieve folder, whose files do not give it.
        chunk_seconds: The chunk duration of a Pensieve folder or a synthetic video; by default 4.
        chunks: The number of chunks to keep, from the start of the video.
        codec: Which ladder to read from a manifest with several, such as h264, hevc or av1. The
            default is the one with the most levels.
        notify: Receives a message about anything that was assumed or left out.
    """
    seconds = 4.0 if chunk_seconds is None else finite_number("chunk_seconds", chunk_seconds)
    chunks = None if chunks is None else whole_number("chunks", chunks, least=2)
    if isinstance(source, Video):
        video = source
    elif not isinstance(source, str | PathLike) or _LADDER_TEXT.fullmatch(str(source)):
        ladder = _parse_ladder(LADDER if source is None else source)
        video = Video.from_ladder(ladder, seconds, min(chunks or 48, MAX_CHUNKS))
    else:
        files = ManifestFiles(user_path(source))
        video = _read_pensieve(files, bitrates, seconds, notify) or _read_manifest(files, codec)
        for note in dict.fromkeys(files.notes):
            notify(f"{video.name}: {note}.")
        if video.format == "Pensieve" and video.chunks == 49:  # Its own files have a spare row.
            chunks = chunks or 48
    if codec is not None and (isinstance(source, Video) or not video.is_from_manifest):
        raise InputError(f"{video.name} has one ladder, so there is no codec to choose.")
    has_other_bitrates = bitrates is not None and video.format != "Pensieve"
    if has_other_bitrates or chunk_seconds not in (None, video.chunk_seconds):
        raise InputError(f"{video.name} has its own bitrates and chunk length. Leave those out.")
    measured = video.sizes.mean(axis=0) * 8e-6 / video.chunk_seconds
    if not 1 / 3 < (ratio := float(np.median(measured / video.bitrates))) < 3:
        notify(
            f"warning: The chunks of {video.name} are {ratio:.2g} times as large as its bitrates "
            "imply."
        )
    return video if chunks is None else video.first(chunks)


def _parse_ladder(given: Sequence[float] | StrPath) -> list[float]:
    """The bitrates in Mbit/s, from the lowest up."""
    parts = str(given).split(",") if isinstance(given, str | PathLike) else given
    ladder = sorted(finite_number("bitrates", part) for part in parts)
    highest = max(ladder, default=0)
    units_per_mbps = 1e6 if highest >= 2e5 else 1000 if highest >= 200 else 1
    return [bitrate / units_per_mbps for bitrate in ladder]


def _read_manifest(files: ManifestFiles, codec: str | None) -> Video:
    path = files.path
    manifests: dict[str, tuple[str, Callable[[ManifestFiles, str, str], Video]]] = {}
    for file in files.names[:1000]:
        text = files.read_text(file) or ""
        uppercase = text.upper()
        if "<MPD" in uppercase or ":MPD" in uppercase:
            manifests[file] = (text, partial(parse_dash, codec=codec))
        elif STREAM_INF in uppercase:
            manifests[file] = (text, partial(parse_hls, codec=codec))
        elif "SEGMENT_SIZES_BITS" in uppercase:
            manifests[file] = (text, _parse_sabre)
    if len(manifests) > 1:
        raise InputError(f"{path} holds several videos. Name one: {', '.join([*manifests][:5])}.")
    if not manifests:
        raise InputError(
            f"{path} is not a video. The formats are a folder of video_size_0 and up, a Sabre "
            "movie, a DASH manifest, an HLS master playlist (each up to 16 MiB), and a ladder such "
            "as 0.3,0.75,1.2."
        )
    file, (text, parse) = manifests.popitem()
    return parse(files, file, text)


def _parse_sabre(files: ManifestFiles, name: str, text: str) -> Video:
    label = files.label(name)
    malformed = (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError)
    try:
        movie = {key.lower(): value for key, value in json.loads(text).items()}
        bitrates = np.array(movie["bitrates_kbps"], float) / 1000
        rows = movie["segment_sizes_bits"]
        uneven = next((index for index, row in enumerate(rows) if len(row) != len(bitrates)), None)
        sizes = np.array(rows[:uneven], float).reshape(-1, len(bitrates)) / 8
        seconds = float(movie["segment_duration_ms"]) / 1000
    except malformed as error:
        reason = f"{type(error).__name__}: {error}"
        raise InputError(f"{label} is not a Sabre movie: {reason}.") from None
    if uneven is not None:
        raise InputError(
            f"{label}, segment {uneven + 1}: the ladder is uneven, with {len(rows[uneven])} sizes "
            f"for {len(bitrates)} levels."
        )
    order = bitrates.argsort()
    return Video(files.video_name, bitrates[order], sizes[:, order], seconds, format="Sabre")


def _read_pensieve(
    files: ManifestFiles, bitrates: Ladder | None, seconds: float, notify: Notify
) -> Video | None:
    if (sizes := _read_level_files(files, _SIZE_FILE)) is None:
        return None
    name, measured = files.video_name, sizes.mean(axis=0) * 8e-6 / seconds
    if bitrates is not None:
        ladder = _parse_ladder(bitrates)
    elif len(measured) == len(LADDER) and np.allclose(measured, LADDER, rtol=0.25):
        ladder = list(LADDER)
    else:
        ladder = [float(f"{bitrate:.3g}") for bitrate in measured]
        notify(
            f"The ladder of {name} is taken from its sizes, in chunks of {seconds:g} s. To set it: "
            "--bitrates, --chunk-seconds."
        )
    if len(ladder) != len(measured):
        raise InputError(f"bitrates has {len(ladder)} levels, and {name} has {len(measured)}.")
    vmaf = _read_level_files(files, _VMAF_FILE, len(sizes))
    return Video(name, np.array(ladder), sizes, seconds, vmaf, "Pensieve")


def _read_level_files(
    files: ManifestFiles, pattern: re.Pattern[str], chunks: int | None = None
) -> Float[np.ndarray, "chunks levels"] | None:
    """The sizes or the VMAF scores of a Pensieve folder, the lowest level first; None if absent."""
    names = {}
    for name in files.names:
        if match := pattern.fullmatch(PurePosixPath(name).name):
            if int(match["level"]) in names:
                raise InputError(f"{files.root} holds several videos. Name the folder of one.")
            names[int(match["level"])] = name
    columns, is_vmaf = [], pattern is _VMAF_FILE
    for level, name in sorted(names.items()):
        label, text = files.label(name), files.read_text(name) or ""
        if level > 1 and level - 1 not in names:
            raise InputError(f"{label} has no file numbered {level - 1} before it.")
        if is_vmaf:  # With one number on each line, a comma is a decimal comma.
            text = re.sub(r"(?m)^(\d+),(\d+)$", r"\1.\2", text)
        if (table := parse_table(label, text)) is None:
            raise InputError(f"{label} holds no numbers.")
        if table.width > 1:
            raise table.error(0, "it must hold one number.")
        table.reject_ragged_rows()
        files.notes += [f"in {name}, {note}" for note in table.notes]
        values = table.numbers(0, small_unit=not is_vmaf)
        if is_vmaf:
            table.reject_rows((values < 0) | (values > 110), "a VMAF must be from 0 to 100.")
        else:
            is_invalid = (values <= 0) | (values % 1 != 0)
            table.reject_rows(is_invalid, "a size must be a whole number above 0.")
        chunks = chunks or len(values)
        if len(values) != chunks:
            counts = f"This file has {len(values)} chunks, and the first {chunks}."
            raise table.error(-1, f"the ladder is uneven. {counts}")
        columns.append(values)
    return np.array(sorted(columns, key=np.mean)).T if columns else None
