import random
from contextlib import ExitStack

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import surefoot
from surefoot.envs.task_distribution import TaskDistribution
from surefoot.meta.presets import PRESETS
from surefoot.meta.sampler import EnvSampler

from families import Bandit, Line, meta_train, small


@pytest.fixture(scope="module")
def walker():
    return meta_train(Line, 1).agent


def rollout(agent, env, task, episodes=4, vary=None, **settings):
    sampler = EnvSampler.for_policy(
        TaskDistribution.of(env, vary=vary), small(**settings), agent.spec, ExitStack()
    )
    return sampler.rollout_each([(agent, task, np.random.default_rng(0))], episodes)[0][0]


def total(env, policy):
    observation, earned, ended = env.reset(seed=0)[0], 0, False
    while not ended:
        observation, reward, *ends, _ = env.step(np.float32(policy(observation)))
        earned, ended = earned + reward, any(ends)
    return earned


def test_navigation_pays_the_distance_after_a_clipped_move():
    env = gymnasium.make("surefoot/Navigation-v0", goal=(0.3, 0.4))
    assert total(env, lambda x: [0, 0]) == pytest.approx(-50)
    arrives = total(env, lambda x: np.clip(10 * ([0.3, 0.4] - x), -1, 1))
    assert arrives == pytest.approx(-(np.hypot(0.2, 0.3) + np.hypot(0.1, 0.2) + 0.1), abs=1e-5)
    env.reset()
    np.testing.assert_allclose(env.step(np.float32([7, -0.5]))[0], [0.1, -0.05])


def test_corners_pays_only_for_progress_in_the_goals_quadrant():
    env = gymnasium.make("surefoot/Corners-v0", goal=(-2, 2))
    assert total(env, lambda x: [1, 1]) == 0
    assert 2.2 < total(env, lambda x: np.clip(5 * ([-2, 2] - x), -1, 1)) < 2.8


@pytest.mark.parametrize(
    ("name", "task", "pay"),
    [("CheetahDirection", -1, lambda v: -v), ("CheetahVelocity", 0.7, lambda v: -abs(v - 0.7))],
)
def test_the_cheetahs_move_as_gymnasiums_does(name, task, pay):
    ours, theirs = gymnasium.make(f"surefoot/{name}-v0"), gymnasium.make("HalfCheetah-v5")
    ours.unwrapped.set_task(task)
    np.testing.assert_array_equal(ours.reset(seed=1)[0], theirs.reset(seed=1)[0])
    for action in np.random.default_rng(0).uniform(-1, 1, (100, 6)):
        (seen, reward, _, cut, _), (expected, *_, info) = ours.step(action), theirs.step(action)
        np.testing.assert_array_equal(seen, expected)
        assert reward == pytest.approx(pay(info["x_velocity"]) - 0.05 * action @ action)
    assert cut


def test_the_ants_direction_turns_the_sign_of_its_speed():
    envs = [gymnasium.make("surefoot/AntDirection-v0", direction=way) for way in (1, -1)]
    for env in envs:
        env.reset(seed=0)
    (_, forwards, *_, info), (_, backwards, *_) = (env.step(np.full(8, 0.5)) for env in envs)
    assert forwards - backwards == pytest.approx(2 * info["x_velocity"])


@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_is_a_valid_config(name):
    assert surefoot.MetaConfig.preset(name, tasks=7).tasks == 7


def test_a_batch_is_whole_episodes_from_fresh_resets_of_every_copy_on_the_task(walker):
    batch = rollout(walker, lambda: gymnasium.wrappers.OrderEnforcing(Line()), 40.0, episodes=23)
    lengths = batch.valid.sum(axis=0)
    assert len(lengths) == 23
    assert len(set(lengths)) > 3
    assert batch.truncated[lengths - 1, np.arange(23)].all()
    np.testing.assert_allclose(batch.reward[0], -40, atol=0.21)
    assert not batch.observation[0].any()
    assert not batch.reward[~batch.valid].any()


@pytest.mark.parametrize("env", [Line, Line()], ids=["factory", "live"])
def test_ranges_reach_keyword_arguments_and_attributes(walker, env):
    vary = {"stride": (0, 1), "goal": (5, 9)}
    batch = rollout(walker, env, {"stride": 0.0, "goal": 7.0}, vary=vary)
    assert set(batch.reward[batch.valid]) == {-7}


def test_pendulums_gravity_varies_in_compiled_code_as_in_the_original():
    family = TaskDistribution.of("Pendulum-v1", vary={"g": (5, 15)})
    agent = meta_train("Pendulum-v1", 1, vary=family.vary, horizon=4).agent
    for backend in ("compiled", "gymnasium"):
        batch = rollout(
            agent, "Pendulum-v1", {"g": 6.0}, vary=family.vary, backend=backend, horizon=4
        )
        (_, sine, speed), after = batch.observation[0].T, batch.successor[0, :, 2]
        torque = 2 * batch.action[0, :, 0].clip(-1, 1)
        np.testing.assert_allclose(after - speed, (1.5 * 6 * sine + 3 * torque) * 0.05, atol=1e-5)
    drawn = [task["g"] for task in family.open("auto").sample(200, np.random.default_rng(0))]
    assert 5 <= min(drawn) < 5.5 < 14.5 < max(drawn) <= 15


@pytest.mark.parametrize("family", [Line, "navigation"])
def test_the_previous_step_shows_the_action_and_the_reward(family):
    policy = meta_train(family, 1, previous_step=True, horizon=2)
    batch, size = rollout(policy.agent, family, None, horizon=2), policy.action_space.shape[0]
    assert not batch.observation[0].any()
    np.testing.assert_allclose(batch.observation[1, :, size:-1], batch.action[0].clip(-1, 1))
    np.testing.assert_allclose(batch.observation[1, :, -1], batch.reward[0])
    env = TaskDistribution.resolve_id(family)
    assert surefoot.evaluate(policy, env, 1).mean_return < 0


def test_tasks_follow_the_seed_and_leave_the_global_generators_alone():
    tasks = TaskDistribution.of(Bandit).open("auto")
    before = np.random.get_state()[1].copy(), random.getstate()
    drawn = [tasks.sample(3, np.random.default_rng(seed)) for seed in (0, 0, 1, 2, 3)]
    assert drawn[0] == drawn[1]
    assert len(set(map(tuple, drawn))) > 1
    np.testing.assert_array_equal(np.random.get_state()[1], before[0])
    assert random.getstate() == before[1]


class Growing(Bandit):
    def set_task(self, task):
        self.action_space = Discrete(3 + task)


class Widening(Bandit):
    def set_task(self, task):
        self.observation_space = Box(0, 1, (2,))


class Endless(Bandit):
    def step(self, action):
        return np.zeros(1, np.float32), 0.0, False, False, {}


class Stingy(Bandit):
    def sample_tasks(self, count):
        return []


class Unsettable(gymnasium.Env):
    observation_space, action_space = Bandit.observation_space, Bandit.action_space
    sample_tasks = Bandit.sample_tasks


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        (Unsettable, {}, "no method set_task"),
        ("CartPole-v1", {}, "no method sample_tasks.*vary="),
        (Growing, {}, "changes its spaces between tasks"),
        (Widening, {}, "changes its spaces between tasks"),
        (Endless, {"episodes": 1}, "had not ended after 10,000 steps.*horizon"),
        (Stingy, {}, r"sample_tasks\(1\) must return 1 tasks"),
        ("navigaton", {}, "Did you mean navigation"),
        (Line, {"vary": {"gaol": (0, 1)}}, "no keyword argument or attribute 'gaol'.*goal"),
        (Line, {"vary": {"goal": (2, 1)}}, "from low to high"),
        (Line, {"vary": {"goal": 3}}, "range of two numbers"),
        (Line(), {"workers": 2}, "environment instance"),
        (Line, {"steps": 100}, "Give only one"),
        (Line, {"backend": "compiled"}, "needs a compiled family"),
    ],
)
def test_a_family_that_cannot_be_used_says_why(family, arguments, message):
    with pytest.raises(surefoot.SurefootError, match=message):
        meta_train(family, **arguments)


def test_a_horizon_ends_episodes_that_would_not():
    seen = []
    meta_train(
        Endless, 1, horizon=7, normalize_observations=False, callback=lambda r, _: seen.append(r)
    )
    assert seen[0]["step"] == 3 * 2 * 4 * 7
