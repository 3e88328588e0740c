"""Starting a minimisation, and going on with one."""

import contextlib
import inspect
import time
from collections.abc import Callable, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from surefoot.base.checks import check_names, check_total
from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.blackbox.command import Command, Runner
from surefoot.blackbox.driver import Driver, open_evaluator
from surefoot.blackbox.job import Job, read_job_record
from surefoot.blackbox.ledger import Ledger
from surefoot.blackbox.logbook import Logbook, read_log
from surefoot.blackbox.neural.config import EGLConfig
from surefoot.blackbox.outcomes import Objective
from surefoot.blackbox.problem import Problem
from surefoot.blackbox.results import result_of
from surefoot.blackbox.scenery import read_scenery, save_scenery
from surefoot.blackbox.space import Space
from surefoot.blackbox.warm_start import read_warm_start
from surefoot.runs.folder import RunFolder, require_empty_dir
from surefoot.runs.interrupts import Interrupts
from surefoot.runs.recorder import reporting

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

Callback = Callable[[Any], bool | None]
_FROM_SCIPY = ("jac", "hess", "hessp", "tol", "maxfev", "maxiter", "disp")


def minimize(
    fun: Callable[..., Any] | str,
    x0: Any = None,
    bounds: Any = None,
    budget: int | None = None,
    method: str = "auto",
    seed: int = 0,
    *,
    args: tuple[Any, ...] = (),
    constraints: Any = (),
    integer: Any = (),
    log: Any = (),
    scale: Any = None,
    noisy: bool = False,
    vectorized: bool | int = False,
    workers: Any = 1,
    target: float | None = None,
    max_seconds: float | None = None,
    callback: Callback | None = None,
    warm_start: Any = None,
    on_error: str = "raise",
    config: EGLConfig | None = None,
    out: str | PathLike[str] | None = None,
    plot_evaluations: int = 0,
    progress: bool = False,
    **scipy: Any,
) -> "OptimizeResult":
    """Find where `fun` is lowest, from its values alone.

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
        noisy: Values are random. The result is then a recommended point, evaluated afresh.
        vectorized: `fun` takes points as rows, and returns a value for each. A count sets how many.
        workers: A number of processes; or a `concurrent.futures` executor, or `(executor, count)`.
        target: Stop at a value this low.
        max_seconds: Start no evaluation after this long.
        callback: Called with the result so far after each evaluation; True stops the search.
        warm_start: Earlier evaluations: `(points, values)`, a result, or a run folder.
        on_error: If `fun` raises, "raise" stops the search, and "fail" ranks the point worst.
        config: Settings of "egl" and "igl".
        out: A new or empty folder, for every evaluation as it arrives and a report.
        plot_evaluations: For 1 or 2 variables, evaluations beyond the budget to draw `fun` with.
        progress: Whether to show progress on stderr.
    """
    if unknown := scipy.keys() - _FROM_SCIPY:
        check_names(
            unknown, inspect.signature(minimize).parameters.keys() - {"scipy"}, where="minimize"
        )
    if callback is not None and "hessp" in scipy:
        callback = _as_scipy_calls(callback)
    job = Job(
        problem=Problem.of(Space(x0, bounds, integer, log, scale), method, seed, noisy, config),
        fun=fun,
        budget=scipy.get("maxfev", scipy.get("maxiter")) if budget is None else budget,
        args=args,
        constraints=constraints,
        vectorized=vectorized,
        workers=workers,
        target=target,
        max_seconds=max_seconds,
        on_error=on_error,
        plot_evaluations=plot_evaluations,
    )
    path, shown = None if out is None else Path(out), progress or bool(scipy.get("disp"))
    return start(job, path, warm_start, callback, shown).result


class Finished(NamedTuple):
    result: "OptimizeResult"
    summary: dict[str, Any]


def start(
    job: Job, out: Path | None, warm_start: Any, callback: Callback | None, shown: bool
) -> Finished:
    if out is not None:
        require_empty_dir(out)
    elif job.plot_evaluations:
        raise InputError("plot_evaluations is for the report, which needs out.")
    ledger = Ledger(job.problem, replayable=False)
    with contextlib.ExitStack() as stack:
        objective = _open_objective(job, out, stack)
        earlier = read_warm_start(warm_start, job.problem.space, job.names, objective)
        for _, outcome in earlier:
            ledger.check(outcome)
        if out is not None:
            stack.enter_context(RunFolder.create(out, job.to_record()))
            stack.enter_context(reporting(out))
            stack.enter_context(Logbook(out, ledger))
        for x, outcome in earlier:
            ledger.tell(ledger.unasked(x, earlier=True), outcome)
        return _run(job, ledger, objective, out, callback, shown)


def proceed(
    path: Path,
    *,
    budget: int | None = None,
    steps: int | None = None,
    changes: Mapping[str, Any] | None = None,
    fun: Any = None,
    args: Any = None,
    constraints: Any = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Finished:
    """Go on to the run's budget, or to a new total. No logged evaluation is repeated."""
    record, budget = read_job_record(path), steps if budget is None else budget
    check_names(changes or {}, ["max_seconds", "workers"], where="A minimisation")
    given = {"budget": budget, "fun": fun, "args": args, "constraints": constraints}
    given = {name: value for name, value in given.items() if value is not None}
    job = Job.from_record(record, **given | dict(changes or {}))
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(RunFolder(path))
        entries = partial(read_log, path, len(job.problem.space.x0))
        ledger, exact = Ledger.restored(job.problem, entries, replayable=False)
        check_total("budget", job.budget, ledger.nfev)
        read_scenery(path)  # If it is damaged, say so before the work.
        objective = _open_objective(job, path, stack)
        if progress and not exact:
            log_message(
                f"The search cannot be retraced here, so it starts from its {ledger.nfev:,} points."
            )
        named = {"objective": job.to_record()["objective"]} if isinstance(fun, str) else {}
        stack.enter_context(reporting(path))
        stack.enter_context(Logbook(path, ledger))
        folder.write_record(record | {"budget": job.budget} | named)
        folder.sweep()
        return _run(job, ledger, objective, path, callback, progress)


def _open_objective(job: Job, run: Path | None, stack: contextlib.ExitStack) -> Objective:
    if not isinstance(job.fun, Command):
        return job.objective()
    assert job.names
    assert run
    runner = Runner(job.fun, job.names, job.problem.space.integer, run)
    stack.callback(runner.close)
    return job.objective(runner)


def _run(
    job: Job,
    ledger: Ledger,
    objective: Objective,
    run: Path | None,
    callback: Callback | None,
    shown: bool,
) -> Finished:
    began = time.monotonic()
    try:
        with Interrupts() as interrupts, contextlib.ExitStack() as stack, interrupts.allowed():
            evaluate = open_evaluator(job, objective, stack)
            reason = Driver(job, ledger, objective, callback, run).run(evaluate, shown)
            if run is not None:
                save_scenery(run, ledger, job.plot_evaluations, evaluate)
    except (Exception, KeyboardInterrupt) as error:
        with contextlib.suppress(AttributeError):
            error.partial_result = result_of(ledger, "error")  # type: ignore[union-attr]
            kept = f"in {run}, and can be resumed" if run else "in its attribute partial_result"
            error.add_note(f"The {ledger.nfev:,} evaluations before this error are {kept}.")
        raise
    result = result_of(ledger, reason)
    keys = "fun nfev success message stopped_by failures restarts maxcv fun_error".split()  # noqa: SIM905
    summary = {"x": result.x.tolist(), "names": job.names, "path": run and str(run)}
    summary |= {
        key: result[key] if result[key] == result[key] else None for key in keys if key in result
    }
    return Finished(result, summary | {"seconds": time.monotonic() - began})


def _as_scipy_calls(callback: Any) -> Callback:
    """SciPy passes the point alone, unless the parameter has this name."""
    with contextlib.suppress(TypeError, ValueError):
        if set(inspect.signature(callback).parameters) == {"intermediate_result"}:
            return lambda result: callback(intermediate_result=result)
    return lambda result: callback(result.x)
