"""Pictures of a search in one and two dimensions. They are drawn in unit coordinates."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FixedFormatter, FixedLocator, MaxNLocator

from surefoot.blackbox.space import Space
from surefoot.runs.charts import COLORS
from surefoot.runs.page import Drawing

BLUE, ORANGE, GREEN = COLORS[:3]
MAX_DOTS = 1500


@dataclass
class Scene:
    space: Space
    names: list[str]
    points: np.ndarray
    values: np.ndarray
    """Of the evaluations that gave a value, in order."""
    path: np.ndarray
    """The positions among those that set a record."""
    centres: np.ndarray
    gradients: np.ndarray
    """Where the search stood from time to time, and the gradient that it had learned there."""
    scenery: dict[str, np.ndarray]

    def drawings(self) -> list[Drawing]:
        source = "extra evaluations" if "grid.points" in self.scenery else "the samples"
        if self.space.dim == 1:
            near = "Orange is the learned slope, and grey the slope between neighbouring samples."
            found = [
                Drawing(
                    "The function", f"Through {source}. Orange marks each new best.", self._line
                ),
                Drawing("The learned gradient", f"In the last region. {near}", self._slopes),
                Drawing(
                    "The learned function", "In the last region, over the samples.", self._model
                ),
            ]
            return found[: 1 + ("field.points" in self.scenery) + ("field.values" in self.scenery)]
        note = f"From {source}; light is low. The path joins each new best, and arrows point down."
        found = [
            Drawing("The function", note, self._map),
            Drawing("The learned gradient", "In the last region; arrows point down.", self._arrows),
        ]
        return found[: 1 + ("field.points" in self.scenery)]

    def _surface(self) -> tuple[np.ndarray, np.ndarray]:
        points = self.scenery.get("grid.points", self.points)
        values = self.scenery.get("grid.values", self.values)
        return points[np.isfinite(values)], values[np.isfinite(values)]

    def _line(self, axes: Axes) -> None:
        points, values = self._surface()
        order = _thinned(points[:, 0].argsort())
        axes.plot(points[order, 0], values[order], color="#999999", linewidth=1)
        axes.plot(_thinned(self.points), _thinned(self.values), ".", color=BLUE, markersize=3)
        axes.plot(self.points[self.path], self.values[self.path], "o", color=ORANGE, markersize=4)
        self._label(axes)

    def _slopes(self, axes: Axes) -> None:
        points, values = self._in_field()
        x, first = np.unique(points[:, 0], return_index=True)
        unit, field = self.space.unit[0], self.scenery["field.gradients"][:, 0]
        between = np.diff(values[first]) / np.diff(x) / unit
        axes.plot(self.scenery["field.points"], field / unit, color=ORANGE, zorder=3)
        axes.plot(
            _thinned(x[1:] + x[:-1]) / 2, _thinned(between), ".", color="#999999", markersize=3
        )
        if len(between) > 10:  # Near neighbours give wild slopes.
            low, high = np.percentile(between, [5, 95])
            low, high = min(low, field.min() / unit), max(high, field.max() / unit)
            axes.set_ylim(low - 0.1 * (high - low) - 1e-300, high + 0.1 * (high - low) + 1e-300)
        axes.axvline(self.points[self.path[-1], 0].clip(*axes.get_xlim()), color=GREEN, linewidth=1)
        self._label(axes)

    def _model(self, axes: Axes) -> None:
        axes.plot(*map(_thinned, self._in_field()), ".", color=BLUE, markersize=3)
        axes.plot(self.scenery["field.points"], self.scenery["field.values"], color=ORANGE)
        self._label(axes)

    def _map(self, axes: Axes) -> None:
        self._contours(axes, *self._surface())
        axes.plot(*self.points[self.path].T, color=ORANGE, linewidth=1.2)
        axes.plot(
            *self.points[self.path[-1]], "*", color=ORANGE, markersize=13, mec="white", zorder=5
        )
        self._dots(axes, self.points)
        if len(self.centres):
            few = _spread_out(self.centres, self.points, 12)
            self._quiver(axes, self.centres[few], self.gradients[few])
        self._label(axes)

    def _arrows(self, axes: Axes) -> None:
        points, values = self._in_field()
        self._contours(axes, points, values)
        grid = self.scenery["field.points"]
        self._dots(axes, points)
        axes.update_datalim(grid)
        axes.autoscale_view()
        self._quiver(axes, grid, self.scenery["field.gradients"])
        self._label(axes)

    def _in_field(self) -> tuple[np.ndarray, np.ndarray]:
        grid = self.scenery["field.points"]
        inside = np.all((self.points >= grid[0]) & (self.points <= grid[-1]), axis=1)
        return self.points[inside], self.values[inside]

    def _contours(self, axes: Axes, points: np.ndarray, values: np.ndarray) -> None:
        """By rank, which shows the shape at any scale of the values."""
        axes.grid(False)
        axes.use_sticky_edges = False
        if len(points) > 3:
            few = _spread_out(points, points, 80)
            ranks = np.unique(values[few], return_inverse=True)[1]
            with contextlib.suppress(RuntimeError, ValueError):  # The points lie on a line.
                axes.tricontourf(points[few, 0], points[few, 1], ranks, 12, cmap="Blues", alpha=0.6)

    def _dots(self, axes: Axes, points: np.ndarray) -> None:
        axes.plot(*_thinned(points).T, ".", color="#333333", markersize=1.5, alpha=0.6)

    def _quiver(self, axes: Axes, points: np.ndarray, gradients: np.ndarray) -> None:
        """At right angles to the contours as they are drawn."""
        down = -gradients * [np.ptp(axes.get_xlim()), np.ptp(axes.get_ylim())]
        down = down / (np.abs(down).max(axis=1, keepdims=True) + 1e-300)
        down /= np.linalg.norm(down, axis=1, keepdims=True) + 1e-300
        axes.quiver(*points.T, *down.T, color=GREEN, scale=18, width=0.005, zorder=4)

    def _label(self, axes: Axes) -> None:
        """Ticks in the user's own units; in a tiny region, as offsets from its middle."""
        space = self.space
        for index, axis in enumerate([axes.xaxis, axes.yaxis][: space.dim]):
            variable, ends = space.free[index], np.array(axis.get_view_interval())
            origin, log, name = space.x0[variable], space.log[variable], self.names[variable]
            low, high = (np.log(origin) if log else origin) + space.unit[index] * ends
            shift, stretch = 0.0, np.log(10) if log else 1.0
            name = f"log10 {name}" if log else name
            if high - low < 1e-3 * abs(high):
                shift = (low + high) / 2 / stretch
                name = f"{name} {'-' if shift > 0 else '+'} {abs(shift):.10g}"
            ticks: Any = MaxNLocator(4).tick_values(low / stretch - shift, high / stretch - shift)
            places = np.interp((ticks + shift) * stretch, [low, high], ends, np.nan, np.nan)
            axis.set_major_locator(FixedLocator(places[places == places].tolist()))
            axis.set_major_formatter(FixedFormatter([f"{t:.4g}" for t in ticks[places == places]]))
            axis.set_label_text(name, parse_math=False)
            axis.set_tick_params(labelrotation=90 * index)


def _thinned(rows: np.ndarray) -> np.ndarray:
    return rows[:: len(rows) // MAX_DOTS + 1]


def _spread_out(points: np.ndarray, extent: np.ndarray, cells: int) -> np.ndarray:
    """The position of one point in each occupied cell of a grid over `extent`."""
    scaled = (points - extent.min(axis=0)) / (np.ptp(extent, axis=0) + 1e-300)
    return np.unique((cells * scaled.clip(-1, 2)).astype(int), axis=0, return_index=True)[1]
