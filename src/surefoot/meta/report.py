"""The reports on meta-training and on adapting."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from surefoot.meta.spec import AdaptSpec, MetaSpec
from surefoot.runs.charts import COLORS
from surefoot.runs.checkpoint import read_checkpoint
from surefoot.runs.curves import Curve
from surefoot.runs.folder import CHECKPOINT
from surefoot.runs.page import Drawing, Page
from surefoot.runs.report import Chart, Column, Groups, Report, Run, first, last, last_tenth

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _add_last_validation(runs: Sequence[Run[MetaSpec]]) -> None:
    for _, spec, curves in runs:
        if "eval_return" in curves:
            updates = np.arange(spec.config.inner_steps + 1)
            returns = [curves[f"eval_return_{k}"].values[-1] for k in updates]
            curves["adapting"] = Curve(updates, np.array(returns))


def _add_return_by_update(runs: Sequence[Run[AdaptSpec]]) -> None:
    for _, _, curves in runs:
        if curves:
            curves["return"] = Curve(*(curves[k].values for k in ("update", "return", "margin")))
            updates = curves["update"]
            for name in [name for name in curves if name.startswith(("info/", "success_rate"))]:
                steps, values, _ = curves[name]
                curves[name] = Curve(np.interp(steps, updates.steps, updates.values), values)


def _add_trajectories(page: Page, groups: Groups[AdaptSpec]) -> None:
    for name, (run, *_) in groups.items():
        arrays = read_checkpoint(run.path / CHECKPOINT).arrays
        tasks = sorted(int(key.split(".")[1]) for key in arrays if key.endswith(".before"))
        if tasks:
            page.heading(f"Trajectories in {name}")
            page.paragraph("Grey is before adapting and blue after. A star marks the goal.")
            drawings = (Drawing(f"Task {i + 1}", "", partial(_paint, arrays, i)) for i in tasks)
            page.drawings(drawings, square=True)


def _paint(arrays: dict[str, np.ndarray], task: int, axes: "Axes") -> None:
    for when, color in (("before", "#aaaaaa"), ("after", COLORS[0])):
        if (points := arrays.get(f"paths.{task}.{when}")) is not None:
            axes.plot(points[..., 0], points[..., 1], color=color, linewidth=0.8, alpha=0.7)
    if (goal := arrays.get(f"paths.{task}.goal")) is not None:
        axes.plot(*goal, marker="*", markersize=14, color=COLORS[1], markeredgecolor="white")
    axes.set(xlabel="x", ylabel="y")
    axes.set_aspect("equal", adjustable="datalim")


REPORT = Report(
    spec=MetaSpec,
    title="Meta-training on {}",
    scores=[
        Column("Validation return", "eval_return", last),
        Column("Training return", "return", last_tenth),
    ],
    columns=[
        Column("Iterations", "iteration"),
        Column("Steps", "step"),
        Column("Seconds", "seconds"),
        Column("Before adapting", "eval_return_0", last),
        Column("After adapting", "eval_return", last),
        Column("Best after adapting", "eval_return"),
        Column("Success before", "eval_success_rate_0", last, is_optional=True),
        Column("Success after", "eval_success_rate", last, is_optional=True),
    ],
    results=[
        Chart("adapting", "Return against updates", "In the last validation.", x="updates"),
        Chart("eval_return", "Held-out tasks, after adapting", "The same tasks each time."),
        Chart("return", "Training tasks, after adapting", "Fresh tasks in each iteration."),
        Chart("return_0", "Training tasks, before adapting", "It need not rise."),
        Chart("eval_success_rate", "Success on held-out tasks", "After adapting."),
        Chart("success_rate", "Success on training tasks", "After adapting."),
        Chart("eval_info/", "", "From the last info of each held-out episode, after adapting."),
    ],
    diagnostics=[
        Chart("step_kl", "Inner step", "How far the first one moves the policy, in KL."),
        Chart("kl", "Outer step", "How far an iteration moves the adapted policy, in KL."),
        Chart("entropy", "Entropy", "Of the adapted policy."),
        Chart("clip_fraction", "Clip fraction", "Samples outside the range, in the last epoch."),
        Chart("gradient_norm", "Meta-gradient", "Its norm, before clipping."),
        Chart("value_loss", "Value loss", "Half the critic's squared error."),
    ],
    add_curves=_add_last_validation,
)

_INTERVAL = (
    "Sampled actions. Shading is the 95% interval over tasks, or for one task over episodes."
)
ADAPT_REPORT = Report(
    spec=AdaptSpec,
    title="Adapting to {}",
    columns=[
        Column("Updates", "update"),
        Column("Steps", "step"),
        Column("Return before", "return", first),
        Column("Return after", "return", last),
        Column("Success before", "success_rate", first, is_optional=True),
        Column("Success after", "success_rate", last, is_optional=True),
    ],
    results=[
        Chart("return", "Return against updates", _INTERVAL, x="updates"),
        Chart("success_rate", "Success rate", "Of all episodes.", x="updates"),
        Chart("info/", "", "From the last info of each episode.", x="updates"),
    ],
    add_curves=_add_return_by_update,
    add_details=_add_trajectories,
)
