"""The episodes that a policy is trained on, and those that it is validated on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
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
from surefoot.streaming.config import PlayerConfig, StreamConfig
from surefoot.streaming.observation import MAX_CAP, ObservationSpec
from surefoot.streaming.policy import StreamPolicy
from surefoot.streaming.simulator import EpisodeSpec, SimParams, SimState, Simulator, to_32_bits
from surefoot.streaming.traces import Trace, bursty_variants
from surefoot.streaming.video import Video

MAX_EPISODE_STEPS = 47
"""A longer video is trained on in windows of this many decisions."""
SYNTHETIC_VIDEOS = 96
DELAY_NOISE = 0.1
"""Each delay is multiplied by a factor within this of 1."""
ABANDONMENT_PENALTY = 0.1
"""Without it, a policy learns to ask for too much and let the player pick the level."""
STEADY_SHARE, BURSTY_SHARE = 0.15, 0.3
"""Of the rescaled traces, these shares are replaced by a constant link, and by a bursty one."""
ENDLESS = 1000
"""So many repeats of a video stand for a live stream."""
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
        self._num_real_videos, self.has_many_ladders = len(videos), len(all_videos) > 1
        self._bitrate_scales = np.array(bitrate_scales)
        self._simulator = Simulator(spec.player.resolved(videos))
        self._steady = len(traces)
        traces = [
            *traces,
            Trace("steady", np.array([0, 100]), np.ones(2)),
            *bursty_variants(traces),
        ]
        self._mean_rates = np.array([trace.mean for trace in traces])
        self._params = SimParams.of(traces, all_videos, spec.levels)
        self._device_params = jax.device_put(jax.tree.map(to_32_bits, self._params))
        self._episode_steps = min(int(self._params.chunks.max()) - 1, MAX_EPISODE_STEPS)
        self._compiled_rollout = compiled(self._rollout)

    def sample(
        self,
        rng: np.random.Generator,
        count: int,
        config: StreamConfig,
        traces: np.ndarray | None = None,
    ) -> EpisodeSpec:
        """Sample `count` episodes, on the `traces` with these indices or else on any."""
        params = self._params

        def with_probability(probability: float) -> np.ndarray:
            return rng.random(count) < probability

        def log_uniform(low: Array, high: Array | float) -> Array:
            return low * (high / low) ** rng.random(count)

        trace = rng.choice(self._steady if traces is None else traces, count)
        real_video = rng.integers(self._num_real_videos, size=count)
        any_video = rng.integers(len(params.chunks), size=count)
        video = np.where(with_probability(0.5), real_video, any_video)
        chunks, bitrates = params.chunks[video], params.bitrates[video]

        # A rescaled trace has a log-uniform mean rate, over the ladder and sometimes beyond it.
        is_rescaled = with_probability(config.rescaled)
        bursty = rng.integers(self._steady + 1, params.traces.num_traces, size=count)
        trace = np.where(is_rescaled & with_probability(BURSTY_SHARE), bursty, trace)
        trace = np.where(is_rescaled & with_probability(STEADY_SHARE), self._steady, trace)
        highest = bitrates.max(axis=1) * np.where(with_probability(0.25), 15, 2.5)
        mean_rate = log_uniform(bitrates[:, 0] * 2, highest)
        rate_jitter, time_scale = np.exp(config.jitter * rng.standard_normal((2, count)))
        rate_scale = np.where(
            is_rescaled,
            mean_rate / self._mean_rates[trace],
            rate_jitter * self._bitrate_scales[video],
        )

        own_cap = self._spec.player.buffer_cap
        other_cap = log_uniform(np.maximum(1.5 * params.chunk_seconds[video], 1), MAX_CAP)
        is_other = with_probability(config.other_buffers * self._spec.sees_cap)
        cap = np.where(is_other, np.maximum(other_cap, self._spec.player.sleep_quantum), own_cap)

        # Three windows in ten reach the end of the video, which is otherwise rarely seen.
        last_start = np.maximum(chunks - 1 - self._episode_steps, 0)
        first_chunk = np.where(with_probability(0.3), last_start, rng.integers(last_start + 1))
        is_midstream = with_probability(config.midstream)
        is_endless = is_midstream & with_probability(0.8)
        first_buffer = np.minimum(cap, MAX_CAP) * np.clip(rng.uniform(-0.3, 1.1, count), 0, 1)
        any_level = rng.integers(np.count_nonzero(bitrates, axis=1))
        is_real_player = self._simulator.config.client != "pensieve"
        return EpisodeSpec.from_start(trace)._replace(
            video=video,
            start_time=rng.random(count) * params.traces.duration(trace),
            first_chunk=np.where(is_endless, rng.integers(chunks), first_chunk),
            rate_scale=rate_scale,
            time_scale=time_scale,
            repeats=np.where(is_endless, ENDLESS, 1),
            first_level=np.where(is_midstream & (first_buffer > 0), any_level, -1),
            first_buffer=first_buffer * is_midstream,
            cap_scale=cap / own_cap,
            stall_scale=np.full(count, config.stall_margin if is_real_player else 1.0),
        )

    def rescale(self, episodes: EpisodeSpec, scales: Mapping[str, float]) -> EpisodeSpec:
        """Multiply some of the episodes' factors. The buffer cap stays at one chunk or more."""
        scaled = episodes._replace(**{k: x * getattr(episodes, k) for k, x in scales.items()})
        player = self._spec.player
        least = np.maximum(self._params.chunk_seconds[episodes.video], player.sleep_quantum)
        least_scale = np.minimum(least / player.buffer_cap, episodes.cap_scale)
        return scaled._replace(cap_scale=np.maximum(scaled.cap_scale, least_scale))

    def collect(
        self, agent: Agent, episodes: EpisodeSpec, group_size: int, rng: np.random.Generator
    ) -> tuple[Batch, Behavior]:
        """Roll out each episode in `group_size` adjacent columns, with the same delay noise.

        The batch has no `successor`, as the behaviour policy's `next_value` stands in for it.
        """
        steps, count = self._episode_steps, len(episodes.trace)
        spread = DELAY_NOISE * np.where(episodes.trace == self._steady, rng.random(count), 1)
        delay_noise = 1 + spread * rng.uniform(-1, 1, (steps + 1, count))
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
        simulator, qoe = self._simulator, self._simulator.qoe
        stall_weight = qoe.stall_weight * episodes.stall_scale
        buffer_cap = simulator.config.buffer_cap * episodes.cap_scale
        mask = params.bitrates[episodes.video] > 0
        end = params.chunks[episodes.video] * episodes.repeats
        qualities = qoe.qualities(params.bitrates, jnp.full_like(params.bitrates, 100), jnp)
        top_rewards = qoe.quality_weight * qualities.max(axis=1)
        # Cheap rebuffering counts for longer, or the top level would be worth any amount of it.
        stall_scale = jnp.maximum(top_rewards[episodes.video] / stall_weight, 1)
        max_stall = self._max_rebuffer_s * stall_scale

        def observe(state: SimState) -> Array:
            return self._spec.features(simulator.observe(params, episodes, state), jnp, buffer_cap)

        def step(state: SimState, noise: tuple[Array, Array]) -> tuple[SimState, PyTree]:
            delay_factor, gumbel = noise
            observation = observe(state)
            output = agent(observation, mask)
            action = output.distribution.sample(gumbel)
            level = action[:, 0].astype(jnp.int32)
            next_state, chunk = simulator.step(params, episodes, state, level, delay_factor)
            excess_penalty = stall_weight * jnp.maximum(chunk.stall - max_stall, 0)
            reward = (chunk.qoe + excess_penalty) / top_rewards[episodes.video]
            valid = state.next_chunk < end
            transition = Batch(
                observation=observation,
                action_mask=mask,
                memory=None,
                action=action,
                successor=None,  # type: ignore[arg-type]
                reward=(reward - ABANDONMENT_PENALTY * chunk.abandoned) * valid,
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
    video = video.take(np.arange(video.chunks)[start : start + length])
    variant = replace(
        video,
        durations=None if video.durations is None else video.durations * duration_scale,
        bitrates=bitrates,
        sizes=video.sizes[:, levels] * duration_scale * bitrates / original,
        vmaf=None if video.vmaf is None else video.vmaf[:, levels],
        chunk_seconds=float(np.clip(video.chunk_seconds * duration_scale, 0.01, 600)),
    )
    return variant, bitrate_scale


class Validator:
    """Checks that the videos can be played, and scores a policy on them from fixed starts."""

    def __init__(
        self,
        traces: Sequence[Trace],
        videos: Sequence[Video],
        player: PlayerConfig,
        chunks: int = VALIDATION_CHUNKS,
    ) -> None:
        self._simulator = Simulator(player.resolved(videos))
        for video in videos:
            self._simulator.check(video)
        videos = [video.first(min(video.chunks, MAX_VALIDATION_LENGTH)) for video in videos]
        self._params = SimParams.of(traces, videos)
        self._episodes: list[EpisodeSpec] = []
        for index, video in enumerate(videos):
            rng = rng_for(0, "validation starts", index)
            count = chunks // (video.chunks * len(videos)) + 1
            trace = np.resize(rng.permutation(len(traces)), count)
            start_time = rng.random(count) * self._params.traces.duration(trace)
            episodes = EpisodeSpec.from_start(trace)._replace(start_time=start_time)
            self._episodes.append(episodes._replace(video=np.full(count, index)))

    def __call__(self, policy: StreamPolicy) -> float:
        return float(self.by_trace(policy).mean())

    def by_trace(self, policy: StreamPolicy) -> np.ndarray:
        """The mean QoE on each trace that is played: of very many, only some are."""
        controller = partial(policy, buffer_cap=self._simulator.config.buffer_cap)
        results = (self._simulator.rollout(self._params, e, controller) for e in self._episodes)
        qoe = np.concatenate([chunks.scores()["qoe"] for chunks in results])
        _, trace = np.unique(np.concatenate([e.trace for e in self._episodes]), return_inverse=True)
        return np.bincount(trace, qoe) / np.bincount(trace)
