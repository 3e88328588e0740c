"""All that defines a minimisation, and its form in `run.json`."""

import inspect
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from surefoot.base.arguments import arguments_from_json, arguments_to_json
from surefoot.base.checks import finite_number, require, whole_number
from surefoot.base.errors import InputError
from surefoot.base.user_code import importable_name, resolve
from surefoot.blackbox.command import Command
from surefoot.blackbox.outcomes import Objective, read_constraints
from surefoot.blackbox.problem import Problem
from surefoot.runs.folder import Record, read_record

KIND = "minimize"
MAX_WORKERS = 10_000
_PLAIN = ("names", "budget", "vectorized", "target", "max_seconds", "on_error", "plot_evaluations")
_KEYS = (*_PLAIN, "objective", "workers", "space", "method", "seed", "noisy", "config", "versions")


@dataclass(kw_only=True)
class Job:
    problem: Problem
    fun: Any
    """A function, its name, or a `Command`."""
    budget: Any
    args: Any = ()
    constraints: Any = ()
    names: list[str] | None = None
    vectorized: bool | int = False
    workers: Any = 1
    """A count, an executor, or an executor and how many points to keep it busy with."""
    target: float | None = None
    max_seconds: float | None = None
    on_error: str = "raise"
    plot_evaluations: int = 0

    def __post_init__(self) -> None:
        dim = self.problem.space.dim
        self.budget = whole_number(
            "budget", 200 * max(dim, 5) if self.budget is None else self.budget, least=1
        )
        self.args = tuple(self.args) if isinstance(self.args, tuple | list) else (self.args,)
        if not isinstance(self.constraints, Sequence) or isinstance(self.constraints, str):
            self.constraints = [] if self.constraints is None else [self.constraints]
        if not isinstance(self.vectorized, bool):
            self.vectorized = whole_number("vectorized", self.vectorized, least=0)
        self.target = None if self.target is None else finite_number("target", self.target)
        if self.max_seconds is not None:
            self.max_seconds = seconds = finite_number("max_seconds", self.max_seconds)
            require(seconds > 0, "max_seconds", seconds, "be above 0", 60)
        require(
            self.on_error in ("raise", "fail"),
            "on_error",
            self.on_error,
            "be 'raise' or 'fail'",
            "fail",
        )
        self.plot_evaluations = extra = whole_number(
            "plot_evaluations", self.plot_evaluations, least=0
        )
        fits = not extra or (dim in (1, 2) and 4 <= extra <= 100_000)
        require(fits, "plot_evaluations", extra, "be 0, or for 1 or 2 variables 4 to 100,000", 0)
        self.executor, self.width = _read_workers(self.workers)
        if self.vectorized and (self.executor or self.width > 1 or isinstance(self.fun, Command)):
            raise InputError("vectorized is for a Python function with one worker. Leave one out.")

    def objective(self, fun: Any = None) -> Objective:
        """With the user's code loaded; `fun` stands in for a command."""
        fun = fun or resolve(self.fun)
        if not callable(fun):
            raise InputError(
                f"fun={self.fun!r:.200} must be a function of a point, or file.py:name."
            )
        constraints = read_constraints([resolve(each) for each in self.constraints])
        fun, *constraints = map(self._by_names, [fun, *constraints])
        return Objective(
            fun,
            self.args,
            constraints,
            self.on_error == "fail" and not isinstance(self.fun, Command),
        )

    @property
    def label(self) -> str:
        fun = self.fun
        named = fun if isinstance(fun, str) else getattr(fun, "__name__", type(fun).__name__)
        return fun.label if isinstance(fun, Command) else Path(named).name

    def to_record(self) -> Record:
        command = self.fun.to_json() if isinstance(self.fun, Command) else None
        constraints = [importable_name(each) for each in self.constraints]
        objective = {
            "label": self.label,
            "name": None if command else importable_name(self.fun),
            "command": command,
            "args": arguments_to_json({"args": self.args}),
            "constraints": None if None in constraints else constraints,
        }
        own = {"kind": KIND, "objective": objective, "workers": 1 if self.executor else self.width}
        return own | {name: getattr(self, name) for name in _PLAIN} | self.problem.to_json()

    @classmethod
    def from_record(cls, record: Record, **given: Any) -> Self:
        """The job again. What is `given` stands in for what the record names, or could not."""
        saved = record["objective"]
        known = {
            "fun": Command(**saved["command"]) if saved["command"] else saved["name"],
            "args": saved["args"] and arguments_from_json(saved["args"])["args"],
            "constraints": saved["constraints"],
        } | given
        for name, value in known.items():
            if value is None:
                raise InputError(
                    f"This run could not save or name its {name}, so pass that again: "
                    f"surefoot.resume(path, {name}=...)."
                )
        plain = {name: record[name] for name in (*_PLAIN, "workers")}
        return cls(problem=Problem.from_json(record), **plain | known)

    def _by_names(self, fun: Any) -> Any:
        """A function whose parameters are the variables' names gets them as keywords."""
        if self.names and inspect.isfunction(fun) and not self.vectorized:
            parameters = inspect.signature(fun).parameters
            if set(self.names) <= parameters.keys():
                return partial(_call_by_names, fun, self.names, self.problem.space.integer)
        return fun


def read_job_record(path: Path) -> Record:
    return read_record(path, _KEYS)


def _call_by_names(fun: Any, names: list[str], integer: np.ndarray, x: np.ndarray) -> Any:
    pairs = zip(names, x.tolist(), integer, strict=True)
    return fun(**{name: int(value) if whole else value for name, value, whole in pairs})


def _read_workers(workers: Any) -> tuple[Executor | None, int]:
    executor, width = None, workers
    if isinstance(workers, tuple) and len(workers) == 2 and hasattr(workers[0], "submit"):
        executor, width = workers
    elif hasattr(workers, "submit"):
        executor, width = workers, getattr(workers, "_max_workers", None)
        if width is None:
            raise InputError(
                f"{type(workers).__name__} does not say how many workers it has. Try "
                "workers=(executor, 16)."
            )
    width = whole_number("workers", width, least=1)
    require(width <= MAX_WORKERS, "workers", width, f"be at most {MAX_WORKERS:,}", 16)
    return executor, width
