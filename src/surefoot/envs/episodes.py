"""Whole episodes with their true scores, as `info["episode"]` gives them.

Wrappers may clip rewards, and end an episode at each lost life. A recorder beneath them, such as
Gymnasium's `RecordEpisodeStatistics` or Stable-Baselines3's `Monitor`, still sees the whole game.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from surefoot.base.console import warn
from surefoot.envs.spaces import Array
from surefoot.envs.vec_env import Info, numeric_entries

SUCCESS_KEYS = ("is_success", "success")
STATS_KEY = "surefoot_episode"
"""Where a recorder that Surefoot adds reports, as Gymnasium's refuses a key that is taken."""
CUT_SHORT = "episode: cut short"
"""The only entry of an episode cut by a crash, or to stagger the copies. It has no score."""
_SCORE, _LENGTH, _GOES_ON = _PRIVATE = "episode: r", "episode: l", "episode: goes on"

Entries = dict[str, float]
"""The numbers in an episode's last `info`."""


class Episode(NamedTuple):
    score: float
    length: int
    info: Entries
    is_recorded: bool = False
    """Whether the score is a recorder's, rather than the sum of the rewards."""

    @classmethod
    def ended_by(cls, entries: Entries, rewards: float, steps: int) -> "Episode | None":
        """From a `VecStep.final_info`, and the sums since the last; None if only a life ended."""
        if _GOES_ON in entries:
            return None
        if _SCORE not in entries:
            return cls(float(rewards), int(steps), entries)
        info = {key: value for key, value in entries.items() if key not in _PRIVATE}
        return cls(entries[_SCORE], int(entries[_LENGTH]), info, True)


class FinalInfoReader:
    """Gives one environment's `VecStep.final_info`, with private entries for `Episode`.

    A vector environment's recorders cannot be followed through their resets, so it only says that
    it `has_recorder`. There, an episode goes on if `info` says that lives are left.
    """

    def __init__(self, recorder: object = None, *, has_recorder: bool = False) -> None:
        self._recorder, self._expects_scores = recorder, has_recorder

    def read(self, info: Info, truncated: bool, outer: Info | None = None) -> Entries:
        """`outer` is where a vector environment's own recorder reports."""
        entries = numeric_entries(info)
        for statistics in (info.get(STATS_KEY), info.get("episode"), (outer or {}).get("episode")):
            found = numeric_entries(statistics) if isinstance(statistics, dict) else {}
            if "r" in found and "l" in found:
                self._expects_scores = True
                return entries | {_SCORE: found["r"], _LENGTH: found["l"]}
        if so_far := _recorded_so_far(self._recorder):
            return entries | {_SCORE: so_far[0], _LENGTH: so_far[1], _GOES_ON: 1}
        if self._expects_scores and not truncated and entries.get("lives", 0) > 0:
            return entries | {_GOES_ON: 1}
        if self._expects_scores and outer is not None:
            warn(
                "An episode ended without info['episode'], which others have, so its return is "
                "the sum of its rewards. Let no wrapper above the recorder end an episode."
            )
        return entries

    def after_reset(self, entries: Entries) -> None:
        """If the reset reached the recorder, then a wrapper above it ended the whole episode."""
        so_far = _recorded_so_far(self._recorder)
        if so_far and _GOES_ON in entries and so_far[1] < entries[_LENGTH]:
            del entries[_GOES_ON]


def find_recorder(env: object) -> object | None:
    """The outermost wrapper, of `env` or of a vector's first copy, that reports whole episodes."""
    for layer in _layers(env):
        own = vars(layer)
        if (
            own.get("records_episodes")
            or hasattr(type(layer), "records_episodes")
            or {"rewards", "results_writer"} <= own.keys()  # Stable-Baselines3's Monitor.
            or (own.get("_stats_key") in ("episode", STATS_KEY) and not hasattr(layer, "num_envs"))
        ):
            return layer
    return None


def _recorded_so_far(recorder: Any) -> tuple[float, int] | None:
    """The score and the length of the episode in progress."""
    if recorder is None:
        return None
    if "results_writer" in vars(recorder):
        return float(sum(recorder.rewards)), len(recorder.rewards)
    return np.asarray(recorder.episode_returns).item(), int(recorder.episode_lengths)


def _layers(env: Any) -> Iterator[Any]:
    seen = set()
    while hasattr(env, "__dict__") and id(env) not in seen:
        seen.add(id(env))
        yield env
        if isinstance(env, gymnasium.Env) and not isinstance(env, gymnasium.Wrapper):
            return  # Whatever it holds is its own affair.
        own = vars(env)
        copies = own["envs"] if isinstance(own.get("envs"), list) else []
        env = next(
            (own[k] for k in ("env", "venv", "foreign") if k in own), next(iter(copies), None)
        )


class EpisodeTracker:
    """Follows the episodes of some environments from one rollout to the next."""

    def __init__(self, size: int) -> None:
        self._before = np.zeros((2, size))
        """The rewards and the steps of each episode in progress, before this rollout."""

    def add(
        self, reward: Array, valid: Array, endings: Sequence[tuple[int, int, Entries]]
    ) -> list[Episode]:
        """The episodes that finished. Each of `endings` has a time, a copy and its final info."""
        sums, episodes = np.cumsum([reward, valid], axis=1, dtype=float), []
        lost = [(time, index, {CUT_SHORT: 1.0}) for time, index in np.argwhere(~valid).tolist()]
        for time, index, entries in sorted([*endings, *lost], key=lambda ending: ending[:2]):
            totals = self._before[:, index] + sums[:, time, index]
            if episode := Episode.ended_by(entries, *totals):
                if CUT_SHORT not in entries:
                    episodes.append(episode)
                self._before[:, index] -= totals
        self._before += sums[:, -1]
        return episodes


def success_rate(infos: Sequence[Mapping[str, float]]) -> float | None:
    """The fraction of last `infos` with a true `is_success` or `success`, if any has the key."""
    key = next((key for key in SUCCESS_KEYS if any(key in info for info in infos)), None)
    return None if key is None else sum(bool(info.get(key)) for info in infos) / len(infos)


def mean_entries(infos: Sequence[Mapping[str, float]]) -> Entries:
    """The mean of each number, over the `infos` that have it."""
    keys = dict.fromkeys(key for info in infos for key in info)
    return {key: float(np.mean([info[key] for info in infos if key in info])) for key in keys}


def info_metrics(infos: Sequence[Mapping[str, float]], keys: Sequence[str]) -> dict[str, float]:
    """`success_rate`, and `info/<key>` for each of `keys`, where the episodes have them."""
    rate, means = success_rate(infos), mean_entries(infos) if keys else {}
    chosen = {f"info/{key}": means[key] for key in keys if np.isfinite(means.get(key, np.nan))}
    return chosen if rate is None else {"success_rate": rate} | chosen


def warn_of_missing_keys(metrics: Mapping[str, object], keys: Sequence[str]) -> None:
    for key in keys:
        if f"info/{key}" not in metrics:
            warn(f"No episode ended with a number under info[{key!r}], so it is not logged.")
