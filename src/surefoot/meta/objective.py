"""MAML's maths for one task: the inner step, and the outer loss that is differentiated through it.

Everything here is a pure function of weights and fixed batches (Finn et al. 2017). The ratio form
of the inner loss and the KL penalty are ProMP's (Rothfuss et al. 2019).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from surefoot.core import losses
from surefoot.core.arrays import Array
from surefoot.core.statistics import masked_mean
from surefoot.meta.config import MetaConfig
from surefoot.meta.weights import Flattener, Scales, Start, Vector
from surefoot.ppo.agent import Agent, Output
from surefoot.ppo.loss import Dials, LossSpec, PolicyOutputs, Targets, ppo_loss


class Decisions(NamedTuple):
    """Whole episodes, one a column, padded to one length."""

    observation: Any
    action_mask: Any
    action: Any


class Lesson(NamedTuple):
    """One batch, ready to learn from. Its advantages are constants."""

    decisions: Decisions
    targets: Targets


class Weighting(NamedTuple):
    """The settings that move from one iteration to the next."""

    entropy: Any
    kl: Any


class Figures(NamedTuple):
    loss: Any
    policy_loss: Any
    value_loss: Any
    entropy: Any
    kl: Any
    clip_fraction: Any
    inner_batch_kl: Any


class Objective:
    def __init__(self, agent: Agent, config: MetaConfig) -> None:
        self.flattener = flat = Flattener(agent)
        self.config = config
        self.floor = np.where(flat.is_log_std, config.min_log_std, -np.inf).astype(np.float32)
        self._adapts = flat.head() if config.anil else None
        self._has_critic = config.baseline == "critic"
        self._spec = LossSpec("off", config.dual_clip, 0.0, None, 0.0, None, 0.0)

    def output(self, weights: Vector, scales: Scales, observation: Any, mask: Any) -> Output:
        agent = self.flattener.agent(weights, scales)
        memory = agent.initial_carry(observation.shape[1])
        ended: Any = None if memory is None else np.zeros(observation.shape[:2], bool)
        return agent(observation, mask, memory, ended)

    def scores(self, weights: Vector, scales: Scales, decisions: Decisions) -> PolicyOutputs:
        scores = PolicyOutputs.of(self.output(weights, scales, *decisions[:2]), decisions.action)
        return (
            scores if self._has_critic else scores._replace(value=jnp.zeros_like(scores.log_prob))
        )

    def step(self, start: Start, lesson: Lesson) -> tuple[Vector, PolicyOutputs]:
        """The weights after one inner step, and the lesson's scores before it."""

        def loss(weights: Vector) -> tuple[Array, PolicyOutputs]:
            scores = self.scores(weights, start.scales, lesson.decisions)
            return self._inner_loss(scores, lesson.targets), scores

        gradient, scores = jax.grad(loss, has_aux=True)(start.weights)
        if self.config.first_order:
            gradient = jax.lax.stop_gradient(gradient)
        if self._adapts is not None:
            gradient = jnp.where(self._adapts, gradient, 0)
        weights = start.weights - start.rates * self._clipped(gradient)
        return jnp.maximum(weights, self.floor), scores

    def divergence(self, start: Start, weights: Vector, lesson: Lesson) -> Float[Array, ""]:
        """The mean KL(before ‖ after) over the lesson's observations."""
        before, after = (
            self.output(each, start.scales, *lesson.decisions[:2]).distribution
            for each in (start.weights, weights)
        )
        return masked_mean(before.kl(after), lesson.targets.valid)

    def outer_loss(self, start: Start, lessons: Sequence[Lesson], weighting: Weighting) -> Figures:
        """Redo the inner steps from `start`, and judge where they lead on the last lesson."""
        config, scores = self.config, []
        for lesson in lessons[:-1]:
            weights, scored = self.step(start, lesson)
            start = start._replace(weights=weights)
            scores.append(scored)
        scores.append(self.scores(start.weights, start.scales, lessons[-1].decisions))

        dials = Dials(1.0, config.clip, weighting.entropy, 0.0)
        each = [
            ppo_loss(scored, lesson.targets, dials, self._spec)
            for scored, lesson in zip(scores, lessons, strict=True)
        ]
        judged = each[1:] if config.loss_every_step and len(each) > 1 else each[-1:]
        drift = _mean([one.kl for one in each[:-1]])
        value = _mean([one.value_loss for one in each] if self._has_critic else [])
        total = _mean([one.loss for one in judged])
        total += weighting.kl * drift + config.value_weight * value
        last = each[-1]
        return Figures(
            total, last.policy_loss, value, last.entropy, last.kl, last.clip_fraction, drift
        )

    def gradient(self, start: Start, lessons: Sequence[Lesson], weighting: Weighting) -> Array:
        """The meta-gradient of the weights, then of any learned rates, then the `Figures`."""

        def loss(learned: tuple[Vector, ...]) -> tuple[Array, Figures]:
            figures = self.outer_loss(Start(*learned, *start[len(learned) :]), lessons, weighting)
            return figures.loss, figures

        gradients, figures = jax.grad(loss, has_aux=True)(start[: 1 + self.config.meta_sgd])
        return jnp.concatenate([*gradients, jnp.stack(figures)])

    def _inner_loss(self, scores: PolicyOutputs, targets: Targets) -> Array:
        config, valid = self.config, targets.valid
        if config.inner_loss == "ratio":
            log_ratio = scores.log_prob - targets.log_prob
            return losses.policy_loss(log_ratio, targets.advantage, clip=None, valid=valid)
        loss = -masked_mean(scores.log_prob * targets.advantage, valid)
        if config.inner_loss == "a2c":
            loss -= config.inner_entropy_weight * masked_mean(scores.entropy, valid)
            if self._has_critic:
                error = losses.value_loss(
                    scores.value, targets.value, targets.value_target, valid=valid
                )
                loss += config.value_weight * error
        return loss

    def _clipped(self, gradient: Vector) -> Vector:
        """The policy's part and the critic's each on its own, so neither sets the other's step."""
        limit, critic = self.config.inner_max_gradient_norm, self.flattener.is_critic
        if limit is None:
            return gradient

        def share(squares: Array) -> Array:
            # The maximum comes before the root, whose derivative at 0 is infinite.
            return limit * jax.lax.rsqrt(jnp.maximum(squares.sum(), limit**2))

        squares = gradient**2
        return gradient * jnp.where(critic, share(squares * critic), share(squares * ~critic))


def _mean(terms: Sequence[Any]) -> Any:
    return sum(terms) / len(terms) if terms else jnp.zeros(())
