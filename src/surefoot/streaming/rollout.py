"""Whole episodes in NumPy and float64, without noise. Every score comes from these."""

from collections.abc import Callable, Sequence

import numpy as np

from surefoot.base.seeds import rng_for
from surefoot.streaming.simulator import ChunkInfo, EpisodeSpec, Player, SimParams, Simulator
from surefoot.streaming.traces import Trace
from surefoot.streaming.video import Video

Controller = Callable[[Player], np.ndarray]
"""Chooses the next level for each of a batch of players."""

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
        results = (rollout(self._simulator, self._params, e, controller) for e in self._episodes)
        return float(np.mean([episode_scores(chunks)["qoe"].mean() for chunks in results]))
