"""Reports, as each kind of run declares its own. Runs that differ only in seed are averaged."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Generic, NamedTuple

import msgspec
import numpy as np

from surefoot.base.text import format_value, format_with_margin
from surefoot.runs.charts import paint_lines
from surefoot.runs.curves import Curve, average, read_curves
from surefoot.runs.intervals import mean_and_margin
from surefoot.runs.page import Drawing, Page
from surefoot.runs.spec import Spec, read_spec

if TYPE_CHECKING:
    from matplotlib.axes import Axes

VIDEO_BYTES = 30 << 20


def first(values: np.ndarray) -> float:
    return float(values[0])


def last(values: np.ndarray) -> float:
    return float(values[-1])


def last_tenth(values: np.ndarray) -> float:
    return float(values[-max(len(values) // 10, 1) :].mean())


class Column(NamedTuple):
    """A column of the summary: one number, picked from the values of a metric."""

    heading: str
    metric: str
    pick: Callable[[np.ndarray], float] = np.max
    is_optional: bool = False
    """Whether it is left out where no run has the metric."""
    is_final: bool = False
    """Whether `final/<metric>` stands in, where the run ended on an earlier model."""

    def value(self, curves: dict[str, Curve]) -> float:
        curve, final = curves[self.metric], curves.get(f"final/{self.metric}")
        if self.is_final and final and final.steps[-1] == curves["step"].steps[-1]:
            curve = final
        return self.pick(curve.values)


class Chart(NamedTuple):
    metric: str
    """Its name; or a prefix that ends in "/", for a chart of each metric under it."""
    title: str
    note: str
    x: str | None = None
    """The name of the horizontal axis, if it is not the report's."""


class Run(NamedTuple, Generic[Spec]):
    path: Path
    spec: Spec
    curves: dict[str, Curve]


Groups = dict[str, list[Run[Spec]]]
"""Runs that differ only in their seed, under the path that they share."""


def paint_mean(groups: Groups[Spec], metric: str, x: str, axes: "Axes") -> None:
    """One line for each group, with the interval over its seeds."""
    lines = {}
    for index, runs in enumerate(groups.values()):
        if curves := [run.curves[metric] for run in runs if metric in run.curves]:
            lines[index] = average(curves)
    paint_lines(lines, x, axes)


@dataclass(frozen=True, kw_only=True)
class Report(Generic[Spec]):
    spec: type[Spec]
    title: str
    """With {} for the runs' labels."""
    x: str = "steps"
    note: str | None = None
    columns: Sequence[Column] = ()
    scores: Sequence[Column] = ()
    """What a sweep ranks its settings by: the first of these that was logged."""
    results: Sequence[Chart] = ()
    diagnostics: Sequence[Chart] = ()
    add_curves: Callable[[Sequence[Run[Spec]]], None] | None = None
    """Derives further curves from those of the metrics."""
    add_details: Callable[[Page, Groups[Spec]], None] | None = None
    """Adds what only this kind has, after the results."""
    paint: Callable[[Groups[Spec], str, str, "Axes"], None] = paint_mean

    def build(self, paths: Sequence[Path], title: str | None = None) -> Page:
        runs = [Run(path, read_spec(path, self.spec), read_curves(path)) for path in paths]
        if self.add_curves is not None:
            self.add_curves(runs)
        groups = group_by_settings(runs)
        labels = ", ".join(dict.fromkeys(run.spec.label for run in runs))
        page = Page(title or self.title.format(labels))
        logged = {name for run in runs for name in run.curves}
        if columns := [c for c in self.columns if c.metric in logged or not c.is_optional]:
            rows = [[name, *_summary(group, columns)] for name, group in groups.items()]
            page.table(["Run", "Seeds", *(column.heading for column in columns)], rows, wrap=False)
        if len(runs) > len(groups):
            page.paragraph(
                "Runs that differ only in their seed are averaged; ± and shading give the 95% "
                "interval of that mean. With only two seeds, the shading spans the two."
            )
        if self.note:
            page.paragraph(self.note)
        if self.columns and not any(run.curves for run in runs):
            page.paragraph("Nothing has been logged yet.")
        self._add_charts(page, "Results", self.results, groups, large=True)
        _add_videos(page, runs)
        if self.add_details is not None:
            self.add_details(page, groups)
        self._add_charts(page, "Diagnostics", self.diagnostics, groups, large=False)
        _add_settings(page, groups)
        return page

    def _add_charts(
        self, page: Page, heading: str, charts: Iterable[Chart], groups: Groups[Spec], large: bool
    ) -> None:
        logged = {name for runs in groups.values() for run in runs for name in run.curves}
        drawings = [
            Drawing(c.title, c.note, partial(self.paint, groups, c.metric, c.x or self.x))
            for c in _logged_charts(charts, logged)
        ]
        if drawings:
            page.heading(heading)
            page.legend(groups)
            page.drawings(drawings, large=large)


def group_by_settings(runs: Sequence[Run[Spec]]) -> Groups[Spec]:
    alike = defaultdict(list)
    for run in runs:
        alike[repr(msgspec.to_builtins(run.spec.settings(), order="sorted"))].append(run)
    root = Path(os.path.commonpath([run.path.resolve().parent for run in runs]))
    groups: Groups[Spec] = {}
    for group in alike.values():
        names = [str(run.path.resolve().relative_to(root)) for run in group]
        name = os.path.commonpath(names) or (root.name if len(alike) == 1 else "")
        groups[name if name and name not in groups else ", ".join(names)] = group
    return groups


def _logged_charts(charts: Iterable[Chart], logged: set[str]) -> Iterator[Chart]:
    for chart in charts:
        if chart.metric.endswith("/"):
            for name in sorted(name for name in logged if name.startswith(chart.metric)):
                yield chart._replace(metric=name, title=name.removeprefix(chart.metric))
        elif chart.metric in logged:
            yield chart


def _summary(runs: Sequence[Run[Spec]], columns: Iterable[Column]) -> Iterator[str]:
    seeds = [run.spec.seed for run in runs]
    is_long_range = len(seeds) > 5 and seeds == list(range(seeds[0], seeds[-1] + 1))
    yield f"{seeds[0]} to {seeds[-1]}" if is_long_range else ", ".join(map(str, seeds))
    for column in columns:
        values = [column.value(run.curves) for run in runs if column.metric in run.curves]
        if not values:
            yield "none"
            continue
        yield format_with_margin(*mean_and_margin(values))


def _add_videos(page: Page, runs: Sequence[Run[Spec]]) -> None:
    """The GIFs in the runs' folders, for as long as the page stays small enough to open."""
    videos, room = [path for run in runs for path in sorted(run.path.glob("*.gif"))], VIDEO_BYTES
    if videos:
        page.heading("Recorded episodes")
    for path in filter(Path.is_file, videos):
        name = path.name if len(runs) == 1 else str(path)
        if (size := path.stat().st_size) <= room:
            page.animation(name, path.read_bytes())
            room -= size
        else:
            page.paragraph(
                f"{name} is left out, as a report holds {VIDEO_BYTES >> 20} MiB of video."
            )


def _add_settings(page: Page, groups: Groups[Spec]) -> None:
    """A row for each setting; those on which the runs differ come first."""
    specs = [runs[0].spec for runs in groups.values()]
    columns = [spec.settings() | spec.resolved | spec.versions for spec in specs]
    names = dict.fromkeys(name for column in columns for name in column if name != "fingerprint")
    if len({spec.fingerprint for spec in specs}) > 1:
        names["fingerprint"] = None
    rows = [[name, *(_describe(column.get(name)) for column in columns)] for name in names]
    page.heading("Settings")
    page.table(["", *groups], sorted(rows, key=lambda row: len(set(row[1:])) == 1))


def _describe(setting: object, limit: int = 200) -> str:
    match setting:
        case None | [] | {} if not setting:
            text = "none"
        case list() | tuple() if not any(isinstance(x, list | tuple) for x in setting):
            text = ", ".join(map(format_value, setting))
        case bool():
            text = str(setting)
        case int() | float():
            text = f"{setting:,.10g}"
        case _:
            text = str(setting)
    return text if len(text) <= limit else f"{text[:limit]}…"
