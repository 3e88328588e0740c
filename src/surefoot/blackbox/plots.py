"""Plots of a search over one or two variables, and the data for them, in unit coordinates."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from surefoot.base.errors import InputError
from surefoot.blackbox.evaluation import Evaluation
from surefoot.blackbox.evaluators import Evaluator
from surefoot.blackbox.scheduler import Trial
from surefoot.blackbox.space import Space
from surefoot.blackbox.state import OptimizerState
from surefoot.runs.charts import COLORS
from surefoot.runs.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from surefoot.runs.page import Drawing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, ORANGE, GREEN = COLORS[:3]
GREY = "#999999"
MAX_DOTS = 1500
PLOT_DATA = "scenery.safetensors"
# The arrays in that file.
MODEL_POINTS, MODEL_GRADIENTS, MODEL_VALUES = "field.points", "field.gradients", "field.values"
GRID_POINTS, GRID_VALUES = "grid.points", "grid.values"


def save_plot_data(
    run: Path, state: OptimizerState, evaluations: int, evaluator: Evaluator
) -> None:
    """Save the last gradient model, and the objective on a grid of up to `evaluations` points."""
    space, shared = state.space, state.shared
    if space.dim not in (1, 2):
        return
    arrays = read_plot_data(run)
    if shared.gradient_model is not None:
        with np.errstate(all="ignore"):
            model = shared.gradient_model()
            points = arrays[MODEL_POINTS] = _grid(space.clip(model.low), space.clip(model.high))
            arrays[MODEL_GRADIENTS] = model.gradient(points)
            if model.value is not None:
                arrays[MODEL_VALUES] = model.value(points)
    if evaluations and GRID_POINTS not in arrays:
        points = arrays[GRID_POINTS] = _grid(space.near_low, space.near_high, evaluations)
        trials = [Trial(x) for x in space.to_x(points)]
        waiting = iter(trials)
        results: dict[Trial, Evaluation] = {}
        evaluator(lambda _: next(waiting, None), results.__setitem__)
        arrays[GRID_VALUES] = np.array([results[trial].value for trial in trials])
    write_checkpoint(run / PLOT_DATA, Checkpoint(arrays, {"kind": "scenery"}))


def read_plot_data(run: Path) -> dict[str, np.ndarray]:
    try:
        return read_checkpoint(run / PLOT_DATA).arrays if (run / PLOT_DATA).exists() else {}
    except InputError as error:
        raise InputError(f"{error} It only serves the report, so it can be removed.") from None


@dataclass(kw_only=True)
class LandscapePlot:
    space: Space
    names: list[str]
    points: np.ndarray
    values: np.ndarray
    """The evaluations that gave a value, in order."""
    improvements: np.ndarray
    """The indices of those that were the best so far."""
    centres: np.ndarray
    gradients: np.ndarray
    """Where the search stood from time to time, and its estimate of the gradient there."""
    data: dict[str, np.ndarray]
    """What `read_plot_data` returns."""

    def drawings(self) -> list[Drawing]:
        source = "extra evaluations" if GRID_POINTS in self.data else "the samples"
        if self.space.dim == 1:
            function, gradient = self._function_1d, self._gradient_1d
            function_note = f"It is drawn from {source}. Orange marks each new best."
            gradient_note = "Orange is the last model, and grey the slope between nearby samples."
        else:
            function, gradient = self._function_2d, self._gradient_2d
            function_note = (
                f"It is drawn from {source}; light is low. The path joins each new best, and "
                "arrows point downhill."
            )
            gradient_note = "This is the solver's last model. Arrows point downhill."
        drawings = [Drawing("The function", function_note, function)]
        if MODEL_POINTS in self.data:
            drawings.append(Drawing("The learned gradient", gradient_note, gradient))
        if MODEL_VALUES in self.data and self.space.dim == 1:
            note = "The solver's last model is drawn over the samples."
            drawings.append(Drawing("The learned function", note, self._model_1d))
        return drawings

    def _function_1d(self, axes: "Axes") -> None:
        points, values = self._surface()
        order = _thin(points[:, 0].argsort())
        axes.plot(points[order, 0], values[order], color=GREY, linewidth=1)
        axes.plot(_thin(self.points), _thin(self.values), ".", color=BLUE, markersize=3)
        best = self.improvements
        axes.plot(self.points[best], self.values[best], "o", color=ORANGE, markersize=4)
        self._label_axes(axes)

    def _gradient_1d(self, axes: "Axes") -> None:
        points, values = self._samples_near_model()
        x, first = np.unique(points[:, 0], return_index=True)
        unit = self.space.unit[0]
        model = self.data[MODEL_GRADIENTS][:, 0] / unit
        slopes = np.diff(values[first]) / np.diff(x) / unit
        axes.plot(self.data[MODEL_POINTS], model, color=ORANGE, zorder=3)
        axes.plot(_thin(x[1:] + x[:-1]) / 2, _thin(slopes), ".", color=GREY, markersize=3)
        if len(slopes) > 10:  # Very close samples give wild slopes.
            low, high = np.percentile(slopes, [5, 95])
            low, high = min(low, model.min()), max(high, model.max())
            axes.set_ylim(low - 0.1 * (high - low) - 1e-300, high + 0.1 * (high - low) + 1e-300)
        best = self.points[self.improvements[-1], 0]
        axes.axvline(best.clip(*axes.get_xlim()), color=GREEN, linewidth=1)
        self._label_axes(axes)

    def _model_1d(self, axes: "Axes") -> None:
        points, values = self._samples_near_model()
        axes.plot(_thin(points), _thin(values), ".", color=BLUE, markersize=3)
        axes.plot(self.data[MODEL_POINTS], self.data[MODEL_VALUES], color=ORANGE)
        self._label_axes(axes)

    def _function_2d(self, axes: "Axes") -> None:
        _draw_contours(axes, *self._surface())
        path = self.points[self.improvements]
        axes.plot(*path.T, color=ORANGE, linewidth=1.2)
        axes.plot(*path[-1], "*", color=ORANGE, markersize=13, mec="white", zorder=5)
        _draw_samples(axes, self.points)
        if len(self.centres):
            few = _one_per_cell(self.centres, self.points, cells=12)
            _draw_arrows(axes, self.centres[few], self.gradients[few])
        self._label_axes(axes)

    def _gradient_2d(self, axes: "Axes") -> None:
        points, values = self._samples_near_model()
        _draw_contours(axes, points, values)
        _draw_samples(axes, points)
        axes.update_datalim(self.data[MODEL_POINTS])
        axes.autoscale_view()
        _draw_arrows(axes, self.data[MODEL_POINTS], self.data[MODEL_GRADIENTS])
        self._label_axes(axes)

    def _surface(self) -> tuple[np.ndarray, np.ndarray]:
        points = self.data.get(GRID_POINTS, self.points)
        values = self.data.get(GRID_VALUES, self.values)
        return points[np.isfinite(values)], values[np.isfinite(values)]

    def _samples_near_model(self) -> tuple[np.ndarray, np.ndarray]:
        grid = self.data[MODEL_POINTS]
        inside = np.all((self.points >= grid[0]) & (self.points <= grid[-1]), axis=1)
        return self.points[inside], self.values[inside]

    def _label_axes(self, axes: "Axes") -> None:
        """Ticks are in the user's units; in a tiny range, they are offsets from its middle."""
        from matplotlib.ticker import FixedFormatter, FixedLocator, MaxNLocator

        space = self.space
        for index, axis in enumerate([axes.xaxis, axes.yaxis][: space.dim]):
            variable = space.free[index]
            origin, name, divisor = space.x0[variable], self.names[variable], 1.0
            if space.log[variable]:
                origin, name, divisor = np.log(origin), f"log10 {name}", np.log(10)
            view = np.array(axis.get_view_interval())
            low, high = (origin + space.unit[index] * view) / divisor
            offset = 0.0
            if high - low < 1e-3 * abs(high):
                offset = (low + high) / 2
                name = f"{name} {'-' if offset > 0 else '+'} {abs(offset):.10g}"
            ticks = np.array(MaxNLocator(4).tick_values(low - offset, high - offset))
            positions = np.interp(ticks + offset, [low, high], view, np.nan, np.nan)
            visible = ~np.isnan(positions)
            axis.set_major_locator(FixedLocator(positions[visible].tolist()))
            axis.set_major_formatter(FixedFormatter([f"{tick:.4g}" for tick in ticks[visible]]))
            axis.set_label_text(name, parse_math=False)
            axis.set_tick_params(labelrotation=90 if axis is axes.yaxis else 0)


def _grid(low: np.ndarray, high: np.ndarray, max_points: int = 121) -> np.ndarray:
    sides = np.linspace(low, high, int(max_points ** (1 / len(low)) + 1e-9)).T
    return np.stack(np.meshgrid(*sides), axis=-1).reshape(-1, len(low))


def _draw_contours(axes: "Axes", points: np.ndarray, values: np.ndarray) -> None:
    """The contours are those of the ranks, which show the shape at any scale of the values."""
    axes.grid(False)
    axes.use_sticky_edges = False
    if len(points) > 3:
        few = _one_per_cell(points, points, cells=80)
        _, ranks = np.unique(values[few], return_inverse=True)
        with contextlib.suppress(RuntimeError, ValueError):  # The points lie on a line.
            axes.tricontourf(points[few, 0], points[few, 1], ranks, 12, cmap="Blues", alpha=0.6)


def _draw_samples(axes: "Axes", points: np.ndarray) -> None:
    axes.plot(*_thin(points).T, ".", color="#333333", markersize=1.5, alpha=0.6)


def _draw_arrows(axes: "Axes", points: np.ndarray, gradients: np.ndarray) -> None:
    """Arrows point downhill, at right angles to the contours as they are drawn."""
    down = -gradients * [np.ptp(axes.get_xlim()), np.ptp(axes.get_ylim())]
    down = down / (np.abs(down).max(axis=1, keepdims=True) + 1e-300)
    down /= np.linalg.norm(down, axis=1, keepdims=True) + 1e-300
    axes.quiver(*points.T, *down.T, color=GREEN, scale=18, width=0.005, zorder=4)


def _thin(rows: np.ndarray) -> np.ndarray:
    return rows[:: len(rows) // MAX_DOTS + 1]


def _one_per_cell(points: np.ndarray, extent: np.ndarray, cells: int) -> np.ndarray:
    """The index of one point in each occupied cell of a grid over `extent`."""
    scaled = (points - extent.min(axis=0)) / (np.ptp(extent, axis=0) + 1e-300)
    return np.unique((cells * scaled.clip(-1, 2)).astype(int), axis=0, return_index=True)[1]
