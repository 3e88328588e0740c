"""Files that may not be read, also when the tests run as root."""

import contextlib
import os
from pathlib import Path

NOBODY = 65534


@contextlib.contextmanager
def restricted(path, mode=0):
    """Give a path under the working directory this mode, and act as a user whom it binds."""
    is_root = os.geteuid() == 0
    Path().chmod(0o755)
    Path(path).chmod(mode)
    if is_root:
        os.seteuid(NOBODY)
    try:
        yield
    finally:
        if is_root:
            os.seteuid(0)
        Path(path).chmod(0o700)
