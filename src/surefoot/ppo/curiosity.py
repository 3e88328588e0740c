"""Curiosity: an intrinsic reward for transitions that a learned model predicts badly.

The model is a forward model (Pathak et al. 2017), random network distillation (Burda et al. 2019),
an ensemble, or the user's own. Like the PPO update that calls it, `update` is pure and traceable.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import Float, Integer

from surefoot.core.advantages import running_sum
from surefoot.core.arrays import Array, Scalar, namespace
from surefoot.core.compiler import compiled, to_host
from surefoot.core.layers import MLP
from surefoot.core.optimizers import OptimizerSpec
from surefoot.core.sgd import SGDState, minibatch_sgd
from surefoot.core.statistics import RunningMeanStd, masked_mean
from surefoot.core.trees import ModuleLike
from surefoot.envs.observations import ObservationLayout
from surefoot.ppo.agent_spec import AgentSpec
from surefoot.ppo.batch import Batch
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.intrinsic_reward import (
    BonusModel,
    CuriosityBatch,
    Ensemble,
    UserModel,
    bonus_and_loss,
    model_loss,
)

RND_OUTPUTS = 32
THUMBNAIL_SIDE = 12
"""Curiosity sees an image pooled down to at most this many cells a side."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class CuriosityHyperparameters:
    """As in `PPOConfig`, without the prefix `curiosity_`."""

    weight: Scalar
    loss_weight: Scalar
    optimizer: OptimizerSpec | None
    """None where the policy's optimiser trains the model."""
    epochs: int = field(metadata={"static": True})
    minibatch_size: int = field(metadata={"static": True})
    target: Literal["difference", "next"] = field(metadata={"static": True})


class CuriosityState(NamedTuple):
    model: BonusModel
    optimizer: optax.OptState | None
    rnd_target: MLP | None
    """The fixed random network that the model learns to predict."""
    feature_moments: RunningMeanStd
    change_moments: RunningMeanStd
    sums: Float[Array, " envs"]
    """The discounted sum of each environment's bonuses, which episode ends do not cut."""
    sum_moments: RunningMeanStd


def init(
    config: PPOConfig,
    spec: AgentSpec,
    optimizer: OptimizerSpec | None,
    user_model: ModuleLike | None,
    rng: np.random.Generator,
) -> CuriosityState:
    layout, hidden = spec.observations, config.curiosity_hidden_sizes
    size = _features(layout, np.zeros((1, layout.size), layout.dtype)).size
    actions = spec.actions.continuous + spec.actions.options
    model: BonusModel
    rnd_target = None
    if user_model is not None:
        model = UserModel.create(user_model, size, actions, rng)
    elif config.curiosity == "rnd":
        model = MLP.create(rng, [size, *hidden, RND_OUTPUTS])
        rnd_target = MLP.create(rng, [size, *hidden, RND_OUTPUTS])
    elif config.curiosity == "ensemble":
        model = Ensemble.create(rng, [size + actions, *hidden, size], config.ensemble_size)
    else:
        model = MLP.create(rng, [size + actions, *hidden, size])
    weights = eqx.filter(model, eqx.is_inexact_array)
    return CuriosityState(
        model=model,
        optimizer=None if optimizer is None else optimizer.init(weights),
        rnd_target=rnd_target,
        feature_moments=RunningMeanStd.empty(size),
        change_moments=RunningMeanStd.empty(size),
        sums=np.zeros(config.num_envs, np.float32),
        sum_moments=RunningMeanStd.empty(),
    )


def update(
    state: CuriosityState,
    batch: Batch,
    spec: AgentSpec,
    hp: CuriosityHyperparameters,
    indices: Integer[Array, "steps minibatch"] | None,
    *,
    gamma: Scalar,
    lr_scale: Scalar,
) -> tuple[CuriosityState, CuriosityBatch | None, Float[Array, "time envs"], dict[str, Array]]:
    """Reward each step of a rollout, and only then train the model on it.

    `indices` are the minibatches of the model's own optimiser, if it has one. Returns the new
    state, the model's batch if the policy's optimiser still has to train on it, the intrinsic
    rewards and the metrics.
    """
    xp, valid = namespace(batch.reward), batch.valid
    state, samples = _prepare(state, batch, spec, hp)
    bonus = xp.where(valid, to_host(_bonus(state.model, samples)), 0)
    sums, returns = running_sum(state.sums, bonus, xp.zeros_like(valid), discount=gamma)
    state = state._replace(sums=sums, sum_moments=state.sum_moments.update(returns, valid))
    reward = hp.weight * state.sum_moments.scale(bonus)
    metrics = {
        "curiosity_bonus": masked_mean(bonus, valid),
        "curiosity_reward": masked_mean(reward, valid),
    }
    if indices is None:
        return state, samples, reward, metrics
    end = _fit(state.model, state.optimizer, samples, indices, hp, lr_scale)
    state = state._replace(model=eqx.combine(end.weights, state.model), optimizer=end.optimizer)
    metrics["curiosity_loss"] = to_host(end.metric_sums)[1] / len(indices)
    return state, None, reward, metrics


def _prepare(
    state: CuriosityState, batch: Batch, spec: AgentSpec, hp: CuriosityHyperparameters
) -> tuple[CuriosityState, CuriosityBatch]:
    """Update the running statistics, and normalise the model's inputs and targets by them."""
    xp, layout = namespace(batch.reward), spec.observations
    before, after = _features(layout, batch.observation), _features(layout, batch.successor)
    change = after - before
    moments = state.feature_moments.update(after, batch.valid)
    change_moments = state.change_moments.update(change, batch.valid)
    scaled = np.ones(after.shape[-1], bool)  # All but bits and one-hot choices.
    scaled[: layout.features] = layout.is_continuous
    before, after = (xp.where(scaled, moments.normalize(x), x) for x in (before, after))
    action = spec.actions.as_applied(batch.action, xp)
    arrays: tuple[Array, ...]
    if isinstance(state.model, UserModel):
        arrays = before, action, after
    elif state.rnd_target is not None:
        arrays = after, state.rnd_target(after)
    else:
        change = xp.where(scaled, change_moments.normalize(change), change)
        target = change if hp.target == "difference" else after
        arrays = xp.concatenate([before, action], axis=-1), target
    state = state._replace(feature_moments=moments, change_moments=change_moments)
    return state, CuriosityBatch(arrays, batch.valid)


def _features(layout: ObservationLayout, rows: Array) -> Array:
    thumbnails = map(_thumbnail, layout.images(rows))
    return namespace(rows).concatenate([layout.vector(rows), *thumbnails], axis=-1)


def _thumbnail(image: Array) -> Array:
    """Block sums, flattened. Normalisation makes their scale irrelevant."""
    xp = namespace(image)
    for axis in (-3, -2):
        starts = np.linspace(0, image.shape[axis], THUMBNAIL_SIDE, endpoint=False).astype(int)
        blocks = xp.split(image, starts[1:], axis)
        image = xp.stack([block.sum(axis, np.float32) for block in blocks], axis)
    return image.reshape(*image.shape[:-3], -1)


@compiled
def _bonus(model: BonusModel, samples: CuriosityBatch) -> Array:
    return bonus_and_loss(model, samples)[0]


@compiled
def _fit(
    model: BonusModel,
    optimizer_state: optax.OptState,
    samples: CuriosityBatch,
    indices: Integer[Array, "steps minibatch"],
    hp: CuriosityHyperparameters,
    lr_scale: Scalar,
) -> SGDState:
    def loss(weights: BonusModel, minibatch: CuriosityBatch) -> tuple[tuple[Array, Array], None]:
        error = model_loss(eqx.combine(weights, model), minibatch)
        return (hp.loss_weight * error, error), None

    assert hp.optimizer is not None
    weights, optimizer = eqx.filter(model, eqx.is_inexact_array), hp.optimizer.build()
    return minibatch_sgd(
        loss,
        weights,
        optimizer,
        optimizer_state,
        samples,
        indices,
        metric_count=2,
        lr_scale=lr_scale,
    )
