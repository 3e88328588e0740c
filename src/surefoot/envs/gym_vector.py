"""A user's Gymnasium vector environment as a `VecEnv`, in any of the three autoreset modes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from surefoot.base.errors import InputError
from surefoot.base.seeds import derive_seed, rng_for
from surefoot.envs.actions import ActionLayout
from surefoot.envs.checks import checked_batch, checked_call, checked_info
from surefoot.envs.episodes import FinalInfoReader, find_recorder
from surefoot.envs.masks import MASK_METHOD, mask_from_info, pack_mask, refuse_late_mask
from surefoot.envs.observations import MASK_KEY, ObservationLayout
from surefoot.envs.spaces import GymVectorEnv
from surefoot.envs.vec_env import Info, Observation, VecEnvOptions, VecStep


class GymVectorAdapter:
    """`close` closes `envs` only if it is `owned`."""

    def __init__(self, envs: GymVectorEnv, options: VecEnvOptions, *, owned: bool) -> None:
        self.envs, self.size = envs, envs.num_envs
        self.observations = ObservationLayout(envs.single_observation_space)
        self.actions = ActionLayout(envs.single_action_space, rescale=options.rescale_actions)
        self._mode, self._owned = _autoreset_mode(envs), owned
        copies = getattr(envs.unwrapped, "envs", ())
        self.identities = {id(env.unwrapped) for env in (envs, *copies)}
        self._call: Any = getattr(envs.unwrapped, "call", None)
        """Calls a method of every environment, in the vector environments that can."""
        has_recorder = find_recorder(envs) is not None or self._has_remote_recorder()
        self._final_reader = FinalInfoReader(has_recorder=has_recorder)
        self._wants_masks = options.action_masks and self.actions.options > 0
        self._mask_source: str | None = None
        self._last_masks: np.ndarray | None = None
        self._pending_reset = np.zeros(self.size, bool)
        """In next-step mode, the environments whose next call resets instead of stepping."""

    def reset(self, seed: int) -> Observation:
        unshared = getattr(self.envs.unwrapped, "shared_memory", None) is False
        if unshared and self._pending_reset.any():
            # Such an AsyncVectorEnv keeps a pending reset across `reset`, and would swallow the
            # first action. Let it happen now.
            rows = self.actions.draw_uniform(rng_for(seed, "flush"), self.size, self._last_masks)
            self.envs.step(self.actions.decode(rows))
        self._pending_reset = np.zeros(self.size, bool)
        rows, info = self._reset(seed=derive_seed(seed, "environment"))
        if self._wants_masks:
            self._mask_source = self._find_mask_source(info)
        return Observation(rows, self._masks(info, skip=self._pending_reset))

    def step(self, rows: np.ndarray) -> VecStep:
        envs, action = self.envs, self.actions.decode(rows)
        observation, reward, terminated, truncated, info = checked_call(envs, "step", action)
        reward = checked_batch(envs, "reward", reward)
        terminated = checked_batch(envs, "terminated", terminated)
        truncated = checked_batch(envs, "truncated", truncated)
        info = self._checked_info("step", info)
        valid = ~self._pending_reset
        reward = np.where(valid, reward, 0.0).astype(np.float32)
        done = terminated | truncated
        successor = next_rows = np.asarray(self.observations.pack(observation, (self.size,)))
        done_infos = {int(index): _info_of(info, index) for index in np.flatnonzero(done)}
        final_info = {
            index: self._final_reader.read(own.get("final_info", own), truncated[index], own)
            for index, own in done_infos.items()
        }
        masks = self._masks(info, skip=done)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._pending_reset, self._last_masks = done, masks
        elif done.any():
            if self._mode is AutoresetMode.SAME_STEP:
                successor = next_rows.copy()
                successor[done] = [self._final_observation(own) for own in done_infos.values()]
            else:
                reset_rows, info = self._reset(options={"reset_mask": done.copy()})
                next_rows = np.where(done[:, None], reset_rows, successor)
            if masks is not None:  # Each side allows everything where it is skipped.
                masks &= self._masks(info, skip=~done)
        obs = Observation(next_rows, masks)
        return VecStep(obs, successor, reward, terminated, truncated | ~valid, valid, final_info)

    def close(self) -> None:
        if self._owned:
            self.envs.close()

    def _reset(self, **options: object) -> tuple[np.ndarray, Info | list[Info]]:
        observation, info = checked_call(self.envs, "reset", **options)
        info = self._checked_info("reset", info)
        return np.asarray(self.observations.pack(observation, (self.size,))), info

    def _checked_info(self, method: str, info: object) -> Info | list[Info]:
        if isinstance(info, list) and len(info) == self.size:  # As from DictInfoToList.
            return [checked_info(self.envs, method, own) for own in info]
        return checked_info(self.envs, method, info)

    def _final_observation(self, info: Info) -> np.ndarray:
        if "final_obs" not in info:
            raise InputError(
                f"{self.envs}.step must return info['final_obs'] when an episode ends, as its "
                f"autoreset mode is SAME_STEP, but info is {info!r:.200}."
            )
        return np.asarray(self.observations.pack(info["final_obs"]))

    def _has_remote_recorder(self) -> bool:
        """Copies in other processes are known by an attribute of each kind of recorder."""
        is_remote = isinstance(self.envs.unwrapped, AsyncVectorEnv) or hasattr(
            self.envs.unwrapped, "foreign"
        )
        names = ("_stats_key", "results_writer") if is_remote and self._call else ()
        return any(all(self._call("has_wrapper_attr", name)) for name in names)

    def _find_mask_source(self, info: Info | list[Info]) -> str | None:
        if MASK_KEY in _info_of(info, 0):
            return MASK_KEY
        if self._call is not None and all(self._call("has_wrapper_attr", MASK_METHOD)):
            return MASK_METHOD
        return None

    def _masks(self, info: Info | list[Info], *, skip: np.ndarray) -> np.ndarray | None:
        """Each environment's mask, if they have any. Those that `skip` marks allow everything."""
        if self._mask_source is None:
            if self._wants_masks:
                refuse_late_mask(info[0] if isinstance(info, list) else info)
            return None
        called = None
        if self._call is not None and self._mask_source == MASK_METHOD:
            called = self._call(MASK_METHOD)
        masks = np.ones((self.size, self.actions.options), bool)
        for index in np.flatnonzero(~skip):
            mask = mask_from_info(_info_of(info, index)) if called is None else called[index]
            masks[index] = pack_mask(mask, self.actions)
        return masks


def _autoreset_mode(envs: GymVectorEnv) -> AutoresetMode:
    # The attribute comes first: some releases share one `metadata` among all vectors of a class.
    mode = getattr(envs.unwrapped, "autoreset_mode", envs.metadata.get("autoreset_mode"))
    if mode is None:
        raise InputError(
            f"{envs} does not say when it resets. Set its metadata['autoreset_mode'] to a "
            "gymnasium.vector.AutoresetMode."
        )
    return AutoresetMode(mode)


def _info_of(info: Info | list[Info], index: int | np.integer) -> Info:
    """One environment's `info`, out of Gymnasium's arrays and their `_key` presence flags."""
    if isinstance(info, list):
        return info[index]
    own = {}
    for key, values in info.items():
        if str(key).startswith("_") or (f"_{key}" in info and not info[f"_{key}"][index]):
            continue
        if isinstance(values, Mapping):
            own[key] = _info_of(dict(values), index)
        elif isinstance(values, np.ndarray) and values.ndim:
            own[key] = values[index]
    return own
