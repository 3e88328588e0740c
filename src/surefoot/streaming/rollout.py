"""Whole episodes in NumPy and float64, without noise. Every score comes from these."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from surefoot.base.errors import InputError
from surefoot.base.seeds import rng_for
from surefoot.streaming.optimum import best_plan
from surefoot.streaming.simulator import (
    ChunkInfo,
    Controller,
    EpisodeSpec,
    Player,
    SimParams,
    Simulator,
)
from surefoot.streaming.traces import Trace
from surefoot.streaming.video import Video

UserController = Callable[[Player], ArrayLike]
"""Chooses the next level for one player."""

VALIDATION_CHUNKS = 40_000
"""About this many are played, as a few traces from one start would be too noisy to choose by."""
MAX_VALIDATION_LENGTH = 200
"""Validation plays at most this many chunks of a video."""


def rollout(
    simulator: Simulator, params: SimParams, episodes: EpisodeSpec, controller: Controller
) -> ChunkInfo:
    """Every download, by episode and chunk. The episodes must be of one length."""
    state, first = simulator.reset(params, episodes)
    chunks = [first]
    while state.next_chunk[0] < params.chunks[episodes.video[0]]:
        level = controller(simulator.observe(params, episodes, state))
        state, chunk = simulator.step(params, episodes, state, level)
        chunks.append(chunk)
    return ChunkInfo._make(np.stack(field, axis=1) for field in zip(*chunks, strict=True))


def rollout_sequentially(
    simulator: Simulator, params: SimParams, name: str, choose: UserController
) -> ChunkInfo:
    """Finish each trace before the next, since a user's controller may keep state."""

    def controller(batch: Player) -> np.ndarray:
        # It gets plain numbers, and arrays of its own.
        player = Player._make(x[0].item() if x.ndim == 1 else x[0].copy() for x in batch)
        level, levels = choose(player), len(player.bitrates)
        if np.size(level) != 1 or np.ravel(level)[0] not in range(levels):
            raise InputError(
                f"The controller {name} gave {level!r}. A level is from 0 to {levels - 1}."
            )
        return np.ravel(level).astype(int)

    results = [
        rollout(simulator, params, EpisodeSpec.from_start(np.array([trace])), controller)
        for trace in range(params.traces.num_traces)
    ]
    return ChunkInfo._make(np.concatenate(field) for field in zip(*results, strict=True))


def rollout_optimum(simulator: Simulator, params: SimParams) -> ChunkInfo:
    traces = range(params.traces.num_traces)
    plans = np.array([best_plan(simulator, params, trace) for trace in traces])
    episodes = EpisodeSpec.from_start(np.array(traces))
    return rollout(simulator, params, episodes, lambda player: plans[:, -player.chunks_left[0]])


def episode_scores(chunks: ChunkInfo) -> dict[str, np.ndarray]:
    """For each episode, means over its chunks after the first."""
    return {
        "qoe": np.mean(chunks.qoe[:, 1:], axis=1),
        "bitrate": np.mean(chunks.bitrate[:, 1:], axis=1),
        "stall": np.mean(chunks.stall[:, 1:], axis=1),
        "switching": np.mean(np.abs(np.diff(chunks.bitrate)), axis=1),
    }


class Validator:
    """Gives a controller's mean QoE on held-out traces, from the same many starts each time."""

    def __init__(
        self, traces: Sequence[Trace], videos: Sequence[Video], simulator: Simulator
    ) -> None:
        videos = [video.first(min(video.chunks, MAX_VALIDATION_LENGTH)) for video in videos]
        self._simulator = simulator
        self._params = SimParams.of(traces, videos)
        self._episodes: list[EpisodeSpec] = []
        for index, video in enumerate(videos):
            rng = rng_for(0, "validation starts", index)
            count = VALIDATION_CHUNKS // (video.chunks * len(videos)) + 1
            trace = np.resize(rng.permutation(len(traces)), count)
            start_time = rng.random(count) * self._params.traces.duration(trace)
            episodes = EpisodeSpec.from_start(trace)._replace(start_time=start_time)
            self._episodes.append(episodes._replace(video=np.full(count, index)))

    def __call__(self, controller: Controller) -> float:
        results = (
            rollout(self._simulator, self._params, episodes, controller)
            for episodes in self._episodes
        )
        return float(np.mean([episode_scores(chunks)["qoe"].mean() for chunks in results]))
