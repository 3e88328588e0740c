"""When hls.js 1 and dash.js 5 give up a download, and for which level."""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from surefoot.core.arrays import Array, namespace

DASH_HOLD = 10.0
"""On its own, dash.js does not switch up for so many seconds after abandoning a download."""
AUDIO_SHARE = 0.3
"""Of the link, until a chunk's audio is in. Their requests overlap only in part."""
_DASH_FIRST_CHECK = 0.6
_CHECKS = np.array([1, 1.4, 2, 2.8, 4, 5.6, 8, 12, 20], np.float32)
"""The players look about ten times a second; the simulator, at these multiples of the first."""


class Progress(NamedTuple):
    """A download of video. The last axis is that of the checks."""

    seconds: Array
    """Since its first byte."""
    loaded: Array
    size: Array
    level: Array
    first_buffer: Array
    """At the request."""
    duration: Array
    round_trip: Array
    bitrates: Array
    """In bytes a second, with a further axis for the levels."""
    is_playing: Array

    @property
    def rate(self) -> Array:
        return self.loaded / self.seconds + 1e-3

    @property
    def buffer(self) -> Array:
        return namespace(self.loaded).maximum(self.first_buffer - self.round_trip - self.seconds, 0)

    def bitrate(self, level: Array) -> Array:
        levels = np.arange(self.bitrates.shape[-1])
        return (self.bitrates * (levels == level[..., None])).sum(axis=-1)


def check_times(client: str | None, duration: Array, xp: ModuleType) -> Array:
    first = duration / 2 if client == "hls.js" else xp.full_like(duration, _DASH_FIRST_CHECK)
    return first[..., None] * _CHECKS


def dash_rule(progress: Progress, with_plug_in: bool) -> tuple[Array, Array]:
    """If it would take 1.8 chunks' time, and a level that fits would end sooner.

    The plug-in raises that time to the buffer at the request.
    """
    xp, rate = namespace(progress.loaded), progress.rate
    fits = (progress.bitrates > 0) & (progress.bitrates <= rate[..., None])
    lower = xp.maximum(fits.sum(axis=-1) - 1, 0)
    lower_size = progress.size * progress.bitrate(lower) / progress.bitrate(progress.level)
    is_slow = progress.size / rate >= xp.maximum(
        1.8 * progress.duration, with_plug_in * progress.first_buffer
    )
    # It looks only when bytes arrive.
    is_watching = progress.loaded > xp.concatenate(
        [0 * rate[..., :1], progress.loaded[..., :-1]], -1
    )
    return is_watching & is_slow & (progress.size - progress.loaded > lower_size), lower


def hls_rule(progress: Progress) -> tuple[Array, Array]:
    """If the buffer would run out first, and a lower level would end sooner."""
    xp, rate, duration = namespace(progress.loaded), progress.rate, progress.duration
    expected = progress.bitrate(progress.level) * duration
    remaining = xp.maximum(expected - progress.loaded, 0) / rate
    in_time = xp.minimum(progress.buffer - progress.round_trip, duration)
    fits = (progress.bitrates > 0) & (progress.bitrates < (rate * in_time / duration)[..., None])
    lower = xp.clip(fits.sum(axis=-1) - 1, 0, xp.maximum(progress.level - 1, 0))
    # It never times the lowest level, and so never abandons the second.
    lower_seconds = progress.round_trip + progress.bitrate(xp.maximum(lower, 1)) * duration / rate
    gives_up = (remaining > progress.buffer) & (
        lower_seconds < xp.minimum(remaining, 10 * duration)
    )
    lower = xp.where(remaining > 2 * lower_seconds, 0, lower)
    return gives_up & (progress.level > 1) & progress.is_playing, lower


def decide(client: str | None, progress: Progress, with_plug_in: bool) -> tuple[Array, Array]:
    """At which checks the download would be given up, and for which level."""
    return hls_rule(progress) if client == "hls.js" else dash_rule(progress, with_plug_in)
