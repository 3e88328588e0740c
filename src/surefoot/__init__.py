"""Reinforcement learning and derivative-free optimisation.

The public names are listed in `__init__.pyi`. They are imported on first use, so that the command
line and the workers start without JAX.
"""

import lazy_loader as _lazy_loader

from surefoot.envs import registry as _registry

__version__ = "0.2.0"

__getattr__, __dir__, _names = _lazy_loader.attach_stub(__name__, __file__)
# These need extras or are packages, so `from surefoot import *` leaves them out.
__all__ = [name for name in _names if name not in ("OptunaSampler", "pruning", "streaming")]

_registry.register_environments()
_registry.register_compiled("Streaming", "surefoot.streaming.env:Streaming")
