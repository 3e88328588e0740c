"""Settings that users write: TOML files and KEY=VALUE pairs."""

import ast
import json
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from surefoot.base.checks import check_names
from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.base.paths import user_path, wrap_read_error
from surefoot.base.text import decode

MAX_BYTES = 1 << 20
# Settings pasted from a web page have no-break spaces, which TOML takes only in text and comments.
_SPACING = re.compile(
    r'''#[^\n]*|"""(?:\\.|[^\\])*?"""|'{3}.*?'{3}|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|(\xa0)''', re.DOTALL
)


def read_config_file(path: Path, known: Iterable[str]) -> dict[str, Any]:
    """Read a TOML file whose keys are among `known`, in any letter case, with `-` or `_`."""
    text = _SPACING.sub(_plain_spacing, re.sub(r"\r+\n?", "\n", _read_text(path)))
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}.{_quote_line(text, str(error))} Write one "
            '`key = value` a line, with text in "quotes", true or false in lower case, '
            "a point in decimals and # before comments."
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} holds a value too long or too deeply nested to read.") from None
    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name in settings:
            raise InputError(f"{path} sets {name} twice. Keep one.")
        settings[name] = value
    check_names(settings, known, where=str(path))
    return settings


def parse_pairs(pairs: Iterable[str], *, attributes: bool = False) -> dict[str, Any]:
    """Read KEY=VALUE pairs. A value is JSON or a Python literal where it can be, else text.

    With `attributes`, a key may be dotted and indexed.
    """
    parsed: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        is_attribute = attributes and re.fullmatch(r"[\w.]+(\[[-\d, ]+\])*", key.strip())
        if not (equals and (key.strip().isidentifier() or is_attribute)):
            raise InputError(f"{pair!r} must have the form KEY=VALUE, such as g=9.81.")
        key, value = key.strip(), parse_value(text)
        if parsed.get(key, value) != value:
            log_message(f"warning: {key} is given twice. The last value, {text}, is used.")
        parsed[key] = value
    return parsed


def parse_grid(pairs: Iterable[str]) -> dict[str, list[Any]]:
    """Read SETTING=A,B pairs. A value that is itself a list goes in brackets: [64,64],[32]."""
    grid: dict[str, list[Any]] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        name = key.strip().lower().replace("-", "_")
        values = [value.strip() for value in re.split(r",(?![^\[(]*[\])])", text)]
        if not (equals and name.isidentifier() and all(values)):
            raise InputError(f"{pair!r} must have the form SETTING=A,B, such as clip=0.1,0.2.")
        if name in grid:
            raise InputError(f"The grid has {name} twice. List all its values in one place.")
        grid[name] = [parse_value(value) for value in values]
    return grid


def parse_value(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def _read_text(path: Path) -> str:
    with wrap_read_error(path), user_path(path).open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over 1 MiB, the limit for a config file. Is it the right one?")
    if (text := decode(data)) is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return text


def _plain_spacing(found: re.Match[str]) -> str:
    return " " if found[1] else found[0]


def _quote_line(text: str, message: str) -> str:
    found = re.search(r"line (\d+)", message)
    line = text.split("\n")[int(found[1]) - 1] if found else ""
    return f" The line is {line[:80]!r}." if line else ""
