"""What changes when `scipy.optimize.minimize` calls `minimize`: SciPy's conventions then hold."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np

from surefoot.blackbox.choices import Choices
from surefoot.blackbox.space import read_bounds

SCIPY_OPTIONS = frozenset({"jac", "hess", "hessp", "maxfev", "maxiter", "disp"})


def is_scipy_call(keywords: Mapping[str, object]) -> bool:
    return "hessp" in keywords  # SciPy always passes that to its methods.


def adapt_scipy_call(x0: Any, bounds: Any, callback: Any, options: Set[str]) -> tuple[Any, Any]:
    """Returns `x0` within the bounds, and the callback. As in SciPy, faults only give warnings."""
    from scipy.optimize import OptimizeWarning

    if unknown := ", ".join(sorted(options - SCIPY_OPTIONS)):
        warnings.warn(f"Unknown solver options: {unknown}", OptimizeWarning, stacklevel=4)
    clipped = np.clip(x0, *read_bounds(bounds, x0, Choices(None)))
    if not np.array_equal(clipped, x0, equal_nan=True):
        message = f"x0 is outside the bounds, so the search starts at {clipped}."
        warnings.warn(message, OptimizeWarning, stacklevel=4)
    return clipped, _scipy_callback(callback) if callable(callback) else callback


def _scipy_callback(callback: Callable[..., object]) -> Callable[[Any], object]:
    """SciPy passes the point alone, unless the parameter has this name."""
    with contextlib.suppress(TypeError, ValueError):
        if set(inspect.signature(callback).parameters) == {"intermediate_result"}:
            return lambda result: callback(intermediate_result=result)
    return lambda result: callback(result.x)
