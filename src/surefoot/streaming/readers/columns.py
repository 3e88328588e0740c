"""Which column of a table holds what, and in which unit."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from surefoot.base.checks import check_names, require
from surefoot.base.errors import InputError
from surefoot.streaming.readers.tables import Column, Table

# For each role, the words in a column's name that are evidence for it, or that rule it out.
_STRONG_WORDS = {
    "time": {"time", "timestamp", "t", "ts", "elapsed", "datetime", "epoch"},
    "rate": {"bandwidth", "throughput", "bw", "goodput", "capacity", "tput"}
    | {"downlink", "download", "dl"},
    "playback": {"playback", "session"},
    "bytes": {"bytes", "size", "byte", "bits"},
    "start": {"start", "begin", "started"},
    "end": {"end", "finish", "finished", "stop", "ended"},
}
_WEAK_WORDS = {
    "time": {"seconds", "sec", "secs", "s", "ms", "date"},
    "rate": {"rate", "speed", "bitrate"},
    "playback": {"play", "view", "viewer", "stream", "client", "user", "id"},
    "start": {"request", "requested", "sent"},
    "end": {"done", "completed", "received"},
}
_EXCLUDED_WORDS = {
    "time": {"rtt", "latency", "ping", "duration"},
    "rate": {"upload", "uplink", "ul", "tx", "frame", "kmh", "km", "mph", "rtt", "latency", "time"},
    "playback": {"segment", "chunk", "request", "rate", "time", "start", "end"},
    "bytes": {"tx", "init", "header"},
    "start": {"media", "id", "bytes", "session", "playback"},
    "end": {"media", "id", "bytes", "session", "playback"},
}
_KNOWN_WORDS = set().union(*_STRONG_WORDS.values(), *_WEAK_WORDS.values())
_SECONDS_PER_UNIT = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["ms", "msec", "millis", "millisecond", "milliseconds"], 1e-3),
    **dict.fromkeys(["us", "µs", "μs", "usec", "micros", "microseconds"], 1e-6),
    **dict.fromkeys(["ns", "nanos", "nanoseconds"], 1e-9),
    **dict.fromkeys(["min", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hour", "hours"], 3600.0),
}
_PREFIX = r"(?<![a-z])(?P<prefix>k|m|g|kilo|mega|giga)?(?P<binary>i)?"
_SIZE_UNIT = re.compile(_PREFIX + r"(?P<unit>bits?|bytes?|b)(?![a-z])", re.I)
_RATE_UNIT = re.compile(
    _PREFIX + r"[ _]?(?P<unit>bits?|bytes?|b)[ _]?"
    r"(?P<per>ps|/ ?s(?:ec)?|per[ _]s(?:ec(?:ond)?)?|(?<=[_ ])s|(?<=bit))(?![a-z])",
    re.I,
)
_BITS_OR_BYTES = {"mb/s", "kb/s", "gb/s", "MB/S", "KB/S", "GB/S"}
"""In a header that is all in one case, a B tells nothing."""


@dataclass(frozen=True)
class TraceOptions:
    """The units and columns that the user gives, which override a file's header."""

    time_unit: str | None
    rate_unit: str | None
    columns: Mapping[str, str | int]
    """Maps a role to a column's name, or to its number counting from 1."""

    def __post_init__(self) -> None:
        known = self.time_unit is None or self.time_unit.lower() in _SECONDS_PER_UNIT
        require(known, "time_unit", self.time_unit, "be s, ms, us, ns or min", "ms")
        known = self.rate_unit is None or _find_rate_unit(self.rate_unit) is not None
        require(known, "rate_unit", self.rate_unit, "be such as Mbit/s, kbps or MB/s", "kbps")
        check_names(self.columns, _STRONG_WORDS, where="columns")

    def find_column(self, table: Table, role: str) -> int | None:
        given = self.columns.get(role)
        if given is None:
            return _infer_column(table, role)
        if isinstance(given, int) and 1 <= given <= max(len(table.header), len(table.rows[0])):
            return given - 1
        name = str(given).lower()
        if name not in table.lowercase_header:
            header = table.header or "absent"
            raise InputError(f"{table.label} has no column {name!r}. Its header is {header}.")
        return table.lowercase_header.index(name)

    def read_seconds(
        self, table: Table, column: int, default_unit: float | None = None
    ) -> tuple[Column, float | None]:
        """The column in seconds, and the seconds in its unit; None if seconds were assumed."""
        if (timestamps := table.timestamps(column)) is not None:
            dates = [i for i, name in enumerate(table.header) if _words(name) == ["date"]]
            is_time_of_day = ":" in table.rows[0][column][:3]
            days = table.timestamps(dates[0]) if dates and is_time_of_day else None
            return timestamps + (0 if days is None else days - days[0]), 1.0
        words = _words(self.time_unit or table.column_name(column))
        units = [_SECONDS_PER_UNIT[word] for word in words if word in _SECONDS_PER_UNIT]
        unit = units[-1] if units else default_unit
        values = table.numbers(column, small_unit=(unit or 1) < 1)
        # Unix times show their unit by their magnitude.
        unit = unit or next((u for u in (1, 1e-3, 1e-6, 1e-9) if 5e8 < values[0] * u < 5e9), None)
        return values * (unit or 1), unit

    def read_mbps(self, table: Table, column: int) -> tuple[Column, float | None]:
        """The column in Mbit/s, and the Mbit/s in its unit; None if Mbit/s were assumed."""
        name = self.rate_unit or table.column_name(column)
        match = _find_rate_unit(name)
        if match is None:
            is_time = any(word in _SECONDS_PER_UNIT or word == "rtt" for word in _words(name))
            if is_time or _SIZE_UNIT.search(_split_camel_case(name)):
                raise InputError(
                    f"{table.label}: {name!r} is not a known rate. Give its unit with --rate-unit, "
                    "or another column with --columns rate=NAME."
                )
            return table.numbers(column), None
        if match[0] in _BITS_OR_BYTES and not self.rate_unit:
            raise InputError(
                f"{table.label}: {name!r} may mean bits or bytes. Say which with --rate-unit, as "
                "Mbit/s or MB/s."
            )
        capital_b = match["unit"] == "B" and match["per"] != "PS"  # MBPS is Mbps in capitals.
        bits = 8 if capital_b or match["unit"].lower().startswith("byte") else 1
        unit = _prefix_factor(match) * bits / 1e6
        return table.numbers(column, small_unit=unit < 0.1) * unit, unit


def read_bytes(table: Table, column: int) -> Column:
    """The column in bytes, which is also its unit unless the header gives another."""
    unit = 1.0
    if match := _SIZE_UNIT.search(_split_camel_case(table.column_name(column))):
        unit = _prefix_factor(match) / (8 if match["unit"].lower().startswith("bit") else 1)
    values = table.numbers(column, small_unit=unit <= 1)
    if unit <= 1:
        table.reject_rows(values % 1 != 0, "a size in bytes must be a whole number.")
    return unit * values


def is_known_column(name: str) -> bool:
    """Whether `name` suggests any of the roles."""
    return bool(_KNOWN_WORDS.intersection(_words(name)) or _find_rate_unit(name))


def _infer_column(table: Table, role: str) -> int | None:
    """A unit of rate outranks a strong keyword, which outranks a weak one."""
    ranks = {}
    for column, name in enumerate(table.header):
        words, has_rate_unit = set(_words(name)), _find_rate_unit(name) is not None
        if words & _EXCLUDED_WORDS[role] or (has_rate_unit and role != "rate"):
            continue
        is_strong = bool(words & _STRONG_WORDS[role])
        if has_rate_unit or is_strong or words.intersection(_WEAK_WORDS.get(role, ())):
            ranks[column] = (has_rate_unit, is_strong)
    best = [column for column, rank in ranks.items() if rank == max(ranks.values())]
    if len(best) > 1:
        raise InputError(
            f"{table.label} has several columns that could be the {role}: "
            f"{', '.join(map(table.column_name, best))}. Pick one with --columns {role}=NAME."
        )
    return best[0] if best else None


def _find_rate_unit(name: str) -> re.Match[str] | None:
    return _RATE_UNIT.search(_split_camel_case(name))


def _prefix_factor(match: re.Match[str]) -> float:
    power = "kmg".find(match["prefix"][0].lower()) + 1 if match["prefix"] else 0
    return (1024.0 if match["binary"] else 1000.0) ** power


def _split_camel_case(name: str) -> str:
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", _split_camel_case(name).lower())
