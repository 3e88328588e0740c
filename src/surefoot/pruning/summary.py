"""What pruning achieved, as plain data."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import msgspec

from surefoot.base.text import format_count, format_interval, format_number, format_table
from surefoot.runs.metrics import Metrics


@dataclass(frozen=True, kw_only=True)
class ModelMetrics:
    params: int
    macs: int
    accuracy: float
    """The value of the report's `metric`."""
    interval: tuple[float, float] | None = None
    """Its 95% confidence interval."""
    latency_ms: float | None = None
    """The time for each sample of a batch, in PyTorch."""
    cost: float | None = None
    """The value of the user's own cost function."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """The outcome of pruning. Every accuracy is measured on the held-out samples."""

    metric: str
    held_out: int
    dense: ModelMetrics
    uniform: ModelMetrics
    """The baseline: one keep ratio everywhere, with the same repair and no fine-tuning."""
    repaired: ModelMetrics
    """The result before any fine-tuning."""
    pruned: ModelMetrics
    widths: dict[str, list[int]]
    """The width of each group in the dense, the uniform and the pruned model."""
    left_alone: dict[str, str]
    """The layers whose outputs could not be pruned, each with the reason."""
    curve: list[ModelMetrics]
    """Models of other sizes, each after a quick repair."""
    notes: list[str]
    seconds: float
    search: str | None = None
    """The method that chose the widths."""
    drop_interval: tuple[float, float] | None = None
    """The 95% interval of `drop`, paired by sample."""
    speedup: float | None = None
    """As measured in onnxruntime, if one was asked for."""

    @property
    def params(self) -> float:
        """The fraction of the parameters that is kept."""
        return self.pruned.params / self.dense.params

    @property
    def macs(self) -> float:
        """The fraction of the multiply-accumulates that is kept."""
        return self.pruned.macs / self.dense.macs

    @property
    def accuracy_before(self) -> float:
        return self.dense.accuracy

    @property
    def accuracy_after(self) -> float:
        return self.pruned.accuracy

    @property
    def drop(self) -> float:
        """How far the metric fell; for perplexity, by what fraction it rose."""
        before, after = self.accuracy_before, self.accuracy_after
        return after / before - 1 if self.metric == "perplexity" else before - after

    def to_json(self) -> Metrics:
        properties = ("params", "macs", "accuracy_before", "accuracy_after", "drop")
        return {name: getattr(self, name) for name in properties} | dataclasses.asdict(self)

    @classmethod
    def from_json(cls, saved: Metrics) -> Self:
        return msgspec.convert(saved, cls)

    def rows(self) -> list[list[str]]:
        """A table of the models, with its header."""
        models = {"Dense": self.dense, "Uniform": self.uniform}
        if self.repaired != self.pruned:
            models["Before fine-tuning"] = self.repaired
        models["Pruned"] = self.pruned
        cost_header = [] if self.dense.cost is None else ["Cost"]
        rows = [["", "Parameters", "MACs", "ms a sample", *cost_header, self.metric.capitalize()]]
        has_intervals = all(model.interval for model in models.values())
        rows[0] += ["95% interval"] if has_intervals else []
        for name, model in models.items():
            params = f"{model.params:,} ({model.params / self.dense.params:.1%})"
            macs = f"{model.macs:,} ({model.macs / self.dense.macs:.1%})"
            latency = f"{model.latency_ms:.3g}"
            cost = [] if model.cost is None else [format_number(model.cost)]
            rows.append([name, params, macs, latency, *cost, f"{model.accuracy:.4f}"])
            if has_intervals and model.interval:
                rows[-1].append(format_interval(*model.interval))
        return rows

    def findings(self) -> list[str]:
        """What the table does not show."""
        lines = []
        if self.drop_interval is not None:
            is_relative = self.metric == "perplexity"
            low, high = self.drop_interval
            what, style = ("rose", ".1%") if is_relative else ("dropped", ".3g")
            lines.append(
                f"The {self.metric} {what} by {self.drop:{style}} "
                f"(95% interval: {low:{style}} to {high:{style}})."
            )
        if self.speedup is not None:
            lines.append(f"In onnxruntime it is {self.speedup:.2f}× as fast.")
        return lines + self.notes

    def reasons(self) -> dict[str, list[str]]:
        """The layers in `left_alone`, grouped by reason."""
        layers: dict[str, list[str]] = {}
        for name, reason in self.left_alone.items():
            layers.setdefault(reason, []).append(name)
        return layers

    def __str__(self) -> str:
        scored = f"Scored on {format_count(self.held_out, 'held-out sample')}."
        lines = [format_table(self.rows()), scored, *self.findings()]
        for reason, names in self.reasons().items():
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            lines.append(f"Left alone: {', '.join(names[:3])}{more}, as {reason}.")
        return "\n".join(lines)
