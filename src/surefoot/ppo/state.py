"""The state of a run, and its form in a checkpoint."""

from typing import Any, NamedTuple

from surefoot.core.trees import from_arrays, to_arrays
from surefoot.ppo.batch import RunnerState
from surefoot.ppo.policy import Policy
from surefoot.ppo.update import Learner
from surefoot.runs.checkpoint import Checkpoint


class State(NamedTuple):
    """A run between two steps. Every random number derives from `seed` and the two counters."""

    learner: Learner
    cursor: RunnerState
    seed: int
    steps: int
    updates: int


def to_checkpoint(state: State) -> Checkpoint:
    """A policy file that also holds what training needs to go on."""
    arrays, notes = Policy(state.learner.agent).to_checkpoint()
    for name, tree in _saved_parts(state).items():
        arrays |= to_arrays(tree, name)
    return Checkpoint(arrays, notes | {"steps": state.steps, "updates": state.updates})


def restore(fresh: State, saved: Checkpoint) -> State:
    """Fill in a state that was started from the checkpoint's policy and step count."""
    parts = {
        name: from_arrays(like, saved.arrays, name) for name, like in _saved_parts(fresh).items()
    }
    cursor = parts.pop("cursor", fresh.cursor)
    learner = fresh.learner._replace(**parts)
    return fresh._replace(learner=learner, cursor=cursor, updates=saved.metadata["updates"])


def _saved_parts(state: State) -> dict[str, Any]:
    parts = {"optimizer": state.learner.optimizer, "curiosity": state.learner.curiosity}
    # A Python environment cannot be saved, so its episodes in progress start again.
    if state.cursor.ended is not None:
        parts |= {"tally": state.learner.tally, "cursor": state.cursor}
    return parts
