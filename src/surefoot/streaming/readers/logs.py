"""Traces from a table: rates, bytes per interval, a video player's log, Sabre and Mahimahi."""

import numpy as np

from surefoot.base.errors import InputError
from surefoot.base.text import format_count
from surefoot.streaming.readers.columns import TraceOptions, is_other_measure
from surefoot.streaming.readers.recordings import name_recordings, split_by_id
from surefoot.streaming.readers.tables import Column, Rows, Table
from surefoot.streaming.traces import Trace

MAHIMAHI_BIN_MS = 100
MAHIMAHI_PACKET_KBIT = 12
COUNTER_RISES = 8
"""A column of bytes that rises this often, and hardly ever falls, is a running total."""
Roles = dict[str, int]


def traces_in_table(name: str, table: Table, options: TraceOptions, is_json: bool) -> list[Trace]:
    table.reject_ragged_rows()
    if {"duration_ms", "bandwidth_kbps"} <= set(table.lowercase_header) and not options.columns:
        return [_sabre(name, table, options)]
    if table.width == 1 and not is_json and options.find_column(table, "rate") is None:
        return [_mahimahi(name, table, options)]
    if not options.columns and _is_hsdpa_log(table):
        options = TraceOptions("ms", None, {"time": 2, "bytes": 5})
    roles = _find_roles(table, options, is_json)
    if roles is None:
        if is_json and len(table) == 1:
            return []
        raise table.error(
            0,
            f"it is not clear which of its {table.width} columns to read. Name them with --columns "
            "time=1 rate=2, time=1 bytes=2, or playback=ID bytes=SIZE start=FROM end=TO.",
        )
    if unused := [role for role in options.columns if role not in (*roles, "playback")]:
        raise InputError(
            f"{table.label} is read from its {' and '.join(roles)}, so --columns {unused[0]}= "
            "would go unused. Leave it out."
        )
    is_player_log = "bytes" in roles and len(roles) == 3
    return (_player_log if is_player_log else _interval_log)(name, table, options, roles)


_FORMS = (
    ("bytes", "start", "end"),
    ("time", "rate"),
    ("bytes", "start", "duration"),
    ("bytes", "end", "duration"),
    ("bytes", "time", "duration"),
    ("time", "counter"),
    ("time", "bytes"),
    ("end", "bytes"),
    ("end", "rate"),
    ("duration", "rate"),
    ("duration", "bytes"),
)
"""The columns that make a trace, in order of preference."""


def _find_roles(table: Table, options: TraceOptions, is_json: bool) -> Roles | None:
    """The first form that the table has, preferring one with all the columns that were named."""
    named = set(options.columns) - {"playback"}
    for form in sorted(_FORMS, key=lambda form: (not named <= set(form), named != set(form))):
        roles: Roles = {}
        # Two columns may compete for the time or the rate of a log that needs neither.
        for role in sorted(form, key=lambda role: role in ("time", "rate", "bytes")):
            column = options.find_column(table, role)
            if column is None or column in roles.values():
                break
            roles[role] = column
        else:
            return {role: roles[role] for role in form}
    if table.width != 2 or is_json:
        return None
    # A column that is not named takes the remaining role.
    for role in ("rate", "counter", "bytes"):
        if (column := options.find_column(table, role)) is not None:
            return {"time": 1 - column, role: column}
    time = options.find_column(table, "time") or 0
    if name := table.column_name(1 - time):
        if is_other_measure(name):
            return None
        table.notes.append(f"the column {name[:40]} was taken for the rate")
    return {"time": time, "rate": 1 - time}


def _is_hsdpa_log(table: Table) -> bool:
    """The raw logs of Riiser et al. and van der Hooft et al., whose last column is the interval."""
    if table.header or table.width != 6 or len(table) < 3:
        return False
    try:
        clock, interval = table.numbers(1), table.numbers(5)
    except InputError:
        return False
    return bool(
        np.median(interval) >= 100 and np.mean(abs(np.diff(clock) - interval[1:]) < 2) > 0.9
    )


def _interval_log(name: str, table: Table, options: TraceOptions, roles: Roles) -> list[Trace]:
    """Each row has a rate or a number of bytes, for the interval that ends at its time."""
    (clock_role, clock), (role, column) = roles.items()
    if {"unit", "units"} & set(table.lowercase_header) and not options.rate_unit:
        raise InputError(
            f"{table.label} has a column of units, which is not read. Give --columns time=NAME "
            "rate=NAME and --rate-unit."
        )
    times, time_unit = options.read_seconds(table, clock)
    durations = times if clock_role == "duration" else None
    if durations is not None:
        table.reject_rows(durations < 0, "the duration is negative.")
        times = durations.cumsum()
    rate_unit: float | None = 1.0
    if role == "rate":
        values, rate_unit = options.read_mbps(table, column)
    else:
        values = options.read_bytes(table, column)
    table.reject_rows(values < 0, f"the {'rate' if role == 'rate' else 'size'} is negative.")

    playback, groups = split_by_id(table, options, times, is_player_log=False)
    recordings = name_recordings(name, table, groups, times)
    if role == "bytes" and "bytes" not in options.columns:
        role = _bytes_or_counter(table, column, [values[rows] for *_, rows in recordings])
    kind = {"rate": "rates", "bytes": "bytes per interval", "counter": "byte counter"}[role]
    format = f"{kind} ({_use_columns(table, playback, clock, column)})"
    traces, all_steps, repeats = [], [], 0
    for trace_name, key, rows in recordings:
        own_times, amounts = times[rows], values[rows]
        if durations is not None:
            own_times, amounts = np.append(0, durations[rows].cumsum()), np.append(0, amounts)
        steps = np.diff(own_times)
        _reject_after(table, rows, steps < 0, "time runs backwards.")
        repeats += int(np.count_nonzero((steps == 0) & (np.diff(amounts) != 0)))
        if role != "rate":
            if role == "counter":
                rises = np.diff(amounts, prepend=amounts[0])
                if (rises < 0).any():
                    table.notes.append("where the running total falls, it was taken to start again")
                amounts = np.where(rises < 0, amounts, rises)
            delivered = amounts.cumsum()
            is_last = np.append(steps > 0, True)  # Of the rows that share a time.
            own_times, delivered = own_times[is_last], delivered[is_last]
            amounts = np.append(0, 8e-6 * np.diff(delivered) / np.diff(own_times))
        all_steps.append(steps[steps > 0])
        traces.append((trace_name, own_times, amounts, key, rows))
    found = _build_traces(table, traces, format)
    if repeats > 0.2 * len(table):
        table.notes.append(
            f"{format_count(repeats, 'row')} repeat the time before; if they are other "
            "recordings', give --columns playback=NAME"
        )
    if time_unit is None and not 1e-4 < (step := np.median(np.concatenate(all_steps))) < 100:
        raise InputError(
            f"{table.label} has a row every {step:g}, which is unlikely in seconds. Give the unit "
            "with --time-unit, as ms or s."
        )
    if role == "rate" and not options.rate_unit:
        _check_rate_unit(table, float(np.median([trace.mean for trace in found])), rate_unit)
    return found


def _bytes_or_counter(table: Table, column: int, recordings: list[Column]) -> str:
    steps = np.concatenate([np.diff(values) for values in recordings])
    rises, falls = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    if 8 * falls > rises or (rises <= 2 and 2 * rises < max(len(steps), 1)):
        return "bytes"
    name = table.column_name(column)
    if rises < COUNTER_RISES:
        raise InputError(
            f"{table.label}: {name!r} is not a known rate, and it only rises. Say what it is with "
            "--columns: bytes=NAME in each interval, or counter=NAME for a running total."
        )
    table.notes.append(f"{name} only rises, so it was read as a running total")
    return "counter"


def _check_rate_unit(table: Table, mean: float, unit: float | None) -> None:
    lowest, highest = (0.001, 1000) if unit is None else (0.005, 1e6)
    if not lowest < mean < highest:
        raise InputError(
            f"{table.label} has a mean rate of {mean:.4g}, which is unlikely in Mbit/s. Give the "
            "unit with --rate-unit, as kbps, B/s or Mbit/s."
        )
    if unit is None and mean > 100:
        table.notes.append("rates of over 100 were read as Mbit/s; if not, give --rate-unit")


def _player_log(name: str, table: Table, options: TraceOptions, roles: Roles) -> list[Trace]:
    """One trace for each playback. A unit that only the start or the end gives holds for both."""
    sizes = options.read_bytes(table, roles["bytes"])
    if "duration" in roles:
        durations, unit = options.read_seconds(table, roles["duration"])
        role = next(role for role in ("start", "end", "time") if role in roles)
        times, _ = options.read_seconds(table, roles[role], unit, prefer_epoch=True)
        starts, ends = (times, times + durations) if role == "start" else (times - durations, times)
        if role == "time":
            table.notes.append("the time was taken for a download's end; or --columns start=NAME")
    else:
        starts, unit = options.read_seconds(table, roles["start"])
        ends, end_unit = options.read_seconds(table, roles["end"], unit)
        if unit is None and end_unit is not None:
            starts, unit = starts * end_unit, end_unit
    table.reject_rows(sizes < 0, "the size is negative.")
    table.reject_rows(ends < starts, "time runs backwards: the download ends before it starts.")
    if unit is None and (duration := np.median(ends - starts)) >= 50:
        raise InputError(
            f"{table.label} has downloads that take {duration:g}, which is long for seconds. Give "
            "the unit with --time-unit, as ms or s."
        )
    if not (took_time := ends > starts).any():
        raise table.error(0, "no download takes any time, so the log carries nothing.")
    if not took_time.all():
        table.notes.append("downloads that took no time, as from a cache, were left out")
    playback, groups = split_by_id(table, options, starts, is_player_log=True)
    groups = {key: rows[took_time[rows]] for key, rows in groups.items() if took_time[rows].any()}
    format = f"player log ({_use_columns(table, playback, *roles.values())})"
    traces = []
    for trace_name, key, rows in name_recordings(name, table, groups, starts):
        message = "time runs backwards within a playback."
        if not key:
            message += " If it is another playback's, name the id: --columns playback=NAME."
        _reject_after(table, rows, (np.diff(starts[rows]) < 0) & (np.diff(ends[rows]) < 0), message)
        traces.append((trace_name, *_throughput(sizes[rows], starts[rows], ends[rows]), key, rows))
    return _build_traces(table, traces, format)


def _throughput(sizes: Column, starts: Column, ends: Column) -> tuple[Column, Column]:
    """Times and rates. Downloads that overlap add up, and an idle gap gets the rate after it."""
    times, time_indices = np.unique([starts, ends], return_inverse=True)

    def sum_over_active(values: Column) -> Column:
        return np.bincount(time_indices.ravel(), np.concatenate([values, -values])).cumsum()[:-1]

    busy = np.flatnonzero(sum_over_active(np.ones(len(sizes))) > 0.5)
    rates = sum_over_active(sizes * 8e-6 / (ends - starts))
    return np.append(times[0], times[busy + 1]), np.append(0, np.maximum(rates[busy], 0))


def _sabre(name: str, table: Table, options: TraceOptions) -> Trace:
    duration, rate = map(table.lowercase_header.index, ("duration_ms", "bandwidth_kbps"))
    _note_fixed_units(table, options, "Sabre")
    _use_columns(table, duration, rate)
    durations, rates = table.numbers(duration) / 1000, table.numbers(rate) / 1000
    table.reject_rows(durations < 0, "the duration is negative.")
    table.reject_rows(rates < 0, "the rate is negative.")
    trace = name, np.append(0, durations.cumsum()), np.append(0, rates), None, np.array([-1])
    return _build_traces(table, [trace], "Sabre")[0]


def _mahimahi(name: str, table: Table, options: TraceOptions) -> Trace:
    """Each row is a millisecond in which one packet of 1,500 bytes can be delivered."""
    _note_fixed_units(table, options, "Mahimahi")
    timestamps = table.numbers(0)
    hint = "One column is read as Mahimahi's milliseconds; a log of rates needs a column of times."
    table.reject_rows(np.floor(timestamps) != timestamps, f"this is not a whole number. {hint}")
    table.reject_rows(np.diff(timestamps, prepend=0) < 0, f"time runs backwards. {hint}")
    table.reject_rows(timestamps > 1e10, f"these should count from the start of the trace. {hint}")
    packet_bins = np.ceil(np.maximum(timestamps, 1) / MAHIMAHI_BIN_MS)
    firsts = np.flatnonzero(np.append(True, packet_bins[1:] > packet_bins[:-1]))
    bins, counts = packet_bins[firsts], np.diff(firsts, append=len(timestamps))
    edges = np.unique(np.concatenate([[0], bins - 1, bins]))
    times_ms = np.minimum(edges * MAHIMAHI_BIN_MS, timestamps[-1])
    packets = np.zeros(len(edges))
    packets[np.searchsorted(edges, bins)] = counts
    rates = MAHIMAHI_PACKET_KBIT * packets / np.maximum(np.diff(times_ms, prepend=-1), 1)
    trace = name, times_ms / 1000, rates, None, np.array([-1])
    return _build_traces(table, [trace], "Mahimahi")[0]


def _note_fixed_units(table: Table, options: TraceOptions, format: str) -> None:
    if options.time_unit or options.rate_unit:
        table.notes.append(f"{format}'s units are fixed, so those given do not apply")


def _use_columns(table: Table, *columns: int | None) -> str:
    """Their names. The others are named in a note."""
    names = table.header or [f"column {i + 1}" for i in range(table.width)]
    used = {*columns, *table.date_columns}
    if unused := [name[:40] for i, name in enumerate(names) if i not in used and name]:
        table.notes.append(f"these columns were not used: {', '.join(unused)}")
    return ", ".join(names[column] for column in columns if column is not None)


def _reject_after(table: Table, rows: Rows, is_bad_step: np.ndarray, message: str) -> None:
    if is_bad_step.any():
        raise table.error(rows[is_bad_step.argmax() + len(rows) - len(is_bad_step)], message)


def _build_traces(
    table: Table, recordings: list[tuple[str, Column, Column, str | None, Rows]], format: str
) -> list[Trace]:
    """Recordings that carry nothing are named in a note, unless they all do."""
    traces, empty = [], []
    for name, times, rates, playback, rows in recordings:
        try:
            traces.append(Trace(name, times, rates, playback=playback, format=format))
        except InputError as error:
            empty.append(name)
            if len(empty) == len(recordings):
                raise table.error(rows[-1], f"the trace{str(error).removeprefix(name)}") from None
    if empty:
        count = format_count(len(empty), "recording")
        table.notes.append(f"{count} with one row or no bytes, such as {empty[0]}, went unused")
    return traces
