"""The work on tasks. The same code runs in the training process, beside it and on Ray."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from surefoot.base.seeds import rng_for
from surefoot.core.devices import Devices
from surefoot.core.statistics import RunningMeanStd
from surefoot.core.trees import ModuleLike, Tree
from surefoot.envs.episodes import info_metrics
from surefoot.envs.task_distribution import Task, TaskDistribution
from surefoot.meta.baseline import discounted_returns
from surefoot.meta.config import MetaConfig
from surefoot.meta.maml import LossWeights, TaskBatch, TaskLearner
from surefoot.meta.params import MetaParams, Normalizers
from surefoot.meta.sampler import EnvSampler, TaskSampler, pad_time
from surefoot.ppo.agent import Agent
from surefoot.ppo.batch import Batch
from surefoot.ppo.policy import Policy
from surefoot.runs.checkpoint import Checkpoint

TASKS_AT_ONCE = 64


class TaskSpec(NamedTuple):
    """One task of an iteration. Its random numbers depend on these fields, not on the worker."""

    task: Task
    seed: int
    purpose: str
    iteration: int
    place: int
    """Among the iteration's tasks."""


class TaskResult(NamedTuple):
    """What comes back from a task; its batches stay with the worker."""

    returns: list[float]
    """The mean return of each batch."""
    infos: list[dict[str, float]]
    """For each batch, its success rate and its means of `info_keys`, if it has any."""
    steps: int
    step_kl: list[float]
    """How far each inner step moved the policy."""
    normalizers: Normalizers


class TaskWorker:
    """On an accelerator it works on many tasks at once, under `vmap`."""

    def __init__(self, sampler: TaskSampler, agent: Agent, config: MetaConfig) -> None:
        self.sampler, self.learner = sampler, TaskLearner(agent, config)
        self._observations = agent.spec.observations
        on_host = sampler.backend == "gymnasium" and not self._observations.image_leaves
        self.devices = Devices.find(config.device, prefer_cpu=on_host)
        self._kept: dict[int, list[TaskBatch]] = {}

    def rollout(
        self, params: MetaParams, tasks: Sequence[TaskSpec], keep: bool
    ) -> list[TaskResult]:
        """Adapt to each task. With `keep`, its batches are kept for `gradient`."""
        results = []
        for group in self._groups(tasks):
            with self.devices.use():
                adapted = self._adapt(params, group)
            for spec, (task_batches, result) in zip(group, adapted, strict=True):
                results.append(result)
                if keep:
                    self._kept[spec.place] = task_batches
        return results

    def gradient(
        self, params: MetaParams, tasks: Sequence[TaskSpec], loss_weights: LossWeights
    ) -> np.ndarray:
        """The sum over tasks, in float64, so that how they were shared out leaves no trace."""
        total = np.zeros((), np.float64)
        for group in self._groups(tasks):
            kept = _pad_alike([self._kept[spec.place] for spec in group])
            with self.devices.use():
                gradients = self.learner.gradient(*((params, each, loss_weights) for each in kept))
            total = sum(gradients, total)
        return total

    def _groups(self, tasks: Sequence[TaskSpec]) -> list[Sequence[TaskSpec]]:
        has_images = bool(self._observations.image_leaves)  # One task's may fill the memory.
        size = TASKS_AT_ONCE if self.devices.is_accelerator and not has_images else 1
        return [tasks[first : first + size] for first in range(0, len(tasks), size)]

    def _adapt(
        self, params: MetaParams, tasks: Sequence[TaskSpec]
    ) -> list[tuple[list[TaskBatch], TaskResult]]:
        """In each list here, the first index is the inner step and the second the task."""
        learner, config = self.learner, self.learner.config
        rngs = [rng_for(spec.seed, spec.purpose, spec.iteration, spec.place) for spec in tasks]
        adapted = [params] * len(tasks)
        batches: list[list[Batch]] = []
        task_batches: list[list[TaskBatch]] = []
        step_kl, infos = [], []
        for _ in range(config.inner_steps + 1):
            if task_batches:
                weights = learner.step(*zip(adapted, task_batches[-1], strict=True))
                few = jax.tree.map(lambda x: x[:, :2], task_batches[-1])  # An estimate will do.
                step_kl.append(learner.divergence(*zip(adapted, weights, few, strict=True)))
                adapted = [params._replace(weights=each) for each in weights]
            agents = map(learner.agent, adapted)
            rows = list(zip(agents, (spec.task for spec in tasks), rngs, strict=True))
            sampled = self.sampler.rollout_each(rows, config.episodes)
            batches.append(_pad_alike([batch for batch, _ in sampled]))
            infos.append([info_metrics(each, config.info_keys) for _, each in sampled])
            task_batches.append(learner.prepare(*zip(adapted, batches[-1], strict=True)))

        def finish(task: int) -> tuple[list[TaskBatch], TaskResult]:
            own = [each[task] for each in batches]
            returns = [float(batch.reward.sum(dtype=float)) / config.episodes for batch in own]
            steps = int(sum(np.count_nonzero(batch.valid) for batch in own))
            normalizers = self._measure(params.normalizers, own)
            result = TaskResult(
                returns,
                [each[task] for each in infos],
                steps,
                [each[task] for each in step_kl],
                normalizers,
            )
            return _pad_alike([each[task] for each in task_batches]), result

        return [finish(task) for task in range(len(tasks))]

    def _measure(self, like: Normalizers, batches: list[Batch]) -> Normalizers:
        config, layout = self.learner.config, self._observations
        observations = None if like.observation is None else RunningMeanStd.empty(layout.features)
        returns = RunningMeanStd.empty()
        for batch in batches:
            if observations is not None:
                observations = observations.update(layout.vector(batch.observation), batch.valid)
            if config.baseline == "critic":
                returns = returns.update(discounted_returns(batch, config.gamma), batch.valid)
        return Normalizers(observations, returns)


def _pad_alike(trees: list[Tree]) -> list[Tree]:
    """Pad every array along time, to the length of the longest."""
    if len(trees) == 1:
        return trees
    lengths = {len(x) for x in jax.tree.leaves(trees)}
    return trees if len(lengths) == 1 else pad_time(trees, max(lengths))


class RemoteTaskWorker(TaskWorker):
    """A worker in another process, which opens environments of its own."""

    def __init__(
        self,
        family: TaskDistribution,
        policy: Checkpoint,
        network: ModuleLike | str | None,
        config: MetaConfig,
    ) -> None:
        agent = Policy.from_checkpoint(policy, network).agent
        with contextlib.ExitStack() as resources, Devices.find(config.device).use():
            sampler = EnvSampler.for_policy(family, config, agent.spec, resources)
            super().__init__(sampler, agent, config)
            self.close = resources.pop_all().close
