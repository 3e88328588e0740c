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
from surefoot.blackbox.command import Command, CommandObjective
from surefoot.blackbox.objective import Function, Objective, as_constraint_list, read_constraint
from surefoot.blackbox.problem import Problem
from surefoot.blackbox.space import Space
from surefoot.blackbox.variables import named_values
from surefoot.runs.folder import Record, read_record

KIND = "minimize"
MAX_WORKERS = 10_000
_PLAIN = ("names", "budget", "vectorized", "target", "max_seconds", "on_error", "plot_evaluations")
"""The fields that are saved as they are."""
_KEYS = (*_PLAIN, "objective", "workers", "space", "method", "seed", "noisy", "config", "versions")

Workers = int | Executor | tuple[Executor, int]
"""A number of processes, an executor, or an executor and how many points to keep it busy with."""


def default_budget(space: Space) -> int:
    return 200 * max(space.dim, 5)


@dataclass(kw_only=True)
class Job:
    problem: Problem
    fun: Function | str | Command
    budget: int
    args: tuple[object, ...] = ()
    constraints: Sequence[object] = ()
    names: list[str] | None = None
    vectorized: bool | int = False
    workers: Workers = 1
    target: float | None = None
    max_seconds: float | None = None
    on_error: str = "raise"
    plot_evaluations: int = 0

    def __post_init__(self) -> None:
        self.budget = whole_number("budget", self.budget, least=1)
        self.args = tuple(self.args) if isinstance(self.args, tuple | list) else (self.args,)
        if not isinstance(self.vectorized, bool):
            self.vectorized = whole_number("vectorized", self.vectorized, least=0)
        if self.target is not None:
            self.target = finite_number("target", self.target)
        if self.max_seconds is not None:
            self.max_seconds = finite_number("max_seconds", self.max_seconds)
            require(self.max_seconds > 0, "max_seconds", self.max_seconds, "be above 0", 60)
        known = self.on_error in ("raise", "fail")
        require(known, "on_error", self.on_error, "be 'raise' or 'fail'", "fail")
        extra = self.plot_evaluations = whole_number(
            "plot_evaluations", self.plot_evaluations, least=0
        )
        fits = not extra or (self.problem.space.dim in (1, 2) and 4 <= extra <= 100_000)
        require(fits, "plot_evaluations", extra, "be 0, or for 1 or 2 variables 4 to 100,000", 0)
        self.executor, self.worker_count = _read_workers(self.workers)
        parallel = self.executor is not None or self.worker_count > 1
        if self.vectorized and (parallel or isinstance(self.fun, Command)):
            raise InputError("vectorized is for a Python function with one worker. Leave one out.")

    def load_objective(self, command: CommandObjective | None = None) -> Objective:
        """Import the user's code. If `fun` is a command, `command` runs it."""
        fun = resolve(self.fun) if command is None else command
        if not callable(fun):
            raise InputError(
                f"fun={self.fun!r:.200} must be a function of a point, or file.py:name."
            )
        constraints = [read_constraint(resolve(each)) for each in self.constraints]
        return Objective(
            fun=self._with_keywords(fun),
            args=self.args,
            constraints=[self._with_keywords(each) for each in constraints],
            catch_errors=self.on_error == "fail" and command is None,
        )

    @property
    def label(self) -> str:
        fun = self.fun
        if isinstance(fun, Command):
            return fun.label
        name = fun if isinstance(fun, str) else getattr(fun, "__name__", type(fun).__name__)
        return Path(name).name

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
        return {
            "kind": KIND,
            "objective": objective,
            "workers": self.worker_count if self.executor is None else 1,
            **{name: getattr(self, name) for name in _PLAIN},
            **self.problem.to_json(),
        }

    @classmethod
    def from_record(cls, record: Record, **overrides: Any) -> Self:
        """`overrides` replace what the record holds, and supply what it could not."""
        saved = record["objective"]
        fields = {
            "fun": Command(**saved["command"]) if saved["command"] else saved["name"],
            "args": arguments_from_json(saved["args"])["args"] if saved["args"] else None,
            "constraints": saved["constraints"],
        } | overrides
        for name, value in fields.items():
            if value is None:
                raise InputError(
                    f"This run could not save or name its {name}, so pass that again: "
                    f"surefoot.resume(path, {name}=...)."
                )
        fields["constraints"] = as_constraint_list(fields["constraints"])
        plain = {name: record[name] for name in (*_PLAIN, "workers")}
        return cls(problem=Problem.from_json(record), **plain | fields)

    def _with_keywords(self, fun: Function) -> Function:
        """A function whose parameters are the variables' names gets them as keywords."""
        if self.names and inspect.isfunction(fun) and not self.vectorized:
            parameters = inspect.signature(fun).parameters
            if set(self.names) <= parameters.keys():
                return partial(_call_with_keywords, fun, self.names, self.problem.space.integer)
        return fun


def read_job_record(path: Path) -> Record:
    return read_record(path, _KEYS)


def _call_with_keywords(
    fun: Function, names: list[str], integer: np.ndarray, x: np.ndarray
) -> object:
    return fun(**named_values(names, x, integer))


def _read_workers(workers: Any) -> tuple[Executor | None, int]:
    """Anything with a `submit` method will do as an executor."""
    executor, count = None, workers
    if isinstance(workers, tuple) and len(workers) == 2 and hasattr(workers[0], "submit"):
        executor, count = workers
    elif hasattr(workers, "submit"):
        executor, count = workers, getattr(workers, "_max_workers", None)
        if count is None:
            raise InputError(
                f"{type(workers).__name__} does not say how many workers it has. Try "
                "workers=(executor, 16)."
            )
    count = whole_number("workers", count, least=1)
    require(count <= MAX_WORKERS, "workers", count, f"be at most {MAX_WORKERS:,}", 16)
    return executor, count
