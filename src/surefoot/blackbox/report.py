"""The report on one minimisation, or on several side by side."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from surefoot.base.text import format_value
from surefoot.blackbox.constraints import Feasibility
from surefoot.blackbox.evaluation import Evaluation
from surefoot.blackbox.evaluation_log import read_evaluation_log
from surefoot.blackbox.outputs import parse_comparison
from surefoot.blackbox.plots import BLUE, GREY, MAX_DOTS, LandscapePlot, read_plot_data
from surefoot.blackbox.space import Space
from surefoot.blackbox.spec import MinimizeSpec
from surefoot.runs.charts import count_along, line_style
from surefoot.runs.folder import METRICS
from surefoot.runs.metrics import read_rows
from surefoot.runs.page import Drawing, Page
from surefoot.runs.report import Chart, Column, Groups, Report, Run, last

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_ROWS = 50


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
    space, feasibility = Space(**run.spec.space), Feasibility(run.spec.feasibility_tol)
    names = run.spec.names or [f"x{index}" for index in range(len(space.x0))]
    values: list[float] = []
    points, improvements, failures, violations = [], [], [], []
    best = result = None
    for entry in read_evaluation_log(run.path, space):
        evaluation = entry.evaluation
        if evaluation.value == np.inf:
            failures.append(evaluation.note or "The value was not finite.")
            continue
        feasibility.observe(evaluation)
        if best is None or feasibility.rank(evaluation) < feasibility.rank(best.evaluation):
            best = entry
            improvements.append(len(values))
        # A noisy run ends by evaluating its recommendation again.
        result = entry if run.spec.noisy and entry.trial < 0 else best
        values.append(evaluation.value)
        violations.append(feasibility.violation(evaluation))
        if space.dim <= 2:
            points.append(entry.x)
    if failures:
        page.paragraph(f"{len(failures):,} evaluations failed. The last: {failures[-1]}")
    if result is None or result.x is None:
        return
    _add_variables(page, space, names, result.x)
    if outputs := list((result.evaluation.outputs or {}).items())[:MAX_ROWS]:
        page.table(["Output", "At the result"], [[k, format_value(v)] for k, v in outputs])
    is_feasible = np.array(violations) == 0
    if result.evaluation.inequalities is not None:
        verdict = "infeasible" if feasibility.violation(result.evaluation) else "feasible"
        page.paragraph(
            f"The result is {verdict}. {is_feasible.sum():,} of the {len(values):,} evaluations "
            "that gave a value met every constraint."
        )
        _add_constraints(page, run.spec, result.evaluation, feasibility)
        note = "Blue points are feasible, and grey ones violate a constraint."
        paint = partial(_paint_feasibility, np.array(values), is_feasible)
        page.drawings([Drawing("Feasibility", note, paint)], large=True)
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


def _add_variables(page: Page, space: Space, names: list[str], x: np.ndarray) -> None:
    columns = zip(space.values(x), space.values(space.x0), space.lower, space.upper, strict=True)
    rows = [[name, *map(format_value, cells)] for name, cells in zip(names, columns, strict=True)]
    for position, options in space.choices.options.items():
        rows[position][3] = f"{' or '.join(map(str, options)):.200}"
    for position, row in enumerate(rows):
        high = row.pop()
        row[3] += "" if position in space.choices.options else f" to {high}"
    page.table(["Variable", "Result", "Start", "Range"], rows[:MAX_ROWS])


def _add_constraints(
    page: Page, spec: MinimizeSpec, evaluation: Evaluation, feasibility: Feasibility
) -> None:
    """Comparisons come last among the values, and can be named where each gave one."""
    written = [each for text in spec.objective.comparisons for each in parse_comparison(text)]
    has_lists = any(isinstance(value, list) for value in (evaluation.outputs or {}).values())
    labels, margins = [], []
    for kind, values in (("Inequality", evaluation.g), ("Equality", evaluation.h)):
        if values is not None:
            named = [str(each) for each in written if each.is_equality == (kind == "Equality")]
            named = [] if has_lists and len(named) != len(values) else named
            labels += [f"{kind} {n + 1}" for n in range(len(values) - len(named))] + named
            margins += (-np.abs(values) if kind == "Equality" else -values).tolist()
    holds = np.resize(feasibility.tolerances, len(margins)) + margins >= 0
    rows = [
        [label, f"{margin + 0.0:.4g}", "yes" if held else "no"]
        for label, margin, held in zip(labels, margins, holds, strict=True)
    ]
    rows.sort(key=lambda row: row[2] == "yes")
    page.table(["Constraint", "Margin at the result", "Holds"], rows[:MAX_ROWS])


def _paint_feasibility(values: np.ndarray, is_feasible: np.ndarray, axes: "Axes") -> None:
    steps = np.arange(0, len(values), len(values) // MAX_DOTS + 1)
    for chosen, color in ((steps[~is_feasible[steps]], GREY), (steps[is_feasible[steps]], BLUE)):
        axes.plot(chosen + 1, values[chosen], ".", color=color, markersize=4)
    if values.min() > 0 and values.max() > 100 * values.min():
        axes.set_yscale("log")
    count_along(axes, "evaluations")


REPORT = Report(
    spec=MinimizeSpec,
    title="Minimising {}",
    x="evaluations",
    columns=[
        Column("Evaluations", "step"),
        Column("Seconds", "seconds"),
        Column("Restarts", "restarts"),
        Column("Best value", "best", last),
        Column("Constraint violation", "maxcv", last, is_optional=True),
    ],
    results=[
        Chart("best", "Best value", "With noise, this is an estimate at the recommended point."),
        Chart(
            "maxcv",
            "Constraint violation",
            "The largest at the best point, which is feasible first.",
        ),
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
