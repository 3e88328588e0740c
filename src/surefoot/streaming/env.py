"""The simulator as a compiled environment, and so as `surefoot/Streaming-v0`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from surefoot.base.checks import require
from surefoot.envs.compiled import CompiledEnv, Outcome
from surefoot.streaming import features
from surefoot.streaming.config import PlayerConfig
from surefoot.streaming.policy import Outlook
from surefoot.streaming.readers.traces import read_traces
from surefoot.streaming.readers.videos import read_video
from surefoot.streaming.simulator import Playback, Simulator, Viewing, World


class Streaming(CompiledEnv):
    """An episode is one playback from its second chunk on, and the reward is the raw QoE.

    Args:
        traces, video: Whatever `read_traces` and `read_video` take.
        observation: "relative" features, or Pensieve's "classic" table.
        random_start: Start anywhere in the trace, rather than at its beginning.
        noise: Each delay is multiplied by a factor within this of 1.
        player: A `PlayerConfig`, or a dict of its settings.
    """

    def __init__(
        self,
        traces: Any = "synthetic",
        video: Any = None,
        observation: str = "relative",
        random_start: bool = True,
        noise: float = 0.1,
        player: Any = None,
    ) -> None:
        known = observation in ("relative", "classic")
        require(known, "observation", observation, "be 'relative' or 'classic'", "relative")
        require(0 <= noise < 1, "noise", noise, "be at least 0 and below 1", 0.1)
        config, video = PlayerConfig.of(player), read_video(video)
        self._simulator, self._classic = Simulator(config), observation == "classic"
        self._simulator.check(video)
        self._outlook = Outlook(
            "classic" if self._classic else "dense", video.levels, video.chunks, config
        )
        self._random_start, self._noise = random_start, noise
        self.params = World.of(read_traces(traces), [video])
        table = 6 + (config.qoe == "vmaf"), max(features.RECENT, video.levels)
        self.observation_space = Box(
            -np.inf, np.inf, table if self._classic else (self._outlook.width,)
        )
        self.action_space = Discrete(video.levels)

    def reset(self, key: Any, params: World) -> tuple[Any, Any]:
        pick, place, wobble = jax.random.split(key, 3)
        trace, zero, one = (
            jax.random.randint(pick, (), 0, len(params.links.first)),
            jnp.int32(0),
            jnp.ones(()),
        )
        position = self._random_start * jax.random.uniform(place) * params.links.period(trace)
        viewing = Viewing(trace, zero, position, zero, one, one)
        now, _ = self._simulator.start(params, viewing, self._factor(wobble))
        seen = self._see(params, viewing, now, jnp.zeros(self.observation_space.shape))
        return (viewing, now, seen), seen

    def step(self, key: Any, state: Any, action: Any, params: World) -> Outcome:
        viewing, now, seen = state
        level = jnp.asarray(action, now.level.dtype)
        now, chunk = self._simulator.step(params, viewing, now, level, self._factor(key))
        seen = self._see(params, viewing, now, seen)
        return Outcome(
            (viewing, now, seen),
            seen,
            chunk.qoe,
            now.chunk >= params.chunks[0],
            info=chunk._asdict(),
        )

    def _factor(self, key: Any) -> Any:
        return 1 + self._noise * jax.random.uniform(key, minval=-1)

    def _see(self, world: World, viewing: Viewing, now: Playback, previous: Any) -> Any:
        cells = self._outlook.features(self._simulator.observe(world, viewing, now), jnp)
        return (
            features.classic_table(previous, cells, self._outlook.levels, jnp)
            if self._classic
            else cells
        )
