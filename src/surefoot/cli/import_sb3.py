"""`surefoot import-sb3`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

import surefoot
from surefoot.base.errors import InputError
from surefoot.cli.common import Command, Output, Pairs, keywords, parse_as


@dataclass(frozen=True, kw_only=True)
class ImportSB3(Command):
    """Turn a Stable-Baselines3 MLP policy into a Surefoot one, reading only weights and JSON."""

    path: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="MODEL.zip")]
    """What PPO, A2C or MaskablePPO saved."""
    out: Path | None = None
    """The policy file to write. By default MODEL.safetensors."""
    env: str | None = None
    """Where to take the spaces from; needed only for a Dict observation."""
    env_kwargs: Pairs = ()
    """Keyword arguments for making it."""
    statistics: Path | None = None
    """If it was trained under VecNormalize, an .npz file with the observations' mean and var."""
    raw_observations: bool = False
    """It was trained under a VecNormalize that normalised only rewards."""

    def run(self) -> Output:
        out = self.out or Path(f"{str(self.path).removesuffix('.zip')}.safetensors")
        if out.exists():
            raise InputError(f"{out} exists already. Choose another file with --out.")
        statistics = self.statistics or (False if self.raw_observations else None)
        kwargs = keywords(self.env_kwargs)
        surefoot.import_sb3(self.path, env=self.env, env_kwargs=kwargs, statistics=statistics).save(
            out
        )
        return Output(
            {"path": str(out)}, f"Wrote {out}. Give it to evaluate, export or train --init."
        )


def parse(arguments: Sequence[str]) -> ImportSB3:
    return parse_as(ImportSB3, "import-sb3", arguments)
