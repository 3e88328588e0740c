"""`surefoot export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from surefoot import api
from surefoot.base.errors import InputError
from surefoot.cli.common import Command, Output, parse_as
from surefoot.runs.folder import read_policy


@dataclass(frozen=True, kw_only=True)
class Export(Command):
    """Write a policy as one ONNX file; or a bitrate controller also as JavaScript, to FILE.mjs."""

    path: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]
    """A run or a policy file."""
    file: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="FILE.onnx")]
    """Where to write it."""
    best: bool = False
    """Take the policy that did best in periodic evaluation, not the latest."""

    def run(self) -> Output:
        notes = read_policy(self.path, best=self.best).notes
        from surefoot.ppo.exchange.export import CUSTOM_NETWORK, export

        if notes.get("policy", {}).get("custom_network"):  # Rather than ask for it, then refuse.
            raise InputError(CUSTOM_NETWORK)
        error = export(api.load(self.path, best=self.best), self.file)
        checked = self.file.suffix.lower() == ".onnx"
        text = (
            f"Wrote {self.file}."
            + f" Largest relative error against the policy: {error:.1e}" * checked
        )
        return Output({"max_error": error, "path": str(self.file)}, text)


def parse(arguments: Sequence[str]) -> Export:
    return parse_as(Export, "export", arguments)
