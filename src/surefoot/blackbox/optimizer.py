"""`Optimizer`: every method behind `ask` and `tell`."""

import math
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from surefoot.base.checks import require, whole_number
from surefoot.base.errors import InputError
from surefoot.blackbox.dispatch import Trial
from surefoot.blackbox.journal import read_entries
from surefoot.blackbox.ledger import Ledger
from surefoot.blackbox.neural.config import EGLConfig
from surefoot.blackbox.outcomes import read_told
from surefoot.blackbox.problem import Problem
from surefoot.blackbox.results import result_of
from surefoot.blackbox.space import Space
from surefoot.runs.checkpoint import Checkpoint, read_checkpoint, write_checkpoint

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

KIND = "optimizer"
MAX_ASKED = 10_000_000
"""Numbers in one `ask`."""


class Optimizer:
    """Minimise a function that you evaluate yourself, anywhere and in any order.

    The arguments are those of `minimize`.
    """

    def __init__(
        self,
        x0: Any = None,
        bounds: Any = None,
        seed: int = 0,
        *,
        method: str = "auto",
        integer: Any = (),
        log: Any = (),
        scale: Any = None,
        noisy: bool = False,
        config: EGLConfig | None = None,
    ) -> None:
        problem = Problem.of(Space(x0, bounds, integer, log, scale), method, seed, noisy, config)
        self._ledger = Ledger(problem, replayable=True)
        self._waiting: dict[bytes, list[Trial]] = {}

    @property
    def pending(self) -> np.ndarray:
        """The points that were asked for and not yet told, one a row."""
        return self._rows([trial.x for trial in self._ledger.pending.values()])

    def ask(self, n: int = 1) -> np.ndarray:
        """`n` points to evaluate, one a row. There is no need to wait for earlier ones."""
        count = n if type(n) is int and n >= 0 else whole_number("n", n, least=0)
        most = max(MAX_ASKED // len(self._space.x0), 1)
        require(count <= most, "n", n, f"be at most {most:,} for this many variables", most)
        return self._rows([self._ask().x for _ in range(count)])

    def tell(self, points: Any, values: Any, constraints: Any = None) -> None:
        """Report on any of the pending points, or on points of your own.

        Args:
            points: One point, or several as rows.
            values: For each, a number or a vector of residuals. NaN marks a failure.
            constraints: For each, the values of your constraints, which hold at 0 and above.
        """
        rows, outcomes = read_told(points, values, constraints, len(self._space.x0))
        for x, outcome in zip(rows, outcomes, strict=True):  # All is checked before any is taken.
            self._ledger.check(outcome)
            if x.tobytes() not in self._waiting and self._nearest(x) is None:
                self._space.check_within(x)
        for x, outcome in zip(rows, outcomes, strict=True):
            self._ledger.tell(self._claim(x), outcome)

    def result(self) -> "OptimizeResult":
        """The best point so far; or with `noisy`, the recommended one."""
        return result_of(self._ledger, "so_far")

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file, with the pending points in it."""
        ledger = self._ledger
        arrays = ledger.journal.to_arrays() | {
            "pending": self.pending,
            "best": ledger.dispatcher.best_x,
        }
        notes = {"kind": KIND, "asked": ledger.dispatcher.asked} | ledger.problem.to_json()
        write_checkpoint(Path(path), Checkpoint(arrays, notes))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        arrays, notes = read_checkpoint(Path(path))
        if notes.get("kind") != KIND:
            raise InputError(f"{path} is not a saved Optimizer. For a policy, use surefoot.load.")
        entries = partial(read_entries, arrays)
        ledger, exact = Ledger.restored(Problem.from_json(notes), entries, replayable=True)
        optimizer = cls.__new__(cls)
        optimizer._ledger, optimizer._waiting = ledger, {}
        while exact and ledger.dispatcher.asked < notes["asked"]:
            ledger.ask()
        best = min((entry.outcome for entry in entries()), key=lambda o: o.rank, default=None)
        if best is not None and best.rank < ledger.dispatcher.best.rank:  # Its point was not kept.
            ledger.tell(ledger.unasked(arrays["best"], earlier=True), best)
        for trial in ledger.pending.values():
            optimizer._waiting.setdefault(trial.x.tobytes(), []).append(trial)
        if not exact:
            for number, x in enumerate(arrays["pending"]):
                trial = ledger.pending[-3 - number] = ledger.unasked(x)
                optimizer._waiting.setdefault(x.tobytes(), []).append(trial)
        return optimizer

    def __repr__(self) -> str:
        ledger = self._ledger
        counts = f"told={ledger.nfev}, pending={len(ledger.pending)}"
        return f"Optimizer(method={ledger.problem.method!r}, {counts})"

    @property
    def _space(self) -> Space:
        return self._ledger.problem.space

    def _rows(self, points: list[np.ndarray]) -> np.ndarray:
        return np.array(points).reshape(len(points), len(self._space.x0))

    def _ask(self) -> Trial:
        trial = self._ledger.ask()
        self._waiting.setdefault(trial.x.tobytes(), []).append(trial)
        return trial

    def _claim(self, x: np.ndarray) -> Trial:
        key = x.tobytes()
        if key not in self._waiting and (key := self._nearest(x)) is None:  # type: ignore[assignment]
            return self._ledger.unasked(x)
        trial = self._waiting[key].pop(0)
        trial.x = x  # What was really evaluated.
        if not self._waiting[key]:
            del self._waiting[key]
        if trial.number < 0:
            pending = self._ledger.pending
            del pending[next(number for number in pending if pending[number] is trial)]
        return trial

    def _nearest(self, x: np.ndarray) -> bytes | None:
        """The pending point that `x` is, after a trip through text or float32."""
        keys = list(self._waiting)
        points = np.frombuffer(b"".join(keys)).reshape(len(keys), len(x))
        distances = self._space.distance(points, x)
        return keys[distances.argmin()] if distances.min(initial=math.inf) <= 1 else None
