"""The run loop of `minimize`: asking for points while there is budget, and deciding to stop."""

import contextlib
import inspect
import math
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from surefoot.base.arguments import arguments_from_json
from surefoot.base.checks import check_total
from surefoot.base.errors import InputError, RunError
from surefoot.base.fingerprint import fingerprint
from surefoot.base.text import format_number
from surefoot.base.user_code import resolve
from surefoot.blackbox import evaluators
from surefoot.blackbox.command import Command, CommandObjective
from surefoot.blackbox.evaluation_log import (
    EvaluationLog,
    WarmStart,
    read_evaluation_log,
    read_warm_start,
)
from surefoot.blackbox.objective import (
    Evaluation,
    Function,
    Objective,
    as_constraint_list,
    read_constraint,
    to_evaluation,
)
from surefoot.blackbox.plots import read_plot_data, save_plot_data
from surefoot.blackbox.scheduler import WARM_START, SolverTrial, Trial
from surefoot.blackbox.space import Space
from surefoot.blackbox.spec import MinimizeSpec
from surefoot.blackbox.state import OptimizerState
from surefoot.blackbox.variables import named_values
from surefoot.runs.algorithm import Callback, Driver, RunContext, RunResult
from surefoot.runs.progress import Progress
from surefoot.runs.tensorboard import import_tensorboard

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

MAX_INITIAL_FAILURES = 10
"""The run stops if this many commands or exceptions fail before anything has given a value."""
_SUMMARY_KEYS = ("fun", "nfev", "success", "message", "failures", "restarts", "maxcv", "fun_error")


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
    ) -> None:
        self._context, path, space = context, context.path, Space(**spec.space)
        self._state = state = OptimizerState(
            space, spec.method, spec.seed, spec.noisy, spec.config, replayable=False
        )
        workers = spec.workers if workers is None else workers
        self._executor, self._workers = evaluators.read_workers(workers)
        self.spec = spec = spec.checked(space.dim).replace(
            **{name: getattr(state, name) for name in ("method", "seed", "noisy", "config")},
            workers=self._workers if self._executor is None else 1,
        )
        if path is None and spec.plot_evaluations:
            raise InputError("plot_evaluations is for the report, which needs out.")
        parallel = self._executor is not None or self._workers > 1
        if spec.vectorized and (parallel or spec.objective.command):
            raise InputError("vectorized is for a Python function with one worker. Leave one out.")
        if path is not None and context.resumed:
            exact = state.replay(partial(read_evaluation_log, path, len(space.x0)))
            check_total("budget", spec.budget, state.nfev)
            read_plot_data(path)  # If it is damaged, say so before the work.
            if not exact:
                points = f"{state.nfev:,} points"
                context.notify(f"The search cannot be replayed, so it starts from its {points}.")
        self._objective = self._load_objective(fun, args, constraints)
        self._warm_start = [] if warm_start is None else self._load_warm_start(warm_start)
        if path is not None and not context.resumed:
            self.spec = self._with_file_contents(spec)
        if spec.tensorboard:
            import_tensorboard()
        self._log: EvaluationLog | None = None
        self._interrupted = list(state.pending.values())
        """The trials that were being evaluated when the run last stopped."""
        self._initial_nfev = self._submitted = state.nfev
        self._reserve = min(max(spec.budget // 20, 3), 100, spec.budget // 2) if spec.noisy else 0
        """How many evaluations are held back, to estimate the value of a noisy result."""
        self._initial_failures = 0
        self._stopped_by: str | None = None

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
            vars(error)["partial_result"] = state.result("error")
            error.add_note(f"The {state.nfev:,} evaluations before this error are in {where}.")
            raise
        result = state.result(stopped_by)
        summary = {"x": result.x.tolist(), "names": self.spec.names, "stopped_by": stopped_by}
        for key, value in result.items():
            if key in _SUMMARY_KEYS:
                summary[key] = None if isinstance(value, float) and math.isnan(value) else value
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
        if point is not None and shared.constrained and not state.best.violation:
            # An average of samples may be just infeasible, so move it towards the best point.
            for fraction in (0, *np.logspace(-4, 0, 13)):
                z = point.z + fraction * (shared.best.z - point.z)
                shared.recommendation = point._replace(z=z)
                g = self._objective.constraint_values(state.recommendation)
                if g is None or np.all(g <= 0):
                    break
        x, count = state.recommendation, self._reserve
        self._reserve, self._stopped_by = 0, None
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
        batch_ended = same_batch and not (self._interrupted or state.active.queue)
        if batch_ended or not self._spend_evaluation():
            return None
        if self._interrupted:
            return self._interrupted.pop(0)
        trial = state.ask()
        if state.exhausted:
            self._stopped_by = "exhausted"
            return None
        return trial

    def _record(self, trial: Trial, evaluation: Evaluation) -> None:
        self._state.tell(trial, evaluation)
        if self._log is not None:
            self._log.append(trial, evaluation)

    def _tell(self, trial: Trial, evaluation: Evaluation) -> None:
        state = self._state
        self._record(trial, evaluation)
        if evaluation.note is not None and state.failures == state.nfev:
            self._count_initial_failure(evaluation.note)
        if self.spec.target is not None and isinstance(trial, SolverTrial):
            self._check_target()
        if self._callback is not None:
            result = state.intermediate_result()
            metrics = {"step": state.nfev, "value": evaluation.value, "best": result.fun}
            try:
                stop = self._callback(metrics, result)
            except StopIteration:
                stop = True
            if stop:
                self._stopped_by = self._stopped_by or "callback"
        if self._context.progress and time.monotonic() > self._next_progress_at:
            self._show_progress()

    def _check_target(self) -> None:
        state, target = self._state, self.spec.target
        best = state.shared.recommendation if state.noisy else state.best
        if target is not None and best and best.value <= target and not state.best.violation:
            self._stopped_by = self._stopped_by or "target"

    def _count_initial_failure(self, note: str) -> None:
        self._initial_failures += 1
        if self._initial_failures == MAX_INITIAL_FAILURES or self._state.nfev == self.spec.budget:
            path = self._context.path
            where = "" if path is None else f" They are logged in {path}."
            raise RunError(
                f"The first {self._initial_failures} evaluations all failed.{where} If only some "
                "points can work, start from one, or give NaN for the others. The last "
                f"failure:\n{note}"
            )

    def _show_progress(self) -> None:
        self._next_progress_at = time.monotonic() + 0.1
        best = float(self._state.summary()["fun"])
        self._bar.advance(self._state.nfev, f"best {format_number(best)}")

    def _open_evaluator(self, stack: contextlib.ExitStack) -> evaluators.Evaluator:
        spec, objective, count = self.spec, self._objective, min(self._workers, self.spec.budget)
        if spec.vectorized:
            batch_size = None if spec.vectorized is True else spec.vectorized
            return partial(evaluators.evaluate_batches, objective, batch_size)
        if self._executor is not None:
            return partial(evaluators.evaluate_async, objective, self._executor, count)
        if self._workers == 1:
            return partial(evaluators.evaluate_serially, objective)
        evaluate: Function = objective
        if not isinstance(objective.fun, CommandObjective):  # That starts processes of its own.
            evaluate = stack.enter_context(
                evaluators.worker_processes(objective, count, self._code)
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
        space, kept = self._state.space, []
        points, evaluations = read_warm_start(given, len(space.x0), self.spec.names)
        for x, old in zip(points, evaluations, strict=True):
            if space.contains(x):
                evaluation = to_evaluation(old, self._objective.constraint_values(x))
                self._state.check_sizes(evaluation)
                kept.append((Trial(x, WARM_START), evaluation))
        if len(points) and not kept:
            raise InputError(f"None of the warm start's {len(points):,} points is within bounds.")
        return kept

    def _load_objective(self, fun: object, args: Any, constraints: object) -> Objective:
        """Import the user's code. The arguments replace what the run recorded, or could not."""
        spec, saved, space = self.spec, self.spec.objective, self._state.space
        fun = (saved.command or saved.name) if fun is None else fun
        if args is None and saved.args is not None:
            args = arguments_from_json(saved.args).get("args")
        constraints = saved.constraints if constraints is None else constraints
        for name, value in {"fun": fun, "args": args, "constraints": constraints}.items():
            if value is None and self._context.resumed:
                raise InputError(
                    f"This run could not save or name its {name}, so pass that again: "
                    f"surefoot.resume(path, {name}=...)."
                )
        constraints = as_constraint_list(constraints)
        self._code = [fun, *constraints]
        if isinstance(fun, Command):
            assert self._context.path is not None
            function = CommandObjective(fun, spec.names or [], space.integer, self._context.path)
            self._context.resources.callback(function.runner.close)
        elif not callable(function := resolve(fun)):
            raise InputError(f"fun={fun!r:.200} must be a function of a point, or file.py:name.")
        bind = partial(_with_keywords, [] if spec.vectorized else spec.names or [], space.integer)
        return Objective(
            fun=bind(function),
            args=tuple(args) if isinstance(args, tuple | list) else (args,),
            constraints=[bind(read_constraint(resolve(each))) for each in constraints],
            catch_errors=spec.on_error == "fail" and not isinstance(fun, Command),
        )


def _with_keywords(names: list[str], integer: np.ndarray, fun: Function) -> Function:
    """A function whose parameters are the variables' names gets them as keywords."""
    if names and inspect.isfunction(fun) and set(names) <= inspect.signature(fun).parameters.keys():
        return lambda x: fun(**named_values(names, x, integer))
    return fun
