"""Advantages for one batch of one task. Nothing is ever pooled across tasks."""

import numpy as np

from surefoot.core.advantages import generalized_advantage, running_sum
from surefoot.core.arrays import Array
from surefoot.core.statistics import NORM_CLIP, RunningMeanStd, standardize
from surefoot.meta.config import MetaConfig
from surefoot.ppo.batch import Batch

MAX_FEATURES = 512
"""The linear baseline reads this many of an observation's features."""
RIDGE = 1e-5


def discounted_returns(batch: Batch, gamma: float) -> Array:
    """What each step's episode went on to earn; 0 for padding."""
    reward = batch.reward[::-1].astype(float)
    never_done = np.zeros((len(reward), 1), bool)  # Padding earns nothing.
    return running_sum(np.zeros(reward.shape[1]), reward, never_done, discount=gamma)[1][::-1]


def advantages(
    batch: Batch, returns: Array, value: Array, last: Array, config: MetaConfig
) -> Array:
    """GAE over whole episodes. `last` is the value of what follows each cut episode."""
    gamma, lam = config.gamma, config.gae_lambda
    if lam == 1 and config.finite_horizon:
        return (returns - value) * batch.valid
    following = np.where(batch.truncated, last, np.roll(value, -1, axis=0))
    ends = batch.terminated, batch.truncated
    return generalized_advantage(
        batch.reward, value, following, *ends, gamma=gamma, lam=lam, valid=batch.valid
    )


def standard_advantages(advantage: Array, returns: Array, valid: Array) -> Array:
    """Zero mean and unit variance at any scale of reward; 0 if they are only rounding errors."""
    size = np.abs(advantage).max()
    if size <= 1e-6 * np.abs(returns).max():
        return np.zeros(advantage.shape, np.float32)
    return np.where(valid, standardize(advantage / size, valid), 0).astype(np.float32)


def linear_values(
    batch: Batch, returns: Array, observed: Array, after: Array, config: MetaConfig
) -> tuple[Array, Array]:
    """The linear feature baseline of Duan et al. 2016: values, and those after each episode.

    `observed` has the features of each observation, and `after` those that followed each episode.
    """
    valid, lengths = batch.valid, batch.valid.sum(axis=0)
    time, episode = np.nonzero(valid)
    moments = RunningMeanStd.empty(min(observed.shape[-1], MAX_FEATURES))
    observed, after = (x[..., : len(moments.mean)].astype(float) for x in (observed[valid], after))
    moments = moments.update(observed, np.ones(len(observed), bool))

    def features(rows: Array, time: Array) -> Array:
        x = np.clip((rows - moments.mean) / moments.std, -NORM_CLIP, NORM_CLIP).T
        clock = time / lengths.max() if config.finite_horizon else np.zeros(len(time))
        return np.vstack(
            [x, x * x, clock, clock * clock, clock * clock * clock, np.ones(len(time))]
        )

    now = fitted = features(observed, time)
    end: Array = np.zeros((len(now), len(lengths)))
    if not config.finite_horizon:  # Fit value = return + discounted value after the cut.
        end = features(after, lengths) * ~batch.terminated.any(axis=0)
        fitted = now - config.gamma ** (lengths[episode] - time) * end[:, episode]
    gram = fitted @ fitted.T + RIDGE * np.eye(len(now))
    weights = np.linalg.solve(gram, fitted @ returns[valid])
    values = np.zeros(valid.shape)
    values[valid] = weights @ now
    return values, weights @ end
