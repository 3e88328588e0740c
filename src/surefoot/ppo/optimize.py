"""The compiled parts of an update: scoring a rollout, and all of its gradient steps."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import optax

from surefoot.core.arrays import Array
from surefoot.core.networks import ActorCritic
from surefoot.core.optimizers import OptimizerSpec
from surefoot.core.sgd import SGDState, minibatch_sgd
from surefoot.ppo.agent import Agent
from surefoot.ppo.batch import Batch
from surefoot.ppo.bonus_models import BonusModel, Lesson, model_loss
from surefoot.ppo.loss import Dials, Losses, LossSpec, PolicyOutputs, Targets, ppo_loss


class Models(NamedTuple):
    """What one optimiser trains."""

    agent: Agent
    curiosity: BonusModel | None
    """Only where curiosity shares the policy's optimiser."""

    def weights(self) -> "Models":
        """The same, with only what gradients change."""
        bare = replace(self.agent, moments=None, return_moments=None)  # type: ignore[arg-type]
        weights: Models = eqx.filter(self._replace(agent=bare), eqx.is_inexact_array)
        return weights

    def with_weights(self, weights: "Models") -> "Models":
        if isinstance(self.agent.network, ActorCritic) and self.curiosity is None:
            # It holds nothing but weights, so there is no need to walk through it.
            agent = replace(
                self.agent, network=weights.agent.network, log_std=weights.agent.log_std
            )
            return Models(agent, None)
        combined: Models = eqx.combine(weights, self)
        return combined


@jax.jit
def score(agent: Agent, *steps: Any) -> tuple[PolicyOutputs, Any]:
    """The agent's view of each (observation, mask, memory, action), and its memory after it."""

    def score_chunk(steps: tuple[Any, ...]) -> tuple[PolicyOutputs, Any]:
        observation, mask, memory, action = steps
        output = agent(observation, mask, memory)
        return PolicyOutputs.of(output, action), output.memory

    # A few rows at a time: hidden layers then stay in the cache, and images as floats fit at all.
    length, envs = steps[0].shape[:2]
    most = (64 if agent.spec.observations.image_parts else 512) // envs
    rows = max(n for n in range(1, max(most, 1) + 1) if length % n == 0)
    chunks = jax.tree.map(lambda x: x.reshape(-1, rows * envs, *x.shape[2:]), steps)
    scored = jax.lax.map(score_chunk, chunks)
    return jax.tree.map(lambda x: x.reshape(length, envs, *x.shape[2:]), scored)


@jax.jit(static_argnames=("spec", "optimizer"))
def optimize(
    models: Models,
    state: optax.OptState,
    rollout: tuple[Batch, Targets, Lesson | None],
    order: Array,
    dials: Dials,
    *,
    spec: LossSpec,
    optimizer: OptimizerSpec,
) -> SGDState:
    """The figures are `Losses`, and then the loss of a curiosity model if there is one."""

    def loss(weights: Models, minibatch: Any) -> tuple[tuple[Any, ...], Any]:
        (agent, curiosity), (batch, targets, lesson) = eqx.combine(weights, models), minibatch
        if batch.memory is None:
            output = agent(batch.observation, batch.action_mask)
        else:
            output = agent(batch.observation, batch.action_mask, batch.memory[0], batch.ended)
        losses = ppo_loss(PolicyOutputs.of(output, batch.action), targets, dials, spec)
        stop = None if spec.target_kl is None else losses.kl > 1.5 * spec.target_kl
        if curiosity is None:
            return losses, stop
        error = model_loss(curiosity, lesson)
        return (losses.loss + spec.curiosity_loss_weight * error, *losses[1:], error), stop

    figures = len(Losses._fields) + (models.curiosity is not None)
    start = models.weights(), optimizer.build(), state
    return minibatch_sgd(loss, *start, rollout, order, figures=figures, lr_scale=dials.lr_scale)
