"""Whole games' scores, success rates and `info_keys`."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import surefoot
from surefoot.cli.main import run
from surefoot.envs.episodes import EpisodeTracker

from compiled_tasks import Walk
from families import Bandit, meta_train
from helpers import SMALL_FLAGS, TASKS, first_rollout, rows, small, train
from tasks import Anything, Counter, Lives, Scale, game

GAMES = {
    "gymnasium": game,
    "monitor": lambda: game(Monitor),
    "next-step": lambda: SyncVectorEnv([game] * 4),
    "same-step": lambda: SyncVectorEnv([game] * 4, autoreset_mode=AutoresetMode.SAME_STEP),
    "sb3": lambda: DummyVecEnv([lambda: game(Monitor)] * 4),
}


@pytest.mark.parametrize("kind", [*GAMES, "workers"])
def test_returns_are_those_of_whole_games(kind):
    env, workers = GAMES.get(kind, game), 2 * (kind == "workers")
    sizes = {"rollout_steps": 8, "eval_episodes": 2}
    policy = train(env, 160, out="run", workers=workers, **sizes)
    first, *later = rows("run")
    assert (first["episodes"], first["episode_return"]) == (0, None)  # Only lives have ended.
    assert {(row["episode_return"], row["episode_length"]) for row in later} <= {
        (120, 12),
        (None, None),
    }
    assert later[0]["episodes"] == 4
    assert (later[-1]["eval_return"], later[-1]["eval_length"]) == (120, 12)
    assert surefoot.evaluate(policy, env, 2).returns == [120, 120]


def test_learning_still_sees_the_clipped_lives():
    batch = first_rollout(game)
    assert (batch.reward == 1).all()
    np.testing.assert_array_equal(batch.terminated[:, 0], np.arange(1, 17) % 4 == 0)


class GivesUp(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, info["time"] == 3, truncated, info


@pytest.mark.parametrize("outer", [GivesUp, lambda env: TimeLimit(env, 3)])
@pytest.mark.parametrize("recorder", [RecordEpisodeStatistics, Monitor])
def test_an_episode_that_ends_above_the_recorder_still_counts(outer, recorder):
    train(Lives, 64, out="run", wrappers=[recorder, Scale, outer], eval_episodes=1)
    assert [rows("run")[0][key] for key in ("episode_return", "eval_return")] == [30, 30]


def test_in_a_vector_it_counts_with_a_warning():
    def make():
        return TerminateAtTheLimit(TimeLimit(RecordEpisodeStatistics(Counter(9)), 3))

    with pytest.warns(UserWarning, match=r"ended without info\['episode'\]"):
        train(SyncVectorEnv([make] * 4), 64, out="run")
    assert rows("run")[0]["episode_return"] == 3


class TerminateAtTheLimit(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, truncated, False, info


def test_a_recorder_is_not_known_by_its_name():
    train(Counter, 64, out="run", wrappers=[type("Monitor", (gymnasium.Wrapper,), {})])
    assert rows("run")[0]["episode_return"] == 5


def test_sb3s_vector_keeps_time_limits_and_masks_and_stays_open():
    batch = first_rollout(DummyVecEnv([lambda: TimeLimit(Lives(), 5)] * 4))
    assert not batch.terminated.any()
    assert batch.successor[batch.truncated].ravel().tolist() == [5] * 12
    for masks in ("info", "method"):
        spaces = Counter.observation_space, gymnasium.spaces.Discrete(5)
        envs = DummyVecEnv([lambda masks=masks, spaces=spaces: Anything(*spaces, masks)] * 4)
        assert not first_rollout(envs).action_mask.all()
    with pytest.warns(UserWarning, match="VecNormalize are not saved"):
        first_rollout(VecNormalize(DummyVecEnv([Counter] * 4)))


def test_training_logs_info_keys_and_prints_the_success_rate(capsys):
    flags = ["--steps", "64", "--info-keys", "count", "cont", "--out", "run"]
    with pytest.warns(UserWarning, match=r"info\['cont'\]"):
        assert run(["train", f"{TASKS}:Counter", *SMALL_FLAGS, *flags]) == 0
    batch, (row,) = first_rollout(Counter), rows("run")
    assert row["success_rate"] == batch.action[batch.terminated].mean()
    assert row["info/count"] == 5
    assert f"Training success rate: {row['success_rate']:.0%}" in capsys.readouterr().out


class Reports(Walk):
    def step(self, key, state, action, params):
        outcome = super().step(key, state, action, params)
        return outcome._replace(info={"success": outcome.reward > 0, "pay": outcome.reward})


def test_a_compiled_environment_logs_them_too():
    train(Reports, 64, out="run", info_keys=["pay"])
    batch, (row,) = first_rollout(Reports), rows("run")
    last = batch.reward[batch.ended]
    assert row["info/pay"] == pytest.approx(last.mean(), abs=1e-6)
    assert row["success_rate"] == pytest.approx((last > 0).mean())


class Goals(Counter):
    """It succeeds on the test tasks alone."""

    def sample_tasks(self, count):
        return [0] * count

    def sample_test_tasks(self, count):
        return [1] * count

    def set_task(self, task):
        self.task = task

    def step(self, action):
        return *super().step(action)[:4], {"success": self.task, "count": self.buffer[0]}


def test_meta_training_validates_on_test_tasks_with_success_rates(capsys):
    policy = meta_train(Goals, 1, out="meta", info_keys=["count"], eval_tasks=2, horizon=3)
    (row,) = rows("meta")
    assert [row[f"{kind}success_rate{n}"] for kind in ("", "eval_") for n in ("_0", "")] == [
        0,
        0,
        1,
        1,
    ]
    assert row["info/count"] == row["eval_info/count"] == 3
    assert "Success on held-out tasks" in Path("meta/report.html").read_text()
    result = surefoot.adapt(policy, Goals, 0, 2, tasks=2, info_keys=["count"], out="adapted")
    assert (result.success_rates, result.infos[0]["info/count"]) == ([1], 3)
    assert "Success after" in Path("adapted/report.html").read_text()
    assert surefoot.adapt(meta_train(Bandit, 1), Bandit, 0, 2, tasks=1).success_rates is None
    assert json.loads(Path("adapted/run.json").read_text())["info_keys"] == ["count"]


def limited(limit=40, length=1000, recorder=lambda env: env):
    return lambda: recorder(TimeLimit(Counter(length), limit))


@pytest.mark.parametrize(
    ("env", "settings", "firsts"),
    [
        (limited(), {}, [40, 30, 20, 10]),
        (limited(), {"workers": 2}, [40, 30, 20, 10]),
        (limited(recorder=RecordEpisodeStatistics), {}, [40, 30, 20, 10]),
        (limited(recorder=Monitor), {}, [40, 30, 20, 10]),
        (limited(), {"stagger_resets": False}, [40] * 4),
        (limited(limit=16), {}, [16] * 4),
        (limited(length=20), {}, [20, 20, 20, 10]),
    ],
)
def test_first_episodes_are_staggered_and_only_whole_ones_are_logged(env, settings, firsts):
    with surefoot.PPO(env, small(**settings)) as ppo:
        state, ended, logged = ppo.init(), [], []
        for _ in range(6):
            state, batch = ppo.collect(state)
            state, metrics = ppo.update(state, batch)
            ended.append(batch.ended)
            logged += [metrics["episode_return"]] * metrics["episodes"]
            assert batch.valid.all()
            assert (batch.successor[batch.terminated] == 20).all()  # A cut is a truncation.
    ends, whole = [np.flatnonzero(x) + 1 for x in np.concatenate(ended).T], max(firsts)
    assert [list(x) for x in ends] == [list(range(first, 97, whole)) for first in firsts]
    assert logged == [whole] * (sum(map(len, ends)) - sum(x < whole for x in firsts))


def test_an_environment_that_refuses_an_early_reset_is_told_the_setting():
    with pytest.raises(RuntimeError, match="stagger_resets=False"):
        train(limited(recorder=lambda env: Monitor(env, allow_early_resets=False)))


def test_steps_before_a_crash_count_toward_no_later_episode():
    tracker, valid = EpisodeTracker(1), np.array([[True], [True], [False], [True]])
    assert tracker.add(2.0 * valid, valid, []) == []
    (episode,) = tracker.add(np.full((2, 1), 2.0), np.ones((2, 1), bool), [(1, 0, {})])
    assert (episode.score, episode.length) == (6, 3)
