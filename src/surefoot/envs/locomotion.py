"""Meta-RL tasks on Gymnasium's MuJoCo models, with the rewards of ProMP (Rothfuss et al. 2019)."""

import copy
from functools import cache
from typing import Any

import mujoco
import numpy as np
from gymnasium.envs.mujoco.ant_v5 import AntEnv
from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv
from gymnasium.utils import EzPickle

from surefoot.base.checks import finite_number


def _sample_directions(count: int, rng: np.random.Generator) -> list[float]:
    """Forwards (1) and backwards (-1), in equal numbers."""
    return np.resize(rng.permutation([1.0, -1.0]), count).tolist()


@cache
def _load_model(path: str) -> mujoco.MjModel:
    return mujoco.MjModel.from_xml_path(path)


class _Cheetah(HalfCheetahEnv):
    def __init__(self, task: float, render_mode: str | None) -> None:
        super().__init__(render_mode=render_mode)
        EzPickle.__init__(self, task, render_mode)
        self._step_seconds = self.dt
        self.set_task(task)

    def set_task(self, task: float) -> None:
        self.task = finite_number("task", task)

    def _task_reward(self, velocity: float) -> float:
        raise NotImplementedError

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        """HalfCheetah-v5's step without its contact forces and `info`, a third of its time."""
        data = self.data
        position = data.qpos
        before = position.item(0)
        data.ctrl = action
        mujoco.mj_step(self.model, data, self.frame_skip)
        velocity = (position.item(0) - before) / self._step_seconds
        reward = self._task_reward(velocity) - 0.05 * float(np.dot(action, action))
        if self.render_mode == "human":
            self.render()
        observation = np.concatenate((position[1:], data.qvel))
        return observation, reward, False, False, {"x_velocity": velocity}

    def _initialize_simulation(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        model = copy.copy(_load_model(self.fullpath))  # Compiled once for all copies.
        model.vis.global_.offwidth, model.vis.global_.offheight = self.width, self.height
        return model, mujoco.MjData(model)


class CheetahDirection(_Cheetah):
    """Run as fast as possible, forwards or backwards."""

    sample_tasks = staticmethod(_sample_directions)

    def __init__(self, direction: float = 1.0, render_mode: str | None = None) -> None:
        super().__init__(direction, render_mode)

    def _task_reward(self, velocity: float) -> float:
        return self.task * velocity


class CheetahVelocity(_Cheetah):
    """Hold a velocity between 0 and 2 m/s."""

    def __init__(self, velocity: float = 1.0, render_mode: str | None = None) -> None:
        super().__init__(velocity, render_mode)

    def sample_tasks(self, count: int, rng: np.random.Generator) -> list[float]:
        return rng.uniform(0, 2, count).tolist()

    def _task_reward(self, velocity: float) -> float:
        return -abs(velocity - self.task)


class AntDirection(AntEnv):
    """Run forwards or backwards. The observation leaves out the contact forces."""

    sample_tasks = staticmethod(_sample_directions)

    def __init__(self, direction: float = 1.0, render_mode: str | None = None) -> None:
        super().__init__(
            healthy_z_range=(0.0, 1.0),
            include_cfrc_ext_in_observation=False,
            render_mode=render_mode,
        )
        EzPickle.__init__(self, direction, render_mode)
        self.set_task(direction)

    def set_task(self, task: float) -> None:
        self._forward_reward_weight = finite_number("task", task)
