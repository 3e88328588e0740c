"""One PPO update as a pure function: every epoch and minibatch is in one compiled loop."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int

from surefoot.core.advantages import generalized_advantage
from surefoot.core.optimizers import OptimizerSpec
from surefoot.core.statistics import explained_variance, standardize
from surefoot.ppo.agent import Agent
from surefoot.ppo.batch import Batch
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.loss import Dials, Losses, Scores, Targets, ppo_loss
from surefoot.ppo.tally import Tally


class Learner(NamedTuple):
    """Everything that an update changes."""

    agent: Agent
    optimizer: optax.OptState
    tally: Tally


def create_learner(agent: Agent, optimizer: OptimizerSpec, envs: int) -> Learner:
    state = _initial_state(_weights(agent), optimizer)
    return Learner(agent, state, Tally.empty(envs))


def shuffle(rng: np.random.Generator, config: PPOConfig, *, sequences: bool) -> np.ndarray:
    """For each gradient step, indices into the flattened rollout: without replacement each epoch.

    With `sequences` a minibatch has shape (time, sequences), each column consecutive steps.
    """
    length = config.sequence_length if sequences else 1
    indices = np.arange(config.rollout_size, dtype=np.int32).reshape(-1, length, config.num_envs)
    firsts = indices[:, 0].ravel()
    order = rng.permuted(np.tile(firsts, (config.epochs, 1)), axis=1)
    order = order.reshape(-1, config.minibatch_size // length)
    return order[:, None, :] + indices[0, :, :1] if sequences else order


@jax.jit(static_argnames=("config", "optimizer"))
def update(
    learner: Learner,
    batch: Batch,
    order: Int[Array, "steps *minibatch"],
    dials: Dials,
    *,
    config: PPOConfig,
    optimizer: OptimizerSpec,
) -> tuple[Learner, dict[str, Array]]:
    tally, discounted, metrics = learner.tally.add(batch, config.gamma)
    return_moments, reward = learner.agent.return_moments, batch.reward
    if config.normalize_rewards:
        return_moments = return_moments.merge(discounted, batch.valid)
        reward = return_moments.scale(reward)

    scores, next_value = _score(learner.agent, batch)
    targets = _targets(batch, reward, scores, next_value, config)
    agent, state, means = _descend(learner, batch, targets, order, dials, config, optimizer)

    before = ppo_loss(scores, targets, dials, config)
    after = ppo_loss(_score(agent, batch)[0], targets, dials, config)
    metrics |= means | {
        "explained_variance": explained_variance(scores.value, targets.value_target, batch.valid),
        "policy_loss_change": after.policy_loss - before.policy_loss,
        "value_loss_change": after.value_loss - before.value_loss,
    }
    # Only now: the update had to see each observation exactly as the collecting policy did.
    if agent.moments is not None:
        features = agent.blueprint.observations.vector(batch.observation)
        agent = replace(agent, moments=agent.moments.merge(features, batch.valid))
    return Learner(replace(agent, return_moments=return_moments), state, tally), metrics


def _score(agent: Agent, batch: Batch) -> tuple[Scores, Array]:
    """The agent's view of a whole rollout, and the value of each successor."""

    def score(batch: Batch) -> tuple[Scores, Array]:
        output = agent(batch.observation, batch.action_mask, batch.memory)
        return Scores.of(output, batch.action), agent(batch.successor, None, output.memory).value

    # Images as floats would not fit in memory all at once.
    return jax.lax.map(score, batch) if agent.blueprint.observations.image_parts else score(batch)


def _targets(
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


class _Descent(NamedTuple):
    weights: Agent
    optimizer: optax.OptState
    seen: Any
    """Minibatches looked at; the last takes no step if it stops the update."""
    stopped: Any
    sums: Array


def _descend(
    learner: Learner,
    batch: Batch,
    targets: Targets,
    order: Array,
    dials: Dials,
    config: PPOConfig,
    optimizer: OptimizerSpec,
) -> tuple[Agent, optax.OptState, dict[str, Array]]:
    """A gradient step for each minibatch; returns the means of their losses too."""
    transform = optimizer.build()
    samples = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (batch, targets))

    def loss(weights: Agent, batch: Batch, targets: Targets) -> tuple[Array, Losses]:
        agent = eqx.combine(weights, learner.agent)
        if batch.memory is None:
            output = agent(batch.observation, batch.action_mask)
        else:
            output = agent(batch.observation, batch.action_mask, batch.memory[0], batch.ended)
        losses = ppo_loss(Scores.of(output, batch.action), targets, dials, config)
        return losses.loss, losses

    def step(now: _Descent) -> _Descent:
        minibatch = jax.tree.map(lambda x: x.at[order[now.seen]].get(mode="promise_in_bounds", wrap_negative_indices=False), samples)
        gradient, losses = jax.grad(loss, has_aux=True)(now.weights, *minibatch)
        change, state = transform.update(gradient, now.optimizer, now.weights)
        weights = jax.tree.map(lambda w, c: w + dials.rate_share * c, now.weights, change)
        stop = now.stopped
        if config.target_kl is not None:
            stop = losses.kl > 1.5 * config.target_kl
            weights, state = optax.tree.where(stop, (now.weights, now.optimizer), (weights, state))
        return _Descent(weights, state, now.seen + 1, stop, now.sums + jnp.stack(losses))

    start = _Descent(_weights(learner.agent), learner.optimizer, 0, False, jnp.zeros(len(Losses._fields)))
    end = jax.lax.while_loop(lambda now: (now.seen < len(order)) & ~now.stopped, step, start)
    means = dict(zip(Losses._fields, end.sums / end.seen, strict=True))
    means["gradient_steps"] = end.seen - end.stopped
    return eqx.combine(end.weights, learner.agent), end.optimizer, means


def _weights(agent: Agent) -> Agent:
    """The agent with only what gradients change."""
    weights: Agent = eqx.filter(replace(agent, moments=None, return_moments=None), eqx.is_inexact_array)
    return weights


@jax.jit(static_argnums=1)
def _initial_state(weights: Agent, optimizer: OptimizerSpec) -> optax.OptState:
    return optimizer.build().init(weights)
