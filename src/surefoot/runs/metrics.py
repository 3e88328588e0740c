"""`metrics.jsonl`: one JSON object a line."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from surefoot.base.paths import wrap_read_error
from surefoot.runs.files import CorruptFileError, wrap_os_error

Metrics = dict[str, Any]
"""One row of JSON values, by name. Every row has a `step`."""


class MetricsLog:
    """Appends rows after the first `size` bytes.

    A checkpoint records the size. What lies past it was written by a run that was then killed,
    and is about to be written again, so it is dropped.
    """

    def __init__(self, path: Path, size: int, *, exact: bool = False) -> None:
        self.path, self.size, self._digits = path, size, 17 if exact else 7
        with wrap_os_error(path):
            self._file = path.open("ab", buffering=0)
            self._file.truncate(size)

    def append(self, row: Metrics) -> None:
        rounded = {name: _rounded(value, self._digits) for name, value in row.items()}
        line = json.dumps(rounded).encode() + b"\n"
        with wrap_os_error(self.path):
            try:
                rest = memoryview(line)
                while rest:
                    rest = rest[self._file.write(rest) :]
            except OSError:
                self._file.truncate(self.size)
                raise
        self.size += len(line)

    def sync(self) -> None:
        with wrap_os_error(self.path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def whole_lines(path: Path) -> int:
    """The size of the file, less any last line that a killed run did not finish."""
    if not path.exists():
        return 0
    with wrap_read_error(path), path.open("rb") as file:
        return sum(len(line) for line in file if line.endswith(b"\n"))


def read_rows(path: Path, size: float = math.inf) -> Iterator[Metrics]:
    """The rows in the first `size` bytes. A last line that is not finished is passed over."""
    if not path.exists():
        return
    with wrap_read_error(path), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if (size := size - len(line)) < 0:
                return
            if not (line.strip() and line.endswith(b"\n")):
                continue
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if not isinstance(row, dict) or not isinstance(row.get("step"), int):
                raise CorruptFileError(path, f"line {number} is not a JSON object with a step")
            yield row


def _rounded(value: Any, digits: int) -> Any:
    """Floats to so many digits; JSON has no NaN."""
    if isinstance(value, float):
        return float(f"{value:.{digits}g}") if math.isfinite(value) else None
    return value
