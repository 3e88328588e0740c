"""The worker's side of `SubprocVecEnv`, and the form in which steps cross the pipe.

Arrays travel as plain bytes, since pickling small ones takes far longer.
"""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import DTypeLike

from surefoot.envs.actions import ActionLayout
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

    def layouts(self) -> tuple[ObservationLayout, ActionLayout]:
        return self.observations, self.actions

    def reset_packed(self, seed: int) -> PackedStep:
        """A reset as a step that did not happen, so that it can replace one lost in a crash."""
        obs = self.reset(seed)
        reward, false = np.zeros(self.size, np.float32), np.zeros(self.size, bool)
        step = VecStep(obs, obs.observation, reward, false, ~false, valid=false, final_info={})
        return self._pack(step)

    def step_packed(self, data: bytes) -> PackedStep:
        rows = np.frombuffer(bytearray(data), np.float32).reshape(self.size, -1)
        return self._pack(self.step(rows))

    def _pack(self, step: VecStep) -> PackedStep:
        observation, mask = step.obs
        rows = observation.tobytes()
        return (
            rows,
            b"" if mask is None else mask.tobytes(),
            rows if step.successor is observation else step.successor.tobytes(),  # Pickled once.
            step.reward.tobytes(),
            step.terminated.tobytes(),
            step.truncated.tobytes(),
            step.valid.tobytes(),
            {self._first + index: info for index, info in step.final_info.items()},
        )


def unpack(steps: Iterable[PackedStep], layout: ObservationLayout) -> VecStep:
    """Join the steps of all the workers."""
    rows, masks, successor, reward, terminated, truncated, valid, infos = zip(*steps, strict=True)
    observation = _join(rows, layout.dtype).reshape(-1, layout.size)
    mask = _join(masks, bool).reshape(len(observation), -1) if any(masks) else None
    return VecStep(
        obs=Observation(observation, mask),
        successor=_join(successor, layout.dtype).reshape(-1, layout.size),
        reward=_join(reward, np.float32),
        terminated=_join(terminated, bool),
        truncated=_join(truncated, bool),
        valid=_join(valid, bool),
        final_info={index: info for own in infos for index, info in own.items()},
    )


def _join(chunks: Iterable[bytes], dtype: DTypeLike) -> np.ndarray:
    return np.frombuffer(bytearray().join(chunks), dtype)
