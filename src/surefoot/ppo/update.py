"""One PPO update, from a rollout to a better agent."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import optax

from surefoot.core.advantages import generalized_advantage
from surefoot.core.arrays import Array
from surefoot.core.compiler import Compiler
from surefoot.core.optimizers import OptimizerSpec
from surefoot.core.statistics import standardize
from surefoot.ppo.actor import values
from surefoot.ppo.agent import Agent
from surefoot.ppo.batch import Batch
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.descent import descend, shuffle, weights_of
from surefoot.ppo.loss import Dials, Losses, LossSpec, Scores, Targets, review
from surefoot.ppo.tally import Tally
from surefoot.runs.metrics import Row


class Learner(NamedTuple):
    """Everything that an update changes."""

    agent: Agent
    optimizer: optax.OptState
    tally: Tally


class Updater:
    """A pure function from a learner and a rollout to the next learner, with its compiled parts."""

    def __init__(self, config: PPOConfig, optimizer: OptimizerSpec, compiler: Compiler) -> None:
        self._config, self._optimizer, self._spec = config, optimizer, LossSpec.of(config)
        self._score = compiler.compiled(_score)
        self._descend = compiler.compiled(descend, spec=self._spec, optimizer=optimizer)

    def start(self, agent: Agent) -> Learner:
        state = self._optimizer.init(weights_of(agent))
        return Learner(agent, state, Tally.empty(self._config.num_envs))

    @np.errstate(all="ignore")  # The caller checks the results, and says what went wrong.
    def __call__(
        self, learner: Learner, batch: Batch, dials: Dials, rng: np.random.Generator
    ) -> tuple[Learner, Row]:
        config, agent = self._config, learner.agent
        tally, discounted, metrics = learner.tally.add(batch, config.gamma)
        reward = batch.reward
        if config.normalize_rewards:
            agent = replace(
                agent, return_moments=agent.return_moments.merge(discounted, batch.valid)
            )
            reward = agent.return_moments.scale(reward)

        scores, memory = _on_host(self._score(agent, *batch[:4]))
        next_value = _next_value(agent, batch, scores.value, memory)
        targets = compute_targets(batch, reward, scores, next_value, config)
        order = shuffle(rng, config, sequences=batch.memory is not None)
        end = self._descend(agent, learner.optimizer, batch, targets, order, dials)
        agent = eqx.combine(end.weights, agent)

        after = _on_host(self._score(agent, *batch[:4]))[0]
        measured = dict(zip(Losses._fields, np.asarray(end.sums) / int(end.seen), strict=True))
        measured |= review(scores, after, targets, dials, self._spec)
        metrics |= {name: float(value) for name, value in measured.items()}
        metrics["gradient_steps"] = int(end.seen) - bool(end.stopped)

        # Only now: the update had to see each observation exactly as the collecting policy did.
        if agent.moments is not None:
            features = agent.blueprint.observations.vector(batch.observation)
            agent = replace(agent, moments=agent.moments.merge(features, batch.valid))
        return Learner(agent, end.optimizer, tally), metrics


def _next_value(agent: Agent, batch: Batch, value: Array, memory: Any) -> Array:
    """The value of each successor. Most are the next step's observation, and so are known."""
    next_value = np.roll(value, -1, axis=0)
    unknown = np.array(batch.truncated)
    unknown[-1] = True
    where = unknown & ~batch.terminated & batch.valid
    next_value[where] = values(
        agent, batch.successor[where], None if memory is None else memory[where]
    )
    return next_value


def compute_targets(
    batch: Batch, reward: Array, scores: Scores, next_value: Array, config: PPOConfig
) -> Targets:
    def estimate(lam: float) -> Array:
        ends = batch.terminated, batch.truncated
        return generalized_advantage(
            reward, scores.value, next_value, *ends, gamma=config.gamma, lam=lam, valid=batch.valid
        )

    advantage = estimate(config.gae_lambda if config.gae else 1.0)
    value_target = scores.value + (advantage if config.value_target == "gae" else estimate(1.0))
    if config.normalize_advantages == "rollout":
        advantage = standardize(advantage, batch.valid)
    return Targets(scores.log_prob, scores.value, advantage, value_target, batch.valid)


@jax.jit
def _score(agent: Agent, *steps: Any) -> tuple[Scores, Any]:
    """The agent's view of each step of a rollout, and its memory after that step."""

    def score(steps: tuple[Any, ...]) -> tuple[Scores, Any]:
        observation, mask, memory, action = steps
        output = agent(observation, mask, memory)
        return Scores.of(output, action), output.memory

    # A few rows at a time: hidden layers then stay in the cache, and images as floats fit at all.
    length, envs = steps[0].shape[:2]
    most = (64 if agent.blueprint.observations.image_parts else 512) // envs
    rows = max(n for n in range(1, max(most, 1) + 1) if length % n == 0)
    chunks = jax.tree.map(lambda x: x.reshape(-1, rows * envs, *x.shape[2:]), steps)
    scored = jax.lax.map(score, chunks)
    return jax.tree.map(lambda x: x.reshape(length, envs, *x.shape[2:]), scored)


def _on_host(tree: Any) -> Any:
    return jax.tree.map(np.asarray, tree)
