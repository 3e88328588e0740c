"""The player, one chunk a step, after Pensieve's (Mao et al. 2017).

It is written once: NumPy runs it in float64 for scores, and JAX in float32 for training.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from surefoot.base.errors import InputError
from surefoot.core.arrays import namespace
from surefoot.streaming.config import PlayerConfig
from surefoot.streaming.links import Links
from surefoot.streaming.qoe import QoE
from surefoot.streaming.traces import Trace
from surefoot.streaming.video import Video

HISTORY = 10


class Player(NamedTuple):
    """What a player knows when it has to choose a level."""

    buffer: Any
    """Seconds of video."""
    last_level: Any
    chunks_left: Any
    """Counting the one to choose for."""
    chunk_seconds: Any
    download_bytes: Any
    download_seconds: Any
    """Of the last ten chunks, the newest last; 0 where there was none yet."""
    bitrates: Any
    """In Mbit/s, from the lowest level up; 0 for a level that this video lacks."""
    next_sizes: Any
    """In bytes."""
    next_vmaf: Any
    last_vmaf: Any
    """0 for a video without VMAF."""


class World(NamedTuple):
    """The traces, and the videos padded to one shape."""

    links: Links
    sizes: Any
    vmaf: Any
    """By video, chunk and level."""
    bitrates: Any
    chunks: Any
    chunk_seconds: Any

    @classmethod
    def of(cls, traces: Sequence[Trace], videos: Sequence[Video], levels: int = 0) -> Self:
        levels = max(levels, *(video.levels for video in videos))
        chunks = np.array([video.chunks for video in videos])
        sizes, vmaf = np.zeros((2, len(videos), chunks.max(), levels))
        bitrates = np.zeros((len(videos), levels))
        for index, video in enumerate(videos):
            own = index, slice(video.chunks), slice(video.levels)
            sizes[own], vmaf[own] = video.sizes, 0 if video.vmaf is None else video.vmaf
            bitrates[index, : video.levels] = video.bitrates
        seconds = np.array([video.chunk_seconds for video in videos], float)
        return cls(Links.of(traces), sizes, vmaf, bitrates, chunks, seconds)


class Viewing(NamedTuple):
    """The conditions of one playback."""

    trace: Any
    video: Any
    position: Any
    chunk: Any
    """Where in the trace and in the video it starts."""
    bandwidth: Any
    slowness: Any
    """Factors on the trace's rates and on its times."""

    @classmethod
    def plain(cls, traces: np.ndarray) -> Self:
        zeros, ones = np.zeros_like(traces), np.ones(len(traces))
        return cls(traces, zeros, 0 * ones, zeros, ones, ones)


class Playback(NamedTuple):
    position: Any
    buffer: Any
    chunk: Any
    """The next one."""
    level: Any
    download_bytes: Any
    download_seconds: Any


class Chunk(NamedTuple):
    """What became of one. All times are in seconds."""

    level: Any
    bitrate: Any
    size: Any
    delay: Any
    sleep: Any
    buffer: Any
    stall: Any
    qoe: Any


class Simulator:
    def __init__(self, config: PlayerConfig) -> None:
        self.config, self.qoe = config, QoE.of(config)

    def check(self, video: Video) -> None:
        if self.config.qoe == "vmaf" and video.vmaf is None:
            raise InputError(
                f"qoe='vmaf' needs files chunk_vmaf0 and up, which {video.name} lacks."
            )
        if self.config.first_level >= video.levels:
            raise InputError(
                f"first_level={self.config.first_level} must be below the {video.levels} levels of "
                f"{video.name}. Try first_level=0."
            )

    def start(self, world: World, viewing: Viewing, noise: Any = 1.0) -> tuple[Playback, Chunk]:
        """Download the first chunk, whose whole delay is a stall."""
        xp, zero = namespace(viewing.position), 0 * viewing.position
        history = xp.zeros((*np.shape(zero), HISTORY), zero.dtype)
        level = 0 * viewing.chunk + self.config.first_level
        blank = Playback(viewing.position, zero, viewing.chunk, level, history, history)
        return self.step(world, viewing, blank, level, noise)

    def step(
        self, world: World, viewing: Viewing, now: Playback, level: Any, noise: Any = 1.0
    ) -> tuple[Playback, Chunk]:
        """`noise` multiplies the delay. Neither it nor the round trip moves along the trace."""
        xp, config, video = namespace(now.position, level), self.config, viewing.video
        chunk = xp.minimum(now.chunk, world.chunks[video] - 1)
        size = world.sizes[video, chunk, level]
        load = size / (config.payload * viewing.bandwidth * viewing.slowness)
        passed = world.links.seconds_for(viewing.trace, now.position, load)
        delay = xp.maximum((passed * viewing.slowness + config.round_trip) * noise, 1e-9)
        stall = xp.maximum(delay - now.buffer, 0)
        buffer = xp.maximum(now.buffer - delay, 0) + world.chunk_seconds[video]
        sleep = config.sleep_quantum * xp.ceil(
            xp.maximum(buffer - config.buffer_cap, 0) / config.sleep_quantum
        )
        position = (now.position + passed + sleep / viewing.slowness) % world.links.period(
            viewing.trace
        )

        previous = xp.maximum(chunk - 1, viewing.chunk)
        qualities = (
            self._quality(world, video, *at) for at in ((chunk, level), (previous, now.level))
        )
        downloads = (
            xp.concatenate([old[..., 1:], new[..., None]], axis=-1)
            for old, new in ((now.download_bytes, size), (now.download_seconds, delay))
        )
        after = Playback._make([position, buffer - sleep, now.chunk + 1, level, *downloads])
        figures = world.bitrates[video, level], size, delay, sleep, after.buffer, stall
        return after, Chunk(level, *figures, self.qoe(*qualities, stall))  # type: ignore[call-arg]

    def observe(self, world: World, viewing: Viewing, now: Playback) -> Player:
        """After the last chunk, the next sizes are 0."""
        xp, video = namespace(now.position), viewing.video
        left = xp.maximum(world.chunks[video] - now.chunk, 0)
        chunk, more = xp.minimum(now.chunk, world.chunks[video] - 1), (left > 0)[..., None]
        return Player(
            now.buffer,
            now.level,
            left,
            world.chunk_seconds[video],
            now.download_bytes,
            now.download_seconds,
            world.bitrates[video],
            world.sizes[video, chunk] * more,
            world.vmaf[video, chunk] * more,
            world.vmaf[video, world.chunks[video] - left - 1, now.level],
        )

    def _quality(self, world: World, video: Any, chunk: Any, level: Any) -> Any:
        if self.qoe.kind == "vmaf":
            return world.vmaf[video, chunk, level]
        return self.qoe.qualities(world.bitrates, None, namespace(world.bitrates))[video, level]
