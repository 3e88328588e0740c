"""`surefoot import-sb3`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

import surefoot
from surefoot.base.config_file import parse_pairs
from surefoot.base.errors import InputError
from surefoot.base.paths import user_path, wrap_read_error
from surefoot.cli.common import Command, Output, Pairs, WrapperFlag, chosen_wrappers, parse_as


@dataclass(frozen=True, kw_only=True)
class ImportSB3(Command):
    """Convert a Stable-Baselines3 MLP policy to a Surefoot one, reading only weights and JSON."""

    path: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="MODEL.zip")]
    """The zip file that PPO, A2C or MaskablePPO saved."""
    out: Path | None = None
    """The policy file to write. The default is MODEL.safetensors."""
    env: str | None = None
    """The environment to take the spaces from. Only a Dict observation needs it."""
    env_kwargs: Pairs = ()
    """Keyword arguments for making the environment."""
    wrapper: WrapperFlag = ()
    """A wrapper for the environment. Repeat it for more."""
    statistics: Path | None = None
    """An .npz file with the observations' mean and var, for a policy that used VecNormalize."""
    raw_observations: bool = False
    """Declare that VecNormalize normalised only the rewards, so no statistics are needed."""

    def run(self) -> Output:
        out = user_path(self.out or f"{str(self.path).removesuffix('.zip')}.safetensors")
        with wrap_read_error(out):
            if out.exists():
                raise InputError(f"{out} exists already. Choose another file with --out.")
        if self.statistics and self.raw_observations:
            raise InputError("--statistics and --raw-observations contradict. Give only one.")
        statistics = self.statistics or (False if self.raw_observations else None)
        policy = surefoot.import_sb3(
            self.path,
            env=self.env,
            env_kwargs=parse_pairs(self.env_kwargs),
            wrappers=chosen_wrappers(self.wrapper),
            statistics=statistics,
        )
        policy.save(out)
        text = f"Wrote {out}. Give it to evaluate, export or train --init."
        return Output({"path": str(out)}, text)


def parse(arguments: Sequence[str]) -> ImportSB3:
    return parse_as(ImportSB3, "import-sb3", arguments)
