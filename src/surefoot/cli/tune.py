"""`surefoot tune`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import tyro

from surefoot.base.errors import InputError
from surefoot.cli.common import Output, parse_as
from surefoot.cli.summary import describe_run
from surefoot.cli.train import PPOCommand, read_defaults
from surefoot.cli.training import settings_in_flags
from surefoot.ppo.config import PPOConfig
from surefoot.runs.grid import settings_of
from surefoot.tuning.api import start_tuning
from surefoot.tuning.search_space import Variables, read_variables


@dataclass(frozen=True, kw_only=True)
class Tune(PPOCommand):
    """Search PPO's hyperparameters. A setting in a flag or in --config is fixed.

    The file may also hold trials, confirm_seeds and a [space] table. After --max-seconds, no
    further trial starts.
    """

    trials: int = 30
    """The number of settings to try. Each is one run of --steps, with a seed of its own."""
    space: Annotated[tuple[str, ...], tyro.conf.arg(metavar="SETTING=LOW:HIGH|A,B,C ...")] = ()
    """What to search in place of the default space, such as clip=0.1:0.3 epochs=4,10,20."""
    confirm_seeds: int = 5
    """Train the best settings and the baseline on this many fresh seeds."""
    early_stopping: bool = True
    """Stop a trial that is below the median after a quarter or half of its steps."""
    vectorize: tyro.conf.Suppress[bool | None] = None
    file_space: tyro.conf.Suppress[dict[str, Any] | None] = None
    fixed: tyro.conf.Suppress[tuple[str, ...]] = ()

    def run(self) -> Output:
        base, inputs = self.spec(PPOConfig(**settings_of(self.ppo)))
        result = start_tuning(
            base,
            self.out,
            trials=self.trials,
            space=self._variables(),
            fixed=self.fixed,
            confirm_seeds=self.confirm_seeds,
            early_stopping=self.early_stopping,
            parallel=self.parallel,
            ray=self.ray,
            callback=self.callback or None,
            **inputs,
        )
        return describe_run(result.summary)

    def _variables(self) -> Variables:
        """Flags add to the file's table, and win over it."""
        flags: dict[str, str] = {}
        for word in self.space:
            name, equals, values = word.partition("=")
            if not equals or name in flags:
                raise InputError(f"--space {word} must be SETTING=LOW:HIGH or SETTING=A,B,C, once.")
            if values.count(",") == 1 and not set(values) & set(":[("):
                values += ":choice"  # As in --grid, two values with a comma are not a range.
            flags[name] = values
        variables: Variables = {}
        for entries in filter(None, (self.file_space, flags)):
            variables |= read_variables(entries, lists_are_choices=False)
        return variables


def parse(arguments: Sequence[str]) -> Tune:
    """Once to learn the task and the config file, and again with those as the defaults."""
    first = parse_as(Tune, "tune", arguments)
    defaults, in_file = read_defaults(first, {"trials": 1, "confirm_seeds": 0}, "space")
    fixed = (*in_file, *settings_in_flags(PPOConfig.names(), arguments))
    return parse_as(Tune, "tune", arguments, default=Tune(**defaults, fixed=fixed))
