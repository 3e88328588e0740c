"""One run, top to bottom: the uniform baseline, the search, the repair, then fine-tuning."""

import dataclasses
import hashlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from surefoot.base.errors import RunError
from surefoot.base.text import format_number
from surefoot.pruning.figures import Figures, Report
from surefoot.pruning.job import Job
from surefoot.pruning.judging import TIMING_SECONDS, Entry, Judge
from surefoot.pruning.preparation import Prepared
from surefoot.pruning.repair.finetune import Tuner
from surefoot.pruning.result import Pruned, rebuilt, saved_weights, weight_arrays
from surefoot.pruning.search import proposers
from surefoot.pruning.search.search import Search
from surefoot.pruning.structure import twin
from surefoot.pruning.structure.layers import copied
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.metrics import Metrics
from surefoot.runs.progress import Progress
from surefoot.runs.recorder import Recorder, saving

CURVE_SHARE = 0.15
"""The most of the time that the other sizes may take."""
FIRST = Checkpoint({}, {"steps": 0, "allowed": None, "search": 0.0, "fine-tuning": 0.0})
"""Where a new run stands: its rows, the search's seconds, and the seconds spent on each stage."""


class Pipeline:
    def __init__(self, job: Job, prepared: Prepared, began: float, saved: Checkpoint) -> None:
        self._job, self._config, self._began = job, job.config, began
        self._bench, held_out, self._lessons, self._notes = prepared
        self._judge = Judge(self._bench, held_out)
        self._scales = self._curve_scales()
        self._search = Search(self._bench, self._scales, job.seed)
        if "trials" in saved.metadata:
            self._search.restore(saved)
        self._place = {name: saved.metadata[name] for name in FIRST.metadata}
        digest = hashlib.sha1(b"".join(held_out.digests())).hexdigest()
        self._place["held_out"] = saved.metadata.get("held_out", digest)
        if self._place["held_out"] != digest:
            self._notes.append(
                "The samples changed since the run began, so it may have seen those held out."
            )
        self._earlier_seconds = saved.metadata.get("seconds", 0.0)
        self._tuned = saved_weights(saved)
        self._tuner: Tuner | None = None

    def run(self, recorder: Recorder | None, shown: bool) -> Pruned:
        """However it ends, its progress is saved."""
        self._recorder, self._shown = recorder, shown
        with saving(recorder, self._checkpoint) as self._interrupts:
            return self._run()

    def _run(self) -> Pruned:
        bench, budget = self._bench, self._bench.budget
        with self._interrupts.allowed():
            uniform = self._repaired(budget.fit(proposers.uniform(bench)))
        if self._place["allowed"] is None:
            self._place["allowed"] = self._seconds_for_search()
        if (uniform.widths < budget.sizes).any():
            self._spend("search", self._place["allowed"], self._search_step)
        with self._interrupts.allowed():
            repaired = self._choose(uniform)
            curve = self._curve()
        pruned = self._finetuned(repaired) if self._config.finetune_seconds else repaired
        with self._interrupts.allowed():
            return self._result(uniform, repaired, pruned, curve)

    def _repaired(self, widths: np.ndarray) -> Entry:
        bench = self._bench
        if why := twin.fault(bench.dense, bench.cuts(widths), bench.subject.run):
            raise RunError(
                f"The groups can each be cut alone, but not together: {why}. "
                "Raise min_ratio, or ignore the layers concerned."
            )
        bench.calibration(True)
        start = time.monotonic()
        entry = self._judge(widths, bench.build(widths, thorough=True))
        self._repair_seconds = time.monotonic() - start
        return entry

    def _seconds_for_search(self) -> float:
        total = self._config.seconds
        curve_seconds = min(CURVE_SHARE * total, 0.3 * self._repair_seconds * len(self._scales))
        ahead = 1.15 * self._repair_seconds + curve_seconds + 2 * TIMING_SECONDS
        return max(0.98 * total - (time.monotonic() - self._began) - ahead, 0.0)

    def _search_step(self, progress: float) -> Metrics | None:
        return None if self._search.finished else self._search.step(progress)

    def _choose(self, uniform: Entry) -> Entry:
        """The search's best, unless the baseline does better on the held-out samples."""
        if not (self._place["allowed"] or self._search.finished):
            self._notes.append("No time was left to search, so widths are uniform. Raise seconds.")
            return uniform
        if self._search.starved and (uniform.widths < self._bench.budget.sizes).any():
            self._notes.append("Time ran out before the search ranked any widths. Raise seconds.")
        widths = self._search.widths()
        if np.array_equal(widths, uniform.widths):
            return uniform
        if (found := self._repaired(widths)).beats(uniform):
            return found
        self._notes.append(f"The search's best scored {found.accuracy:.4f}, so uniform was kept.")
        return uniform

    def _curve_scales(self) -> list[float]:
        """Spread between the smallest model and the dense one, as multiples of the budget."""
        budget = self._bench.budget
        ends = budget.use(budget.least), budget.use(budget.sizes)
        low, high = max(ends[0], min(0.5, ends[1] / 2)), min(ends[1] * 0.9, 3)
        return np.linspace(low, max(high, low), self._config.curve).tolist()

    def _curve(self) -> list[Figures]:
        """As many of its points as time allows."""
        points, last = [], 0.25 * self._repair_seconds
        spare = self._config.seconds - TIMING_SECONDS - (time.monotonic() - self._began)
        for scale in self._scales:
            if (spare := spare - last) < 0:
                break
            start, widths = time.monotonic(), self._search.widths(scale)
            entry = self._judge(widths, self._bench.build(widths, thorough=False))
            points.append(self._judge.figures(entry))
            last = time.monotonic() - start
        return points

    def _finetuned(self, repaired: Entry) -> Entry:
        bench, model = self._bench, copied(repaired.model)
        shapes = {name: x.shape for name, x in model.state_dict().items()}
        if all(shapes.get(name) == x.shape for name, x in self._tuned.items()):
            model.load_state_dict(self._tuned, strict=False)
        else:  # The other allocation won last time.
            self._place["fine-tuning"] = 0.0
        tuner = self._tuner = Tuner(model, bench.dense, bench.task, self._config)

        def step(progress: float) -> Metrics:
            return {"finetune_loss": tuner.step(next(self._lessons), progress)}

        self._spend("fine-tuning", self._config.finetune_seconds, step)
        if (tuned := self._judge(repaired.widths, model)).beats(repaired):
            return tuned
        self._notes.append(
            f"Fine-tuning scored {tuned.accuracy:.4f}, and was undone. "
            "Try more finetune_seconds, or a lower learning_rate."
        )
        return repaired

    def _spend(self, stage: str, seconds: float, step: Callable[[float], Metrics | None]) -> None:
        """Take steps until the stage's time is up, or a step gives nothing."""
        place, recorder, last = self._place, self._recorder, 0.0
        total = max(round(seconds), 1)
        with Progress(stage, int(place[stage]), total, shown=self._shown, unit="seconds") as bar:
            while place[stage] + last / 2 < seconds:
                start = time.monotonic()
                with self._interrupts.allowed():
                    row = step(place[stage] / seconds)
                if row is None:
                    return
                place["steps"] += 1
                if recorder is not None:
                    recorder.log({"step": place["steps"]} | row)
                    if recorder.checkpoint_due:
                        recorder.save(self._checkpoint())
                last = time.monotonic() - start
                place[stage] += last
                name = next(
                    name for name in ("best_loss", "masked_loss", "finetune_loss") if name in row
                )
                bar.advance(
                    int(place[stage]), f"{name.replace('_', ' ')} {format_number(row[name])}"
                )
            place[stage] = seconds

    def _checkpoint(self) -> Checkpoint:
        arrays, notes = self._search.to_checkpoint()
        earlier: dict[str, Any] = {f"weights.{name}": x.numpy() for name, x in self._tuned.items()}
        weights = earlier if self._tuner is None else weight_arrays(self._tuner.model)
        return Checkpoint(arrays | weights, notes | self._place)

    def _result(self, uniform: Entry, repaired: Entry, pruned: Entry, curve: Any) -> Pruned:
        bench, judge = self._bench, self._judge
        entries = judge(bench.budget.sizes, bench.dense), uniform, pruned
        latencies = judge.latencies([entry.model for entry in entries])
        dense, baseline, ours = map(judge.figures, entries, latencies)
        if ours.params > bench.budget.limits[0] or ours.macs > bench.budget.limits[1]:
            raise RunError(
                f"The pruned model has {ours.params:,} parameters and {ours.macs:,} MACs, which is "
                "over the budget: its work depends on its widths in a way that was not foreseen."
            )
        columns = np.column_stack([entry.widths for entry in entries]).tolist()
        report = Report(
            metric=bench.task.metric,
            held_out=judge.samples.size,
            dense=dense,
            uniform=baseline,
            repaired=dataclasses.replace(ours, accuracy=repaired.accuracy),
            pruned=ours,
            widths={group.name: row for group, row in zip(bench.groups, columns, strict=True)},
            left_alone=bench.left_alone,
            curve=curve,
            notes=self._notes,
            seconds=round(self._earlier_seconds + time.monotonic() - self._began, 1),
        )
        cuts = bench.cuts(pruned.widths)
        model = rebuilt(self._job.model, cuts, pruned.model.state_dict(), "the result")
        return Pruned(model, report, cuts, bench.task, bench.subject.example.inputs)
