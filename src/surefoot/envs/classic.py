"""Compiled twins of Gymnasium's classic control tasks.

The constants and equations are those of Gymnasium 1.x, and each state is laid out as the
original's `state` is. Constructors take the originals' keyword arguments.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from surefoot.base.checks import finite_number
from surefoot.core.arrays import Array
from surefoot.envs.compiled import CompiledEnv, Outcome


def box(low: list[float], high: list[float]) -> Box:
    return Box(np.array(low, np.float32), np.array(high, np.float32))


def symmetric_box(*high: float) -> Box:
    return box([-bound for bound in high], list(high))


def wrap_angle(angle: Array) -> Array:
    return (angle + math.pi) % (2 * math.pi) - math.pi


class Twin(CompiledEnv):
    generator = "philox4x32"


class CartPole(Twin):
    """Balance a pole on a cart (Barto, Sutton and Anderson 1983)."""

    MAX_POSITION, MAX_ANGLE = 2.4, math.radians(12)
    observation_space = symmetric_box(2 * MAX_POSITION, np.inf, 2 * MAX_ANGLE, np.inf)
    action_space = Discrete(2)
    max_episode_steps = 500

    def __init__(self, sutton_barto_reward: bool = False) -> None:
        self.params = np.array([0, -1] if sutton_barto_reward else [1, 1], np.float32)

    def observe(self, state: Array) -> Array:
        return state

    def reset(self, key: Array, params: Any) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return state, self.observe(state)

    def step(self, key: Array, state: Array, action: Array, params: Any) -> Outcome:
        gravity, mass, pole_mass, half_length, dt = 9.8, 1.1, 0.1, 0.5, 0.02
        standing_reward, fallen_reward = params
        _, speed, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        push = (
            jnp.where(action == 1, 10.0, -10.0) + pole_mass * half_length * spin**2 * sin
        ) / mass
        turn = (gravity * sin - cos * push) / (half_length * (4 / 3 - pole_mass * cos**2 / mass))
        thrust = push - pole_mass * half_length * turn * cos / mass
        state = state + dt * jnp.stack([speed, thrust, spin, turn])
        fallen = (jnp.abs(state[0]) > self.MAX_POSITION) | (jnp.abs(state[2]) > self.MAX_ANGLE)
        reward = jnp.where(fallen, fallen_reward, standing_reward)
        return Outcome(state, self.observe(state), reward, fallen)


class Pendulum(Twin):
    """Swing a weak pendulum up and hold it there. The angle is 0 at the top."""

    observation_space = symmetric_box(1, 1, 8)
    action_space = symmetric_box(2)
    max_episode_steps = 200

    def __init__(self, g: float = 10.0) -> None:
        self.params = np.float32(finite_number("g", g))

    def observe(self, state: Array) -> Array:
        return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1]])

    def reset(self, key: Array, params: Any) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (2,), minval=-1) * jnp.array([math.pi, 1.0])
        return state, self.observe(state)

    def step(self, key: Array, state: Array, action: Array, params: Any) -> Outcome:
        (angle, spin), torque, gravity, dt = state, action[0], params, 0.05
        cost = wrap_angle(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = jnp.clip(spin + dt * (1.5 * gravity * jnp.sin(angle) + 3 * torque), -8, 8)
        state = jnp.stack([angle + dt * spin, spin])
        return Outcome(state, self.observe(state), -cost, False)


class Acrobot(Twin):
    """Swing the tip of a two-link arm above a line (Sutton 1996)."""

    MAX_SPINS = (4 * math.pi, 9 * math.pi)
    observation_space = symmetric_box(1, 1, 1, 1, *MAX_SPINS)
    action_space = Discrete(3)
    max_episode_steps = 500

    def observe(self, state: Array) -> Array:
        circle = jnp.stack([jnp.cos(state[:2]), jnp.sin(state[:2])], axis=1)
        return jnp.concatenate([circle.ravel(), state[2:]])

    def reset(self, key: Array, params: Any) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (4,), minval=-0.1, maxval=0.1)
        return state, self.observe(state)

    def step(self, key: Array, state: Array, action: Array, params: Any) -> Outcome:
        torque, dt = action - 1.0, 0.2
        k1 = self._rates(state, torque)  # One step of fourth-order Runge-Kutta.
        k2 = self._rates(state + dt / 2 * k1, torque)
        k3 = self._rates(state + dt / 2 * k2, torque)
        k4 = self._rates(state + dt * k3, torque)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        limit = jnp.array(self.MAX_SPINS)
        state = jnp.concatenate([wrap_angle(state[:2]), jnp.clip(state[2:], -limit, limit)])
        above = -jnp.cos(state[0]) - jnp.cos(state[0] + state[1]) > 1
        return Outcome(state, self.observe(state), jnp.where(above, 0.0, -1.0), above)

    @staticmethod
    def _rates(state: Array, torque: Array) -> Array:
        """The equations of motion for links of unit mass, length and inertia."""
        shoulder, elbow, shoulder_spin, elbow_spin = state
        sin, cos = jnp.sin(elbow), jnp.cos(elbow)
        inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
        outer_weight = 4.9 * jnp.sin(shoulder + elbow)
        swing = 0.5 * sin * elbow_spin * (elbow_spin + 2 * shoulder_spin)
        load = 14.7 * jnp.sin(shoulder) + outer_weight - swing
        drive = torque + coupling / inertia * load - 0.5 * sin * shoulder_spin**2 - outer_weight
        elbow_turn = drive / (1.25 - coupling**2 / inertia)
        shoulder_turn = -(coupling * elbow_turn + load) / inertia
        return jnp.stack([shoulder_spin, elbow_spin, shoulder_turn, elbow_turn])


class MountainCar(Twin):
    """Rock a weak car out of a valley (Moore 1990)."""

    observation_space = box([-1.2, -0.07], [0.6, 0.07])
    action_space: Any = Discrete(3)
    max_episode_steps = 200

    def __init__(self, goal_velocity: float = 0.0) -> None:
        self.params = np.float32(finite_number("goal_velocity", goal_velocity))

    def reset(self, key: Array, params: Any) -> tuple[Array, Array]:
        state = jnp.array([jax.random.uniform(key, minval=-0.6, maxval=-0.4), 0.0])
        return state, state

    def step(self, key: Array, state: Array, action: Array, params: Any) -> Outcome:
        state = self._roll(state, 0.001 * (action - 1))
        return Outcome(state, state, -1.0, (state[0] >= 0.5) & (state[1] >= params))

    @staticmethod
    def _roll(state: Array, thrust: Array) -> Array:
        speed = jnp.clip(state[1] + thrust - 0.0025 * jnp.cos(3 * state[0]), -0.07, 0.07)
        position = jnp.clip(state[0] + speed, -1.2, 0.6)
        return jnp.stack([position, jnp.where((position <= -1.2) & (speed < 0), 0.0, speed)])


class MountainCarContinuous(MountainCar):
    """The same valley with a throttle, which costs fuel."""

    action_space = symmetric_box(1)
    max_episode_steps = 999

    def step(self, key: Array, state: Array, action: Array, params: Any) -> Outcome:
        state = self._roll(state, 0.0015 * action[0])
        arrived = (state[0] >= 0.45) & (state[1] >= params)
        return Outcome(state, state, jnp.where(arrived, 100.0, 0.0) - 0.1 * action[0] ** 2, arrived)
