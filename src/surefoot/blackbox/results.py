"""A search's answer as SciPy's `OptimizeResult`."""

import math
from typing import TYPE_CHECKING, Any

from surefoot.blackbox.ledger import Ledger

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

MESSAGES = {
    "budget": "The budget is spent.",
    "target": "The target is reached.",
    "max_seconds": "Time ran out.",
    "callback": "The callback stopped the search.",
    "exhausted": "The search finds no point that it has not evaluated.",
    "error": "An exception stopped the search.",
    "so_far": "This is the answer so far.",
}


def brief_result(ledger: Ledger, **more: Any) -> "OptimizeResult":
    from scipy.optimize import OptimizeResult  # Slow to import, and not needed until the end.

    return OptimizeResult(ledger.answer(), **more)


def result_of(ledger: Ledger, reason: str) -> "OptimizeResult":
    result = brief_result(ledger, stopped_by=reason, nit=ledger.nfev, failures=ledger.failures)
    flaw = ""
    if math.isnan(result.fun):
        flaw = " No evaluation gave a finite value."
    elif result.get("maxcv", 0) > 0:
        flaw = " The point does not meet every constraint."
    note = " Every variable is fixed." * (not ledger.problem.space.dim)
    note += " The value is estimated from nearby points." * (result.get("reevaluations") == 0)
    points, values = ledger.journal.points_and_values()
    result.update(success=not flaw, status=int(bool(flaw)), message=MESSAGES[reason] + flaw + note)
    result.update(restarts=ledger.dispatcher.shared.restarts, x_iters=points, func_vals=values)
    return result
