"""Dual-clip PPO on whole playbacks, from the core's loss, advantages and descent."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from surefoot.base.errors import NonFiniteError
from surefoot.base.seeds import rng_for
from surefoot.core.advantages import generalized_advantage
from surefoot.core.compiler import Compiler
from surefoot.core.optimizers import OptimizerSpec
from surefoot.core.sgd import minibatch_indices, minibatch_sgd
from surefoot.core.statistics import masked_mean, standardize
from surefoot.core.trees import from_arrays, to_arrays
from surefoot.ppo.agent import Agent
from surefoot.ppo.loss import Dials, Losses, LossSpec, PolicyOutputs, Targets, ppo_loss
from surefoot.ppo.policy import Policy
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.metrics import Metrics
from surefoot.streaming.collector import RolloutCollector, subtract_group_baseline
from surefoot.streaming.config import StreamConfig

FIRST_ENTROPY, LAST_ENTROPY = 0.7, 0.12
"""The entropy's weight is steered so that it falls between these shares of its maximum."""


class State(NamedTuple):
    agent: Agent
    optimizer: Any
    entropy_weight: float
    updates: int
    steps: int


class PPOLearner:
    def __init__(
        self, collector: RolloutCollector, config: StreamConfig, seed: int, compiler: Compiler
    ) -> None:
        self._collector, self._config, self._seed = collector, config, seed
        # Plain returns teach rare outages best; a critic carries over better to unseen ladders.
        usual = 1.0 if collector.sampler.num_real_videos == 1 else 0.9
        self._lambda = usual if config.gae_lambda is None else config.gae_lambda
        self._optimizer = OptimizerSpec(config.learning_rate, 1.0)
        self._spec = LossSpec("off", config.dual_clip, 1.0, None, 0.0, None, 0.0)
        self._descend = compiler.compiled(jax.jit(self._learn))

    def init(self, agent: Agent) -> State:
        return State(agent, self._optimizer.init(agent.network), 0.05, 0, 0)

    def iterate(self, state: State, progress: float) -> tuple[State, Metrics]:
        config, rng = self._config, rng_for(self._seed, "playbacks", state.updates)
        count = config.playbacks // config.group
        episodes = self._collector.sampler.sample(
            rng, count, jitter=config.jitter, rescale_probability=config.rescaled
        )
        batch, scores = self._collector.collect(state.agent, episodes, config.group, rng)

        value, valid = scores.value[:-1], batch.valid
        reward = batch.reward * np.float32(max(1 - config.gamma, 0.02) * 4)  # Values near 1.
        ends = batch.terminated, batch.truncated
        advantage = generalized_advantage(
            reward,
            value,
            scores.value[1:],
            *ends,
            gamma=config.gamma,
            lam=self._lambda,
            valid=valid,
        )
        relative = standardize(subtract_group_baseline(advantage, config.group), valid)
        targets = Targets(scores.log_prob, value, relative, value + advantage, valid)
        order = minibatch_indices(
            rng, valid.shape, size=valid.size // config.minibatches, epochs=config.epochs
        )
        dials = Dials(*np.array([1 - progress, config.clip, state.entropy_weight, 0], np.float32))
        rollout = batch.observation, batch.action_mask, batch.action, targets
        end = self._descend(state.agent, state.optimizer, rollout, order, dials)

        row: Metrics = dict(zip(Losses._fields, end.means().tolist(), strict=True))
        if not math.isfinite(row["loss"]):
            raise NonFiniteError(f"The loss is {row['loss']}. Try a lower learning_rate.")
        most = np.log(batch.action_mask[0].sum(axis=1)).mean()  # type: ignore[index]
        wanted = most * (FIRST_ENTROPY + (LAST_ENTROPY - FIRST_ENTROPY) * progress)
        weight = state.entropy_weight * math.exp(0.1 * np.clip(1 - row["entropy"] / wanted, -1, 1))
        steps = state.steps + int(np.count_nonzero(valid))
        agent = replace(state.agent, network=end.weights)
        new = State(agent, end.optimizer, float(np.clip(weight, 1e-4, 1)), state.updates + 1, steps)
        reward_row = {"reward": float(masked_mean(batch.reward, valid)), "entropy_weight": weight}
        return new, {"step": steps} | reward_row | row

    def policy(self, state: State) -> Policy:
        return Policy(state.agent)

    def to_checkpoint(self, state: State) -> Checkpoint:
        notes = {name: getattr(state, name) for name in ("entropy_weight", "updates", "steps")}
        return Checkpoint(to_arrays(state.optimizer, "optimizer"), notes)

    def restore(self, saved: Checkpoint, policy: Policy) -> State:
        optimizer = from_arrays(self.init(policy.agent).optimizer, saved.arrays, "optimizer")
        return State(policy.agent, optimizer, *map(saved.metadata.get, State._fields[2:]))  # type: ignore[arg-type]

    def _learn(self, agent: Agent, state: Any, rollout: Any, order: Any, dials: Dials) -> Any:
        def loss(network: Any, minibatch: Any) -> Any:
            observation, mask, action, targets = minibatch
            scores = PolicyOutputs.of(replace(agent, network=network)(observation, mask), action)
            return ppo_loss(scores, targets, dials, self._spec), None

        transform, figures = self._optimizer.build(), len(Losses._fields)
        return minibatch_sgd(
            loss,
            agent.network,
            transform,
            state,
            rollout,
            order,
            figures=figures,
            lr_scale=dials.lr_scale,
        )
