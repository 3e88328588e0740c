"""Meta-World's ML1 (Yu et al. 2019) as a family: one skill, whose goal is hidden."""

from functools import lru_cache
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from surefoot.base.checks import require, whole_number
from surefoot.base.errors import InputError, did_you_mean
from surefoot.base.extras import import_extra
from surefoot.envs.vec_env import Info

GOALS = 50
"""Of each split. A task is a goal's number: the training goals come first, then the test goals."""


class ML1(gymnasium.Wrapper[Any, Any, Any, Any]):
    """`seed` picks the goals. Until a task is set, each episode has a goal of `split`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 80}  # noqa: RUF012

    def __init__(
        self, env_name: str, split: str = "train", seed: int = 0, render_mode: str | None = None
    ) -> None:
        require(split in ("train", "test"), "split", split, "be train or test", "train")
        benchmark = _benchmark(env_name, whole_number("seed", seed, least=0))
        self._goals, self._split = benchmark.train_tasks + benchmark.test_tasks, split
        super().__init__(benchmark.train_classes[env_name](render_mode=render_mode))
        self._has_task = self._has_succeeded = False

    def sample_tasks(self, count: int, rng: np.random.Generator) -> list[int]:
        return _draw(count, rng, self._split)

    def sample_test_tasks(self, count: int, rng: np.random.Generator) -> list[int]:
        return _draw(count, rng, "test")

    def set_task(self, task: int) -> None:
        is_goal = isinstance(task, int | np.integer) and 0 <= task < 2 * GOALS
        require(is_goal, "task", task, f"be a goal's number, below {2 * GOALS}", GOALS)
        self._set_goal(task)
        self._has_task = True

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Info]:
        if seed is not None:  # Meta-World ignores it.
            self.np_random = np.random.default_rng(seed)
        if not self._has_task:
            self._set_goal(_draw(1, self.np_random, self._split)[0])
        self._has_succeeded = False
        return self.env.reset()

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        """As in the benchmark, an episode succeeds if any of its steps does."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._has_succeeded |= bool(info["success"])
        return observation, reward, terminated, truncated, info | {"success": self._has_succeeded}

    def _set_goal(self, number: int) -> None:
        self.env.get_wrapper_attr("set_task")(self._goals[number])


@lru_cache(maxsize=4)
def _benchmark(env_name: str, seed: int) -> Any:
    metaworld = import_extra("metaworld", extra="metaworld", purpose="Meta-World")
    if env_name not in (known := metaworld.ML1.ENV_NAMES):
        hint = did_you_mean(str(env_name), known) or f" It has {', '.join(known)}."
        raise InputError(f"Meta-World has no env_name={env_name!r}.{hint}")
    return metaworld.ML1(env_name, seed=seed)


def _draw(count: int, rng: np.random.Generator, split: str) -> list[int]:
    """No goal comes twice before all have come once."""
    return (np.resize(rng.permutation(GOALS), count) + GOALS * (split == "test")).tolist()
