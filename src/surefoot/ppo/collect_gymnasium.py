"""Collecting from environments that are stepped from Python."""

import numpy as np

from surefoot.base.seeds import derive_seed
from surefoot.envs.checks import StepChecker
from surefoot.envs.vec_env import VecEnv
from surefoot.ppo.agent import Agent
from surefoot.ppo.batch import Batch, RunnerState
from surefoot.ppo.numpy_inference import make_actor


class GymnasiumCollector:
    """The loop computes only actions. Values and log-probabilities follow in the update."""

    backend = "gymnasium"

    def __init__(self, pool: VecEnv, label: str) -> None:
        self.pool, self.size = pool, pool.size
        self.observations, self.actions = pool.observations, pool.actions
        self._checker = StepChecker(label, self.observations, self.actions)

    def start(self, seed: int, steps: int) -> RunnerState:
        view = self.pool.reset(derive_seed(seed, "training", steps))
        self._checker.check_view(view, steps)
        return RunnerState(*view, memory=None)

    def collect(
        self, agent: Agent, cursor: RunnerState, rng: np.random.Generator, length: int, steps: int
    ) -> tuple[RunnerState, Batch]:
        actor = make_actor(agent)
        observation, mask, memory = cursor[:3]
        rows = []
        for time, noise in enumerate(self.actions.draw_noise(rng, (length, self.size))):
            action, remembered = actor(observation, mask, memory, noise)
            step = self.pool.step(action)
            self._checker.check_step(step, steps + time * self.size)
            rows.append((observation, mask, memory, action, *step[1:-1]))
            observation, mask = step.view
            if memory is not None:
                memory = np.where((step.terminated | step.truncated)[:, None], 0, remembered)
        columns = [None if c[0] is None else np.array(c) for c in zip(*rows, strict=True)]
        return RunnerState(observation, mask, memory), Batch._make(columns)

    def close(self) -> None:
        self.pool.close()
