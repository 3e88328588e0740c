"""Which column is which, and in what unit."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from surefoot.base.checks import check_names, finite_number, require
from surefoot.base.errors import InputError
from surefoot.streaming.readers.tables import Table

# For each role: words that name it, words that may, and words that rule a column out.
_NAMES = {
    "time": (
        "time timestamp t ts elapsed datetime epoch",
        "seconds sec secs s ms date",
        "rtt latency ping duration",
    ),
    "rate": (
        "bandwidth throughput bw goodput capacity tput downlink download dl",
        "rate speed bitrate",
        "upload uplink ul tx frame kmh km mph rtt latency time",
    ),
    "playback": (
        "playback session",
        "play view viewer stream client user id",
        "segment chunk request rate time start end",
    ),
    "bytes": ("bytes size byte bits", "", "tx init header"),
    "start": ("start begin started", "request requested sent", "media id bytes session playback"),
    "end": (
        "end finish finished stop ended",
        "done completed received",
        "media id bytes session playback",
    ),
}
_SIZE = re.compile(r"(?<![a-z])(k|m|g|kilo|mega|giga)?(i)?(bits?|bytes?|b)(?![a-z])", re.I)
_TIME_UNITS = {
    "s sec secs second seconds": 1.0,
    "ms msec millis millisecond milliseconds": 1e-3,
    "us µs μs usec micros microseconds": 1e-6,
    "ns nanos nanoseconds": 1e-9,
    "min minute minutes": 60.0,
    "h hour hours": 3600.0,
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
        sure, likely, foreign = (set(words.split()) for words in _NAMES[role])
        words = {i: set(_words(name)) for i, name in enumerate(names)}
        rated = {i for i, name in enumerate(names) if _RATE.search(_spaced(name))}
        able = [i for i in words if not words[i] & foreign and (role == "rate" or i not in rated)]
        ranks = {i: (i in rated, bool(words[i] & sure), bool(words[i] & likely)) for i in able}
        ranks = {i: (*rank[:2], any(rank)) for i, rank in ranks.items() if any(rank)}
        found = [i for i in ranks if ranks[i] == max(ranks.values())]
        if len(found) > 1:
            raise InputError(
                f"{table.label} has several columns that could be the {role}: "
                f"{', '.join(names[i] for i in found)}. Pick one with --columns {role}=NAME."
            )
        return found[0] if found else None

    def seconds(
        self, table: Table, column: int, usual: float | None = None
    ) -> tuple[np.ndarray, float | None]:
        """The column in seconds, and its unit; None if nothing but `usual` tells that."""
        if (moments := table.moments(column)) is not None:
            dates = [i for i, name in enumerate(table.header or []) if _words(name) == ["date"]]
            days = table.moments(dates[0]) if dates and ":" in table.rows[0][column][:3] else None
            return moments + (0 if days is None else days - days[0]), 1.0
        name = self.time_unit or (table.header[column] if table.header else "")
        unit = next((_SECONDS[word] for word in reversed(_words(name)) if word in _SECONDS), usual)
        values = table.numbers(column, large=(unit or 1) < 1)
        # Times since 1970 show their unit by their size.
        unit = unit or next((u for u in (1, 1e-3, 1e-6, 1e-9) if 5e8 < values[0] * u < 5e9), None)
        return values * (unit or 1), unit

    def sizes(self, table: Table, column: int) -> np.ndarray:
        """In bytes, unless the header gives another unit."""
        found = _SIZE.search(_spaced(table.header[column]) if table.header else "")
        unit = _multiple(found) / (8 if found[3].lower().startswith("bit") else 1) if found else 1
        values = table.numbers(column, large=unit <= 1)
        if unit <= 1 and (broken := values % 1 != 0).any():
            raise table.error(int(broken.argmax()), "a size in bytes must be a whole number.")
        return unit * values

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
        if unit is None and (_SIZE.search(_spaced(name)) or {*_words(name)} & {*_SECONDS, "rtt"}):
            raise InputError(
                f"{table.label}: {name!r} is not a known rate. Give its unit with --rate-unit, or "
                "another column with --columns rate=NAME."
            )
        return table.numbers(column, large=(unit or 1) < 0.1) * (unit or 1), unit is not None


def rate_unit(text: str, *, exact: bool) -> float | None:
    """In Mbit/s. A capital B is a byte; a `ValueError` means that the case leaves it open."""
    if (found := _RATE.search(_spaced(text))) is None:
        return None
    what, per = found[3], found[4]
    byte = what.lower().startswith("byte") or (what == "B" and per != "PS")
    if not exact and what in "bB" and found[0] in ("mb/s", "kb/s", "gb/s", "MB/S", "KB/S", "GB/S"):
        raise ValueError(text)
    return _multiple(found) * (8 if byte else 1) / 1e6


def is_familiar(name: str) -> bool:
    """Whether it could name a column that is wanted."""
    known = {word for sure, likely, _ in _NAMES.values() for word in f"{sure} {likely}".split()}
    return bool(known & set(_words(name)) or _RATE.search(_spaced(name)))


def _multiple(found: re.Match[str]) -> float:
    return float(1024 if found[2] else 1000) ** (
        "kmg".find(found[1][0].lower()) + 1 if found[1] else 0
    )


def _spaced(name: str) -> str:
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", _spaced(name).lower())
