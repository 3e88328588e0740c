"""Partially observable tasks, which need a recurrent policy: their velocities are hidden."""

import jax.numpy as jnp
from jax import Array

from surefoot.envs.classic import CartPole, Pendulum


class CartPoleNoVel(CartPole):
    """CartPole with both velocities observed as 0."""

    def observe(self, state: Array) -> Array:
        return state * jnp.array([1, 0, 1, 0])


class PendulumNoVel(Pendulum):
    """Pendulum with the angular velocity observed as 0."""

    def observe(self, state: Array) -> Array:
        return super().observe(state) * jnp.array([1, 1, 0])
