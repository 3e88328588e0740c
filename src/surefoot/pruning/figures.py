"""What pruning achieved, as plain data."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from surefoot.base.text import format_number, format_table


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Of one model."""

    params: int
    macs: int
    accuracy: float
    latency_ms: float | None = None
    """For each sample of a batch, in PyTorch."""
    cost: float | None = None
    """By the user's own measure."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """Every accuracy is on the held-out samples."""

    metric: str
    held_out: int
    dense: Figures
    uniform: Figures
    """The baseline: one keep ratio everywhere, with the same repair and no fine-tuning."""
    repaired: Figures
    """The result before any fine-tuning."""
    pruned: Figures
    widths: dict[str, list[int]]
    """For each group: dense, uniform and pruned."""
    left_alone: dict[str, str]
    """Why each of the other layers keeps its outputs."""
    curve: list[Figures]
    """Other sizes, each after a quick repair."""
    notes: list[str]
    seconds: float

    @property
    def params(self) -> float:
        """The share that is kept."""
        return self.pruned.params / self.dense.params

    @property
    def macs(self) -> float:
        """The share that is kept."""
        return self.pruned.macs / self.dense.macs

    @property
    def accuracy_before(self) -> float:
        return self.dense.accuracy

    @property
    def accuracy_after(self) -> float:
        return self.pruned.accuracy

    def to_json(self) -> dict[str, Any]:
        headlines = ("params", "macs", "accuracy_before", "accuracy_after")
        return {name: getattr(self, name) for name in headlines} | dataclasses.asdict(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        own = {field.name: saved[field.name] for field in dataclasses.fields(cls)}
        own |= {name: Figures(**saved[name]) for name in ("dense", "uniform", "repaired", "pruned")}
        own["curve"] = [Figures(**point) for point in saved["curve"]]
        return cls(**own)

    def rows(self) -> list[list[str]]:
        """A table, with its header."""
        dense, costed = self.dense, self.dense.cost is not None
        models = {"Dense": dense, "Uniform": self.uniform}
        if self.repaired != self.pruned:
            models["Before fine-tuning"] = self.repaired
        rows = [["", "Parameters", "MACs", "ms a sample", "Cost", self.metric.capitalize()]]
        for name, own in (models | {"Pruned": self.pruned}).items():
            params = f"{own.params:,} ({own.params / dense.params:.1%})"
            macs = f"{own.macs:,} ({own.macs / dense.macs:.1%})"
            measured = f"{own.latency_ms:.3g}", format_number(own.cost or 0), f"{own.accuracy:.4f}"
            rows.append([name, params, macs, *measured])
        return [row if costed else row[:4] + row[5:] for row in rows]

    def reasons(self) -> dict[str, list[str]]:
        """The layers left alone, under each reason."""
        layers: dict[str, list[str]] = {}
        for name, why in self.left_alone.items():
            layers.setdefault(why, []).append(name)
        return layers

    def __str__(self) -> str:
        lines = [
            format_table(self.rows()),
            f"Scored on {self.held_out:,} held-out samples.",
            *self.notes,
        ]
        for why, names in self.reasons().items():
            more = f" and {len(names) - 3} more" * (len(names) > 3)
            lines.append(f"Left alone: {', '.join(names[:3])}{more}, as {why}.")
        return "\n".join(lines)
