"""The training loop: the side effects around `collect` and `update`."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from surefoot.base.text import format_number
from surefoot.ppo.policy import Policy
from surefoot.ppo.state import State, to_checkpoint
from surefoot.ppo.trainer import PPO
from surefoot.ppo.validation import Validator
from surefoot.runs.metrics import Metrics
from surefoot.runs.progress import Progress
from surefoot.runs.recorder import Recorder, saving

Callback = Callable[[Metrics, Policy], bool | None]
"""Called after each update with its metrics and the policy. Returning True stops the run."""

_SHOWN = {"episode_return": "return", "eval_return": "evaluation"}


class Ending(NamedTuple):
    state: State
    reason: str
    """One of "steps", "max_seconds" or "callback"."""
    eval_return: float | None


def run_loop(
    ppo: PPO,
    state: State,
    validator: Validator,
    recorder: Recorder | None,
    callback: Callback | None,
    progress: Progress,
) -> Ending:
    """Train until there is a reason to stop. However it ends, the last good state is saved."""
    deadline = time.monotonic() + (ppo.config.max_seconds or math.inf)
    reason = "steps" if state.steps >= ppo.steps else None
    earlier = recorder.earlier if recorder else {}
    latest: Metrics = {key: earlier[key] for key in _SHOWN if earlier.get(key) is not None}

    def evaluate(policy: Policy, step: int) -> Metrics:
        with interrupts.allowed():
            scores = validator.measure(policy)
        if recorder is not None:
            recorder.offer_best(policy.to_checkpoint(), scores["eval_return"], step)
        return scores

    def keep(new: State, row: Metrics) -> State:
        if recorder is not None:
            recorder.log(row)
        latest.update((key, row[key]) for key in _SHOWN if row.get(key) is not None)
        progress.advance(
            new.steps, "  ".join(f"{_SHOWN[k]} {format_number(v)}" for k, v in latest.items())
        )
        return new

    with saving(recorder, lambda: to_checkpoint(state)) as interrupts, progress:
        while reason is None:
            began, compiling = time.monotonic(), ppo.compile_seconds
            with interrupts.allowed():
                new, row = ppo.update(*ppo.collect(state))
            policy, now = ppo.policy(new), time.monotonic()
            pace = now - began - (ppo.compile_seconds - compiling)
            if new.steps >= ppo.steps:
                reason = "steps"
            elif now + pace > deadline:
                reason = "max_seconds"

            try:
                if validator.due(state.steps, new.steps, last=reason is not None):
                    row |= evaluate(policy, new.steps)
            except Exception:  # The update itself was sound. One that is interrupted is redone.
                state = keep(new, row)
                raise
            state = keep(new, row)
            if recorder is not None and recorder.checkpoint_due:
                recorder.save(to_checkpoint(state))

            with interrupts.allowed():
                stop = callback is not None and callback(row, policy)
            if stop and reason is None:
                reason = "callback"
                if recorder is not None and validator.enabled and not recorder.has_best:
                    evaluate(policy, state.steps)
    return Ending(state, reason, latest.get("eval_return"))
