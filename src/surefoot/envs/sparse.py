"""Tasks with sparse rewards, which plain PPO fails at and curiosity solves."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete
from jax import Array

from surefoot.envs.classic import Pendulum, box
from surefoot.envs.compiled import CompiledEnv, Outcome

MAZE = (
    "###############",
    "#S..#.....#...#",
    "#...#.###.#.#.#",
    "#...#.#...#.#.#",
    "#.###.#.###.#.#",
    "#.....#.....#.#",
    "#.#####.#####.#",
    "#.#...#.#.....#",
    "#.#.#.#.#.#####",
    "#...#.#.#....G#",
    "###############",
)
MOVES = np.array([[-1, 0], [0, 1], [1, 0], [0, -1]], np.int32)
"""Up, right, down and left."""


class SparsePendulum(Pendulum):
    """Start at rest within 0.1 rad of hanging. The reward is 1 a step while cos θ > 0.95."""

    def reset(self, key: Array, params: Array) -> tuple[Array, Array]:
        state = jnp.array([jnp.pi + jax.random.uniform(key, minval=-0.1, maxval=0.1), 0.0])
        return state, self.observe(state)

    def step(self, key: Array, state: Array, action: Array, params: Array) -> Outcome:
        outcome = super().step(key, state, action, params)
        upright = jnp.cos(outcome.state[0]) > 0.95
        return outcome._replace(reward=upright, info={"is_success": upright})


class Maze(NamedTuple):
    walls: np.ndarray
    start: np.ndarray
    goal: np.ndarray


class SparseMaze(CompiledEnv):
    """The observation is the row and column. The reward is 1 at the goal, and 0 elsewhere."""

    generator = "philox4x32"
    observation_space = box([0, 0], [len(MAZE) - 1, len(MAZE[0]) - 1])
    action_space = Discrete(len(MOVES))
    max_episode_steps = 150

    def __init__(self) -> None:
        cells = np.array([list(row) for row in MAZE])
        start, goal = (np.argwhere(cells == mark)[0].astype(np.int32) for mark in "SG")
        self.params = Maze(cells == "#", start, goal)

    def reset(self, key: Array, params: Maze) -> tuple[np.ndarray, np.ndarray]:
        return params.start, params.start

    def step(self, key: Array, state: Array, action: Array, params: Maze) -> Outcome:
        ahead = state + jnp.asarray(MOVES)[action]
        state = jnp.where(params.walls[ahead[0], ahead[1]], state, ahead)
        arrived = jnp.all(state == params.goal)
        return Outcome(state, state, arrived, arrived, info={"is_success": arrived})
