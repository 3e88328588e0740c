"""Which module serves each kind of run. They are named, not imported, as each is slow to load."""

from collections import defaultdict
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from surefoot.base.errors import InputError
from surefoot.runs.folder import read_record


class Kind(NamedTuple):
    report: str
    """Has `build_page(paths)`."""
    resume: str
    """Has `proceed(path, ...)`."""


KINDS = {
    "ppo": Kind("ppo.report", "ppo.training"),
    "meta": Kind("meta.report", "meta.training"),
    "adapt": Kind("meta.adaptation_report", "meta.adaptation"),
    "minimize": Kind("blackbox.report", "blackbox.minimizing"),
    "stream": Kind("streaming.report", "streaming.training"),
    "stream-adapt": Kind("streaming.report", "streaming.adaptation"),
}


def kind_of(path: Path) -> Kind:
    return find_kind(read_record(path)["kind"], path)


def find_kind(name: object, path: object) -> Kind:
    if not isinstance(name, str) or name not in KINDS:
        raise InputError(
            f"{path} is of a kind, {name!r}, that this Surefoot does not know. Upgrade it."
        )
    return KINDS[name]


def module(name: str) -> ModuleType:
    return import_module(f"surefoot.{name}")


def write_report(runs: Sequence[Path], out: Path) -> None:
    """One page, with a part for each kind of run."""
    by_kind = defaultdict(list)
    for run in runs:
        by_kind[kind_of(run)].append(run)
    page, *others = (module(kind.report).build_page(paths) for kind, paths in by_kind.items())
    for other in others:
        page.extend(other)
    page.write(out)
