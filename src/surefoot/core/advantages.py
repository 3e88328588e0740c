"""Sums along time. Time is the first axis; any further axes are independent environments."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from surefoot.core.statistics import Valid


def generalized_advantage(
    reward: Float[Array, "time *envs"],
    value: Float[Array, "time *envs"],
    next_value: Float[Array, "time *envs"],
    terminated: Bool[Array, "time *envs"],
    truncated: Bool[Array, "time *envs"],
    *,
    gamma: float,
    lam: float,
    valid: Valid = None,
) -> Float[Array, "time *envs"]:
    """GAE (Schulman et al. 2016, eq. 16). With `lam=1` it is the plain return minus `value`.

    `next_value` is the value of the true successor, never of a reset observation: a time limit
    cuts the sum but still bootstraps. Padding gets 0, so the step before it counts as truncated.
    """
    error = reward + gamma * jnp.where(terminated, 0.0, next_value) - value
    decay = jnp.where(terminated | truncated, 0.0, gamma * lam)
    if valid is not None:
        error, decay = jnp.where(valid, error, 0.0), jnp.where(valid, decay, 0.0)

    def step(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = now[0] + now[1] * later
        return advantage, advantage

    return jax.lax.scan(step, jnp.zeros_like(error[0]), (error, decay), reverse=True)[1]


def running_sum(
    carry: Float[ArrayLike, "*envs"],
    values: Float[Array, "time *envs"],
    ended: Bool[Array, "time *envs"],
    *,
    discount: ArrayLike = 1.0,
) -> tuple[Float[Array, "*envs"], Float[Array, "time *envs"]]:
    """u_t = discount · u_{t-1} + values_t, started afresh after each end. Returns (carry, u)."""

    def step(total: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        total = discount * total + now[0]
        return jnp.where(now[1], 0.0, total), total

    return jax.lax.scan(step, jnp.asarray(carry), (values, ended))
