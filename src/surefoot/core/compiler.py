"""Compiling: for which device, and how long it took."""

import time
from collections.abc import Callable
from typing import Any

import jax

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

    def compiled(self, jitted: Any, **static: Any) -> Callable[..., Any]:
        """`jitted` with its static arguments fixed, for arguments that keep their first shapes."""
        executable = None

        def call(*arguments: Any) -> Any:
            nonlocal executable
            if executable is None:
                start = time.perf_counter()
                executable = jitted.lower(*arguments, **static).compile(_OPTIONS)
                self.seconds += time.perf_counter() - start
            return executable(*arguments)

        return call
