"""The report on adapting: the return against updates, and paths in the plane."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from surefoot.base.arguments import arguments_from_json
from surefoot.runs.charts import COLORS
from surefoot.runs.checkpoint import read_checkpoint
from surefoot.runs.comparison import Columns, Comparison, Run, described, first, last
from surefoot.runs.curves import Curve, read_curves
from surefoot.runs.folder import CHECKPOINT, Record, read_record
from surefoot.runs.page import Chart, Drawing, Page

_SETTINGS = ("source", "vary", "tasks", "updates", "episodes", "horizon", "learning_rate", "max_kl")
_COLUMNS: Columns = {
    "Updates": ("update", np.max),
    "Steps": ("step", np.max),
    "Return before": ("return", first),
    "Return after": ("return", last),
}


def build_page(paths: Sequence[Path]) -> Page:
    runs = Comparison(map(_read, paths), _settings)
    page = Page(f"Adapting to {runs.labels()}")
    runs.add_summary(page, _COLUMNS)
    page.heading("Results")
    page.legend(runs.groups)
    note = "Sampled actions. Shading is the 95% interval over tasks, or over episodes for one task."
    page.charts(
        [Chart("Return against updates", note, runs.lines("return"), "updates")], large=True
    )
    for name, (run, *_) in runs.groups.items():
        if drawings := _drawings(read_checkpoint(run.path / CHECKPOINT).arrays):
            page.heading(f"Paths in {name}")
            page.paragraph("Grey is before adapting and blue after. A star marks the goal.")
            page.drawings(drawings, square=True)
    runs.add_settings(page)
    return page


def _read(path: Path) -> Run:
    record, curves = read_record(path, [*_SETTINGS, "env", "task", "versions"]), read_curves(path)
    if curves:
        curves["return"] = Curve(*(curves[name].values for name in ("update", "return", "margin")))
    return Run(path, record, curves)


def _settings(record: Record) -> dict[str, Any]:
    task = (
        "drawn" if record["tasks"] else str(arguments_from_json(record["task"] or {}).get("task"))
    )
    return {"env": described(record["env"]), "task": task} | {k: record[k] for k in _SETTINGS}


def _drawings(arrays: dict[str, np.ndarray]) -> list[Drawing]:
    tasks = sorted(int(name.split(".")[1]) for name in arrays if name.endswith(".before"))
    return [Drawing(f"Task {i + 1}", "", partial(_paint, arrays, f"paths.{i}")) for i in tasks]


def _paint(arrays: dict[str, np.ndarray], task: str, axes: Axes) -> None:
    for when, color in (("before", "#aaaaaa"), ("after", COLORS[0])):
        if (points := arrays.get(f"{task}.{when}")) is not None:
            axes.plot(points[..., 0], points[..., 1], color=color, linewidth=0.8, alpha=0.7)
    if (goal := arrays.get(f"{task}.goal")) is not None:
        axes.plot(*goal, marker="*", markersize=14, color=COLORS[1], markeredgecolor="white")
    axes.set(xlabel="x", ylabel="y")
    axes.set_aspect("equal", adjustable="datalim")
