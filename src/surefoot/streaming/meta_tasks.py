"""The tasks of meta-training: a kind of network, a player and a QoE."""

import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from surefoot.base.errors import InputError
from surefoot.base.seeds import rng_for
from surefoot.core.advantages import subtract_group_mean
from surefoot.meta.config import MetaConfig
from surefoot.meta.sampler import Episodes, Rollout
from surefoot.ppo.agent import Agent
from surefoot.ppo.batch import Batch
from surefoot.streaming.config import StreamConfig
from surefoot.streaming.episodes import RolloutCollector
from surefoot.streaming.traces import Trace

MAX_CLUSTERS = 12
GROUP_SIZE = 8
META_CONFIG = MetaConfig(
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
"""The hyperparameters of meta-training a controller, and of adapting one."""
TASK_SCALES = {
    "rate_scale": (0.5, 2.0),
    "cap_scale": (0.15, 1.5),
    "round_trip_scale": (0.5, 6.0),
    "stall_scale": (0.3, 4.0),
    "switch_scale": (0.3, 3.0),
}
"""A task draws each of these factors log-uniformly, or leaves it at 1, with equal odds."""


class TraceTask(NamedTuple):
    traces: np.ndarray | None = None
    """The indices of the task's traces; None for all of them."""
    scales: Mapping[str, float] = {}
    """Factors on those fields of each `EpisodeSpec`."""


class TraceTasks:
    """The `TaskSampler` of the simulator."""

    backend = "compiled"
    label = "streaming"

    def __init__(
        self, collector: RolloutCollector, groups: list[np.ndarray], config: StreamConfig
    ) -> None:
        self._collector, self._groups, self._config = collector, groups, config

    def sample_tasks(
        self, count: int, rng: np.random.Generator, held_out: bool = False
    ) -> list[TraceTask]:
        chosen = np.resize(rng.permutation(len(self._groups)), count)
        low, high = np.log(list(TASK_SCALES.values())).T
        logs = rng.uniform(low, high, (count, len(low))) * rng.integers(2, size=(count, len(low)))
        return [
            TraceTask(self._groups[index], dict(zip(TASK_SCALES, np.exp(row), strict=True)))
            for index, row in zip(chosen, logs, strict=True)
        ]

    def rollout(
        self, agent: Agent, task: TraceTask, episodes: int, rng: np.random.Generator
    ) -> Batch:
        """Rewards are relative to those of the episodes that shared a trace."""
        groups = math.ceil(episodes / GROUP_SIZE)
        specs = self._collector.sample(rng, groups, self._config, task.traces)
        specs = self._collector.rescale(specs, task.scales)
        batch, _ = self._collector.collect(agent, specs, GROUP_SIZE, rng)
        # The last observation stands in for its own successor.
        successor = np.concatenate([batch.observation[1:], batch.observation[-1:]])
        reward = subtract_group_mean(batch.reward, GROUP_SIZE)
        return batch._replace(reward=reward, successor=successor)

    def rollout_each(self, rows: Sequence[Rollout], episodes: int) -> list[Episodes]:
        return [(self.rollout(agent, task, episodes, rng), []) for agent, task, rng in rows]


def split_tasks(traces: Sequence[Trace], rule: Sequence[str], seed: int) -> dict[str, np.ndarray]:
    """Each task's name, and the indices of its traces. Every trace is in some task."""
    folders = [trace.folder for trace in traces]
    rule = list(rule) or ["folders" if len(set(folders)) > 1 else "clusters"]
    if rule == ["folders"]:
        labels = folders
    elif rule == ["clusters"]:
        labels = [f"cluster {index + 1}" for index in _cluster(traces, seed)]
    else:
        labels = [_first_match(trace, rule) for trace in traces]
        if unused := [pattern for pattern in rule if pattern not in labels]:
            raise InputError(
                f"No training trace is left for the pattern {unused[0]!r}. They have names such as "
                f"{traces[0].name}."
            )
    if len(set(labels)) < 2:
        raise InputError(f"tasks={rule} makes one task, and meta-training needs two or more.")
    return {label: np.flatnonzero(np.equal(labels, label)) for label in sorted(set(labels))}


def _first_match(trace: Trace, patterns: Sequence[str]) -> str:
    name = f"{trace.folder}/{trace.name}".lower()
    return next((p for p in patterns if fnmatchcase(name, f"*{p.lower()}*")), "(the rest)")


def _cluster(traces: Sequence[Trace], seed: int) -> np.ndarray:
    """k-means on each trace's mean rate, coefficient of variation and mean relative change."""
    from scipy.cluster.vq import kmeans, vq

    features = [(t.mean, t.variation, np.abs(np.diff(t.rates)).mean() / t.mean) for t in traces]
    points = np.log(np.add(features, [0, 0.05, 0.02]))
    points /= points.std(axis=0) + 1e-9
    count = min(MAX_CLUSTERS, max(len(traces) // 4, 2), len(traces))
    centroids, _ = kmeans(points, count, seed=rng_for(seed, "clusters"))
    return vq(points, centroids)[0]
