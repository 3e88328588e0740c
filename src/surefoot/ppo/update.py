"""One PPO update, from a rollout to a better agent."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from surefoot.base.seeds import rng_for
from surefoot.core.advantages import generalized_advantage, running_sum
from surefoot.core.arrays import Array
from surefoot.core.compiler import Compiler
from surefoot.core.optimizers import OptimizerSpec
from surefoot.core.sgd import minibatch_indices
from surefoot.core.statistics import masked_mean, standardize
from surefoot.ppo.agent import Agent
from surefoot.ppo.batch import Batch
from surefoot.ppo.bonus_models import Lesson
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.curiosity import Curiosity, CuriosityState
from surefoot.ppo.loss import Dials, Losses, LossSpec, PolicyOutputs, Targets, review
from surefoot.ppo.numpy_inference import values
from surefoot.ppo.optimize import Models, optimize, score
from surefoot.ppo.tally import EpisodeStats
from surefoot.runs.metrics import Metrics


class Learner(NamedTuple):
    """Everything that an update changes."""

    agent: Agent
    optimizer: optax.OptState
    tally: EpisodeStats
    curiosity: CuriosityState | None


class Updater:
    """A pure function from a learner and a rollout to the next learner, with its compiled parts."""

    def __init__(
        self,
        config: PPOConfig,
        optimizer: OptimizerSpec,
        curiosity: Curiosity | None,
        compiler: Compiler,
    ) -> None:
        self._config, self._optimizer, self._curiosity = config, optimizer, curiosity
        self._spec = LossSpec.of(config)
        self._score = compiler.compiled(score)
        self._optimize = compiler.compiled(optimize, spec=self._spec, optimizer=optimizer)

    def start(self, agent: Agent, seed: int) -> Learner:
        curious = (
            self._curiosity.start(rng_for(seed, "curiosity weights")) if self._curiosity else None
        )
        state = self._optimizer.init(_models(agent, curious).weights())
        return Learner(agent, state, EpisodeStats.empty(self._config.num_envs), curious)

    @np.errstate(all="ignore")  # The caller checks the results, and says what went wrong.
    def __call__(
        self, learner: Learner, batch: Batch, dials: Dials, seed: int, number: int
    ) -> tuple[Learner, Metrics]:
        config, (agent, state, tally, curious) = self._config, learner
        tally, metrics = tally.add(batch)
        reward, lesson = batch.reward, None
        if config.normalize_rewards:
            carry, discounted = running_sum(
                tally.discounted, reward, batch.ended, discount=config.gamma
            )
            tally = tally._replace(discounted=carry)
            agent = replace(
                agent, return_moments=agent.return_moments.update(discounted, batch.valid)
            )
            reward = agent.return_moments.scale(reward)
        reward = config.extrinsic_weight * reward

        if self._curiosity and curious:
            curious, lesson, bonus, scored = self._curiosity.score(curious, batch)
            bonus = dials.curiosity_weight * bonus
            metrics |= scored | {"curiosity_reward": float(masked_mean(bonus, batch.valid))}
            reward = reward + bonus
            if curious.optimizer is not None:
                rng = rng_for(seed, "curiosity minibatches", number)
                curious, learned = self._curiosity.learn(curious, lesson, rng, dials.lr_scale)
                metrics, lesson = metrics | learned, None

        rng = rng_for(seed, "minibatches", number)
        (agent, model), state, learned = self._learn(
            _models(agent, curious), state, batch, reward, lesson, dials, rng
        )
        if curious and model is not None:
            curious = curious._replace(model=model)

        # Only now: the update had to see each observation exactly as the collecting policy did.
        if agent.moments is not None:
            features = agent.spec.observations.vector(batch.observation)
            agent = replace(agent, moments=agent.moments.update(features, batch.valid))
        return Learner(agent, state, tally, curious), metrics | learned

    def _learn(
        self,
        models: Models,
        state: optax.OptState,
        batch: Batch,
        reward: Array,
        lesson: Lesson | None,
        dials: Dials,
        rng: np.random.Generator,
    ) -> tuple[Models, optax.OptState, Metrics]:
        config, decisions = self._config, batch[:4]
        before, memory = _on_host(self._score(models.agent, *decisions))
        next_value = _next_value(models.agent, batch, before.value, memory)
        targets = compute_targets(batch, reward, before, next_value, config)

        length = 0 if batch.memory is None else config.sequence_length
        order = minibatch_indices(
            rng, reward.shape, size=config.minibatch_size, epochs=config.epochs, length=length
        )
        end = self._optimize(models, state, (batch, targets, lesson), order, dials)
        models = models.with_weights(end.weights)

        after = _on_host(self._score(models.agent, *decisions)[0])
        measured = dict(zip((*Losses._fields, "curiosity_loss"), end.means(), strict=False))
        measured |= review(before, after, targets, dials, self._spec)
        metrics: Metrics = {name: float(value) for name, value in measured.items()}
        return (
            models,
            end.optimizer,
            metrics | {"gradient_steps": int(end.seen) - bool(end.stopped)},
        )


def _models(agent: Agent, curious: CuriosityState | None) -> Models:
    return Models(agent, curious.model if curious and curious.optimizer is None else None)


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
    batch: Batch, reward: Array, scores: PolicyOutputs, next_value: Array, config: PPOConfig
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


def _on_host(tree: Any) -> Any:
    return jax.tree.map(np.asarray, tree)
