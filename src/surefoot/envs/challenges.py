"""Compiled tasks that plain PPO fails at: sparse ones for curiosity, and blind ones for memory."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete

from surefoot.core.arrays import Array
from surefoot.envs.classic import CartPole, Pendulum, box
from surefoot.envs.compiled import CompiledEnv, Outcome


class CartPoleNoVel(CartPole):
    """CartPole with both velocities shown as 0."""

    def observe(self, state: Array) -> Array:
        return state * jnp.array([1, 0, 1, 0])


class PendulumNoVel(Pendulum):
    """Pendulum with the angular velocity shown as 0."""

    def observe(self, state: Array) -> Array:
        return super().observe(state) * jnp.array([1, 1, 0])


class SparsePendulum(Pendulum):
    """Start at rest within 0.1 rad of hanging, and earn 1 a step while cos θ > 0.95."""

    def reset(self, key: Array, params: Any) -> tuple[Array, Array]:
        state = jnp.array([jnp.pi + jax.random.uniform(key, minval=-0.1, maxval=0.1), 0.0])
        return state, self.observe(state)

    def step(self, key: Array, state: Array, action: Array, params: Any) -> Outcome:
        outcome = super().step(key, state, action, params)
        upright = jnp.cos(outcome.state[0]) > 0.95
        return outcome._replace(reward=upright, info={"is_success": upright})


MAZE = """
###############
#S..#.....#...#
#...#.###.#.#.#
#...#.#...#.#.#
#.###.#.###.#.#
#.....#.....#.#
#.#####.#####.#
#.#...#.#.....#
#.#.#.#.#.#####
#...#.#.#....G#
###############
""".split()  # noqa: SIM905


class SparseMaze(CompiledEnv):
    """See your row and column; move up, right, down or left; earn 1 at the goal, and only there."""

    generator = "philox4x32"
    observation_space = box([0, 0], [len(MAZE) - 1, len(MAZE[0]) - 1])
    action_space = Discrete(4)
    max_episode_steps = 150

    def __init__(self) -> None:
        cells = np.array([list(row) for row in MAZE])
        start, goal = (np.argwhere(cells == mark)[0].astype(np.int32) for mark in "SG")
        self.params = cells == "#", start, goal

    def reset(self, key: Array, params: Any) -> tuple[Array, Array]:
        return params[1], params[1]

    def step(self, key: Array, state: Array, action: Array, params: Any) -> Outcome:
        walls, _, goal = params
        ahead = state + jnp.array([[-1, 0], [0, 1], [1, 0], [0, -1]])[action]
        state = jnp.where(walls[ahead[0], ahead[1]], state, ahead)
        arrived = jnp.all(state == goal)
        return Outcome(state, state, arrived, arrived, info={"is_success": arrived})
