"""The work on tasks. The same code runs in the training process, beside it and on Ray."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from surefoot.base.seeds import rng_for
from surefoot.core.compiler import find_device
from surefoot.core.statistics import RunningMeanStd
from surefoot.core.trees import ModuleLike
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
    steps: int
    step_kl: list[float]
    """How far each inner step moved the policy."""
    normalizers: Normalizers


class TaskWorker:
    def __init__(self, sampler: TaskSampler, agent: Agent, config: MetaConfig) -> None:
        self.sampler, self.learner = sampler, TaskLearner(agent, config)
        self._observations = agent.spec.observations
        on_host = sampler.backend == "gymnasium" and not self._observations.image_leaves
        self._device = find_device(config.device, prefer_cpu=on_host)
        self._kept: dict[int, list[TaskBatch]] = {}

    def rollout(
        self, params: MetaParams, tasks: Sequence[TaskSpec], keep: bool
    ) -> list[TaskResult]:
        """Adapt to each task. With `keep`, its batches are kept for `gradient`."""
        results = []
        for spec in tasks:
            rng = rng_for(spec.seed, spec.purpose, spec.iteration, spec.place)
            with jax.default_device(self._device):
                task_batches, result = self._adapt(params, spec.task, rng)
            results.append(result)
            if keep:
                length = max(len(task_batch.trajectories.action) for task_batch in task_batches)
                self._kept[spec.place] = pad_time(task_batches, length)
        return results

    def gradient(
        self, params: MetaParams, tasks: Sequence[TaskSpec], loss_weights: LossWeights
    ) -> np.ndarray:
        """The sum over tasks, in float64, so that how they were shared out leaves no trace."""
        total = np.zeros((), np.float64)
        for spec in tasks:
            task_batches = self._kept[spec.place]
            with jax.default_device(self._device):
                total = total + self.learner.gradient(params, task_batches, loss_weights)
        return total

    def _adapt(
        self, params: MetaParams, task: Task, rng: np.random.Generator
    ) -> tuple[list[TaskBatch], TaskResult]:
        learner, config = self.learner, self.learner.config
        batches: list[Batch] = []
        task_batches: list[TaskBatch] = []
        step_kl = []
        for _ in range(config.inner_steps + 1):
            if task_batches:
                weights = learner.step(params, task_batches[-1])
                few = jax.tree.map(lambda x: x[:, :2], task_batches[-1])  # An estimate will do.
                step_kl.append(learner.divergence(params, weights, few))
                params = params._replace(weights=weights)
            batches.append(self.sampler.rollout(learner.agent(params), task, config.episodes, rng))
            task_batches.append(learner.prepare(params, batches[-1]))
        returns = [float(batch.reward.sum(dtype=float)) / config.episodes for batch in batches]
        steps = sum(np.count_nonzero(batch.valid) for batch in batches)
        return task_batches, TaskResult(
            returns, int(steps), step_kl, self._measure(params.normalizers, batches)
        )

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
        with contextlib.ExitStack() as resources:
            sampler = EnvSampler.for_policy(family, config, agent.spec, resources)
            super().__init__(sampler, agent, config)
            self.close = resources.pop_all().close
