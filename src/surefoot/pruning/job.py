"""All that defines a pruning run, and its form in `run.json`."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from surefoot.base.checks import check_names
from surefoot.base.errors import InputError
from surefoot.base.user_code import code_name, recorded, resolve
from surefoot.pruning.config import PruneConfig
from surefoot.runs.folder import RECORD, Record, read_record, versions

if TYPE_CHECKING:
    from torch import nn

    from surefoot.pruning.task import ForwardFn, MetricFn

KIND = "prune"
FUNCTIONS = ("forward", "loss", "score", "cost")
_KEYS = ("model", "seed", "config", "ignore", "sources", "validates", "versions", *FUNCTIONS)


@dataclass(frozen=True, kw_only=True)
class Job:
    model: "nn.Module"
    batches: Iterable[object]
    validation: Iterable[object] | None = None
    config: PruneConfig
    seed: int = 0
    ignore: Sequence[str] = ()
    """The full names of the layers and parameters that keep their output channels."""
    forward: "ForwardFn | str | None" = None
    loss: "MetricFn | str | None" = None
    score: "MetricFn | str | None" = None
    cost: "Callable[[nn.Module], float] | str | None" = None
    """Each of these four is a function, or its name as file.py:name."""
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
        """The user's function in the field `name`, imported if need be, or None."""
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
    def from_record(cls, record: Record, **overrides: Any) -> Self:
        """Rebuild the job. `overrides` replace what the record names, or could not name."""
        check_names(record["config"], PruneConfig.names(), where=f"The config in {RECORD}")
        needed = ["model", "batches", "validation"] if record["validates"] else ["model", "batches"]
        if any(overrides.get(name) is None for name in needed):
            raise InputError(
                "This run was started from Python, so pass its inputs again: "
                f"surefoot.resume(path, {', '.join(f'{name}=...' for name in needed)})."
            )
        return cls(
            config=PruneConfig(**record["config"]),
            **{name: record[name] for name in ("seed", "ignore", "sources")},
            **{name: overrides[name] for name in needed},
            **{name: recorded(record[name], overrides.get(name), name) for name in FUNCTIONS},
        )


def read_job_record(path: Path) -> Record:
    return read_record(path, _KEYS)
