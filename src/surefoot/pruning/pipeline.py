"""One run, top to bottom: the uniform baseline, the search, the repair, then fine-tuning."""

import dataclasses
import hashlib
import time
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from surefoot.base.errors import RunError
from surefoot.pruning.distillation import Distiller
from surefoot.pruning.evaluate import TIMING_SECONDS, Candidate, Evaluator
from surefoot.pruning.result import Pruned, rebuild, saved_weights, weight_arrays
from surefoot.pruning.search.search import WidthSearch, uniform_ratios
from surefoot.pruning.setup import set_up
from surefoot.pruning.spec import Job, PruneSpec
from surefoot.pruning.structure.layers import copy_model
from surefoot.pruning.structure.verify import check_masked_equivalence
from surefoot.pruning.summary import ModelMetrics, Report
from surefoot.runs.algorithm import Algorithm, Ending, Plan, RunContext, RunResult
from surefoot.runs.checkpoint import Checkpoint, write_checkpoint
from surefoot.runs.folder import PRUNED
from surefoot.runs.metrics import Metrics

CURVE_FRACTION = 0.15
"""The largest fraction of the time that the other sizes on the curve may take."""
FINISHED = "finished"


class State(NamedTuple):
    """Where the run stands. The search and the model in fine-tuning are changed in place."""

    steps: int
    search_seconds: float
    finetune_seconds: float


class Pipeline(Algorithm[State]):
    """A step is one of the search until its time is up, and then one of fine-tuning."""

    spec: PruneSpec

    def __init__(self, spec: PruneSpec, run: RunContext, job: Job) -> None:
        self.spec, self._run, self._job, self._config = spec, run, job, job.config
        setup = set_up(job)
        self._context, self._notes = setup.context, setup.notes
        self._finetune_batches = setup.finetune_batches
        self._held_out_digest = hashlib.sha1(b"".join(setup.held_out.digests())).hexdigest()
        self._evaluator = Evaluator(setup.context, setup.held_out)
        self._scales = self._curve_scales()
        self._search = WidthSearch(setup.context, self._scales, job.seed)
        self._distiller: Distiller | None = None
        self._earlier_seconds = 0.0
        run.notify(
            f"Groups of channels to prune: {len(setup.context.groups)}. Layers left alone: "
            f"{len(setup.context.skipped)}. Building the uniform baseline."
        )
        self._uniform = self._repair(self._context.budget.fit(uniform_ratios(self._context)))
        self._set_search_limit(0.0 if self._search.finished else self._seconds_for_search())

    def _set_search_limit(self, seconds: float) -> None:
        self._search_limit = seconds
        self.plan = Plan(
            config=self._config,
            total=self._search_limit + self._config.finetune_seconds,
            unit="seconds",
            finished=FINISHED,
            displayed={"best_loss": "best loss", "finetune_loss": "fine-tuning loss"},
        )

    def init(self, seed: int) -> State:
        return self._skip_finished_search(State(0, 0.0, 0.0))

    def step(self, state: State, progress: float) -> tuple[State, Metrics]:
        if state.search_seconds < self._search_limit:
            started = time.monotonic()
            metrics = self._search.step(state.search_seconds / self._search_limit)
            spent = _advance(state.search_seconds, started, self._search_limit)
            state = self._skip_finished_search(state._replace(search_seconds=spent))
        else:
            distiller, limit = self._distiller or self._distil({}), self._config.finetune_seconds
            started, batch = time.monotonic(), next(self._finetune_batches)
            metrics = {"finetune_loss": distiller.step(batch, state.finetune_seconds / limit)}
            state = state._replace(
                finetune_seconds=_advance(state.finetune_seconds, started, limit)
            )
        return state._replace(steps=state.steps + 1), {"step": state.steps + 1} | metrics

    def save(self, state: State) -> Checkpoint:
        weights = {} if self._distiller is None else self._distiller.student.state_dict()
        metadata = {
            "allowed": self._search_limit,
            "search": state.search_seconds,
            "fine-tuning": state.finetune_seconds,
            "held_out": self._held_out_digest,
        }
        return self._search.to_checkpoint() | Checkpoint(weight_arrays(weights), metadata)

    def restore(self, saved: Checkpoint) -> State:
        metadata, weights = saved.metadata, saved_weights(saved)
        if "trials" in metadata:
            self._search.restore(saved)
        if metadata.get("held_out", self._held_out_digest) != self._held_out_digest:
            self._notes.append(
                "The samples changed since the run began, so it may have seen those held out."
            )
        if metadata["allowed"] is not None:
            self._set_search_limit(metadata["allowed"])
        self._earlier_seconds = metadata.get("seconds", 0.0)
        state = State(metadata["steps"], metadata["search"], finetune_seconds=0.0)
        if weights:  # They are of no use if other widths won last time.
            shapes = {name: x.shape for name, x in self._chosen.model.state_dict().items()}
            if all(shapes.get(name) == x.shape for name, x in weights.items()):
                self._distil(weights)
                state = state._replace(finetune_seconds=metadata["fine-tuning"])
        return self._skip_finished_search(state)

    def counters(self, state: State) -> dict[str, float]:
        return {"steps": state.steps, "seconds": state.search_seconds + state.finetune_seconds}

    def model(self, state: State) -> nn.Module | None:
        """The network in fine-tuning; None during the search."""
        return None if self._distiller is None else self._distiller.student

    def result(self, state: State, ending: Ending) -> RunResult[Pruned]:
        """The best so far. A run that stopped early can be resumed, and its result is replaced."""
        if ending.stopped_by != FINISHED:
            self._notes.append(f"The run was stopped early, by {ending.stopped_by}.")
        result = self._result()
        if self._run.path is not None:
            about = Checkpoint({}, {"stopped_by": ending.stopped_by})
            write_checkpoint(self._run.path / PRUNED, result._to_checkpoint() | about)
        return RunResult(result, result.report.to_json())

    def _skip_finished_search(self, state: State) -> State:
        nothing_to_prune = (self._uniform.widths == self._context.budget.sizes).all()
        if self._search.finished or nothing_to_prune:
            return state._replace(search_seconds=self._search_limit)
        return state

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
        return time.monotonic() - self._run.began

    def _seconds_for_search(self) -> float:
        total = self._config.seconds
        curve_seconds = min(CURVE_FRACTION * total, 0.3 * self._repair_seconds * len(self._scales))
        reserved = 1.15 * self._repair_seconds + curve_seconds + 2 * TIMING_SECONDS
        return max(0.98 * total - self._elapsed() - reserved, 0.0)

    @cached_property
    def _chosen(self) -> Candidate:
        """The search's best, unless the baseline does better on the held-out samples."""
        uniform = self._uniform
        if not (self._search_limit or self._search.finished):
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

    @cached_property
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

    def _distil(self, weights: Mapping[str, Tensor]) -> Distiller:
        """Start fine-tuning, from the chosen model or from `weights`."""
        student = copy_model(self._chosen.model)
        student.load_state_dict(weights, strict=False)
        _ = self._curve  # It has to fit in `seconds`, so it comes first.
        self._distiller = Distiller(student, self._context.dense, self._context.task, self._config)
        return self._distiller

    def _finetuned(self) -> Candidate:
        if self._distiller is None:
            return self._chosen
        tuned = self._evaluator.evaluate(self._chosen.widths, self._distiller.student)
        if tuned.is_as_good_as(self._chosen):
            return tuned
        self._notes.append(
            f"Fine-tuning scored {tuned.accuracy:.4f}, and was undone. "
            "Try more finetune_seconds, or a lower learning_rate."
        )
        return self._chosen

    def _result(self) -> Pruned:
        uniform, repaired, curve, pruned = (
            self._uniform,
            self._chosen,
            self._curve,
            self._finetuned(),
        )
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


def _advance(spent: float, started: float, limit: float) -> float:
    """The seconds spent after a step that began at `started`; `limit` if no other step fits."""
    duration = time.monotonic() - started
    return spent + duration if spent + 1.5 * duration < limit else limit
