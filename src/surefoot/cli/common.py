"""What the commands share: flag types and parsing."""

import argparse
import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

import tyro
from tyro.constructors import PrimitiveConstructorSpec

from surefoot.base.checks import read_number, whole_number
from surefoot.base.config_file import read_config_file
from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.base.paths import user_path

Parsed = TypeVar("Parsed")


class Output(NamedTuple):
    data: dict[str, Any]
    """For --json."""
    text: str


@dataclass(frozen=True, kw_only=True)
class Command:
    json: bool = False
    """Print one JSON object on stdout, and nothing else there."""

    def run(self) -> Output:
        raise NotImplementedError


def _count(words: list[str]) -> int:
    text = words[0]
    value = read_number(text)
    if not value.is_integer():
        raise ValueError(f"{text} must be a whole number, such as 100000, 1e5 or 100k")
    return int(value)


Count = Annotated[
    int | None,
    PrimitiveConstructorSpec(
        nargs=1,
        metavar="N",
        instance_from_str=_count,
        is_instance=lambda value: isinstance(value, int | None),
        str_from_instance=lambda value: [str(value)],
    ),
]
Amount = Annotated[
    float | None,
    PrimitiveConstructorSpec(
        nargs=1,
        metavar="AMOUNT",
        instance_from_str=lambda words: read_number(words[0]),
        is_instance=lambda value: isinstance(value, int | float | None),
        str_from_instance=lambda value: [str(value)],
    ),
]
_PATH = PrimitiveConstructorSpec(
    nargs=1,
    metavar="PATH",
    instance_from_str=lambda words: user_path(words[0]),
    is_instance=lambda value: isinstance(value, Path),
    str_from_instance=lambda value: [str(value)],
)
Pairs = Annotated[tuple[str, ...], tyro.conf.arg(metavar="KEY=VALUE ...")]
WrapperFlag = Annotated[
    tuple[str, ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="module:Name(KEY=VALUE)")
]
Group = Annotated[Parsed, tyro.conf.arg(prefix_name=False), tyro.conf.OmitArgPrefixes]
"""A config whose settings are flags of the command itself."""


@dataclass(frozen=True, kw_only=True)
class RunCommand(Command):
    """The flags of every command that makes or resumes a run."""

    callback: Annotated[
        tuple[str, ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="file.py:name")
    ] = ()
    """Call this function as name(metrics, model) after each update. Returning True stops."""


@dataclass(frozen=True, kw_only=True)
class SweepCommand(RunCommand):
    """The flags that say where runs are trained. A run does not remember them."""

    ray: Annotated[str | None, tyro.conf.arg(metavar="ADDRESS")] = None
    """Work on this Ray cluster: HOST:PORT, or auto."""
    parallel: int | None = None
    """The most runs of a sweep that train at once. The default is one for each core."""
    vectorize: Annotated[bool | None, tyro.conf.DisallowNone] = None
    """Train a sweep's compiled runs under vmap. That is the default on an accelerator."""


def read_settings(
    path: Path | None, names: Sequence[str], least: dict[str, int], *tables: str
) -> tuple[dict[str, Any], dict[str, int], dict[str, dict[str, Any]]]:
    """A config file's settings; its counts, each with its `least` value; and its `tables`."""
    file = read_config_file(path, [*names, *least, *tables]) if path else {}
    found = {name: file.pop(name, {}) for name in tables}
    for name, value in found.items():
        if not isinstance(value, dict):
            raise InputError(f"{name}={value!r} in {path} must be a table: [{name}].")
    counts = {k: whole_number(k, file.pop(k), least=n) for k, n in least.items() if k in file}
    return file, counts, found


def chosen_wrappers(flags: Sequence[str], otherwise: Any = None) -> Any:
    """`--wrapper none` asks for no wrappers, where there would otherwise be some."""
    return [] if [flag.lower() for flag in flags] == ["none"] else list(flags) or otherwise


def config_flag(arguments: Sequence[str]) -> Path | None:
    """The config file, for a command that needs its settings as defaults before parsing."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=Path, nargs="?")
    return parser.parse_known_args(arguments)[0].config


def parse_as(
    kind: type[Parsed], name: str, arguments: Sequence[str], default: Parsed | None = None
) -> Parsed:
    """A list flag that is repeated adds up, and `~` is expanded in paths."""
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda info: _PATH if info.type is Path else None)
    return tyro.cli(
        kind,
        prog=f"surefoot {name}",
        args=_merge_repeated(arguments, set(_list_flags(kind))),
        default=tyro.MISSING_NONPROP if default is None else default,
        registry=registry,
    )


def warn_of_overridden_flags(command: object, arguments: Sequence[str]) -> None:
    """Of a flag that takes one value, the last counts, as in other programs."""
    seen: dict[str, list[str]] = {}
    adding_up = {"--callback", "--wrapper", *_list_flags(type(command))}
    for flag, words in _split_flags(itertools.takewhile("--".__ne__, arguments)):
        value = "=".join(words).split("=")[1:2]
        if flag and flag not in adding_up and seen.get(flag, value) != value:
            log_message(f"warning: {flag} is given more than once. The last value is used.")
        seen[flag] = value


def _list_flags(kind: type) -> Iterator[str]:
    for name, hint in get_type_hints(kind).items():
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            yield from _list_flags(hint)
        elif name not in ("callback", "wrapper") and any(
            get_origin(x) is tuple for x in (hint, *get_args(hint))
        ):
            yield f"--{name.replace('_', '-')}"


def _split_flags(arguments: Iterable[str]) -> list[tuple[str, list[str]]]:
    """Each flag's name, and the words from it to the next flag. The first has no name."""
    groups: list[tuple[str, list[str]]] = [("", [])]
    for word in arguments:
        if word.startswith("--") or word == "-h":
            groups.append((word.partition("=")[0].replace("_", "-"), []))
        groups[-1][1].append(word)
    return groups


def _merge_repeated(arguments: Sequence[str], list_flags: set[str]) -> list[str]:
    """`--a x --b y --a z` as `--b y --a x z`."""
    groups = _split_flags(arguments)
    counts = Counter(flag for flag, _ in groups)
    kept: list[str] = []
    merged: dict[str, list[str]] = {}
    for flag, words in groups:
        if flag not in list_flags or counts[flag] == 1:
            kept += words
            continue
        first, *rest = words
        values = merged.setdefault(flag, [flag])
        if "=" in first:  # `--a=x` takes one value, and what follows is positional.
            values.append(first.partition("=")[2])
            kept += rest
        else:
            values += rest
    return [*kept, *itertools.chain(*merged.values())]
