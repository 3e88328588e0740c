"""The gradient steps of one update: every epoch and minibatch in one compiled loop."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int

from surefoot.core.optimizers import OptimizerSpec
from surefoot.ppo.agent import Agent
from surefoot.ppo.batch import Batch
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.loss import Dials, Losses, LossSpec, Scores, Targets, ppo_loss


class Descent(NamedTuple):
    weights: Agent
    optimizer: optax.OptState
    seen: Any
    """Minibatches looked at. One that stops the update is among them, but takes no step."""
    stopped: Any
    sums: Array
    """Of each of `Losses` over the minibatches seen."""


def weights_of(agent: Agent) -> Agent:
    """The agent with only what gradients change."""
    bare = replace(agent, moments=None, return_moments=None)  # type: ignore[arg-type]
    weights: Agent = eqx.filter(bare, eqx.is_inexact_array)
    return weights


def shuffle(rng: np.random.Generator, config: PPOConfig, *, sequences: bool) -> np.ndarray:
    """For each gradient step, indices into the flattened rollout: without replacement each epoch.

    With `sequences` a minibatch has shape (time, sequences), each column consecutive steps.
    """
    length = config.sequence_length if sequences else 1
    indices = np.arange(config.rollout_size, dtype=np.uint32).reshape(-1, length, config.num_envs)
    order = rng.permuted(np.tile(indices[:, 0].ravel(), (config.epochs, 1)), axis=1)
    order = order.reshape(-1, config.minibatch_size // length)
    return order[:, None, :] + indices[0, :, :1] if sequences else order


@jax.jit(static_argnames=("spec", "optimizer"))
def descend(
    agent: Agent,
    state: optax.OptState,
    batch: Batch,
    targets: Targets,
    order: Int[Array, "steps *minibatch"],
    dials: Dials,
    *,
    spec: LossSpec,
    optimizer: OptimizerSpec,
) -> Descent:
    transform = optimizer.build()
    samples = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (batch, targets))

    def loss(weights: Agent, batch: Batch, targets: Targets) -> tuple[Array, Losses]:
        trial = eqx.combine(weights, agent)
        if batch.memory is None:
            output = trial(batch.observation, batch.action_mask)
        else:
            output = trial(batch.observation, batch.action_mask, batch.memory[0], batch.ended)
        losses = ppo_loss(Scores.of(output, batch.action), targets, dials, spec)
        return losses.loss, losses

    def step(now: Descent) -> Descent:
        minibatch = jax.tree.map(lambda x: x[order[now.seen]], samples)
        gradient, losses = jax.grad(loss, has_aux=True)(now.weights, *minibatch)
        change, state = transform.update(gradient, now.optimizer, now.weights)
        weights = jax.tree.map(lambda w, c: w + dials.rate_share * c, now.weights, change)
        stop = now.stopped
        if spec.target_kl is not None:
            stop = losses.kl > 1.5 * spec.target_kl
            weights, state = optax.tree.where(stop, (now.weights, now.optimizer), (weights, state))
        return Descent(weights, state, now.seen + 1, stop, now.sums + jnp.stack(losses))

    start = Descent(weights_of(agent), state, jnp.uint32(0), False, jnp.zeros(len(Losses._fields)))
    return jax.lax.while_loop(lambda now: (now.seen < len(order)) & ~now.stopped, step, start)
