"""Convex quadratic programs, by way of non-negative least squares (Lawson and Hanson, ch. 23)."""

from typing import NamedTuple

import numpy as np


class Solution(NamedTuple):
    step: np.ndarray
    multipliers: np.ndarray


def solve_qp(
    root: np.ndarray, gradient: np.ndarray, matrix: np.ndarray, limits: np.ndarray
) -> Solution | None:
    """Minimise gradient·d + d·Bd / 2 subject to matrix @ d <= limits. None if that is infeasible.

    `root @ root.T` is the inverse of B. In the coordinates that it defines, the solution is the
    feasible point nearest to Newton's step.
    """
    from scipy.optimize import nnls  # It is slow to import.

    newton = -root @ (gradient @ root)
    rows, excess = matrix @ root, matrix @ newton - limits
    norms = np.linalg.norm(rows, axis=1)
    if np.any((norms == 0) & (excess > 0)) or not np.isfinite(norms.sum() + newton.sum()):
        return None
    norms[norms == 0] = 1
    distance = (excess / norms).max(initial=0)
    if not distance > 0:
        return Solution(newton, np.zeros(len(limits)))
    columns = np.vstack([-rows.T, np.maximum(excess / distance, -1e6 * norms)]) / norms
    try:
        weights, _ = nnls(columns, np.eye(len(columns))[-1], maxiter=20 * len(limits))
    except RuntimeError:
        return None
    remainder = 1 - columns[-1] @ weights
    if not remainder > 1e-13:
        return None
    multipliers = weights * distance / (remainder * norms)
    step, active = newton - root @ (multipliers @ rows), weights > 0
    # Those coordinates lose digits, which one correction on the active constraints wins back.
    scaled = rows[active] / norms[active, None]
    step -= root @ np.linalg.lstsq(scaled, ((matrix @ step - limits) / norms)[active])[0]
    error = 1e-9 * np.abs(matrix) @ np.abs(step) + 1e-13 * np.abs(matrix) @ np.abs(newton)
    return Solution(step, multipliers) if np.all(matrix @ step - limits <= error) else None


def inverse_root(hessian: np.ndarray) -> np.ndarray:
    """What `solve_qp` takes for B. Its condition is limited, after scaling its diagonal to 1."""
    scale = np.sqrt(np.maximum(hessian.diagonal(), 1e-16 * hessian.diagonal().max()))
    eigenvalues, vectors = np.linalg.eigh(hessian / scale / scale[:, None])
    return vectors / scale[:, None] / np.sqrt(np.maximum(eigenvalues, 1e-11 * eigenvalues[-1]))
