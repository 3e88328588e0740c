"""One run, top to bottom: the uniform baseline, the search, the repair, then fine-tuning."""

import hashlib
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from surefoot.base.errors import InputError, RunError
from surefoot.pruning import pretrained, targets
from surefoot.pruning.assessment import assess, metrics_of
from surefoot.pruning.context import PruningContext
from surefoot.pruning.distillation import Distiller, learning_rate_for
from surefoot.pruning.layers import copy_model, embedding_weights
from surefoot.pruning.result import Pruned, check_outputs, rebuild, saved_weights, weight_arrays
from surefoot.pruning.scores import Score
from surefoot.pruning.search import Allocator, WidthSearch
from surefoot.pruning.spec import PruneSpec
from surefoot.pruning.summary import ModelMetrics
from surefoot.pruning.targets import Candidate
from surefoot.pruning.verification import check_masked_equivalence
from surefoot.pruning.working_copy import weights_in_layout_of
from surefoot.runs.algorithm import Algorithm, Ending, Plan, RunContext, RunResult
from surefoot.runs.checkpoint import Checkpoint, write_checkpoint
from surefoot.runs.folder import PRUNED
from surefoot.runs.metrics import Metrics

CURVE_FRACTION = 0.1
"""The largest fraction of the time that is set aside for the other sizes on the curve."""
QUICK_REPAIR_SHARE = 0.4
"""About how long a quick repair and its scoring take, relative to a full one."""
REPAIR_MARGIN = 1.15
"""A repair is allowed this many times as long as the last one took."""
FINISHED = "finished"
_DISPLAYED = {"masked_loss": "masked loss", "best_loss": "best", "finetune_loss": "fine-tuning"}


class State(NamedTuple):
    """Where the run stands. The search and the model in fine-tuning are changed in place."""

    steps: int
    search_seconds: float
    finetune_seconds: float
    search: Checkpoint
    """The search as it was after this step, so that a dropped step is not saved with it."""


class Pipeline(Algorithm[State]):
    """A step is one of the search until its time is up, and then one of fine-tuning."""

    def __init__(self, spec: PruneSpec, run: RunContext, context: PruningContext) -> None:
        config = spec.config
        self.spec = spec.replace(schedule=context.schedule).resolving(
            metric=context.task.metric,
            search=context.schedule.method,
            round_to=config.round_to or "chosen for each group",
            min_ratio="0.1, or 0.01 for heads and MLP units"
            if config.min_ratio is None
            else config.min_ratio,
            learning_rate=learning_rate_for(context.dense, config),
        )
        self._run, self._context, self._clock = run, context, context.clock
        self._config, self._notes = config, context.notes
        self._held_out_digest = hashlib.sha1(b"".join(context.held_out.digests())).hexdigest()
        self._distiller: Distiller | None = None
        budget, earlier = context.budget, run.saved.metadata if run.saved else {}
        self._dense = Candidate(
            budget.sizes, context.dense, context.task.evaluate(None, context.held_out)
        )
        _ = context.importance  # The costs depend on which blocks would go first.
        if "limits" in earlier:
            budget.limits[:] = earlier["limits"]
        self._speed = targets.SpeedTarget(context) if self._config.speedup else None
        uniform = self._fast_enough(lambda: budget.fit(budget.uniform_ratios()))
        allocator = Allocator(context)
        self._within_drop: Candidate | None = None
        """The smallest candidate that was found to be within `max_drop`."""
        if earlier.get("sufficient"):
            self._within_drop = self._repair(np.array(earlier["sufficient"]), "the earlier best")
        elif self._config.max_drop and "limits" not in earlier:
            self._within_drop = targets.smallest_within_drop(
                context,
                self._dense.score,
                lambda: self._repair(budget.fit(allocator.ratios()), "a size for max_drop"),
            )
        self._search = WidthSearch(context, allocator)
        uniform = self._search.uniform_widths if self._config.max_drop else uniform
        self._uniform = self._repair(uniform, "the uniform baseline")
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
            "limits": self._context.budget.limits.tolist(),
            "sufficient": None if self._within_drop is None else self._within_drop.widths.tolist(),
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
        elif not ranked and self._search_limit and context.schedule.method != "sensitivity":
            self._notes.append("Time ran out before the search ranked any widths. Raise seconds.")
        elif not ranked and not self._search_limit:
            self._notes.append("No time was left to search. Raise seconds.")
        pruned, curve = self._finetuned(), self._curve
        speedup = None if self._speed is None else self._speed.measure(pruned.widths)
        context.release()
        final, kept = (
            context.finalized(pruned.model, pruned.widths),
            context.keep_indices(pruned.widths),
        )
        weights = weights_in_layout_of(final, context.original)
        model = rebuild(context.original, kept, weights, "the result")
        check_outputs(model, pruned.model, context.task, "The result, as a copy of your model,")
        if self._config.hf_compatible and not pretrained.is_stated(model):
            raise RunError("hf_compatible is set, but the config cannot state the result's shapes.")
        candidates = self._dense, self._uniform, self._chosen, pruned
        report = assess(context, *candidates, curve, speedup, self._earlier_seconds)
        result = Pruned(model, report, kept, context.task, context.original)
        if self._run.path is not None:
            about = Checkpoint({}, {"stopped_by": ending.stopped_by})
            write_checkpoint(self._run.path / PRUNED, result._to_checkpoint() | about)
        return RunResult(result, report.to_json())

    def _fast_enough(self, choose: Callable[[], np.ndarray]) -> np.ndarray:
        return choose() if self._speed is None else self._speed.fit(choose)

    def _repair(self, widths: np.ndarray, what: str, *, full: bool = True) -> Candidate:
        """Verify `widths`, and evaluate them after a repair."""
        context = self._context
        kept = context.keep_indices_within_blocks(widths)
        if reason := check_masked_equivalence(context.dense, kept, context.task.run_example):
            raise RunError(
                f"The groups can each be pruned alone, but not together: {reason}. "
                "Raise min_ratio, or ignore the layers concerned."
            )
        context.calibrate(full=full)  # This happens only once, so it is not timed.
        start = time.monotonic()
        model = context.prune_and_repair(widths, full=full, label=f"Repairing {what}")
        candidate = self._evaluate(widths, model)
        if full:
            self._repair_seconds = (time.monotonic() - start) / context.enlargement
        else:
            self._notes.append("Time allowed only a quick repair of the search's widths.")
        return candidate

    def _evaluate(
        self, widths: np.ndarray, model: nn.Module, *, interval: bool = True
    ) -> Candidate:
        task, held_out = self._context.task, self._context.held_out
        advance = self._clock.phase("Scoring")
        return Candidate(widths, model, task.evaluate(model, held_out, advance, interval=interval))

    def _seconds_for_search(self) -> float:
        return 0.0 if self._search.finished else self._spare_seconds()

    def _spare_seconds(self) -> float:
        """What is left beyond one more repair, the curve and finishing."""
        total, workload = self._config.seconds, self._context.workload
        curve_seconds = min(CURVE_FRACTION * total, 0.3 * self._repair_seconds * self._config.curve)
        reserved = REPAIR_MARGIN * self._repair_seconds + 3 * workload.export_seconds
        reserved += workload.finishing
        return max(self._clock.remaining - reserved - curve_seconds, 0.0)

    @cached_property
    def _chosen(self) -> Candidate:
        """The search's best, unless another candidate does better on the held-out samples."""
        uniform, sufficient = self._uniform, self._within_drop
        known = [uniform] if sufficient is None else [uniform, sufficient]
        searched = self._search_limit or self._search.finished
        left = self._clock.remaining + 0.05 * self._config.seconds
        if searched or left > QUICK_REPAIR_SHARE * self._repair_seconds:
            try:
                widths = self._fast_enough(self._search.widths)
            except InputError:  # The search's shape never got fast enough, and the uniform one did.
                widths = uniform.widths
            if not any(np.array_equal(widths, each.widths) for each in known):
                if self._search.finished:  # A run that was stopped early is not kept waiting.
                    spare = self._spare_seconds() / (REPAIR_MARGIN * self._repair_seconds)
                    self._context.enlarge_calibration(1 + spare)
                full = bool(searched) or left > self._repair_seconds
                known.append(self._repair(widths, "the result", full=full))
        if self._speed is not None and self._config.max_drop:  # These were not all timed.
            speedup = self._config.speedup or 1
            known = [c for c in known if self._speed.measure(c.widths) >= speedup] or known[-1:]
        return self._best_of(known)

    def _best_of(self, known: list[Candidate]) -> Candidate:
        """`max_drop` is a limit on the metric, so with it the metric alone decides."""
        replaces = Score.is_as_good_as if self._config.max_drop else Score.is_plausibly_as_good_as
        best, uniform = known[0], self._uniform
        for candidate in known[1:]:
            best = candidate if replaces(candidate.score, best.score) else best
        if best is uniform and known[-1] is not uniform:
            value = known[-1].score.value
            self._notes.append(f"The search's best scored {value:.4f}, so uniform was kept.")
        elif known[0] is uniform and best.score.drop_from(uniform.score) > 0:
            losses = f"{uniform.score.loss:.3g} against {best.score.loss:.3g}"
            self._notes.append(
                "Uniform widths scored better, but not significantly, and had the higher loss "
                f"({losses}), so the search's were kept."
            )
        return best

    @cached_property
    def _curve(self) -> list[ModelMetrics]:
        """Evaluate as many of the other sizes as time allows."""
        points = []
        point_seconds = QUICK_REPAIR_SHARE * self._repair_seconds
        for scale in self._clock.track("Scoring other sizes", self._search.scales):
            if self._clock.remaining < 1.2 * point_seconds + self._context.workload.finishing:
                break
            start = time.monotonic()
            widths = self._search.widths(scale)
            model = self._context.prune_and_repair(widths, full=False)
            points.append(metrics_of(self._context, self._evaluate(widths, model, interval=False)))
            point_seconds = time.monotonic() - start
        return points

    def _distil(self, weights: Mapping[str, Tensor]) -> Distiller:
        """Start fine-tuning, from the chosen model or from `weights`."""
        student = copy_model(self._chosen.model, shared=embedding_weights(self._chosen.model))
        student.load_state_dict(weights, strict=False)
        _ = self._curve  # It has to fit in `seconds`, so it comes first.
        self._distiller = Distiller(student, self._context.dense, self._context.task, self._config)
        return self._distiller

    def _finetuned(self) -> Candidate:
        if self._distiller is None:
            return self._chosen
        tuned = self._evaluate(self._chosen.widths, self._distiller.student)
        if tuned.score.is_as_good_as(self._chosen.score):
            return tuned
        self._notes.append(
            f"Fine-tuning scored {tuned.score.value:.4f}, and was undone. "
            "Try more finetune_seconds, or a lower learning_rate."
        )
        return self._chosen


def _advance(spent: float, started: float, limit: float) -> float:
    """The seconds spent after a step that began at `started`; `limit` if no other step fits."""
    duration = time.monotonic() - started
    return spent + duration if spent + 1.5 * duration < limit else limit
