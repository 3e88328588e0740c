"""`read_traces`: from paths to traces, with notes on whatever was left out."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePosixPath

from surefoot.base.checks import finite_number, require
from surefoot.base.console import Notify, log_message
from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath, user_path
from surefoot.streaming.readers.columns import TraceOptions, is_known_column
from surefoot.streaming.readers.delimited import parse_table
from surefoot.streaming.readers.files import MAX_TOTAL_BYTES, list_files, too_much
from surefoot.streaming.readers.iperf import is_iperf, parse_iperf
from surefoot.streaming.readers.json_tables import JSON_START, parse_json_table
from surefoot.streaming.readers.logs import traces_in_table
from surefoot.streaming.traces import Trace, generate

MAX_NOTES = 20
TracesLike = StrPath | Trace | Iterable[StrPath | Trace]
_SYNTHETIC = re.compile(r"synthetic(?::(?P<count>[1-9]\d{0,4})(?::(?P<seed>\d{1,9}))?)?")
_IGNORED_FILES = re.compile(
    r"(readme|licen[cs]e|copying|notes?|changelog|version)(\.txt|\.rst)?|desktop\.ini|thumbs\.db"
    r"|.*\.(md|py|sh|html|pdf|ipynb|toml|ya?ml)",
    re.I,
)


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
        time_unit: Such as s, ms, us, ns or days. The default is the header's unit, or seconds.
        rate_unit: A unit such as kbps or MB/s. The default is the header's unit, or Mbit/s.
        columns: The name or number of the column for `time` or `duration`, and for `rate`, `bytes`
            or a byte `counter`. A player's log has `bytes`, `start` and `end`. `playback` tells
            recordings apart.
        scale: A factor that multiplies every rate.
        notify: Receives messages that name the files, rows and columns that were not used.
    """
    options = TraceOptions(time_unit, rate_unit, columns or {})
    require(1e-9 <= finite_number("scale", scale) <= 1e9, "scale", scale, "be above 0", 1)
    traces: list[Trace] = []
    for path in [paths] if isinstance(paths, str | os.PathLike | Trace) else paths:
        if isinstance(path, Trace):
            traces.append(path)
        elif not isinstance(path, str | os.PathLike) or path == "":
            raise InputError(f"{path!r:.100} must be a path or a Trace.")
        elif (synthetic := _SYNTHETIC.fullmatch(str(path))) and not os.access(path, os.F_OK):
            traces += generate(int(synthetic["count"] or 120), int(synthetic["seed"] or 0))
        else:
            traces += _read_path(user_path(path), options, notify)
    if not traces:
        raise InputError("There are no traces. Give a path, or the word synthetic.")
    return traces if scale == 1 else [trace.scaled(scale) for trace in traces]


def _read_path(path: Path, options: TraceOptions, notify: Notify) -> list[Trace]:
    traces, skipped, characters = [], [], 0
    files_by_note = defaultdict(list)
    for file in list_files(path):
        location = PurePosixPath(file.label)
        ignored = file.label != str(path) and _IGNORED_FILES.fullmatch(location.name)
        text = "" if file.is_hidden or ignored else file.read_text() or ""
        if (characters := characters + len(text)) > MAX_TOTAL_BYTES:
            raise too_much(path)
        found, notes = _parse_file(file.name, file.label, text, options)
        traces += [replace(trace, folder=str(location.parent)) for trace in found]
        for note in dict.fromkeys(notes):
            files_by_note[note].append(file.label)
        if not found:
            skipped.append(file.name)
    if not traces:
        raise InputError(
            f"{path} holds no trace. The formats are rows of a time and a rate or bytes, Mahimahi, "
            "Sabre, iperf3's JSON, and player logs in CSV or JSON Lines, each as text in UTF-8, "
            "UTF-16 or Windows-1252."
        )
    if skipped:
        notify(f"Skipped in {path}, as not traces: {_first_few(skipped, 5)}")
    for note, labels in islice(files_by_note.items(), MAX_NOTES):
        notify(f"{_first_few(labels, 1)}: {note}.")
    if len(files_by_note) > MAX_NOTES:
        notify(f"{path} has {len(files_by_note) - MAX_NOTES:,} more notes. Inspect a part of it.")
    return sorted(traces, key=lambda trace: trace.name)


def _first_few(names: list[str], count: int) -> str:
    more = f" and {len(names) - count:,} more" if len(names) > count else ""
    return ", ".join(names[:count]) + more


def _parse_file(
    name: str, label: str, text: str, options: TraceOptions
) -> tuple[list[Trace], list[str]]:
    """The traces in one file, and notes on it; none if its text is in no known format."""
    if is_iperf(text):
        notes = []
        if options.columns or options.time_unit or options.rate_unit:
            notes.append("iperf3's columns and units are fixed, so those given do not apply")
        return parse_iperf(name, label, text, notes), notes
    if json_start := JSON_START.match(text[:10_000]):
        table = parse_json_table(label, text, json_start.start("opening"))
    else:
        table = parse_table(label, text, is_known_column)
    if table is None:
        return [], []
    return traces_in_table(name, table, options, is_json=bool(json_start)), table.notes
