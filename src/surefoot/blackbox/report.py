"""The report on one minimisation, or on several side by side."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from surefoot.blackbox.evaluation_log import read_evaluation_log
from surefoot.blackbox.job import read_job_record
from surefoot.blackbox.plot_data import read_plot_data
from surefoot.blackbox.plots import LandscapePlot
from surefoot.blackbox.space import Space
from surefoot.runs.charts import count_along, line_style
from surefoot.runs.comparison import Columns, Comparison, Run, last
from surefoot.runs.curves import read_curves
from surefoot.runs.folder import METRICS, Record
from surefoot.runs.metrics import read_rows
from surefoot.runs.page import Drawing, Page

MAX_VARIABLES_SHOWN = 50
_COLUMNS: Columns = {
    "Evaluations": ("step", np.max),
    "Seconds": ("seconds", np.max),
    "Restarts": ("restarts", np.max),
    "Best value": ("best", last),
}
_PROGRESS = {
    "best": ("Best value", "With noise, this is an estimate at the recommended point."),
    "gap": ("Distance to the best value found", "This shows convergence in the last digits."),
    "size": ("Step size", "1 is half of a variable's range. Dotted lines mark restarts."),
}
_DIAGNOSTICS = {
    "mean_gradient": ("Gradient norm", "This running mean is divided by the radius's shrinkage."),
    "loss": ("Loss", "This is the network's loss at the end of each fit."),
    "normalizer_scale": ("Scale of values", "The normaliser divides values by this."),
    "radius": ("Exploration radius", "It is relative to the trust region."),
    "local_step": ("Local step length", "These are the steps of BFGS and of coordinate search."),
    "population": ("Population size", "CMA-ES doubles it at each restart."),
}


def build_page(paths: Sequence[Path]) -> Page:
    runs = Comparison((Run(p, read_job_record(p), read_curves(p)) for p in paths), _settings)
    page = Page(f"Minimising {runs.labels('objective')}")
    runs.add_summary(page, _COLUMNS)
    page.heading("Progress")
    if not any("best" in run.curves for run in runs.runs):
        page.paragraph("No evaluation has given a value yet.")
    page.legend(runs.groups)

    def drawings(metrics: dict[str, tuple[str, str]]) -> list[Drawing]:
        return [
            Drawing(title, note, partial(_paint, runs, metric))
            for metric, (title, note) in metrics.items()
            if any(metric in run.curves for run in runs.runs)
        ]

    _add_gaps(runs.runs)
    page.drawings(drawings(_PROGRESS), large=True)
    page.drawings(drawings(_DIAGNOSTICS))
    for name, group in runs.groups.items():
        _add_search(page, name, group[0])
    runs.add_settings(page)
    return page


def _add_gaps(runs: list[Run]) -> None:
    curves = [run.curves for run in runs if "best" in run.curves and not run.record["noisy"]]
    lowest = min((each["best"].values[-1] for each in curves), default=0)
    for each in curves:
        steps, values, _ = each["best"]
        if (above := values > lowest).any():
            each["gap"] = each["best"]._replace(steps=steps[above], values=values[above] - lowest)


def _paint(runs: Comparison, metric: str, axes: Axes) -> None:
    """Every seed has its own line, since restarts do not average."""
    shown = []
    for index, group in enumerate(runs.groups.values()):
        color, dash = line_style(index)
        for curves in (run.curves for run in group if metric in run.curves):
            steps, values, _ = curves[metric]
            marker = "o" if len(steps) == 1 else ""
            axes.plot(steps, values, color=color, ls=dash, lw=1.2, marker=marker, ds="steps-post")
            shown.append(values)
            if metric != "best" and len(runs.runs) == 1:
                counts = curves["restarts"]
                for step in counts.steps[1:][np.diff(counts.values) > 0][:100]:
                    axes.axvline(step, color="#aaaaaa", linestyle="dotted", linewidth=0.8, zorder=0)
    values = np.concatenate(shown)
    if (values.min() > 0 or metric in ("size", "local_step")) and values.max() > 100 * values.min():
        axes.set_yscale("log", nonpositive="mask")
    count_along(axes, "evaluations")


def _add_search(page: Page, name: str, run: Run) -> None:
    space = Space(**run.record["space"])
    names = run.record["names"] or [f"x{index}" for index in range(len(space.x0))]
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
        result_x = entry.x if run.record["noisy"] and entry.trial < 0 else best.x
        values.append(evaluation.value)
        if space.dim <= 2:
            points.append(entry.x)
    page.heading(f"The search in {name}")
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


def _settings(record: Record) -> dict[str, object]:
    names = ("method", "budget", "noisy", "workers", "vectorized", "target", "max_seconds")
    own = {"objective": record["objective"]["label"], "variables": len(record["space"]["x0"])}
    return own | {name: record[name] for name in names} | (record["config"] or {})
