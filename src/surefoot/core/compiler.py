"""Compiling: for which device, with which options, and how long it took."""

import functools
import threading
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from surefoot.base.compile_time import count_compilation
from surefoot.base.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
"""XLA stops at 256 bits unless told otherwise; processors without AVX-512 are not affected."""

with jax.ensure_compile_time_eval():
    _NOT_TRACING = get_opaque_trace_state()


def find_device(name: str, *, prefer_cpu: bool) -> jax.Device:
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


def is_tracing() -> bool:
    """Whether the caller is inside `jit`, `scan`, `vmap` or another transformation."""
    return get_opaque_trace_state() != _NOT_TRACING


def compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`jax.jit` with our compiler options, and with the time spent compiling counted.

    Inside a transformation it is the plain function, as only the outermost `jit` takes options.
    """
    this_thread = threading.local()

    @functools.wraps(function)
    def trace(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        this_thread.traced = True
        # XLA allocates its scratch space on every call, and glibc hands megabytes back to the
        # system in between, unless it has seen a larger block freed. Paging them in again took
        # a third of a meta-gradient's time. This block is never touched, so it costs nothing.
        np.empty(31 << 20, np.uint8)
        return function(*args, **kwargs)

    jitted = jax.jit(trace, compiler_options=_OPTIONS)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if is_tracing():
            return function(*args, **kwargs)
        this_thread.traced, started = False, time.perf_counter()
        result: Result = jitted(*args, **kwargs)
        if this_thread.traced:
            count_compilation(started)
        return result

    return call


def to_host(tree: Result) -> Result:
    """Its arrays as NumPy's, unless they are being traced."""
    return tree if is_tracing() else jax.tree.map(np.asarray, tree)
