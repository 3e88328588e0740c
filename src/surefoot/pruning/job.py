"""All that defines a pruning run, and its form in `run.json`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from surefoot.base.checks import check_names
from surefoot.base.errors import InputError
from surefoot.base.user_code import code_name, recorded, resolve
from surefoot.pruning.config import PruneConfig
from surefoot.runs.folder import RECORD, Record, read_record, versions

KIND = "prune"
FUNCTIONS = ("forward", "loss", "score", "cost")
_KEYS = ("model", "seed", "config", "ignore", "sources", "validates", "versions", *FUNCTIONS)


@dataclass(frozen=True, kw_only=True)
class Job:
    model: Any
    batches: Any
    validation: Any = None
    config: PruneConfig
    seed: int = 0
    ignore: Sequence[str] = ()
    """By their full names."""
    forward: Any = None
    loss: Any = None
    score: Any = None
    cost: Any = None
    """These four are functions, or their names."""
    sources: Record | None = None
    """How the command line named the model and the data."""

    def __post_init__(self) -> None:
        for name in FUNCTIONS:
            if getattr(self, name) is not None and not callable(self.function(name)):
                raise InputError(f"{name}={getattr(self, name)!r:.200} must be a function.")
        if self.config.limits_cost != (self.cost is not None):
            raise InputError(
                "cost and its limit go together. Give cost=your_measure, and cost_share=0.5 or "
                "cost_limit in its own unit."
            )

    def function(self, name: str) -> Any:
        return resolve(getattr(self, name))

    @property
    def label(self) -> str:
        return Path(self.sources["model"]).name if self.sources else type(self.model).__name__

    def to_record(self, fingerprint: str) -> Record:
        return {
            "kind": KIND,
            "model": {"label": self.label, "fingerprint": fingerprint},
            "seed": self.seed,
            "config": dataclasses.asdict(self.config),
            "ignore": list(self.ignore),
            "sources": self.sources,
            "validates": self.validation is not None,
            "versions": versions("torch", "torch-pruning"),
        } | {name: code_name(getattr(self, name)) for name in FUNCTIONS}

    @classmethod
    def from_record(cls, record: Record, **given: Any) -> Self:
        """The job again. What is `given` stands in for what the record names, or could not."""
        check_names(record["config"], PruneConfig.names(), where=f"The config in {RECORD}")
        needed = ["model", "batches", *["validation"] * record["validates"]]
        if any(given.get(name) is None for name in needed):
            raise InputError(
                "This run was started from Python, so pass its inputs again: "
                f"surefoot.resume(path, {', '.join(f'{name}=...' for name in needed)})."
            )
        return cls(
            config=PruneConfig(**record["config"]),
            **{name: record[name] for name in ("seed", "ignore", "sources")},
            **{name: given[name] for name in needed},
            **{name: recorded(record[name], given.get(name), name) for name in FUNCTIONS},
        )


def read_job_record(path: Path) -> Record:
    return read_record(path, _KEYS)
