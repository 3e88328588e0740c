"""The simulator as a JAX environment, which is also registered as `surefoot/Streaming-v0`."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from surefoot.base.checks import require
from surefoot.core.arrays import Array
from surefoot.envs.compiled import CompiledEnv, Outcome
from surefoot.streaming.config import PlayerConfig
from surefoot.streaming.observation import RECENT, ObservationSpec
from surefoot.streaming.readers.traces import TracesLike, read_traces
from surefoot.streaming.readers.videos import VideoLike, read_video
from surefoot.streaming.simulator import EpisodeSpec, SimParams, SimState, Simulator, to_32_bits


class EnvState(NamedTuple):
    episode: EpisodeSpec
    simulator: SimState
    observation: Array
    """Pensieve's table is made from the one before it."""


class Streaming(CompiledEnv):
    """An episode is one playback from its second chunk on, and the reward is the raw QoE.

    Args:
        traces, video: Whatever `read_traces` and `read_video` take.
        observation: "relative" features, or Pensieve's "classic" table.
        random_start: Whether to start anywhere in the trace, rather than at its beginning.
        noise: Each delay is multiplied by a factor within this of 1.
        player: A `PlayerConfig`, or a dict of its settings.
    """

    def __init__(
        self,
        traces: TracesLike = "synthetic",
        video: VideoLike = None,
        observation: Literal["relative", "classic"] = "relative",
        random_start: bool = True,
        noise: float = 0.1,
        player: PlayerConfig | Mapping[str, object] | None = None,
    ) -> None:
        known = observation in ("relative", "classic")
        require(known, "observation", observation, "be 'relative' or 'classic'", "relative")
        require(0 <= noise < 1, "noise", noise, "be at least 0 and below 1", 0.1)
        video = read_video(video)
        config = PlayerConfig.of(player).resolved([video])
        self._simulator = Simulator(config)
        self._simulator.check(video)
        network = "classic" if observation == "classic" else "dense"
        self._spec = ObservationSpec(network, video.levels, video.chunks, config)
        self._random_start = random_start
        self._noise = float(noise)
        self.params = jax.tree.map(to_32_bits, SimParams.of(read_traces(traces), [video]))
        shape: tuple[int, ...] = (self._spec.width,)
        if observation == "classic":
            shape = (7 if config.qoe == "vmaf" else 6, max(RECENT, video.levels))
        self.observation_space = Box(-np.inf, np.inf, shape)
        self.action_space = Discrete(video.levels)

    def reset(self, key: jax.Array, params: SimParams) -> tuple[EnvState, Array]:
        trace_key, start_key, noise_key = jax.random.split(key, 3)
        trace = jax.random.randint(trace_key, (), 0, params.traces.num_traces, jnp.int32)
        episode = jax.tree.map(to_32_bits, EpisodeSpec.from_start(trace))
        if self._random_start:
            fraction = jax.random.uniform(start_key, dtype=jnp.float32)
            episode = episode._replace(start_time=fraction * params.traces.duration(trace))
        state, _ = self._simulator.reset(params, episode, self._delay_noise(noise_key))
        blank = jnp.zeros(self.observation_space.shape, jnp.float32)
        observation = self._observe(params, episode, state, blank)
        return EnvState(episode, state, observation), observation

    def step(self, key: jax.Array, state: EnvState, action: Array, params: SimParams) -> Outcome:
        episode, before, previous_observation = state
        level = jnp.asarray(action, jnp.int32)
        after, chunk = self._simulator.step(params, episode, before, level, self._delay_noise(key))
        observation = self._observe(params, episode, after, previous_observation)
        return Outcome(
            state=EnvState(episode, after, observation),
            observation=observation,
            reward=chunk.qoe,
            terminated=after.next_chunk >= params.chunks[0],
            info=chunk._asdict(),
        )

    def _delay_noise(self, key: jax.Array) -> Array:
        return 1 + self._noise * jax.random.uniform(key, dtype=jnp.float32, minval=-1)

    def _observe(
        self, params: SimParams, episode: EpisodeSpec, state: SimState, previous: Array
    ) -> Array:
        features = self._spec.features(self._simulator.observe(params, episode, state), jnp)
        if self._spec.network != "classic":
            return features
        # In Pensieve's table each row rotates left, and then the newest values are written.
        quality, buffer, chunks_left = features[:3]
        throughput, delay = features[2 + RECENT], features[2 + 2 * RECENT]
        sizes_and_vmaf = features[3 + 2 * RECENT :].reshape(-1, self._spec.levels)
        table = jnp.roll(previous, -1, axis=-1)
        table = table.at[:4, -1].set(jnp.stack([quality, buffer, throughput, delay]))
        table = table.at[5, -1].set(chunks_left)
        return table.at[4::2, : self._spec.levels].set(sizes_and_vmaf)
