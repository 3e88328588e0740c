"""What the report draws in one and two dimensions, beside the evaluations themselves."""

from pathlib import Path

import numpy as np

from surefoot.base.errors import InputError
from surefoot.blackbox.driver import Evaluate
from surefoot.blackbox.ledger import Ledger
from surefoot.runs.checkpoint import Checkpoint, read_checkpoint, write_checkpoint

SCENERY = "scenery.safetensors"


def save_scenery(run: Path, ledger: Ledger, extra: int, evaluate: Evaluate) -> None:
    """The last learned gradient field; and the function on a grid, if that was asked for."""
    space, shared = ledger.problem.space, ledger.dispatcher.shared
    if space.dim not in (1, 2):
        return
    arrays = read_scenery(run)
    if shared.field is not None:
        with np.errstate(all="ignore"):
            low, high, gradient, value = shared.field()
            points = _grid(space.clip(low), space.clip(high), 121)
            arrays |= {"field.points": points, "field.gradients": gradient(points)}
            arrays |= {} if value is None else {"field.values": value(points)}
    if extra and "grid.points" not in arrays:
        points = _grid(space.near_low, space.near_high, extra)
        trials = [ledger.unasked(x) for x in space.to_x(points)]
        waiting, values = iter(trials), dict[int, float]()
        evaluate(
            lambda _: next(waiting, None), lambda trial, got: values.update({id(trial): got.value})
        )
        arrays |= {"grid.points": points, "grid.values": np.array([values[id(t)] for t in trials])}
    write_checkpoint(run / SCENERY, Checkpoint(arrays, {"kind": "scenery"}))


def read_scenery(run: Path) -> dict[str, np.ndarray]:
    """All points are in unit coordinates."""
    try:
        return read_checkpoint(run / SCENERY).arrays if (run / SCENERY).exists() else {}
    except InputError as error:
        raise InputError(f"{error} It only serves the report, so it can be removed.") from None


def _grid(low: np.ndarray, high: np.ndarray, most: int) -> np.ndarray:
    sides = np.linspace(low, high, int(most ** (1 / len(low)) + 1e-9)).T
    return np.stack(np.meshgrid(*sides), axis=-1).reshape(-1, len(low))
