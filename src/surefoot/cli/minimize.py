"""`surefoot minimize`."""

import dataclasses
import itertools
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from surefoot.base.checks import check_names, finite_number, require
from surefoot.base.config_file import read_config_file
from surefoot.base.errors import InputError
from surefoot.base.user_code import is_code_name
from surefoot.cli.common import Command, Count, Output, Pairs, keywords, parse_as
from surefoot.cli.summary import minimized
from surefoot.runs.folder import new_folder

_IN_FILE = "budget method seed noisy workers target max_seconds timeout pattern residuals on_error"


@dataclass(frozen=True, kw_only=True)
class Minimize(Command):
    """Minimise a Python function or an external program, from its values alone."""

    objective: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="TARGET")]
    """file.py:function; or a command, in quotes or after --, such as "./simulate --rate {rate}"."""
    bounds: Annotated[tuple[str, ...], tyro.conf.arg(metavar="[NAME=]LOW:HIGH ...")] = ()
    """A range for each variable, with :int or :log after it if need be; or a TOML file."""
    dim: int | None = None
    """Repeat one range for this many variables."""
    x0: tuple[float, ...] | None = None
    """Where to start. By default the middle of the bounds."""
    config: Path | None = None
    """A TOML file with a [bounds] table. It may also hold flags such as budget, and [egl]."""
    budget: Count = None
    """How many evaluations. By default 200 for each variable, and at least 1,000."""
    method: Literal["auto", "egl", "igl"] | None = None
    """By default auto."""
    egl: Pairs = ()
    """Settings of egl and igl, such as network=spline. paper=true starts from the original's."""
    noisy: bool = False
    """Values are random: recommend a point, and evaluate it afresh."""
    constraint: tuple[str, ...] = ()
    """Functions, as file.py:name, that must be at least 0."""
    workers: int | None = None
    """How many evaluations run at once."""
    vectorized: bool = False
    """The function takes points as rows."""
    target: float | None = None
    """Stop at a value this low."""
    max_seconds: float | None = None
    """Start no evaluation after this long."""
    on_error: Literal["raise", "fail"] | None = None
    """If the function raises: stop, which is the default, or rank the point worst."""
    template: tuple[Path, ...] = ()
    """Input files for the command, written to its folder with each {NAME} filled in."""
    pattern: str | None = None
    """A regular expression for the value in the command's output. By default its last line."""
    residuals: bool = False
    """The command prints several numbers there, whose squares are added."""
    timeout: float | None = None
    """Seconds after which the command is stopped, and counts as failed."""
    warm_start: Path | None = None
    """An earlier run, whose evaluations to start from."""
    plot_evaluations: Count = 0
    """For 1 or 2 variables, evaluations beyond the budget to draw the function with."""
    seed: int | None = None
    """One seed gives one result, with one worker. By default 0."""
    out: Path | None = None
    """A new or empty folder for the run. By default runs/TARGET-N."""
    declined: tyro.conf.Suppress[tuple[str, ...]] = ()

    def run(self) -> Output:
        from surefoot.blackbox import minimizing, variables
        from surefoot.blackbox.job import Job
        from surefoot.blackbox.problem import Problem

        in_file = len(self.bounds) == 1 and self.bounds[0].strip().lower().endswith(".toml")
        if in_file and self.dim is not None:
            raise InputError("--dim repeats one range, so it cannot go with a file of bounds.")
        file = _read_file(self.config) | _read_file(
            Path(self.bounds[0].strip()) if in_file else None
        )
        named = variables.from_table(file.pop("bounds", {}))
        named |= {} if in_file else variables.from_words(self.bounds, self.dim)
        if not named and self.x0:
            named = variables.from_words([":"], len(self.x0))
        if not named:
            raise InputError(
                "There are no variables. Give --bounds, such as --bounds a=0:1 b=-5:5."
            )
        egl = file.pop("egl", {}) | keywords(self.egl)
        unset = {k: v for k, v in file.items() if getattr(self, k) is getattr(Minimize, k)}
        flags = dataclasses.replace(self, **{k: unset[k] for k in unset.keys() - self.declined})

        space = variables.to_space(named, self.x0)
        job = Job(
            problem=Problem.of(
                space, flags.method or "auto", flags.seed or 0, flags.noisy, _egl(egl)
            ),
            fun=flags._fun(),
            budget=flags.budget,
            constraints=self.constraint,
            names=list(named),
            vectorized=self.vectorized,
            workers=1 if flags.workers is None else flags.workers,
            target=flags.target,
            max_seconds=flags.max_seconds,
            on_error=flags.on_error or "raise",
            plot_evaluations=self.plot_evaluations or 0,
        )
        with new_folder(self.out, job.label.split()[0].rpartition(":")[2][:40]) as out:
            return minimized(minimizing.start(job, out, self.warm_start, None, shown=True).summary)

    def _fun(self) -> Any:
        from surefoot.blackbox import command

        if is_code_name(self.objective) and ("{" not in self.objective) and not self.template:
            if self.pattern or self.timeout or self.residuals:
                raise InputError(
                    "pattern, residuals and timeout are for a command, not a function."
                )
            return self.objective
        try:
            words = shlex.split(self.objective) or [""]
        except ValueError as error:
            raise InputError(f"The command {self.objective!r} cannot be read: {error}.") from None
        timeout = None if self.timeout is None else finite_number("timeout", self.timeout)
        require(timeout is None or timeout > 0, "timeout", timeout, "be above 0", 60)
        options = {"pattern": self.pattern, "residuals": bool(self.residuals), "timeout": timeout}
        return command.Command.of(words, list(self.template), **options)


def _read_file(path: Path | None) -> dict[str, Any]:
    file = read_config_file(path, [*_IN_FILE.split(), "bounds", "egl"]) if path else {}
    for name, kind in {
        "bounds": dict,
        "egl": dict,
        "noisy": bool,
        "residuals": bool,
        "pattern": str,
    }.items():
        if not isinstance(file.get(name, kind()), kind):
            words = {dict: f"a table: [{name}]", bool: "true or false", str: "text"}[kind]
            raise InputError(f"{name}={file[name]!r} in {path} must be {words}.")
    return file


def _egl(settings: dict[str, Any]) -> Any:
    from surefoot.blackbox.neural.config import EGLConfig

    if not settings:
        return None
    check_names(settings, [*EGLConfig.names(), "paper"], where="egl")
    return EGLConfig.paper(**settings) if settings.pop("paper", False) else EGLConfig(**settings)


def parse(arguments: Sequence[str]) -> Minimize:
    own = list(itertools.takewhile("--".__ne__, arguments))
    program = arguments[len(own) + 1 :]
    # A space in front keeps a range such as -5:5 from being taken for a flag.
    own = [f" {word}" if re.match(r"-(\d|\.\d|inf)", word) else word for word in own]
    parsed = parse_as(Minimize, "minimize", [shlex.join(program), *own] if program else own)
    declined = tuple(name for name in ("noisy", "residuals") if f"--no-{name}" in own)
    return dataclasses.replace(parsed, declined=declined)
