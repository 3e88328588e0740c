"""Structured pruning: shrink a PyTorch network to a budget.

The public names are listed in `__init__.pyi`. They are imported on first use, so that
settings and reports need no PyTorch.
"""

import lazy_loader as _lazy_loader

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
