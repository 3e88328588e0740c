"""Metrics for TensorBoard, an extra."""

import time
from pathlib import Path
from types import ModuleType
from typing import Any

from surefoot.base.extras import import_extra
from surefoot.runs.files import wrap_os_error
from surefoot.runs.metrics import Metrics


def import_tensorboard(module: str = "compat.proto.event_pb2") -> ModuleType:
    return import_extra(f"tensorboard.{module}", extra="tensorboard", purpose="tensorboard=True")


class TensorBoard:
    """Writes events to `<run>/tensorboard`, for the steps after the row `last`."""

    def __init__(self, run: Path, last: Metrics) -> None:
        self._events = import_tensorboard()
        records = import_tensorboard("summary.writer.record_writer")
        self._path = run / "tensorboard" / f"events.out.tfevents.{time.time_ns()}"
        with wrap_os_error(self._path):
            self._path.parent.mkdir(exist_ok=True)
            self._writer = records.RecordWriter(self._path.open("wb", buffering=0))
        self._add(file_version="brain.Event:2")
        # This makes TensorBoard drop what a killed run wrote after its last checkpoint.
        self._add(
            step=last.get("step", -1) + 1, session_log={"status": self._events.SessionLog.START}
        )

    def write(self, row: Metrics) -> None:
        values = [
            {"tag": name, "simple_value": value}
            for name, value in row.items()
            if isinstance(value, int | float) and name != "step"
        ]
        self._add(step=row["step"], summary={"value": values})

    def close(self) -> None:
        self._writer.close()

    def _add(self, **fields: Any) -> None:
        event = self._events.Event(wall_time=time.time(), **fields)
        with wrap_os_error(self._path):
            self._writer.write(event.SerializeToString())
