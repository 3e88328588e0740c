"""What collecting hands to the update, whichever way it was collected."""

from typing import Any, NamedTuple

from jaxtyping import Bool, Float, Shaped

from surefoot.core.arrays import Array


class Batch(NamedTuple):
    """One rollout. Observations are packed but not normalised, and rewards are raw."""

    observation: Shaped[Array, "time envs packed"]
    action_mask: Bool[Array, "time envs options"] | None
    memory: Float[Array, "time envs memory"] | None
    """What a recurrent policy remembered before it saw `observation`."""
    action: Float[Array, "time envs action"]
    """As sampled: only the environment gets the clipped and rescaled one."""
    successor: Shaped[Array, "time envs packed"]
    """The observation that the action led to; never the first of a new episode."""
    reward: Float[Array, "time envs"]
    terminated: Bool[Array, "time envs"]
    truncated: Bool[Array, "time envs"]
    valid: Bool[Array, "time envs"]
    """False for padding: an autoreset's filler step, or one lost in a crash. It is `truncated`."""

    @property
    def ended(self) -> Bool[Array, "time envs"]:
        return self.terminated | self.truncated


class RunnerState(NamedTuple):
    """Where the environments stand between two rollouts."""

    observation: Any
    action_mask: Any
    memory: Any
    env_state: Any = None
    """For compiled environments, their state and how long each episode has run."""
    ended: Any = None
    """For compiled environments, which of them reset before their next step."""
