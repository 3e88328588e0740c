"""JAX implementations of Gymnasium's classic control tasks.

The constants and equations are those of Gymnasium 1.x, and each state is laid out as the
original's `state` is. Constructors take the originals' keyword arguments.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from jax import Array

from surefoot.base.checks import finite_number
from surefoot.envs.compiled import CompiledEnv, Outcome


def box(low: list[float], high: list[float]) -> Box:
    return Box(np.array(low, np.float32), np.array(high, np.float32))


def symmetric_box(*high: float) -> Box:
    return box([-bound for bound in high], list(high))


def wrap_angle(angle: Array) -> Array:
    return (angle + math.pi) % (2 * math.pi) - math.pi


class ClassicControlEnv(CompiledEnv):
    generator = "philox4x32"


class CartPole(ClassicControlEnv):
    """Balance a pole on a cart (Barto, Sutton and Anderson 1983)."""

    GRAVITY = 9.8
    TOTAL_MASS = 1.1
    POLE_MASS = 0.1
    HALF_LENGTH = 0.5
    FORCE = 10.0
    DT = 0.02
    MAX_POSITION = 2.4
    MAX_ANGLE = math.radians(12)
    observation_space = symmetric_box(2 * MAX_POSITION, np.inf, 2 * MAX_ANGLE, np.inf)
    action_space = Discrete(2)
    max_episode_steps = 500

    def __init__(self, sutton_barto_reward: bool = False) -> None:
        self.params = np.array([0, -1] if sutton_barto_reward else [1, 1], np.float32)

    def observe(self, state: Array) -> Array:
        return state

    def reset(self, key: Array, params: Array) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return state, self.observe(state)

    def step(self, key: Array, state: Array, action: Array, params: Array) -> Outcome:
        upright_reward, fallen_reward = params
        _, velocity, angle, angular_velocity = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        force = jnp.where(action == 1, self.FORCE, -self.FORCE)
        pole_moment = self.POLE_MASS * self.HALF_LENGTH
        force_per_mass = (force + pole_moment * angular_velocity**2 * sin) / self.TOTAL_MASS
        angular_acceleration = (self.GRAVITY * sin - cos * force_per_mass) / (
            self.HALF_LENGTH * (4 / 3 - self.POLE_MASS * cos**2 / self.TOTAL_MASS)
        )
        acceleration = force_per_mass - pole_moment * angular_acceleration * cos / self.TOTAL_MASS
        derivative = jnp.stack([velocity, acceleration, angular_velocity, angular_acceleration])
        state = state + self.DT * derivative
        fallen = (jnp.abs(state[0]) > self.MAX_POSITION) | (jnp.abs(state[2]) > self.MAX_ANGLE)
        reward = jnp.where(fallen, fallen_reward, upright_reward)
        return Outcome(state, self.observe(state), reward, fallen)


class Pendulum(ClassicControlEnv):
    """Swing a weak pendulum up and hold it there. The angle is 0 at the top."""

    DT = 0.05
    observation_space = symmetric_box(1, 1, 8)
    action_space = symmetric_box(2)
    max_episode_steps = 200

    def __init__(self, g: float = 10.0) -> None:
        self.params = np.float32(finite_number("g", g))

    def observe(self, state: Array) -> Array:
        return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1]])

    def reset(self, key: Array, params: Array) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (2,), minval=-1) * jnp.array([math.pi, 1.0])
        return state, self.observe(state)

    def step(self, key: Array, state: Array, action: Array, params: Array) -> Outcome:
        angle, velocity = state
        torque, gravity = action[0], params
        cost = wrap_angle(angle) ** 2 + 0.1 * velocity**2 + 0.001 * torque**2
        acceleration = 1.5 * gravity * jnp.sin(angle) + 3 * torque
        velocity = jnp.clip(velocity + self.DT * acceleration, -8, 8)
        state = jnp.stack([angle + self.DT * velocity, velocity])
        return Outcome(state, self.observe(state), -cost, False)


class Acrobot(ClassicControlEnv):
    """Swing the tip of a two-link arm above a line (Sutton 1996)."""

    DT = 0.2
    MAX_VELOCITIES = (4 * math.pi, 9 * math.pi)
    observation_space = symmetric_box(1, 1, 1, 1, *MAX_VELOCITIES)
    action_space = Discrete(3)
    max_episode_steps = 500

    def observe(self, state: Array) -> Array:
        circle = jnp.stack([jnp.cos(state[:2]), jnp.sin(state[:2])], axis=1)
        return jnp.concatenate([circle.ravel(), state[2:]])

    def reset(self, key: Array, params: Array) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (4,), minval=-0.1, maxval=0.1)
        return state, self.observe(state)

    def step(self, key: Array, state: Array, action: Array, params: Array) -> Outcome:
        torque = action - 1.0
        k1 = self._derivative(state, torque)  # One step of fourth-order Runge-Kutta.
        k2 = self._derivative(state + self.DT / 2 * k1, torque)
        k3 = self._derivative(state + self.DT / 2 * k2, torque)
        k4 = self._derivative(state + self.DT * k3, torque)
        state = state + self.DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        limit = jnp.array(self.MAX_VELOCITIES)
        state = jnp.concatenate([wrap_angle(state[:2]), jnp.clip(state[2:], -limit, limit)])
        above = -jnp.cos(state[0]) - jnp.cos(state[0] + state[1]) > 1
        return Outcome(state, self.observe(state), jnp.where(above, 0.0, -1.0), above)

    @staticmethod
    def _derivative(state: Array, torque: Array) -> Array:
        """The equations of motion for links of unit mass, length and inertia."""
        shoulder, elbow, shoulder_velocity, elbow_velocity = state
        sin, cos = jnp.sin(elbow), jnp.cos(elbow)
        inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
        outer_weight = 4.9 * jnp.sin(shoulder + elbow)
        coriolis = 0.5 * sin * elbow_velocity * (elbow_velocity + 2 * shoulder_velocity)
        load = 14.7 * jnp.sin(shoulder) + outer_weight - coriolis
        drive = torque + coupling / inertia * load - 0.5 * sin * shoulder_velocity**2 - outer_weight
        elbow_acceleration = drive / (1.25 - coupling**2 / inertia)
        shoulder_acceleration = -(coupling * elbow_acceleration + load) / inertia
        return jnp.stack(
            [shoulder_velocity, elbow_velocity, shoulder_acceleration, elbow_acceleration]
        )


class MountainCar(ClassicControlEnv):
    """Rock a weak car out of a valley (Moore 1990)."""

    observation_space = box([-1.2, -0.07], [0.6, 0.07])
    action_space: Space = Discrete(3)
    max_episode_steps = 200

    def __init__(self, goal_velocity: float = 0.0) -> None:
        self.params = np.float32(finite_number("goal_velocity", goal_velocity))

    def reset(self, key: Array, params: Array) -> tuple[Array, Array]:
        state = jnp.array([jax.random.uniform(key, minval=-0.6, maxval=-0.4), 0.0])
        return state, state

    def step(self, key: Array, state: Array, action: Array, params: Array) -> Outcome:
        state = self._move(state, 0.001 * (action - 1))
        return Outcome(state, state, -1.0, (state[0] >= 0.5) & (state[1] >= params))

    @staticmethod
    def _move(state: Array, thrust: Array) -> Array:
        velocity = jnp.clip(state[1] + thrust - 0.0025 * jnp.cos(3 * state[0]), -0.07, 0.07)
        position = jnp.clip(state[0] + velocity, -1.2, 0.6)
        return jnp.stack([position, jnp.where((position <= -1.2) & (velocity < 0), 0.0, velocity)])


class MountainCarContinuous(MountainCar):
    """The same valley with a throttle, which costs fuel."""

    action_space = symmetric_box(1)
    max_episode_steps = 999

    def step(self, key: Array, state: Array, action: Array, params: Array) -> Outcome:
        state = self._move(state, 0.0015 * action[0])
        arrived = (state[0] >= 0.45) & (state[1] >= params)
        return Outcome(state, state, jnp.where(arrived, 100.0, 0.0) - 0.1 * action[0] ** 2, arrived)
