"""`Optimizer`: every method behind `ask` and `tell`."""

import dataclasses
import math
import threading
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from surefoot.base.checks import check_names, require, whole_number
from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath, user_path
from surefoot.blackbox.choices import ChoicesLike
from surefoot.blackbox.config import EGLConfig
from surefoot.blackbox.evaluation import read_evaluations
from surefoot.blackbox.history import read_history
from surefoot.blackbox.result import final_result
from surefoot.blackbox.scheduler import WARM_START, SolverTrial, Trial
from surefoot.blackbox.space import BoundsLike, Space
from surefoot.blackbox.state import OptimizerState, SearchOptions
from surefoot.runs.checkpoint import Checkpoint, read_checkpoint, write_checkpoint

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

KIND = "optimizer"
MAX_ASK_SIZE = 10_000_000
"""One `ask` returns at most this many numbers."""
_SAVED_OPTIONS = ("method", "seed", "noisy", "feasibility_tol")


class Optimizer:
    """Minimise a function that you evaluate yourself, anywhere and in any order.

    The arguments are those of `minimize`. Several threads may share one optimiser. It knows no
    budget, so for a small one choose `method="bayes"`.
    """

    def __init__(
        self,
        x0: ArrayLike | None = None,
        bounds: BoundsLike | None = None,
        seed: int = 0,
        *,
        method: str = "auto",
        integer: ArrayLike | None = (),
        log: ArrayLike | None = (),
        scale: ArrayLike | None = None,
        noisy: bool = False,
        config: EGLConfig | None = None,
        choices: ChoicesLike | None = None,
        feasibility_tol: float | None = None,
    ) -> None:
        self._space = Space(x0, bounds, integer, log, scale, choices)
        options = SearchOptions(method, seed, noisy, config, feasibility_tol)
        self._state = OptimizerState(self._space, options, replayable=True)
        self._orphans: list[Trial] = []
        """Points that were pending in a search that could not be replayed."""
        self._pending_by_point: dict[bytes, list[Trial]] = {}
        self._lock = threading.RLock()

    @property
    def pending(self) -> np.ndarray:
        """The points that were asked for and not yet told, one a row."""
        with self._lock:
            return self._space.choices.decode(self._pending_rows())

    def ask(self, n: int = 1) -> np.ndarray:
        """`n` points to evaluate, one a row. There is no need to wait for earlier ones."""
        count = n if type(n) is int and n >= 0 else whole_number("n", n, least=0)
        limit = max(MAX_ASK_SIZE // len(self._space.x0), 1)
        require(count <= limit, "n", n, f"be at most {limit:,} for this many variables", limit)
        with self._lock:
            trials = [self._index_pending(self._state.ask()) for _ in range(count)]
            return self._space.choices.decode(self._as_rows(trials))

    def tell(
        self,
        points: ArrayLike,
        values: ArrayLike,
        constraints: ArrayLike | None = None,
        equalities: ArrayLike | None = None,
    ) -> None:
        """Report the values of any of the pending points, or of points of your own.

        Args:
            points: One point, or several as rows.
            values: For each point, a number or a vector of residuals. NaN marks a failure.
            constraints: For each point, the values of your constraints, which hold at 0 and above.
            equalities: For each point, the values of those constraints that hold at 0.
        """
        rows, is_single = self._space.read_points(points)
        given = ([each] if is_single else each for each in (values, constraints, equalities))
        told = list(zip(rows, read_evaluations(len(rows), *given), strict=True))
        with self._lock:
            for x, evaluation in told:  # All are checked before any is taken.
                self._state.check_sizes(evaluation)
                if self._find_pending(x) is None:
                    self._space.check_contains(x)
            for x, evaluation in told:
                self._state.tell(self._take_trial(x), evaluation)

    def result(self) -> "OptimizeResult":
        """The best point so far; or with `noisy`, the recommended one."""
        with self._lock:
            return final_result(self._state, "so_far")

    def save(self, path: StrPath) -> None:
        """Write one safetensors file, which includes the pending points."""
        state = self._state
        with self._lock:
            arrays = state.history.to_arrays()
            arrays |= {"pending": self._pending_rows(), "best": state.best_x}
            metadata = {"kind": KIND, "asked": state.asked, "space": self._space.to_json()}
            options = {name: getattr(state.options, name) for name in _SAVED_OPTIONS}
            egl = state.options.config
            config = {"config": egl and dataclasses.asdict(egl)}
            write_checkpoint(user_path(path), Checkpoint(arrays, metadata | options | config))

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Restore a saved optimiser, by replaying its asks and tells."""
        arrays, saved = read_checkpoint(user_path(path))
        if saved.get("kind") != KIND:
            raise InputError(f"{path} is not a saved Optimizer. For a policy, use surefoot.load.")
        options = {name: saved[name] for name in _SAVED_OPTIONS if name in saved}
        if saved["config"] is not None:
            check_names(saved["config"], EGLConfig.names(), where="The saved config")
            options["config"] = EGLConfig(**saved["config"])
        optimizer = cls(**saved["space"], **options)
        state, entries = optimizer._state, partial(read_history, arrays)
        if state.replay(entries):
            while state.asked < saved["asked"]:
                state.ask()
        else:
            optimizer._orphans = [Trial(x) for x in arrays["pending"]]
        for trial in [*optimizer._orphans, *state.pending.values()]:
            optimizer._index_pending(trial)
        rank = state.feasibility.rank
        best = min((e.evaluation for e in entries() if e.x is None), key=rank, default=None)
        if best is not None and rank(best) < rank(state.best):  # Its point was not kept.
            state.tell(Trial(arrays["best"], WARM_START), best)
        return optimizer

    def __repr__(self) -> str:
        counts = f"told={self._state.nfev}, pending={len(self.pending)}"
        return f"Optimizer(method={self._state.options.method!r}, {counts})"

    def _pending_rows(self) -> np.ndarray:
        return self._as_rows([*self._orphans, *self._state.pending.values()])

    def _as_rows(self, trials: list[Trial]) -> np.ndarray:
        return np.array([trial.x for trial in trials]).reshape(len(trials), len(self._space.x0))

    def _index_pending(self, trial: Trial) -> Trial:
        self._pending_by_point.setdefault(trial.x.tobytes(), []).append(trial)
        return trial

    def _take_trial(self, x: np.ndarray) -> Trial:
        """The pending trial for `x`, or else a new one."""
        key = self._find_pending(x)
        if key is None:
            return Trial(x)
        trial = self._pending_by_point[key].pop(0)
        trial.x = x  # This is what was really evaluated.
        if not self._pending_by_point[key]:
            del self._pending_by_point[key]
        if not isinstance(trial, SolverTrial):
            self._orphans.remove(trial)
        return trial

    def _find_pending(self, x: np.ndarray) -> bytes | None:
        """The key of the pending point that `x` is, perhaps after a trip via text or float32."""
        if (key := x.tobytes()) in self._pending_by_point:
            return key
        keys = list(self._pending_by_point)
        points = np.frombuffer(b"".join(keys)).reshape(len(keys), len(x))
        distances = self._space.rounding_distance(points, x)
        return keys[distances.argmin()] if distances.min(initial=math.inf) <= 1 else None
