"""`surefoot minimize`."""

import dataclasses
import itertools
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from surefoot.base.checks import check_names, finite_number, require
from surefoot.base.config_file import parse_pairs, read_config_file
from surefoot.base.console import warn
from surefoot.base.errors import InputError
from surefoot.base.paths import user_path
from surefoot.base.user_code import is_code_name
from surefoot.blackbox.config import EGLConfig
from surefoot.cli.common import Count, Output, Pairs, RunCommand, parse_as
from surefoot.cli.summary import describe_run
from surefoot.runs.folder import new_folder

if TYPE_CHECKING:
    from surefoot.blackbox import command

_FILE_KEYS = (
    "budget", "method", "seed", "noisy", "workers", "tol", "target", "max_seconds", "timeout",
    "objective", "constraints", "feasibility_tol", "result_file", "pattern", "residuals",
    "on_error", "checkpoint_seconds", "tensorboard", "bounds", "egl",
)  # fmt: skip
_FILE_TYPES: dict[str, tuple[type, str]] = {
    "bounds": (dict, "a table: [bounds]"),
    "egl": (dict, "a table: [egl]"),
    "noisy": (bool, "true or false"),
    "residuals": (bool, "true or false"),
    "constraints": (list, 'a list, such as ["STRESS <= 250"]'),
    "pattern": (str, "text"),
    "result_file": (str, "text"),
}


@dataclass(frozen=True, kw_only=True)
class Minimize(RunCommand):
    """Minimise a Python function or an external program, without derivatives."""

    fun: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="TARGET")]
    """What to minimise is file.py:function, or a command in quotes or after --, such as
    "./simulate --rate {rate}"."""
    bounds: Annotated[tuple[str, ...], tyro.conf.arg(metavar="[NAME=]LOW:HIGH ...")] = ()
    """Give a range for each variable, with :int or :log after it if need be; its choices, as in
    solver=adam,sgd; or a TOML file."""
    dim: int | None = None
    """Repeat one range for this many variables."""
    x0: Annotated[tuple[str, ...] | None, tyro.conf.arg(metavar="VALUE ...")] = None
    """The starting point. The default is the middle of the bounds."""
    config: Path | None = None
    """A TOML file with a [bounds] table. It may also hold flags such as budget, and [egl]."""
    budget: Count = None
    """The number of evaluations. The default is 200 for each variable, and at least 1,000."""
    method: Literal["auto", "bayes", "egl", "igl"] | None = None
    """The default, auto, combines CMA-ES with local solvers, and takes bayes (Bayesian
    optimisation) for a small budget. The others train a neural network."""
    egl: Pairs = ()
    """Hyperparameters of egl and igl, such as network=spline. paper=true starts from those of the
    original code."""
    noisy: bool = False
    """The objective is noisy, so recommend a point and estimate its value from new evaluations."""
    objective: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """Minimise this output, among those that are returned, printed as NAME = VALUE, or in the
    result file. --objective=-NAME maximises it. There is only one: constrain the others."""
    constraint: tuple[str, ...] = ()
    """Each is a comparison of outputs or variables, such as "STRESS <= 250"; or a function, given
    as file.py:name, that must be at least 0."""
    feasibility_tol: float | None = None
    """By how much a constraint may be violated. By default an inequality must hold exactly, and
    an equality to eight digits and within 1e-6."""
    workers: int | None = None
    """The number of evaluations that run in parallel."""
    ray: Annotated[str | None, tyro.conf.arg(metavar="ADDRESS")] = None
    """Evaluate on this Ray cluster: HOST:PORT, or auto. By default on all of its CPUs."""
    vectorized: bool = False
    """The function takes many points as rows, and returns a value for each."""
    tol: float | None = None
    """Stop once a local solver or CMA-ES has converged to this relative tolerance."""
    target: float | None = None
    """Stop at a value this low; or, with --objective=-NAME, once that output is this high."""
    max_seconds: float | None = None
    """Start no evaluation after this long."""
    checkpoint_seconds: float = 1.0
    """Every evaluation is written at once. This is the time between flushes to the disk."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, in the run folder."""
    on_error: Literal["raise", "fail"] | None = None
    """If the function raises, raise (the default) stops the run, and fail ranks the point worst."""
    template: tuple[Path, ...] = ()
    """These input files for the command are written to its folder with each {NAME} filled in."""
    result_file: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """Read this file, such as result.json, which the command writes, in place of its output."""
    pattern: str | None = None
    """This regular expression finds the value in the output. The default is the last line."""
    residuals: bool = False
    """The command prints several residuals, and the sum of their squares is minimised."""
    timeout: float | None = None
    """After this many seconds the command is stopped, and counts as failed."""
    warm_start: Path | None = None
    """Start from the evaluations in this earlier run folder."""
    plot_evaluations: Count = 0
    """For 1 or 2 variables, spend this many evaluations beyond the budget to plot the function."""
    seed: int | None = None
    """With one worker, the same seed gives the same result. The default is 0."""
    out: Path | None = None
    """A new or empty folder for the run. The default is runs/TARGET-N."""
    declined: tyro.conf.Suppress[tuple[str, ...]] = ()
    """The flags that were given as --no-NAME, which a file must not turn on."""

    def run(self) -> Output:
        from surefoot.blackbox import api, variables
        from surefoot.blackbox.spec import MinimizeSpec, ObjectiveRecord, default_budget

        ranges = [word for word in self.bounds if not word.strip().lower().endswith(".toml")]
        paths = [user_path(word.strip()) for word in self.bounds if word not in ranges]
        if paths and self.dim is not None:
            raise InputError("--dim repeats one range, so it cannot go with a file of bounds.")
        file = _read_file(self.config)
        table: dict[str, object] = {}
        for more in map(_read_file, paths):
            table |= more.pop("bounds", {})
            file |= more
        in_config = file.pop("bounds", {})
        named = variables.parse_bounds_table(in_config | table, as_text=self._is_command)
        named |= variables.parse_bounds(ranges, self.dim, as_text=self._is_command)
        if not named and self.x0:
            named = variables.parse_bounds([":"], len(self.x0))
        if not named:
            raise InputError(
                "There are no variables. Give --bounds, such as --bounds a=0:1 b=-5:5."
            )
        egl = file.pop("egl", {}) | parse_pairs(self.egl)
        constraints = [*file.pop("constraints", ()), *self.constraint]
        from_file = {
            name: value
            for name, value in file.items()
            if getattr(self, name) is getattr(Minimize, name) and name not in self.declined
        }
        flags = dataclasses.replace(self, **from_file)

        if flags.on_error == "raise" and self._is_command:
            warn("--on-error raise is for a function. A command that fails always ranks worst.")

        space = variables.to_space(named, self.x0)
        spec = MinimizeSpec(
            objective=ObjectiveRecord.of(flags._function(), (), constraints, flags.objective),
            space=space.to_json(),
            names=list(named),
            method=flags.method or "auto",
            seed=flags.seed or 0,
            noisy=flags.noisy,
            config=_egl_config(egl),
            budget=default_budget(space) if flags.budget is None else flags.budget,
            workers=1 if flags.workers is None else flags.workers,
            vectorized=self.vectorized,
            tol=flags.tol,
            feasibility_tol=flags.feasibility_tol,
            target=flags.target,
            on_error=flags.on_error or "raise",
            plot_evaluations=self.plot_evaluations or 0,
            max_seconds=flags.max_seconds,
            checkpoint_seconds=flags.checkpoint_seconds,
            tensorboard=flags.tensorboard,
        )
        with new_folder(self.out, spec.label.split()[0].rpartition(":")[2]) as out:
            result = api.METHOD.start(
                spec, out, callback=self.callback, warm_start=self.warm_start, ray=self.ray
            )
        return describe_run(result.summary)

    @property
    def _is_command(self) -> bool:
        return not is_code_name(self.fun) or "{" in self.fun or bool(self.template)

    def _function(self) -> "str | command.Command":
        from surefoot.blackbox import command

        if not self._is_command:
            if self.pattern or self.timeout or self.residuals or self.result_file:
                raise InputError(
                    "pattern, residuals, result_file and timeout are for a command, not a function."
                )
            return self.fun
        if self.objective is not None and (self.pattern or self.residuals):
            raise InputError(
                "objective picks the value by its name, so leave out pattern and residuals. An "
                "output with several numbers counts as residuals."
            )
        timeout = None if self.timeout is None else finite_number("timeout", self.timeout)
        require(timeout is None or timeout > 0, "timeout", timeout, "be above 0", 60)
        return command.Command(
            arguments=[],
            templates=[str(path) for path in self.template],
            pattern=self.pattern,
            residuals=self.residuals,
            timeout=timeout,
            result_file=self.result_file,
        ).with_line(self.fun)


def _read_file(path: Path | None) -> dict[str, Any]:
    file = {} if path is None else read_config_file(path, _FILE_KEYS)
    for name, (kind, description) in _FILE_TYPES.items():
        if name in file and not isinstance(file[name], kind):
            raise InputError(f"{name}={file[name]!r} in {path} must be {description}.")
    if not all(isinstance(each, str) for each in file.get("constraints", ())):
        raise InputError(f'Each of the constraints in {path} must be text, as "STRESS <= 250" is.')
    return file


def _egl_config(settings: dict[str, Any]) -> EGLConfig | None:
    if not settings:
        return None
    check_names(settings, [*EGLConfig.names(), "paper"], where="egl")
    paper = settings.pop("paper", False)
    return EGLConfig.paper(**settings) if paper else EGLConfig(**settings)


def parse(arguments: Sequence[str]) -> Minimize:
    flags = list(itertools.takewhile(lambda word: word != "--", arguments))
    program = arguments[len(flags) + 1 :]
    # A space in front keeps a range such as -5:5 from being taken for a flag.
    flags = [f" {word}" if re.match(r"-(\d|\.\d|inf)", word) else word for word in flags]
    parsed = parse_as(Minimize, "minimize", [shlex.join(program), *flags] if program else flags)
    declined = tuple(
        name for name in ("noisy", "residuals", "tensorboard") if f"--no-{name}" in flags
    )
    return dataclasses.replace(parsed, declined=declined)
