"""The report on one pruning run, or on several."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from surefoot.pruning.spec import PruneSpec
from surefoot.pruning.summary import ModelMetrics, Report
from surefoot.runs.charts import COLORS
from surefoot.runs.checkpoint import read_checkpoint
from surefoot.runs.folder import PRUNED
from surefoot.runs.page import Drawing, Page
from surefoot.runs.report import Chart, Groups, Run
from surefoot.runs.report import Report as RunReport

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PROGRESS = [
    Chart("masked_loss", "The agent's episodes", "The masked model's mean loss, at all budgets."),
    Chart(
        "budget_use", "Budget used", "The fraction that the agent's ratios use, before rounding."
    ),
    Chart("trial_loss", "Candidates", "The loss of each candidate after a quick repair."),
    Chart("best_loss", "Best candidate", "The lowest loss of any candidate so far."),
    Chart("finetune_loss", "Fine-tuning", "The distillation loss, plus any loss of yours."),
]


def _plot_against_seconds(runs: Sequence[Run[PruneSpec]]) -> None:
    for _, _, curves in runs:
        for name in {chart.metric for chart in _PROGRESS} & curves.keys():
            clock = curves["seconds"]
            seconds = np.interp(curves[name].steps, clock.steps, clock.values)
            curves[name] = curves[name]._replace(steps=seconds - seconds[0])


def _add_results(page: Page, groups: Groups[PruneSpec]) -> None:
    paths = [run.path for runs in groups.values() for run in runs]
    for path in paths:
        page.heading(path.name if len(paths) == 1 else str(path))
        if (path / PRUNED).exists():
            _add_result(page, Report.from_json(read_checkpoint(path / PRUNED).metadata["report"]))
        else:
            page.paragraph("This run has not finished.")


def _add_result(page: Page, report: Report) -> None:
    header, *rows = report.rows()
    page.table(header, rows)
    page.paragraph(
        f"Scored on {report.held_out:,} samples that the search did not see. Uniform keeps one "
        "fraction of every group, with the same repair and no fine-tuning."
    )
    for note in report.findings():
        page.paragraph(note)
    page.legend(["Pruned", "Uniform", *["Other sizes, quickly repaired"] * bool(report.curve)])
    drawings = [
        Drawing("Widths", "The fraction of each group that is kept.", partial(_plot_widths, report))
    ]
    for size, name in (("params", "parameters"), ("macs", "MACs")):
        title = f"{report.metric.capitalize()} against {name}"
        plot = partial(_plot_curve, report, size, name)
        drawings.append(Drawing(title, "With 95% intervals. Dotted is the dense model.", plot))
    page.drawings(drawings)
    groups = enumerate(report.widths.items(), 1)
    rows = [[f"{number}. {name}", *map(str, widths)] for number, (name, widths) in groups]
    page.table(["Group", "Dense", "Uniform", "Pruned"], rows)
    for reason, names in report.reasons().items():
        page.paragraph(f"Left alone, as {reason}: {', '.join(names)}.")


def _plot_widths(report: Report, axes: "Axes") -> None:
    dense, uniform, pruned = np.array(list(report.widths.values())).T
    positions = np.arange(1, len(dense) + 1)
    axes.bar(positions, pruned / dense, color=COLORS[0], zorder=2)
    axes.hlines(uniform / dense, positions - 0.5, positions + 0.5, color=COLORS[1], lw=2, zorder=3)
    axes.set(xlabel="group, in the order of the table", ylim=(0, 1.02))
    axes.locator_params("x", integer=True)
    axes.yaxis.set_major_formatter("{x:.0%}")


def _plot_curve(report: Report, size: str, name: str, axes: "Axes") -> None:
    def plot(points: Sequence[ModelMetrics], color: str, markersize: int) -> None:
        fractions = [getattr(point, size) / getattr(report.dense, size) for point in points]
        accuracies = [point.accuracy for point in points]
        axes.plot(fractions, accuracies, "o-", color=color, markersize=markersize)
        for fraction, point in zip(fractions, points, strict=True):
            if point.interval is not None:
                axes.plot([fraction] * 2, point.interval, "_-", color=color, linewidth=1)

    plot(sorted(report.curve, key=lambda point: getattr(point, size)), COLORS[2], markersize=4)
    plot([report.uniform], COLORS[1], markersize=8)
    plot([report.pruned], COLORS[0], markersize=6)
    axes.axhline(report.dense.accuracy, color=COLORS[-1], linestyle="dotted")
    axes.set(xlabel=f"{name} kept", xlim=(0, 1.02))
    axes.xaxis.set_major_formatter("{x:.0%}")


REPORT = RunReport(
    spec=PruneSpec,
    title="Pruning {}",
    x="seconds into this stage",
    diagnostics=_PROGRESS,
    add_curves=_plot_against_seconds,
    add_details=_add_results,
)
