"""`minimize`, which also serves SciPy as a method."""

import inspect
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from surefoot.base.checks import apply_settings, check_names, require
from surefoot.base.console import warn
from surefoot.base.paths import StrPath
from surefoot.blackbox.choices import ChoicesLike
from surefoot.blackbox.config import EGLConfig
from surefoot.blackbox.constraints import as_constraint_list
from surefoot.blackbox.driver import Minimization
from surefoot.blackbox.evaluation_log import WarmStart
from surefoot.blackbox.evaluators import Workers
from surefoot.blackbox.objective import Function
from surefoot.blackbox.report import REPORT
from surefoot.blackbox.scipy_method import SCIPY_OPTIONS, adapt_scipy_call, is_scipy_call
from surefoot.blackbox.space import BoundsLike, Space
from surefoot.blackbox.spec import CHECKPOINT_SECONDS, MinimizeSpec, ObjectiveRecord, default_budget
from surefoot.blackbox.state import NEURAL_METHODS
from surefoot.runs.algorithm import CallbackLike
from surefoot.runs.launch import Method

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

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
    objective: str | None = None,
    constraints: object = (),
    feasibility_tol: float | None = None,
    integer: ArrayLike | None = (),
    log: ArrayLike | None = (),
    choices: ChoicesLike | None = None,
    scale: ArrayLike | None = None,
    noisy: bool = False,
    vectorized: bool | int = False,
    workers: Workers = 1,
    ray: str | None = None,
    tol: float | None = None,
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
    There is one objective: for several, constrain the others or minimise a weighted sum.

    Args:
        fun: Takes a point, and returns a number, residuals to square and add, or a dict of outputs.
        x0: Where to start. By default the middle of the bounds.
        bounds: A `(low, high)` for each variable. None leaves a side open; equal ends fix it.
        budget: How many times to call `fun`. By default 200 for each variable, and at least 1,000.
        method: "auto"; "bayes", which that takes for a small budget; or the neural "egl" or "igl".
        seed: One seed gives one result, with one worker.
        args: More arguments for `fun`.
        objective: The name of the output to minimise, if `fun` returns a dict. "-NAME" maximises.
        constraints: Functions that are at least 0 where they hold; any of SciPy's constraints,
            equalities included; or comparisons of outputs, such as "STRESS <= 250".
        feasibility_tol: By how much a constraint may be violated. By default an inequality must
            hold exactly, and an equality to eight digits and within 1e-6.
        integer: The positions of the variables that are whole numbers.
        log: The positions of the variables to search on a logarithmic scale.
        choices: The values of each categorical variable by position, as `{2: ["adam", "sgd"]}`.
            Its entry in `bounds` is None.
        scale: A typical distance for each variable. By default half its range, or else |x0|.
        noisy: Values are random. The result is then a recommended point, evaluated again.
        vectorized: `fun` takes points as rows, and returns a value for each. A count sets how many.
        workers: A number of processes; or a `concurrent.futures` executor, or `(executor, count)`.
        ray: The address of a Ray cluster on which to evaluate, or "auto".
        tol: Stop once a local solver or CMA-ES has converged to this relative tolerance.
        target: Stop at a value this low; or, with "-NAME", once that output is this high.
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
    known = [*inspect.signature(minimize).parameters.keys() - {"scipy"}, *EGLConfig.names()]
    if is_scipy_call(scipy):
        x0, callback = adapt_scipy_call(x0, bounds, callback, scipy.keys() - known)
    else:
        check_names(scipy.keys() - SCIPY_OPTIONS, known, where="minimize")
        for name in sorted({"jac", "hess", "hessp"} & {k for k, x in scipy.items() if x}):
            warn(f"{name} is not used, as minimize takes no derivatives.")
    if settings := {name: scipy[name] for name in EGLConfig.names() if name in scipy}:
        is_neural = str(method).lower() in NEURAL_METHODS
        require(is_neural, "method", method, f"be egl or igl for {min(settings)}", "egl")
        config = apply_settings(EGLConfig, config, settings, where="minimize")
    space = Space(x0, bounds, integer, log, scale, choices)
    limits = (
        scipy[name] for name in ("maxfev", "maxiter") if scipy.get(name, math.inf) != math.inf
    )
    budgets = [each for each in (budget, *limits) if each is not None] or [default_budget(space)]
    if len(set(budgets)) > 1:
        warn(f"budget, maxfev and maxiter are one limit, and the first applies: {budgets[0]}.")
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    constraints = as_constraint_list(constraints)
    spec = MinimizeSpec(
        objective=ObjectiveRecord.of(fun, args, constraints, objective),
        space=space.to_json(),
        names=None,
        method=method,
        seed=seed,
        noisy=noisy,
        config=config,
        budget=budgets[0],
        workers=1,  # The input of that name, which may be an executor, replaces this.
        vectorized=vectorized,
        tol=tol,
        feasibility_tol=feasibility_tol,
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
        ray=ray,
        warm_start=warm_start,
    ).value
