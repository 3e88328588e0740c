"""The work on tasks. The same code runs in the training process, beside it and on Ray."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from surefoot.base.seeds import rng_for
from surefoot.core.compiler import Compiler, find_device
from surefoot.core.statistics import RunningMeanStd
from surefoot.envs.task_distribution import Task, TaskDistribution
from surefoot.meta.baseline import discounted_returns
from surefoot.meta.config import MetaConfig
from surefoot.meta.episodes import Stage, lengthen
from surefoot.meta.learner import Learner
from surefoot.meta.objective import Lesson, Weighting
from surefoot.meta.weights import Scales, Start
from surefoot.ppo.agent import Agent
from surefoot.ppo.batch import Batch
from surefoot.ppo.policy import Policy
from surefoot.runs.checkpoint import Checkpoint


class Assignment(NamedTuple):
    """One task of a round. Its random numbers depend on `key` alone, not on who plays it."""

    task: Task
    key: tuple[int, str, int, int]
    """The run's seed, the round's purpose and number, and the task's place in it."""


class Outcome(NamedTuple):
    """What comes back from a task; its batches stay where they were played."""

    returns: list[float]
    """The mean return of each batch."""
    steps: int
    step_kl: list[float]
    """How far each inner step moved the policy."""
    scales: Scales


class Runner:
    def __init__(self, stage: Stage, agent: Agent, config: MetaConfig, compiler: Compiler) -> None:
        self.stage, self.learner = stage, Learner(agent, config, compiler)
        on_python = stage.backend == "gymnasium" and not stage.observations.image_parts
        self._device = find_device(config.device, prefer_cpu=on_python)
        self._kept: dict[int, tuple[Any, list[Lesson]]] = {}

    @classmethod
    def build(
        cls, family: TaskDistribution, policy: Checkpoint, network: Any, config: MetaConfig
    ) -> "Runner":
        """A runner in another process."""
        agent, compiler = Policy.from_checkpoint(policy, network).agent, Compiler()
        stage = Stage.for_policy(family, config, agent.spec, compiler)
        return cls(stage, agent, config, compiler)

    def play(self, start: Start, assignments: Sequence[Assignment], keep: bool) -> list[Outcome]:
        """Adapt to each task. With `keep`, its batches replace those of its place in the round."""
        outcomes = []
        for task, key in assignments:
            with self._working():
                lessons, outcome = self._adapt(start, task, rng_for(*key))
            outcomes.append(outcome)
            if keep:
                length = max(len(lesson.decisions.action) for lesson in lessons)
                self._kept[key[-1]] = key, lengthen(lessons, length)
        return outcomes

    def gradient(
        self, start: Start, assignments: Sequence[Assignment], weighting: Weighting
    ) -> Any:
        """The sum over tasks, in float64, so that how they were shared out leaves no trace."""
        total: Any = np.float64(0)
        for _, key in assignments:
            played, lessons = self._kept[key[-1]]
            assert played == key
            with self._working():
                total = total + self.learner.gradient(start, lessons, weighting)
        return total

    def close(self) -> None:
        self.stage.close()

    def _adapt(self, start: Start, task: Task, rng: Any) -> tuple[list[Lesson], Outcome]:
        learner, config = self.learner, self.learner.config
        batches: list[Batch] = []
        lessons: list[Lesson] = []
        moved = []
        for _ in range(config.inner_steps + 1):
            if lessons:
                weights = learner.step(start, lessons[-1])
                few = jax.tree.map(lambda x: x[:, :2], lessons[-1])  # It is only a guide.
                moved.append(learner.divergence(start, weights, few))
                start = start._replace(weights=weights)
            batches.append(self.stage.play(learner.agent(start), task, config.episodes, rng))
            lessons.append(learner.prepare(start, batches[-1]))
        returns = [float(batch.reward.sum(dtype=float)) / config.episodes for batch in batches]
        steps = sum(np.count_nonzero(batch.valid) for batch in batches)
        return lessons, Outcome(returns, int(steps), moved, self._measure(start.scales, batches))

    def _measure(self, like: Scales, batches: list[Batch]) -> Scales:
        config, layout = self.learner.config, self.stage.observations
        seen, returns = (
            like.observation and RunningMeanStd.empty(layout.features),
            RunningMeanStd.empty(),
        )
        for batch in batches:
            seen = seen and seen.update(layout.vector(batch.observation), batch.valid)
            if config.baseline == "critic":
                returns = returns.update(discounted_returns(batch, config.gamma), batch.valid)
        return Scales(seen, returns)

    @contextlib.contextmanager
    def _working(self) -> Any:
        with jax.default_device(self._device):
            yield
