"""MAML's maths for one task: the inner step, and the outer loss that is differentiated through it.

`MAMLLoss` is a pure function of weights and fixed batches (Finn et al. 2017). The ratio form
of the inner loss and the KL penalty are ProMP's (Rothfuss et al. 2019).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Shaped

from surefoot.core import losses
from surefoot.core.arrays import Array, Scalar, namespace
from surefoot.core.compiler import for_each
from surefoot.core.statistics import masked_mean
from surefoot.meta import baseline
from surefoot.meta.config import MetaConfig
from surefoot.meta.params import Flattener, MetaParams, Normalizers, Vector
from surefoot.meta.sampler import pad_time
from surefoot.ppo.agent import Agent, AgentOutput
from surefoot.ppo.batch import Batch
from surefoot.ppo.update import Hyperparameters, PolicyOutputs, Targets, ppo_loss

_STATIC = {"static": True}


class Trajectories(NamedTuple):
    """Whole episodes, one a column, padded to one length."""

    observation: Shaped[Array, "time episodes packed"]
    action_mask: Bool[Array, "time episodes options"] | None
    action: Float[Array, "time episodes action"]


class TaskBatch(NamedTuple):
    """One batch, ready to learn from. Its advantages are constants."""

    trajectories: Trajectories
    targets: Targets


class LossWeights(NamedTuple):
    """The settings that move from one iteration to the next."""

    entropy: Scalar
    kl: Scalar


class LossMetrics(NamedTuple):
    loss: Float[Array, ""]
    policy_loss: Float[Array, ""]
    value_loss: Float[Array, ""]
    entropy: Float[Array, ""]
    kl: Float[Array, ""]
    clip_fraction: Float[Array, ""]
    inner_batch_kl: Float[Array, ""]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class LossSettings:
    """What the loss reads of a `MetaConfig`. The numbers are traced."""

    clip: Scalar
    dual_clip: Scalar | None
    value_weight: Scalar
    inner_entropy_weight: Scalar
    inner_max_gradient_norm: Scalar | None
    min_log_std: Scalar
    inner_loss: str = field(metadata=_STATIC)
    baseline: str = field(metadata=_STATIC)
    first_order: bool = field(metadata=_STATIC)
    meta_sgd: bool = field(metadata=_STATIC)
    anil: bool = field(metadata=_STATIC)
    loss_every_step: bool = field(metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MAMLLoss:
    """A pytree, so that runs that differ only in numbers share their compiled code."""

    agent: Agent
    """It gives the shapes. Its own weights are not used."""
    config: LossSettings

    @classmethod
    def of(cls, agent: Agent, config: MetaConfig) -> Self:
        settings = {each.name: getattr(config, each.name) for each in fields(LossSettings)}
        loss = cls(agent, LossSettings(**settings))
        if config.anil:
            loss.flattener.head()  # Refuse a network without one before any work.
        return loss

    @cached_property
    def flattener(self) -> Flattener:
        return Flattener(self.agent)

    @property
    def floor(self) -> Vector:
        least = self.config.min_log_std
        return namespace(least).where(self.flattener.is_log_std, least, -np.inf).astype(np.float32)

    @property
    def _has_critic(self) -> bool:
        return self.config.baseline == "critic"

    def output(
        self, weights: Vector, normalizers: Normalizers, trajectories: Trajectories
    ) -> AgentOutput:
        agent = self.flattener.agent(weights, normalizers)
        time, episodes = trajectories.observation.shape[:2]
        carry = agent.initial_carry(episodes)
        done = None if carry is None else np.zeros((time, episodes), bool)
        return agent(trajectories.observation, trajectories.action_mask, carry, done)

    def outputs(
        self, weights: Vector, normalizers: Normalizers, trajectories: Trajectories
    ) -> PolicyOutputs:
        output = self.output(weights, normalizers, trajectories)
        outputs = PolicyOutputs.of(output, trajectories.action)
        if self._has_critic:
            return outputs
        return outputs._replace(value=jnp.zeros_like(outputs.log_prob))

    def step(self, params: MetaParams, task_batch: TaskBatch) -> tuple[Vector, PolicyOutputs]:
        """The weights after one inner step, and the batch's outputs before it."""

        def loss(weights: Vector) -> tuple[Array, PolicyOutputs]:
            outputs = self.outputs(weights, params.normalizers, task_batch.trajectories)
            return self._inner_loss(outputs, task_batch.targets), outputs

        gradient, outputs = jax.grad(loss, has_aux=True)(params.weights)
        if self.config.first_order:
            gradient = jax.lax.stop_gradient(gradient)
        if self.config.anil:
            gradient = jnp.where(self.flattener.head(), gradient, 0)
        weights = params.weights - params.rates * self._clipped(gradient)
        return jnp.maximum(weights, self.floor), outputs

    def divergence(
        self, params: MetaParams, weights: Vector, task_batch: TaskBatch
    ) -> Float[Array, ""]:
        """The mean KL(before ‖ after) over the batch's observations."""
        before, after = (
            self.output(each, params.normalizers, task_batch.trajectories).distribution
            for each in (params.weights, weights)
        )
        return masked_mean(before.kl(after), task_batch.targets.valid)

    def outer_loss(
        self, params: MetaParams, task_batches: Sequence[TaskBatch], loss_weights: LossWeights
    ) -> LossMetrics:
        """Redo the inner steps from `params`, and evaluate where they lead on the last batch."""
        config, outputs = self.config, []
        for task_batch in task_batches[:-1]:
            weights, output = self.step(params, task_batch)
            params = params._replace(weights=weights)
            outputs.append(output)
        outputs.append(
            self.outputs(params.weights, params.normalizers, task_batches[-1].trajectories)
        )

        hyperparameters = Hyperparameters(
            clip=config.clip,
            dual_clip=config.dual_clip,
            value_weight=0.0,
            entropy_weight=loss_weights.entropy,
        )
        each = [
            ppo_loss(output, task_batch.targets, hyperparameters)
            for output, task_batch in zip(outputs, task_batches, strict=True)
        ]
        trained = each[1:] if config.loss_every_step and len(each) > 1 else each[-1:]
        inner_kl = _mean([one.kl for one in each[:-1]])
        value = _mean([one.value_loss for one in each] if self._has_critic else [])
        total = _mean([one.loss for one in trained])
        total += loss_weights.kl * inner_kl + config.value_weight * value
        last = each[-1]
        return LossMetrics(
            total, last.policy_loss, value, last.entropy, last.kl, last.clip_fraction, inner_kl
        )

    def gradient(
        self, params: MetaParams, task_batches: Sequence[TaskBatch], loss_weights: LossWeights
    ) -> Array:
        """The meta-gradient of the weights, then of any learned rates, then the `LossMetrics`."""

        def loss(weights: Vector, rates: Vector) -> tuple[Array, LossMetrics]:
            learned = params._replace(weights=weights, rates=rates)
            metrics = self.outer_loss(learned, task_batches, loss_weights)
            return metrics.loss, metrics

        with_respect_to = (0, 1) if self.config.meta_sgd else (0,)
        gradient = jax.grad(loss, with_respect_to, has_aux=True)
        gradients, metrics = gradient(params.weights, params.rates)
        return jnp.concatenate([*gradients, jnp.stack(metrics)])

    def _inner_loss(self, outputs: PolicyOutputs, targets: Targets) -> Array:
        config, valid = self.config, targets.valid
        if config.inner_loss == "ratio":
            log_ratio = outputs.log_prob - targets.log_prob
            return losses.policy_loss(log_ratio, targets.advantage, clip=None, valid=valid)
        loss = -masked_mean(outputs.log_prob * targets.advantage, valid)
        if config.inner_loss == "a2c":
            loss -= config.inner_entropy_weight * masked_mean(outputs.entropy, valid)
            if self._has_critic:
                error = losses.value_loss(
                    outputs.value, targets.value, targets.value_target, valid=valid
                )
                loss += config.value_weight * error
        return loss

    def _clipped(self, gradient: Vector) -> Vector:
        """The policy's part and the critic's each on its own, so neither sets the other's step."""
        limit, critic = self.config.inner_max_gradient_norm, self.flattener.is_critic
        if limit is None:
            return gradient

        def scale(squares: Array) -> Array:
            # The maximum comes before the root, whose derivative at 0 is infinite.
            return limit * jax.lax.rsqrt(jnp.maximum(squares.sum(), limit**2))

        squares = gradient**2
        return gradient * jnp.where(critic, scale(squares * critic), scale(squares * ~critic))


_outputs = for_each(MAMLLoss.outputs)
_step = for_each(lambda loss, params, task_batch: loss.step(params, task_batch)[0])
_divergence = for_each(MAMLLoss.divergence)
_gradient = for_each(MAMLLoss.gradient)


class TaskLearner:
    """A `MAMLLoss`, compiled, that takes and returns NumPy arrays. It holds no state.

    Each method takes a row of arguments for each task, and computes several tasks under `vmap`.
    """

    def __init__(self, agent: Agent, config: MetaConfig) -> None:
        self.loss = MAMLLoss.of(agent, config)
        self.config, self._layout = config, agent.spec.observations

    def agent(self, params: MetaParams) -> Agent:
        return self.loss.flattener.agent(params.weights, params.normalizers)

    def prepare(self, *rows: tuple[MetaParams, Batch]) -> list[TaskBatch]:
        """Advantages and value targets for a batch that the weights collected."""
        seen = [Trajectories(b.observation, b.action_mask, b.action) for _, b in rows]
        successors: Sequence[Array | None] = [None] * len(rows)
        if self.config.baseline == "critic" and not self.config.finite_horizon:
            whole = self._outputs(rows, [_with_successors(batch) for _, batch in rows])
            successors = [outputs.value[1:] for outputs in whole]
        each = zip(rows, seen, self._outputs(rows, seen), successors, strict=True)
        return [
            TaskBatch(steps, self._targets(*row, now, after)) for row, steps, now, after in each
        ]

    def step(self, *rows: tuple[MetaParams, TaskBatch]) -> list[Vector]:
        return _step(self.loss, rows)

    def divergence(self, *rows: tuple[MetaParams, Vector, TaskBatch]) -> list[float]:
        return list(map(float, _divergence(self.loss, rows)))

    def gradient(self, *rows: tuple[MetaParams, Sequence[TaskBatch], LossWeights]) -> list[Any]:
        return _gradient(self.loss, rows)

    def _outputs(
        self, rows: Sequence[tuple[MetaParams, Batch]], seen: Sequence[Trajectories]
    ) -> list[PolicyOutputs]:
        pairs = zip(rows, seen, strict=True)
        return _outputs(self.loss, [(p.weights, p.normalizers, steps) for (p, _), steps in pairs])

    def _targets(
        self, params: MetaParams, batch: Batch, outputs: PolicyOutputs, next_value: Array | None
    ) -> Targets:
        config, valid = self.config, batch.valid
        returns, unit = baseline.discounted_returns(batch, config.gamma), 1.0
        ends = valid.sum(axis=0) - 1, np.arange(valid.shape[1])
        value: Array
        last: Array
        if config.baseline == "linear":
            seen, after = map(self._layout.vector, (batch.observation, batch.successor[ends]))
            value, last = baseline.linear_values(batch, returns, seen, after, config)
        else:
            unit = float(params.normalizers.returns.std)
            value, last = unit * outputs.value.astype(float), np.zeros(valid.shape[1])
            if next_value is not None:
                last = unit * next_value[ends]
        advantage = baseline.advantages(batch, returns, value, last, config)
        target = ((value + advantage) / unit).astype(np.float32)
        advantage = baseline.standard_advantages(advantage, returns, valid)
        return Targets(outputs.log_prob, outputs.value, advantage, target, valid)


def _with_successors(batch: Batch) -> Trajectories:
    """The episodes are run whole, for a recurrent policy."""
    seen = np.concatenate([batch.observation[:1], batch.successor])
    return Trajectories(seen, None, pad_time(batch.action, len(seen)))


def _mean(terms: Sequence[Array]) -> Array:
    return sum(terms[1:], terms[0]) / len(terms) if terms else jnp.zeros(())
