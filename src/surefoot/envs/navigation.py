"""2D navigation for meta-RL, in JAX. A task is a goal, which the policy never observes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from surefoot.base.checks import require
from surefoot.envs.classic import box
from surefoot.envs.compiled import CompiledEnv, Outcome

CORNERS = np.array([[2, 2], [-2, 2], [-2, -2], [2, -2]], np.float32)


class _PointEnv(CompiledEnv):
    generator = "philox4x32"
    observation_space = box([-np.inf, -np.inf], [np.inf, np.inf])
    action_space = box([-1, -1], [1, 1])
    max_episode_steps = 100

    def task_params(self, task: object) -> np.ndarray:
        goal = np.asarray(task)
        fits = goal.shape == (2,) and goal.dtype.kind in "iuf" and bool(np.isfinite(goal).all())
        require(fits, "goal", task, "be two finite numbers", (0.3, -0.2))
        return goal.astype(np.float32)


class Navigation(_PointEnv):
    """From the origin to a goal in [-0.5, 0.5]², at a cost of the distance (Finn et al. 2017)."""

    def __init__(self, goal: object = (0.5, 0.5)) -> None:
        self.params = self.task_params(goal)

    def sample_tasks(self, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        return list(rng.uniform(-0.5, 0.5, (count, 2)))

    def reset(self, key: Array, params: Array) -> tuple[Array, Array]:
        return jnp.zeros(2), jnp.zeros(2)

    def step(self, key: Array, state: Array, action: Array, params: Array) -> Outcome:
        position = state + 0.1 * jnp.clip(action, -1, 1)
        arrived = jnp.all(jnp.abs(position - params) < 0.01)
        reward = -jnp.linalg.norm(position - params)
        return Outcome(position, position, reward, arrived, info={"is_success": arrived})


class Corners(_PointEnv):
    """Progress towards one corner is rewarded, but only in its quadrant and away from the start.

    This is the sparse point environment of ProMP (Rothfuss et al. 2019).
    """

    def __init__(self, goal: object = (2, 2)) -> None:
        self.params = self.task_params(goal)

    def sample_tasks(self, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        return list(np.resize(rng.permutation(CORNERS), (count, 2)))

    def reset(self, key: Array, params: Array) -> tuple[Array, Array]:
        position = jax.random.uniform(key, (2,), minval=-0.2, maxval=0.2)
        return position, position

    def step(self, key: Array, state: Array, action: Array, params: Array) -> Outcome:
        position = state + 0.2 * jnp.clip(action, -1, 1)
        before, after = (jnp.linalg.norm(point - params) for point in (state, position))
        nearest = jnp.linalg.norm(position - CORNERS, axis=1).min()
        rewarded = (jnp.abs(position).sum() >= 0.5) & (after <= nearest + 1e-5)
        return Outcome(position, position, jnp.where(rewarded, before - after, 0.0), False)
