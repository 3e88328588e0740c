"""What a minimisation writes to its run folder as it goes."""

import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from surefoot.base.console import log_message
from surefoot.blackbox.dispatch import Outcome
from surefoot.blackbox.journal import Entry
from surefoot.blackbox.ledger import Ledger
from surefoot.runs.files import CorruptFileError
from surefoot.runs.folder import METRICS
from surefoot.runs.metrics import Metrics, MetricsLog, read_rows, whole_lines

EVALUATIONS = "evaluations.jsonl"
SYNC_SECONDS = 1.0


class Logbook:
    """Appends each evaluation as it arrives, and the search's state at thinning intervals."""

    def __init__(self, run: Path, ledger: Ledger) -> None:
        self._ledger, rows = ledger, list(read_rows(run / METRICS))
        if (lost := max((row["step"] for row in rows), default=0) - ledger.nfev) > 0:
            log_message(
                f"warning: {run / EVALUATIONS} has lost {lost:,} rows or more. They are made again."
            )
        self._evaluations = MetricsLog(
            run / EVALUATIONS, whole_lines(run / EVALUATIONS), exact=True
        )
        self._metrics = MetricsLog(run / METRICS, whole_lines(run / METRICS), exact=True)
        self._synced = time.monotonic()
        self._began = self._synced - max((row["seconds"] for row in rows), default=0)
        self._noted = self._due = ledger.nfev
        self._restarts = ledger.dispatcher.shared.restarts
        ledger.listener = self._write

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._ledger.listener = None
        try:
            if self._ledger.nfev > self._noted:
                self._note()
            self._evaluations.sync()
        finally:
            self._evaluations.close()
            self._metrics.close()

    def _write(self, entry: Entry) -> None:
        ledger, (value, residuals, excess, note) = self._ledger, entry.outcome
        row: Metrics = {"step": ledger.nfev, "x": entry.x.tolist()}  # type: ignore[union-attr]
        row["value"] = value if value < math.inf else None
        row |= {} if residuals is None else {"residuals": residuals.tolist()}
        row |= {} if excess is None else {"constraints": (-excess).tolist()}
        row |= {} if note is None else {"note": note}
        self._evaluations.append(row | {"order": [entry.epoch, entry.asked, entry.trial]})
        if time.monotonic() - self._synced > SYNC_SECONDS:
            self._evaluations.sync()
            self._synced = time.monotonic()
        if ledger.nfev > self._due or ledger.dispatcher.shared.restarts > self._restarts:
            self._note()

    def _note(self) -> None:
        ledger, dispatcher = self._ledger, self._ledger.dispatcher
        self._noted, self._restarts = ledger.nfev, dispatcher.shared.restarts
        self._due = ledger.nfev + ledger.nfev // 100
        row: Metrics = {
            "step": ledger.nfev,
            "best": ledger.answer()["fun"],
            "restarts": self._restarts,
        }
        row |= {
            "phase": dispatcher.latest.phase,
            "seconds": round(time.monotonic() - self._began, 3),
        }
        if dispatcher.latest.status is not None:
            with np.errstate(all="ignore"):
                centre, size, gradient, figures = dispatcher.latest.status()
            local = dispatcher.latest.phase in ("descent", "scan")
            row |= {"local_step" if local else "size": size} | figures
            if len(centre) <= 2 and gradient is not None and np.isfinite(gradient).all():
                row |= {"centre": centre.tolist(), "gradient": gradient.tolist()}
        self._metrics.append(row)


def read_log(run: Path, width: int) -> Iterator[Entry]:
    for number, row in enumerate(read_rows(run / EVALUATIONS), 1):
        try:
            epoch, asked, trial = map(int, row["order"])
            value = math.inf if row["value"] is None else float(row["value"])
            residuals, slack = (_vector(row.get(key)) for key in ("residuals", "constraints"))
            outcome = Outcome(value, residuals, None if slack is None else -slack, row.get("note"))
            x = np.array(row["x"], float).reshape(width)
        except (KeyError, TypeError, ValueError):
            raise CorruptFileError(
                run / EVALUATIONS, f"row {number} is {json.dumps(row):.200}"
            ) from None
        yield Entry(epoch, asked, trial, x, outcome)


def _vector(listed: Any) -> np.ndarray | None:
    return None if listed is None else np.array(listed, float)
