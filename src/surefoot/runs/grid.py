"""The members of a sweep: each combination of a grid of settings, with each seed."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from surefoot.base.checks import Config, check_names, whole_number
from surefoot.base.errors import InputError
from surefoot.runs.files import CorruptFileError
from surefoot.runs.folder import is_file, read_record, write_record

SWEEP = "sweep.json"
MAX_MEMBERS = 10_000
_MAX_NAME = 200

Settings = dict[str, Any]


class MemberRecord(msgspec.Struct, frozen=True):
    folder: str
    """Relative to the sweep's."""
    seed: int
    settings: Settings
    error: str | None = None
    """Why it stopped short, the last time that it ran."""
    stop_below: dict[int, float] = {}
    """By a count of steps, the score that its first evaluation from then on must reach."""


class SweepRecord(msgspec.Struct, frozen=True):
    """`sweep.json`."""

    kind: str
    members: list[MemberRecord]
    lengths: dict[str, int] = {}
    """A new total that `resume` was given, until it has reached every member."""

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        if not is_file(folder / SWEEP):
            return None
        try:
            return msgspec.convert(read_record(folder, SWEEP), cls)
        except msgspec.ValidationError as error:
            raise CorruptFileError(folder / SWEEP, error) from None

    def write(self, folder: Path) -> None:
        write_record(folder, msgspec.to_builtins(self), SWEEP)


def list_seeds(seeds: int | Iterable[int], first: int) -> list[int]:
    """A count stands for so many seeds from `first` upward."""
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):
        count = whole_number("seeds", seeds, least=1)
        _check_size(count)
        return list(range(first, first + count))
    if first:
        raise InputError(f"seed={first} cannot apply to a list of seeds. Give only one of them.")
    given = itertools.islice(seeds, MAX_MEMBERS + 1)
    listed = [whole_number("seeds", seed, least=0) for seed in given]
    if not listed or len(set(listed)) < len(listed):
        raise InputError(f"seeds={listed!r:.200} must hold one or more seeds, each once.")
    return listed


def expand_grid(
    config_type: type[Config], base: Settings, grid: Mapping[str, object] | None, seeds: int
) -> list[tuple[Settings, Any]]:
    """Each combination's settings, and its config: `base` with those. All of them are checked."""
    if not isinstance(grid, Mapping | None):
        raise InputError(
            f"grid={grid!r} must map settings to lists, such as {{'clip': [0.1, 0.2]}}."
        )
    grid = grid or {}
    if "seed" in grid:
        raise InputError("seed cannot be in the grid. Give seeds instead.")
    check_names(map(str, grid), config_type.names(), where="The grid")
    axes = [_values(name, values) for name, values in grid.items()]
    _check_size(seeds * math.prod(map(len, axes)))
    found: dict[Config, Settings] = {}
    for values in itertools.product(*axes):
        changes = dict(zip(grid, values, strict=True))
        try:
            config = config_type(**base | changes)
        except InputError as error:
            if not changes:
                raise
            raise InputError(f"In the grid, at {describe(changes)}: {error}") from None
        if config in found:
            raise InputError(f"The grid has {describe(found[config])} twice. Give each value once.")
        found[config] = {name: getattr(config, name) for name in changes}
    return [(settings, config) for config, settings in found.items()]


def list_members(combinations: list[Settings], seeds: list[int]) -> list[MemberRecord]:
    """Seed by seed, so that a sweep that is stopped early has tried every setting."""
    names = [re.sub(r"[^\w.=,+-]", "_", describe(each, ",")) for each in combinations]
    if len(set(names)) < len(names) or max(len(name.encode()) for name in names) > _MAX_NAME:
        names = [f"setting-{number}" for number in range(len(names))]
    return [
        MemberRecord(Path(name, f"seed-{seed}").as_posix(), seed, settings)
        for seed in seeds
        for name, settings in zip(names, combinations, strict=True)
    ]


def describe(settings: Settings, separator: str = " ") -> str:
    return separator.join(f"{name}={format_setting(value)}" for name, value in settings.items())


def format_setting(value: object) -> str:
    return "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def settings_of(config: Config) -> Settings:
    return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}


def _values(name: str, values: object) -> list[object]:
    if hasattr(values, "tolist"):
        values = np.asarray(values).tolist()
    if not isinstance(values, list | tuple | range) or not values:
        raise InputError(f"The grid's {name}={values!r} must be a list of one or more values.")
    _check_size(len(values))
    return list(values)


def _check_size(count: int) -> None:
    if count > MAX_MEMBERS:
        raise InputError(
            f"This sweep has {count:,} runs or more, and the limit is {MAX_MEMBERS:,}. Try fewer "
            "seeds or a smaller grid."
        )
