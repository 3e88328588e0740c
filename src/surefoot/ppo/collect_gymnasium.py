"""Collecting from environments that are stepped from Python."""

import numpy as np

from surefoot.base.seeds import derive_seed
from surefoot.envs.faults import Inspector
from surefoot.envs.pool import Pool
from surefoot.ppo.actor import make_actor
from surefoot.ppo.agent import Agent
from surefoot.ppo.batch import Batch, Cursor


class GymnasiumCollector:
    """The loop computes only actions. Values and log-probabilities follow in the update."""

    backend = "gymnasium"

    def __init__(self, pool: Pool, label: str) -> None:
        self.pool, self.size = pool, pool.size
        self.observations, self.actions = pool.observations, pool.actions
        self._inspector = Inspector(label, self.observations, self.actions)

    def start(self, seed: int, steps: int) -> Cursor:
        view = self.pool.reset(derive_seed(seed, "training", steps))
        self._inspector.check_view(view, steps)
        return Cursor(*view, memory=None)

    def collect(
        self, agent: Agent, cursor: Cursor, rng: np.random.Generator, length: int, steps: int
    ) -> tuple[Cursor, Batch]:
        actor = make_actor(agent)
        observation, mask, memory = cursor[:3]
        rows = []
        for time, noise in enumerate(self.actions.draw_noise(rng, (length, self.size))):
            action, remembered = actor(observation, mask, memory, noise)
            step = self.pool.step(action)
            self._inspector.check_step(step, steps + time * self.size)
            rows.append((observation, mask, memory, action, *step[1:-1]))
            observation, mask = step.view
            if memory is not None:
                memory = np.where((step.terminated | step.truncated)[:, None], 0, remembered)
        columns = [None if c[0] is None else np.array(c) for c in zip(*rows, strict=True)]
        return Cursor(observation, mask, memory), Batch._make(columns)

    def close(self) -> None:
        self.pool.close()
