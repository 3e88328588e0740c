"""Structured pruning: shrink a PyTorch network to a budget.

Names are imported on first use, so that settings and reports need no PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surefoot.pruning.config import PruneConfig
    from surefoot.pruning.running import load, prune

_HOMES = {"PruneConfig": "config", "load": "running", "prune": "running"}
__all__ = ["PruneConfig", "load", "prune"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
