"""Which column of a table holds what, and in which unit."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from surefoot.base.checks import check_names, require
from surefoot.base.errors import InputError
from surefoot.streaming.readers.tables import Column, Table
from surefoot.streaming.readers.timestamps import DAY, is_time_of_day, read_timestamps

# For each role, the words in a column's name that are evidence for it, or that rule it out.
_STRONG_WORDS = {
    "time": {"time", "timestamp", "t", "ts", "elapsed", "datetime", "epoch"},
    "rate": {"bandwidth", "throughput", "bw", "goodput", "capacity", "tput"}
    | {"downlink", "download", "dl"},
    "playback": {"playback", "session", "recording", "run", "trace"},
    "bytes": {"bytes", "size", "byte", "bits", "kbytes", "mbytes", "octets"},
    "counter": {"cumulative", "counter"},
    "duration": {"duration"},
    "start": {"start", "begin", "started"},
    "end": {"end", "finish", "finished", "stop", "ended"},
}
_WEAK_WORDS = {
    "time": {"seconds", "sec", "secs", "s", "ms", "date"},
    "rate": {"rate", "speed", "bitrate"},
    "playback": {"play", "view", "viewer", "stream", "client", "user", "id"}
    | {"device", "host", "phone", "probe", "test", "flow", "iface", "interface"},
    "start": {"request", "requested", "sent"},
    "end": {"done", "completed", "received"},
}
_EXCLUDED_WORDS = {
    "time": {"rtt", "latency", "ping", "duration"},
    "rate": {"upload", "uplink", "ul", "tx", "frame", "kmh", "km", "mph", "rtt", "latency", "time"}
    | {"video", "audio", "media", "encoded", "encoding", "selected", "chosen", "level", "quality"}
    | {"playback", "loss", "error", "sample", "duration"},
    "playback": {"segment", "chunk", "request", "rate", "time", "start", "end", "cell", "node"}
    | {"state", "status", "type", "quality", "level", "mode", "count", "duration", "bitrate"},
    "bytes": {"tx", "init", "header", "buffer", "window", "upload", "ul"},
    "counter": {"tx", "upload", "ul", "time", "stall", "frame", "frames", "packet", "packets"},
    "duration": {"media", "segment", "chunk", "video", "stall", "rebuffer", "buffer", "session"},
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
    **dict.fromkeys(["day", "days"], float(DAY)),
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
_GLUED_UNIT = re.compile(
    r"(rate|bw|bandwidth|speed|throughput|tput|goodput|dl|size|time|timestamp|duration|start|end)"
    r"(?:in)?([kmg]?(?:bps|bits?|bytes?|b/s)|[kmg]b|[mun]s)(?![a-z])",
    re.I,
)
_GLUED_RATE_UNIT = re.compile(r"(?<=[a-z])(?=[kmg]i?(?:bps|bit|b/s))", re.I)
_PER_SECOND = re.compile(
    r"(?:(bytes?|bits?)|octets?)(?:[ _]?(?:received|sent|in|out|total|rx|down))?"
    r"[ _]?(?:/ ?|per[ _]?)s(?:ec(?:ond)?)?(?![a-z])",
    re.I,
)
_TRANSFER_TIME = re.compile(r"(download|transfer|fetch|load|dl)[ _](time|(?=[mu]?s$|sec))", re.I)
_OTHER_MEASURES = {"latency", "rtt", "ping", "delay", "jitter", "loss", "packets", "buffer"}
_OTHER_MEASURES |= {"snr", "sinr", "rsrp", "rsrq", "rssi", "cqi"}
_UNITS_OF_TOOLS = (
    ({"dl_bitrate", "ul_bitrate", "operatorname"}, "dl_bitrate", "kbit/s"),  # G-NetTrack
    ({"delivery_rate", "cwnd", "in_flight"}, "delivery_rate", "B/s"),  # Puffer
)
"""The columns by which a tool's log is known, and the unit that one of them does not state."""
_SPREADSHEET_DAYS = (36_526, 73_051)
"""The years 2000 to 2099."""


@dataclass(frozen=True)
class TraceOptions:
    """The units and columns that the user gives, which override a file's header."""

    time_unit: str | None
    rate_unit: str | None
    columns: Mapping[str, str | int]
    """Maps a role to a column's name, or to its number counting from 1."""

    def __post_init__(self) -> None:
        known = self.time_unit is None or self.time_unit.lower() in _SECONDS_PER_UNIT
        require(known, "time_unit", self.time_unit, "be s, ms, us, ns, min, h or days", "ms")
        known = self.rate_unit is None or _find_rate_unit(self.rate_unit) is not None
        require(known, "rate_unit", self.rate_unit, "be such as Mbit/s, kbps or MB/s", "kbps")
        check_names(self.columns, _STRONG_WORDS, where="columns")

    def find_column(self, table: Table, role: str, *, weak: bool = True) -> int | None:
        """The column that was given for `role`; or else the one that its name suggests."""
        if role not in self.columns:
            taken = {self.find_column(table, other) for other in self.columns}
            return _infer_column(table, role, taken, weak)
        given = self.columns[role]
        if isinstance(given, int) and 1 <= given <= table.width:
            return given - 1
        name = str(given).lower()
        if name not in table.lowercase_header:
            header = table.header or "absent"
            raise InputError(f"{table.label} has no column {name!r}. Its header is {header}.")
        return table.lowercase_header.index(name)

    def read_seconds(
        self,
        table: Table,
        column: int,
        default_unit: float | None = None,
        *,
        prefer_epoch: bool = False,
    ) -> tuple[Column, float | None]:
        """The column in seconds, and the seconds in its unit; None if seconds were assumed."""
        if (timestamps := read_timestamps(table, column)) is not None:
            dates = [i for i, name in enumerate(table.header) if _words(name) == ["date"]]
            needs_date = dates and is_time_of_day(table.first_row[column])
            if needs_date and (days := read_timestamps(table, dates[0])) is not None:
                table.date_columns.append(dates[0])
                timestamps = days + timestamps % DAY
            return timestamps, 1.0
        words = _words(self.time_unit or table.column_name(column))
        units = [_SECONDS_PER_UNIT[word] for word in words if word in _SECONDS_PER_UNIT]
        if "of" in words and "day" in words:  # A time of day is not in days.
            units = [unit for unit in units if unit != DAY]
        unit = units[-1] if units else default_unit
        values = table.numbers(column, small_unit=(unit or 1) < 1)
        # Unix times show their unit by their magnitude.
        epoch_unit = next((u for u in (1, 1e-3, 1e-6, 1e-9) if 5e8 < values[0] * u < 5e9), None)
        unit = (epoch_unit or unit) if prefer_epoch and not units else (unit or epoch_unit)
        first, last = _SPREADSHEET_DAYS
        if unit is None and first < values[0] < last and 0 < np.ptp(values) < 0.01 * len(values):
            raise InputError(
                f"{table.label} has times such as {values[0]:g}, which may be a spreadsheet's "
                "days. Give the unit with --time-unit, as days or s."
            )
        return values * (unit or 1), unit

    def read_bytes(self, table: Table, column: int) -> Column:
        """The column in bytes, which is also its unit unless the header gives another."""
        if self.rate_unit:
            table.notes.append("it holds bytes and no rates, so --rate-unit does not apply")
        unit = 1.0
        if match := _SIZE_UNIT.search(_separate_words(table.column_name(column))):
            is_bits = match["unit"].lower().startswith("bit") or match[0] in ("Kb", "Mb", "Gb")
            unit = _prefix_factor(match) / (8 if is_bits else 1)
        values = table.numbers(column, small_unit=unit <= 1)
        if unit <= 1:
            table.reject_rows(values % 1 != 0, "a size in bytes must be a whole number.")
            if re.fullmatch(r"[1-9]\d{0,2}\.000", first := table.first_row[column]):
                raise table.error(0, f"{first} may mark thousands. Save it with no separator.")
        return unit * values

    def read_mbps(self, table: Table, column: int) -> tuple[Column, float | None]:
        """The column in Mbit/s, and the Mbit/s in its unit; None if Mbit/s were assumed."""
        name = self.rate_unit or table.column_name(column)
        for columns, rate_column, tool_unit in _UNITS_OF_TOOLS:
            if name.lower() == rate_column and columns <= set(table.lowercase_header):
                name = tool_unit
        match = _find_rate_unit(name)
        if match is None:
            is_time = any(word in _SECONDS_PER_UNIT or word == "rtt" for word in _words(name))
            if is_time or _SIZE_UNIT.search(_separate_words(name)):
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


def is_known_column(name: str) -> bool:
    """Whether `name` suggests any of the roles."""
    return bool(_KNOWN_WORDS.intersection(_words(name)) or _find_rate_unit(name))


def is_other_measure(name: str) -> bool:
    """Whether the column holds something about a link other than its rate."""
    return bool(_OTHER_MEASURES.intersection(_words(name)))


def possible_ids(table: Table) -> list[int]:
    """The columns whose names may be those of an identifier, such as `device`."""
    words = [set(_words(name)) for name in table.header]
    allowed = (i for i, each in enumerate(words) if not each & _EXCLUDED_WORDS["playback"])
    return [i for i in allowed if words[i] & _WEAK_WORDS["playback"]]


def _infer_column(table: Table, role: str, taken: set[int | None], weak: bool) -> int | None:
    """A strong keyword or a unit of rate outranks a weak keyword, and both outrank either."""
    ranks = {}
    for column, name in enumerate(table.header):
        words, has_rate_unit = set(_words(name)), _find_rate_unit(name) is not None
        if column in taken or words & _EXCLUDED_WORDS[role] or (has_rate_unit and role != "rate"):
            continue
        if words == {"speed"} and {"lat", "latitude"} & set(table.lowercase_header):
            continue  # It is the vehicle's.
        is_amount = words & (_STRONG_WORDS["bytes"] | _STRONG_WORDS["counter"])
        if role == "rate" and is_amount and not has_rate_unit and not words & _WEAK_WORDS[role]:
            continue
        is_strong = bool(words & _STRONG_WORDS[role])
        if has_rate_unit or is_strong or (weak and words.intersection(_WEAK_WORDS.get(role, ()))):
            ranks[column] = has_rate_unit + is_strong
    best = [column for column, rank in ranks.items() if rank == max(ranks.values())]
    if len(best) > 1:
        raise InputError(
            f"{table.label} has several columns that could be the {role}: "
            f"{', '.join(map(table.column_name, best))}. Pick one with --columns {role}=NAME."
        )
    return best[0] if best else None


def _find_rate_unit(name: str) -> re.Match[str] | None:
    return _RATE_UNIT.search(_separate_words(name))


def _prefix_factor(match: re.Match[str]) -> float:
    power = "kmg".find(match["prefix"][0].lower()) + 1 if match["prefix"] else 0
    return (1024.0 if match["binary"] else 1000.0) ** power


def _separate_words(name: str) -> str:
    """Split camelCase and a unit that is glued on, and give some phrases their plain spelling."""
    name = re.sub(r"US/\w+|(?<=[a-z]{2})(?=[A-Z])", " ", name)  # US/Eastern is no unit.
    name = _PER_SECOND.sub(lambda match: f"{match[1] or 'bytes'}/s", name)
    name = _GLUED_RATE_UNIT.sub(" ", _GLUED_UNIT.sub(r"\1 \2", name))
    return _TRANSFER_TIME.sub("duration ", name)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", _separate_words(name).lower())
