"""From a run's record, and what the caller gives in its place, to an `Objective`."""

import inspect
from functools import partial
from typing import Any

import numpy as np

from surefoot.base.arguments import arguments_from_json
from surefoot.base.errors import InputError
from surefoot.base.user_code import resolve
from surefoot.blackbox.command import Command, CommandObjective
from surefoot.blackbox.constraints import Constraint, as_constraint_list, read_constraint
from surefoot.blackbox.objective import Function, Objective
from surefoot.blackbox.outputs import Comparison, OutputReader, is_comparison, parse_comparison
from surefoot.blackbox.space import Space
from surefoot.blackbox.spec import MinimizeSpec
from surefoot.runs.algorithm import RunContext


def load_objective(
    spec: MinimizeSpec, space: Space, context: RunContext, fun: Any, args: Any, constraints: object
) -> tuple[Objective, list[object]]:
    """Import the user's code. Also returns that code as it was given, for workers to import."""
    saved = spec.objective
    if fun is None or (saved.command and isinstance(fun, str)):
        fun = saved.command or saved.name
    if args is None and saved.args is not None:
        args = arguments_from_json(saved.args).get("args")
    constraints = saved.constraints if constraints is None else constraints
    for name, value in {"fun": fun, "args": args, "constraints": constraints}.items():
        if value is None and context.resumed:
            raise InputError(
                f"This run could not save or name its {name}, so pass that again: "
                f"surefoot.resume(path, {name}=...)."
            )
    given = as_constraint_list(constraints)
    if changed := [each for each in given if is_comparison(each) and each not in saved.comparisons]:
        raise InputError(
            f"This run has no constraint {changed[0]!r}. Start a new one, with this as warm_start."
        )
    code = [each for each in given if not is_comparison(each)]
    on_variables = [] if saved.output else _constraints_on_variables(spec, space)
    reader = None if on_variables else OutputReader.of(saved.output, saved.comparisons)
    if isinstance(fun, Command):
        assert context.path is not None
        function = CommandObjective(fun, spec.names or [], space, context.path, reader is not None)
        context.resources.callback(function.runner.close)
    elif not callable(function := resolve(fun)):
        raise InputError(f"fun={fun!r:.200} must be a function of a point, or file.py:name.")
    bind = partial(_with_keywords, [] if spec.vectorized else spec.names or [], space)
    functions = [read_constraint(resolve(each)) for each in code]
    objective = Objective(
        fun=bind(function),
        args=tuple(args) if isinstance(args, tuple | list) else (args,),
        constraints=[each._replace(fun=bind(each.fun)) for each in functions] + on_variables,
        reader=reader,
        space=space,
        names=spec.names,
        catch_errors=spec.on_error == "fail" and not isinstance(fun, Command),
    )
    return objective, [fun, *code]


def _constraints_on_variables(spec: MinimizeSpec, space: Space) -> list[Constraint]:
    """The comparisons, if they name no output."""
    comparisons = [each for text in spec.objective.comparisons for each in parse_comparison(text)]
    names = spec.names or []
    if not all(each.names <= set(names) for each in comparisons):
        return []

    def excess(x: np.ndarray, comparison: Comparison) -> np.ndarray:
        return comparison.excess({}, space.named(names, space.choices.encode(x)))

    return [Constraint(excess, (c,), 0 if c.is_equality else -np.inf, 0) for c in comparisons]


def _with_keywords(names: list[str], space: Space, fun: Function) -> Function:
    """A function whose parameters are the variables' names gets them as keywords."""

    def call(x: np.ndarray) -> object:
        return fun(**space.named(names, space.choices.encode(x)))

    if names and inspect.isfunction(fun) and set(names) <= inspect.signature(fun).parameters.keys():
        return call
    return fun
