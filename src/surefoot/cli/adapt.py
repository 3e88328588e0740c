"""`surefoot adapt`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from surefoot import api
from surefoot.base.config_file import parse_value
from surefoot.base.console import log_message
from surefoot.base.text import format_number, format_table
from surefoot.base.user_code import code_name
from surefoot.cli.common import Command, Output, Pairs, keywords, parse_as
from surefoot.cli.origin import Origin
from surefoot.envs.registry import FAMILIES
from surefoot.envs.task_distribution import TaskDistribution
from surefoot.meta.job import recorded_task
from surefoot.runs.folder import REPORT, new_folder


@dataclass(frozen=True, kw_only=True)
class Adapt(Command):
    """Fit a copy of a policy to a new task. This imports the code that the run names."""

    path: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]
    """A run; or a policy file, with --env."""
    updates: int = 3
    """How many."""
    episodes: int = 40
    """Whole episodes for each update."""
    tasks: int | None = None
    """Draw this many fresh tasks, and adapt to each; the first one's policy is saved. By default
    one is drawn from the run's family, unless --task, --env or --env-kwargs sets it."""
    task: str | None = None
    """The task to set, such as 0.3,-0.2 or g=12."""
    env: str | None = None
    """Adapt to this environment or family, not the run's."""
    env_kwargs: Pairs = ()
    """Keyword arguments for making the environment."""
    vary: Pairs = ()
    """Ranges to draw tasks from, in place of the run's."""
    horizon: int | None = None
    """Cut episodes here. By default where meta-training did."""
    learning_rate: float | None = None
    """In place of the policy's own inner learning rate."""
    max_kl: float | None = None
    """In place of the policy's own caps on how far an update may move it."""
    best: bool = False
    """Start from the policy that did best in validation, not the latest."""
    network: str | None = None
    """Your own network, if the run could not name it."""
    seed: int = 0
    """Picks the tasks and the episodes."""
    out: Path | None = None
    """A new or empty folder for the adapted policy. By default runs/ENV-adapted-N."""

    def run(self) -> Output:
        origin, vary = Origin.of(self.path), keywords(self.vary)
        family = origin.family(self.env, keywords(self.env_kwargs))
        family = TaskDistribution.of(family.env_factory, vary=vary) if vary else family
        network = origin.network(self.network)
        from surefoot.meta.adaptation import Plan, run

        caps = self.horizon, self.learning_rate, self.max_kl
        task, count = self._tasks(origin)
        plan = Plan(self.updates, self.episodes, self.seed, task, count, *caps)
        policy = api.load(self.path, network, best=self.best)
        names = {"source": str(self.path), "network": code_name(network)}
        with new_folder(self.out, f"{family.label}-adapted") as out:
            result = run(policy, family, plan, out, origin=names)
        if caveat := result.caveat():
            log_message(f"warning: {caveat}")

        means, intervals = result.mean_returns, result.intervals
        data = {"mean_returns": means, "intervals": intervals, "improved": result.improved}
        rows = [
            [str(k), format_number(mean), " to ".join(map(format_number, intervals[k]))]
            for k, mean in enumerate(means)
        ]
        count = len(result.tasks)
        lines = [
            f"{family.label}, {count} task{'s' * (count > 1)}, {plan.episodes} episodes an update",
            format_table([["updates", "return", "95% interval"], *rows]),
            f"Adapted policy{' for the first task' * (count > 1)}: {out}",
            f"Report: {out / REPORT}",
        ]
        return Output(data | {"steps": result.steps, "path": str(out)}, "\n".join(lines))

    def _tasks(self, origin: Origin) -> tuple[Any, int | None]:
        """The task to set, and how many to draw instead."""
        if self.task is not None:
            named = "=" in self.task
            return keywords((tuple(self.task.split()),)) if named else parse_value(
                self.task
            ), self.tasks
        if self.tasks is not None:
            return None, self.tasks
        if self.vary or (self.env in FAMILIES and not self.env_kwargs):
            return None, 1
        if self.env or self.env_kwargs or origin.record is None:
            return None, None
        return (
            (None, 1) if origin.record["kind"] == "meta" else (recorded_task(origin.record), None)
        )


def parse(arguments: Sequence[str]) -> Adapt:
    return parse_as(Adapt, "adapt", arguments)
