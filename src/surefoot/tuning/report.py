"""The report on a search of hyperparameters."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from surefoot.base.text import format_number
from surefoot.blackbox.variables import Variable
from surefoot.runs.charts import COLORS, count_along, paint_lines
from surefoot.runs.curves import average, read_curves
from surefoot.runs.grid import format_setting
from surefoot.runs.page import Drawing, Page
from surefoot.runs.report import Groups, Report
from surefoot.tuning.result import TuneResult
from surefoot.tuning.search_space import SearchSpace
from surefoot.tuning.spec import TuneSpec
from surefoot.tuning.trials import BEST_CONFIG, Confirmation, Trial, Trials

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_LABELS = 8
_MARKERS = "Dots are complete trials, and crosses those stopped early, at their last evaluation."


def _add_searches(page: Page, groups: Groups[TuneSpec]) -> None:
    runs = [run for group in groups.values() for run in group]
    for path, spec, _ in runs:
        if len(runs) > 1:
            page.heading(str(path))
        trials, best = Trials.read(path), None
        if trials.confirmation and all(run.state != "running" for run in trials.runs):
            best = trials.confirmation.best
            _add_result(page, path, spec, trials.search, trials.confirmation)
        else:
            page.paragraph("The search has not finished. Resume it for a result.")
        _add_trials(page, spec, trials.search, best)


def _add_result(
    page: Page, path: Path, spec: TuneSpec, search: list[Trial], final: Confirmation
) -> None:
    result = TuneResult.of(path, spec, search, final)
    header, *rows = result.table()
    page.table(header, rows)
    page.paragraph(f"{result.verdict()} The tuned settings are in {BEST_CONFIG}.")
    lines = {}
    for index, runs in enumerate((final.tuned, final.baseline)):
        found = (read_curves(path / run.member.folder).get("episode_return") for run in runs)
        if curves := [curve for curve in found if curve is not None]:
            lines[index] = average(curves)
    if lines:
        page.legend(["tuned", "baseline"])
        note = "Sampled actions. Shading is the 95% interval, or spans two seeds."
        paint = partial(paint_lines, lines, "steps")
        page.drawings([Drawing("Training return on fresh seeds", note, paint)], large=True)


def _add_trials(page: Page, spec: TuneSpec, trials: list[Trial], best: int | None) -> None:
    page.heading("Trials")
    if any(trial.score is not None for trial in trials):
        note = f"{_MARKERS} The star is the one with the best posterior mean."
        paint = partial(_paint_by_number, trials, best)
        page.drawings([Drawing("Evaluation return", note, paint)], large=True)
        space = SearchSpace(spec.space, spec.config)
        points = np.array([space.point(trial.member.settings) for trial in trials])
        page.drawings(
            Drawing(name, "", partial(_paint_by_setting, trials, best, variable, x))
            for (name, variable), x in zip(spec.space.items(), points.T, strict=True)
        )
    rows = (
        [
            str(number),
            trial.state,
            f"{trial.steps:,}",
            "none" if trial.score is None else format_number(trial.score),
            *(format_setting(trial.member.settings[name]) for name in spec.space),
        ]
        for number, trial in enumerate(trials)
    )
    page.table(["Trial", "State", "Steps", "Return", *spec.space], rows)
    for number, trial in enumerate(trials):
        if trial.error:
            page.paragraph(f"Trial {number}: {trial.error.splitlines()[-1]}")


def _paint_by_number(trials: list[Trial], best: int | None, axes: "Axes") -> None:
    _paint_scores(trials, best, np.arange(len(trials)), axes)
    count_along(axes, "trial")
    axes.set_xlim(left=-0.5)


def _paint_by_setting(
    trials: list[Trial], best: int | None, variable: Variable, x: np.ndarray, axes: "Axes"
) -> None:
    _paint_scores(trials, best, x, axes)
    if variable.choices is not None:
        shown = range(0, len(variable.choices), 1 + (len(variable.choices) - 1) // MAX_LABELS)
        axes.set_xticks(shown, [str(variable.choices[index]) for index in shown])
    elif variable.log:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        low, high = axes.get_xlim()
        axes.xaxis.set_minor_formatter(
            lambda x, _: f"{x:g}" if high < 20 * low and f"{x:e}"[0] in "25" else ""
        )


def _paint_scores(trials: list[Trial], best: int | None, x: np.ndarray, axes: "Axes") -> None:
    scores = np.array([trial.score for trial in trials], float)
    for state, marker, color in (("stopped", "x", "#999999"), ("complete", "o", COLORS[0])):
        chosen = np.array([trial.state == state for trial in trials])
        axes.plot(x[chosen], scores[chosen], marker, color=color, markersize=4)
    if best is not None:
        axes.plot(x[best], scores[best], "*", color=COLORS[1], markersize=12)


REPORT = Report(spec=TuneSpec, title="Tuning PPO on {}", add_details=_add_searches)
