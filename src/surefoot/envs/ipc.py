"""The worker's side of `SubprocVecEnv`, and the form in which steps cross the pipe.

Arrays travel as plain bytes, since pickling small ones takes far longer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import DTypeLike

from surefoot.envs.observations import ObservationLayout
from surefoot.envs.spaces import GymEnv
from surefoot.envs.sync_vec_env import SyncVecEnv
from surefoot.envs.vec_env import Observation, VecEnvOptions, VecStep, close_on_error

PackedStep = tuple[bytes, bytes, bytes, bytes, bytes, bytes, bytes, dict[int, dict[str, float]]]
"""A `VecStep`. It is a plain tuple, which pickles quicker than a named one."""


class WorkerVecEnv(SyncVecEnv):
    def __init__(
        self, make_envs: Callable[[], list[GymEnv]], options: VecEnvOptions, *, first: int
    ) -> None:
        envs = make_envs()
        with close_on_error(envs):
            super().__init__(envs, options, first=first)

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        return self.observations.space, self.actions.space

    def step_packed(self, rows: bytes) -> PackedStep:
        return pack(self.step(np.frombuffer(bytearray(rows), np.float32).reshape(self.size, -1)))


def pack(step: VecStep) -> PackedStep:
    observation, mask = step.view
    rows = observation.tobytes()
    return (
        rows,
        b"" if mask is None else mask.tobytes(),
        rows if step.successor is observation else step.successor.tobytes(),  # Pickled only once.
        step.reward.tobytes(),
        step.terminated.tobytes(),
        step.truncated.tobytes(),
        step.valid.tobytes(),
        step.final_info,
    )


def unpack(
    steps: Sequence[PackedStep], starts: Sequence[int], layout: ObservationLayout
) -> VecStep:
    """Join the steps of all the workers. `starts` has the index of each one's first environment."""
    rows, masks, successor, reward, terminated, truncated, valid, infos = zip(*steps, strict=True)
    return VecStep(
        view=Observation(
            _join(rows, layout.dtype).reshape(-1, layout.size),
            _join(masks, bool).reshape(sum(map(len, valid)), -1) if any(masks) else None,
        ),
        successor=_join(successor, layout.dtype).reshape(-1, layout.size),
        reward=_join(reward, np.float32),
        terminated=_join(terminated, bool),
        truncated=_join(truncated, bool),
        valid=_join(valid, bool),
        final_info={
            start + index: info
            for start, own in zip(starts, infos, strict=True)
            for index, info in own.items()
        },
    )


def _join(chunks: Sequence[bytes], dtype: DTypeLike) -> np.ndarray:
    return np.frombuffer(bytearray().join(chunks), dtype)
