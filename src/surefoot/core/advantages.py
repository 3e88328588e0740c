"""Sums along time. Time is the first axis; any further axes are independent environments."""

import numpy as np
from jaxtyping import Bool, Float

from surefoot.core.arrays import Array, Scalar, namespace
from surefoot.core.statistics import Valid


def generalized_advantage(
    reward: Float[Array, "time *envs"],
    value: Float[Array, "time *envs"],
    next_value: Float[Array, "time *envs"],
    terminated: Bool[Array, "time *envs"],
    truncated: Bool[Array, "time *envs"],
    *,
    gamma: Scalar,
    lam: Scalar,
    valid: Valid = None,
) -> Float[Array, "time *envs"]:
    """GAE (Schulman et al. 2016, eq. 16). With `lam=1` it is the plain return minus `value`.

    `next_value` is the value of the true successor, never of a reset observation: a time limit
    cuts the sum but still bootstraps. Padding gets 0, so the step before it counts as truncated.
    """
    xp = namespace(reward, value, next_value, terminated, truncated, valid)
    # The reward comes last, so that how it was computed cannot change which product XLA fuses.
    error = gamma * xp.where(terminated, 0, next_value) - value + reward
    continues = ~(terminated | truncated)
    if valid is not None:
        error, continues = xp.where(valid, error, 0), continues & valid
    return _accumulate(error[::-1], gamma * lam * continues[::-1].astype(error.dtype))[::-1]


def running_sum(
    carry: Float[Array, "*envs"],
    values: Float[Array, "time *envs"],
    done: Bool[Array, "time *#envs"],
    *,
    discount: Scalar = 1.0,
) -> tuple[Float[Array, "*envs"], Float[Array, "time *envs"]]:
    """u_t = discount · u_{t-1} + values_t, started afresh after each end. Returns (carry, u)."""
    xp = namespace(carry, values, done)
    continues = xp.concatenate([xp.ones_like(done[:1]), ~done[:-1]]).astype(values.dtype)
    values = xp.concatenate([values[:1] + discount * carry, values[1:]])
    sums = _accumulate(values, discount * continues)
    return xp.where(done[-1], 0, sums[-1]), sums


def subtract_group_mean(
    values: Float[Array, "time envs"], group_size: int
) -> Float[Array, "time envs"]:
    """A group-relative baseline: minus the mean of each `group_size` columns.

    It takes out the luck that episodes on one problem share. A group of one is left alone.
    """
    if group_size == 1:
        return values
    grouped = values.reshape(len(values), -1, group_size)
    return (grouped - grouped.mean(axis=2, keepdims=True)).reshape(values.shape)


def _accumulate(x: Array, decay: Array) -> Array:
    """y_t = x_t + decay_t · y_{t-1}. NumPy takes log2(time) passes (Hillis and Steele 1986)."""
    if namespace(x, decay) is not np:
        import jax  # It has made one of these arrays, so this costs nothing.

        def step(y: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            return (now[0] + now[1] * y,) * 2

        zeros: Array = np.zeros(x.shape[1:], jax.numpy.result_type(x, decay))
        return jax.lax.scan(step, zeros, (x, decay))[1]
    reach = 1
    while reach < len(x):
        x = np.concatenate([x[:reach], x[reach:] + decay[reach:] * x[:-reach]])
        decay = np.concatenate([decay[:reach], decay[reach:] * decay[:-reach]])
        reach *= 2
    return x
