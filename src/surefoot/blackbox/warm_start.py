"""Earlier evaluations, from arrays, a result or a run folder."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath, user_path
from surefoot.blackbox.evaluation_log import read_evaluation_log
from surefoot.blackbox.objective import Evaluation, Objective, read_evaluations, to_evaluation
from surefoot.blackbox.space import Space
from surefoot.blackbox.spec import MinimizeSpec
from surefoot.runs.folder import read_record
from surefoot.runs.spec import read_spec

WarmStart = tuple[ArrayLike, ArrayLike] | Mapping[str, Any] | StrPath
"""Points and their values, an `OptimizeResult`, or a run folder."""


def read_warm_start(
    given: WarmStart | None, space: Space, names: list[str] | None, objective: Objective
) -> list[tuple[np.ndarray, Evaluation]]:
    """The points that lie in `space`. The constraints are evaluated again, as they may be new."""
    if given is None:
        return []
    if isinstance(given, str | PathLike):
        points, evaluations = _read_run(user_path(given), len(space.x0), names)
    else:
        points, evaluations = _read_arrays(given, len(space.x0))
    kept = [
        (
            x,
            to_evaluation(
                value if residuals is None else residuals, objective.constraint_values(x)
            ),
        )
        for x, (value, residuals, _, _) in zip(points, evaluations, strict=True)
        if space.contains(x)
    ]
    if len(points) and not kept:
        raise InputError(f"None of the warm start's {len(points):,} points is within the bounds.")
    return kept


def _read_run(path: Path, dim: int, names: list[str] | None) -> tuple[np.ndarray, list[Evaluation]]:
    spec = read_spec(path, MinimizeSpec) if read_record(path)["kind"] == MinimizeSpec.kind else None
    if spec is None or len(spec.space["x0"] or ()) != dim:
        raise InputError(f"{path} must be a minimisation over {dim} variables, and is not.")
    entries = list(read_evaluation_log(path, dim))
    points = np.array([entry.x for entry in entries]).reshape(-1, dim)
    old_names = spec.names
    if old_names and names:
        if set(old_names) != set(names):
            listed = ", ".join(old_names)
            raise InputError(f"{path} has the variables {listed:.200}, which are not these.")
        points = points.take([old_names.index(name) for name in names], axis=1)
    return points, [entry.evaluation for entry in entries]


def _read_arrays(given: object, dim: int) -> tuple[np.ndarray, list[Evaluation]]:
    if isinstance(given, Mapping) and {"x", "fun"} <= given.keys():
        points = [*given.get("x_iters", []), given["x"]]
        values = [*given.get("func_vals", []), given.get("residuals", given["fun"])]
    elif isinstance(given, tuple | list) and len(given) == 2:
        points, values = given
    else:
        raise InputError("warm_start must be (points, values), an earlier result or a run folder.")
    return read_evaluations(points, values, None, dim)
