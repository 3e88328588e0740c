"""The meta-training loop: the side effects around `iterate`."""

import math
import time
from typing import NamedTuple

from surefoot.base.text import format_number
from surefoot.meta.job import MetaJob
from surefoot.meta.trainer import MetaTrainer, State
from surefoot.ppo.loop import Callback
from surefoot.runs.metrics import Metrics
from surefoot.runs.progress import Progress
from surefoot.runs.recorder import Recorder, saving


class Ending(NamedTuple):
    state: State
    reason: str
    """One of "iterations", "steps", "max_seconds" or "callback"."""
    validation: Metrics


def run_loop(
    job: MetaJob,
    trainer: MetaTrainer,
    state: State,
    recorder: Recorder | None,
    callback: Callback | None,
    shown: bool,
) -> Ending:
    """Train until there is a reason to stop. However it ends, the last good state is saved."""
    config = job.config

    def done(state: State) -> int:
        return job.done(state.iteration, state.steps)

    def due(old: State, new: State) -> bool:
        if config.eval_every:
            return new.iteration % config.eval_every == 0
        return 10 * done(new) // job.total > 10 * done(old) // job.total

    deadline = time.monotonic() + (config.max_seconds or math.inf)
    reason = job.unit if done(state) >= job.total else None
    earlier = recorder.earlier if recorder else {}
    validation = {name: value for name, value in earlier.items() if name.startswith("eval_return")}
    bar = Progress(job.family.label, done(state), job.total, shown=shown, unit=job.unit)
    with saving(recorder, lambda: trainer.to_checkpoint(state)) as interrupts, bar:
        while reason is None:
            began, compiling = time.monotonic(), trainer.compile_seconds
            with interrupts.allowed():
                new, row = trainer.iterate(state, done(state) / job.total)
                policy, now = trainer.policy(new), time.monotonic()
                if done(new) >= job.total:
                    reason = job.unit
                elif 2 * now - began - (trainer.compile_seconds - compiling) > deadline:
                    reason = "max_seconds"
                if config.eval_tasks and (reason or due(state, new)):
                    validation = trainer.validate(new)
                    row |= validation

            state = new
            if recorder is not None:
                recorder.log(row)
                if "eval_return" in row:
                    recorder.offer_best(policy.to_checkpoint(), row["eval_return"], new.steps)
                if recorder.checkpoint_due:
                    recorder.save(trainer.to_checkpoint(state))
            before, after = format_number(row["return_0"]), format_number(row["return"])
            bar.advance(done(state), f"return {before}, adapted {after}")

            with interrupts.allowed():
                if callback is not None and callback(row, policy):
                    reason = reason or "callback"
    return Ending(state, reason, validation)
