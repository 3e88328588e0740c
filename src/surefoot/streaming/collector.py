"""Collecting training episodes in compiled code: many at once, in float32, with noisy delays."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from surefoot.core.arrays import Array, PyTree
from surefoot.core.compiler import compiled, to_host
from surefoot.ppo.agent import Agent
from surefoot.ppo.batch import Batch
from surefoot.ppo.update import Behavior
from surefoot.streaming.episode_sampler import EpisodeSampler
from surefoot.streaming.observation import ObservationSpec
from surefoot.streaming.simulator import EpisodeSpec, SimParams, SimState, Simulator, to_32_bits

DELAY_NOISE = 0.1
"""Each delay is multiplied by a factor within this of 1."""


class RolloutCollector:
    """Rewards are the QoE over the top quality, with rebuffering clipped at `max_rebuffer_s`."""

    def __init__(
        self, sampler: EpisodeSampler, spec: ObservationSpec, max_rebuffer_s: float
    ) -> None:
        self.sampler = sampler
        self._spec = spec
        self._max_rebuffer_s = max_rebuffer_s
        self._simulator = Simulator(spec.player)
        self._params = jax.device_put(jax.tree.map(to_32_bits, sampler.params))
        self._compiled_rollout = compiled(self._rollout)

    def collect(
        self, agent: Agent, episodes: EpisodeSpec, group_size: int, rng: np.random.Generator
    ) -> tuple[Batch, Behavior]:
        """Roll out each episode in `group_size` adjacent columns, with the same delay noise.

        The batch has no `successor`, as the behaviour policy's `next_value` stands in for it.
        """
        steps, count = self.sampler.episode_steps, len(episodes.trace)
        delay_noise = rng.uniform(1 - DELAY_NOISE, 1 + DELAY_NOISE, (steps + 1, count))
        episodes, delay_noise = jax.tree.map(
            lambda x: to_32_bits(np.repeat(x, group_size, axis=-1)), (episodes, delay_noise)
        )
        action_noise = agent.spec.actions.draw_noise(rng, (steps, group_size * count))
        result = self._compiled_rollout(agent, self._params, episodes, delay_noise, action_noise)
        return to_host(result)

    def _rollout(
        self,
        agent: Agent,
        params: SimParams,
        episodes: EpisodeSpec,
        delay_noise: Float[Array, "chunks episodes"],
        action_noise: Float[Array, "chunks-1 episodes levels"],
    ) -> tuple[Batch, Behavior]:
        simulator, qoe = self._simulator, self._simulator.qoe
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
