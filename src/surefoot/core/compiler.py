"""Compiling: with which options, and how long it took."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from surefoot.base.compile_time import compiling
from surefoot.core.arrays import PyTree
from surefoot.core.trees import stack, unstack

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
"""XLA stops at 256 bits unless told otherwise; processors without AVX-512 are not affected."""

with jax.ensure_compile_time_eval():
    _NOT_TRACING = get_opaque_trace_state()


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
        this_thread.exits.enter_context(compiling())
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
        with contextlib.ExitStack() as this_thread.exits:
            result: Result = jitted(*args, **kwargs)
        return result

    return call


def for_each(
    function: Callable[..., Result],
) -> Callable[[PyTree, Sequence[tuple[PyTree, ...]]], list[Result]]:
    """From `shared` and rows to `function(shared, *row)` for each, as NumPy arrays.

    Several rows, which must have equal shapes, are computed together under `vmap`.
    """
    one = compiled(function)
    many = compiled(lambda shared, rows: jax.vmap(functools.partial(function, shared))(*rows))

    def call(shared: PyTree, rows: Sequence[tuple[PyTree, ...]]) -> list[Result]:
        if len(rows) == 1:
            return [to_host(one(shared, *rows[0]))]
        return unstack(to_host(many(shared, stack(rows))))

    return call


def to_host(tree: Result) -> Result:
    """Its arrays as NumPy's, unless they are being traced."""
    return tree if is_tracing() else jax.tree.map(np.asarray, tree)
