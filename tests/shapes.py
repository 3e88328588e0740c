"""Checks the array annotations of the source while the tests run."""

import inspect
import typing
from importlib.util import find_spec
from pathlib import Path

import jaxtyping
from beartype import BeartypeConf, beartype


def install():
    """Instrument every module that states shapes. It must not have been imported yet."""
    root = Path(find_spec("surefoot").origin).parent
    modules = [
        ".".join(path.relative_to(root.parent).with_suffix("").parts)
        for path in root.rglob("*.py")
        if "from jaxtyping import" in path.read_text()
    ]
    jaxtyping.install_import_hook(modules, "shapes.check_arrays")


def check_arrays(function):
    """Check only the arguments that have shapes: the source refuses other bad input by itself."""
    # JAX builds pytrees with placeholders for leaves, so constructors cannot be checked.
    if not inspect.isfunction(function) or function.__name__ == "__init__":
        return function
    hints = function.__annotations__.items()
    shaped = {name: without_self(hint) for name, hint in hints if has_shape(hint)}
    function.__annotations__ = shaped
    return beartype(function, conf=BeartypeConf(is_pep484_tower=True)) if shaped else function


def without_self(hint):
    """beartype cannot tell what `Self` is in a lone method."""
    if typing.get_origin(hint) is tuple:
        return tuple[*(object if part is typing.Self else part for part in typing.get_args(hint))]
    return hint


def has_shape(hint):
    if isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray):
        return True
    return any(map(has_shape, typing.get_args(hint)))
