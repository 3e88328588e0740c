"""Curiosity: a bonus for transitions that a learned model finds surprising."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import Float

from surefoot.core.advantages import running_sum
from surefoot.core.arrays import Array
from surefoot.core.compiler import Compiler
from surefoot.core.optimizers import OptimizerSpec
from surefoot.core.sgd import SGDState, minibatch_indices, minibatch_sgd
from surefoot.core.statistics import RunningMeanStd, masked_mean
from surefoot.envs.actions import ActionLayout
from surefoot.envs.observations import ObservationLayout
from surefoot.ppo.batch import Batch
from surefoot.ppo.bonus_models import (
    BonusModel,
    Ensemble,
    Lesson,
    Regressor,
    UserModel,
    apply_model,
    model_loss,
)
from surefoot.ppo.config import PPOConfig
from surefoot.runs.metrics import Metrics

RND_OUTPUTS = 32
THUMBNAIL_SIDE = 12
"""Curiosity sees an image averaged down to at most this many cells a side."""


class CuriosityState(NamedTuple):
    model: BonusModel
    optimizer: optax.OptState
    """None where the policy's optimiser trains the model."""
    frozen: Regressor | None
    """RND's random network, which the model imitates."""
    feature_moments: RunningMeanStd
    change_moments: RunningMeanStd
    sums: Float[Array, " envs"]
    """The discounted sum of each environment's bonuses, which episode ends do not cut."""
    sum_moments: RunningMeanStd


class Curiosity:
    def __init__(
        self,
        config: PPOConfig,
        observations: ObservationLayout,
        actions: ActionLayout,
        policy_optimizer: OptimizerSpec,
        compiler: Compiler,
        user_model: Any = None,
    ) -> None:
        self._config, self._observations, self._actions = config, observations, actions
        self._user_model = user_model
        self._size = self._features(np.zeros((1, observations.size), observations.dtype)).size
        self._scaled = np.ones(self._size, bool)  # All but bits and choices.
        self._scaled[: observations.features] = observations.is_continuous
        self._optimizer = None
        if (rate := config.curiosity_learning_rate) is not None:
            user = policy_optimizer.user if callable(policy_optimizer.user) else None
            self._optimizer = OptimizerSpec(rate, config.max_gradient_norm, user=user)
        self._score = compiler.compiled(_score)
        self._fit = compiler.compiled(
            _fit, weight=config.curiosity_loss_weight, optimizer=self._optimizer
        )

    def start(self, rng: np.random.Generator) -> CuriosityState:
        config, size, frozen = self._config, self._size, None
        actions = self._actions.continuous + self._actions.options
        hidden = config.curiosity_hidden_sizes
        model: BonusModel
        if config.curiosity == "custom":
            model = UserModel.adopt(self._user_model, size, actions, rng)
        elif config.curiosity == "rnd":
            model, frozen = (Regressor.create(rng, [size, *hidden, RND_OUTPUTS]) for _ in range(2))
        elif config.curiosity == "ensemble":
            model = Ensemble.create(rng, [size + actions, *hidden, size], config.ensemble_size)
        else:
            model = Regressor.create(rng, [size + actions, *hidden, size])
        optimizer = self._optimizer and self._optimizer.init(
            eqx.filter(model, eqx.is_inexact_array)
        )
        moments, sums = RunningMeanStd.empty(size), np.zeros(config.num_envs, np.float32)
        return CuriosityState(
            model, optimizer, frozen, moments, moments, sums, RunningMeanStd.empty()
        )

    def score(
        self, state: CuriosityState, batch: Batch
    ) -> tuple[CuriosityState, Lesson, Array, Metrics]:
        """Each step's scaled bonus, from a model that has not yet learned from this rollout."""
        state, lesson = self._lesson(state, batch)
        bonus = np.where(batch.valid, np.asarray(self._score(state.model, lesson)), 0)
        never = np.zeros_like(batch.valid)
        sums, totals = running_sum(state.sums, bonus, never, discount=self._config.gamma)
        state = state._replace(sums=sums, sum_moments=state.sum_moments.update(totals, batch.valid))
        metrics = {"curiosity_bonus": float(masked_mean(bonus, batch.valid))}
        return state, lesson, state.sum_moments.scale(bonus), metrics

    def learn(
        self, state: CuriosityState, lesson: Lesson, rng: np.random.Generator, lr_scale: Any
    ) -> tuple[CuriosityState, Metrics]:
        """Train the model with its own optimiser."""
        size, epochs = self._config.minibatch_size, self._config.curiosity_epochs
        order = minibatch_indices(rng, lesson.valid.shape, size=size, epochs=epochs)
        end = self._fit(state.model, state.optimizer, lesson, order, lr_scale)
        state = state._replace(model=eqx.combine(end.weights, state.model), optimizer=end.optimizer)
        return state, {"curiosity_loss": float(end.means()[1])}

    def _lesson(self, state: CuriosityState, batch: Batch) -> tuple[CuriosityState, Lesson]:
        before, after = self._features(batch.observation), self._features(batch.successor)
        change = after - before
        moments = state.feature_moments.update(after, batch.valid)
        changes = state.change_moments.update(change, batch.valid)
        before, after = (np.where(self._scaled, moments.normalize(x), x) for x in (before, after))
        action = self._actions.as_applied(batch.action)
        arrays: tuple[Array, ...]
        if self._config.curiosity == "custom":
            arrays = before, action, after
        elif state.frozen is not None:
            arrays = after, _imitated(state.frozen, after)
        else:
            change = np.where(self._scaled, changes.normalize(change), change)
            target = change if self._config.curiosity_target == "difference" else after
            arrays = np.concatenate([before, action], axis=-1), target
        return state._replace(feature_moments=moments, change_moments=changes), Lesson(
            arrays, batch.valid
        )

    def _features(self, rows: np.ndarray) -> np.ndarray:
        thumbnails = map(_thumbnail, self._observations.images(rows))
        return np.concatenate([self._observations.vector(rows), *thumbnails], axis=-1)


def _thumbnail(image: np.ndarray) -> np.ndarray:
    """Block sums, flattened. Normalisation makes their scale irrelevant."""
    for axis in (-3, -2):
        starts = np.linspace(0, image.shape[axis], THUMBNAIL_SIDE, endpoint=False).astype(int)
        blocks = np.split(image, starts[1:], axis)
        image = np.stack([block.sum(axis, np.float32) for block in blocks], axis)
    return image.reshape(*image.shape[:-3], -1)


def _imitated(frozen: Regressor, x: Array) -> Array:
    for layer in frozen.layers[:-1]:
        x = np.maximum(layer(x), 0)
    return frozen.layers[-1](x)


@jax.jit
def _score(model: BonusModel, lesson: Lesson) -> Array:
    return apply_model(model, lesson)[0]


@jax.jit(static_argnames=("weight", "optimizer"))
def _fit(
    model: BonusModel,
    state: optax.OptState,
    lesson: Lesson,
    order: Array,
    lr_scale: Array,
    *,
    weight: float,
    optimizer: OptimizerSpec,
) -> SGDState:
    def loss(weights: BonusModel, minibatch: Lesson) -> tuple[tuple[Array, Array], None]:
        error = model_loss(eqx.combine(weights, model), minibatch)
        return (weight * error, error), None

    start = eqx.filter(model, eqx.is_inexact_array), optimizer.build(), state
    return minibatch_sgd(loss, *start, lesson, order, figures=2, lr_scale=lr_scale)
