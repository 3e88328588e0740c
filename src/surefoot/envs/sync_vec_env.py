"""Environments stepped one after another in this process."""

from collections.abc import Sequence

import numpy as np

from surefoot.base.seeds import derive_seed
from surefoot.envs.actions import ActionLayout
from surefoot.envs.checks import checked_reset, checked_step
from surefoot.envs.episodes import CUT_SHORT, FinalInfoReader, find_recorder
from surefoot.envs.masks import MaskReader, find_mask_reader, pack_mask, refuse_late_mask
from surefoot.envs.observations import ObservationLayout
from surefoot.envs.spaces import GymEnv
from surefoot.envs.vec_env import Info, Observation, VecEnvOptions, VecStep, close_all
from surefoot.envs.wrappers import time_limit


class SyncVecEnv:
    """`first` is the index of the first environment among all of a run's, which sets the seeds.

    `close` closes the environments only if they are `owned`.
    """

    def __init__(
        self, envs: Sequence[GymEnv], options: VecEnvOptions, *, first: int = 0, owned: bool = True
    ) -> None:
        self.envs, self.size = envs, len(envs)
        self.observations = ObservationLayout(envs[0].observation_space)
        self.actions = ActionLayout(envs[0].action_space, rescale=options.rescale_actions)
        self.identities = {id(env.unwrapped) for env in envs}
        self._first, self._owned = first, owned
        self._wants_masks = options.action_masks and self.actions.options > 0
        self._mask_readers: list[MaskReader] = []
        self._final_readers = [FinalInfoReader(find_recorder(env)) for env in envs]
        self._all_valid = np.ones(self.size, bool)
        self._stagger, self._steps = options.stagger, 0
        self._cuts: dict[int, int | None] = {}
        """For each environment in its first episode, the step at which that is cut."""

    def reset(self, seed: int) -> Observation:
        rows, masks = [], []
        self._mask_readers, self._steps = [], 0
        for index, env in enumerate(self.envs, self._first):
            if self._stagger:
                self._cuts[index - self._first] = self._stagger.first_length(index, time_limit(env))
            observation, info = checked_reset(env, seed=derive_seed(seed, "environment", index))
            rows.append(self.observations.pack(observation))
            if self._wants_masks and (reader := find_mask_reader(env, info)):
                self._mask_readers.append(reader)
                masks.append(pack_mask(reader(info), self.actions))
        return Observation(np.array(rows), np.array(masks) if masks else None)

    def step(
        self, rows: np.ndarray, active: np.ndarray | None = None, is_last: bool = False
    ) -> VecStep:
        """If `active` is given, only the environments that it marks step, and none is reset.

        With `is_last`, the caller cuts the episodes here, and so gets each one's `final_info`.
        """
        pack = self.observations.pack
        actions = self.actions.decode_each(rows)
        successor = np.zeros((self.size, self.observations.size), self.observations.dtype)
        rewards = np.zeros(self.size, np.float32)
        terminations, truncations = np.zeros(self.size, bool), np.zeros(self.size, bool)
        masks = np.ones((self.size, self.actions.options), bool) if self._mask_readers else None
        reset_rows, final_info, cuts = {}, {}, self._cuts
        self._steps += 1
        for index in range(self.size) if active is None else active.nonzero()[0].tolist():
            env = self.envs[index]
            observation, reward, terminated, truncated, info = checked_step(env, actions[index])
            rewards[index] = reward
            successor[index] = pack(observation)  # Before the reset, which may reuse the array.
            is_cut = cuts.get(index) == self._steps and not (terminated or truncated)
            if terminated or truncated or is_last or is_cut:
                cuts.pop(index, None)
                terminations[index], truncations[index] = terminated, truncated or is_cut
                reader = self._final_readers[index]
                final_info[index] = {CUT_SHORT: 1.0} if is_cut else reader.read(info, truncated)
                if active is not None:
                    continue
                observation, info = _reset_early(env) if is_cut else checked_reset(env)
                reader.after_reset(final_info[index])
                reset_rows[index] = pack(observation)
            if masks is not None:
                masks[index] = pack_mask(self._mask_readers[index](info), self.actions)
            elif self._wants_masks:
                refuse_late_mask(info)
        next_rows = successor
        if reset_rows:
            next_rows = successor.copy()
            next_rows[list(reset_rows)] = list(reset_rows.values())
        obs = Observation(next_rows, masks)
        valid = self._all_valid if active is None else active
        return VecStep(obs, successor, rewards, terminations, truncations, valid, final_info)

    def take_over_from(self, other: "SyncVecEnv") -> None:
        """Carry on the episodes of `other`, whose first environments are these."""
        self._mask_readers = other._mask_readers[: self.size]
        self._final_readers = other._final_readers[: self.size]
        self._cuts, self._steps = other._cuts, other._steps

    def close(self) -> None:
        if self._owned:
            close_all(self.envs)


def _reset_early(env: GymEnv) -> tuple[object, Info]:
    try:
        return checked_reset(env)
    except Exception as error:
        error.add_note("This reset came before the episode's end. Try stagger_resets=False.")
        raise
