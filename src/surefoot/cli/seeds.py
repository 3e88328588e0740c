"""Training one seed, or several into one folder."""

import dataclasses
import shlex
from pathlib import Path
from typing import Any

from surefoot.base.checks import whole_number
from surefoot.base.console import log_message
from surefoot.cli.common import Command, Output, Pairs
from surefoot.cli.summary import one_run, several_runs
from surefoot.runs.folder import new_folder
from surefoot.runs.kinds import module


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training(Command):
    """The flags that `train` and `meta-train` share."""

    seed: int = 0
    """One seed gives one result on a CPU."""
    seeds: int = 1
    """Train this many seeds, from --seed upward, each into OUT/seed-N."""
    out: Path | None = None
    """A new or empty folder for the run. By default a numbered one in runs."""
    init: Path | None = None
    """A run or a policy file to start from."""
    env_kwargs: Pairs = ()
    """Keyword arguments for making the environment."""
    network: str | None = None
    """Your own Equinox network, as file.py:name."""
    optimizer: str | None = None
    """An Optax optimiser or a function of the learning rate, such as optax:adamw."""

    def train(self, method: str, job: Any, label: str, **options: Any) -> Output:
        """`method` names the module that has its `start`, `prepare` and `proceed`."""
        seeds = range(job.seed, job.seed + whole_number("seeds", self.seeds, least=1))
        with new_folder(self.out, label) as out:
            training = module(method)
            if len(seeds) == 1:
                return one_run(training.start(job, out, **options).summary)
            # Every folder first, so that `resume OUT` knows of the seeds that had not started.
            paths = [out / f"seed-{seed}" for seed in seeds]
            for seed, path in zip(seeds, paths, strict=True):
                training.prepare(dataclasses.replace(job, seed=seed), path)
        try:
            return several_runs(out, [training.proceed(path, **options).summary for path in paths])
        except (KeyboardInterrupt, SystemExit):
            log_message(f"For all the seeds: surefoot resume {shlex.quote(str(out))}")
            raise
