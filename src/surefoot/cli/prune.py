"""`surefoot prune`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import tyro

from surefoot.base.checks import convert_fields
from surefoot.cli.common import Amount, Group, Output, RunCommand, parse_as, read_settings
from surefoot.cli.summary import describe_run
from surefoot.pruning.config import PruneConfig
from surefoot.pruning.spec import PruneSpec, Sources
from surefoot.runs.folder import new_folder


@dataclass(frozen=True, kw_only=True)
class Settings(PruneConfig):
    """Flags override --config, which overrides these defaults."""

    params: Amount = None
    """The most parameters to keep, as a fraction such as 0.5 or 50%, or a count such as 100k."""
    macs: Amount = None
    """The most multiply-accumulates for one sample, as a fraction or a count such as 20M."""

    def __post_init__(self) -> None:
        """Skip the checks, since only the file and the flags together need to be valid."""


@dataclass(frozen=True, kw_only=True)
class Prune(RunCommand):
    """Prune channels, heads and blocks from a PyTorch network until it is within a budget."""

    model: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="MODEL")]
    """The model, as file.py:factory or the name or folder of a Hugging Face model."""
    data: Annotated[str, tyro.conf.arg(metavar="PATH")]
    """The data: an .npz file, a folder of images, or texts in .txt, .csv, .tsv or .jsonl."""
    weights: Annotated[str | None, tyro.conf.arg(metavar="FILE")] = None
    """Load weights from this safetensors file or weights-only checkpoint."""
    validation: Annotated[str | None, tyro.conf.arg(metavar="PATH")] = None
    """The data to report on. By default a part of --data is held out."""
    mean: tuple[float, ...] = ()
    """The mean to subtract from each channel, after 8-bit pixels are divided by 255."""
    std: tuple[float, ...] = ()
    """The standard deviation by which each channel is then divided."""
    size: int | None = None
    """Resize images, and crop a central square with this side."""
    resize: int | None = None
    """The length to which an image's short side is resized. It defaults to --size."""
    gray: bool = False
    """Convert images to greyscale, with one channel."""
    text_column: tuple[str, ...] = ()
    """The column of a table that holds the text, by name or by number from 1; two for a pair."""
    label_column: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """The column that holds the labels. Columns with usual names are found without these flags."""
    max_length: int | None = None
    """The most tokens in a sample. It defaults to 512, or 256 for a language model's .txt file."""
    ignore: tuple[str, ...] = ()
    """Keep all output channels of these layers, given by name or pattern."""
    forward: str | None = None
    """Call the model through this forward(model, inputs), given as file.py:name."""
    loss: str | None = None
    """Minimise this loss(outputs, labels), given as file.py:name."""
    score: str | None = None
    """Report this score(outputs, labels), given as file.py:name. Higher is better."""
    cost: str | None = None
    """Hold this cost(model), given as file.py:name, to --cost-share or --cost-limit."""
    seed: int = 0
    """The seed of every random choice. How far the search gets still depends on the clock."""
    out: Path | None = None
    """Write the run to this new or empty folder. It defaults to runs/MODEL-N."""
    config: Path | None = None
    """Read hyperparameters, and optionally the seed, from this TOML file."""
    pruning: Group[Settings] = Settings()

    def run(self) -> Output:
        config = PruneConfig(**dataclasses.asdict(self.pruning))
        with new_folder(self.out, self.model.rpartition(":")[2]) as out:
            from surefoot.pruning.api import METHOD, new_spec

            sources = msgspec.convert(self, Sources, from_attributes=True)
            functions = {name: getattr(self, name) for name in PruneSpec.code}
            spec = new_spec(config, self.seed, list(self.ignore), sources, functions)
            return describe_run(METHOD.start(spec, out, callback=self.callback).summary)


def parse(arguments: Sequence[str]) -> Prune:
    """Parse once to find the config file, and again with its values as the defaults."""
    first = parse_as(Prune, "prune", arguments)
    file, counts, _ = read_settings(first.config, PruneConfig.names(), {"seed": 0})
    settings = Settings(**file)
    convert_fields(settings)
    default = Prune(
        model=first.model, data=first.data, pruning=settings, seed=counts.get("seed", 0)
    )
    return parse_as(Prune, "prune", arguments, default=default)
