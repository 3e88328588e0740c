"""Training one run, or a sweep of several into one folder."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro

from surefoot import api
from surefoot.base.checks import Config
from surefoot.base.config_file import parse_grid
from surefoot.base.errors import InputError
from surefoot.cli.common import Output, Pairs, SweepCommand, WrapperFlag
from surefoot.cli.summary import describe_run, describe_sweep
from surefoot.runs.folder import new_folder
from surefoot.runs.grid import expand_grid, list_seeds, settings_of
from surefoot.runs.spec import RunSpec
from surefoot.runs.sweep import start_sweep
from surefoot.runs.trainer import SweepOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyCommand(SweepCommand):
    """The flags that `train`, `meta-train` and `tune` share."""

    seed: int = 0
    """The random seed. One seed gives one result on a CPU."""
    out: Path | None = None
    """A new or empty folder for the run. The default is a numbered one in runs."""
    init: Path | None = None
    """A run or a policy file to start from."""
    env_kwargs: Pairs = ()
    """Keyword arguments for making the environment."""
    wrapper: WrapperFlag = ()
    """A Gymnasium wrapper, with literal arguments. Repeat it for more, the innermost first. By
    default, Atari and MiniGrid get their standard preprocessing; none turns that off."""
    file_wrappers: tyro.conf.Suppress[Any] = None
    network: str | None = None
    """Your own Equinox network, as file.py:name."""
    optimizer: str | None = None
    """An Optax optimiser or a function of the learning rate, such as optax:adamw."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training(PolicyCommand):
    seeds: int = 1
    """Train this many seeds, from --seed upward, each into OUT/seed-N."""
    grid: Annotated[tuple[str, ...], tyro.conf.arg(metavar="SETTING=A,B ...")] = ()
    """Train every combination of these values, such as clip=0.1,0.2, and rank them."""

    def train(
        self,
        config_type: type[Config],
        settings: Config,
        make_spec: Callable[[Any], tuple[RunSpec, dict[str, Any]]],
    ) -> Output:
        """`make_spec` gives the spec for a config, and the inputs that go with it."""
        seeds, grid = list_seeds(self.seeds, self.seed), parse_grid(self.grid)
        combinations = expand_grid(config_type, settings_of(settings), grid, len(seeds))
        spec, inputs = make_spec(combinations[0][1])
        options = SweepOptions(
            parallel=self.parallel, vectorize=self.vectorize, ray=self.ray, callback=self.callback
        )
        is_sweep = len(seeds) > 1 or bool(grid)
        if not is_sweep and (self.parallel, self.vectorize) != (None, None):
            raise InputError("--parallel and --vectorize apply to a sweep. Add --seeds or --grid.")
        with new_folder(self.out, spec.label) as out:
            method = api.KINDS[spec.kind].method
            if is_sweep:
                return describe_sweep(
                    start_sweep(method, spec, combinations, seeds, out, inputs, options)
                )
            result = method.start(spec, out, callback=self.callback, ray=self.ray, **inputs)
        return describe_run(result.summary)


def settings_in_flags(names: Iterable[str], arguments: Sequence[str]) -> list[str]:
    """Those of `names` that have a flag among the arguments."""
    flags = {word.partition("=")[0].replace("-", "_") for word in arguments}
    return [name for name in names if flags & {f"__{name}", f"__no_{name}"}]


def refuse_flags_in_grid(command: Training, arguments: Sequence[str]) -> None:
    if both := settings_in_flags(parse_grid(command.grid), arguments):
        raise InputError(f"{both[0]} is both in --grid and a flag of its own. Give only one.")
