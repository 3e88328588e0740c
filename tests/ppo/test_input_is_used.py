"""Nothing is recast or ignored in silence, and no magnitude is assumed."""

import dataclasses
import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TransformObservation

import surefoot
from surefoot.base.errors import InputError, RunError
from surefoot.cli.main import run
from surefoot.core.statistics import RunningMeanStd, explained_variance, standardize
from surefoot.envs.task_distribution import TaskDistribution
from surefoot.envs.unused_settings import warn_of_unused_settings
from surefoot.runs.migrations import upgrade_arrays

from families import meta_train
from helpers import first_rollout, rows, run_onnx, small, train
from tasks import Aim, Anything, Counter, Scale, Screen, Shelves


@pytest.mark.parametrize("unit", [2.0**-50, 2.0**-24, 2.0**30])
def test_normalising_is_the_same_in_any_units(unit):
    def scaled():
        return TransformObservation(Scale(Aim(), unit), lambda x: x * unit, Box(0, np.inf, (1,)))

    def first_statistics(env):
        with surefoot.PPO(env, small()) as ppo:
            agent = ppo.update(*ppo.collect(ppo.init()))[0].learner.agent
        return agent.moments, agent.return_moments

    (ours, returns), (plain, _) = first_statistics(scaled), first_statistics(Aim)
    assert ours.std / unit == pytest.approx(plain.std, rel=1e-5)
    assert 100 < returns.std / unit < 10_000
    values = np.float32([1, 2, 6]) * np.float32(unit)
    np.testing.assert_allclose(standardize(values), np.array([-2, -1, 3]) / np.sqrt(14 / 3), 1e-5)
    assert explained_variance(values / 2, values) == pytest.approx(0.75)


def test_a_constant_is_not_blown_up_and_format_1_keeps_its_epsilon():
    samples = np.tile(np.float32([0, 0.1, 3e-9]), (7, 1))
    moments = RunningMeanStd.empty(3)
    for _ in range(3):
        moments = moments.update(samples, np.ones(7, bool))
    assert np.abs(moments.normalize(samples)).max() < 0.05
    variance, mean = np.float32([0, 1e-9, 4, 0]), np.float32([0, 1e-5, 1, 1000])
    (upgraded,) = upgrade_arrays({"policy.moments.variance": variance}, 1).values()
    std = RunningMeanStd(np.float32(9), mean, upgraded).std
    np.testing.assert_array_equal(std, (variance + 1e-8) ** 0.5)


class CompiledScreen(surefoot.CompiledEnv):
    observation_space, action_space = Screen.observation_space, Discrete(2)

    def reset(self, key, params):
        return jnp.zeros(()), jnp.full((16, 16, 1), 0.5)

    def step(self, key, state, action, params):
        return surefoot.Outcome(state, self.reset(key, params)[1], 0.0, True)


def test_pixels_that_a_cast_would_spoil_are_refused():
    policy = train(Screen, 64)
    for value in (0.9, -3, 256, np.nan):
        with pytest.raises(InputError, match="is an image of bytes"):
            policy.predict(np.full((16, 16, 1), value))
    assert policy.value(np.full((16, 16, 1), 200.5)) == policy.value(np.full((16, 16, 1), 200))
    assert policy.value(np.full((16, 16, 1), 0.9)) == policy.value(np.zeros((16, 16, 1)))  # A fade.
    for backend in ("compiled", "gymnasium"):
        with pytest.raises(InputError, match="from 0.5 to 0.5"):  # noqa: RUF043
            train(CompiledScreen, backend=backend)


def test_large_frames_get_a_warning():
    with pytest.warns(UserWarning, match="frames of 210 x 160"):
        surefoot.PPO(Anything(Box(0, 255, (210, 160, 3), np.uint8), Discrete(2))).init()


def test_a_mask_in_the_observation_is_obeyed_everywhere():
    policy = train(Shelves, eval_episodes=4)  # Shelves asserts that it is.
    surefoot.evaluate(policy, Shelves, baseline=True)
    observation = {"action_mask": np.eye(6, dtype=np.int8), "other": np.zeros((6, 2), np.float32)}
    assert policy.predict(observation)[0].tolist() == list(range(6))
    np.testing.assert_allclose(policy.log_prob(observation, np.arange(6)), 0, atol=1e-6)
    surefoot.export(policy, "policy.onnx")
    assert run_onnx("policy.onnx", observation)["action"].tolist() == list(range(6))
    with pytest.raises(AssertionError):
        train(Shelves, action_masks=False)
    with pytest.raises(RunError, match="allows no action"):
        train(lambda: Anything(Dict(action_mask=Box(0, 0, (2,))), Discrete(2)))
    with pytest.warns(UserWarning, match="does not hold 3 flags"):
        first_rollout(lambda: Anything(Dict(action_mask=Box(0, 1, (2,))), Discrete(3)))


class SoldOut(Shelves):
    def step(self, action):
        observation, *rest = super().step(action)
        return observation | {"action_mask": np.zeros(6, np.int8)}, *rest


def test_an_episodes_last_mask_may_allow_nothing():
    class Lenient(SoldOut):
        def step(self, action):
            return super().step(self.open.argmax())

    assert train(SyncVectorEnv([SoldOut] * 4), 64).agent.spec.mask_in_observation
    unmasked = train(Lenient, 64, action_masks=False).agent
    spec = dataclasses.replace(unmasked.spec, action_masks=True)  # As release 1 saved it.
    with pytest.warns(UserWarning, match="learned without obeying"):
        policy = train(Lenient, 64, init=surefoot.Policy(dataclasses.replace(unmasked, spec=spec)))
    assert not policy.agent.spec.mask_in_observation


def test_a_masked_policy_warns_without_a_mask():
    policy = train(lambda: Anything(Discrete(2), Discrete(3), "info"))
    with pytest.warns(UserWarning, match="trained with action masks") as caught:
        policy.predict(0)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="gives none"):
        surefoot.evaluate(policy, Anything(Discrete(2), Discrete(3)), 1)
    with warnings.catch_warnings(action="error"):
        policy.predict(0, action_mask=[1, 0, 1])
        policy.value(0)


@pytest.mark.parametrize(
    "task", [{"model.opt.gravity[2]": -4}, {"model.opt.gravity": [0, 0, -4]}], ids=str
)
def test_an_entry_of_an_array_attribute_can_be_set(task):
    family = TaskDistribution.of("InvertedPendulum-v5")
    env = family.with_task(task).on_task(task).make(0)
    assert env.unwrapped.model.opt.gravity.tolist() == [0, 0, -4]
    for name in ("model.opt.gravity", "model.opt.gravity[3]"):
        with pytest.raises(InputError, match=r"shape \(3,\). Name one number, such as .*\[2\]"):
            family.with_task({name: -4}).on_task({name: -4}).make(0)
    with pytest.raises(InputError, match="cannot hold 0.5"):  # noqa: RUF043
        family.with_task(task := {"model.geom_type[0]": 0.5}).on_task(task).make(0)


@pytest.mark.filterwarnings("ignore:Adapting brought")
def test_a_task_setting_that_changes_nothing_is_named():
    vary = {
        "masscart": (1, 2),
        "force_mag": (5, 15),
    }  # Only CartPole's constructor reads the first.
    with pytest.warns(UserWarning, match="Setting masscart changed nothing") as caught:
        policy = meta_train("CartPole-v1", 1, out="meta", vary=vary, horizon=5)
    assert "force_mag" not in str([each.message for each in caught])
    with pytest.warns(UserWarning, match="Setting masscart changed nothing"):
        surefoot.adapt(policy, "CartPole-v1", 0, 2, task={"masscart": 5})
    flags = ["--updates", "0", "--episodes", "2", "--vary", "action_space.n[0]=1,2"]
    assert run(["adapt", "meta", *flags]) == 2


def test_jax_attributes_vary_and_a_range_may_end_where_the_environment_fails():
    class Heavy(Counter):
        mass, gains = jnp.float32(1), jnp.ones(2)

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, float(self.gains[1]) / float(self.mass), *rest

    family = TaskDistribution.of(Heavy, vary={"mass": (0, 2), "gains[1]": (1, 2)})
    with warnings.catch_warnings(action="error"):
        warn_of_unused_settings(family)
    env = family.on_task({"mass": 0.5, "gains[1]": 3}).make(0)
    assert env.step(0)[1] == 6


def test_settings_are_keywords_on_top_of_the_preset_or_the_config():
    with surefoot.PPO("CartPole-v1", clip=0.3) as ppo:
        assert ppo.config == surefoot.PPOConfig.preset("CartPole-v1", clip=0.3)
    surefoot.train(Counter(), 64, out="run", config=small(), learning_rate=0.125, rollout_steps=64)
    surefoot.train(Counter(), 1, out="bare", learning_rate=0.25, epochs=1, eval_episodes=0)
    assert [rows(run)[0]["learning_rate"] for run in ("run", "bare")] == [0.125, 0.25]
    assert rows("bare")[0]["step"] == 2048  # One copy takes the whole of the default rollout.
    calls = {
        "train": lambda **k: surefoot.train(Counter, **k),
        "sweep": lambda **k: surefoot.sweep(Counter, **k),
        "meta_train": lambda **k: surefoot.meta_train("navigation", **k),
        "streaming": lambda **k: surefoot.streaming.train(**k),
        "minimize": lambda **k: surefoot.minimize(sum, [0.0], method="egl", **k),
    }
    for call in calls.values():
        with pytest.raises(InputError, match="Did you mean learning_rate"):
            call(learning_rat=1)
        with pytest.raises(InputError, match="learning_rate=-1.0 must be above 0"):  # noqa: RUF043
            call(learning_rate=-1.0)
    with pytest.raises(InputError, match="must be egl or igl"):
        surefoot.minimize(sum, [0.0], learning_rate=0.1)
    with pytest.raises(InputError, match="both in the grid"):
        surefoot.sweep(Counter, grid={"clip": [0.1]}, clip=0.2)


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        ({"curiosity_weight": 2}, "curiosity_weight has no effect without curiosity"),
        ({"lstm_size": 8}, "lstm_size has no effect without recurrent"),
        ({"tensorboard": True}, "no effect without out"),
        ({"callback": lambda *_: 12}, "returned 12, which is true, so the run stops"),
    ],
)
def test_what_has_no_effect_or_an_unexpected_one_gets_a_warning(arguments, warning):
    with pytest.warns(UserWarning, match=warning):
        train(Aim, 64, **arguments)


def test_a_loop_past_the_end_of_its_schedule_is_told_that_it_learns_nothing():
    with surefoot.PPO(Aim, small(learning_rate_schedule="linear"), steps=64) as ppo:
        state, _ = ppo.update(*ppo.collect(ppo.init()))
        with pytest.warns(UserWarning, match="decayed to 0 at steps=64"):
            ppo.update(*ppo.collect(state))
        ppo.policy(state).save("policy.safetensors")
    with pytest.warns(UserWarning, match="no effect on the file"):
        surefoot.load("policy.safetensors", best=True)


def test_minutes_are_not_read_as_millions_of_seconds():
    with pytest.raises(InputError, match="max_seconds='5m' must be a plain number of seconds"):
        surefoot.PPOConfig(max_seconds="5m")


def test_an_id_that_resembles_a_family_is_not_taken_for_a_misspelling():
    with pytest.raises(InputError, match="absent_package"):
        surefoot.meta_train("absent_package:Navigation-v0")
    with pytest.raises(InputError) as error:
        surefoot.meta_train("navigation-v7")
    assert "no family" not in str(error.value)
