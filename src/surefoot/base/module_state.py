"""Whether another process that imports a module would get what this one has."""

import ast
import contextlib
import inspect
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


def is_installed(module: ModuleType) -> bool:
    file = Path(getattr(module, "__file__", None) or "site-packages")
    is_ours = module.__name__.partition(".")[0] == "surefoot"
    in_library = file.is_relative_to(sysconfig.get_path("stdlib"))
    return is_ours or in_library or bool({"site-packages", "dist-packages"} & set(file.parts))


def find_changed_constant(module: ModuleType) -> str | None:
    """A global or class attribute that no longer has the literal value of its source.

    The user's own modules that it imports are searched too.
    """
    imported = (value for value in vars(module).values() if isinstance(value, ModuleType))
    for each in (module, *(other for other in imported if not is_installed(other))):
        if each is not sys.modules.get("__main__"):  # That one is sent by value.
            with contextlib.suppress(OSError, TypeError, SyntaxError):
                for name in _changed(each, ast.parse(inspect.getsource(each)).body):
                    return f"{each.__name__}.{name}"
    return None


def _changed(owner: object, body: Sequence[ast.stmt]) -> Iterator[str]:
    statements = (statement for statement in body if not isinstance(statement, _DEFINITIONS))
    nodes = [node for statement in statements for node in ast.walk(statement)]
    changed = (node.value for node in nodes if isinstance(node, ast.Attribute | ast.Subscript))
    stored = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store))
    uses = Counter(node.id for node in (*changed, *stored) if isinstance(node, ast.Name))
    for statement in body:
        match statement:
            case ast.ClassDef(name=name) if isinstance(inner := vars(owner).get(name), type):
                yield from (f"{name}.{found}" for found in _changed(inner, statement.body))
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                # Importing may itself change one that it sets twice, and Gymnasium `metadata`.
                if value and uses[name] == 1 and name != "metadata":
                    with contextlib.suppress(ValueError, KeyError):
                        literal, now = ast.literal_eval(value), vars(owner)[name]
                        is_plain = isinstance(now, int | float | str | tuple | list | dict)
                        if literal not in (None, [], {}) and is_plain and now != literal:
                            yield name
