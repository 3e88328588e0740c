"""`surefoot report`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from surefoot import api
from surefoot.cli.common import Command, Output, parse_as


@dataclass(frozen=True, kw_only=True)
class Report(Command):
    """Write an HTML report. Runs that differ only in their seed show as a mean and interval."""

    paths: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="DIR [DIR ...]")]
    """Runs, or folders of runs."""
    out: Path | None = None
    """The file to write. By default report.html, in DIR if there is only one."""

    def run(self) -> Output:
        path = api.report(*self.paths, out=self.out)
        return Output({"path": str(path)}, f"Report: {path}")


def parse(arguments: Sequence[str]) -> Report:
    return parse_as(Report, "report", arguments)
