"""The inputs of a pruning run, and what `run.json` holds of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec

from surefoot.base.errors import InputError
from surefoot.base.user_code import resolve
from surefoot.pruning.config import PruneConfig
from surefoot.runs.spec import RunSpec

if TYPE_CHECKING:
    from torch import nn

    from surefoot.pruning.task import ForwardFn, MetricFn

FUNCTIONS = ("forward", "loss", "score", "cost")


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


class ModelRecord(msgspec.Struct, frozen=True):
    label: str
    fingerprint: str
    """Of the dense weights."""

    def __str__(self) -> str:
        return f"{self.label} ({self.fingerprint[:8]})"


class PruneSpec(RunSpec, kw_only=True, frozen=True):
    kind: ClassVar[str] = "prune"
    code: ClassVar[tuple[str, ...]] = FUNCTIONS

    model: ModelRecord
    ignore: list[str]
    sources: dict[str, Any] | None
    """How the command line named the model and the data."""
    validates: bool
    forward: str | None
    loss: str | None
    score: str | None
    cost: str | None
    config: PruneConfig

    @property
    def label(self) -> str:
        return self.model.label

    def settings(self) -> dict[str, object]:
        settings = super().settings()
        del settings["sources"]
        return settings | {f"--{k}": value for k, value in (self.sources or {}).items() if value}
