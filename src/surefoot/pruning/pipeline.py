"""One run, top to bottom: the uniform baseline, the search, the repair, then fine-tuning."""

import dataclasses
import hashlib
import time
from collections.abc import Callable

import numpy as np

from surefoot.base.errors import RunError
from surefoot.base.text import format_number
from surefoot.pruning.distillation import Distiller
from surefoot.pruning.evaluate import TIMING_SECONDS, Candidate, Evaluator
from surefoot.pruning.job import Job
from surefoot.pruning.result import Pruned, rebuild, saved_weights, weight_arrays
from surefoot.pruning.search.search import WidthSearch, uniform_ratios
from surefoot.pruning.setup import Setup
from surefoot.pruning.structure.layers import copy_model
from surefoot.pruning.structure.verify import check_masked_equivalence
from surefoot.pruning.summary import ModelMetrics, Report
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.metrics import Metrics
from surefoot.runs.progress import Progress
from surefoot.runs.recorder import Recorder, saving

CURVE_FRACTION = 0.15
"""The largest fraction of the time that the other sizes on the curve may take."""
INITIAL_CHECKPOINT = Checkpoint(
    arrays={}, metadata={"steps": 0, "allowed": None, "search": 0.0, "fine-tuning": 0.0}
)
"""The steps logged, the seconds allowed for the search, and the seconds spent on each stage."""
_STATUS_METRICS = ("best_loss", "masked_loss", "finetune_loss")


class Pipeline:
    def __init__(self, job: Job, setup: Setup, start_time: float, saved: Checkpoint) -> None:
        self._job = job
        self._config = job.config
        self._start_time = start_time
        self._context = setup.context
        self._finetune_batches = setup.finetune_batches
        self._notes = setup.notes
        self._evaluator = Evaluator(setup.context, setup.held_out)
        self._scales = self._curve_scales()
        self._search = WidthSearch(setup.context, self._scales, job.seed)
        if "trials" in saved.metadata:
            self._search.restore(saved)
        self._state = {name: saved.metadata[name] for name in INITIAL_CHECKPOINT.metadata}
        digest = hashlib.sha1(b"".join(setup.held_out.digests())).hexdigest()
        self._state["held_out"] = saved.metadata.get("held_out", digest)
        if self._state["held_out"] != digest:
            self._notes.append(
                "The samples changed since the run began, so it may have seen those held out."
            )
        self._earlier_seconds = saved.metadata.get("seconds", 0.0)
        self._saved_weights = saved_weights(saved)
        self._distiller: Distiller | None = None

    def run(self, recorder: Recorder | None, progress: bool) -> Pruned:
        """Run every stage. However it ends, a checkpoint is saved."""
        self._recorder = recorder
        self._show_progress = progress
        with saving(recorder, self._checkpoint) as interrupts:
            self._interrupts = interrupts
            return self._run()

    def _run(self) -> Pruned:
        budget = self._context.budget
        with self._interrupts.allowed():
            uniform = self._repair(budget.fit(uniform_ratios(self._context)))
        if self._state["allowed"] is None:
            self._state["allowed"] = self._seconds_for_search()
        if (uniform.widths < budget.sizes).any():
            self._spend("search", self._state["allowed"], self._search_step)
        with self._interrupts.allowed():
            repaired = self._choose(uniform)
            curve = self._curve()
        pruned = self._finetune(repaired) if self._config.finetune_seconds else repaired
        with self._interrupts.allowed():
            return self._result(uniform, repaired, pruned, curve)

    def _repair(self, widths: np.ndarray) -> Candidate:
        """Verify `widths`, and evaluate them after a full repair."""
        context = self._context
        kept = context.keep_indices(widths)
        if reason := check_masked_equivalence(context.dense, kept, context.working_copy.run):
            raise RunError(
                f"The groups can each be pruned alone, but not together: {reason}. "
                "Raise min_ratio, or ignore the layers concerned."
            )
        context.calibrate(full=True)  # This happens only once, so it is not timed.
        start = time.monotonic()
        candidate = self._evaluator.evaluate(widths, context.prune_and_repair(widths, full=True))
        self._repair_seconds = time.monotonic() - start
        return candidate

    def _elapsed(self) -> float:
        return time.monotonic() - self._start_time

    def _seconds_for_search(self) -> float:
        total = self._config.seconds
        curve_seconds = min(CURVE_FRACTION * total, 0.3 * self._repair_seconds * len(self._scales))
        reserved = 1.15 * self._repair_seconds + curve_seconds + 2 * TIMING_SECONDS
        return max(0.98 * total - self._elapsed() - reserved, 0.0)

    def _search_step(self, progress: float) -> Metrics | None:
        return None if self._search.finished else self._search.step(progress)

    def _choose(self, uniform: Candidate) -> Candidate:
        """The search's best, unless the baseline does better on the held-out samples."""
        if not (self._state["allowed"] or self._search.finished):
            self._notes.append("No time was left to search, so widths are uniform. Raise seconds.")
            return uniform
        no_trials = not (self._search.trials or self._search.finished)
        if no_trials and (uniform.widths < self._context.budget.sizes).any():
            self._notes.append("Time ran out before the search ranked any widths. Raise seconds.")
        widths = self._search.widths()
        if np.array_equal(widths, uniform.widths):
            return uniform
        best = self._repair(widths)
        if best.is_as_good_as(uniform):
            return best
        self._notes.append(f"The search's best scored {best.accuracy:.4f}, so uniform was kept.")
        return uniform

    def _curve_scales(self) -> list[float]:
        """Sizes between the smallest model and the dense one, as multiples of the budget."""
        budget = self._context.budget
        smallest, dense = float(budget.usage(budget.min_widths)), float(budget.usage(budget.sizes))
        low = max(smallest, min(0.5, dense / 2))
        high = min(0.9 * dense, 3)
        return np.linspace(low, max(high, low), self._config.curve).tolist()

    def _curve(self) -> list[ModelMetrics]:
        """Evaluate as many of the other sizes as time allows."""
        points = []
        point_seconds = 0.25 * self._repair_seconds
        remaining = self._config.seconds - TIMING_SECONDS - self._elapsed()
        for scale in self._scales:
            remaining -= point_seconds
            if remaining < 0:
                break
            start = time.monotonic()
            widths = self._search.widths(scale)
            model = self._context.prune_and_repair(widths, full=False)
            points.append(self._evaluator.metrics(self._evaluator.evaluate(widths, model)))
            point_seconds = time.monotonic() - start
        return points

    def _finetune(self, repaired: Candidate) -> Candidate:
        model = copy_model(repaired.model)
        shapes = {name: x.shape for name, x in model.state_dict().items()}
        if all(shapes.get(name) == x.shape for name, x in self._saved_weights.items()):
            model.load_state_dict(self._saved_weights, strict=False)
        else:  # Other widths won before the run was resumed.
            self._state["fine-tuning"] = 0.0
        distiller = Distiller(model, self._context.dense, self._context.task, self._config)
        self._distiller = distiller

        def step(progress: float) -> Metrics:
            return {"finetune_loss": distiller.step(next(self._finetune_batches), progress)}

        self._spend("fine-tuning", self._config.finetune_seconds, step)
        tuned = self._evaluator.evaluate(repaired.widths, model)
        if tuned.is_as_good_as(repaired):
            return tuned
        self._notes.append(
            f"Fine-tuning scored {tuned.accuracy:.4f}, and was undone. "
            "Try more finetune_seconds, or a lower learning_rate."
        )
        return repaired

    def _spend(self, stage: str, seconds: float, step: Callable[[float], Metrics | None]) -> None:
        """Take steps until the stage's time is up, or a step returns None."""
        state, recorder = self._state, self._recorder
        step_seconds = 0.0
        total = max(round(seconds), 1)
        bar = Progress(stage, int(state[stage]), total, shown=self._show_progress, unit="seconds")
        with bar:
            while state[stage] + step_seconds / 2 < seconds:
                start = time.monotonic()
                with self._interrupts.allowed():
                    metrics = step(state[stage] / seconds)
                if metrics is None:
                    return
                state["steps"] += 1
                if recorder is not None:
                    recorder.log({"step": state["steps"]} | metrics)
                    if recorder.checkpoint_due:
                        recorder.save(self._checkpoint())
                step_seconds = time.monotonic() - start
                state[stage] += step_seconds
                name = next(name for name in _STATUS_METRICS if name in metrics)
                status = f"{name.replace('_', ' ')} {format_number(metrics[name])}"
                bar.advance(int(state[stage]), status)
            state[stage] = seconds

    def _checkpoint(self) -> Checkpoint:
        search = self._search.to_checkpoint()
        student = None if self._distiller is None else self._distiller.student
        weights = self._saved_weights if student is None else student.state_dict()
        return Checkpoint(search.arrays | weight_arrays(weights), search.metadata | self._state)

    def _result(
        self, uniform: Candidate, repaired: Candidate, pruned: Candidate, curve: list[ModelMetrics]
    ) -> Pruned:
        context, evaluator = self._context, self._evaluator
        candidates = (evaluator.evaluate(context.budget.sizes, context.dense), uniform, pruned)
        latencies = evaluator.latencies([candidate.model for candidate in candidates])
        dense, baseline, final = map(evaluator.metrics, candidates, latencies)
        max_params, max_macs = context.budget.limits
        if final.params > max_params or final.macs > max_macs:
            raise RunError(
                f"The pruned model has {final.params:,} parameters and {final.macs:,} MACs, which "
                "is over the budget: its cost depends on its widths in an unexpected way."
            )
        widths = np.column_stack([candidate.widths for candidate in candidates]).tolist()
        report = Report(
            metric=context.task.metric,
            held_out=evaluator.held_out.size,
            dense=dense,
            uniform=baseline,
            repaired=dataclasses.replace(final, accuracy=repaired.accuracy),
            pruned=final,
            widths={group.name: row for group, row in zip(context.groups, widths, strict=True)},
            left_alone=context.skipped,
            curve=curve,
            notes=self._notes,
            seconds=round(self._earlier_seconds + self._elapsed(), 1),
        )
        kept = context.keep_indices(pruned.widths)
        model = rebuild(self._job.model, kept, pruned.model.state_dict(), "the result")
        return Pruned(model, report, kept, context.task, context.working_copy.example.inputs)
