"""One update of a controller by dual-clip PPO, as training and adaptation both make it."""

import math

import numpy as np

from surefoot.base.errors import NonFiniteError
from surefoot.core.optimizers import OptimizerSpec
from surefoot.core.sgd import HostKey
from surefoot.ppo.batch import Batch
from surefoot.ppo.update import Hyperparameters, TrainState, update
from surefoot.streaming.config import StreamConfig
from surefoot.streaming.episodes import RolloutCollector
from surefoot.streaming.simulator import EpisodeSpec


def optimizer_for(config: StreamConfig) -> OptimizerSpec:
    return OptimizerSpec(config.learning_rate, max_gradient_norm=1.0)


def gae_lambda_for(config: StreamConfig, collector: RolloutCollector) -> float:
    """Plain returns teach rare outages best; a critic carries over better to unseen ladders."""
    default = 0.9 if collector.has_many_ladders else 1.0
    return default if config.gae_lambda is None else config.gae_lambda


def ppo_step(
    collector: RolloutCollector,
    learner: TrainState,
    episodes: EpisodeSpec,
    config: StreamConfig,
    rng: np.random.Generator,
    key: HostKey,
    *,
    lr_scale: float,
    entropy_weight: float,
) -> tuple[TrainState, Batch, dict[str, float]]:
    """Play each episode `config.group` times, and learn from them. Also returns the losses."""
    batch, behavior = collector.collect(learner.agent, episodes, config.group, rng)
    hyperparameters = Hyperparameters(
        optimizer=optimizer_for(config),
        lr_scale=lr_scale,
        gamma=config.gamma,
        gae_lambda=gae_lambda_for(config, collector),
        clip=config.clip,
        dual_clip=config.dual_clip,
        entropy_weight=entropy_weight,
        reward_scale=4 * max(1 - config.gamma, 0.02),  # Which keeps the values near 1.
        epochs=config.epochs,
        minibatch_size=batch.valid.size // config.minibatches,
        normalize_advantages="rollout",
        group_size=config.group,
    )
    learner, arrays = update(
        learner, batch, hyperparameters, key, behavior=behavior, diagnostics=False
    )
    losses = {name: value.item() for name, value in arrays.items()}
    if not math.isfinite(losses["loss"]):
        raise NonFiniteError(f"The loss is {losses['loss']}. Try a lower learning_rate.")
    return learner, batch, losses
