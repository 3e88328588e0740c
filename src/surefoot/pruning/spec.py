"""What `run.json` holds of a pruning run."""

from typing import ClassVar

import msgspec

from surefoot.pruning.config import PruneConfig, Search
from surefoot.runs.spec import RunSpec


class Sources(msgspec.Struct, frozen=True):
    """How the command line named the model and the data."""

    model: str
    weights: str | None
    data: str
    validation: str | None
    mean: tuple[float, ...]
    std: tuple[float, ...]
    size: int | None
    resize: int | None
    gray: bool
    text_column: tuple[str, ...] = ()
    label_column: str | None = None
    max_length: int | None = None


class ModelRecord(msgspec.Struct, frozen=True):
    label: str
    fingerprint: str
    """Of the dense weights."""

    def __str__(self) -> str:
        return f"{self.label} ({self.fingerprint[:8]})"


class Schedule(msgspec.Struct, frozen=True):
    """How many samples each phase takes, and which search runs, given this machine's speed."""

    held_out: int
    search: int
    importance: int
    calibration: int
    method: Search
    read: dict[str, int] = {}
    """The limits that were put on reading the batches and the validation data."""


class PruneSpec(RunSpec, kw_only=True, frozen=True):
    kind: ClassVar[str] = "prune"
    code: ClassVar[tuple[str, ...]] = ("forward", "loss", "score", "cost")

    model: ModelRecord
    ignore: list[str]
    """The full names of the layers and parameters that keep their output channels."""
    sources: Sources | None
    validates: bool
    forward: str | None
    loss: str | None
    score: str | None
    cost: str | None
    config: PruneConfig
    schedule: Schedule | None = None
    """It is made once, so that a resumed run holds out the same samples."""

    @property
    def label(self) -> str:
        return self.model.label

    def settings(self) -> dict[str, object]:
        settings = super().settings()
        del settings["schedule"]
        flags = msgspec.to_builtins(settings.pop("sources")) or {}
        return settings | {
            f"--{name.replace('_', '-')}": value for name, value in flags.items() if value
        }
