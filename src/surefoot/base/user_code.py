"""Users' code, named `package.module:name` or `file.py:name`."""

import hashlib
import importlib
import importlib.util
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

from surefoot.base.errors import InputError, did_you_mean
from surefoot.base.paths import user_path, wrap_read_error

UNNAMED = "(no importable name)"
_IMPORT_LOCK = threading.RLock()
"""Or another thread would find a module half imported."""
_IMPORTED_BY_NAME: set[str] = set()


def is_code_name(text: str) -> bool:
    source, colon, attribute = text.rpartition(":")
    return bool(colon and source) and all(part.isidentifier() for part in attribute.split("."))


def load_object(name: str) -> Any:
    """The object that `name` stands for. Errors inside the user's module pass through as theirs."""
    if not is_code_name(name):
        raise InputError(f"{name!r} must have the form file.py:name or package.module:name.")
    source, _, attribute = name.rpartition(":")
    found: Any = import_source(source)
    for part in attribute.split("."):
        if not hasattr(found, part):
            public = [known for known in dir(found) if not known.startswith("_")]
            raise InputError(f"{source} defines no {attribute!r}.{did_you_mean(part, public)}")
        found = getattr(found, part)
    return found


def resolve(thing: object) -> Any:
    """`thing` itself, or what it names if it is text."""
    return load_object(thing) if isinstance(thing, str) else thing


def importable_name(thing: object) -> str | None:
    """A name by which another process, in any folder, can load `thing`; None if it has none."""
    if isinstance(thing, str):
        source, _, attribute = thing.rpartition(":")
        is_file = source.endswith(".py")
        return f"{user_path(source).resolve()}:{attribute}" if is_file else thing
    module, attribute = getattr(thing, "__module__", None), getattr(thing, "__qualname__", "")
    # Importing a script again would run it again.
    if module in (None, "__main__") or not is_code_name(f"{module}:{attribute}"):
        return None
    found: Any = sys.modules.get(module)
    for part in attribute.split("."):
        found = getattr(found, part, None)
    return f"{module}:{attribute}" if found is thing else None


def code_name(code: object) -> str | None:
    """How a run records optional code."""
    return None if code is None else importable_name(code) or UNNAMED


def resolve_override(name: str | None, given: object, argument: str) -> Any:
    """`given`, or else the name that the run recorded for it."""
    if given is None and name == UNNAMED:
        raise InputError(
            f"This run's {argument} had no importable name, so pass it again: {argument}=... in "
            f"Python, or --{argument.replace('_', '-')} file.py:name."
        )
    return name if given is None else given


def import_source(source: str) -> ModuleType:
    """Import a module by its dotted name or by the path of its file."""
    if source.endswith(".py"):
        with _IMPORT_LOCK:
            return _import_file(user_path(source).resolve())
    if not all(part.isidentifier() for part in source.split(".")):
        raise InputError(f"{source!r} is neither a module's name nor a file that ends in .py.")
    if (package := source.partition(".")[0]) not in sys.modules:
        _IMPORTED_BY_NAME.add(package)
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise  # The user's module exists, and one of its own imports failed.
        raise InputError(
            f"There is no module {source!r}. Install it, or name a file as path/to/file.py:name."
        ) from None


def was_imported_by_name(module: ModuleType) -> bool:
    """Whether it was Surefoot that imported it first, and not a program that might reach in."""
    return module.__name__.partition(".")[0] in _IMPORTED_BY_NAME


def _import_file(path: Path) -> ModuleType:
    # The digest keeps two files of one name apart, and the file from shadowing a real module.
    name = f"surefoot_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    with wrap_read_error(path):
        if not path.is_file():
            near = did_you_mean(path.name, (other.name for other in path.parent.glob("*.py")))
            raise InputError(f"There is no file {path}.{near}")
        path.open("rb").close()
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    _IMPORTED_BY_NAME.add(name)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # The file's neighbours come first while it loads, and stay within reach of its functions.
    folder = str(path.parent)
    if folder not in sys.path:
        sys.path.append(folder)
    sys.path.insert(0, folder)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path.remove(folder)
    return module
