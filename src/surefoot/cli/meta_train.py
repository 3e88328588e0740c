"""`surefoot meta-train`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from surefoot.base.checks import convert_fields
from surefoot.base.config_file import parse_pairs
from surefoot.cli.common import (
    Count,
    Group,
    Output,
    Pairs,
    chosen_wrappers,
    parse_as,
    read_settings,
)
from surefoot.cli.training import Training, refuse_flags_in_grid
from surefoot.envs.task_distribution import TaskDistribution
from surefoot.meta.config import MetaConfig
from surefoot.meta.presets import preset_or_defaults
from surefoot.meta.spec import MetaSpec


@dataclass(frozen=True, kw_only=True)
class Settings(MetaConfig):
    """Flags win over --config, and that over the family's preset, and that over these defaults."""

    def __post_init__(self) -> None:
        """Unchecked, since only preset, file and flags together need to make sense."""


@dataclass(frozen=True, kw_only=True)
class MetaTrain(Training):
    """Meta-train a policy with MAML, so that it adapts to a new task in a few episodes."""

    family: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="FAMILY")]
    """navigation, corners, cheetah-direction, cheetah-velocity, ant-direction,
    Meta-World/ML1-reach-v3, your own as file.py:name, or any environment with --vary."""
    iterations: Count = None
    """The number of iterations. The default is the preset's, or 200."""
    steps: Count = None
    """The length in environment steps, such as 10M, in place of --iterations."""
    vary: Pairs = ()
    """Ranges of the environment's keyword arguments or attributes, such as g=5,15."""
    config: Path | None = None
    """A TOML file of settings. It may also hold iterations, steps, seed, wrappers, [vary] and
    [env_kwargs]."""
    meta: Group[Settings] = Settings()
    tables: tyro.conf.Suppress[dict[str, dict[str, Any]] | None] = None

    def run(self) -> Output:
        return self.train(MetaConfig, self.meta, self._spec)

    def _spec(self, config: MetaConfig) -> tuple[MetaSpec, dict[str, Any]]:
        tables = self.tables or {}
        kwargs = tables["env_kwargs"] | parse_pairs(self.env_kwargs)
        return MetaSpec.of(
            TaskDistribution.of(
                self.family,
                kwargs,
                tables["vary"] | parse_pairs(self.vary, attributes=True),
                chosen_wrappers(self.wrapper, self.file_wrappers),
            ),
            config,
            seed=self.seed,
            iterations=self.iterations,
            steps=self.steps,
            init=self.init,
            network=self.network,
            optimizer=self.optimizer,
        )


def parse(arguments: Sequence[str]) -> MetaTrain:
    """Once to learn the family and the config file, and again with those as the defaults."""
    first = parse_as(MetaTrain, "meta-train", arguments)
    refuse_flags_in_grid(first, arguments)
    least = {"iterations": 1, "steps": 1, "seed": 0}
    file, counts, tables = read_settings(
        first.config, [*MetaConfig.names(), "wrappers"], least, "env_kwargs", "vary"
    )
    if first.iterations is not None or first.steps is not None:
        counts = {name: count for name, count in counts.items() if name == "seed"}
    wrappers = file.pop("wrappers", None)
    settings = Settings(**preset_or_defaults(first.family).settings | file)
    convert_fields(settings)
    default = MetaTrain(
        family=first.family,
        meta=settings,
        file_wrappers=wrappers,
        tables=tables,
        **counts,  # type: ignore[arg-type]
    )
    return parse_as(MetaTrain, "meta-train", arguments, default=default)
