"""Settings of the whole process, which the command may make and the library may not."""

import contextlib
import os
import resource
import warnings
from pathlib import Path

CACHE_BYTES = 1 << 30
OPEN_FILES = 1 << 15


def enable_compilation_cache() -> None:
    """Through JAX's variables, which workers inherit. Any that the user has set are kept."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        try:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "surefoot")
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds machine code.
        except (OSError, RuntimeError):
            return
        if not os.access(folder, os.W_OK):
            return
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder / "jax")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(CACHE_BYTES))
        _remove_unfinished_entries(folder / "jax")
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")


def _remove_unfinished_entries(cache: Path) -> None:
    """JAX writes an entry and then its time. If it is killed between, every later write fails."""
    for entry in cache.glob("*-cache"):
        if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
            with contextlib.suppress(OSError):
                entry.unlink()


def shorten_warnings() -> None:
    """A command's user has no line of their own for Python to quote."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"


def raise_open_file_limit() -> None:
    """Each run that trains under `vmap` keeps files open, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
