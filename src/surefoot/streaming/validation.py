"""Scoring a policy on held-out traces, from the same many starts each time."""

from collections.abc import Sequence

import numpy as np

from surefoot.base.seeds import rng_for
from surefoot.streaming.playing import play, scores
from surefoot.streaming.policy import StreamPolicy
from surefoot.streaming.simulator import Simulator, Viewing, World
from surefoot.streaming.traces import Trace
from surefoot.streaming.video import Video

CHUNKS = 40_000
"""About how many are played, as a few traces from one start would be too noisy to choose by."""


class Validator:
    def __init__(
        self, traces: Sequence[Trace], videos: Sequence[Video], simulator: Simulator
    ) -> None:
        self._simulator, self._world = (
            simulator,
            World.of(traces, [v.first(min(v.chunks, 200)) for v in videos]),
        )
        self._viewings = []
        for index, chunks in enumerate(self._world.chunks):
            rng, count = (
                rng_for(0, "validation starts", index),
                CHUNKS // (chunks * len(videos)) + 1,
            )
            viewing = Viewing.plain(np.resize(rng.permutation(len(traces)), count))
            position = rng.random(count) * self._world.links.period(viewing.trace)
            self._viewings.append(viewing._replace(video=viewing.video + index, position=position))

    def __call__(self, policy: StreamPolicy) -> float:
        played = (play(self._simulator, self._world, each, policy) for each in self._viewings)
        return float(np.mean([scores(chunks)["qoe"].mean() for chunks in played]))
