"""From one file's text to its traces."""

import re
from collections import defaultdict

import numpy as np

from surefoot.base.errors import InputError
from surefoot.streaming.readers.columns import Reading, is_familiar
from surefoot.streaming.readers.tables import Table, read_json_table, read_table
from surefoot.streaming.traces import Trace

MAHIMAHI_BIN = 100
"""Milliseconds."""


def read_log(name: str, label: str, text: str, reading: Reading) -> list[Trace]:
    """Empty if the text is not a log of any kind."""
    is_json = re.match(r"(\s*(#|//).*\n)*\s*(\[\s*[{\]]|\{)", text[:10_000])
    table = read_json_table(label, text) if is_json else read_table(label, text, is_familiar)
    if table is None:
        return []
    if {"duration_ms", "bandwidth_kbps"} <= {key.lower() for key in table.header or []}:
        return [_sabre(name, table)]
    width = len(table.header or table.rows[0])
    for row, cells in enumerate(table.rows):
        if len(cells) > width or (table.header is None and len(cells) < width):
            raise table.error(row, f"it has {len(cells)} columns, and the table {width}.")
    if all(reading.find(table, role) is not None for role in ("start", "end", "bytes")):
        return _player_log(name, table, reading)
    if is_json and len(table.rows) == 1:
        return []
    if width == 1 and not is_json and reading.find(table, "rate") is None:
        return [_mahimahi(name, table)]
    time, rate = reading.find(table, "time"), reading.find(table, "rate")
    if width == 2 and not is_json:  # Whichever is unnamed is the other one.
        time = time if time is not None else 0 if rate is None else 1 - rate
        rate = 1 - time if rate in (None, time) else rate
    if time is None or rate is None:
        raise table.error(
            0,
            f"it is not clear which of its {width} columns to read. Name them with "
            "--columns time=1 rate=2, or --columns playback=ID bytes=SIZE start=FROM end=TO.",
        )
    return [_two_columns(name, table, time, rate, reading)]


def _two_columns(name: str, table: Table, time: int, rate: int, reading: Reading) -> Trace:
    names = [name.lower() for name in table.header or []]
    unread = names and ("duration" in names[time] or {"unit", "units"} & set(names))
    if unread and not (reading.columns and reading.rate_unit):
        raise InputError(
            f"{table.label} has a column of units or durations, which is not read. Give "
            "--columns time=NAME rate=NAME and --rate-unit."
        )
    (times, timed), (rates, rated) = reading.seconds(table, time), reading.megabits(table, rate)
    steps = np.diff(times, prepend=times[0])
    _refuse(table, steps < 0, "time runs backwards.")
    _refuse(table, rates < 0, "the rate is negative.")
    trace = _trace(name, table, times, rates, _described(table, "rates", time=time, rate=rate))
    if not timed and not 1e-4 < (step := np.median(steps[steps > 0])) < 100:
        raise InputError(
            f"{table.label} has a row every {step:g}, which is unlikely in seconds. Give the unit "
            "with --time-unit, as ms or s."
        )
    if not reading.rate_unit and not (
        0.005 < trace.mean < 1e6 if rated else 0.001 < trace.mean < 1000
    ):
        raise InputError(
            f"{table.label} has a mean rate of {trace.mean:.4g}, which is unlikely in Mbit/s. Give "
            "the unit with --rate-unit, as kbps, B/s or Mbit/s."
        )
    return trace


def _sabre(name: str, table: Table) -> Trace:
    header = [key.lower() for key in table.header or []]
    lengths, rates = (
        table.numbers(header.index(key)) / 1000 for key in ("duration_ms", "bandwidth_kbps")
    )
    _refuse(table, lengths < 0, "the duration is negative.")
    _refuse(table, rates < 0, "the rate is negative.")
    return _trace(name, table, np.append(0, lengths.cumsum()), np.append(0, rates), "Sabre")


def _mahimahi(name: str, table: Table) -> Trace:
    """Each row is a millisecond in which 1,500 bytes can pass."""
    moments = table.numbers(0)
    what = "One column is read as Mahimahi's milliseconds; a log of rates needs a column of times."
    _refuse(table, moments % 1 != 0, f"this is not a whole number. {what}")
    _refuse(table, np.diff(moments, prepend=0) < 0, f"time runs backwards. {what}")
    _refuse(table, moments > 1e10, f"these should count from the start of the trace. {what}")
    bins, counts = np.unique(np.ceil(np.maximum(moments, 1) / MAHIMAHI_BIN), return_counts=True)
    edges = np.unique(np.concatenate([[0], bins - 1, bins]))
    times, packets = np.minimum(edges * MAHIMAHI_BIN, moments[-1]), np.zeros(len(edges))
    packets[np.searchsorted(edges, bins)] = counts
    rates = 12 * packets / np.maximum(np.diff(times, prepend=-1), 1)
    return _trace(name, table, times / 1000, rates, "Mahimahi")


def _player_log(name: str, table: Table, reading: Reading) -> list[Trace]:
    """A trace for each playback."""
    size, start, end = (int(reading.find(table, role) or 0) for role in ("bytes", "start", "end"))
    ends, unit = reading.seconds(table, end, reading.seconds(table, start)[1])
    sizes, (starts, _) = reading.sizes(table, size), reading.seconds(table, start, unit)
    _refuse(table, sizes < 0, "the size is negative.")
    _refuse(table, ends < starts, "time runs backwards: the download ends before it starts.")
    if unit is None and (usual := np.median(ends - starts)) >= 50:
        raise InputError(
            f"{table.label} has downloads that take {usual:g}, which is long for seconds. Give the "
            "unit with --time-unit, as ms or s."
        )
    column, playbacks = reading.find(table, "playback"), defaultdict(list)
    for row, key in enumerate([""] * len(sizes) if column is None else table.texts(column)):
        if ends[row] > starts[row]:  # One that took no time came from a cache.
            playbacks[key].append(row)
    format = _described(table, "player log", playback=column, bytes=size, start=start, end=end)
    traces = []
    for key, rows in playbacks.items():
        if (early := (np.diff(starts[rows]) < 0) & (np.diff(ends[rows]) < 0)).any():
            whose = " If it is another playback's, name the id: --columns playback=NAME." * (
                not key
            )
            raise table.error(
                rows[early.argmax() + 1], f"time runs backwards within a playback.{whose}"
            )
        times, rates = _link_rates(sizes[rows], starts[rows], ends[rows])
        if not rates.any():
            raise table.error(rows[0], f"the playback {key!r} carries nothing.")
        traces.append(
            Trace(f"{name}#{key}" if key else name, times, rates, "", key or None, format)
        )
    if not traces:
        raise table.error(0, "no download takes any time, so the log carries nothing.")
    return traces


def _link_rates(
    sizes: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Downloads that overlap add up, and an idle gap gets the rate of what follows it."""
    times, places = np.unique([starts, ends], return_inverse=True)
    rates = sizes * 8e-6 / (ends - starts)
    active, total = (
        np.bincount(places.ravel(), np.concatenate([each, -each])).cumsum()[:-1]
        for each in (np.ones(len(sizes)), rates)
    )
    busy = np.flatnonzero(active > 0.5)
    return np.append(times[0], times[busy + 1]), np.append(0, np.maximum(total[busy], 0))


def _described(table: Table, kind: str, **columns: int | None) -> str:
    """The form, with the columns that were chosen."""
    names = [
        table.header[i] if table.header else f"column {i + 1}"
        for i in columns.values()
        if i is not None
    ]
    return f"{kind} ({', '.join(names)})"


def _trace(name: str, table: Table, times: np.ndarray, rates: np.ndarray, format: str) -> Trace:
    try:
        return Trace(name, times, rates, format=format)
    except InputError as error:
        raise table.error(-1, f"the trace{str(error).removeprefix(name)}") from None


def _refuse(table: Table, wrong: np.ndarray, message: str) -> None:
    if wrong.any():
        raise table.error(int(wrong.argmax()), message)
