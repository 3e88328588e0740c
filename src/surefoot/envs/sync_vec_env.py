"""Environments stepped one after another in this process."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from gymnasium import Env

from surefoot.base.errors import InputError
from surefoot.base.seeds import derive_seed
from surefoot.envs.actions import ActionLayout
from surefoot.envs.factory import EnvFactory
from surefoot.envs.masks import MaskReader, find_mask_reader, pack_mask, refuse_late_mask
from surefoot.envs.observations import ObservationLayout
from surefoot.envs.vec_env import Observation, VecEnvOptions, VecStep, numbers_in


class SyncVecEnv:
    """`first` is the index of the first environment among all of a run's; it sets their seeds."""

    def __init__(
        self,
        envs: Sequence[Env[Any, Any]],
        options: VecEnvOptions,
        *,
        first: int = 0,
        owned: bool = True,
    ) -> None:
        self.envs, self.size = envs, len(envs)
        self.observations = ObservationLayout(envs[0].observation_space)
        self.actions = ActionLayout(envs[0].action_space, rescale=options.rescale_actions)
        self.identities = {id(env.unwrapped) for env in envs}
        self._first, self._owned = first, owned
        self._wants_masks = options.action_masks and self.actions.options > 0
        self._mask_readers: list[MaskReader] = []
        self._valid = np.ones(self.size, bool)

    @classmethod
    def open(
        cls, env_factory: EnvFactory, indices: range, options: VecEnvOptions, *, first: int
    ) -> Self:
        return cls(env_factory.make_gymnasium(indices), options, first=first)

    def reset(self, seed: int) -> Observation:
        rows, masks, self._mask_readers = [], [], []
        for index, env in enumerate(self.envs, self._first):
            result = env.reset(seed=derive_seed(seed, "environment", index))
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
                raise InputError(f"{env}.reset must return (observation, info), not {result!r}.")
            rows.append(self.observations.pack(result[0]))
            if self._wants_masks and (reader := find_mask_reader(env, result[1])):
                self._mask_readers.append(reader)
                masks.append(pack_mask(reader(result[1]), self.actions))
        return Observation(np.array(rows), np.array(masks) if masks else None)

    def step(self, rows: np.ndarray, playing: np.ndarray | None = None) -> VecStep:
        """Given `playing`, only those environments take a step, and none is reset."""
        pack, valid = self.observations.pack, self._valid if playing is None else playing
        successor = following = np.zeros(
            (self.size, self.observations.size), self.observations.dtype
        )
        reward = np.zeros(self.size, np.float32)
        terminated, truncated = np.zeros(self.size, bool), np.zeros(self.size, bool)
        masks = np.ones((self.size, self.actions.options), bool) if self._mask_readers else None
        actions, restarts, final_info = self.actions.decode_each(rows), {}, {}
        for index in range(self.size) if playing is None else playing.nonzero()[0].tolist():
            env = self.envs[index]
            result: Any = env.step(actions[index])
            try:
                observation, gain, terminal, cut, info = result
                reward[index] = gain if isinstance(gain, float) else float(np.asarray(gain).item())
            except (TypeError, ValueError):
                raise InputError(
                    f"{env}.step must return (observation, reward, terminated, truncated, info) "
                    f"with one number as the reward, not {result!r}."
                ) from None
            successor[index] = pack(observation)  # Before the reset, which may reuse the array.
            if terminal or cut:
                terminated[index], truncated[index] = bool(terminal), bool(cut)
                final_info[index] = numbers_in(info)
                if playing is not None:
                    continue
                observation, info = env.reset()
                restarts[index] = pack(observation)
            if masks is not None:
                masks[index] = pack_mask(self._mask_readers[index](info), self.actions)
            elif self._wants_masks:
                refuse_late_mask(info)
        if restarts:
            following = successor.copy()
            following[list(restarts)] = list(restarts.values())
        view = Observation(following, masks)
        return VecStep(view, successor, reward, terminated, truncated, valid, final_info)

    def close(self) -> None:
        if self._owned:
            for env in self.envs:
                env.close()
