"""What the report draws for one or two variables, beside the evaluations themselves."""

from pathlib import Path

import numpy as np

from surefoot.base.errors import InputError
from surefoot.blackbox.evaluators import Evaluator
from surefoot.blackbox.objective import Evaluation
from surefoot.blackbox.scheduler import Trial
from surefoot.blackbox.solvers.base import SharedState
from surefoot.runs.checkpoint import Checkpoint, read_checkpoint, write_checkpoint

PLOT_DATA = "scenery.safetensors"
# The arrays in that file. All points are in unit coordinates.
MODEL_POINTS, MODEL_GRADIENTS, MODEL_VALUES = "field.points", "field.gradients", "field.values"
GRID_POINTS, GRID_VALUES = "grid.points", "grid.values"


def save_plot_data(run: Path, shared: SharedState, evaluations: int, evaluator: Evaluator) -> None:
    """Save the last gradient model, and the objective on a grid of up to `evaluations` points."""
    space = shared.space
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


def _grid(low: np.ndarray, high: np.ndarray, max_points: int = 121) -> np.ndarray:
    sides = np.linspace(low, high, int(max_points ** (1 / len(low)) + 1e-9)).T
    return np.stack(np.meshgrid(*sides), axis=-1).reshape(-1, len(low))
