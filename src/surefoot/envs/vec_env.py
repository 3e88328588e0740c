"""What every way of stepping Gymnasium environments from Python has in common."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple, Protocol

import numpy as np

from surefoot.envs.actions import ActionLayout
from surefoot.envs.observations import ObservationLayout


class VecEnvOptions(NamedTuple):
    rescale_actions: bool
    action_masks: bool
    """Whether to read masks, where the environment offers them."""


class Observation(NamedTuple):
    """What the policy acts on next, one row an environment."""

    observation: np.ndarray
    action_mask: np.ndarray | None


class VecStep(NamedTuple):
    """One step of every environment. One that ended has been reset, or is by its next step."""

    view: Observation
    successor: np.ndarray
    """The observation that the action led to; never the first of a new episode."""
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray
    """False for a step that did not happen. It is also marked truncated."""
    final_info: dict[int, dict[str, float]]
    """For each environment whose episode ended, the numbers in its last `info`."""


class VecEnv(Protocol):
    """Environments stepped together, on packed observations and action rows."""

    size: int
    observations: ObservationLayout
    actions: ActionLayout
    identities: set[int]
    """The `id` of each environment in this process, to notice when two pools share one."""

    def reset(self, seed: int) -> Observation: ...

    def step(self, rows: np.ndarray) -> VecStep: ...

    def close(self) -> None: ...


def numbers_in(info: Mapping[str, Any] | None) -> dict[str, float]:
    def is_number(value: Any) -> bool:
        if isinstance(value, Real):
            return True
        return isinstance(value, np.ndarray | np.generic) and (
            value.size == 1 and value.dtype.kind in "biuf"
        )

    return {
        key: float(np.ravel(value)[0]) for key, value in (info or {}).items() if is_number(value)
    }


def lost_step(view: Observation) -> VecStep:
    """The step of environments that crashed and were reset to `view`."""
    no = np.zeros(len(view.observation), bool)
    return VecStep(view, view.observation, no.astype(np.float32), no, ~no, no, {})
