"""From one file's text to its traces."""

import re
from collections import defaultdict

import numpy as np

from surefoot.base.errors import InputError
from surefoot.streaming.readers.columns import Reading
from surefoot.streaming.readers.tables import Table, read_json_table, read_table
from surefoot.streaming.traces import Trace

MAHIMAHI_BIN = 100
"""Milliseconds."""
_SEGMENT = ("bytes", "start", "end")


def read_log(name: str, label: str, text: str, reading: Reading) -> list[Trace]:
    """Empty if the text is not a log of any kind."""
    is_json = re.match(r"\s*(\[\s*[{\]]|\{)", text)
    table = read_json_table(label, text) if is_json else read_table(label, text)
    if table is None:
        return []
    if {"duration_ms", "bandwidth_kbps"} <= {key.lower() for key in table.header or []}:
        return [_sabre(name, table)]
    if all(reading.find(table, role) is not None for role in _SEGMENT):
        return _player_log(name, table, reading)
    if is_json and len(table.rows) == 1:
        return []
    if all(len(row) == 1 for row in table.rows[:20]) and not is_json:
        return [_mahimahi(name, table)]
    time, rate = reading.find(table, "time"), reading.find(table, "rate")
    if len(table.rows[0]) == 2 and not is_json:  # Whichever is unnamed is the other one.
        time = time if time is not None else 0 if rate is None else 1 - rate
        rate = 1 - time if rate in (None, time) else rate
    if time is None or rate is None:
        raise table.error(
            0,
            f"it is not clear which of its {len(table.rows[0])} columns to read. Name them with "
            "--columns time=1 rate=2, or --columns playback=ID bytes=SIZE start=FROM end=TO.",
        )
    return [_two_columns(name, table, time, rate, reading)]


def _two_columns(name: str, table: Table, time: int, rate: int, reading: Reading) -> Trace:
    if table.header is None and (
        odd := [i for i, row in enumerate(table.rows) if len(row) != len(table.rows[0])]
    ):
        raise table.error(
            odd[0],
            f"it has {len(table.rows[odd[0]])} columns, and the first row {len(table.rows[0])}.",
        )
    (times, timed), (rates, rated) = reading.seconds(table, time), reading.megabits(table, rate)
    steps = np.diff(times, prepend=times[0])
    _refuse(table, steps < 0, "time runs backwards.")
    _refuse(table, rates < 0, "the rate is negative.")
    trace = _trace(name, table, times, rates, "two columns")
    if not timed and (step := np.median(steps[steps > 0])) >= 100:
        raise InputError(
            f"{table.label} has a row every {step:g}, which is long for seconds. Give the unit "
            "with --time-unit, as ms or s."
        )
    if not rated and not 0.001 < trace.mean < 1000:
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
    bins, counts = np.unique(np.ceil(np.maximum(moments, 1) / MAHIMAHI_BIN), return_counts=True)
    edges = np.unique(np.concatenate([[0], bins - 1, bins]))
    times, packets = np.minimum(edges * MAHIMAHI_BIN, moments[-1]), np.zeros(len(edges))
    packets[np.searchsorted(edges, bins)] = counts
    rates = 12 * packets / np.maximum(np.diff(times, prepend=-1), 1)
    return _trace(name, table, times / 1000, rates, "Mahimahi")


def _player_log(name: str, table: Table, reading: Reading) -> list[Trace]:
    """A trace for each playback. An idle gap is given the rate of the download that follows it."""
    size, start, end = (int(reading.find(table, role) or 0) for role in _SEGMENT)
    sizes, (starts, timed), (ends, _) = (
        table.numbers(size),
        *(reading.seconds(table, c) for c in (start, end)),
    )
    _refuse(table, sizes < 0, "the size is negative.")
    _refuse(table, ends < starts, "time runs backwards: the download ends before it starts.")
    if not timed and (usual := np.median(ends - starts)) >= 50:
        raise InputError(
            f"{table.label} has downloads that take {usual:g}, which is long for seconds. Give the "
            "unit with --time-unit, as ms or s."
        )
    column, playbacks = reading.find(table, "playback"), defaultdict(list)
    for row, key in enumerate([""] * len(sizes) if column is None else table.texts(column)):
        if ends[row] > starts[row]:  # One that took no time came from a cache.
            playbacks[key].append(row)
    traces = []
    for key, rows in playbacks.items():
        rows.sort(key=ends.__getitem__)
        rates = sizes[rows] * 8e-6 / (ends[rows] - starts[rows])
        if not rates.any():
            raise table.error(rows[0], f"the playback {key!r} carries nothing.")
        times, own = np.append(starts[rows].min(), ends[rows]), f"{name}#{key}" if key else name
        traces.append(
            Trace(own, times, np.append(0, rates), playback=key or None, format="player log")
        )
    if not traces:
        raise table.error(0, "no download takes any time, so the log carries nothing.")
    return traces


def _trace(name: str, table: Table, times: np.ndarray, rates: np.ndarray, format: str) -> Trace:
    try:
        return Trace(name, times, rates, format=format)
    except InputError as error:
        raise table.error(-1, f"the trace{str(error).removeprefix(name)}") from None


def _refuse(table: Table, wrong: np.ndarray, message: str) -> None:
    if wrong.any():
        raise table.error(int(wrong.argmax()), message)
