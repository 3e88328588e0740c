"""`read_traces`: from paths to traces."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any

from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.streaming.readers.columns import Reading
from surefoot.streaming.readers.files import File, list_files
from surefoot.streaming.readers.logs import read_log
from surefoot.streaming.traces import Trace, generate

TracesLike = str | PathLike[str] | Trace | Iterable[str | PathLike[str] | Trace]
_GENERATED = re.compile(r"synthetic(?::([1-9]\d{0,4})(?::(\d{1,9}))?)?")
_PAPERS = re.compile(
    r"(readme|licen[cs]e|copying|notes?|changelog|thumbs|desktop|version)(\.\w+)?|.*\.(md|py|sh|html|pdf|ipynb|toml|ya?ml)",
    re.I,
)


def read_traces(
    paths: TracesLike,
    *,
    time_unit: str | None = None,
    rate_unit: str | None = None,
    columns: Mapping[str, str | int] | None = None,
    scale: float = 1.0,
    notify: Callable[[str], None] = log_message,
) -> list[Trace]:
    """Read files, folders and archives; or make traces up, for "synthetic[:COUNT[:SEED]]".

    Args:
        paths: One or several. `logs.zip/train` is a part of an archive.
        time_unit: s, ms, us, ns or min, in place of what a header says or seconds.
        rate_unit: Such as kbps or MB/s, in place of what a header says or Mbit/s.
        columns: The name or number of the column for `time` and `rate`; or in a player's log, for
            `playback`, `bytes`, `start` and `end`.
        scale: Multiplies every rate.
        notify: Is told of the files that were skipped.
    """
    reading = Reading(time_unit=time_unit, rate_unit=rate_unit, columns=columns or {}, scale=scale)
    listed: Any = [paths] if isinstance(paths, str | PathLike | Trace) else paths
    traces: list[Trace] = []
    for path in listed:
        if isinstance(path, Trace):
            traces.append(path)
        elif not isinstance(path, str | PathLike):
            raise InputError(f"{path!r:.100} must be a path or a Trace.")
        elif (made := _GENERATED.fullmatch(str(path))) and not Path(path).exists():
            traces += generate(int(made[1] or 120), int(made[2] or 0))
        else:
            traces += _read_path(Path(path), reading, notify)
    if not traces:
        raise InputError("There are no traces. Give a path, or the word synthetic.")
    return traces if scale == 1 else [trace.scaled(scale) for trace in traces]


def _read_path(path: Path, reading: Reading, notify: Callable[[str], None]) -> list[Trace]:
    traces, skipped = [], []
    for file in list_files(path):
        stray = file.label != str(path) and _PAPERS.fullmatch(PurePosixPath(file.name).name)
        text = None if file.is_hidden or stray else file.text()
        found = read_log(file.name, file.label, text, reading) if text else []
        traces += [replace(trace, folder=_folder(file)) for trace in found]
        skipped += [file.name] * (not found)
    if not traces:
        raise InputError(
            f"{path} holds no trace. The forms are rows of a time and a rate, Mahimahi, Sabre, and "
            "player logs in CSV or JSON Lines, each as text."
        )
    if skipped:
        more = f" and {len(skipped) - 5:,} more" * (len(skipped) > 5)
        notify(f"Skipped in {path}, as not traces: {', '.join(skipped[:5])}{more}")
    return sorted(traces, key=lambda trace: trace.name)


def _folder(file: File) -> str:
    return str(PurePosixPath(file.label).parent)
