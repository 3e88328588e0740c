"""`surefoot resume`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from surefoot import api
from surefoot.cli.common import Command, Count, Output, parse_as
from surefoot.cli.summary import each_in_turn, several_runs
from surefoot.runs.folder import find_runs
from surefoot.runs.kinds import kind_of


@dataclass(frozen=True, kw_only=True)
class Resume(Command):
    """Go on with a run from its last checkpoint. This imports the code that the run names."""

    path: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]
    """A run, or a folder of runs such as --seeds makes."""
    steps: Count = None
    """A new total. Schedules stretch to it."""
    iterations: Count = None
    """For meta-training, a new total in place of --steps."""
    ray: Annotated[str | None, tyro.conf.arg(metavar="ADDRESS")] = None
    """For meta-training, a Ray cluster to work on. The run does not remember its last one."""
    budget: Count = None
    """For a minimisation, a new total of evaluations."""
    fun: str | None = None
    """For a minimisation, its function, if the run could not name it or it has moved."""
    max_seconds: float | None = None
    """A time limit in place of the run's own."""
    workers: int | None = None
    """A worker count in place of the run's own."""
    eval_episodes: int | None = None
    """Episodes in each evaluation, in place of the run's own; 0 turns evaluation off."""
    env: str | None = None
    """The environment, if the run could not name it or it has moved."""
    eval_env: str | None = None
    """Likewise, evaluation's environment."""
    network: str | None = None
    """Likewise, your own network."""
    optimizer: str | None = None
    """Likewise, your own optimiser."""
    curiosity_model: str | None = None
    """Likewise, your own curiosity model."""

    def run(self) -> Output:
        runs = find_runs(self.path)
        runs = [run for run in runs if kind_of(run).resume] or runs
        flags = {name: value for name, value in vars(self).items() if name not in ("json", "path")}
        summaries = [api.resume_run(run, **flags).summary for run in runs]
        if runs != [self.path] and all("backend" in summary for summary in summaries):
            return several_runs(self.path, summaries)
        return each_in_turn(summaries)


def parse(arguments: Sequence[str]) -> Resume:
    return parse_as(Resume, "resume", arguments)
