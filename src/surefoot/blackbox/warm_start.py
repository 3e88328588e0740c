"""Earlier evaluations, from arrays, a result or a run folder."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from surefoot.base.errors import InputError
from surefoot.blackbox.dispatch import Outcome
from surefoot.blackbox.job import KIND, read_job_record
from surefoot.blackbox.logbook import read_log
from surefoot.blackbox.outcomes import Objective, outcome_of, read_told
from surefoot.blackbox.space import Space
from surefoot.runs.folder import read_record


def read_warm_start(
    given: Any, space: Space, names: list[str] | None, objective: Objective
) -> list[tuple[np.ndarray, Outcome]]:
    """Those that lie in `space`, which may have been narrowed, under today's constraints."""
    if given is None:
        return []
    rows, outcomes = _read(given, len(space.x0), names)
    kept = [(x, outcome) for x, outcome in zip(rows, outcomes, strict=True) if space.holds(x)]
    if len(rows) and not kept:
        raise InputError(f"None of the warm start's {len(rows):,} points is within the bounds.")
    return [
        (x, outcome_of(value if residuals is None else residuals, objective.slack(x)))
        for x, (value, residuals, *_) in kept
    ]


def _read(given: Any, width: int, names: list[str] | None) -> tuple[Any, list[Outcome]]:
    if isinstance(given, str | PathLike):
        path = Path(given)
        if read_record(path)["kind"] != KIND or len(read_job_record(path)["space"]["x0"]) != width:
            raise InputError(f"{path} must be a minimisation over {width} variables, and is not.")
        entries = list(read_log(path, width))
        old = read_job_record(path)["names"]
        if old and names and set(old) != set(names):
            raise InputError(
                f"{path} has the variables {', '.join(old):.200}, which are not these."
            )
        order = [old.index(name) for name in names] if old and names else slice(None)
        return [np.asarray(entry.x)[order] for entry in entries], [
            entry.outcome for entry in entries
        ]
    if isinstance(given, Mapping) and {"x", "fun"} <= given.keys():
        points, values = given.get("x_iters", []), given.get("func_vals", [])
        given = [*points, given["x"]], [*values, given.get("residuals", given["fun"])]
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise InputError("warm_start must be (points, values), an earlier result or a run folder.")
    return read_told(given[0], given[1], None, width)
