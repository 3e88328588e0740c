"""The paths of a few episodes, kept for the report when the observation is a point in the plane."""

import numpy as np

from surefoot.envs.task_distribution import CompiledTasks, Task
from surefoot.meta.episodes import Stage
from surefoot.ppo.batch import Batch

TASKS, EPISODES, STEPS = 6, 10, 500


class Paths:
    def __init__(self, stage: Stage, tasks: list[Task]) -> None:
        self._planar = stage.tasks.env.observation_space.shape == (2,)
        self._layout = stage.observations
        self.arrays: dict[str, np.ndarray] = {}
        """`paths.<task>.before`, `.after` and `.goal`; NaN follows the end of an episode."""
        for index, task in enumerate(tasks[:TASKS] if self._planar else []):
            if task is None and isinstance(stage.tasks, CompiledTasks):
                task = stage.tasks.env.params
            pair = isinstance(task, tuple | list | np.ndarray) and np.size(task) == 2
            if pair and all(isinstance(x, float | int | np.number) for x in task):
                self.arrays[f"paths.{index}.goal"] = np.array(task, np.float32)

    def keep(self, index: int, when: str, batch: Batch) -> None:
        if self._planar and index < TASKS:
            rows = np.concatenate([batch.observation[:1], batch.successor])[:STEPS, :EPISODES]
            valid = np.concatenate([batch.valid[:1], batch.valid])[:STEPS, :EPISODES, None]
            points = np.where(valid, self._layout.vector(rows)[..., :2], np.nan)
            self.arrays[f"paths.{index}.{when}"] = points.astype(np.float32)
