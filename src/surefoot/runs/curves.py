"""Metrics as curves, thinned to what a chart can show and averaged over seeds."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot.runs.folder import METRICS
from surefoot.runs.intervals import mean_and_margin
from surefoot.runs.metrics import read_rows

POINTS = 120


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    margins: np.ndarray | None = None


def read_curves(run: Path) -> dict[str, Curve]:
    """Every numeric metric of a run, at the steps where it has a value."""
    pairs: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for row in read_rows(run / METRICS):
        for name, value in row.items():
            if isinstance(value, int | float):
                pairs[name].extend((row["step"], value))
    return {name: Curve(*np.reshape(flat, (-1, 2)).T) for name, flat in pairs.items()}


def thin(curve: Curve) -> Curve:
    """The means of at most `POINTS` stretches of the curve."""
    if len(curve.steps) <= POINTS:
        return curve
    edges = np.linspace(0, len(curve.steps), POINTS + 1).astype(int)
    columns = curve.steps, curve.values
    return Curve(*(np.add.reduceat(column, edges[:-1]) / np.diff(edges) for column in columns))


def average(curves: Sequence[Curve]) -> Curve:
    """The mean and its 95% interval, at each step over the curves that reach it.

    Where there are two, the margin only spans them: their interval is 13 times as wide.
    """
    thinned = [thin(curve) for curve in curves]
    if len(thinned) == 1:
        return thinned[0]
    steps = max(thinned, key=lambda curve: curve.steps[-1]).steps
    aligned = [np.interp(steps, curve.steps, curve.values, right=np.nan) for curve in thinned]
    mean, margin = mean_and_margin(aligned)
    values = np.ma.masked_invalid(aligned)
    half_range = values.ptp(axis=0).filled(np.nan) / 2
    return Curve(steps, mean, np.where(values.count(axis=0) == 2, half_range, margin))
