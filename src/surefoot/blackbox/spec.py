"""What `run.json` holds for a minimisation."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, ClassVar, Self

import msgspec

from surefoot.base.arguments import arguments_to_json
from surefoot.base.checks import check_names, finite_number, require, whole_number
from surefoot.base.errors import InputError
from surefoot.base.user_code import importable_name
from surefoot.blackbox.command import Command
from surefoot.blackbox.config import EGLConfig
from surefoot.blackbox.problem import Problem
from surefoot.runs.config import RunConfig
from surefoot.runs.spec import RunSpec

MAX_WORKERS = 10_000
CHECKPOINT_SECONDS = 1.0

Workers = int | Executor | tuple[Executor, int]
"""A number of processes, an executor, or an executor and how many points to keep it busy with."""


class ObjectiveRecord(msgspec.Struct, frozen=True):
    """`name`, `args` and `constraints` are None if they cannot be saved."""

    label: str
    name: str | None
    command: Command | None
    args: dict[str, Any] | None
    constraints: list[str] | None

    @classmethod
    def of(cls, fun: object, args: tuple[object, ...], constraints: Sequence[object]) -> Self:
        names = [name for name in map(importable_name, constraints) if name is not None]
        return cls(
            label=_label(fun),
            name=importable_name(fun),
            command=fun if isinstance(fun, Command) else None,
            args=arguments_to_json({"args": args}),
            constraints=names if len(names) == len(constraints) else None,
        )

    def __str__(self) -> str:
        return f"{self.label}, subject to {self.constraints}" if self.constraints else self.label


class MinimizeSpec(RunSpec, kw_only=True, frozen=True):
    kind: ClassVar[str] = "minimize"
    lengths: ClassVar[tuple[str, ...]] = ("budget", "steps")

    objective: ObjectiveRecord
    space: dict[str, Any]
    names: list[str] | None
    method: str
    noisy: bool
    config: EGLConfig | None
    budget: int
    workers: int
    vectorized: bool | int
    target: float | None
    on_error: str
    plot_evaluations: int
    max_seconds: float | None
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    """Every evaluation is written at once. This is the time between flushes to the disk."""
    tensorboard: bool = False

    @classmethod
    def of(
        cls,
        problem: Problem,
        objective: ObjectiveRecord,
        run_config: RunConfig,
        *,
        names: list[str] | None,
        budget: int | None,
        workers: Workers,
        vectorized: bool | int,
        target: float | None,
        on_error: str,
        plot_evaluations: int,
    ) -> Self:
        """Check a user's arguments, and fill in the default budget."""
        dim, extra = problem.space.dim, whole_number("plot_evaluations", plot_evaluations, least=0)
        fits = not extra or (dim in (1, 2) and 4 <= extra <= 100_000)
        require(fits, "plot_evaluations", extra, "be 0, or for 1 or 2 variables 4 to 100,000", 0)
        require(on_error in ("raise", "fail"), "on_error", on_error, "be 'raise' or 'fail'", "fail")
        if not isinstance(vectorized, bool):
            vectorized = whole_number("vectorized", vectorized, least=0)
        executor, count = read_workers(workers)
        return cls(
            objective=objective,
            space=problem.space.to_json(),
            method=problem.method,
            seed=problem.seed,
            noisy=problem.noisy,
            config=problem.config,
            **vars(run_config),
            names=names,
            budget=whole_number("budget", 200 * max(dim, 5) if budget is None else budget, least=1),
            workers=count if executor is None else 1,
            vectorized=vectorized,
            target=None if target is None else finite_number("target", target),
            on_error=on_error,
            plot_evaluations=extra,
        )

    @property
    def label(self) -> str:
        return self.objective.label

    def with_overrides(self, overrides: Mapping[str, object]) -> Self:
        if "budget" in overrides and "steps" in overrides:
            raise InputError("budget and steps each set the run's length. Give only one.")
        budget = overrides.get("budget", overrides.get("steps", self.budget))
        objective, fun = self.objective, overrides.get("fun")
        if isinstance(fun, str):
            changes = {"label": _label(fun), "name": importable_name(fun), "command": None}
            objective = msgspec.structs.replace(objective, **changes)
        return self.replace(budget=whole_number("budget", budget, least=1), objective=objective)

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        check_names(settings, ["max_seconds", "workers"], where="A minimisation")
        limit = RunConfig(max_seconds=settings.get("max_seconds", self.max_seconds)).max_seconds
        return self.replace(max_seconds=limit)

    def settings(self) -> dict[str, object]:
        settings = super().settings()
        del settings["space"]
        return settings | self.space


def _label(fun: object) -> str:
    if isinstance(fun, Command):
        return fun.label
    return Path(fun if isinstance(fun, str) else getattr(fun, "__name__", type(fun).__name__)).name


def read_workers(workers: Any) -> tuple[Executor | None, int]:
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
