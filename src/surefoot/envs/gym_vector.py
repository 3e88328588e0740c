"""A user's ready vector environment, in any of Gymnasium's three autoreset modes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from surefoot.base.errors import InputError
from surefoot.base.seeds import derive_seed, rng_for
from surefoot.envs.actions import ActionLayout
from surefoot.envs.masks import INFO_KEY, METHOD, mask_from_info, pack_mask, refuse_late_mask
from surefoot.envs.observations import ObservationLayout
from surefoot.envs.vec_env import Observation, VecEnvOptions, VecStep, numbers_in


class GymVectorAdapter:
    def __init__(
        self, envs: VectorEnv[Any, Any, Any], options: VecEnvOptions, *, owned: bool
    ) -> None:
        self.envs, self.size = envs, envs.num_envs
        self.observations = ObservationLayout(envs.single_observation_space)
        self.actions = ActionLayout(envs.single_action_space, rescale=options.rescale_actions)
        self._mode = _autoreset_mode(envs)
        self._owned = owned
        self.identities = {
            id(envs.unwrapped),
            *(id(env.unwrapped) for env in getattr(envs.unwrapped, "envs", ())),
        }
        self._wants_masks = options.action_masks and self.actions.options > 0
        self._mask_source: str | None = None
        self._last_masks: np.ndarray | None = None
        self._pending = np.zeros(self.size, bool)
        """In next-step mode: whose next call resets instead of stepping."""

    def reset(self, seed: int) -> Observation:
        if self._pending.any() and getattr(self.envs.unwrapped, "shared_memory", None) is False:
            # Such an AsyncVectorEnv keeps a pending reset across `reset`, and would swallow the
            # first action. Let it happen now.
            rows = self.actions.draw_uniform(rng_for(seed, "flush"), self.size, self._last_masks)
            self.envs.step(self.actions.decode(rows))
        self._pending = np.zeros(self.size, bool)
        observation, info = self.envs.reset(seed=derive_seed(seed, "environment"))
        if self._wants_masks:
            self._mask_source = INFO_KEY if INFO_KEY in _info_of(info, 0) else self._mask_method()
        return Observation(self._pack(observation), self._masks(info, self._pending))

    def step(self, rows: np.ndarray) -> VecStep:
        observation, reward, terminated, truncated, info = self.envs.step(self.actions.decode(rows))
        valid = ~self._pending
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        reward = np.where(valid, reward, 0.0).astype(np.float32)
        ended = terminated | truncated
        successor = following = self._pack(observation)
        last = {int(i): _info_of(info, i) for i in np.flatnonzero(ended)}
        final_info = {i: numbers_in(own.get("final_info", own)) for i, own in last.items()}
        masks = self._masks(info, ended)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._pending, self._last_masks = ended, masks
        elif ended.any():
            if self._mode is AutoresetMode.SAME_STEP:
                successor = following.copy()
                successor[ended] = [self.observations.pack(o["final_obs"]) for o in last.values()]
            else:
                observation, info = self.envs.reset(options={"reset_mask": ended.copy()})
                following = np.where(ended[:, None], self._pack(observation), successor)
            if masks is not None:
                masks[ended] = self._masks(info, ~ended)[ended]
        view = Observation(following, masks)
        return VecStep(view, successor, reward, terminated, truncated | ~valid, valid, final_info)

    def close(self) -> None:
        if self._owned:
            self.envs.close()

    def _pack(self, observation: Any) -> np.ndarray:
        return np.asarray(self.observations.pack(observation, (self.size,)))

    def _mask_method(self) -> str | None:
        inner: Any = self.envs.unwrapped
        offers = hasattr(inner, "call") and all(inner.call("has_wrapper_attr", METHOD))
        return METHOD if offers else None

    def _masks(self, info: Any, skip: np.ndarray) -> Any:
        """Each environment's mask; everything is allowed in those that `skip` marks."""
        if self._mask_source is None:
            if self._wants_masks:
                refuse_late_mask(info if isinstance(info, Mapping) else info[0])
            return None
        inner: Any = self.envs.unwrapped
        called = inner.call(METHOD) if self._mask_source == METHOD else None
        masks = np.ones((self.size, self.actions.options), bool)
        for index in np.flatnonzero(~skip):
            mask = called[index] if called else mask_from_info(_info_of(info, index))
            masks[index] = pack_mask(mask, self.actions)
        return masks


def _autoreset_mode(envs: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    # The attribute comes first: some releases share one `metadata` among all vectors of a class.
    mode = getattr(envs.unwrapped, "autoreset_mode", envs.metadata.get("autoreset_mode"))
    if mode is None:
        raise InputError(
            f"{envs} does not say when it resets. Set its metadata['autoreset_mode'] to a "
            "gymnasium.vector.AutoresetMode."
        )
    return AutoresetMode(mode)


def _info_of(info: Any, index: Any) -> dict[str, Any]:
    """One environment's `info`, out of Gymnasium's arrays and their `_key` presence flags."""
    if isinstance(info, list):  # As Gymnasium's DictInfoToList gives it.
        return dict(info[index])
    own = {}
    for key, values in info.items():
        if str(key).startswith("_") or (f"_{key}" in info and not info[f"_{key}"][index]):
            continue
        if isinstance(values, Mapping):
            own[key] = _info_of(values, index)
        elif isinstance(values, np.ndarray) and values.ndim:
            own[key] = values[index]
    return own
