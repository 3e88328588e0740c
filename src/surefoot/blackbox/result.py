"""An optimiser's state as SciPy's `OptimizeResult`, with a fit's Jacobian and standard errors."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from surefoot.blackbox.state import OptimizerState

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

STOP_MESSAGES = {
    "budget": "The budget is spent.",
    "tol": "The search has converged.",
    "target": "The target is reached.",
    "max_seconds": "Time ran out.",
    "callback": "The callback stopped the search.",
    "exhausted": "The search finds no point that it has not evaluated.",
    "error": "An exception stopped the search.",
    "so_far": "This is the answer so far.",
}
MAX_JACOBIAN_DISTANCE = 1e-3
"""A Jacobian stands for the result's if it was computed this near, in unit coordinates."""
MAX_CONDITION = 1e7
"""Forward differences cannot tell a Jacobian that is worse conditioned from a singular one."""


def intermediate_result(state: OptimizerState) -> "OptimizeResult":
    """The fields that describe the recommended point."""
    from scipy.optimize import OptimizeResult  # It is slow to import, and needed only late.

    best = state.estimate()
    result = OptimizeResult(
        x=state.space.choices.decode(state.recommendation),
        fun=best.value if best.value < math.inf else math.nan,
        nfev=state.nfev,
    )
    if state.noisy:
        values = [evaluation.value for evaluation in state.reevaluations]
        error = np.std(values, ddof=1) / math.sqrt(len(values)) if len(values) > 1 else math.nan
        result.update(fun_error=float(error), reevaluations=len(values))
    if best.residuals is not None:
        result.residuals = best.residuals.copy()
    if best.inequalities is not None:
        result.maxcv = best.maxcv
    if best.outputs is not None:
        result.outputs = dict(best.outputs)
    return result


def final_result(state: OptimizerState, stopped_by: str) -> "OptimizeResult":
    result, best = intermediate_result(state), state.estimate()
    message, success = STOP_MESSAGES[stopped_by], False
    if math.isnan(result.fun):
        message += " No evaluation gave a finite value."
    elif state.feasibility.violation(best):
        message += f" The point violates a constraint by {best.maxcv:.3g}."
        if best.h is not None:
            message += " If that is near enough, raise feasibility_tol."
    elif state.shared.constrained and best.inequalities is None:
        message += " The constraints were not evaluated at this point."
    else:
        success = True
    if not state.space.dim:
        message += " Every variable is fixed."
    if result.get("reevaluations") == 0:
        message += " The value is estimated from nearby points."
    if best.residuals is not None:
        result.update(_fit_statistics(state, best.residuals))
    points, values = state.history.points_and_values()
    result.update(
        stopped_by=stopped_by,
        nit=state.nfev,
        failures=state.failures,
        success=success,
        status=0 if success else 1,
        message=message,
        method=state.shared.method_used or state.options.method,
        restarts=state.shared.restarts,
        x_iters=state.space.choices.decode(points),
        func_vals=values,
    )
    return result


def _fit_statistics(state: OptimizerState, residuals: np.ndarray) -> dict[str, Any]:
    """None without a Jacobian at the result. Fixed variables and integers get NaN."""
    space, kept, count = state.space, state.shared.jacobian, len(state.space.x0)
    if kept is None or np.abs(kept.point.z - state.shared.best.z).max() > MAX_JACOBIAN_DISTANCE:
        return {"jac": None, "cov": None, "stderr": None}
    real = space.free[~space.discrete]
    jacobian, covariance = np.full((len(residuals), count), np.nan), np.full((count, count), np.nan)
    jacobian[:, real] = kept.matrix / space.derivative(state.best_x)[~space.discrete]
    covariance[np.ix_(real, real)] = parameter_covariance(jacobian[:, real], residuals)
    return {"jac": jacobian, "cov": covariance, "stderr": np.sqrt(covariance.diagonal())}


def parameter_covariance(jacobian: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """s² (JᵀJ)⁻¹, with s² the residual variance. It is infinite for what the data leave open."""
    count, dim = jacobian.shape
    if count <= dim or not np.isfinite(jacobian).all():
        return np.full((dim, dim), np.inf)
    norms = np.linalg.norm(jacobian, axis=0)
    norms[norms == 0] = 1
    _, singular, vt = np.linalg.svd(jacobian / norms, full_matrices=False)
    resolved = singular > singular[0] / MAX_CONDITION
    factor = vt[resolved] / singular[resolved, None] / norms
    covariance = factor.T @ factor * (residuals @ residuals) / (count - resolved.sum())
    is_open = (np.abs(vt[~resolved]) > 1e-3).any(axis=0)
    return np.where(is_open | is_open[:, None], np.inf, covariance)
