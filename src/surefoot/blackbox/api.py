"""`minimize`: starting a minimisation, and resuming one."""

import contextlib
import inspect
import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import ArrayLike

from surefoot.base.checks import check_names, check_total
from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath, user_path
from surefoot.blackbox.command import Command, CommandObjective
from surefoot.blackbox.config import EGLConfig
from surefoot.blackbox.driver import Callback, Driver
from surefoot.blackbox.evaluation_log import EvaluationLog, read_evaluation_log
from surefoot.blackbox.evaluators import open_evaluator
from surefoot.blackbox.job import Job, Workers, default_budget, read_job_record
from surefoot.blackbox.objective import Function, Objective, as_constraint_list
from surefoot.blackbox.plot_data import read_plot_data, save_plot_data
from surefoot.blackbox.problem import Problem
from surefoot.blackbox.scheduler import WARM_START, Trial
from surefoot.blackbox.space import BoundsLike, Space
from surefoot.blackbox.state import OptimizerState
from surefoot.blackbox.warm_start import WarmStart, read_warm_start
from surefoot.runs.folder import RunFolder, require_empty_dir
from surefoot.runs.interrupts import Interrupts
from surefoot.runs.recorder import reporting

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
    callback: Callback | None = None,
    warm_start: WarmStart | None = None,
    on_error: str = "raise",
    config: EGLConfig | None = None,
    out: StrPath | None = None,
    plot_evaluations: int = 0,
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
        callback: Called with the result so far after each evaluation; True stops the search.
        warm_start: Earlier evaluations: `(points, values)`, a result, or a run folder.
        on_error: If `fun` raises, "raise" stops the search, and "fail" ranks the point worst.
        config: The hyperparameters of "egl" and "igl".
        out: A new or empty folder, for every evaluation as it arrives and a report.
        plot_evaluations: For 1 or 2 variables, evaluations beyond the budget to draw `fun` with.
        progress: Whether to show progress on stderr.
    """
    known = inspect.signature(minimize).parameters.keys() - {"scipy"}
    check_names(scipy.keys() - _SCIPY_OPTIONS, known, where="minimize")
    if callback is not None and "hessp" in scipy:  # SciPy always passes that to its methods.
        callback = _scipy_callback(callback)
    space = Space(x0, bounds, integer, log, scale)
    if budget is None:
        budget = scipy.get("maxfev", scipy.get("maxiter"))
    job = Job(
        problem=Problem.create(space, method, seed, noisy, config),
        fun=fun,
        budget=default_budget(space) if budget is None else budget,
        args=args,
        constraints=as_constraint_list(constraints),
        vectorized=vectorized,
        workers=workers,
        target=target,
        max_seconds=max_seconds,
        on_error=on_error,
        plot_evaluations=plot_evaluations,
    )
    path = None if out is None else user_path(out)
    return start(job, path, warm_start, callback, progress or bool(scipy.get("disp"))).result


class Finished(NamedTuple):
    result: "OptimizeResult"
    summary: dict[str, Any]


def start(
    job: Job,
    out: Path | None,
    warm_start: WarmStart | None,
    callback: Callback | None,
    progress: bool,
) -> Finished:
    if out is not None:
        require_empty_dir(out)
    elif job.plot_evaluations:
        raise InputError("plot_evaluations is for the report, which needs out.")
    state = OptimizerState(job.problem, replayable=False)
    with contextlib.ExitStack() as stack:
        objective = _open_objective(job, out, stack)
        earlier = read_warm_start(warm_start, job.problem.space, job.names, objective)
        for _, evaluation in earlier:
            state.check_sizes(evaluation)
        if out is not None:
            stack.enter_context(RunFolder.create(out, job.to_record()))
            stack.enter_context(reporting(out))
            stack.enter_context(EvaluationLog(out, state))
        for x, evaluation in earlier:
            state.tell(Trial(x, WARM_START), evaluation)
        return _run(job, state, objective, out, callback, progress)


def proceed(
    path: Path,
    *,
    budget: int | None = None,
    steps: int | None = None,
    changes: Mapping[str, object] | None = None,
    fun: Function | str | None = None,
    args: tuple[object, ...] | None = None,
    constraints: object = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Finished:
    """Resume a run up to its budget, or to a new total. No logged evaluation is repeated."""
    record = read_job_record(path)
    budget = steps if budget is None else budget
    check_names(changes or {}, ["max_seconds", "workers"], where="A minimisation")
    given = {"budget": budget, "fun": fun, "args": args, "constraints": constraints}
    given = {name: value for name, value in given.items() if value is not None}
    job = Job.from_record(record, **given | dict(changes or {}))
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(RunFolder(path))
        entries = partial(read_evaluation_log, path, len(job.problem.space.x0))
        state, exact = OptimizerState.restore(job.problem, entries, replayable=False)
        check_total("budget", job.budget, state.nfev)
        read_plot_data(path)  # If it is damaged, say so before the work.
        objective = _open_objective(job, path, stack)
        if progress and not exact:
            log_message(
                f"The search cannot be replayed here, so it starts from its {state.nfev:,} points."
            )
        named = {"objective": job.to_record()["objective"]} if isinstance(fun, str) else {}
        stack.enter_context(reporting(path))
        stack.enter_context(EvaluationLog(path, state))
        folder.write_record(record | {"budget": job.budget} | named)
        folder.sweep()
        return _run(job, state, objective, path, callback, progress)


def _open_objective(job: Job, run: Path | None, stack: contextlib.ExitStack) -> Objective:
    if not isinstance(job.fun, Command):
        return job.load_objective()
    assert job.names
    assert run
    command = CommandObjective(job.fun, job.names, job.problem.space.integer, run)
    stack.callback(command.close)
    return job.load_objective(command)


def _run(
    job: Job,
    state: OptimizerState,
    objective: Objective,
    run: Path | None,
    callback: Callback | None,
    progress: bool,
) -> Finished:
    started_at = time.monotonic()
    try:
        with Interrupts() as interrupts, contextlib.ExitStack() as stack, interrupts.allowed():
            evaluator = open_evaluator(job, objective, stack)
            stopped_by = Driver(job, state, objective, callback, run).run(evaluator, progress)
            if run is not None:
                save_plot_data(run, state.scheduler.shared, job.plot_evaluations, evaluator)
    except (Exception, KeyboardInterrupt) as error:
        with contextlib.suppress(AttributeError):
            vars(error)["partial_result"] = state.result("error")
            kept = f"in {run}, and can be resumed" if run else "in its attribute partial_result"
            error.add_note(f"The {state.nfev:,} evaluations before this error are {kept}.")
        raise
    result = state.result(stopped_by)
    path = None if run is None else str(run)
    summary = {"x": result.x.tolist(), "names": job.names, "path": path}
    summary |= {key: _nan_to_none(result[key]) for key in _SUMMARY_KEYS if key in result}
    return Finished(result, summary | {"seconds": time.monotonic() - started_at})


def _nan_to_none(value: object) -> object:
    return None if isinstance(value, float) and math.isnan(value) else value


def _scipy_callback(callback: Callable[..., bool | None]) -> Callback:
    """SciPy passes the point alone, unless the parameter has this name."""
    with contextlib.suppress(TypeError, ValueError):
        if set(inspect.signature(callback).parameters) == {"intermediate_result"}:
            return lambda result: callback(intermediate_result=result)
    return lambda result: callback(result.x)
