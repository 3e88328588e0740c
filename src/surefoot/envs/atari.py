"""The standard preprocessing of Atari games (Mnih et al. 2015), on one game or on ALE's vector."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorWrapper
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from surefoot.base.extras import import_extra
from surefoot.envs.spaces import GymEnv, GymVectorEnv
from surefoot.envs.vec_env import Info
from surefoot.workers.threads import available_cores

FRAME_SKIP, STACK = 4, 4
_VECTOR_ARGUMENTS = {
    *("game", "frameskip", "repeat_action_probability"),
    *("full_action_space", "max_num_frames_per_episode"),
}


def preprocess(env: GymEnv) -> GymEnv:
    """Runs record this name."""
    import_extra("cv2", extra="atari", purpose="Preprocessing Atari frames")
    game: Any = env.unwrapped
    skip, game._frameskip = _frame_skip(game._frameskip), 1  # Two frames are pooled, so skip here.
    return _OneGame(FrameStackObservation(AtariPreprocessing(env, frame_skip=skip), STACK))


def make_vector(kwargs: Mapping[str, Any], count: int) -> GymVectorEnv | None:
    """The same in ALE's own threads; None if its vector environment lacks one of `kwargs`."""
    ale = import_extra("ale_py", extra="atari", purpose="Atari")
    if not (kwargs.keys() <= _VECTOR_ARGUMENTS and hasattr(ale, "ALEVectorInterface")):
        return None
    games = ale.AtariVectorEnv(
        **{**kwargs, "frameskip": _frame_skip(kwargs.get("frameskip"))},
        num_envs=count,
        num_threads=min(count, available_cores()),
        stack_num=STACK,
        reward_clipping=False,
        use_fire_reset=False,
        autoreset_mode=AutoresetMode.SAME_STEP,
    )
    return _Games(games)


class _Lives:
    """Each life is an episode that begins with FIRE, and each game's score is kept unclipped."""

    def __init__(self, actions: Sequence[str], count: int) -> None:
        self._fire = actions.index("FIRE") if "FIRE" in actions else None
        self._lives, self._fresh = np.zeros(count, int), np.ones(count, bool)
        self.scores, self.lengths = np.zeros(count), np.zeros(count, int)

    def start(self, lives: Any) -> None:
        self._lives[:], self._fresh[:], self.scores[:], self.lengths[:] = lives, True, 0, 0

    def actions(self, chosen: Any) -> Any:
        """Games such as Breakout wait for FIRE, which a greedy policy might never press."""
        return chosen if self._fire is None else np.where(self._fresh, self._fire, chosen)

    def record(self, reward: Any, over: Any, lives: Any) -> tuple[np.ndarray, Info]:
        """Where a life was lost in a game that goes on, and the statistics so far."""
        lost = np.logical_not(over) & (lives < self._lives) & (lives > 0)
        statistics = {"r": self.scores + reward, "l": self.lengths + 1}
        self.scores, self.lengths = (np.where(over, 0, x) for x in statistics.values())
        self._lives[:], self._fresh = lives, lost | over
        return lost, statistics


class _OneGame(gymnasium.Wrapper[Any, Any, Any, Any]):
    records_episodes = True

    def __init__(self, env: GymEnv) -> None:
        super().__init__(env)
        is_discrete = isinstance(env.action_space, gymnasium.spaces.Discrete)
        self._lives = _Lives(
            env.get_wrapper_attr("get_action_meanings")() if is_discrete else [], 1
        )
        self._going_on: tuple[Any, Info] | None = None

    @property
    def episode_returns(self) -> float:
        """Of the game so far, as in Gymnasium's `RecordEpisodeStatistics`."""
        return float(self._lives.scores[0])

    @property
    def episode_lengths(self) -> int:
        return int(self._lives.lengths[0])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Info]:
        """After a lost life the game goes on, unless there is a seed."""
        result, self._going_on = self._going_on, None
        if result is None or seed is not None:
            result = self.env.reset(seed=seed, options=options)
            self._lives.start(result[1]["lives"])
        return result

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        action = self._lives.actions([action])[0]
        observation, reward, terminated, truncated, info = self.env.step(action)
        (lost,), statistics = self._lives.record(reward, terminated or truncated, info["lives"])
        self._going_on = (observation, info) if lost else None
        if terminated or truncated:
            info = info | {"episode": {key: x.item() for key, x in statistics.items()}}
        return observation, float(np.sign(float(reward))), terminated or bool(lost), truncated, info


class _Games(VectorWrapper):
    records_episodes = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._lives = _Lives([action.name for action in env.ale.get_action_set()], env.num_envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Info]:
        observation, info = self.env.reset(seed=None if seed is None else seed % 2**30)
        self._lives.start(info["lives"])
        return observation, {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        observation, reward, terminated, truncated, info = self.env.step(
            self._lives.actions(actions)
        )
        over, last = terminated | truncated, observation
        lost, statistics = self._lives.record(reward, over, info["lives"])
        if over.any():
            last = np.where(over[:, None, None, None], info["final_obs"], observation)
        info = {"final_obs": last, "lives": info["lives"], "episode": statistics, "_episode": over}
        return observation, np.sign(reward), terminated | lost, truncated, info


def _frame_skip(own: object) -> int:
    """The game's own, unless it skips no frames, or a random number of them."""
    return own if isinstance(own, int) and own > 1 else FRAME_SKIP
