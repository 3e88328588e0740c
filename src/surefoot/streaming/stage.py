"""Kinds of network as tasks, for `meta` to train on and adapt to."""

from typing import Any

import numpy as np

from surefoot.meta.config import MetaConfig
from surefoot.ppo.agent import Agent
from surefoot.ppo.batch import Batch
from surefoot.streaming.rollouts import Roller, against_group

GROUP = 8
JITTER = 0.15
RULE = MetaConfig(
    tasks=4,
    episodes=128,
    epochs=2,
    workers=1,
    gamma=0.95,
    inner_learning_rate=0.6,
    max_kl=0.005,
    learning_rate=3e-4,
    learning_rate_schedule="linear",
    meta_sgd=True,
    meta_sgd_speed=10,
    clip=0.2,
    dual_clip=3,
    entropy_weight=0.02,
)
"""How streaming policies adapt, and are meta-trained to."""


class Networks:
    """Stands in for a `Stage`. A task is some traces, and a factor on their bandwidth."""

    backend, label = "compiled", "streaming"

    def __init__(self, roller: Roller, groups: list[np.ndarray], agent: Agent) -> None:
        self._roller, self._groups, self.tasks = roller, groups, self
        self.observations = agent.spec.observations

    def sample(self, count: int, rng: np.random.Generator) -> list[Any]:
        kinds = np.resize(rng.permutation(len(self._groups)), count)
        return [(self._groups[kind], np.exp(0.4 * rng.standard_normal())) for kind in kinds]

    def play(self, agent: Agent, task: Any, episodes: int, rng: np.random.Generator) -> Batch:
        """Rewards are taken against those of the playbacks that shared a trace."""
        among, factor = task
        viewing = self._roller.programme.draw(
            rng, -(-episodes // GROUP), jitter=JITTER, among=among
        )
        batch, _ = self._roller(
            agent, viewing._replace(bandwidth=factor * viewing.bandwidth), GROUP, rng
        )
        successor = np.roll(batch.observation, -1, axis=0)  # The last is never used.
        return batch._replace(reward=against_group(batch.reward, GROUP), successor=successor)

    def close(self) -> None:
        """There is nothing to release."""
