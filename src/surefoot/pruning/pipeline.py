"""One run, top to bottom: the uniform baseline, the search, the repair, then fine-tuning."""

import dataclasses
import hashlib
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.base.console import warn
from surefoot.base.errors import RunError
from surefoot.pruning.budget import model_stats
from surefoot.pruning.context import PruningContext
from surefoot.pruning.distillation import Distiller
from surefoot.pruning.layers import copy_model
from surefoot.pruning.result import Pruned, rebuild, saved_weights, weight_arrays
from surefoot.pruning.search import WidthSearch
from surefoot.pruning.spec import PruneSpec
from surefoot.pruning.structure import check_masked_equivalence
from surefoot.pruning.summary import ModelMetrics, Report
from surefoot.runs.algorithm import Algorithm, Ending, Plan, RunContext, RunResult
from surefoot.runs.checkpoint import Checkpoint, write_checkpoint
from surefoot.runs.folder import PRUNED
from surefoot.runs.metrics import Metrics

CURVE_FRACTION = 0.15
"""The largest fraction of the time that the other sizes on the curve may take."""
TIMING_SECONDS = 1.0
FINISHED = "finished"
_DISPLAYED = {"masked_loss": "masked loss", "best_loss": "best", "finetune_loss": "fine-tuning"}


class State(NamedTuple):
    """Where the run stands. The search and the model in fine-tuning are changed in place."""

    steps: int
    search_seconds: float
    finetune_seconds: float
    search: Checkpoint
    """The search as it was after this step, so that a dropped step is not saved with it."""


class Candidate(NamedTuple):
    widths: np.ndarray
    model: nn.Module
    accuracy: float
    loss: float

    def is_as_good_as(self, other: "Candidate") -> bool:
        """Accuracy decides, and the loss breaks a tie."""
        return (self.accuracy, -self.loss) >= (other.accuracy, -other.loss) and self.loss < np.inf


class Pipeline(Algorithm[State]):
    """A step is one of the search until its time is up, and then one of fine-tuning."""

    def __init__(self, spec: PruneSpec, run: RunContext, context: PruningContext) -> None:
        self.spec, self._run, self._context = spec, run, context
        self._config, self._notes = spec.config, context.notes
        self._held_out_digest = hashlib.sha1(b"".join(context.held_out.digests())).hexdigest()
        self._search = WidthSearch(context)
        self._distiller: Distiller | None = None
        run.notify(
            f"Groups of channels to prune: {len(context.groups)}. Layers left alone: "
            f"{len(context.skipped)}. Building the uniform baseline."
        )
        self._uniform = self._repair(self._search.uniform_widths)
        earlier = run.saved.metadata if run.saved else {}
        self._earlier_seconds = earlier.get("seconds", 0.0)
        allowed = earlier.get("allowed")
        self._search_limit = self._seconds_for_search() if allowed is None else allowed
        total = self._search_limit + self._config.finetune_seconds
        self.plan = Plan(
            config=spec.config, total=total, unit="seconds", finished=FINISHED, displayed=_DISPLAYED
        )

    def init(self, seed: int) -> State:
        search = self._search.to_checkpoint()
        return State(steps=0, search_seconds=0.0, finetune_seconds=0.0, search=search)

    def step(self, state: State, progress: float) -> tuple[State, Metrics]:
        steps, searched, tuned, search = state
        if searched < self._search_limit:
            started, limit = time.monotonic(), self._search_limit
            metrics = self._search.step(searched / limit)
            search = self._search.to_checkpoint()
            searched = limit if self._search.finished else _advance(searched, started, limit)
        else:
            distiller, limit = self._distiller or self._distil({}), self._config.finetune_seconds
            started, batch = time.monotonic(), next(self._context.finetune_batches)
            metrics = {"finetune_loss": distiller.step(batch, tuned / limit)}
            tuned = _advance(tuned, started, limit)
        return State(steps + 1, searched, tuned, search), {"step": steps + 1} | metrics

    def save(self, state: State) -> Checkpoint:
        weights = {} if self._distiller is None else weight_arrays(self._distiller.student)
        metadata = {
            "allowed": self._search_limit,
            "search": state.search_seconds,
            "fine-tuning": state.finetune_seconds,
            "held_out": self._held_out_digest,
        }
        return state.search | Checkpoint(weights, metadata)

    def restore(self, saved: Checkpoint) -> State:
        metadata, weights = saved.metadata, saved_weights(saved)
        if "trials" in metadata:
            self._search.restore(saved)
        if metadata.get("held_out", self._held_out_digest) != self._held_out_digest:
            self._notes.append(
                "The samples changed since the run began, so it may have seen those held out."
            )
        searched = self._search_limit if self._search.finished else metadata["search"]
        if weights:  # They are of no use if other widths won last time.
            shapes = {name: x.shape for name, x in self._chosen.model.state_dict().items()}
            if all(shapes.get(name) == x.shape for name, x in weights.items()):
                self._distil(weights)
        tuned = 0.0 if self._distiller is None else metadata["fine-tuning"]
        return State(metadata["steps"], searched, tuned, self._search.to_checkpoint())

    def counters(self, state: State) -> dict[str, float]:
        return {"steps": state.steps, "seconds": state.search_seconds + state.finetune_seconds}

    def model(self, state: State) -> nn.Module | None:
        """The network in fine-tuning; None during the search."""
        return None if self._distiller is None else self._distiller.student

    def result(self, state: State, ending: Ending) -> RunResult[Pruned]:
        """The best so far. A run that stopped early can be resumed, and its result is replaced."""
        context, ranked = self._context, self._search.finished or self._search.trials
        if ending.stopped_by != FINISHED:
            self._notes.append(f"The run was stopped early, by {ending.stopped_by}.")
        elif not ranked and self._search_limit:
            self._notes.append("Time ran out before the search ranked any widths. Raise seconds.")
        elif not ranked:
            self._notes.append("No time was left to search, so widths are uniform. Raise seconds.")
        pruned = self._finetuned()
        self._warn_of_collapse(pruned)
        report, kept = self._report(pruned), context.keep_indices(pruned.widths)
        model = rebuild(context.original, kept, pruned.model.state_dict(), "the result")
        result = Pruned(model, report, kept, context.task)
        if self._run.path is not None:
            about = Checkpoint({}, {"stopped_by": ending.stopped_by})
            write_checkpoint(self._run.path / PRUNED, result._to_checkpoint() | about)
        return RunResult(result, report.to_json())

    def _warn_of_collapse(self, pruned: Candidate) -> None:
        """A user's score or loss has no known zero, so it is not judged."""
        context, metric = self._context, self._context.task.metric
        dense = self._evaluate(context.budget.sizes, context.dense).accuracy
        classes = context.task.num_classes
        chance = 1 / classes if classes and metric != "fidelity" else 0.0
        is_ruined = dense > 1.5 * chance and not pruned.accuracy >= (dense + chance) / 2
        if metric in ("accuracy", "agreement", "fidelity") and is_ruined:
            self._notes.append(
                f"The model has collapsed: its {metric} fell from {dense:.2f} to "
                f"{pruned.accuracy:.2f}. Raise the budget, or add finetune_seconds."
            )
            warn(self._notes[-1])

    def _repair(self, widths: np.ndarray) -> Candidate:
        """Verify `widths`, and evaluate them after a full repair."""
        context = self._context
        kept = context.keep_indices(widths)
        if reason := check_masked_equivalence(context.dense, kept, context.task.run_example):
            raise RunError(
                f"The groups can each be pruned alone, but not together: {reason}. "
                "Raise min_ratio, or ignore the layers concerned."
            )
        context.calibrate(full=True)  # This happens only once, so it is not timed.
        start = time.monotonic()
        candidate = self._evaluate(widths, context.prune_and_repair(widths, full=True))
        self._repair_seconds = time.monotonic() - start
        return candidate

    def _elapsed(self) -> float:
        return time.monotonic() - self._run.began

    def _seconds_for_search(self) -> float:
        if self._search.finished:
            return 0.0
        total = self._config.seconds
        curve_seconds = min(CURVE_FRACTION * total, 0.3 * self._repair_seconds * self._config.curve)
        reserved = 1.15 * self._repair_seconds + curve_seconds + 2 * TIMING_SECONDS
        return max(0.98 * total - self._elapsed() - reserved, 0.0)

    @cached_property
    def _chosen(self) -> Candidate:
        """The search's best, unless the baseline does better on the held-out samples."""
        uniform = self._uniform
        widths = self._search.widths()
        had_no_time = not (self._search_limit or self._search.finished)
        if had_no_time or np.array_equal(widths, uniform.widths):
            return uniform
        best = self._repair(widths)
        if best.is_as_good_as(uniform):
            return best
        self._notes.append(f"The search's best scored {best.accuracy:.4f}, so uniform was kept.")
        return uniform

    @cached_property
    def _curve(self) -> list[ModelMetrics]:
        """Evaluate as many of the other sizes as time allows."""
        points = []
        point_seconds = 0.25 * self._repair_seconds
        remaining = self._config.seconds - TIMING_SECONDS - self._elapsed()
        for scale in self._search.scales:
            remaining -= point_seconds
            if remaining < 0:
                break
            start = time.monotonic()
            widths = self._search.widths(scale)
            model = self._context.prune_and_repair(widths, full=False)
            points.append(self._metrics(self._evaluate(widths, model)))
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
        tuned = self._evaluate(self._chosen.widths, self._distiller.student)
        if tuned.is_as_good_as(self._chosen):
            return tuned
        self._notes.append(
            f"Fine-tuning scored {tuned.accuracy:.4f}, and was undone. "
            "Try more finetune_seconds, or a lower learning_rate."
        )
        return self._chosen

    def _report(self, pruned: Candidate) -> Report:
        context, curve = self._context, self._curve
        candidates = self._evaluate(context.budget.sizes, context.dense), self._uniform, pruned
        latencies = self._latencies([candidate.model for candidate in candidates])
        dense, uniform, final = map(self._metrics, candidates, latencies)
        max_params, max_macs = context.budget.limits
        if final.params > max_params or final.macs > max_macs:
            raise RunError(
                f"The pruned model has {final.params:,} parameters and {final.macs:,} MACs, which "
                "is over the budget: its cost depends on its widths in an unexpected way."
            )
        widths = np.column_stack([candidate.widths for candidate in candidates]).tolist()
        return Report(
            metric=context.task.metric,
            held_out=context.held_out.size,
            dense=dense,
            uniform=uniform,
            repaired=dataclasses.replace(final, accuracy=self._chosen.accuracy),
            pruned=final,
            widths={group.name: row for group, row in zip(context.groups, widths, strict=True)},
            left_alone=context.skipped,
            curve=curve,
            notes=self._notes,
            seconds=round(self._earlier_seconds + self._elapsed(), 1),
        )

    def _evaluate(self, widths: np.ndarray, model: nn.Module) -> Candidate:
        task, held_out = self._context.task, self._context.held_out
        is_dense = model is self._context.dense
        outputs = held_out.dense_outputs if is_dense else task.predict(model, held_out)
        loss = task.mean_loss(outputs, held_out).item()
        return Candidate(widths, model, task.accuracy(outputs, held_out), loss)

    def _metrics(self, candidate: Candidate, latency_ms: float | None = None) -> ModelMetrics:
        """Sizes are counted on the model itself. Only a timed model gets the user's cost."""
        task = self._context.task
        stats = model_stats(candidate.model, task.run_example, task.example.size)
        with_cost = task.cost is not None and latency_ms is not None
        return ModelMetrics(
            params=stats.params,
            macs=stats.macs,
            accuracy=candidate.accuracy,
            latency_ms=latency_ms,
            cost=self._context.user_cost(candidate.widths) if with_cost else None,
        )

    def _latencies(self, models: Sequence[nn.Module]) -> list[float]:
        """Median milliseconds per sample. The models take turns, so noise affects them alike."""
        task = self._context.task
        batch = self._context.held_out.first(min(task.chunk_size, 32))

        def time_once(model: nn.Module) -> float:
            start = time.perf_counter()
            task.run(model, batch.inputs)
            if torch.device(task.device).type != "cpu":
                torch.accelerator.synchronize()
            return 1e3 * (time.perf_counter() - start) / batch.size

        deadline = time.perf_counter() + TIMING_SECONDS
        rounds: list[list[float]] = []
        while len(rounds) < 3 or (len(rounds) < 30 and time.perf_counter() < deadline):
            rounds.append([time_once(model) for model in models])
        return np.median(rounds, axis=0).tolist()


def _advance(spent: float, started: float, limit: float) -> float:
    """The seconds spent after a step that began at `started`; `limit` if no other step fits."""
    duration = time.monotonic() - started
    return spent + duration if spent + 1.5 * duration < limit else limit
