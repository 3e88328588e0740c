"""`adapt`: playing a task and updating in turns, and measuring what that gained."""

import contextlib
import copy
import dataclasses
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from surefoot.base.arguments import arguments_to_json
from surefoot.base.checks import whole_number
from surefoot.base.errors import InputError
from surefoot.base.seeds import rng_for
from surefoot.base.text import format_number
from surefoot.base.user_code import UNNAMED
from surefoot.core.compiler import Compiler
from surefoot.envs.factory import EnvLike
from surefoot.envs.registry import FAMILIES
from surefoot.envs.task_distribution import Task, TaskDistribution
from surefoot.meta.adapter import Adapter
from surefoot.meta.config import MetaConfig
from surefoot.meta.episodes import Stage
from surefoot.meta.paths import Paths
from surefoot.meta.rule import Rule
from surefoot.ppo.policy import Policy
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.folder import Record, RunFolder, require_empty_dir
from surefoot.runs.intervals import mean_and_margin
from surefoot.runs.progress import Progress
from surefoot.runs.recorder import recording

KIND = "adapt"


@dataclass(frozen=True)
class Adaptation:
    """What `adapt` returns. Its lists of numbers start before the first update."""

    policies: list[Policy]
    """One for each task."""
    tasks: list[Task]
    returns: np.ndarray
    """Of every episode played, by update, task and episode."""
    steps: int

    @property
    def policy(self) -> Policy:
        """The policy adapted to the first task."""
        return self.policies[0]

    @property
    def mean_returns(self) -> list[float]:
        return self.returns.mean(axis=(1, 2)).tolist()

    @property
    def intervals(self) -> list[tuple[float, float]]:
        """The 95% interval of each mean: over tasks, or with one task over episodes."""
        means, margins = mean_and_margin(self._samples.T)
        return list(zip((means - margins).tolist(), (means + margins).tolist(), strict=True))

    @property
    def improved(self) -> bool:
        """Whether the last return is above the first by more than chance would explain."""
        before, after = self._samples[[0, -1]]
        if len(self.tasks) > 1:
            gain, margin = mean_and_margin(after - before)
            return bool(gain > margin)
        margin = math.hypot(mean_and_margin(before)[1], mean_and_margin(after)[1])
        return len(after) > 1 and bool(after.mean() - before.mean() > margin)

    def caveat(self) -> str | None:
        if self.improved or len(self.returns) == 1:
            return None
        before, after = map(format_number, np.take(self.mean_returns, [0, -1]))
        return (
            f"Adapting brought no clear gain: the return went from {before} to {after}. Try more "
            "episodes or updates, or meta-train on tasks more like this one."
        )

    def __repr__(self) -> str:
        means = ", ".join(f"{mean:.4g}" for mean in self.mean_returns)
        return f"Adaptation(mean_returns=[{means}], tasks={len(self.tasks)})"

    @property
    def _samples(self) -> np.ndarray:
        return self.returns.mean(axis=2) if len(self.tasks) > 1 else self.returns[:, 0]


def adapt(
    policy: Policy,
    env: EnvLike,
    updates: int = 3,
    episodes: int = 40,
    seed: int = 0,
    *,
    task: Any = None,
    tasks: int | None = None,
    vary: Mapping[str, tuple[float, float]] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    horizon: int | None = None,
    learning_rate: float | None = None,
    max_kl: float | None = None,
    out: str | PathLike[str] | None = None,
    progress: bool = True,
) -> Adaptation:
    """Fit a copy of `policy` to a task, and measure the return after each update.

    Args:
        policy: A meta-trained policy, or any other. It is not changed.
        env: Any environment that `train` takes, played as it is; or a built-in family's name.
        updates: How many. One more batch is played after the last, to measure it.
        episodes: Whole episodes in each batch.
        seed: Picks the tasks and the episodes.
        task: The task to set, for a family.
        tasks: Draw this many from a family, and adapt to each. By default one is drawn from a
            built-in family or from `vary`, unless `task` or `env_kwargs` sets it.
        vary: Ranges to draw tasks from, as in `meta_train`.
        env_kwargs: Keyword arguments for making the environment.
        horizon: Cut episodes here. By default where meta-training did.
        learning_rate: In place of the policy's own inner learning rate.
        max_kl: In place of the policy's own caps on how far an update may move it.
        out: A new or empty folder for the adapted policy, its metrics and a report.
        progress: Whether to show progress on stderr.
    """
    family = TaskDistribution.of(env, env_kwargs, vary)
    built_in = isinstance(env, str) and env in FAMILIES and not env_kwargs
    drawn = 1 if tasks is None and task is None and (built_in or vary) else tasks
    plan = Plan(updates, episodes, seed, task, drawn, horizon, learning_rate, max_kl)
    result = run(policy, family, plan, None if out is None else Path(out), progress=progress)
    if caveat := result.caveat():
        warnings.warn(caveat, stacklevel=2)
    return result


@dataclass
class Plan:
    updates: int
    episodes: int
    seed: int
    task: Task
    tasks: int | None
    """How many to draw; if None, `task` is played."""
    horizon: int | None
    learning_rate: float | None
    max_kl: float | None

    def __post_init__(self) -> None:
        self.updates = whole_number("updates", self.updates, least=0)
        self.seed = whole_number("seed", self.seed, least=0)
        if self.task is not None and self.tasks is not None:
            raise InputError("task names one task, and tasks draws fresh ones. Give only one.")
        count = 1 if self.tasks is None else self.tasks
        sizes = MetaConfig(episodes=self.episodes, tasks=count, horizon=self.horizon)
        self.episodes, self.horizon = sizes.episodes, sizes.horizon
        self.tasks = self.tasks and sizes.tasks


def run(
    policy: Policy,
    family: TaskDistribution,
    plan: Plan,
    out: Path | None,
    *,
    origin: Record | None = None,
    progress: bool = True,
) -> Adaptation:
    """`origin` has the names of the policy's `source` and `network`, for the record."""
    adapter = Adapter(policy, learning_rate=plan.learning_rate, max_kl=plan.max_kl)
    if out is not None:
        require_empty_dir(out)
    family = family.with_task(plan.task)
    config, spec = Rule.of(policy).config, policy.agent.spec
    config = dataclasses.replace(config, horizon=plan.horizon or config.horizon)
    with contextlib.ExitStack() as stack:
        stage = Stage.for_policy(family, config, spec, Compiler())
        stack.callback(stage.close)
        rng = rng_for(plan.seed, "tasks to adapt to")
        tasks = [plan.task] if plan.tasks is None else stage.tasks.sample(plan.tasks, rng)
        stage.has_masks(tasks[0])  # A task that cannot be set is refused before a folder is made.
        paths, recorder = Paths(stage, tasks), None

        def checkpoint(policy: Policy, steps: int) -> Checkpoint:
            arrays, notes = policy.to_checkpoint()
            return Checkpoint(arrays | paths.arrays, notes | {"steps": steps})

        if out is not None:
            record = {"source": None, "network": UNNAMED if spec.custom_network else None}
            record |= (origin or {}) | _record(family, plan, tasks[0], config)
            folder = stack.enter_context(RunFolder.create(out, record, checkpoint(policy, 0)))
            recorder = stack.enter_context(recording(folder, checkpoint(policy, 0)))
        total = (plan.updates + 1) * len(tasks)
        bar = stack.enter_context(Progress(family.label, 0, total, shown=progress, unit="batches"))
        for result in _rounds(adapter, stage, tasks, plan, paths, bar):
            if recorder is not None:  # After each round, as a real machine's episodes are dear.
                low, high = result.intervals[-1]
                row = {"step": result.steps, "update": len(result.returns) - 1}
                recorder.log(row | {"return": result.mean_returns[-1], "margin": (high - low) / 2})
                recorder.save(checkpoint(result.policy, result.steps))
    return result


def _rounds(
    first: Adapter, stage: Stage, tasks: list[Task], plan: Plan, paths: Paths, bar: Progress
) -> Iterator[Adaptation]:
    """The result so far, after each batch has been played on every task."""
    adapters = [copy.copy(first) for _ in tasks]  # They share its compiled code.
    returns, steps, status = np.zeros((0, len(tasks), plan.episodes)), 0, ""
    for update in range(plan.updates + 1):
        earned = []
        for index, (task, adapter) in enumerate(zip(tasks, adapters, strict=True)):
            rng = rng_for(plan.seed, "adapting", update, index)
            batch = stage.play(adapter.policy.agent, task, plan.episodes, rng)
            earned.append(batch.reward.sum(axis=0, dtype=float))
            steps += int(np.count_nonzero(batch.valid))
            paths.keep(index, "after" if update else "before", batch)
            if update < plan.updates:
                adapter._learn(batch)
            if index == len(tasks) - 1:
                status = f"return {format_number(np.mean(earned))} after {update} updates"
            bar.advance(update * len(tasks) + index + 1, status)
        returns = np.concatenate([returns, [earned]])
        yield Adaptation([adapter.policy for adapter in adapters], tasks, returns, steps)


def _record(family: TaskDistribution, plan: Plan, task: Task, config: MetaConfig) -> Record:
    return {
        "kind": KIND,
        "env": family.env_factory.to_json(),
        "vary": family.vary,
        **vars(plan),
        "task": arguments_to_json({"task": task}),
        "horizon": config.horizon,
        "learning_rate": plan.learning_rate and float(plan.learning_rate),
        "max_kl": plan.max_kl and float(plan.max_kl),
    }
