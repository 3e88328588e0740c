"""Digests that tell apart the inputs of runs which `run.json` cannot spell out."""

import contextlib
import dis
import hashlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType

import numpy as np

from surefoot.base.user_code import importable_name

MAX_OBJECTS = 100_000
MAX_ENTRIES = 1 << 20
"""Of one array. A larger one is sampled evenly."""
_ARRAY_LIBRARIES = ("numpy", "jax", "torch", "pandas")


def fingerprint(*inputs: object) -> str:
    """Equal for equal data, and for functions with the same code and the same captured values.

    It is the same in every process. Objects are read breadth first, up to `MAX_OBJECTS` of them.
    """
    digest, waiting = hashlib.sha256(), deque(inputs)
    expanded: dict[int, object] = {}  # It keeps them alive, so that no id is used twice.
    for _ in range(MAX_OBJECTS):
        if not waiting:
            break
        thing = waiting.popleft()
        digest.update(type(thing).__qualname__.encode())
        with contextlib.suppress(Exception):  # What cannot be read is known by its type alone.
            if (content := _content(thing)) is not None:
                digest.update(content)
            elif id(thing) not in expanded:
                expanded[id(thing)] = thing
                room = max(MAX_OBJECTS - len(waiting), 0)
                waiting.extend(itertools.islice(_children(thing), room))
    return digest.hexdigest()[:16]


def _content(thing: object) -> bytes | None:
    """The bytes of something that needs no closer look; None for anything else."""
    if isinstance(thing, str | bytes | int | float | complex | range | PurePath | None):
        return repr(thing).encode()
    if isinstance(thing, type | ModuleType):
        return thing.__name__.encode()
    if isinstance(thing, FunctionType) and (name := importable_name(thing)):
        return name.encode()
    known = any(base.__module__.startswith(_ARRAY_LIBRARIES) for base in type(thing).__mro__)
    if known and hasattr(thing, "__array__"):
        array = np.asarray(thing.detach().cpu() if hasattr(thing, "detach") else thing)
        entries = array.flat[:: 1 + array.size // MAX_ENTRIES]
        data = repr(entries.tolist()).encode() if array.dtype == object else entries.tobytes()
        return hashlib.sha256(data).digest() + repr(array.shape).encode()
    return None


def _children(thing: object) -> Iterable[object]:
    if isinstance(thing, dict | MappingProxyType):  # Other mappings may read from a file.
        return itertools.chain.from_iterable(thing.items())
    if isinstance(thing, list | tuple | deque):
        return thing
    if isinstance(thing, set | frozenset):
        return sorted(thing, key=repr)
    if isinstance(thing, partial):
        return thing.func, thing.args, thing.keywords
    if isinstance(thing, MethodType):
        return thing.__func__, thing.__self__
    if isinstance(thing, CodeType):
        return thing.co_code, thing.co_consts, thing.co_names
    if isinstance(thing, FunctionType):
        return thing.__code__, thing.__defaults__, thing.__kwdefaults__, *_captured(thing)
    return _attributes(thing)


def _attributes(thing: object) -> Iterator[object]:
    """Cached properties are left out, as they appear once the object has been used."""
    slots = (name for base in type(thing).__mro__ for name in vars(base).get("__slots__", ()))
    for name in [*getattr(thing, "__dict__", ()), *slots]:
        is_cached = isinstance(getattr(type(thing), name, None), cached_property)
        if not (is_cached or name.startswith("__")):
            yield from (name, getattr(thing, name, None))


def _captured(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
    yield from map(function.__globals__.get, _global_names(function.__code__))


def _global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):  # Such as a generator expression.
            yield from _global_names(instruction.argval)
