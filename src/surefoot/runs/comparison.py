"""Runs of one kind side by side in a report. Those that differ only in their seed are averaged."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from surefoot.base.arguments import arguments_from_json
from surefoot.base.text import format_number
from surefoot.runs.curves import Curve, average
from surefoot.runs.folder import Record
from surefoot.runs.intervals import mean_and_margin
from surefoot.runs.page import Chart, Page

Columns = Mapping[str, tuple[str, Callable[[np.ndarray], Any]]]
"""For each heading, a metric and how to pick one number from its values."""


class Run(NamedTuple):
    path: Path
    record: Record
    curves: dict[str, Curve]


class Comparison:
    """`settings` gives all that defines a run but its seed, as one flat mapping."""

    def __init__(self, runs: Iterable[Run], settings: Callable[[Record], dict[str, Any]]) -> None:
        self.runs, self._settings = list(runs), settings
        alike = defaultdict(list)
        for run in self.runs:
            alike[json.dumps(settings(run.record), sort_keys=True)].append(run)
        root = Path(os.path.commonpath([run.path.resolve().parent for run in self.runs]))
        self.groups: dict[str, list[Run]] = {}
        """Under the path that each group's runs share."""
        for group in alike.values():
            names = [str(run.path.resolve().relative_to(root)) for run in group]
            shared = os.path.commonpath(names) or (root.name if len(alike) == 1 else "")
            self.groups[shared if shared and shared not in self.groups else ", ".join(names)] = (
                group
            )

    def labels(self, key: str = "env") -> str:
        return ", ".join(dict.fromkeys(run.record[key]["label"] for run in self.runs))

    def lines(self, metric: str) -> dict[int, Curve]:
        found = [
            [run.curves[metric] for run in runs if metric in run.curves]
            for runs in self.groups.values()
        ]
        return {index: average(curves) for index, curves in enumerate(found) if curves}

    def charts(self, metrics: Mapping[str, tuple[str, str]], x: str = "steps") -> list[Chart]:
        """`metrics` gives each one's title and note."""
        return [Chart(*words, self.lines(metric), x) for metric, words in metrics.items()]

    def add_summary(self, page: Page, columns: Columns) -> None:
        rows = [[name, *_summary(runs, columns)] for name, runs in self.groups.items()]
        page.table(["Run", "Seeds", *columns], rows)
        if len(self.runs) > len(self.groups):
            page.paragraph(
                "Runs that differ only in their seed are averaged; ± and shading give the 95% "
                "interval of that mean."
            )

    def add_settings(self, page: Page) -> None:
        """A row for each setting; those on which the runs differ come first."""
        records = [runs[0].record for runs in self.groups.values()]
        columns = [self._settings(record) | record["versions"] for record in records]
        names = dict.fromkeys(name for column in columns for name in column)
        rows = [[name, *(str(column.get(name)) for column in columns)] for name in names]
        page.heading("Settings")
        page.table(["", *self.groups], sorted(rows, key=lambda row: len(set(row[1:])) == 1))


def first(values: np.ndarray) -> Any:
    return values[0]


def last(values: np.ndarray) -> Any:
    return values[-1]


def described(env: Record | None) -> str | None:
    """A recorded environment, with its keyword arguments."""
    kwargs = env and arguments_from_json(env["kwargs"] or {})
    return f"{env['label']} {kwargs or ''}".strip() if env else None


def _summary(runs: list[Run], columns: Columns) -> list[str]:
    cells = [", ".join(str(run.record["seed"]) for run in runs)]
    for metric, pick in columns.values():
        values = [pick(run.curves[metric].values) for run in runs if metric in run.curves]
        mean, margin = mean_and_margin(values) if values else (None, 0)
        cells.append(
            "none"
            if mean is None
            else format_number(mean) + f" ± {format_number(margin)}" * bool(margin)
        )
    return cells
