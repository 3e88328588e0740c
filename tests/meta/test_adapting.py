import copy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from scipy import stats

import surefoot
from surefoot.meta.adaptation import Adaptation
from surefoot.meta.offline_episodes import read_episodes

from families import Bandit, Line, flat, meta_train
from helpers import assert_exports, rows, same, train

pytestmark = pytest.mark.filterwarnings("ignore:Adapting brought")


@pytest.fixture(scope="module")
def gambler():
    return meta_train(Bandit, gamma=0.0, inner_learning_rate=1.0, meta_sgd=True)


@pytest.fixture(scope="module")
def walker():
    return meta_train(Line, inner_learning_rate=1.0)


def adapt(*arguments, **options):
    return surefoot.adapt(*arguments, progress=False, **options)


def record(policy, env, count, deterministic=False):
    policy.seed(0)
    episodes = []
    for seed in range(count):
        seen, actions, rewards, ended = [env.reset(seed=seed)[0]], [], [], False
        while not ended:
            actions.append(policy.predict(seen[-1], deterministic=deterministic)[0])
            observation, reward, *ends, _ = env.step(actions[-1])
            seen.append(observation)
            rewards.append(reward)
            ended = any(ends)
        episodes.append({"observations": seen, "actions": actions, "rewards": rewards})
    return episodes


@pytest.mark.parametrize("env", [Bandit(2), lambda: Bandit(2)], ids=["live", "factory"])
def test_adapting_gains_keeps_the_gain_and_leaves_the_original_alone(gambler, env):
    before = copy.deepcopy(gambler.to_checkpoint())
    result = adapt(gambler, env, 10, 20)
    assert len(result.mean_returns) == len(result.intervals) == 11
    assert result.mean_returns[0] < 2.2 < 4.5 < min(result.mean_returns[-3:])
    assert result.improved
    assert result.policy.predict([0.0])[0] == 2
    assert same(gambler.to_checkpoint().arrays, before.arrays)
    assert gambler.to_checkpoint().metadata == before.metadata
    assert same(result.policy.agent.moments, gambler.agent.moments)


def test_the_result_is_an_ordinary_policy(gambler):
    result = adapt(gambler, Bandit, 3, 20, task=1, out="run")
    result.policy.save("policy.safetensors")
    assert same(surefoot.load("policy.safetensors"), result.policy)
    assert same(surefoot.load("run"), result.policy)
    assert [row["return"] for row in rows("run")] == pytest.approx(result.mean_returns)
    assert surefoot.evaluate(result.policy, Bandit(1), 1).mean_return == 5
    assert_exports(result.policy)
    assert "Return against updates" in Path("run/report.html").read_text()


def test_a_saved_policy_adapts_as_it_did_before_saving(gambler):
    gambler.save("start.safetensors")
    results = [
        adapt(policy, Bandit, 2, 8) for policy in (gambler, surefoot.load("start.safetensors"))
    ]
    assert same(results[0].policy, results[1].policy)


def test_an_update_stays_within_its_cap(gambler):
    def chances(policy):
        seen = np.arange(5)[:, None] / 5
        return np.exp([policy.log_prob(seen, np.full(5, arm)) for arm in range(3)])

    moved = adapt(gambler, Bandit, 1, 20, learning_rate=1e4, max_kl=0.02).policy
    assert 0.005 < stats.entropy(chances(gambler), chances(moved)).mean() <= 0.02


@pytest.mark.slow
def test_a_policy_from_plain_ppo_adapts_too():
    policy = train(Bandit, env_kwargs={"arm": 0}, recurrent=True, lstm_size=4)
    result = adapt(policy, Bandit(1), 8, 20, learning_rate=2)
    assert result.improved


def test_other_action_bounds_on_a_compiled_task_get_the_policys_own_actions():
    def narrow():
        env = gymnasium.make("surefoot/Navigation-v0")
        env.action_space = gymnasium.spaces.Box(-1e-4, 1e-4, (2,))
        return env

    policy = train(narrow)
    result = adapt(policy, "navigation", 0, 2, task=(0.3, 0.4))
    assert result.mean_returns == pytest.approx([-50], abs=0.05)


def test_a_mapping_sets_the_task_of_an_environment_that_is_no_family():
    policy = train("Pendulum-v1")
    still, heavy = (adapt(policy, "Pendulum-v1", 0, 1, task={"g": g}, horizon=9) for g in (0, 90))
    assert still.mean_returns != heavy.mean_returns
    assert not Adaptation([], [None], np.array([[[0.0]], [[9.0]]]), 0).improved


def test_it_warns_when_nothing_improved(gambler):
    with pytest.warns(UserWarning, match="no clear gain"):
        result = adapt(gambler, Bandit(pay=0.0), 2, 4)
    assert same(result.policy, gambler)


def test_intervals_are_over_tasks_or_else_over_episodes():
    returns = np.random.default_rng(0).normal(size=(2, 3, 5))
    for count, samples in ((3, returns[1].mean(1)), (1, returns[1, 0])):
        result = Adaptation([], [None] * count, returns[:, :count], 0)
        expected = stats.t.interval(0.95, len(samples) - 1, samples.mean(), stats.sem(samples))
        assert result.intervals[1] == pytest.approx(expected)


def test_an_adapter_learns_from_recorded_episodes(gambler, walker):
    far = Line()
    far.goal = -3
    for policy, env, best in ((gambler, Bandit(1), 1), (walker, far, [-1])):
        adapter, before = surefoot.Adapter(policy), flat(policy)
        for _ in range(10):
            adapter.update(record(adapter.policy, env, 20))
        assert adapter.policy.predict([0.0])[0] == pytest.approx(best, abs=0.1)
        assert adapter.mean_returns[-1] > adapter.mean_returns[0]
        np.testing.assert_array_equal(flat(policy), before)


def test_clipped_actions_are_given_back_their_tails(walker):
    adapter, episodes = surefoot.Adapter(walker), record(walker, Line(), 300)
    batch = read_episodes(episodes, adapter._learner, adapter._params, np.random.default_rng(0))
    std = np.exp(walker.agent.log_std[0])
    noise = (batch.action[batch.valid] - walker.predict(batch.observation[batch.valid])[0]) / std
    assert stats.kstest(noise[:, 0], "norm").pvalue > 0.01


GOOD = {"observations": [[0.0], [0.1]], "actions": [[0.5], [-0.2]], "rewards": [1, 2]}


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([], "at least one episode"),
        ([GOOD, {"rewards": [1]}], "Episode 1: it must be a mapping with the keys"),
        ([GOOD | {"rewards": [1]}], "2 observations, 2 actions and 1 rewards"),
        ([GOOD | {"rewards": [1, np.nan]}], r"rewards\[1\] is not finite"),
        ([GOOD | {"rewards": ["a", "b"]}], "rewards numbers"),
        ([GOOD | {"terminate": True}], "Did you mean terminated"),
        ([GOOD | {"observations": [[0, 1], [0, 1]]}], "Episode 0.*shape"),
    ],
)
def test_bad_recordings_are_refused_and_change_nothing(walker, episodes, message):
    adapter = surefoot.Adapter(walker)
    with pytest.raises(surefoot.SurefootError, match=message):
        adapter.update(episodes)
    assert adapter.policy is walker


def test_episodes_played_without_noise_are_refused(walker):
    with pytest.raises(ValueError, match="deterministic=False"):
        surefoot.Adapter(walker).update(record(walker, Line(), 2, deterministic=True))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"updates": -1}, "updates=-1"),
        ({"episodes": 0}, "episodes=0"),
        ({"task": 1, "tasks": 2}, "Give only one"),
        ({"max_kl": 0}, "max_kl=0"),
        ({"env": "CartPole-v1"}, "observation space"),
    ],
)
def test_bad_arguments_are_refused_before_a_folder_is_made(gambler, arguments, message):
    with pytest.raises(ValueError, match=message):
        adapt(gambler, **{"env": Bandit, "out": "run"} | arguments)
    assert not Path("run").exists()
