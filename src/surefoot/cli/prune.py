"""`surefoot prune`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from surefoot.base.checks import convert_fields, whole_number
from surefoot.cli.common import Amount, Command, Output, parse_as, read_settings
from surefoot.cli.summary import pruned
from surefoot.pruning.config import PruneConfig
from surefoot.pruning.job import FUNCTIONS, Job
from surefoot.runs.folder import new_folder


@dataclass(frozen=True, kw_only=True)
class Settings(PruneConfig):
    """Flags win over --config, and that over these defaults."""

    params: Amount = None
    """The most parameters to keep: a share such as 0.5 or 50%, or a count such as 100k."""
    macs: Amount = None
    """The most multiply-accumulates for one sample: a share, or a count such as 20M."""

    def __post_init__(self) -> None:
        """Unchecked, since only file and flags together need to make sense."""


@dataclass(frozen=True, kw_only=True)
class Prune(Command):
    """Shrink a PyTorch network to a budget."""

    model: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="MODEL")]
    """file.py:factory, or the name or the folder of a Hugging Face image classifier."""
    data: Annotated[str, tyro.conf.arg(metavar="PATH")]
    """An .npz file with images and labels, or a folder of pictures."""
    weights: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None
    """A safetensors file or a weights-only checkpoint, unless the factory loads its own."""
    validation: Annotated[str | None, tyro.conf.arg(metavar="PATH")] = None
    """Data to report on. By default a part of --data is held out."""
    mean: tuple[float, ...] = ()
    """Subtracted from each channel, after 8-bit pixels are divided by 255."""
    std: tuple[float, ...] = ()
    """What each channel is then divided by."""
    size: int | None = None
    """Scale pictures, and cut out a central square with this side."""
    resize: int | None = None
    """What their short side is scaled to first. By default --size."""
    gray: bool = False
    """Read pictures with one channel."""
    ignore: tuple[str, ...] = ()
    """Layers that keep their output channels, by name or pattern."""
    forward: str | None = None
    """forward(model, inputs), as file.py:name."""
    loss: str | None = None
    """loss(outputs, labels), as file.py:name."""
    score: str | None = None
    """score(outputs, labels), as file.py:name. Higher is better."""
    cost: str | None = None
    """cost(model), as file.py:name, for --cost-share or --cost-limit."""
    seed: int = 0
    """Fixes every random choice. How far the search gets still depends on the clock."""
    out: Path | None = None
    """A new or empty folder for the run. By default runs/MODEL-N."""
    config: Path | None = None
    """A TOML file of pruning settings. It may also hold seed."""
    pruning: Annotated[Settings, tyro.conf.arg(prefix_name=False), tyro.conf.OmitArgPrefixes] = (
        Settings()
    )

    def run(self) -> Output:
        config = PruneConfig(**dataclasses.asdict(self.pruning))
        seed = whole_number("seed", self.seed, least=0)
        with new_folder(self.out, self.model.rpartition(":")[2]) as out:
            from surefoot.pruning import running

            return pruned(running.start(self._job(config, seed), out, shown=True).summary)

    def _job(self, config: PruneConfig, seed: int) -> Job:
        from surefoot.pruning.sources.sources import Sources
        from surefoot.pruning.subject import ignored_names

        sources = Sources(**{f.name: getattr(self, f.name) for f in dataclasses.fields(Sources)})
        opened = sources.open(seed)
        return Job(
            config=config,
            seed=seed,
            ignore=ignored_names(opened["model"], self.ignore),
            sources=sources.to_json(),
            **opened,
            **{name: getattr(self, name) for name in FUNCTIONS},
        )


def parse(arguments: Sequence[str]) -> Prune:
    """Once to learn the config file, and again with that as the defaults."""
    first = parse_as(Prune, "prune", arguments)
    file, counts, _ = read_settings(first.config, PruneConfig.names(), {"seed": 0})
    convert_fields(settings := Settings(**file))
    default = Prune(model=first.model, data=first.data, pruning=settings, **counts)  # type: ignore[arg-type]
    return parse_as(Prune, "prune", arguments, default=default)
