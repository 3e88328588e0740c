"""Training one seed, or several into one folder."""

import dataclasses
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self

from surefoot.base.checks import whole_number
from surefoot.cli.common import Command, Output, Pairs
from surefoot.cli.summary import one_run, several_runs
from surefoot.runs.folder import check_vacant, vacant_path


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


class Seeds(NamedTuple):
    seeds: range
    out: Path

    @classmethod
    def of(cls, first: int, count: int, out: Path | None, label: str) -> Self:
        out = out or vacant_path(label)
        seeds = range(first, first + whole_number("seeds", count, least=1))
        check_vacant(out)
        return cls(seeds, out)

    def train(self, training: ModuleType, job: Any, **options: Any) -> Output:
        """`training` has a method's `start`, `prepare` and `proceed`."""
        if len(self.seeds) == 1:
            return one_run(training.start(job, self.out, **options).summary)
        # Every folder first, so that `resume OUT` knows of the seeds that had not started.
        paths = [self.out / f"seed-{seed}" for seed in self.seeds]
        for seed, path in zip(self.seeds, paths, strict=True):
            training.prepare(dataclasses.replace(job, seed=seed), path)
        return several_runs(self.out, [training.proceed(path, **options).summary for path in paths])
