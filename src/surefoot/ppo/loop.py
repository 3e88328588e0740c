"""The training loop: the side effects around `collect` and `update`."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from surefoot.base.text import number
from surefoot.ppo.policy import Policy
from surefoot.ppo.state import State, to_checkpoint
from surefoot.ppo.trainer import PPO
from surefoot.ppo.validation import Validator
from surefoot.runs.interrupts import Interrupts
from surefoot.runs.metrics import Row
from surefoot.runs.progress import Progress
from surefoot.runs.recorder import Recorder

Callback = Callable[[Row, Policy], bool | None]
"""Called after each update with its metrics and the policy. Returning True stops the run."""


class Ending(NamedTuple):
    state: State
    reason: str
    """"steps", "max_seconds" or "callback"."""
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
    returns: dict[str, float] = {}
    with Interrupts() as interrupts, progress:
        try:
            while reason is None:
                with interrupts.allowed():
                    began = time.monotonic() - ppo.compile_seconds
                    new, batch = ppo.collect(state)
                    new, row = ppo.update(new, batch)
                    policy, now = ppo.policy(new), time.monotonic()
                    if new.steps >= ppo.steps:
                        reason = "steps"
                    elif now + (now - ppo.compile_seconds - began) > deadline:
                        reason = "max_seconds"
                    if validator.due(state.steps, new.steps, last=reason is not None):
                        row |= validator.measure(policy)

                if recorder is not None:
                    if "eval_return" in row:
                        recorder.offer_best(policy.to_checkpoint(), row["eval_return"], new.steps)
                    recorder.log(row)
                state = new
                if recorder is not None and recorder.checkpoint_due:
                    recorder.save(to_checkpoint(state))

                returns |= {key: row[key] for key in _SHOWN if row.get(key) is not None}
                progress.advance(
                    state.steps, "  ".join(f"{_SHOWN[k]} {number(v)}" for k, v in returns.items())
                )
                with interrupts.allowed():
                    if callback is not None and callback(row, policy):
                        reason = reason or "callback"
        finally:
            if recorder is not None:
                recorder.save(to_checkpoint(state))
    return Ending(state, reason, returns.get("eval_return"))


_SHOWN = {"episode_return": "return", "eval_return": "evaluation"}
