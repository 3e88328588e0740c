"""Which column is which, and in what unit."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from surefoot.base.checks import check_names, finite_number, require
from surefoot.base.errors import InputError
from surefoot.streaming.readers.tables import Table

_NAMES = {
    "time": "time timestamp t ts seconds sec secs s ms elapsed datetime date epoch",
    "rate": "bandwidth throughput bw rate speed goodput capacity bitrate tput downlink download",
    "playback": "playback session play view client user id",
    "bytes": "bytes size byte",
    "start": "start begin started request requested sent",
    "end": "end finish finished stop done ended completed received",
}
_TIME_UNITS = {
    "s sec secs second seconds": 1.0,
    "ms msec millis millisecond milliseconds": 1e-3,
    "us µs μs usec micros microseconds": 1e-6,
    "ns nanos nanoseconds": 1e-9,
    "min minute minutes": 60.0,
}
_SECONDS = {word: size for words, size in _TIME_UNITS.items() for word in words.split()}
_RATE = re.compile(
    r"(?<![a-z])(k|m|g|kilo|mega|giga)?(i)?[ _]?(bits?|bytes?|b)[ _]?"
    r"(ps|/ ?s(?:ec)?|per[ _]s(?:ec(?:ond)?)?|(?<=[_ ])s|(?<=bit))(?![a-z])",
    re.I,
)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What a user says about their logs, where the logs do not."""

    time_unit: str | None = None
    rate_unit: str | None = None
    columns: Mapping[str, str | int] = field(default_factory=dict)
    """From a role to a column's name, or to its number counting from 1."""
    scale: float = 1.0

    def __post_init__(self) -> None:
        known = self.time_unit is None or self.time_unit.lower() in _SECONDS
        require(known, "time_unit", self.time_unit, "be s, ms, us, ns or min", "ms")
        known = self.rate_unit is None or rate_unit(self.rate_unit, exact=True) is not None
        require(known, "rate_unit", self.rate_unit, "be such as Mbit/s, kbps or MB/s", "kbps")
        check_names(self.columns, _NAMES, where="columns")
        require(
            1e-9 <= finite_number("scale", self.scale) <= 1e9, "scale", self.scale, "be above 0", 1
        )

    def find(self, table: Table, role: str) -> int | None:
        names, wanted = table.header or [], self.columns.get(role)
        if isinstance(wanted, int) and 1 <= wanted <= max(len(names), len(table.rows[0])):
            return wanted - 1
        if wanted is not None:
            if (wanted := str(wanted).lower()) not in (lowered := [name.lower() for name in names]):
                raise InputError(
                    f"{table.label} has no column {wanted!r}. Its header is {names or 'absent'}."
                )
            return lowered.index(wanted)
        rated = [i for i, name in enumerate(names) if _RATE.search(_spaced(name))]
        for word in _NAMES[role].split():  # The likeliest word first.
            found = [
                i
                for i, name in enumerate(names)
                if word in _words(name) and (role == "rate" or i not in rated)
            ]
            if len(found) > 1 and role in ("rate", "bytes"):
                raise InputError(
                    f"{table.label} has several columns that could be the {role}: {names}. Pick "
                    f"one with --columns {role}=NAME."
                )
            if found:
                return found[0]
        return rated[0] if role == "rate" and len(rated) == 1 else None

    def seconds(self, table: Table, column: int) -> tuple[np.ndarray, bool]:
        """The column in seconds, and whether its unit is known rather than assumed."""
        if (moments := table.moments(column)) is not None:
            return moments, True
        values = table.numbers(column)
        words = (
            [self.time_unit.lower()]
            if self.time_unit
            else _words(table.header[column])
            if table.header
            else []
        )
        unit = next((_SECONDS[word] for word in reversed(words) if word in _SECONDS), None)
        # Times since 1970 show their unit by their size.
        unit = unit or next((u for u in (1, 1e-3, 1e-6, 1e-9) if 5e8 < values[0] * u < 5e9), None)
        return values * (unit or 1), unit is not None

    def megabits(self, table: Table, column: int) -> tuple[np.ndarray, bool]:
        """Likewise, in Mbit/s."""
        name = self.rate_unit or (table.header[column] if table.header else "")
        try:
            unit = rate_unit(name, exact=bool(self.rate_unit))
        except ValueError:
            raise InputError(
                f"{table.label}: {name!r} may mean bits or bytes. Say which with --rate-unit, as "
                "Mbit/s or MB/s."
            ) from None
        return table.numbers(column) * (unit or 1), unit is not None


def rate_unit(text: str, *, exact: bool) -> float | None:
    """In Mbit/s. A capital B is a byte; a `ValueError` means that the case leaves it open."""
    if (found := _RATE.search(_spaced(text))) is None:
        return None
    prefix, binary, what, per = found[1] or "", found[2], found[3], found[4]
    byte = what.lower().startswith("byte") or (what == "B" and per != "PS")
    if not exact and what in "bB" and found[0] in ("mb/s", "kb/s", "gb/s", "MB/S", "KB/S", "GB/S"):
        raise ValueError(text)
    power = "kmg".find(prefix[:1].lower()) + 1 if prefix else 0
    return (1024 if binary else 1000) ** power * (8 if byte else 1) / 1e6


def _spaced(name: str) -> str:
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", _spaced(name).lower())
