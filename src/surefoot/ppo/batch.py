"""What collecting hands to the update, whichever way it was collected."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Shaped

from surefoot.core.arrays import Array
from surefoot.envs.vec_env import VecStep

Row = tuple[Array | None, ...]
"""A `Batch`'s fields for one step. Unlike a named tuple, it costs the garbage collector nothing."""


class Batch(NamedTuple):
    """One rollout. Observations are packed but not normalised, and rewards are raw."""

    observation: Shaped[Array, "time envs packed"]
    action_mask: Bool[Array, "time envs options"] | None
    memory: Float[Array, "time envs memory"] | None
    """A recurrent policy's state before it saw `observation`."""
    action: Float[Array, "time envs action"]
    """As sampled: only the environment gets the clipped and rescaled one."""
    successor: Shaped[Array, "time envs packed"]
    """The observation that the action led to; never the first of a new episode."""
    reward: Float[Array, "time envs"]
    terminated: Bool[Array, "time envs"]
    truncated: Bool[Array, "time envs"]
    valid: Bool[Array, "time envs"]
    """False for padding: an autoreset's filler step, or one lost in a crash. It is `truncated`."""

    @classmethod
    def stack(cls, rows: Sequence[Row]) -> Self:
        columns = zip(*rows, strict=True)
        return cls._make(None if column[0] is None else np.array(column) for column in columns)

    @property
    def ended(self) -> Bool[Array, "time envs"]:
        return self.terminated | self.truncated


def batch_row(
    observation: Array, mask: Array | None, carry: Array | None, action: Array, step: VecStep
) -> Row:
    ends = step.terminated, step.truncated
    return observation, mask, carry, action, step.successor, step.reward, *ends, step.valid
