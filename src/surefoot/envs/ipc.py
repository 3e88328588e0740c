"""The worker's side of `SubprocVecEnv`, and the records in which steps are exchanged.

On one machine the records lie in shared memory, and the pipe only says whose turn it is. To
another machine they travel as plain bytes.
"""

import mmap
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from surefoot.envs.actions import ActionLayout
from surefoot.envs.observations import ObservationLayout
from surefoot.envs.spaces import GymEnv
from surefoot.envs.sync_vec_env import SyncVecEnv
from surefoot.envs.vec_env import Observation, VecEnvOptions, VecStep, close_on_error

FinalInfo = dict[int, dict[str, float]]
Reply = tuple[bool, FinalInfo, bytes]
"""Whether there are masks; `VecStep.final_info`; and the records, unless they are shared."""


def record_type(observations: ObservationLayout, actions: ActionLayout) -> np.dtype:
    """What is exchanged for one environment at each step."""
    row = observations.dtype, (observations.size,)
    fields = [
        ("action", np.float32, (actions.size,)),
        ("reward", np.float32),
        ("observation", *row),
        ("successor", *row),
        ("action_mask", bool, (actions.options,)),
        *((flag, bool) for flag in ("terminated", "truncated", "valid")),
    ]
    return np.dtype(fields, align=True)


class Records(NamedTuple):
    """A view of each field of an array of records."""

    action: np.ndarray
    reward: np.ndarray
    observation: np.ndarray
    successor: np.ndarray
    action_mask: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray

    @classmethod
    def of(cls, array: np.ndarray) -> "Records":
        return cls._make(array[name] for name in cls._fields)

    def write(self, step: VecStep) -> None:
        self.observation[:], mask = step.obs
        if mask is not None:
            self.action_mask[:] = mask
        self.successor[:], self.reward[:], self.valid[:] = step.successor, step.reward, step.valid
        self.terminated[:], self.truncated[:] = step.terminated, step.truncated

    def read(self, has_masks: bool, final_info: FinalInfo) -> VecStep:
        obs = Observation(self.observation.copy(), self.action_mask.copy() if has_masks else None)
        successor = self.successor.copy() if final_info else obs.observation
        flags = self.terminated.copy(), self.truncated.copy(), self.valid.copy()
        return VecStep(obs, successor, self.reward.copy(), *flags, final_info)


def map_records(descriptor: int, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(mmap.mmap(descriptor, 0), dtype)


class Shard:
    """Steps some of the environments, from their records and into them.

    `first` is the index of the first; `descriptor` is that of the shared memory, if there is any.
    """

    def __init__(self, envs: SyncVecEnv, first: int, descriptor: int | None) -> None:
        self._envs, self._first, self._descriptor = envs, first, descriptor

    @classmethod
    def open(
        cls,
        make_envs: Callable[[], list[GymEnv]],
        options: VecEnvOptions,
        first: int,
        descriptor: int | None,
    ) -> "Shard":
        envs = make_envs()
        with close_on_error(envs):
            return cls(SyncVecEnv(envs, options, first=first), first, descriptor)

    def layouts(self) -> tuple[ObservationLayout, ActionLayout]:
        return self._envs.observations, self._envs.actions

    def attach(self, dtype: np.dtype) -> None:
        size = self._envs.size
        if self._descriptor is None:
            self._array = np.zeros(size, dtype)
        else:
            self._array = map_records(self._descriptor, dtype)[self._first :][:size]
        self._records = Records.of(self._array)

    def reset(self, seed: int, dtype: np.dtype) -> Reply:
        """A reset as a step that did not happen, so that it can replace one lost in a crash."""
        self.attach(dtype)
        obs, size = self._envs.reset(seed), self._envs.size
        reward, false = np.zeros(size, np.float32), np.zeros(size, bool)
        return self._reply(VecStep(obs, obs.observation, reward, false, ~false, false, {}))

    def step(self, actions: bytes | None = None) -> Reply:
        rows = self._records.action
        if actions is not None:
            rows = np.frombuffer(actions, np.float32).reshape(rows.shape)
        return self._reply(self._envs.step(rows.copy()))

    def close(self) -> None:
        self._envs.close()

    def _reply(self, step: VecStep) -> Reply:
        self._records.write(step)
        final_info = {self._first + index: info for index, info in step.final_info.items()}
        data = self._array.tobytes() if self._descriptor is None else b""
        return step.obs.action_mask is not None, final_info, data
