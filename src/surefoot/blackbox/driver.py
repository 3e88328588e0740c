"""The run loop of `minimize`: asking for points while there is budget, and deciding to stop."""

import contextlib
import math
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from surefoot.base.checks import check_total
from surefoot.base.console import warn
from surefoot.base.errors import InputError, RunError
from surefoot.base.fingerprint import fingerprint
from surefoot.base.text import format_count, format_number
from surefoot.blackbox import evaluators
from surefoot.blackbox.command import Command, CommandObjective
from surefoot.blackbox.evaluation import Evaluation
from surefoot.blackbox.evaluation_log import (
    EvaluationLog,
    WarmStart,
    read_evaluation_log,
    read_warm_start,
)
from surefoot.blackbox.loading import load_objective
from surefoot.blackbox.objective import Function
from surefoot.blackbox.outputs import UnusableOutputError
from surefoot.blackbox.plots import read_plot_data, save_plot_data
from surefoot.blackbox.result import final_result, intermediate_result
from surefoot.blackbox.scheduler import WARM_START, SolverTrial, Trial
from surefoot.blackbox.solvers.auto import is_small_budget
from surefoot.blackbox.space import Space
from surefoot.blackbox.spec import MinimizeSpec
from surefoot.blackbox.state import NEURAL_METHODS, OptimizerState
from surefoot.runs.algorithm import Callback, Driver, RunContext, RunResult
from surefoot.runs.progress import Progress
from surefoot.runs.tensorboard import import_tensorboard
from surefoot.workers.ray import connect_to_ray

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

MAX_INITIAL_FAILURES = 10
"""The run stops if this many commands or exceptions fail before any new one has given a value."""
FAILURES_BEFORE_CHECK = 20
"""After this many in a row, the best point is evaluated again. If that fails too, the run stops."""
_SUMMARY_KEYS = (
    "fun", "nfev", "success", "message", "method", "failures", "restarts", "maxcv", "fun_error",
    "outputs", "stderr",
)  # fmt: skip


class Minimization(Driver):
    """A search is resumed by replaying its log, so no logged evaluation is repeated."""

    spec: MinimizeSpec

    def __init__(
        self,
        spec: MinimizeSpec,
        context: RunContext,
        *,
        fun: Function | str | Command | None = None,
        args: tuple[object, ...] | None = None,
        constraints: object = None,
        workers: evaluators.Workers | None = None,
        warm_start: WarmStart | None = None,
        ray: str | None = None,
    ) -> None:
        self._context, path, space = context, context.path, Space(**spec.space)
        spec = spec.checked(space.dim)
        options = spec.options.checked(space)
        if not context.resumed and options.method == "auto":
            is_small = is_small_budget(space, spec.budget, noisy=options.noisy)
            options = options._replace(initial_method="bayes" if is_small else None)
        self._state = state = OptimizerState(space, options, replayable=False)
        workers = spec.workers if workers is None else workers
        self._executor, self._workers = evaluators.read_workers(workers)
        self.spec = spec = spec.replace(
            **options._asdict(), workers=self._workers if self._executor is None else 1
        )
        tolerance = options.feasibility_tol
        self.spec = spec = spec.resolving(
            feasibility_tol="0, and up to 1e-06 for equalities" if tolerance is None else tolerance,
            on_error="fail" if spec.objective.command else spec.on_error,
        )
        self._ray = ray
        self._check_settings()
        if path is not None and context.resumed:
            exact = state.replay(partial(read_evaluation_log, path, space))
            check_total("budget", spec.budget, state.nfev)
            read_plot_data(path)  # If it is damaged, say so before the work.
            if not exact:
                points = f"{state.nfev:,} points"
                context.notify(f"The search cannot be replayed, so it starts from its {points}.")
        self._objective, self._code = load_objective(spec, space, context, fun, args, constraints)
        if ray is not None:
            cpus = context.resources.enter_context(connect_to_ray(ray))
            self._workers = self._workers if self._workers > 1 else max(cpus, 1)
            context.notify(f"Evaluating on {format_count(self._workers, 'Ray actor')}.")
        self._warm_start = [] if warm_start is None else self._load_warm_start(warm_start)
        if path is not None and not context.resumed:
            self.spec = self._with_file_contents(spec)
        if spec.tensorboard:
            import_tensorboard()
        self._log: EvaluationLog | None = None
        self._queued: list[Trial] = list(state.pending.values())
        """Trials that come before any new one: those in progress when the run last stopped."""
        self._initial_nfev = self._submitted = state.nfev
        self._reserve = min(max(spec.budget // 20, 3), 100, spec.budget // 2) if spec.noisy else 0
        """How many evaluations are held back, to estimate the value of a noisy result."""
        self._initial_failures = state.failures
        self._failures_in_a_row, self._failures_to_check = 0, FAILURES_BEFORE_CHECK
        self._check: Trial | None = None
        self._stopped_by: str | None = None
        self._was_aborted = False
        """Whether a callback raised `StopIteration`, which SciPy counts as a failure."""

    def _check_settings(self) -> None:
        spec, space = self.spec, self._state.space
        if self._context.path is None and spec.plot_evaluations:
            raise InputError("plot_evaluations is for the report, which needs out.")
        parallel = self._executor is not None or self._workers > 1 or self._ray is not None
        if spec.vectorized and (parallel or spec.objective.command):
            raise InputError("vectorized is for a Python function with one worker. Leave one out.")
        if self._ray is not None and self._executor is not None:
            raise InputError("ray and an executor each say where to evaluate. Give only one.")
        if spec.tol is not None and (spec.noisy or spec.method in NEURAL_METHODS):
            warnings.warn("tol has no effect with noisy, egl or igl.", stacklevel=2)
        if len(space.huge) and space.scale is None:
            name = spec.names[space.huge[0]] if spec.names else f"variable {space.huge[0]}"
            self._context.notify(
                f"The bounds of {name} are huge, so its scale is taken from its start."
            )

    def open_logs(self, folder: Path) -> None:
        self._log = EvaluationLog(folder, self._state, self.spec, self._context.resources)

    def run(self, callback: Callback | None) -> RunResult["OptimizeResult"]:
        state, path, self._callback = self._state, self._context.path, callback
        try:
            with contextlib.ExitStack() as stack:
                if self._log is not None:
                    stack.callback(self._log.flush)
                for trial, evaluation in self._warm_start:
                    self._record(trial, evaluation)
                evaluator = self._open_evaluator(stack)
                stopped_by = self._search(evaluator)
                if path is not None:
                    save_plot_data(path, state, self.spec.plot_evaluations, evaluator)
        except (Exception, KeyboardInterrupt) as error:
            where = f"{path}, and can be resumed" if path else "its attribute partial_result"
            vars(error)["partial_result"] = final_result(state, "error")
            error.add_note(f"The {state.nfev:,} evaluations before this error are in {where}.")
            raise
        result = final_result(state, stopped_by)
        if self._was_aborted:
            result.update(success=False, status=99)
        summary = {"x": result.x.tolist(), "names": self.spec.names, "stopped_by": stopped_by}
        summary |= {key: _to_json(result[key]) for key in _SUMMARY_KEYS if key in result}
        return RunResult(result, summary | {"seconds": time.monotonic() - self._context.began})

    def _search(self, evaluator: evaluators.Evaluator) -> str:
        """Returns the reason for stopping."""
        spec, shown = self.spec, self._context.progress
        self._started_at = self._next_progress_at = time.monotonic()
        self._bar = Progress(
            spec.label, self._state.nfev, spec.budget, shown=shown, unit="evaluations"
        )
        self._check_target()
        with self._bar:
            evaluator(self._ask, self._tell)
            stopped_by = self._stopped_by or "budget"
            if self._reserve and stopped_by != "callback":
                self._reevaluate(evaluator)
            self._show_progress()
        return stopped_by

    def _reevaluate(self, evaluator: evaluators.Evaluator) -> None:
        """Estimate a noisy result's value from new evaluations, which had no part in its choice."""
        state, shared, point = self._state, self._state.shared, self._state.shared.recommendation
        count, self._reserve, self._stopped_by = self._reserve, 0, None
        if point is not None and self._objective.constraints and shared.has_equalities:
            shared.recommendation = point._replace(z=self._objective.nearest_feasible(point.z))
        elif point is not None and shared.constrained and state.is_feasible:
            # An average of samples may be just infeasible, so move it towards the best point.
            on_outputs, best = bool(self.spec.objective.comparisons), shared.best
            fractions = (
                np.logspace(0, -2, min(count // 2, 5)) if on_outputs else np.logspace(0, -4, 13)
            )
            for fraction in (0, *fractions[::-1]):
                shared.recommendation = point._replace(z=point.z + fraction * (best.z - point.z))
                if on_outputs:
                    self._evaluate_recommendation(evaluator, 1)
                    count -= 1
                    is_feasible = not state.feasibility.violation(state.estimate())
                else:
                    g, h = self._objective.constraint_values(state.recommendation)
                    is_feasible = bool(
                        np.all(np.append(g, np.abs(h)) <= (self.spec.feasibility_tol or 0))
                    )
                if is_feasible:
                    break
        self._evaluate_recommendation(evaluator, count)

    def _evaluate_recommendation(self, evaluator: evaluators.Evaluator, count: int) -> None:
        x = self._state.recommendation
        trials = (Trial(x) for _ in range(count) if self._spend_evaluation())
        evaluator(lambda _: next(trials, None), self._tell)

    def _spend_evaluation(self) -> bool:
        """Count one more evaluation against the budget, or return False if the run must stop."""
        if self.spec.max_seconds and not self._stopped_by:
            seconds = time.monotonic() - self._started_at
            if self._reserve:  # Leave 5% of the time, and enough for 4 evaluations a worker.
                evaluations = max(self._submitted - self._initial_nfev, 1)
                seconds *= (1 + min(4 * self._workers / evaluations, 1)) / 0.95
            if seconds >= self.spec.max_seconds:
                self._stopped_by = "max_seconds"
        if self._stopped_by or self._submitted >= self.spec.budget - self._reserve:
            return False
        self._submitted += 1
        return True

    def _ask(self, same_batch: bool) -> Trial | None:
        state = self._state
        batch_ended = same_batch and not (self._queued or state.active.queue)
        if batch_ended or not self._spend_evaluation():
            return None
        if self._queued:
            return self._queued.pop(0)
        trial = state.ask()
        if state.exhausted or state.shared.converged:
            self._stopped_by = "tol" if state.shared.converged else "exhausted"
            return None
        return trial

    def _record(self, trial: Trial, evaluation: Evaluation) -> None:
        self._state.tell(trial, evaluation)
        if self._log is not None:
            self._log.append(trial, evaluation)

    def _tell(self, trial: Trial, evaluation: Evaluation) -> None:
        state = self._state
        self._record(trial, evaluation)
        if evaluation.value == math.inf and evaluation.note is not None:
            self._count_failure(trial, evaluation.note)
        elif evaluation.value < math.inf:
            self._failures_in_a_row = 0
        if self.spec.target is not None and isinstance(trial, SolverTrial):
            self._check_target()
        if self._callback is not None:
            result = intermediate_result(state)
            metrics = {"step": state.nfev, "value": evaluation.value, "best": result.fun}
            try:
                stop = self._callback(metrics, result)
            except StopIteration:
                stop = self._was_aborted = True
            if stop:
                self._stopped_by = self._stopped_by or "callback"
        if self._context.progress and time.monotonic() > self._next_progress_at:
            self._show_progress()

    def _check_target(self) -> None:
        state, target = self._state, self.spec.target
        if target is not None and (self.spec.objective.output or "").strip().startswith("-"):
            target = -target
        best = state.shared.recommendation if state.noisy else state.best
        if target is not None and best and best.value <= target and state.is_feasible:
            self._stopped_by = self._stopped_by or "target"

    def _count_failure(self, trial: Trial, note: str) -> None:
        state, path = self._state, self._context.path
        where = "" if path is None else f" They are logged in {path}."
        self._failures_in_a_row += 1
        if trial is self._check:
            raise RunError(
                f"{self._failures_in_a_row} evaluations in a row failed, the last at a point that "
                f"worked before.{where} Mend the cause, and resume. The last failure:\n{note}"
            )
        if self._failures_in_a_row == self._failures_to_check and state.best.value < math.inf:
            self._failures_to_check *= 2
            self._check = Trial(state.best_x)
            self._queued.append(self._check)
        count = state.nfev - self._initial_nfev
        if state.failures - self._initial_failures < count:
            return
        is_last = state.nfev == self.spec.budget and (count >= 3 or state.best.value == math.inf)
        if count == MAX_INITIAL_FAILURES or is_last:
            new = "new " if self._initial_nfev else ""
            raise RunError(
                f"The first {count} {new}evaluations all failed.{where} If only some points can "
                f"work, start from one, or give NaN for the others. The last failure:\n{note}"
            )

    def _show_progress(self) -> None:
        self._next_progress_at = time.monotonic() + 0.1
        best = self._state.estimate().value
        self._bar.advance(self._state.nfev, f"best {format_number(best)}")

    def _open_evaluator(self, stack: contextlib.ExitStack) -> evaluators.Evaluator:
        spec, objective, count = self.spec, self._objective, min(self._workers, self.spec.budget)
        if spec.vectorized:
            batch_size = None if spec.vectorized is True else spec.vectorized
            return partial(evaluators.evaluate_batches, objective, batch_size)
        if self._executor is not None:
            return partial(evaluators.evaluate_async, objective, self._executor, count)
        on_ray = self._ray is not None
        if self._workers == 1 and not on_ray:
            return partial(evaluators.evaluate_serially, objective)
        evaluate: Function = objective
        if on_ray or not isinstance(objective.fun, CommandObjective):  # That starts its own.
            evaluate = stack.enter_context(
                evaluators.worker_processes(objective, count, self._code, on_ray=on_ray)
            )
        threads = ThreadPoolExecutor(count)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        return partial(evaluators.evaluate_async, evaluate, threads, count)

    def _with_file_contents(self, spec: MinimizeSpec) -> MinimizeSpec:
        """Searches from other warm starts, or with other templates, are not seeds of one."""
        fun = self._objective.fun
        templates = fun.templates if isinstance(fun, CommandObjective) else {}
        points = np.array([[*trial.x, known.value] for trial, known in self._warm_start])
        if not (templates or self._warm_start):
            return spec
        return spec.replace(fingerprint=fingerprint(spec.fingerprint, templates, points))

    def _load_warm_start(self, given: WarmStart) -> list[tuple[Trial, Evaluation]]:
        """The points within the bounds. The constraints may be new, so they are evaluated again."""
        space, objective, kept = self._state.space, self._objective, []
        points, returned = read_warm_start(given, space, self.spec.names)
        for x, old in zip(points, returned, strict=True):
            if space.contains(x):
                try:
                    evaluation = objective.read(x, old, objective.constraint_values(x))
                except UnusableOutputError:
                    if not (isinstance(old, Evaluation) and old.value == math.inf):
                        raise
                    evaluation = old
                self._state.check_sizes(evaluation)
                kept.append((Trial(x, WARM_START), evaluation))
        if len(points) and not kept:
            raise InputError(f"None of the warm start's {len(points):,} points is within bounds.")
        if outside := len(points) - len(kept):
            warn(f"The warm start has {format_count(outside, 'point')} out of bounds, left out.")
        return kept


def _to_json(value: Any) -> Any:
    """JSON has neither arrays nor numbers that are not finite."""
    if isinstance(value, np.ndarray):
        return [_to_json(each) for each in value.tolist()]
    return None if isinstance(value, float) and not math.isfinite(value) else value
