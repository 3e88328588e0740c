"""A video player that downloads one chunk a step, after Pensieve's simulator (Mao et al. 2017).

It is written once: NumPy runs it in float64 for scores, and JAX in float32 for training.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Integer

from surefoot.base.errors import InputError
from surefoot.core.arrays import Array, namespace
from surefoot.streaming.config import PlayerConfig
from surefoot.streaming.traces import Trace
from surefoot.streaming.video import Video

HISTORY = 10
"""The number of past downloads that a controller observes."""
_STALL_WEIGHTS = {"linear": 4.3, "log": 2.66, "vmaf": 28.79591348}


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
    """In bytes."""
    next_vmaf: Float[Array, "*batch levels"]
    last_vmaf: Float[Array, "*batch"]
    """Both are 0 for a video without VMAF."""


Controller = Callable[[Player], np.ndarray]
"""Chooses the next level for each of a batch of players."""


class PackedTraces(NamedTuple):
    """Traces laid end to end in flat arrays, without padding."""

    times: Float[Array, " rows"]
    cumulative_bytes: Float[Array, " rows"]
    """Bytes delivered since the start of the row's trace."""
    rates: Float[Array, " rows"]
    """Bytes a second from this row to the next."""
    first_row: Integer[Array, " traces"]
    last_row: Integer[Array, " traces"]
    strides: Integer[Array, " bits"]
    """Falling powers of two, for bisection. As an array, their number is known when compiling."""

    @classmethod
    def of(cls, traces: Sequence[Trace]) -> Self:
        rates = [np.append(trace.rates[1:], 0) * 1e6 / 8 for trace in traces]
        cumulative_bytes = [
            np.append(0, np.cumsum(rate[:-1] * np.diff(trace.times)))
            for trace, rate in zip(traces, rates, strict=True)
        ]
        counts = np.array([len(rate) for rate in rates])
        return cls(
            times=np.concatenate([trace.times for trace in traces]),
            cumulative_bytes=np.concatenate(cumulative_bytes),
            rates=np.concatenate(rates),
            first_row=counts.cumsum() - counts,
            last_row=counts.cumsum() - 1,
            strides=2 ** np.arange(int(counts.max()).bit_length())[::-1],
        )

    @property
    def num_traces(self) -> int:
        return len(self.first_row)

    def duration(self, trace: Array) -> Array:
        return self.times[self.last_row[trace]]

    def download_seconds(self, trace: Array, start: Array, size: Array) -> Array:
        """The time to deliver `size` bytes. One that ends as an outage begins waits that out."""
        xp, last = namespace(self.times, start), self.last_row[trace]
        delivered = self.cumulative_bytes
        row = self._search(self.times, trace, start)
        goal = delivered[row] + (start - self.times[row]) * self.rates[row] + size
        loops, goal = xp.divmod(goal, delivered[last])
        row = self._search(delivered, trace, goal)
        end = self.times[row] + (goal - delivered[row]) / xp.maximum(self.rates[row], 1e-9)
        return xp.maximum(loops * self.times[last] + end - start, 0)

    def _search(self, column: Array, trace: Array, value: Array) -> Array:
        """The row of the last of the trace's intervals that starts at or below `value`."""
        xp = namespace(column, value)
        row, final = self.first_row[trace], self.last_row[trace] - 1
        for power in reversed(range(len(self.strides))):
            further = xp.minimum(row + 2**power, final)
            row = xp.where(column[further] <= value, further, row)
        return row


class SimParams(NamedTuple):
    """The traces, and the videos padded to one shape."""

    traces: PackedTraces
    sizes: Float[Array, "videos chunks levels"]
    vmaf: Float[Array, "videos chunks levels"]
    bitrates: Float[Array, "videos levels"]
    chunks: Integer[Array, " videos"]
    chunk_seconds: Float[Array, " videos"]

    @classmethod
    def of(cls, traces: Sequence[Trace], videos: Sequence[Video], levels: int = 0) -> Self:
        levels = max(levels, *(video.levels for video in videos))
        chunks = np.array([video.chunks for video in videos])
        sizes, vmaf = np.zeros((2, len(videos), chunks.max(), levels))
        bitrates = np.zeros((len(videos), levels))
        for index, video in enumerate(videos):
            bitrates[index, : video.levels] = video.bitrates
            sizes[index, : video.chunks, : video.levels] = video.sizes
            if video.vmaf is not None:
                vmaf[index, : video.chunks, : video.levels] = video.vmaf
        seconds = np.array([video.chunk_seconds for video in videos], float)
        return cls(PackedTraces.of(traces), sizes, vmaf, bitrates, chunks, seconds)


class EpisodeSpec(NamedTuple):
    """The conditions of an episode, which is one playback of a video on a trace."""

    trace: Integer[Array, "*batch"]
    video: Integer[Array, "*batch"]
    start_time: Float[Array, "*batch"]
    first_chunk: Integer[Array, "*batch"]
    rate_scale: Float[Array, "*batch"]
    time_scale: Float[Array, "*batch"]
    """These multiply the trace's rates and its times."""

    @classmethod
    def from_start(cls, trace: Array) -> Self:
        """Episodes of the first video, from its start and that of each unscaled trace."""
        xp = namespace(trace)
        zero, one = xp.zeros_like(trace), xp.ones(trace.shape)
        return cls(
            trace, video=zero, start_time=0 * one, first_chunk=zero, rate_scale=one, time_scale=one
        )


class SimState(NamedTuple):
    trace_time: Float[Array, "*batch"]
    buffer: Float[Array, "*batch"]
    next_chunk: Integer[Array, "*batch"]
    last_level: Integer[Array, "*batch"]
    download_bytes: Float[Array, "*batch history"]
    download_seconds: Float[Array, "*batch history"]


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

    def scores(self) -> dict[str, np.ndarray]:
        """For each episode of a rollout, means over its chunks after the first."""
        return {
            "qoe": np.mean(self.qoe[:, 1:], axis=1),
            "bitrate": np.mean(self.bitrate[:, 1:], axis=1),
            "stall": np.mean(self.stall[:, 1:], axis=1),
            "switching": np.mean(np.abs(np.diff(self.bitrate)), axis=1),
        }


class QoE:
    """Quality of experience, the reward: Pensieve's, or for VMAF Comyco's (Huang et al. 2019)."""

    def __init__(self, config: PlayerConfig) -> None:
        self.kind = config.qoe
        is_vmaf = config.qoe == "vmaf"
        self.quality_weight = 0.8469011 if is_vmaf else 1.0
        self._offset = -2.661618558192494 if is_vmaf else 0.0
        # The penalties for a second of rebuffering, and for a unit of quality gained or lost.
        self.stall_weight = config.stall_weight or _STALL_WEIGHTS[config.qoe]
        self._up_weight = config.switch_weight * (-0.29797156 if is_vmaf else 1.0)
        self._down_weight = config.switch_weight * (1.06099887 if is_vmaf else 1.0)

    def qualities(self, bitrates: Array, vmaf: Array | None, xp: ModuleType) -> Array:
        """The quality of each level. An absent one, whose bitrate is 0, has the lowest or less."""
        if self.kind == "vmaf":
            assert vmaf is not None
            return vmaf
        if self.kind == "log":
            return xp.log(xp.maximum(bitrates / bitrates[..., :1], 1.0))
        return bitrates

    def __call__(self, quality: Array, previous: Array, stall: Array | float) -> Array:
        xp, change = namespace(quality, previous, stall), quality - previous
        up, down = self._up_weight, self._down_weight
        switching = xp.maximum(change, 0) * (up + down) - change * down
        return self.quality_weight * quality + self._offset - switching - self.stall_weight * stall


class Simulator:
    def __init__(self, config: PlayerConfig) -> None:
        self.config = config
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
        """Download the first chunk, whose whole delay counts as rebuffering."""
        xp, buffer = namespace(episode.start_time), 0 * episode.start_time
        history = xp.zeros((*buffer.shape, HISTORY), buffer.dtype)
        level = 0 * episode.first_chunk + self.config.first_level
        state = SimState(episode.start_time, buffer, episode.first_chunk, level, history, history)
        return self.step(params, episode, state, level, noise)

    def step(
        self,
        params: SimParams,
        episode: EpisodeSpec,
        state: SimState,
        level: Array,
        noise: Array | float = 1.0,
    ) -> tuple[SimState, ChunkInfo]:
        """`noise` multiplies the delay. Neither it nor the round trip moves along the trace."""
        xp, config, video = namespace(state.trace_time, level), self.config, episode.video
        chunk = xp.minimum(state.next_chunk, params.chunks[video] - 1)
        size = params.sizes[video, chunk, level]
        trace_bytes = size / (config.payload * episode.rate_scale * episode.time_scale)
        trace_seconds = params.traces.download_seconds(episode.trace, state.trace_time, trace_bytes)
        delay = xp.maximum((trace_seconds * episode.time_scale + config.round_trip) * noise, 1e-9)
        stall = xp.maximum(delay - state.buffer, 0)
        buffer = xp.maximum(state.buffer - delay, 0) + params.chunk_seconds[video]
        excess = xp.maximum(buffer - config.buffer_cap, 0)
        sleep = config.sleep_quantum * xp.ceil(excess / config.sleep_quantum)
        buffer = buffer - sleep
        trace_time = state.trace_time + trace_seconds + sleep / episode.time_scale

        previous_chunk = xp.maximum(chunk - 1, episode.first_chunk)
        quality = self._quality(params, video, chunk, level)
        previous_quality = self._quality(params, video, previous_chunk, state.last_level)
        qoe = self.qoe(quality, previous_quality, stall)
        next_state = SimState(
            trace_time=trace_time % params.traces.duration(episode.trace),
            buffer=buffer,
            next_chunk=state.next_chunk + 1,
            last_level=level,
            download_bytes=_shift_in(state.download_bytes, size),
            download_seconds=_shift_in(state.download_seconds, delay),
        )
        bitrate = params.bitrates[video, level]
        return next_state, ChunkInfo(level, bitrate, size, delay, sleep, buffer, stall, qoe)

    def observe(self, params: SimParams, episode: EpisodeSpec, state: SimState) -> Player:
        """After the last chunk, the next sizes are 0."""
        xp, video = namespace(state.trace_time), episode.video
        chunks = params.chunks[video]
        chunks_left = xp.maximum(chunks - state.next_chunk, 0)
        chunk = xp.minimum(state.next_chunk, chunks - 1)
        has_next = (chunks_left > 0)[..., None]
        return Player(
            buffer=state.buffer,
            last_level=state.last_level,
            chunks_left=chunks_left,
            chunk_seconds=params.chunk_seconds[video],
            download_bytes=state.download_bytes,
            download_seconds=state.download_seconds,
            bitrates=params.bitrates[video],
            next_sizes=params.sizes[video, chunk] * has_next,
            next_vmaf=params.vmaf[video, chunk] * has_next,
            last_vmaf=params.vmaf[video, chunks - chunks_left - 1, state.last_level],
        )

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

    def _quality(self, params: SimParams, video: Array, chunk: Array, level: Array) -> Array:
        if self.qoe.kind == "vmaf":
            return params.vmaf[video, chunk, level]
        return self.qoe.qualities(params.bitrates, None, namespace(params.bitrates))[video, level]


def to_32_bits(array: Array) -> Array:
    """The compiled simulator's precision, which must not depend on JAX's 64-bit mode."""
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int32)


def _shift_in(history: Array, newest: Array) -> Array:
    return namespace(history, newest).concatenate([history[..., 1:], newest[..., None]], axis=-1)
