"""Video bitrate control: train, adapt and compare controllers on network traces.

The public names are listed in `__init__.pyi`. They are imported on first use, so that
reading and scoring start without JAX.
"""

import lazy_loader as _lazy_loader

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
