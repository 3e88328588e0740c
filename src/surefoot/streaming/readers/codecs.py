"""Codec strings (RFC 6381), and the choice among a manifest's ladders."""

from collections.abc import Mapping
from typing import TypeVar

from surefoot.base.errors import InputError

Level = TypeVar("Level")
_VIDEO_NAMES = {
    "h264": ("avc", "avc1", "avc3", "h.264"),
    "hevc": ("hvc", "hvc1", "hev1", "h265", "h.265"),
    "av1": ("av01",),
    "vp9": ("vp09",),
    "vp8": ("vp08",),
    "vvc": ("vvc1", "vvi1", "h266", "h.266"),
    "dolby-vision": ("dvh1", "dvhe", "dva1", "dvav", "dav1"),
}
_VIDEO = {alias: name for name, aliases in _VIDEO_NAMES.items() for alias in (name, *aliases)}
_NOT_VIDEO = (
    *("mp4a", "mp3", "ac-3", "ec-3", "ac-4", "opus", "vorbis", "flac", "alac", "dts", "mha", "mhm"),
    *("iamf", "apac", "mlpa", "ipcm", "wvtt", "stpp"),
)


def _entries(codecs: str) -> list[str]:
    return [part.strip().partition(".")[0] for part in codecs.lower().split(",") if part.strip()]


def video_codec(codecs: str) -> str | None:
    """The usual name of the video codec in a list such as "avc1.64001f,mp4a.40.2"."""
    entries = (entry for entry in _entries(codecs) if not entry.startswith(_NOT_VIDEO))
    return next((_VIDEO.get(entry, entry) for entry in entries), None)


def is_audio_only(codecs: str) -> bool:
    return bool(_entries(codecs)) and video_codec(codecs) is None


def choose_ladder(
    ladders: Mapping[str, list[Level]], codec: str | None, label: str, notes: list[str]
) -> list[Level]:
    """That of `codec`; or the one with the most levels, and H.264's among equals.

    Levels that name no codec are under "". They join the others if those all have the same one.
    """
    ladders = dict(ladders)
    if len(ladders) == 2 and "" in ladders:
        unnamed = ladders.pop("")
        ladders = {name: levels + unnamed for name, levels in ladders.items()}
    listed = ", ".join(f"{name or 'unnamed'} ({len(x)} levels)" for name, x in ladders.items())
    if codec is not None:
        given = str(codec).lower()
        name = _VIDEO.get(given) or video_codec(given) or given
        matches = [name] if name in ladders else [x for x in ladders if x.startswith(f"{name}-")]
        if len(matches) != 1:
            raise InputError(f"{label} has no ladder for codec={codec!r}. It has {listed}.")
        return ladders[matches[0]]
    chosen = max(ladders, key=lambda name: (len(ladders[name]), name == "h264"), default="")
    if len(ladders) > 1:
        notes.append(f"it has ladders for {listed}; {chosen} is used, and --codec picks another")
    return ladders.get(chosen, [])
