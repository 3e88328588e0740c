"""MAML's maths for one task: the inner step, and the outer loss that is differentiated through it.

`MAMLLoss` is a pure function of weights and fixed batches (Finn et al. 2017). The ratio form
of the inner loss and the KL penalty are ProMP's (Rothfuss et al. 2019).
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Shaped

from surefoot.core import losses
from surefoot.core.arrays import Array, Scalar
from surefoot.core.compiler import compiled, to_host
from surefoot.core.statistics import masked_mean
from surefoot.meta import baseline
from surefoot.meta.config import MetaConfig
from surefoot.meta.params import Flattener, MetaParams, Normalizers, Vector
from surefoot.meta.sampler import pad_time
from surefoot.ppo.agent import Agent, AgentOutput
from surefoot.ppo.batch import Batch
from surefoot.ppo.update import Hyperparameters, PolicyOutputs, Targets, ppo_loss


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


class MAMLLoss:
    def __init__(self, agent: Agent, config: MetaConfig) -> None:
        self.flattener = flat = Flattener(agent)
        self.config = config
        self.floor = np.where(flat.is_log_std, config.min_log_std, -np.inf).astype(np.float32)
        self._adapts = flat.head() if config.anil else None
        self._has_critic = config.baseline == "critic"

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
        if self._adapts is not None:
            gradient = jnp.where(self._adapts, gradient, 0)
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


class TaskLearner:
    """A `MAMLLoss`, compiled, that takes and returns NumPy arrays. It holds no state."""

    def __init__(self, agent: Agent, config: MetaConfig) -> None:
        self.loss = loss = MAMLLoss(agent, config)
        self.config, self._layout = config, agent.spec.observations
        self._outputs = compiled(loss.outputs)
        self._step = compiled(lambda params, task_batch: loss.step(params, task_batch)[0])
        self._divergence = compiled(loss.divergence)
        self._gradient = compiled(loss.gradient)

    def agent(self, params: MetaParams) -> Agent:
        return self.loss.flattener.agent(params.weights, params.normalizers)

    def prepare(self, params: MetaParams, batch: Batch) -> TaskBatch:
        """Advantages and value targets for a batch that `params` collected."""
        config, valid = self.config, batch.valid
        trajectories = Trajectories(batch.observation, batch.action_mask, batch.action)
        outputs = to_host(self._outputs(params.weights, params.normalizers, trajectories))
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
            if not config.finite_horizon:
                last = unit * self._values_after(params, batch)[ends]
        advantage = baseline.advantages(batch, returns, value, last, config)
        target = ((value + advantage) / unit).astype(np.float32)
        advantage = baseline.standard_advantages(advantage, returns, valid)
        return TaskBatch(
            trajectories, Targets(outputs.log_prob, outputs.value, advantage, target, valid)
        )

    def step(self, params: MetaParams, task_batch: TaskBatch) -> Vector:
        return np.asarray(self._step(params, task_batch))

    def divergence(self, params: MetaParams, weights: Vector, task_batch: TaskBatch) -> float:
        return float(self._divergence(params, weights, task_batch))

    def gradient(
        self, params: MetaParams, task_batches: Sequence[TaskBatch], loss_weights: LossWeights
    ) -> np.ndarray:
        return np.asarray(self._gradient(params, task_batches, loss_weights))

    def _values_after(self, params: MetaParams, batch: Batch) -> np.ndarray:
        """The value of each successor. The episode is run whole, for a recurrent policy."""
        seen = np.concatenate([batch.observation[:1], batch.successor])
        trajectories = Trajectories(seen, None, pad_time(batch.action, len(seen)))
        return np.asarray(self._outputs(params.weights, params.normalizers, trajectories).value)[1:]


def _mean(terms: Sequence[Array]) -> Array:
    return sum(terms[1:], terms[0]) / len(terms) if terms else jnp.zeros(())
