"""What `run.json` holds for a minimisation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import msgspec

from surefoot.base.arguments import arguments_to_json
from surefoot.base.checks import check_names, finite_number, require, whole_number
from surefoot.base.errors import InputError
from surefoot.base.user_code import importable_name, is_code_name
from surefoot.blackbox.command import Command
from surefoot.blackbox.config import EGLConfig
from surefoot.blackbox.outputs import is_comparison
from surefoot.blackbox.space import Space, SpaceRecord
from surefoot.blackbox.state import SearchOptions
from surefoot.runs.config import RunConfig
from surefoot.runs.spec import RunSpec

CHECKPOINT_SECONDS = 1.0


class ObjectiveRecord(msgspec.Struct, frozen=True):
    """`name`, `args` and `constraints` are None if they cannot be saved."""

    label: str
    name: str | None
    command: Command | None
    args: dict[str, Any] | None
    constraints: list[str] | None
    """Those on the variables."""
    output: str | None = None
    """The name of the output to minimise, if the objective gives several."""
    comparisons: list[str] = []
    """The constraints on named outputs."""

    @classmethod
    def of(
        cls,
        fun: object,
        args: tuple[object, ...],
        constraints: Sequence[object],
        output: str | None,
    ) -> Self:
        functions = [each for each in constraints if not is_comparison(each)]
        names = [name for name in map(importable_name, functions) if name is not None]
        return cls(
            label=_label(fun),
            name=importable_name(fun),
            command=fun if isinstance(fun, Command) else None,
            args=arguments_to_json({"args": args}),
            constraints=names if len(names) == len(functions) else None,
            output=output,
            comparisons=[str(each) for each in constraints if is_comparison(each)],
        )

    def moved_to(self, fun: str) -> Self:
        """With another name for its function, or another command line for its program."""
        if self.command is None or (is_code_name(fun) and "{" not in fun):
            return msgspec.structs.replace(
                self, label=_label(fun), name=importable_name(fun), command=None
            )
        command = self.command.with_line(fun)
        return msgspec.structs.replace(self, label=command.label, command=command)

    def __str__(self) -> str:
        label = self.label if self.output is None else f"{self.output} of {self.label}"
        constraints = ", ".join([*(self.constraints or ()), *self.comparisons])
        return f"{label}, subject to {constraints}" if constraints else label


class MinimizeSpec(RunSpec, kw_only=True, frozen=True):
    kind: ClassVar[str] = "minimize"
    lengths: ClassVar[tuple[str, ...]] = ("budget", "steps")

    objective: ObjectiveRecord
    space: SpaceRecord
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
    tol: float | None = None
    feasibility_tol: float | None = None
    initial_method: str | None = None
    """"bayes" if "auto" chose that for the first budget. A larger one later does not change it."""

    @property
    def options(self) -> SearchOptions:
        return SearchOptions(**{name: getattr(self, name) for name in SearchOptions._fields})

    def checked(self, dim: int) -> Self:
        """With a user's settings checked and converted. `dim` counts the free variables."""
        extra = whole_number("plot_evaluations", self.plot_evaluations, least=0)
        fits = not extra or (dim in (1, 2) and 4 <= extra <= 100_000)
        require(fits, "plot_evaluations", extra, "be 0, or for 1 or 2 variables 4 to 100,000", 0)
        on_error, vectorized = self.on_error, self.vectorized
        require(on_error in ("raise", "fail"), "on_error", on_error, "be 'raise' or 'fail'", "fail")
        if not isinstance(vectorized, bool):
            vectorized = whole_number("vectorized", vectorized, least=0)
        return self.replace(
            **vars(RunConfig(**{name: getattr(self, name) for name in RunConfig.names()})),
            budget=whole_number("budget", self.budget, least=1),
            vectorized=vectorized,
            target=None if self.target is None else finite_number("target", self.target),
            plot_evaluations=extra,
        )

    @property
    def label(self) -> str:
        return self.objective.label

    def with_overrides(self, overrides: Mapping[str, object]) -> Self:
        if "budget" in overrides and "steps" in overrides:
            raise InputError("budget and steps each set the run's length. Give only one.")
        budget = overrides.get("budget", overrides.get("steps", self.budget))
        fun = overrides.get("fun")
        objective = self.objective.moved_to(fun) if isinstance(fun, str) else self.objective
        return self.replace(budget=whole_number("budget", budget, least=1), objective=objective)

    def with_settings(self, settings: Mapping[str, object]) -> Self:
        check_names(settings, ["max_seconds", "workers"], where="A minimisation")
        return self.replace(**settings)

    def settings(self) -> dict[str, object]:
        settings = super().settings()
        del settings["space"]
        return settings | dict(self.space)


def default_budget(space: Space) -> int:
    return 200 * max(space.dim, 5)


def _label(fun: object) -> str:
    if isinstance(fun, Command):
        return fun.label
    return Path(fun if isinstance(fun, str) else getattr(fun, "__name__", type(fun).__name__)).name
