"""`read_traces`, and its formats: times and rates, Sabre, Mahimahi, and a video player's log."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from surefoot.base.checks import finite_number, require
from surefoot.base.console import Notify, log_message
from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath, user_path
from surefoot.streaming.readers.columns import TraceOptions, is_known_column, read_bytes
from surefoot.streaming.readers.files import list_files
from surefoot.streaming.readers.tables import Column, Table, parse_json_table, parse_table
from surefoot.streaming.traces import Trace, generate

MAHIMAHI_BIN_MS = 100
MAHIMAHI_PACKET_KBIT = 12
TracesLike = StrPath | Trace | Iterable[StrPath | Trace]
_SYNTHETIC = re.compile(r"synthetic(?::(?P<count>[1-9]\d{0,4})(?::(?P<seed>\d{1,9}))?)?")
_IGNORED_FILES = re.compile(
    r"(readme|licen[cs]e|copying|notes?|changelog|thumbs|desktop|version)(\.\w+)?"
    r"|.*\.(md|py|sh|html|pdf|ipynb|toml|ya?ml)",
    re.I,
)
_JSON_START = re.compile(r"(\s*(#|//).*\n)*\s*(\[\s*[{\]]|\{)")


def read_traces(
    paths: TracesLike,
    *,
    time_unit: str | None = None,
    rate_unit: str | None = None,
    columns: Mapping[str, str | int] | None = None,
    scale: float = 1.0,
    notify: Notify = log_message,
) -> list[Trace]:
    """Read bandwidth traces from files, folders and archives.

    Args:
        paths: One path or several. `logs.zip/train` is a folder within an archive, and
            "synthetic[:COUNT[:SEED]]" generates synthetic traces.
        time_unit: One of s, ms, us, ns and min. The default is the header's unit, or seconds.
        rate_unit: A unit such as kbps or MB/s. The default is the header's unit, or Mbit/s.
        columns: The name or number of the column for `time` and `rate`; or in a player's log, for
            `playback`, `bytes`, `start` and `end`.
        scale: A factor that multiplies every rate.
        notify: Receives a message that names the files that were skipped.
    """
    options = TraceOptions(time_unit, rate_unit, columns or {})
    require(1e-9 <= finite_number("scale", scale) <= 1e9, "scale", scale, "be above 0", 1)
    traces: list[Trace] = []
    for path in [paths] if isinstance(paths, str | os.PathLike | Trace) else paths:
        if isinstance(path, Trace):
            traces.append(path)
        elif not isinstance(path, str | os.PathLike):
            raise InputError(f"{path!r:.100} must be a path or a Trace.")
        elif (synthetic := _SYNTHETIC.fullmatch(str(path))) and not os.access(path, os.F_OK):
            traces += generate(int(synthetic["count"] or 120), int(synthetic["seed"] or 0))
        else:
            traces += _read_path(user_path(path), options, notify)
    if not traces:
        raise InputError("There are no traces. Give a path, or the word synthetic.")
    return traces if scale == 1 else [trace.scaled(scale) for trace in traces]


def _read_path(path: Path, options: TraceOptions, notify: Notify) -> list[Trace]:
    traces, skipped = [], []
    for file in list_files(path):
        location = PurePosixPath(file.label)
        ignored = file.label != str(path) and _IGNORED_FILES.fullmatch(location.name)
        text = None if file.is_hidden or ignored else file.read_text()
        if text and (found := _parse_file(file.name, file.label, text, options)):
            traces += [replace(trace, folder=str(location.parent)) for trace in found]
        else:
            skipped.append(file.name)
    if not traces:
        raise InputError(
            f"{path} holds no trace. The formats are rows of a time and a rate, Mahimahi, Sabre, "
            "and player logs in CSV or JSON Lines, each as text in UTF-8, UTF-16 or Windows-1252."
        )
    if skipped:
        more = f" and {len(skipped) - 5:,} more" if len(skipped) > 5 else ""
        notify(f"Skipped in {path}, as not traces: {', '.join(skipped[:5])}{more}")
    return sorted(traces, key=lambda trace: trace.name)


def _parse_file(name: str, label: str, text: str, options: TraceOptions) -> list[Trace]:
    """The traces in one file; none if its text is in no known format."""
    is_json = _JSON_START.match(text[:10_000])
    table = parse_json_table(label, text) if is_json else parse_table(label, text, is_known_column)
    if table is None:
        return []
    if {"duration_ms", "bandwidth_kbps"} <= set(table.lowercase_header):
        return [_parse_sabre(name, table)]
    width = len(table.header or table.rows[0])
    for row, cells in enumerate(table.rows):
        if len(cells) > width or (len(cells) < width and not table.header):
            raise table.error(row, f"it has {len(cells)} columns, and the table {width}.")
    if (
        (start := options.find_column(table, "start")) is not None
        and (end := options.find_column(table, "end")) is not None
        and (size := options.find_column(table, "bytes")) is not None
    ):
        return _parse_player_log(name, table, options, size=size, start=start, end=end)
    if is_json and len(table.rows) == 1:
        return []
    if width == 1 and not is_json and options.find_column(table, "rate") is None:
        return [_parse_mahimahi(name, table)]
    time, rate = options.find_column(table, "time"), options.find_column(table, "rate")
    if width == 2 and not is_json:  # A column that is not named takes the remaining role.
        if time is None:
            time = 0 if rate is None else 1 - rate
        if rate in (None, time):
            rate = 1 - time
    if time is None or rate is None:
        raise table.error(
            0,
            f"it is not clear which of its {width} columns to read. Name them with "
            "--columns time=1 rate=2, or --columns playback=ID bytes=SIZE start=FROM end=TO.",
        )
    return [_parse_rates(name, table, options, time=time, rate=rate)]


def _parse_rates(name: str, table: Table, options: TraceOptions, *, time: int, rate: int) -> Trace:
    has_durations = "duration" in table.column_name(time).lower()
    has_units = "unit" in table.lowercase_header or "units" in table.lowercase_header
    if (has_durations or has_units) and not (options.columns and options.rate_unit):
        raise InputError(
            f"{table.label} has a column of units or durations, which is not read. Give "
            "--columns time=NAME rate=NAME and --rate-unit."
        )
    times, time_unit = options.read_seconds(table, time)
    rates, rate_unit = options.read_mbps(table, rate)
    steps = np.diff(times, prepend=times[0])
    table.reject_rows(steps < 0, "time runs backwards.")
    table.reject_rows(rates < 0, "the rate is negative.")
    trace = _build_trace(name, table, times, rates, f"rates ({_column_names(table, time, rate)})")
    if time_unit is None and not 1e-4 < (step := np.median(steps[steps > 0])) < 100:
        raise InputError(
            f"{table.label} has a row every {step:g}, which is unlikely in seconds. Give the unit "
            "with --time-unit, as ms or s."
        )
    lowest, highest = (0.001, 1000) if rate_unit is None else (0.005, 1e6)
    if not options.rate_unit and not lowest < trace.mean < highest:
        raise InputError(
            f"{table.label} has a mean rate of {trace.mean:.4g}, which is unlikely in Mbit/s. Give "
            "the unit with --rate-unit, as kbps, B/s or Mbit/s."
        )
    return trace


def _parse_sabre(name: str, table: Table) -> Trace:
    durations = table.numbers(table.lowercase_header.index("duration_ms")) / 1000
    rates = table.numbers(table.lowercase_header.index("bandwidth_kbps")) / 1000
    table.reject_rows(durations < 0, "the duration is negative.")
    table.reject_rows(rates < 0, "the rate is negative.")
    return _build_trace(name, table, np.append(0, durations.cumsum()), np.append(0, rates), "Sabre")


def _parse_mahimahi(name: str, table: Table) -> Trace:
    """Each row is a millisecond in which one packet of 1,500 bytes can be delivered."""
    timestamps = table.numbers(0)
    hint = "One column is read as Mahimahi's milliseconds; a log of rates needs a column of times."
    table.reject_rows(timestamps % 1 != 0, f"this is not a whole number. {hint}")
    table.reject_rows(np.diff(timestamps, prepend=0) < 0, f"time runs backwards. {hint}")
    table.reject_rows(timestamps > 1e10, f"these should count from the start of the trace. {hint}")
    packet_bins = np.ceil(np.maximum(timestamps, 1) / MAHIMAHI_BIN_MS)
    bins, counts = np.unique(packet_bins, return_counts=True)
    edges = np.unique(np.concatenate([[0], bins - 1, bins]))
    times_ms = np.minimum(edges * MAHIMAHI_BIN_MS, timestamps[-1])
    packets = np.zeros(len(edges))
    packets[np.searchsorted(edges, bins)] = counts
    rates = MAHIMAHI_PACKET_KBIT * packets / np.maximum(np.diff(times_ms, prepend=-1), 1)
    return _build_trace(name, table, times_ms / 1000, rates, "Mahimahi")


def _parse_player_log(
    name: str, table: Table, options: TraceOptions, *, size: int, start: int, end: int
) -> list[Trace]:
    """One trace for each playback. A unit that only the start or the end gives holds for both."""
    _, start_unit = options.read_seconds(table, start)
    ends, unit = options.read_seconds(table, end, start_unit)
    sizes = read_bytes(table, size)
    starts, _ = options.read_seconds(table, start, unit)
    table.reject_rows(sizes < 0, "the size is negative.")
    table.reject_rows(ends < starts, "time runs backwards: the download ends before it starts.")
    if unit is None and (duration := np.median(ends - starts)) >= 50:
        raise InputError(
            f"{table.label} has downloads that take {duration:g}, which is long for seconds. Give "
            "the unit with --time-unit, as ms or s."
        )
    playback = options.find_column(table, "playback")
    rows_by_id = defaultdict(list)
    for row, key in enumerate([""] * len(sizes) if playback is None else table.cells(playback)):
        if ends[row] > starts[row]:  # A download that took no time came from a cache.
            rows_by_id[key].append(row)
    if not rows_by_id:
        raise table.error(0, "no download takes any time, so the log carries nothing.")
    format = f"player log ({_column_names(table, playback, size, start, end)})"
    traces = []
    for key, rows in rows_by_id.items():
        if (backwards := (np.diff(starts[rows]) < 0) & (np.diff(ends[rows]) < 0)).any():
            message = "time runs backwards within a playback."
            if not key:
                message += " If it is another playback's, name the id: --columns playback=NAME."
            raise table.error(rows[backwards.argmax() + 1], message)
        times, rates = _throughput(sizes[rows], starts[rows], ends[rows])
        if not rates.any():
            raise table.error(rows[0], f"the playback {key!r} carries nothing.")
        trace_name = f"{name}#{key}" if key else name
        traces.append(Trace(trace_name, times, rates, playback=key or None, format=format))
    return traces


def _throughput(sizes: Column, starts: Column, ends: Column) -> tuple[Column, Column]:
    """Times and rates. Downloads that overlap add up, and an idle gap gets the rate after it."""
    times, time_indices = np.unique([starts, ends], return_inverse=True)

    def sum_over_active(values: Column) -> Column:
        return np.bincount(time_indices.ravel(), np.concatenate([values, -values])).cumsum()[:-1]

    busy = np.flatnonzero(sum_over_active(np.ones(len(sizes))) > 0.5)
    rates = sum_over_active(sizes * 8e-6 / (ends - starts))
    return np.append(times[0], times[busy + 1]), np.append(0, np.maximum(rates[busy], 0))


def _column_names(table: Table, *columns: int | None) -> str:
    names = table.header or [f"column {i + 1}" for i in range(len(table.rows[0]))]
    return ", ".join(names[column] for column in columns if column is not None)


def _build_trace(name: str, table: Table, times: Column, rates: Column, format: str) -> Trace:
    try:
        return Trace(name, times, rates, format=format)
    except InputError as error:
        raise table.error(-1, f"the trace{str(error).removeprefix(name)}") from None
