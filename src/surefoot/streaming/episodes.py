"""The episodes that a policy is trained on, and those that it is validated on."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from surefoot.base.seeds import rng_for
from surefoot.core.arrays import Array, PyTree
from surefoot.core.compiler import compiled, to_host
from surefoot.ppo.agent import Agent
from surefoot.ppo.batch import Batch
from surefoot.ppo.update import Behavior
from surefoot.streaming.config import PlayerConfig
from surefoot.streaming.observation import ObservationSpec
from surefoot.streaming.policy import StreamPolicy
from surefoot.streaming.simulator import EpisodeSpec, SimParams, SimState, Simulator, to_32_bits
from surefoot.streaming.traces import Trace
from surefoot.streaming.video import Video

MAX_EPISODE_STEPS = 47
"""A longer video is trained on in windows of this many decisions."""
SYNTHETIC_VIDEOS = 96
DELAY_NOISE = 0.1
"""Each delay is multiplied by a factor within this of 1."""
VALIDATION_CHUNKS = 40_000
"""About this many are played, as a few traces from one start would be too noisy to choose by."""
MAX_VALIDATION_LENGTH = 200
"""Validation plays at most this many chunks of a video."""


class RolloutCollector:
    """Samples training episodes, and plays many at once in compiled code, with noisy delays.

    Rewards are the QoE over the top quality, with rebuffering clipped at `max_rebuffer_s`. With a
    `ladder_rng`, about half of the episodes have synthetic variants of the videos.
    """

    def __init__(
        self,
        traces: Sequence[Trace],
        videos: Sequence[Video],
        spec: ObservationSpec,
        max_rebuffer_s: float,
        ladder_rng: np.random.Generator | None = None,
    ) -> None:
        variants = [(video, 1.0) for video in videos]
        if ladder_rng is not None:
            for video in islice(cycle(videos), SYNTHETIC_VIDEOS):
                variants.append(_synthetic_variant(video, spec.player.first_level, ladder_rng))
        all_videos, bitrate_scales = zip(*variants, strict=True)
        self._spec, self._max_rebuffer_s = spec, max_rebuffer_s
        self._num_real_videos = len(videos)
        self._bitrate_scales = np.array(bitrate_scales)
        self._mean_rates = np.array([trace.mean for trace in traces])
        self._params = SimParams.of(traces, all_videos, spec.levels)
        self._device_params = jax.device_put(jax.tree.map(to_32_bits, self._params))
        self._episode_steps = min(int(self._params.chunks.max()) - 1, MAX_EPISODE_STEPS)
        self._compiled_rollout = compiled(self._rollout)

    def sample(
        self,
        rng: np.random.Generator,
        count: int,
        *,
        jitter: float = 0.0,
        rescale_probability: float = 0.0,
        traces: np.ndarray | None = None,
    ) -> EpisodeSpec:
        """Sample `count` episodes, on the `traces` with these indices or else on any."""
        params = self._params
        trace = rng.choice(params.traces.num_traces if traces is None else traces, count)
        real_video = rng.integers(self._num_real_videos, size=count)
        any_video = rng.integers(len(params.chunks), size=count)
        video = np.where(rng.random(count) < 0.5, real_video, any_video)
        # Three windows in ten reach the end of the video, which is otherwise rarely seen.
        last_start = np.maximum(params.chunks[video] - 1 - self._episode_steps, 0)
        first_chunk = np.where(rng.random(count) < 0.3, last_start, rng.integers(last_start + 1))

        # A rescaled trace has a log-uniform mean rate, over about the range of the ladder.
        low = np.log(params.bitrates[video, 0] * 1.5)
        high = np.log(params.bitrates[video].max(axis=1) * 2)
        mean_rate = np.exp(rng.uniform(np.minimum(low, high), np.maximum(low, high)))
        rate_jitter, time_scale = np.exp(jitter * rng.standard_normal((2, count)))
        rate_scale = np.where(
            rng.random(count) < rescale_probability,
            mean_rate / self._mean_rates[trace],
            rate_jitter * self._bitrate_scales[video],
        )
        start_time = rng.random(count) * params.traces.duration(trace)
        return EpisodeSpec(trace, video, start_time, first_chunk, rate_scale, time_scale)

    def collect(
        self, agent: Agent, episodes: EpisodeSpec, group_size: int, rng: np.random.Generator
    ) -> tuple[Batch, Behavior]:
        """Roll out each episode in `group_size` adjacent columns, with the same delay noise.

        The batch has no `successor`, as the behaviour policy's `next_value` stands in for it.
        """
        steps, count = self._episode_steps, len(episodes.trace)
        delay_noise = rng.uniform(1 - DELAY_NOISE, 1 + DELAY_NOISE, (steps + 1, count))
        episodes, delay_noise = jax.tree.map(
            lambda x: to_32_bits(np.repeat(x, group_size, axis=-1)), (episodes, delay_noise)
        )
        action_noise = agent.spec.actions.draw_noise(rng, (steps, group_size * count))
        params = self._device_params
        return to_host(self._compiled_rollout(agent, params, episodes, delay_noise, action_noise))

    def _rollout(
        self,
        agent: Agent,
        params: SimParams,
        episodes: EpisodeSpec,
        delay_noise: Float[Array, "chunks episodes"],
        action_noise: Float[Array, "chunks-1 episodes levels"],
    ) -> tuple[Batch, Behavior]:
        simulator = Simulator(self._spec.player)
        qoe = simulator.qoe
        mask = params.bitrates[episodes.video] > 0
        end = params.chunks[episodes.video]
        qualities = qoe.qualities(params.bitrates, jnp.full_like(params.bitrates, 100), jnp)
        top_rewards = qoe.quality_weight * qualities.max(axis=1)
        # Cheap rebuffering counts for longer, or the top level would be worth any amount of it.
        stall_scale = jnp.maximum(top_rewards[episodes.video] / qoe.stall_weight, 1)
        max_stall = self._max_rebuffer_s * stall_scale

        def observe(state: SimState) -> Array:
            return self._spec.features(simulator.observe(params, episodes, state), jnp)

        def step(state: SimState, noise: tuple[Array, Array]) -> tuple[SimState, PyTree]:
            delay_factor, gumbel = noise
            observation = observe(state)
            output = agent(observation, mask)
            action = output.distribution.sample(gumbel)
            level = action[:, 0].astype(jnp.int32)
            next_state, chunk = simulator.step(params, episodes, state, level, delay_factor)
            excess_penalty = qoe.stall_weight * jnp.maximum(chunk.stall - max_stall, 0)
            valid = state.next_chunk < end
            transition = Batch(
                observation=observation,
                action_mask=mask,
                memory=None,
                action=action,
                successor=None,  # type: ignore[arg-type]
                reward=(chunk.qoe + excess_penalty) / top_rewards[episodes.video] * valid,
                terminated=next_state.next_chunk == end,
                truncated=jnp.zeros_like(valid),
                valid=valid,
            )
            return next_state, (transition, output.distribution.log_prob(action), output.value)

        first, _ = simulator.reset(params, episodes, delay_noise[0])
        last, (batch, log_prob, value) = jax.lax.scan(step, first, (delay_noise[1:], action_noise))
        truncated = jnp.asarray(batch.truncated).at[-1].set(last.next_chunk < end)
        next_value = jnp.concatenate([value[1:], agent(observe(last), mask).value[None]])
        return batch._replace(truncated=truncated), Behavior(log_prob, value, next_value)


def _synthetic_variant(
    video: Video, first_level: int, rng: np.random.Generator
) -> tuple[Video, float]:
    """A video with other levels and chunk length, and the factor on its top bitrate."""
    count = rng.integers(min(max(4, first_level + 1), video.levels), video.levels + 1)
    levels = np.sort(rng.choice(video.levels, count, replace=False))
    original = video.bitrates[levels]
    bitrate_scale = np.exp(rng.uniform(-0.7, 2.3))
    duration_scale = np.exp(rng.uniform(-0.5, 0.3))
    spacing = rng.uniform(0.7, 1.5)
    bitrates = bitrate_scale * video.bitrates[-1] * (original / original[-1]) ** spacing
    length = 3 * MAX_EPISODE_STEPS
    start = rng.integers(max(video.chunks - length, 0) + 1)
    chunks = slice(start, start + length)
    variant = replace(
        video,
        bitrates=bitrates,
        sizes=video.sizes[chunks, levels] * duration_scale * bitrates / original,
        vmaf=None if video.vmaf is None else video.vmaf[chunks, levels],
        chunk_seconds=float(np.clip(video.chunk_seconds * duration_scale, 0.01, 600)),
    )
    return variant, bitrate_scale


class Validator:
    """Checks that the videos can be played, and gives a policy's mean QoE from fixed starts."""

    def __init__(
        self, traces: Sequence[Trace], videos: Sequence[Video], player: PlayerConfig
    ) -> None:
        self._simulator = Simulator(player)
        for video in videos:
            self._simulator.check(video)
        videos = [video.first(min(video.chunks, MAX_VALIDATION_LENGTH)) for video in videos]
        self._params = SimParams.of(traces, videos)
        self._episodes: list[EpisodeSpec] = []
        for index, video in enumerate(videos):
            rng = rng_for(0, "validation starts", index)
            count = VALIDATION_CHUNKS // (video.chunks * len(videos)) + 1
            trace = np.resize(rng.permutation(len(traces)), count)
            start_time = rng.random(count) * self._params.traces.duration(trace)
            episodes = EpisodeSpec.from_start(trace)._replace(start_time=start_time)
            self._episodes.append(episodes._replace(video=np.full(count, index)))

    def __call__(self, policy: StreamPolicy) -> float:
        results = (self._simulator.rollout(self._params, e, policy) for e in self._episodes)
        return float(np.mean([chunks.scores()["qoe"].mean() for chunks in results]))
