"""Dates and times of day, in the spellings that loggers and spreadsheets use."""

import re
from datetime import UTC, datetime

import numpy as np
from dateutil import parser

from surefoot.streaming.readers.tables import Column, Table

DAY = 86_400
NUMERIC_DATE = r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d))"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_NAMED_DATE = (
    rf"(?:[a-z]{{3,9}},? +)?(?:\d\d?[-/ ]{_MONTH}[-/ ]\d{{2,4}}|{_MONTH} +\d\d?(?:,? \d{{4}})?)"
)
_SECONDS = r"\d\d(?:[.,:]\d+)?"
_CLOCK = rf"\d\d?:\d\d(?::{_SECONDS})?"
_ENDING = r"(?: ?[ap]m)?(?: ?[a-z]{1,5})?(?: ?[-+]\d\d(?::?\d\d)?(?: [a-z]{3,5})?)?(?: \d{4})?"
_COMPACT = rf"(?:19|20)\d\d[01]\d[0-3]\d[T_ -]?[0-2]\d[0-5]\d{_SECONDS}"
TIMESTAMP = re.compile(
    rf"(?:(?:{NUMERIC_DATE}|{_NAMED_DATE})(?:,?[T_ :]+(?:{_CLOCK}|\d\d[-.]\d\d[-.]{_SECONDS}))?"
    rf"|{_CLOCK}|{_COMPACT}){_ENDING}",
    re.I,
)
# Each takes a cell apart: the date, the hour, the minute, the second, and whatever follows.
_WITH_COLONS = re.compile(rf"^(.*?)(?<!\d)(\d\d?):(\d\d)(?::({_SECONDS}))?(.*)$", re.M)
_WITH_POINTS = re.compile(rf"^(.*?[T_ ])(\d\d)[-.](\d\d)[-.]({_SECONDS})(.*)$", re.M)
_WITH_NOTHING = re.compile(rf"^(\d{{8}}[T_ -]?)(\d\d)(\d\d)({_SECONDS})(.*)$", re.M)
_PLAIN_ISO_LINES = re.compile(r"(?:[-\d]{10}[T ][:\d]{8}(?:\.\d++)?Z?\n)++")
_DATE_ONLY = re.compile(r"^(.+)()()()()$", re.M)
_DAY_OR_MONTH_FIRST = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.]\d")
_ZONES = {"CET": 3600, "CEST": 7200, "BST": 3600, "EST": -18_000, "EDT": -14_400}
_ZONES |= {"CST": -21_600, "CDT": -18_000, "PST": -28_800, "PDT": -25_200}


def read_timestamps(table: Table, column: int) -> Column | None:
    """Unix times, or seconds since the first midnight for times of day. None for plain numbers."""
    first = table.first_row[column]
    if not TIMESTAMP.fullmatch(first):
        return None
    if re.fullmatch(r"\d\d?:\d\d", first):
        raise table.error(0, f"{first} may be hours or minutes. Save the times as HH:MM:SS.")
    patterns = (_WITH_COLONS, _WITH_POINTS, _WITH_NOTHING, _DATE_ONLY)
    pattern = next(each for each in patterns if each.match(first))

    # Only the distinct hours go to the date parser, which is slow. A code of -1 needs none.
    code_of: dict[tuple[str, str, str], int] = {}
    codes, seconds = np.empty(len(table), np.int32), np.empty(len(table))
    for start, cells in table.cell_blocks(column):
        if (iso := _plain_iso_times(cells)) is not None:
            codes[start : start + len(cells)], seconds[start : start + len(cells)] = -1, iso
            continue
        parts = pattern.findall("\n".join(cells))
        if len(parts) != len(cells):
            row = next(i for i, cell in enumerate(cells) if not pattern.fullmatch(cell))
            raise table.error(start + row, f"{cells[row][:40]!r} is not a time like {first!r}.")
        dates, hours, minutes, rest, endings = zip(*parts, strict=True)
        keys, rows = list(zip(dates, hours, endings, strict=True)), slice(start, start + len(cells))
        for key in dict.fromkeys(keys):
            code_of.setdefault(key, len(code_of))
        codes[rows] = list(map(code_of.__getitem__, keys))
        seconds[rows] = 60 * _numbers(minutes) + _numbers(rest)
    table.reject_rows((seconds > 3601) & (codes >= 0), "this time has over 59 minutes.")

    orders = (True, False) if _DAY_OR_MONTH_FIRST.match(first) else (False,)
    readings = [np.array([*(_hour(*key, order) for key in code_of), 0])[codes] for order in orders]
    valid = [hours for hours in readings if not np.isnan(hours).any()]
    if not valid:
        row = max(int(np.isnan(hours).argmax()) for hours in readings)
        raise table.error(row, "this is not a time, such as 2024-05-01T12:00:00.")
    times = _only_reading(table, valid) + seconds
    if is_time_of_day(first):  # A fall of most of a day is midnight.
        times += DAY * np.cumsum(np.diff(times, prepend=times[0]) < -0.75 * DAY)
    return np.round(times, 6)


def is_time_of_day(cell: str) -> bool:
    return ":" in cell[:3]


def _plain_iso_times(cells: list[str]) -> Column | None:
    """NumPy reads these many times sooner. None if any cell is spelled otherwise."""
    text = "\n".join(cells) + "\n"
    if not _PLAIN_ISO_LINES.fullmatch(text):
        return None
    try:
        times = np.array(text.replace("Z", "").split("\n")[:-1], "datetime64[us]")
    except ValueError:
        return None
    return times.astype(np.int64) / 1e6


def _numbers(cells: tuple[str, ...]) -> Column:
    """An empty cell is 0."""
    padded = ("0" + "\n0".join(cells)).replace(",", ".").replace(":", ".").split("\n")
    return np.fromiter(map(float, padded), float, len(cells))


def _hour(date: str, hour: str, ending: str, day_first: bool) -> float:
    """The Unix time at which the hour begins; NaN if there is no such hour."""
    date, ending = date.rstrip("Tt_:-, "), re.sub(r"(?<=\d) [A-Za-z]+$", "", ending)
    try:
        time = parser.parse(
            f"{date} {hour or 0}:00 {ending.upper()}",
            default=datetime(2000, 1, 1),
            dayfirst=day_first,
            tzinfos=lambda name, offset: (
                _ZONES.get(name, 0 if name else None) if offset is None else offset
            ),
        )
        seconds = (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        return np.nan
    # The parser swaps the day and the month where it must, which a file does not.
    if (match := _DAY_OR_MONTH_FIRST.match(date)) and time.day != int(match[1 if day_first else 2]):
        return np.nan
    return seconds


def _only_reading(table: Table, readings: list[Column]) -> Column:
    """Day or month first: they may give the same intervals, or only one may stay within a day."""
    steps = [np.diff(hours, prepend=hours[0]) for hours in readings]
    if np.array_equal(steps[0], steps[-1]):
        return readings[0]
    longest = [np.abs(each).max() for each in steps]
    if min(longest) <= DAY < max(longest):
        return readings[int(np.argmin(longest))]
    row = int(np.argmax(steps[0] != steps[1]))
    raise table.error(row, "the day or the month may come first. Save the dates as 2024-05-01.")
