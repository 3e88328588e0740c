"""Steps to and from workers, as plain bytes: pickling small arrays takes far longer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from surefoot.envs.observations import ObservationLayout
from surefoot.envs.sync_vec_env import SyncVecEnv
from surefoot.envs.vec_env import Observation, VecStep

Packed = tuple[Any, ...]


class WorkerVecEnv(SyncVecEnv):
    """The worker's side."""

    def spaces(self) -> tuple[Any, Any]:
        return self.observations.space, self.actions.space

    def step_packed(self, rows: bytes) -> Packed:
        return pack(self.step(np.frombuffer(bytearray(rows), np.float32).reshape(self.size, -1)))


def pack(step: VecStep) -> Packed:
    (observation, mask), successor, *others, final_info = step
    seen = observation.tobytes()
    led_to = seen if successor is observation else successor.tobytes()  # Then it is pickled once.
    masks = b"" if mask is None else mask.tobytes()
    return seen, masks, led_to, *(x.tobytes() for x in others), final_info


def unpack(parts: Sequence[Packed], starts: Sequence[int], layout: ObservationLayout) -> VecStep:
    """One step of all the workers, each with the index of its first environment."""
    *columns, infos = zip(*parts, strict=True)
    types: tuple[Any, ...] = layout.dtype, bool, layout.dtype, np.float32, bool, bool, bool
    seen, masks, led_to, reward, terminated, truncated, valid = (
        np.frombuffer(bytearray().join(column), dtype)
        for column, dtype in zip(columns, types, strict=True)
    )
    rows = len(reward), -1
    view = Observation(seen.reshape(rows), masks.reshape(rows) if len(masks) else None)
    final_info = {
        start + index: info
        for start, own in zip(starts, infos, strict=True)
        for index, info in own.items()
    }
    return VecStep(view, led_to.reshape(rows), reward, terminated, truncated, valid, final_info)
