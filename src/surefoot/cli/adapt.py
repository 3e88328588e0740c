"""`surefoot adapt`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from surefoot import api
from surefoot.base.config_file import parse_pairs, parse_value
from surefoot.base.user_code import code_name
from surefoot.cli.common import (
    Group,
    Output,
    Pairs,
    RunCommand,
    WrapperFlag,
    chosen_wrappers,
    parse_as,
)
from surefoot.cli.origin import Origin
from surefoot.cli.summary import describe_run
from surefoot.envs.task_distribution import Task, TaskDistribution, draws_tasks
from surefoot.meta.spec import MetaSpec
from surefoot.runs.config import RunConfig
from surefoot.runs.folder import BEST, new_folder


@dataclass(frozen=True, kw_only=True)
class Adapt(RunCommand):
    """Fit a copy of a policy to a new task. This imports the code that the run names."""

    path: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]
    """A run; or a policy file, with --env."""
    updates: int = 3
    """The number of gradient updates."""
    episodes: int = 40
    """The number of episodes for each update."""
    tasks: int | None = None
    """Draw this many fresh tasks, and adapt to each; the first one's policy is saved. By default
    one is drawn from the run's family, unless --task, --env or --env-kwargs sets it."""
    task: str | None = None
    """The task to set, such as 0.3,-0.2 or g=12."""
    env: str | None = None
    """Adapt to this environment or family, not the run's."""
    env_kwargs: Pairs = ()
    """Keyword arguments for making the environment."""
    wrapper: WrapperFlag = ()
    """A wrapper in place of the run's. Repeat it for more, or give none."""
    vary: Pairs = ()
    """Ranges to draw tasks from, in place of the run's."""
    horizon: int | None = None
    """Cut episodes here. The default is meta-training's horizon."""
    learning_rate: float | None = None
    """A learning rate in place of the policy's own inner one."""
    max_kl: float | None = None
    """The largest KL divergence of an update, in place of the policy's own limits."""
    info_keys: tuple[str, ...] = ()
    """The entries of each episode's last info to show. The default is the run's."""
    best: bool = False
    """Start from the policy that did best in validation, even if the run ended on another."""
    network: str | None = None
    """Your own network, if the run could not name it."""
    seed: int = 0
    """The random seed, which picks the tasks and the episodes."""
    out: Path | None = None
    """A new or empty folder for the adapted policy. The default is runs/ENV-adapted-N."""
    run_config: Group[RunConfig] = RunConfig(checkpoint_seconds=0)

    def run(self) -> Output:
        origin, vary = Origin.of(self.path), parse_pairs(self.vary, attributes=True)
        family = origin.family(
            self.env, parse_pairs(self.env_kwargs), chosen_wrappers(self.wrapper)
        )
        family = TaskDistribution.of(family.env_factory, vary=vary) if vary else family
        network = origin.network(self.network)
        from surefoot.meta.adaptation import start_adapting

        task, count = self._tasks(origin)
        policy = api.load(self.path, network, best=self.best)
        with new_folder(self.out, f"{family.label}-adapted") as out:
            result = start_adapting(
                policy,
                family,
                out,
                source=str(self.path / BEST if self.best and self.path.is_dir() else self.path),
                network=code_name(network),
                updates=self.updates,
                episodes=self.episodes,
                seed=self.seed,
                task=task,
                tasks=count,
                horizon=self.horizon,
                learning_rate=self.learning_rate,
                max_kl=self.max_kl,
                info_keys=self.info_keys or origin.info_keys,
                config=self.run_config,
                callback=self.callback,
            )
        return describe_run(result.summary)

    def _tasks(self, origin: Origin) -> tuple[Task, int | None]:
        """The task to set, and how many to draw instead."""
        if self.task is not None:
            if "=" in self.task:
                return parse_pairs(self.task.split(), attributes=True), self.tasks
            return parse_value(self.task), self.tasks
        if self.tasks is not None:
            return None, self.tasks
        if self.vary or draws_tasks(self.env, self.env_kwargs):
            return None, 1
        if self.env or self.env_kwargs:
            return None, None
        return (None, 1) if isinstance(origin.spec, MetaSpec) else (origin.task(), None)


def parse(arguments: Sequence[str]) -> Adapt:
    return parse_as(Adapt, "adapt", arguments)
