"""`surefoot resume`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from surefoot import api
from surefoot.base.errors import NothingToResumeError
from surefoot.cli.common import Count, Output, SweepCommand, WrapperFlag, chosen_wrappers, parse_as
from surefoot.cli.summary import describe_run, describe_runs, describe_sweep
from surefoot.runs.folder import find_runs
from surefoot.runs.grid import SweepRecord


@dataclass(frozen=True, kw_only=True)
class Resume(SweepCommand):
    """Resume a run from its last checkpoint. This imports the code that the run names."""

    path: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]
    """A run, a sweep, or any other folder of runs."""
    steps: Count = None
    """A new total number of steps. Schedules stretch to it."""
    iterations: Count = None
    """For meta-training, a new total in place of --steps."""
    budget: Count = None
    """For a minimisation, a new total of evaluations."""
    trials: Count = None
    """For a search of hyperparameters, a new total of trials."""
    fun: str | None = None
    """For a minimisation, its function or command, if the run could not name it or it has moved."""
    max_seconds: float | None = None
    """A time limit in place of the run's own."""
    workers: int | None = None
    """A worker count in place of the run's own."""
    eval_episodes: int | None = None
    """The episodes in each evaluation, in place of the run's own; 0 turns evaluation off."""
    env: str | None = None
    """The environment, if the run could not name it or it has moved."""
    wrapper: WrapperFlag = ()
    """Each of the wrappers, if the run could not name them or they have moved."""
    eval_env: str | None = None
    """The environment for evaluation, if the run could not name it or it has moved."""
    network: str | None = None
    """Your own network, if the run could not name it or it has moved."""
    optimizer: str | None = None
    """Your own optimiser, if the run could not name it or it has moved."""
    curiosity_model: str | None = None
    """Your own curiosity model, if the run could not name it or it has moved."""

    def run(self) -> Output:
        flags = {name: value for name, value in vars(self).items() if name not in ("json", "path")}
        flags["wrappers"] = chosen_wrappers(flags.pop("wrapper"))
        if SweepRecord.find(self.path):
            return describe_sweep(api.resume_folder(self.path, **flags))
        runs, summaries = find_runs(self.path), []
        for run in runs:
            try:
                summaries.append(api.kind_of(run).method.resume(run, **flags).summary)
            except NothingToResumeError:
                if run == runs[-1] and not summaries:
                    raise
        if runs == [self.path]:
            return describe_run(summaries[0])
        return describe_runs(self.path, summaries)


def parse(arguments: Sequence[str]) -> Resume:
    return parse_as(Resume, "resume", arguments)
