"""The vector environment: many copies of an environment, stepped together from Python."""

import contextlib
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple, Protocol

import numpy as np

from surefoot.envs.actions import ActionLayout
from surefoot.envs.observations import ObservationLayout

Info = dict[str, Any]
"""The `info` that one environment returns from `reset` or `step`."""
_ARRAYS = (np.ndarray, np.generic)


class Stagger(NamedTuple):
    """Cuts the copies' first episodes to different lengths, so that they start at different times.

    Otherwise episodes that last until a time limit stay in step, and most rollouts hold no start.
    """

    copies: int
    rollout_steps: int

    def first_length(self, index: int, time_limit: int | None) -> int | None:
        """None where the copy's first episode is left whole."""
        if not time_limit or time_limit <= self.rollout_steps:
            return None
        length = time_limit - time_limit * index // self.copies
        return length if length < time_limit else None


class VecEnvOptions(NamedTuple):
    rescale_actions: bool
    action_masks: bool
    """Whether to read masks, where the environment offers them."""
    stagger: Stagger | None = None


class Observation(NamedTuple):
    """What the policy acts on next, with one row for each environment."""

    observation: np.ndarray
    action_mask: np.ndarray | None


class VecStep(NamedTuple):
    """One step of every environment. One that is done has been reset, or is by its next step."""

    obs: Observation
    successor: np.ndarray
    """The observation that the action led to, which is never the first of a new episode."""
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray
    """False for a step that did not happen. It is also marked truncated."""
    final_info: dict[int, dict[str, float]]
    """For each environment whose episode ended, the numbers in its last `info`. See `Episode`."""


class VecEnv(Protocol):
    """Environments stepped together, on packed observations and action rows."""

    size: int
    observations: ObservationLayout
    actions: ActionLayout
    identities: set[int]
    """The `id` of each environment in this process, to notice when two `VecEnv`s share one."""

    def reset(self, seed: int) -> Observation: ...

    def step(self, rows: np.ndarray) -> VecStep: ...

    def close(self) -> None: ...


def numeric_entries(info: Info | None) -> dict[str, float]:
    """The entries of `info` that are single numbers."""
    numbers = {}
    for key, value in (info or {}).items():
        if isinstance(value, Real):
            numbers[key] = float(value)
        elif isinstance(value, _ARRAYS) and value.size == 1 and value.dtype.kind in "biuf":
            numbers[key] = float(value.item())
    return numbers


def close_all(envs: Sequence[object]) -> None:
    """Close every environment, even if some raise. A compiled one has nothing to close."""
    with contextlib.ExitStack() as stack:
        for env in reversed(envs):
            if hasattr(env, "close"):
                stack.callback(env.close)


@contextlib.contextmanager
def close_on_error(envs: Sequence[object]) -> Iterator[None]:
    """If the block raises, close the environments that `envs` holds by then."""
    try:
        yield
    except BaseException:
        close_all(envs)
        raise
