"""Compiling: for which device, and how long it took."""

import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from surefoot.base.errors import InputError


def find_device(name: str, *, prefer_cpu: bool) -> Any:
    """The device for "cpu", "gpu" or "auto"."""
    if name == "auto":
        return jax.devices("cpu" if prefer_cpu else None)[0]
    try:
        return jax.devices(name)[0]
    except RuntimeError:
        raise InputError(
            f"device={name!r} must be one that JAX can see, and it sees only "
            f"{jax.default_backend()}. Install JAX for your accelerator, or try device='auto'."
        ) from None


_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
"""XLA stops at 256 bits unless told otherwise; processors without AVX-512 are not affected."""


class Compiler:
    """Compiles jitted functions ahead of their first call, and adds up the time."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._lock = threading.Lock()
        # XLA allocates its scratch space on every call, and glibc hands megabytes back to the
        # system in between, unless it has seen a larger block freed. Paging them in again took
        # a third of a meta-gradient's time. This block is never touched, so it costs nothing.
        np.empty(31 << 20, np.uint8)

    def compiled(self, jitted: Any, **static: Any) -> Callable[..., Any]:
        """`jitted` with its static arguments fixed, for arguments that keep their first shapes."""
        executable = None

        def call(*arguments: Any) -> Any:
            nonlocal executable
            if executable is None:
                with self._lock:
                    if executable is None:  # Another thread may have got there first.
                        start = time.perf_counter()
                        executable = jitted.lower(*arguments, **static).compile(_OPTIONS)
                        self.seconds += time.perf_counter() - start
            return executable(*arguments)

        return call

    def for_any_shape(self, jitted: Any) -> Callable[..., Any]:
        """`jitted`, compiled once for each set of shapes."""
        by_shapes: dict[tuple[Any, ...], Callable[..., Any]] = {}

        def call(*arguments: Any) -> Any:
            shapes = tuple(leaf.shape for leaf in jax.tree.leaves(arguments))
            return by_shapes.setdefault(shapes, self.compiled(jitted))(*arguments)

        return call
