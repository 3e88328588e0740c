"""A video player that downloads one chunk a step, after Pensieve's simulator (Mao et al. 2017).

As hls.js or dash.js, its round trips take time from the trace too, and it abandons slow downloads.
It is written once: NumPy runs it in float64 for scores, and JAX in float32 for training.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Integer

from surefoot.base.errors import InputError
from surefoot.core.arrays import Array, namespace
from surefoot.streaming import abandonment
from surefoot.streaming.config import PlayerConfig
from surefoot.streaming.packed_traces import PackedTraces
from surefoot.streaming.qoe import QoE
from surefoot.streaming.traces import Trace
from surefoot.streaming.video import Video

HISTORY = 10
"""The number of past downloads that a controller observes."""
BYTES_PER_MEGABIT = 125_000
HLS_REQUEST_DELAY = 0.05
"""The seconds that hls.js spends between a download and the next, on appending it."""
SETUP_REQUESTS = 3
"""A real player's round trips before its first chunk: the manifest, a playlist, an initialisation
segment."""


class Player(NamedTuple):
    """A controller's observation: what a player knows when it has to choose a level."""

    buffer: Float[Array, "*batch"]
    """Seconds of video in the buffer."""
    last_level: Integer[Array, "*batch"]
    chunks_left: Integer[Array, "*batch"]
    """This counts the chunk that a level is being chosen for."""
    chunk_seconds: Float[Array, "*batch"]
    download_bytes: Float[Array, "*batch history"]
    download_seconds: Float[Array, "*batch history"]
    """Both hold the last ten chunks, the newest last, with 0 where there was none yet."""
    bitrates: Float[Array, "*batch levels"]
    """In Mbit/s, from the lowest level up; 0 for a level that this video lacks."""
    next_sizes: Float[Array, "*batch levels"]
    """In bytes. These and the downloads include any audio."""
    next_vmaf: Float[Array, "*batch levels"]
    last_vmaf: Float[Array, "*batch"]
    """Both are 0 for a video without VMAF."""


Controller = Callable[[Player], np.ndarray]
"""Chooses the next level for each of a batch of players."""


class SimParams(NamedTuple):
    """The traces, and the videos padded to one shape."""

    traces: PackedTraces
    sizes: Float[Array, "videos chunks levels"]
    vmaf: Float[Array, "videos chunks levels"]
    bitrates: Float[Array, "videos levels"]
    chunks: Integer[Array, " videos"]
    chunk_seconds: Float[Array, " videos"]
    durations: Float[Array, "videos chunks"]
    audio: Float[Array, " videos"]

    @classmethod
    def of(cls, traces: Sequence[Trace], videos: Sequence[Video], levels: int = 0) -> Self:
        levels = max(levels, *(video.levels for video in videos))
        chunks = np.array([video.chunks for video in videos])
        sizes, vmaf = np.zeros((2, len(videos), chunks.max(), levels))
        bitrates = np.zeros((len(videos), levels))
        seconds = np.array([video.chunk_seconds for video in videos], float)
        durations = np.repeat(seconds[:, None], chunks.max(), axis=1)
        for index, video in enumerate(videos):
            if video.durations is not None:
                durations[index, : video.chunks] = video.durations
            bitrates[index, : video.levels] = video.bitrates
            sizes[index, : video.chunks, : video.levels] = video.sizes
            if video.vmaf is not None:
                vmaf[index, : video.chunks, : video.levels] = video.vmaf
        audio = np.array([video.audio for video in videos], float)
        packed = PackedTraces.of(traces)
        return cls(packed, sizes, vmaf, bitrates, chunks, seconds, durations, audio)


class EpisodeSpec(NamedTuple):
    """The conditions of an episode, which is one playback of a video on a trace."""

    trace: Integer[Array, "*batch"]
    video: Integer[Array, "*batch"]
    start_time: Float[Array, "*batch"]
    first_chunk: Integer[Array, "*batch"]
    rate_scale: Float[Array, "*batch"]
    time_scale: Float[Array, "*batch"]
    """These multiply the trace's rates and its times."""
    repeats: Integer[Array, "*batch"]
    """How many times the video is played, end to end."""
    first_level: Integer[Array, "*batch"]
    """If it is not negative, this replaces the player's."""
    first_buffer: Float[Array, "*batch"]
    cap_scale: Float[Array, "*batch"]
    round_trip_scale: Float[Array, "*batch"]
    stall_scale: Float[Array, "*batch"]
    switch_scale: Float[Array, "*batch"]
    """These multiply the player's buffer cap and round trip, and the QoE's penalties."""

    @classmethod
    def from_start(cls, trace: Array) -> Self:
        """Episodes of the first video, from its start and that of each unscaled trace."""
        xp = namespace(trace)
        zero, one = xp.zeros_like(trace), xp.ones(trace.shape)
        return cls(
            trace,
            video=zero,
            start_time=0 * one,
            first_chunk=zero,
            repeats=zero + 1,
            first_level=zero - 1,
            first_buffer=0 * one,
            **{name: one for name in cls._fields if name.endswith("_scale")},
        )


class SimState(NamedTuple):
    trace_time: Float[Array, "*batch"]
    buffer: Float[Array, "*batch"]
    next_chunk: Integer[Array, "*batch"]
    last_level: Integer[Array, "*batch"]
    download_bytes: Float[Array, "*batch history"]
    download_seconds: Float[Array, "*batch history"]
    hold: Float[Array, "*batch"]
    """The seconds for which dash.js still refuses to switch up, after abandoning a download."""


class Download(NamedTuple):
    level: Array
    """That of the chunk which arrived, and not of one that was abandoned."""
    size: Array
    """All the bytes that arrived, with the audio and what was abandoned."""
    seconds: Array
    trace_seconds: Array
    """How far it moves along the trace."""
    abandoned_after: Array
    """In seconds; 0 if it was not abandoned."""


class ChunkInfo(NamedTuple):
    """The result of one download. All times are in seconds."""

    level: Integer[Array, "*batch"]
    bitrate: Float[Array, "*batch"]
    size: Float[Array, "*batch"]
    delay: Float[Array, "*batch"]
    sleep: Float[Array, "*batch"]
    """The wait after the download, if the buffer was over its cap."""
    buffer: Float[Array, "*batch"]
    stall: Float[Array, "*batch"]
    """The time spent rebuffering."""
    qoe: Float[Array, "*batch"]
    duration: Float[Array, "*batch"]
    """Of the chunk's video."""
    abandoned: Float[Array, "*batch"]
    """1 if a download of a higher level was abandoned first, and otherwise 0."""

    def scores(self) -> dict[str, np.ndarray]:
        """For each episode of a rollout: means over its chunks after the first, and totals."""
        stall = self.stall[:, 1:].sum(axis=1)
        return {
            "qoe": np.mean(self.qoe[:, 1:], axis=1),
            "bitrate": np.mean(self.bitrate[:, 1:], axis=1),
            "stall": np.mean(self.stall[:, 1:], axis=1),
            "switching": np.mean(np.abs(np.diff(self.bitrate)), axis=1),
            "rebuffering_ratio": stall / (stall + self.duration.sum(axis=1)),
            "stalls": np.count_nonzero(self.stall[:, 1:], axis=1),
            "startup": self.stall[:, 0],
        }


class Simulator:
    """`config` is resolved for the videos; what is left unset is as in Pensieve's simulator.

    A controller runs in a real player through the plug-in, which changes when dash.js abandons.
    """

    def __init__(self, config: PlayerConfig, *, with_plug_in: bool = True) -> None:
        self.config, self._with_plug_in = config, with_plug_in
        self._is_pensieve = config.client in (None, "pensieve")
        self.qoe = QoE(config)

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

    def reset(
        self, params: SimParams, episode: EpisodeSpec, noise: Array | float = 1.0
    ) -> tuple[SimState, ChunkInfo]:
        """Download the first chunk. Its stall is the start-up time."""
        xp, config, buffer = namespace(episode.start_time), self.config, episode.first_buffer
        history = xp.zeros((*buffer.shape, HISTORY), buffer.dtype)
        level = xp.where(episode.first_level < 0, config.first_level, episode.first_level)
        state = SimState(
            episode.start_time, buffer, episode.first_chunk, level, history, history, 0 * buffer
        )
        state, chunk = self.step(params, episode, state, level, noise)
        if self._is_pensieve:
            return state, chunk
        setup = SETUP_REQUESTS * config.round_trip * episode.round_trip_scale
        return state, chunk._replace(stall=chunk.stall + setup, delay=chunk.delay + setup)

    def step(
        self,
        params: SimParams,
        episode: EpisodeSpec,
        state: SimState,
        level: Array,
        noise: Array | float = 1.0,
    ) -> tuple[SimState, ChunkInfo]:
        """`noise` multiplies the delay, and does not move along the trace."""
        xp, config, video = namespace(state.trace_time, level), self.config, episode.video
        chunk = _chunk_index(params, episode, state.next_chunk)
        duration = params.durations[video, chunk]
        level = xp.where(state.hold > 0, xp.minimum(level, state.last_level), level)
        download = self._download(params, episode, state, chunk, level)
        level, delay = download.level, xp.maximum(download.seconds * noise, 1e-9)
        stall = xp.maximum(delay - state.buffer, 0)
        buffer = xp.maximum(state.buffer - delay, 0) + duration
        excess = xp.maximum(buffer - config.buffer_cap * episode.cap_scale, 0)
        sleep = config.sleep_quantum * xp.ceil(excess / config.sleep_quantum)
        buffer = buffer - sleep
        trace_time = state.trace_time + download.trace_seconds + sleep / episode.time_scale
        abandoned, hold = xp.sign(download.abandoned_after), state.hold
        if config.client == "dash.js" and not self._with_plug_in:
            hold = xp.where(abandoned > 0, download.abandoned_after + abandonment.DASH_HOLD, hold)

        previous = xp.maximum(state.next_chunk - 1, episode.first_chunk)
        previous_chunk = _chunk_index(params, episode, previous)
        quality = self.quality(params, video, chunk, level)
        previous_quality = self.quality(params, video, previous_chunk, state.last_level)
        qoe = self.qoe(quality, previous_quality, stall * episode.stall_scale, episode.switch_scale)
        next_state = SimState(
            trace_time=trace_time % params.traces.duration(episode.trace),
            buffer=buffer,
            next_chunk=state.next_chunk + 1,
            last_level=level,
            download_bytes=_shift_in(state.download_bytes, download.size),
            download_seconds=_shift_in(state.download_seconds, delay),
            hold=xp.maximum(hold - delay - sleep, 0),
        )
        bitrate, size = params.bitrates[video, level], download.size
        info = ChunkInfo(
            level, bitrate, size, delay, sleep, buffer, stall, qoe, duration, abandoned
        )
        return next_state, info

    def observe(self, params: SimParams, episode: EpisodeSpec, state: SimState) -> Player:
        """After the last chunk, the next sizes are 0."""
        xp, video = namespace(state.trace_time), episode.video
        chunks_left = xp.maximum(params.chunks[video] * episode.repeats - state.next_chunk, 0)
        chunk = _chunk_index(params, episode, state.next_chunk)
        last_chunk = _chunk_index(params, episode, state.next_chunk - 1)
        bitrates = params.bitrates[video]
        is_there = (chunks_left > 0)[..., None] & (bitrates > 0)
        return Player(
            buffer=state.buffer,
            last_level=state.last_level,
            chunks_left=chunks_left,
            chunk_seconds=params.chunk_seconds[video],
            download_bytes=state.download_bytes,
            download_seconds=state.download_seconds,
            bitrates=bitrates,
            next_sizes=self.visible_sizes(params, video, chunk) * is_there,
            next_vmaf=params.vmaf[video, chunk] * is_there,
            last_vmaf=params.vmaf[video, last_chunk, state.last_level],
        )

    def visible_sizes(self, params: SimParams, video: Array, chunk: Array) -> Array:
        """A chunk's bytes at each level with its audio, as far as a controller can know them."""
        if self.config.known_sizes is False:
            seconds = params.chunk_seconds[video]
            sizes = params.bitrates[video] * (BYTES_PER_MEGABIT * seconds)[..., None]
        else:
            seconds, sizes = params.durations[video, chunk], params.sizes[video, chunk]
        return sizes + self.audio_bytes(params, video, seconds)[..., None]

    def audio_bytes(self, params: SimParams, video: Array, seconds: Array) -> Array:
        bitrate = params.audio[video] if self.config.audio is None else self.config.audio
        return bitrate * BYTES_PER_MEGABIT * seconds

    def rollout(
        self, params: SimParams, episodes: EpisodeSpec, controller: Controller
    ) -> ChunkInfo:
        """Every download of episodes of one length, in float64 and without noise, for scores."""
        state, first = self.reset(params, episodes)
        chunks = [first]
        while state.next_chunk[0] < params.chunks[episodes.video[0]]:
            level = controller(self.observe(params, episodes, state))
            state, chunk = self.step(params, episodes, state, level)
            chunks.append(chunk)
        return ChunkInfo._make(np.stack(field, axis=1) for field in zip(*chunks, strict=True))

    def _download(
        self, params: SimParams, episode: EpisodeSpec, state: SimState, chunk: Array, level: Array
    ) -> Download:
        xp, config, traces = namespace(state.trace_time, level), self.config, params.traces
        video, trace, time_scale = episode.video, episode.trace, episode.time_scale
        duration = params.durations[video, chunk]
        video_size, audio = (
            params.sizes[video, chunk, level],
            self.audio_bytes(params, video, duration),
        )
        round_trip = config.round_trip * episode.round_trip_scale
        round_trip += HLS_REQUEST_DELAY * (config.client == "hls.js")
        byte_scale = config.payload * episode.rate_scale * time_scale

        def on_trace(seconds: Array) -> Array:
            return (state.trace_time + seconds / time_scale) % traces.duration(trace)

        def transfer(start: Array, size: Array) -> Array:
            return traces.download_seconds(trace, start, size / byte_scale)

        size, never = video_size + audio, 0 * state.buffer
        if self._is_pensieve:  # Its round trip does not move along the trace.
            moved = transfer(state.trace_time, size)
            return Download(level, size, moved * time_scale + round_trip, moved, never)
        start = on_trace(round_trip)
        flowing = transfer(start, size) * time_scale
        if not config.abandonment:
            return Download(
                level, size, round_trip + flowing, (round_trip + flowing) / time_scale, never
            )

        # The player looks at the download a few times. Audio shares the link until it is in.
        checks = abandonment.check_times(config.client, duration, xp)
        arrived = byte_scale[..., None] * traces.delivered(
            trace[..., None], start[..., None], checks / time_scale[..., None]
        )
        progress = abandonment.Progress(
            seconds=checks,
            loaded=arrived - xp.minimum(abandonment.AUDIO_SHARE * arrived, audio[..., None]),
            size=video_size[..., None],
            level=level[..., None],
            first_buffer=state.buffer[..., None],
            duration=duration[..., None],
            round_trip=round_trip[..., None],
            bitrates=params.bitrates[video][..., None, :] * BYTES_PER_MEGABIT,
            is_playing=(state.download_seconds[..., -1:] > 0),
        )
        gives_up, lower = abandonment.decide(config.client, progress, self._with_plug_in)
        gives_up &= checks < flowing[..., None]
        is_abandoned = gives_up.any(axis=-1)
        is_first = gives_up & (gives_up.cumsum(axis=-1) == 1)
        after, wasted = ((x * is_first).sum(axis=-1) for x in (checks, progress.loaded))
        audio_in = ((arrived - progress.loaded) * is_first).sum(axis=-1)
        level = xp.where(is_abandoned, (lower * is_first).sum(axis=-1).astype(level.dtype), level)
        waited = round_trip + (after + round_trip) * is_abandoned
        rest = params.sizes[video, chunk, level] + audio - audio_in
        seconds = waited + transfer(on_trace(waited), rest) * time_scale
        return Download(level, wasted + audio_in + rest, seconds, seconds / time_scale, after)

    def quality(self, params: SimParams, video: Array, chunk: Array, level: Array) -> Array:
        if self.qoe.kind == "vmaf":
            return params.vmaf[video, chunk, level]
        return self.qoe.qualities(params.bitrates, None, namespace(params.bitrates))[video, level]


def _chunk_index(params: SimParams, episode: EpisodeSpec, number: Array) -> Array:
    """Where the episode's chunk `number` lies in the video. Past the end, it is the last."""
    chunks = params.chunks[episode.video]
    return namespace(number, chunks).minimum(number, chunks * episode.repeats - 1) % chunks


def to_32_bits(array: Array) -> Array:
    """The compiled simulator's precision, which must not depend on JAX's 64-bit mode."""
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int32)


def _shift_in(history: Array, newest: Array) -> Array:
    return namespace(history, newest).concatenate([history[..., 1:], newest[..., None]], axis=-1)
