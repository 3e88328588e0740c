"""`minimize`, which also serves SciPy as a method."""

import contextlib
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from surefoot.base.checks import apply_settings, check_names, require
from surefoot.base.paths import StrPath
from surefoot.blackbox.config import EGLConfig
from surefoot.blackbox.driver import Minimization
from surefoot.blackbox.evaluation_log import WarmStart
from surefoot.blackbox.evaluators import Workers
from surefoot.blackbox.objective import Function, as_constraint_list
from surefoot.blackbox.report import REPORT
from surefoot.blackbox.space import BoundsLike, Space
from surefoot.blackbox.spec import CHECKPOINT_SECONDS, MinimizeSpec, ObjectiveRecord, default_budget
from surefoot.runs.launch import CallbackLike, Method

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

_SCIPY_OPTIONS = ("jac", "hess", "hessp", "tol", "maxfev", "maxiter", "disp")
METHOD = Method(Minimization, REPORT, result_callbacks=True)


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
        config: The hyperparameters of "egl" and "igl". Its fields may also be given as keywords.
        out: A new or empty folder, for every evaluation as it arrives and a report.
        plot_evaluations: For 1 or 2 variables, evaluations beyond the budget to draw `fun` with.
        checkpoint_seconds: Evaluations are written at once, and flushed to the disk this often.
        tensorboard: Also write the metrics for TensorBoard, in `out`.
        progress: Whether to show progress on stderr.
    """
    known = inspect.signature(minimize).parameters.keys() - {"scipy"}
    check_names(scipy.keys() - _SCIPY_OPTIONS, [*known, *EGLConfig.names()], where="minimize")
    if settings := {name: scipy[name] for name in EGLConfig.names() if name in scipy}:
        require(method != "auto", "method", method, f"be egl or igl for {min(settings)}", "egl")
        config = apply_settings(EGLConfig, config, settings, where="minimize")
    if callable(callback) and "hessp" in scipy:  # SciPy always passes that to its methods.
        callback = _scipy_callback(callback)
    space = Space(x0, bounds, integer, log, scale)
    if budget is None:
        budget = scipy.get("maxfev", scipy.get("maxiter"))
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    constraints = as_constraint_list(constraints)
    spec = MinimizeSpec(
        objective=ObjectiveRecord.of(fun, args, constraints),
        space=space.to_json(),
        names=None,
        method=method,
        seed=seed,
        noisy=noisy,
        config=config,
        budget=default_budget(space) if budget is None else budget,
        workers=1,  # The input of that name, which may be an executor, replaces this.
        vectorized=vectorized,
        target=target,
        on_error=on_error,
        plot_evaluations=plot_evaluations,
        max_seconds=max_seconds,
        checkpoint_seconds=checkpoint_seconds,
        tensorboard=tensorboard,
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


def _scipy_callback(callback: Callable[..., object]) -> Callable[["OptimizeResult"], object]:
    """SciPy passes the point alone, unless the parameter has this name."""
    with contextlib.suppress(TypeError, ValueError):
        if set(inspect.signature(callback).parameters) == {"intermediate_result"}:
            return lambda result: callback(intermediate_result=result)
    return lambda result: callback(result.x)
