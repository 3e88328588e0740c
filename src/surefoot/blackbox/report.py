"""The report on one minimisation, or on several side by side."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from surefoot.blackbox.evaluation_log import read_evaluation_log
from surefoot.blackbox.plots import LandscapePlot, read_plot_data
from surefoot.blackbox.space import Space
from surefoot.blackbox.spec import MinimizeSpec
from surefoot.runs.charts import count_along, line_style
from surefoot.runs.folder import METRICS
from surefoot.runs.metrics import read_rows
from surefoot.runs.page import Page
from surefoot.runs.report import Chart, Column, Groups, Report, Run, last

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_VARIABLES_SHOWN = 50


def _add_gaps(runs: Sequence[Run[MinimizeSpec]]) -> None:
    curves = [run.curves for run in runs if "best" in run.curves and not run.spec.noisy]
    lowest = min((each["best"].values[-1] for each in curves), default=0)
    for each in curves:
        steps, values, _ = each["best"]
        if (above := values > lowest).any():
            each["gap"] = each["best"]._replace(steps=steps[above], values=values[above] - lowest)


def _paint(groups: Groups[MinimizeSpec], metric: str, x: str, axes: "Axes") -> None:
    """Every seed has its own line, since restarts do not average."""
    shown = []
    for index, group in enumerate(groups.values()):
        color, dash = line_style(index)
        for curves in (run.curves for run in group if metric in run.curves):
            steps, values, _ = curves[metric]
            marker = "o" if len(steps) == 1 else ""
            axes.plot(steps, values, color=color, ls=dash, lw=1.2, marker=marker, ds="steps-post")
            shown.append(values)
            if metric != "best" and len(groups) == len(group) == 1:
                counts = curves["restarts"]
                for step in counts.steps[1:][np.diff(counts.values) > 0][:100]:
                    axes.axvline(step, color="#aaaaaa", linestyle="dotted", linewidth=0.8, zorder=0)
    values = np.concatenate(shown)
    if (values.min() > 0 or metric in ("size", "local_step")) and values.max() > 100 * values.min():
        axes.set_yscale("log", nonpositive="mask")
    count_along(axes, x)


def _add_searches(page: Page, groups: Groups[MinimizeSpec]) -> None:
    for name, runs in groups.items():
        page.heading(f"The search in {name}")
        _add_search(page, runs[0])


def _add_search(page: Page, run: Run[MinimizeSpec]) -> None:
    space = Space(**run.spec.space)
    names = run.spec.names or [f"x{index}" for index in range(len(space.x0))]
    values: list[float] = []
    points, improvements, failures = [], [], []
    best = result_x = None
    for entry in read_evaluation_log(run.path, len(names)):
        evaluation = entry.evaluation
        if evaluation.value == np.inf:
            failures.append(evaluation.note or "The value was not finite.")
            continue
        if best is None or evaluation.rank < best.evaluation.rank:
            best = entry
            improvements.append(len(values))
        # A noisy run ends by evaluating its recommendation again.
        result_x = entry.x if run.spec.noisy and entry.trial < 0 else best.x
        values.append(evaluation.value)
        if space.dim <= 2:
            points.append(entry.x)
    if failures:
        page.paragraph(f"{len(failures):,} evaluations failed. The last: {failures[-1]}")
    if result_x is None:
        return
    table = zip(names, result_x, space.x0, space.lower, space.upper, strict=True)
    rows = [[variable, *(f"{x:.10g}" for x in numbers)] for variable, *numbers in table]
    page.table(["Variable", "Result", "Start", "Low", "High"], rows[:MAX_VARIABLES_SHOWN])
    if space.dim in (1, 2):
        metrics = [row for row in read_rows(run.path / METRICS) if "gradient" in row]
        plot = LandscapePlot(
            space=space,
            names=names,
            points=space.to_unit(np.array(points)),
            values=np.array(values),
            improvements=np.array(improvements),
            centres=np.array([row["centre"] for row in metrics]),
            gradients=np.array([row["gradient"] for row in metrics]),
            data=read_plot_data(run.path),
        )
        page.drawings(plot.drawings(), large=True, square=space.dim == 2)


REPORT = Report(
    spec=MinimizeSpec,
    title="Minimising {}",
    x="evaluations",
    columns=[
        Column("Evaluations", "step"),
        Column("Seconds", "seconds"),
        Column("Restarts", "restarts"),
        Column("Best value", "best", last),
    ],
    results=[
        Chart("best", "Best value", "With noise, this is an estimate at the recommended point."),
        Chart("gap", "Distance to the best value found", "It shows the last digits converging."),
        Chart("size", "Step size", "1 is half of a variable's range. Dotted lines mark restarts."),
    ],
    diagnostics=[
        Chart("mean_gradient", "Gradient norm", "A running mean, over the radius's shrinkage."),
        Chart("loss", "Loss", "The network's loss at the end of each fit."),
        Chart("normalizer_scale", "Scale of values", "The normaliser divides values by this."),
        Chart("radius", "Exploration radius", "It is relative to the trust region."),
        Chart("local_step", "Local step length", "The steps of BFGS and of coordinate search."),
        Chart("population", "Population size", "CMA-ES doubles it at each restart."),
    ],
    add_curves=_add_gaps,
    add_details=_add_searches,
    paint=_paint,
)
