"""Baselines that choose levels as hls.js 1 and dash.js 5 do. Each keeps state over one rollout."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from surefoot.core.arrays import Array
from surefoot.streaming.baselines import highest_level_within
from surefoot.streaming.config import PlayerConfig
from surefoot.streaming.simulator import (
    BYTES_PER_MEGABIT,
    HLS_REQUEST_DELAY,
    ChunkInfo,
    EpisodeSpec,
    Player,
    SimParams,
    Simulator,
)

Client = Literal["hls.js", "dash.js"]
PLAYER_RULES: tuple[Client, ...] = ("hls.js", "dash.js")


class ThroughputEstimator:
    """The lower of two moving averages of the video's throughput, weighted by download time."""

    def __init__(self, half_lives: tuple[float, float], round_trip: float) -> None:
        self._half_lives = np.array(half_lives)[:, None]
        self._round_trip = round_trip
        self._sums = self._weights = np.zeros((2, 1))

    def add_last(self, player: Player, audio_bytes: float) -> np.ndarray:
        """The estimate in Mbit/s, after the newest download, which shared the link with audio."""
        seconds = np.maximum(player.download_seconds[:, -1] - self._round_trip, 0.05)
        size = player.download_bytes[:, -1]
        sample = np.maximum(size - audio_bytes, size / 3) / BYTES_PER_MEGABIT / seconds
        kept = 0.5 ** (seconds / self._half_lives)
        self._sums = kept * self._sums + (1 - kept) * sample
        self._weights = kept * self._weights + (1 - kept)
        return (self._sums / self._weights).min(axis=0)

    def forget(self, which: Array) -> None:
        self._sums, self._weights = (np.where(which, 0, x) for x in (self._sums, self._weights))


class HlsRule:
    """The highest level that fits the estimate and arrives before the buffer runs out."""

    def __init__(
        self, config: PlayerConfig, audio: float, factor: float = 0.95, up_factor: float = 0.7
    ) -> None:
        self._round_trip, self._audio = config.round_trip, audio
        self._factors = factor, up_factor
        self._estimator = ThroughputEstimator((3, 9), config.round_trip + HLS_REQUEST_DELAY)
        self._chosen: np.ndarray | None = None

    def __call__(self, player: Player) -> np.ndarray:
        if self._chosen is not None:  # Abandoning a download resets the estimate.
            self._estimator.forget(player.last_level < self._chosen)
        estimate = self._estimator.add_last(player, self._audio)[:, None]
        duration, levels = player.chunk_seconds[:, None], np.arange(player.bitrates.shape[1])
        declared = player.bitrates + self._audio / BYTES_PER_MEGABIT / duration
        is_up = levels > player.last_level[:, None]
        bandwidth = estimate * np.where(is_up, self._factors[1], self._factors[0])
        seconds = self._round_trip + declared * duration / bandwidth
        fits, buffer = declared <= bandwidth, player.buffer[:, None]
        safe = fits & (seconds < buffer)
        tolerable = fits & (seconds < buffer + np.minimum(duration, 4))
        self._chosen = (np.where(safe.any(axis=1)[:, None], safe, tolerable) * levels).max(axis=1)
        return self._chosen


class DashRule:
    """The throughput rule on a short buffer and BOLA on a long one, within two safety rules."""

    def __init__(self, config: PlayerConfig, audio: float) -> None:
        self._cap, self._audio = config.buffer_cap, audio
        # dash.js weighs a sample by one and a half times its seconds.
        self._estimator = ThroughputEstimator((3 / 1.5, 8 / 1.5), config.round_trip)
        self._uses_bola: Any = False
        self._placeholder: Any = np.nan
        self._credit: Any = 0.0
        self._switches: list[tuple[Array, Array]] = []
        self._chosen: np.ndarray | None = None

    def credit(self, seconds: np.ndarray) -> None:
        """BOLA counts a replaced chunk, or a wait, as if it had added to the buffer."""
        self._credit = seconds

    def __call__(self, player: Player) -> np.ndarray:
        # Some of the audio arrives between the video's requests.
        estimate = self._estimator.add_last(player, 0.6 * self._audio)
        buffer, last = player.buffer, player.last_level
        by_throughput = highest_level_within(player, 0.9 * estimate)
        lowest_buffer = buffer - player.chunk_seconds
        self._uses_bola = (buffer >= 12) | (self._uses_bola & (lowest_buffer >= 6))
        level = np.where(self._uses_bola, self._bola(player, by_throughput), by_throughput)
        if self._switches:  # The insufficient-buffer rule leaves the first chunks alone.
            affordable = 0.7 * estimate * buffer / player.chunk_seconds
            level = np.minimum(level, highest_level_within(player, affordable))
        level = np.minimum(level, self._switch_history_limit(player))
        self._switches = [*self._switches[-7:], (last, level < last)]
        self._chosen = level
        return level

    def _bola(self, player: Player, by_throughput: np.ndarray) -> np.ndarray:
        """BOLA-O with a placeholder buffer (Spiteri et al. 2018)."""
        bitrates, buffer, last = player.bitrates[0], player.buffer, player.last_level
        utilities = np.log(bitrates / bitrates[0])
        target = max(self._cap + player.chunk_seconds[0], 10 + 2 * len(bitrates))
        gamma_p = utilities[-1] / (target / 10 - 1)
        values = 10 / gamma_p * (utilities + gamma_p)
        thresholds = np.append(0, -np.diff(values / bitrates) / -np.diff(1 / bitrates))
        margin = 10 / gamma_p

        is_first = np.isnan(self._placeholder) & self._uses_bola
        first = np.maximum(thresholds[by_throughput] + margin - buffer, 0)
        was_abandoned = False if self._chosen is None else last < self._chosen
        most = np.where(was_abandoned, thresholds[last], values[last]) + margin - buffer
        later = np.minimum(0.99 * self._placeholder, np.maximum(most, 0)) + self._credit
        self._placeholder = np.where(is_first, first, later)
        level = np.searchsorted(thresholds, buffer + np.nan_to_num(self._placeholder), "right") - 1
        return np.where(is_first, by_throughput, np.minimum(level, np.maximum(last, by_throughput)))

    def _switch_history_limit(self, player: Player) -> np.ndarray:
        """After a drop within the last eight decisions, it stays below the highest of those."""
        top = np.full(len(player.buffer), player.bitrates.shape[1] - 1)
        if len(self._switches) < 8:
            return top
        origins, drops = np.array(self._switches).transpose(1, 0, 2)
        highest = origins.max(axis=0)
        limit = highest - (drops * (origins == highest)).any(axis=0)
        return np.where(drops.any(axis=0), limit, top)


def play_as(
    client: Client,
    config: PlayerConfig,
    params: SimParams,
    episodes: EpisodeSpec,
    **settings: float,
) -> ChunkInfo:
    """Roll out a player's own rule in that player, whichever one `config` names."""
    simulator = Simulator(replace(config, client=client), with_plug_in=False)
    audio = float(simulator.audio_bytes(params, np.zeros((), int), params.chunk_seconds[0]))
    if client == "hls.js":
        return simulator.rollout(params, episodes, HlsRule(config, audio, **settings))
    return _with_fast_switching(simulator, params, episodes, DashRule(config, audio))


def _with_fast_switching(
    simulator: Simulator, params: SimParams, episodes: EpisodeSpec, rule: DashRule
) -> ChunkInfo:
    """On switching up, dash.js downloads its buffer again, from a chunk and a half ahead.

    The time and the bytes of those downloads count towards the next new chunk.
    """
    state, first = simulator.reset(params, episodes)
    count, rows = int(params.chunks[0]), np.arange(len(episodes.trace))
    starts = np.append(0, params.durations[0].cumsum())
    # The column after the last takes the downloads of episodes that have ended.
    log = ChunkInfo._make(np.pad(field[:, None], [(0, 0), (0, count)]) for field in first)
    next_new = state.next_chunk
    while (next_new < count).any():
        level = rule(simulator.observe(params, episodes, state))
        position = starts[next_new] - state.buffer
        ahead = np.searchsorted(starts, position + 1.5 * params.chunk_seconds[0], "right") - 1
        goes_back = (level > state.last_level) & (state.hold == 0) & (ahead < next_new)
        goes_back &= log.level[rows, np.minimum(ahead, count)] < level
        index = np.minimum(np.where(goes_back, ahead, state.next_chunk), count)
        after, chunk = simulator.step(params, episodes, state._replace(next_chunk=index), level)

        is_new = index >= next_new
        is_in_time = is_new | (position + chunk.delay < starts[index])
        log.level[rows, index] = np.where(is_in_time, chunk.level, log.level[rows, index])
        for name in ("size", "delay", "stall", "abandoned"):
            getattr(log, name)[rows, next_new] += getattr(chunk, name)
        for name in ("sleep", "buffer", "duration"):
            getattr(log, name)[rows, next_new] = getattr(chunk, name)
        # A replacement adds nothing to the buffer, so no wait follows it.
        unslept = (after.trace_time - chunk.sleep) % params.traces.duration(episodes.trace)
        state = after._replace(
            buffer=np.where(is_new, after.buffer, np.maximum(state.buffer - chunk.delay, 0)),
            trace_time=np.where(is_new, after.trace_time, unslept),
        )
        rule.credit(np.where(is_new, chunk.sleep, chunk.duration))
        next_new = np.minimum(next_new + is_new, count)

    log = ChunkInfo._make(field[:, :count] for field in log)
    quality = simulator.quality(params, episodes.video[:, None], np.arange(count), log.level)
    previous = np.concatenate([quality[:, :1], quality[:, :-1]], axis=1)
    return log._replace(
        bitrate=params.bitrates[0, log.level],
        abandoned=np.sign(log.abandoned),
        qoe=simulator.qoe(quality, previous, log.stall),
    )
