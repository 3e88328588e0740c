import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics
from PIL import Image
from scipy import stats

import surefoot
from surefoot.envs.factory import EnvFactory
from surefoot.ppo.video import save_video

from helpers import rows, same, train
from tasks import Aim, Counter, Match


def test_evaluation_equals_a_plain_loop_and_scipys_interval():
    seen = []

    class Watched(Aim):
        def step(self, action):
            seen.append(self.target)
            return super().step(action)

    policy = train(Aim)
    result = surefoot.evaluate(policy, Watched, episodes=7)
    expected = [-100 * abs(policy.predict(10 * target)[0] - target)[0] for target in seen]
    np.testing.assert_allclose(result.returns, expected, rtol=1e-4)
    assert result.interval == pytest.approx(
        stats.t.interval(0.95, 6, np.mean(expected), stats.sem(expected)), rel=1e-4
    )
    assert len(set(result.returns)) == 7
    assert surefoot.evaluate(policy, Aim, 7).returns == result.returns
    assert surefoot.evaluate(policy, Aim, 7, seed=1).returns != result.returns


def test_the_random_baseline_is_uniform():
    choices = surefoot.evaluate(train(Match), Match, 900, baseline=True).random
    assert choices.success_rate == pytest.approx(1 / 3, abs=0.05)
    # For a ~ U(100, 300) and t ~ U(150, 250), the mean of |a - t| is 50 + 25 / 6.
    aims = surefoot.evaluate(train(Aim), Aim, 900, baseline=True).random
    assert aims.mean_return == pytest.approx(-100 * (50 + 25 / 6), rel=0.07)


def test_an_endless_episode_is_cut():
    result = surefoot.evaluate(
        train(Counter), Counter, 2, max_steps=30, env_kwargs={"ending": None}
    )
    assert (result.returns, result.cut) == ([30, 30], 2)


def test_periodic_evaluation_keeps_the_best_policy_not_the_last():
    class Contrary(Match):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, -reward, *rest

    policies = []
    train(
        Match,
        1280,
        out="run",
        init=train(Contrary, 256),
        eval_env=Contrary,
        eval_every=64,
        eval_episodes=12,
        end_on_best=False,
        callback=lambda _, policy: policies.append(policy),
    )
    scores = np.array([row["eval_return"] for row in rows("run")])
    assert scores[-1] < scores.max()
    assert same(
        surefoot.load("run", best=True), policies[np.flatnonzero(scores == scores.max())[-1]]
    )
    assert same(surefoot.load("run"), policies[-1])
    assert [row["eval_success_rate"] for row in rows("run")] == pytest.approx(-scores)


def test_evaluation_runs_on_its_schedule_with_its_own_arguments(capsys):
    config = surefoot.PPOConfig(
        num_envs=4, rollout_steps=16, eval_every=150, info_keys=["count", "cuont"]
    )
    surefoot.train(Counter, 400, out="run", config=config, eval_env_kwargs={"length": 9})
    assert {row["step"]: row["eval_info/count"] for row in rows("run") if "eval_return" in row} == {
        192: 9,
        320: 9,
        448: 9,
    }
    assert capsys.readouterr().err.count("info['cuont']. Did you mean count?") == 1


def test_there_is_no_best_policy_without_evaluation():
    train(Counter, out="run")
    with pytest.raises(ValueError, match="never evaluated"):
        surefoot.load("run", best=True)


def test_a_video_shows_the_episode(tmp_path):
    save_video(
        train("CartPole-v1"),
        EnvFactory.of("CartPole-v1"),
        tmp_path / "a.gif",
        seed=0,
        deterministic=False,
        max_steps=8,
    )
    with Image.open(tmp_path / "a.gif") as gif:
        assert 2 < gif.n_frames <= 4  # Every other step, as it renders 50 a second.
        assert gif.size == (480, 320)
    with pytest.raises(ValueError, match="cannot be rendered"):
        save_video(train(Counter), EnvFactory.of(Counter), tmp_path / "b.gif", seed=0)
    built_in = "surefoot/Navigation-v0"
    with pytest.raises(ValueError, match="cannot be rendered"):
        save_video(train(built_in), EnvFactory.of(built_in), tmp_path / "b.gif", seed=0)


def test_other_bounds_do_not_change_the_action_that_is_played():
    class Wide(Aim):
        action_space = Box(0, 5000, (1,))

    policy = train(Aim)
    np.testing.assert_allclose(
        *(surefoot.evaluate(policy, env, 5).returns for env in (Aim, Wide)), rtol=1e-3
    )


def test_evaluation_never_steps_an_environment_in_mid_training():
    env, vector = Counter(), SyncVectorEnv([Counter] * 4)
    common = {"rollout_steps": 32, "eval_every": 1, "eval_episodes": 1}
    train(env, 256, out="wrapped", eval_env=RecordEpisodeStatistics(env), **common)
    train(lambda: vector, 256, out="factory", **common)
    for run in ("wrapped", "factory"):
        assert {row["episode_length"] for row in rows(run)} == {5}
        assert ["eval_return" in row for row in rows(run)][-2:] == [False, True]
