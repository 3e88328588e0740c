"""`surefoot export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from surefoot import api
from surefoot.base.errors import InputError
from surefoot.cli.common import Command, Output, parse_as
from surefoot.runs.folder import is_file


@dataclass(frozen=True, kw_only=True)
class Export(Command):
    """Write a policy or a pruned network as ONNX; a bitrate controller also as FILE.mjs."""

    path: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]
    """A run or a policy file."""
    file: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="FILE.onnx")]
    """Where to write it. For a pruned Hugging Face model, this may also be a folder."""
    best: bool = False
    """Take the policy that did best in periodic evaluation, even if the run ended on another."""

    def run(self) -> Output:
        pruned = not is_file(self.path) and api.kind_of(self.path).artifact == "model"
        error = self._export_model() if pruned else self._export_policy()
        text, subject = f"Wrote {self.file}.", "model" if pruned else "policy"
        if self.file.suffix.lower() == ".onnx":
            text += f" Largest relative error against the {subject}: {error:.1e}"
        elif self.file.suffix.lower() in (".js", ".mjs"):
            text += " Its TypeScript declarations are beside it."
        return Output({"max_error": error, "path": str(self.file)}, text)

    def _export_model(self) -> float | None:
        from surefoot.pruning.api import export_run

        return export_run(self.path, self.file)

    def _export_policy(self) -> float:
        metadata = api.read_policy(self.path, best=self.best).metadata
        from surefoot.ppo.export import CUSTOM_NETWORK, export

        if metadata.get("policy", {}).get("custom_network"):  # Rather than ask for it, then refuse.
            raise InputError(CUSTOM_NETWORK)
        return export(api.load(self.path, best=self.best), self.file)


def parse(arguments: Sequence[str]) -> Export:
    return parse_as(Export, "export", arguments)
