"""A user's function and constraints, called at a point, in a form that can be sent to a worker."""

import math
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from surefoot.base.errors import InputError
from surefoot.blackbox.constraints import NONE, Constraint, ConstraintValues
from surefoot.blackbox.evaluation import FAILED, Evaluation, to_evaluation
from surefoot.blackbox.outputs import OutputReader, UnusableOutputError, flatten_outputs
from surefoot.blackbox.space import Space

Function = Callable[..., Any]
"""A user's objective or constraint. What it returns is checked here."""


@dataclass(frozen=True)
class Objective:
    fun: Function
    args: tuple[object, ...]
    constraints: list[Constraint]
    reader: OutputReader | None
    space: Space
    names: list[str] | None
    catch_errors: bool
    """Whether an exception counts as a failed evaluation."""

    def __call__(self, x: np.ndarray) -> Evaluation:
        try:
            limits = self.constraint_values(x) if self.constraints else None
            returned = self.fun(self.space.choices.decode(x), *self.args)
        except Exception as error:
            if not self.catch_errors:
                raise
            return _failure(error)
        return self._read_new(x, returned, limits)

    def evaluate_batch(self, points: np.ndarray) -> list[Evaluation]:
        """Call a vectorised function, which takes points as rows."""
        try:
            limits = [self.constraint_values(x) if self.constraints else None for x in points]
            returned = self.fun(self.space.choices.decode(points), *self.args)
        except Exception as error:
            if not self.catch_errors:
                raise
            return [_failure(error)] + [FAILED] * (len(points) - 1)
        return list(map(self._read_new, points, _rows(returned, len(points)), limits))

    def constraint_values(self, x: np.ndarray) -> ConstraintValues:
        """Of the constraints on the variables, which need no simulation."""
        parts = [constraint(self.space.choices.decode(x)) for constraint in self.constraints]
        g, h = zip((NONE, NONE), *parts, strict=True)
        return np.concatenate(g), np.concatenate(h)

    def nearest_feasible(self, z: np.ndarray) -> np.ndarray:
        """A point near `z` that meets the constraints on the variables, in unit coordinates."""
        from scipy.optimize import least_squares

        space, real, found = self.space, ~self.space.discrete, self.space.clip(z)

        def violations(reals: np.ndarray) -> np.ndarray:
            found[real] = reals
            g, h = self.constraint_values(space.to_x(found[None])[0])
            return np.append(np.maximum(g + 1e-12, 0), h)

        if real.any() and np.isfinite(violations(found[real])).all():
            bounds = space.low[real], space.high[real]
            tight = {"ftol": None, "gtol": None, "xtol": 1e-15, "max_nfev": 100}
            found[real] = least_squares(
                violations, found[real], bounds=bounds, method="dogbox", **tight
            ).x
        return found

    def read(self, x: np.ndarray, returned: object, limits: ConstraintValues | None) -> Evaluation:
        """What `fun` returned at `x`, or an evaluation from a command or an earlier run."""
        if self.reader is None:
            return to_evaluation(returned) if limits is None else to_evaluation(returned, *limits)
        if isinstance(returned, Mapping):
            return self._read_outputs(x, flatten_outputs(returned), limits)
        if isinstance(returned, Evaluation) and returned.outputs is not None:
            try:
                return self._read_outputs(x, returned.outputs, limits)._replace(note=returned.note)
            except UnusableOutputError as error:
                if returned.note is None:
                    raise
                return returned._replace(note=f"{returned.note}: {error}")
        if (evaluation := to_evaluation(returned)).value == math.inf:
            return evaluation
        raise InputError(
            f"objective={self.reader.objective!r} needs a dict of outputs, and there is only the "
            f"value {evaluation.value:g}. Return a dict, or leave objective out."
        )

    def _read_new(
        self, x: np.ndarray, returned: Any, limits: ConstraintValues | None
    ) -> Evaluation:
        try:
            return self.read(x, returned, limits)
        except UnusableOutputError as error:
            if not self.catch_errors:
                raise
            return Evaluation(math.inf, note=str(error), outputs=flatten_outputs(returned))

    def _read_outputs(
        self, x: np.ndarray, outputs: dict[str, Any], limits: ConstraintValues | None
    ) -> Evaluation:
        assert self.reader is not None
        variables = self.space.named(self.names, x) if self.names else {}
        g, h = self.reader.constraint_values(outputs, variables)
        if limits is not None:
            g, h = np.append(limits[0], g), np.append(limits[1], h)
        return to_evaluation(self.reader.evaluation(outputs), g, h)


def _failure(error: Exception) -> Evaluation:
    return Evaluation(math.inf, note="".join(traceback.format_exception(error, limit=-3)))


def _rows(returned: Any, count: int) -> list[object]:
    """What a vectorised function returned for each point: a value, residuals or outputs."""
    if isinstance(returned, Mapping):
        columns = {name: _rows(column, count) for name, column in returned.items()}
        return [{name: rows[index] for name, rows in columns.items()} for index in range(count)]
    if np.ndim(returned) == 0 or len(returned) != count:
        raise InputError(
            f"The objective was given {count} points, one a row, and gave the shape "
            f"{np.shape(returned)}. With vectorized it must give a value or a row for each."
        )
    return list(returned if isinstance(returned, list | tuple) else np.asanyarray(returned))
