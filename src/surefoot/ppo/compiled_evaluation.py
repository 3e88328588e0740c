"""Evaluating on a compiled environment: all the episodes at once, on the device."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Integer

from surefoot.base.seeds import derive_seed
from surefoot.core.arrays import Array, PyTree
from surefoot.core.compiler import compiled
from surefoot.core.devices import Devices
from surefoot.core.trees import stack, unstack
from surefoot.envs.as_gymnasium import draw_keys
from surefoot.envs.checks import StepChecker
from surefoot.envs.factory import EnvFactory
from surefoot.envs.packed import EnvState, PackedEnv
from surefoot.ppo.agent import Agent, act
from surefoot.ppo.compiled_rollout import where_rows
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.evaluation import Evaluation


class Episodes(NamedTuple):
    """Which episodes to roll out."""

    params: PyTree
    keys: Integer[Array, "episodes words"]
    start: EnvState | None
    """If None, the environment's `reset` gives it."""
    max_steps: Array


class Totals(NamedTuple):
    returns: Float[Array, " episodes"]
    lengths: Integer[Array, " episodes"]
    ended: Bool[Array, " episodes"]
    info: dict[str, Array]
    last: tuple[Array, Array | None, Array, Array]
    """The last step's observation, mask, successor and reward. A fault makes a step the last."""


class CompiledEvaluator:
    """Rolls out the episodes that `run_episodes` would, with `num_envs` environments and `seed`."""

    def __init__(
        self, env: PackedEnv, factory: EnvFactory, config: PPOConfig, num_envs: int, seed: int
    ) -> None:
        self.env, episodes, max_steps = env, config.eval_episodes, config.eval_max_steps
        self._checker = StepChecker(f"{factory.label} in evaluation", env.observations, env.actions)
        rounds = (derive_seed(seed, "evaluation", done) for done in range(0, episodes, num_envs))
        seeds = [derive_seed(each, "environment", i) for each in rounds for i in range(num_envs)]
        del seeds[episodes:]
        keys = np.stack([draw_keys(np.random.default_rng(each), ()) for each in seeds])
        start = _original_starts(env, factory, seeds) if factory.has_jax_port else None
        self.episodes = Episodes(
            env.env.params, keys, start, np.array(min(max_steps, 2**31 - 1), np.int32)
        )

    def result(self, totals: Totals) -> Evaluation:
        steps = (int(totals.lengths.max()) - 1) * len(totals.lengths)
        observation, mask, successor, reward = stack([totals.last])
        self._checker.check_rollout(observation, mask, successor, reward, steps)
        infos = [
            {name: float(values[index]) for name, values in totals.info.items() if ended}
            for index, ended in enumerate(totals.ended)
        ]
        cut = int(np.count_nonzero(~totals.ended))
        return Evaluation(totals.returns.tolist(), totals.lengths.tolist(), infos, cut)


def roll_out(
    evaluators: Sequence[CompiledEvaluator], agents: Agent, devices: Devices
) -> list[Totals]:
    """Each evaluator's episodes, with the stacked `agents`; under `vmap` if there are several."""
    env, one = evaluators[0].env, devices.first
    members = agents, stack([each.episodes for each in evaluators])
    with one.use():
        if len(evaluators) == 1:
            return [jax.device_get(_roll_out_one(env, *one.put(unstack(members)[0])))]
        return unstack(jax.device_get(_roll_out_many(env, *one.put(members))))


def _roll_out(env: PackedEnv, agent: Agent, episodes: Episodes) -> Totals:
    params, keys, start, max_steps = episodes
    count = len(keys)
    if start is None:
        start = jax.vmap(env.reset, (0, None))(keys, params)

    def step(loop: PyTree) -> PyTree:
        time, (observation, mask, state), carry, totals, _ = loop
        rows, carry = act(agent, observation, mask, carry, agent.spec.actions.zero_noise((count,)))
        # The generators are counter-based, so neighbouring keys give independent streams.
        step_keys = keys + (time + 1).astype(keys.dtype)
        after, reward, terminated, truncated, info = jax.vmap(env.step, (0, 0, 0, None))(
            step_keys, state, rows, params
        )
        last = observation, mask, after.observation, reward
        new = Totals(
            totals.returns + reward, totals.lengths + 1, terminated | truncated, info, last
        )
        totals = jax.tree.map(lambda old, new: where_rows(totals.ended, old, new), totals, new)
        return time + 1, after, carry, totals, env.passes_step_checks(*totals.last).all()

    def continues(loop: PyTree) -> Array:
        time, _, _, totals, sound = loop
        return sound & (time < max_steps) & ~totals.ended.all()

    zeros = jnp.zeros(count, jnp.float32)
    last = start.observation, start.action_mask, start.observation, zeros
    info: dict[str, Array] = dict.fromkeys(env.info_keys, zeros)
    totals = Totals(zeros, zeros.astype(jnp.int32), zeros.astype(bool), info, last)
    first = jnp.int32(0), start, agent.initial_carry(count), totals, True
    return jax.lax.while_loop(continues, step, first)[3]


_roll_out_one = compiled(_roll_out)
_roll_out_many = compiled(jax.vmap(_roll_out, (None, 0, 0)))


def _original_starts(env: PackedEnv, factory: EnvFactory, seeds: list[int]) -> EnvState:
    """Gymnasium's own first states, so that either backend is evaluated on the same episodes."""
    (original,) = factory.make_gymnasium([0])
    like, _ = env.shapes.state
    starts = []
    with contextlib.closing(original):
        for seed in seeds:
            observation = env.observations.pack(original.reset(seed=seed)[0])
            state = np.asarray(original.get_wrapper_attr("state"), like.dtype)
            starts.append(EnvState(observation, None, (state, np.int32(0))))
    return stack(starts)
