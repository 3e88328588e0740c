"""`surefoot meta-train`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from surefoot.base.checks import convert_fields
from surefoot.cli.common import Count, Output, Pairs, keywords, parse_as, read_settings
from surefoot.cli.seeds import Training
from surefoot.envs.task_distribution import TaskDistribution
from surefoot.meta.config import MetaConfig
from surefoot.meta.job import MetaJob
from surefoot.meta.presets import preset_or_defaults


@dataclass(frozen=True, kw_only=True)
class Settings(MetaConfig):
    """Flags win over --config, and that over the family's preset, and that over these defaults."""

    def __post_init__(self) -> None:
        """Unchecked, since only preset, file and flags together need to make sense."""


@dataclass(frozen=True, kw_only=True)
class MetaTrain(Training):
    """Train a policy that adapts to a new task of a family in a few episodes."""

    family: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="FAMILY")]
    """navigation, corners, cheetah-direction, cheetah-velocity, ant-direction, your own as
    file.py:name, or any environment with --vary."""
    iterations: Count = None
    """By default the preset's, or 200."""
    steps: Count = None
    """The length in environment steps, such as 10M, in place of --iterations."""
    vary: Pairs = ()
    """Ranges of the environment's keyword arguments or attributes, such as g=5,15."""
    ray: Annotated[str | None, tyro.conf.arg(metavar="ADDRESS")] = None
    """Work on this Ray cluster: HOST:PORT, or auto."""
    config: Path | None = None
    """A TOML file of settings. It may also hold iterations, steps, seed, [vary], [env_kwargs]."""
    meta: Annotated[Settings, tyro.conf.arg(prefix_name=False), tyro.conf.OmitArgPrefixes] = (
        Settings()
    )
    tables: tyro.conf.Suppress[Any] = None

    def run(self) -> Output:
        kwargs, vary = (self.tables[k] | keywords(getattr(self, k)) for k in ("env_kwargs", "vary"))
        job = MetaJob.of(
            TaskDistribution.of(self.family, kwargs, vary),
            MetaConfig(**dataclasses.asdict(self.meta)),
            self.seed,
            self.iterations,
            self.steps,
            network=self.network,
            optimizer=self.optimizer,
            init=self.init,
        )
        return self.train("meta.training", job, job.family.label, ray=self.ray)


def parse(arguments: Sequence[str]) -> MetaTrain:
    """Once to learn the family and the config file, and again with those as the defaults."""
    first = parse_as(MetaTrain, "meta-train", arguments)
    least = {"iterations": 1, "steps": 1, "seed": 0}
    file, counts, tables = read_settings(
        first.config, MetaConfig.names(), least, "env_kwargs", "vary"
    )
    if first.iterations is not None or first.steps is not None:
        counts = {name: count for name, count in counts.items() if name == "seed"}
    settings = Settings(**preset_or_defaults(first.family).settings | file)
    convert_fields(settings)
    default = MetaTrain(family=first.family, meta=settings, tables=tables, **counts)  # type: ignore[arg-type]
    return parse_as(MetaTrain, "meta-train", arguments, default=default)
