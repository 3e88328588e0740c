"""EnvPool's and Stable-Baselines3's vector environments, behind Gymnasium's interface."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from surefoot.base.console import warn
from surefoot.base.errors import InputError
from surefoot.envs.vec_env import Info


class ForeignVectorEnv(VectorEnv[Any, Any, Any]):
    def __init__(self, envs: Any, mode: AutoresetMode, label: str) -> None:
        self.foreign, self.label, self.num_envs = envs, label, envs.num_envs
        self.metadata = {"autoreset_mode": mode}
        self.single_observation_space = envs.observation_space
        self.single_action_space = envs.action_space
        self.observation_space = batch_space(envs.observation_space, self.num_envs)
        self.action_space = batch_space(envs.action_space, self.num_envs)

    def close_extras(self, **_: object) -> None:
        self.foreign.close()

    def __del__(self) -> None:
        """Gymnasium would close it here, and it may be the user's own."""


class EnvPool(ForeignVectorEnv):
    """A pool's seeds are fixed when it is made."""

    def __init__(self, pool: Any) -> None:
        if pool.is_async or pool.config.get("max_num_players", 1) > 1:
            raise InputError(
                "An EnvPool must be synchronous, and have one player. Leave out its batch_size."
            )
        super().__init__(
            pool, AutoresetMode.NEXT_STEP, type(pool).__name__.replace("Gymnasium", "")
        )
        self.records_episodes = "episodic_life" in pool.config
        self._scores = np.zeros(self.num_envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Info]:
        observation, info = self.foreign.reset()
        self._forget(info["elapsed_step"] == 0)
        return observation, _without_bookkeeping(info)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        observation, reward, terminated, truncated, info = self.foreign.step(actions)
        if self.records_episodes:  # Its Atari games give the unclipped reward and the true ending.
            self._scores += info["reward"]
            over = (info["terminated"] > 0) | truncated
            info |= {
                "episode": {"r": self._scores.copy(), "l": info["elapsed_step"]},
                "_episode": over,
            }
            self._forget(over)
        return observation, reward, terminated, truncated, _without_bookkeeping(info)

    def _forget(self, games: np.ndarray) -> None:
        self._scores[games] = 0


class SB3VecEnv(ForeignVectorEnv):
    def __init__(self, envs: Any) -> None:
        spec = envs.get_attr("spec", [0])[0] if envs.has_attr("spec") else None
        super().__init__(envs, AutoresetMode.SAME_STEP, getattr(spec, "id", type(envs).__name__))
        if getattr(envs, "norm_obs", False):
            warn(
                "The statistics of VecNormalize are not saved with a policy. Leave it out, as "
                "normalize_observations and normalize_rewards do the same and save them."
            )

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None:
            self.foreign.seed(seed % 2**31)
        return self.foreign.reset(), self._reset_infos()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        observation, reward, done, given = self.foreign.step(actions)
        infos, truncated = [dict(info) for info in given], np.zeros(self.num_envs, bool)
        for index in np.flatnonzero(done):
            last = infos[index]
            truncated[index] = last.pop("TimeLimit.truncated", False)
            final = (
                {"final_obs": last.pop("terminal_observation")}
                if "terminal_observation" in last
                else {}
            )
            infos[index] = self._reset_infos()[index] | final | {"final_info": last}
        return observation, reward, np.asarray(done, bool) & ~truncated, truncated, infos

    def call(self, name: str, *arguments: object) -> list[Any]:
        return list(self.foreign.env_method(name, *arguments))

    def _reset_infos(self) -> list[Info]:
        return [dict(info or {}) for info in self.foreign.unwrapped.reset_infos]


def _without_bookkeeping(info: Info) -> Info:
    return {key: value for key, value in info.items() if key not in ("env_id", "players")}
