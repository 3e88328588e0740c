"""`read_traces`: from paths to traces."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

from surefoot.base.console import Notify, log_message
from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath, user_path
from surefoot.streaming.readers.columns import TraceOptions
from surefoot.streaming.readers.files import list_files
from surefoot.streaming.readers.trace_formats import parse_traces
from surefoot.streaming.traces import Trace, generate

TracesLike = StrPath | Trace | Iterable[StrPath | Trace]
_SYNTHETIC = re.compile(r"synthetic(?::(?P<count>[1-9]\d{0,4})(?::(?P<seed>\d{1,9}))?)?")
_IGNORED_FILES = re.compile(
    r"(readme|licen[cs]e|copying|notes?|changelog|thumbs|desktop|version)(\.\w+)?"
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
        time_unit: One of s, ms, us, ns and min. The default is the header's unit, or seconds.
        rate_unit: A unit such as kbps or MB/s. The default is the header's unit, or Mbit/s.
        columns: The name or number of the column for `time` and `rate`; or in a player's log, for
            `playback`, `bytes`, `start` and `end`.
        scale: A factor that multiplies every rate.
        notify: Receives a message that names the files that were skipped.
    """
    options = TraceOptions(
        time_unit=time_unit, rate_unit=rate_unit, columns=columns or {}, scale=scale
    )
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
        ignored = file.label != str(path) and _IGNORED_FILES.fullmatch(
            PurePosixPath(file.name).name
        )
        text = None if file.is_hidden or ignored else file.read_text()
        if text and (found := parse_traces(file.name, file.label, text, options)):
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
