"""`trials.json`: every run of a search so far, and how it ended."""

from pathlib import Path
from typing import Literal, Self

import msgspec

from surefoot.runs.files import CorruptFileError
from surefoot.runs.folder import read_record, write_record
from surefoot.runs.grid import MemberRecord

TRIALS = "trials.json"
BEST_CONFIG = "best.toml"


class Trial(msgspec.Struct):
    member: MemberRecord
    state: Literal["running", "complete", "stopped", "diverged", "failed"] = "running"
    score: float | None = None
    """Its evaluation return when it ended."""
    steps: int = 0
    milestones: dict[int, float] = {}
    """Its evaluation return at each count of steps where trials are compared."""
    error: str | None = None


class Confirmation(msgspec.Struct):
    """The best trial's settings and the baseline, on seeds that no trial had."""

    trials: int
    """How many there were to choose from."""
    best: int
    tuned: list[Trial]
    baseline: list[Trial]


class Trials(msgspec.Struct):
    search: list[Trial] = []
    confirmation: Confirmation | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return msgspec.convert(read_record(folder, TRIALS), cls, str_keys=True)
        except msgspec.ValidationError as error:
            raise CorruptFileError(folder / TRIALS, error) from None

    def write(self, folder: Path) -> None:
        write_record(folder, {"kind": "tune"} | msgspec.to_builtins(self), TRIALS)

    @property
    def runs(self) -> list[Trial]:
        confirmation = self.confirmation
        return self.search + (confirmation.tuned + confirmation.baseline if confirmation else [])
