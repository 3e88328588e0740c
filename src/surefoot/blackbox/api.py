"""`minimize`: starting a minimisation, and resuming one."""

import contextlib
import inspect
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from surefoot.base.arguments import arguments_from_json
from surefoot.base.checks import check_names, check_total
from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath
from surefoot.base.user_code import resolve
from surefoot.blackbox.command import Command, CommandObjective
from surefoot.blackbox.config import EGLConfig
from surefoot.blackbox.driver import SearchDriver
from surefoot.blackbox.evaluation_log import EvaluationLog, read_evaluation_log
from surefoot.blackbox.evaluators import open_evaluator
from surefoot.blackbox.objective import Function, Objective, as_constraint_list, read_constraint
from surefoot.blackbox.plot_data import read_plot_data, save_plot_data
from surefoot.blackbox.problem import Problem
from surefoot.blackbox.report import REPORT
from surefoot.blackbox.scheduler import WARM_START, Trial
from surefoot.blackbox.space import BoundsLike, Space
from surefoot.blackbox.spec import (
    CHECKPOINT_SECONDS,
    MinimizeSpec,
    ObjectiveRecord,
    Workers,
    read_workers,
)
from surefoot.blackbox.state import OptimizerState
from surefoot.blackbox.variables import named_values
from surefoot.blackbox.warm_start import WarmStart, read_warm_start
from surefoot.runs.algorithm import Callback, Driver, RunContext, RunResult
from surefoot.runs.config import RunConfig
from surefoot.runs.launch import CallbackLike, Method
from surefoot.runs.tensorboard import import_tensorboard

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

_SCIPY_OPTIONS = ("jac", "hess", "hessp", "tol", "maxfev", "maxiter", "disp")
_SUMMARY_KEYS = (
    "fun",
    "nfev",
    "success",
    "message",
    "stopped_by",
    "failures",
    "restarts",
    "maxcv",
    "fun_error",
)


def minimize(
    fun: Function | str,
    x0: ArrayLike | None = None,
    bounds: BoundsLike | None = None,
    budget: int | None = None,
    method: str = "auto",
    seed: int = 0,
    *,
    args: tuple[object, ...] = (),
    constraints: object = (),
    integer: ArrayLike | None = (),
    log: ArrayLike | None = (),
    scale: ArrayLike | None = None,
    noisy: bool = False,
    vectorized: bool | int = False,
    workers: Workers = 1,
    target: float | None = None,
    max_seconds: float | None = None,
    callback: Callable[..., object] | CallbackLike | None = None,
    warm_start: WarmStart | None = None,
    on_error: str = "raise",
    config: EGLConfig | None = None,
    out: StrPath | None = None,
    plot_evaluations: int = 0,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    tensorboard: bool = False,
    progress: bool = False,
    **scipy: Any,
) -> "OptimizeResult":
    """Minimise `fun` without derivatives.

    This function is also a `method` for `scipy.optimize.minimize`, whose `options` come here.

    Args:
        fun: Takes a point, and returns a number or a vector of residuals to square and add.
        x0: Where to start. By default the middle of the bounds.
        bounds: A `(low, high)` for each variable. None leaves a side open; equal ends fix it.
        budget: How many times to call `fun`. By default 200 for each variable, and at least 1,000.
        method: "auto", or one of the neural methods, "egl" and "igl".
        seed: One seed gives one result, with one worker.
        args: More arguments for `fun`.
        constraints: Functions that are at least 0 where they hold, or SciPy's inequalities.
        integer: The positions of the variables that are whole numbers.
        log: The positions of the variables to search on a logarithmic scale.
        scale: A typical distance for each variable. By default half its range, or else |x0|.
        noisy: Values are random. The result is then a recommended point, evaluated again.
        vectorized: `fun` takes points as rows, and returns a value for each. A count sets how many.
        workers: A number of processes; or a `concurrent.futures` executor, or `(executor, count)`.
        target: Stop at a value this low.
        max_seconds: Start no evaluation after this long.
        callback: Called after each evaluation as `callback(result)`, or if it needs two arguments
            as `callback(metrics, result)`. True stops the search.
        warm_start: Earlier evaluations: `(points, values)`, a result, or a run folder.
        on_error: If `fun` raises, "raise" stops the search, and "fail" ranks the point worst.
        config: The hyperparameters of "egl" and "igl".
        out: A new or empty folder, for every evaluation as it arrives and a report.
        plot_evaluations: For 1 or 2 variables, evaluations beyond the budget to draw `fun` with.
        checkpoint_seconds: Evaluations are written at once, and flushed to the disk this often.
        tensorboard: Also write the metrics for TensorBoard, in `out`.
        progress: Whether to show progress on stderr.
    """
    known = inspect.signature(minimize).parameters.keys() - {"scipy"}
    check_names(scipy.keys() - _SCIPY_OPTIONS, known, where="minimize")
    if callable(callback) and "hessp" in scipy:  # SciPy always passes that to its methods.
        callback = _scipy_callback(callback)
    space = Space(x0, bounds, integer, log, scale)
    if budget is None:
        budget = scipy.get("maxfev", scipy.get("maxiter"))
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    constraints = as_constraint_list(constraints)
    spec = MinimizeSpec.of(
        Problem.create(space, method, seed, noisy, config),
        ObjectiveRecord.of(fun, args, constraints),
        RunConfig(
            checkpoint_seconds=checkpoint_seconds, max_seconds=max_seconds, tensorboard=tensorboard
        ),
        names=None,
        budget=budget,
        workers=workers,
        vectorized=vectorized,
        target=target,
        on_error=on_error,
        plot_evaluations=plot_evaluations,
    )
    return METHOD.start(
        spec,
        out,
        callback=callback,
        progress=progress or bool(scipy.get("disp")),
        fun=fun,
        args=args or None,
        constraints=constraints or None,
        workers=workers,
        warm_start=warm_start,
    ).value


class Minimization(Driver):
    """A search is resumed by replaying its log, so no logged evaluation is repeated."""

    spec: MinimizeSpec

    def __init__(
        self,
        spec: MinimizeSpec,
        context: RunContext,
        *,
        fun: Function | str | Command | None = None,
        args: tuple[object, ...] | None = None,
        constraints: object = None,
        workers: Workers | None = None,
        warm_start: WarmStart | None = None,
    ) -> None:
        self.spec, self._context, path = spec, context, context.path
        if path is None and spec.plot_evaluations:
            raise InputError("plot_evaluations is for the report, which needs out.")
        self._executor, self._workers = read_workers(spec.workers if workers is None else workers)
        parallel = self._executor is not None or self._workers > 1
        if spec.vectorized and (parallel or spec.objective.command):
            raise InputError("vectorized is for a Python function with one worker. Leave one out.")
        problem = Problem.create(
            Space(**spec.space), spec.method, spec.seed, spec.noisy, spec.config
        )
        if path is not None and context.resumed:
            entries = partial(read_evaluation_log, path, len(problem.space.x0))
            self._state, exact = OptimizerState.restore(problem, entries, replayable=False)
            check_total("budget", spec.budget, self._state.nfev)
            read_plot_data(path)  # If it is damaged, say so before the work.
            if not exact:
                count = self._state.nfev
                context.notify(
                    f"The search cannot be replayed, so it starts from its {count:,} points."
                )
        else:
            self._state = OptimizerState(problem, replayable=False)
        self._objective = self._load_objective(problem.space, fun, args, constraints)
        self._earlier = read_warm_start(warm_start, problem.space, spec.names, self._objective)
        for _, evaluation in self._earlier:
            self._state.check_sizes(evaluation)
        if spec.tensorboard:
            import_tensorboard()
        self._log: contextlib.AbstractContextManager[object] = contextlib.nullcontext()

    def open_logs(self, folder: Path) -> None:
        spec = self.spec
        self._log = EvaluationLog(folder, self._state, spec.checkpoint_seconds, spec.tensorboard)

    def run(self, callback: Callback | None) -> RunResult["OptimizeResult"]:
        state, path = self._state, self._context.path
        try:
            with self._log, contextlib.ExitStack() as stack:
                for x, evaluation in self._earlier:
                    state.tell(Trial(x, WARM_START), evaluation)
                spec = self.spec.replace(workers=self._workers)
                evaluator = open_evaluator(spec, self._objective, self._executor, self._code, stack)
                driver = SearchDriver(spec, state, self._objective, callback, path)
                stopped_by = driver.run(evaluator, self._context.progress)
                if path is not None:
                    save_plot_data(path, state.scheduler.shared, spec.plot_evaluations, evaluator)
        except (Exception, KeyboardInterrupt) as error:
            with contextlib.suppress(AttributeError):
                vars(error)["partial_result"] = state.result("error")
                kept = (
                    f"in {path}, and can be resumed" if path else "in its attribute partial_result"
                )
                error.add_note(f"The {state.nfev:,} evaluations before this error are {kept}.")
            raise
        result = state.result(stopped_by)
        summary = {"x": result.x.tolist(), "names": spec.names}
        summary |= {key: _nan_to_none(result[key]) for key in _SUMMARY_KEYS if key in result}
        return RunResult(result, summary | {"seconds": time.monotonic() - self._context.began})

    def _load_objective(
        self, space: Space, fun: object, args: Any, constraints: object
    ) -> Objective:
        """Import the user's code. The arguments replace what the run recorded, or could not."""
        spec, saved = self.spec, self.spec.objective
        fun = (saved.command or saved.name) if fun is None else fun
        if args is None and saved.args is not None:
            args = arguments_from_json(saved.args)["args"]
        constraints = saved.constraints if constraints is None else constraints
        for name, value in {"fun": fun, "args": args, "constraints": constraints}.items():
            if value is None and self._context.resumed:
                raise InputError(
                    f"This run could not save or name its {name}, so pass that again: "
                    f"surefoot.resume(path, {name}=...)."
                )
        constraints = as_constraint_list(constraints)
        self._code = [fun, *constraints]
        if isinstance(fun, Command):
            assert self._context.path is not None
            function = CommandObjective(fun, spec.names or [], space.integer, self._context.path)
            self._context.resources.callback(function.close)
        elif not callable(function := resolve(fun)):
            raise InputError(f"fun={fun!r:.200} must be a function of a point, or file.py:name.")
        bind = partial(_with_keywords, [] if spec.vectorized else spec.names or [], space.integer)
        return Objective(
            fun=bind(function),
            args=tuple(args) if isinstance(args, tuple | list) else (args,),
            constraints=[bind(read_constraint(resolve(each))) for each in constraints],
            catch_errors=spec.on_error == "fail" and not isinstance(fun, Command),
        )


def _with_keywords(names: list[str], integer: np.ndarray, fun: Function) -> Function:
    """A function whose parameters are the variables' names gets them as keywords."""
    if names and inspect.isfunction(fun) and set(names) <= inspect.signature(fun).parameters.keys():
        return lambda x: fun(**named_values(names, x, integer))
    return fun


def _nan_to_none(value: object) -> object:
    return None if isinstance(value, float) and math.isnan(value) else value


def _scipy_callback(callback: Callable[..., object]) -> Callable[["OptimizeResult"], object]:
    """SciPy passes the point alone, unless the parameter has this name."""
    with contextlib.suppress(TypeError, ValueError):
        if set(inspect.signature(callback).parameters) == {"intermediate_result"}:
            return lambda result: callback(intermediate_result=result)
    return lambda result: callback(result.x)


METHOD = Method(Minimization, REPORT, result_callbacks=True)
