import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import surefoot
from surefoot.cli.main import run

from helpers import assert_exports, sample_batch, train
from tasks import Anything

ODD = {"activation_fn": torch.nn.ReLU, "net_arch": {"pi": [8] * 6, "vf": [5, 7]}}


def saved(env, algorithm=sb3.PPO, policy="MlpPolicy", **arguments):
    model = algorithm(policy, env, seed=0, device="cpu", **arguments)
    for weights in model.policy.parameters():  # As if trained: no zeros, nothing tiny.
        weights.data += 0.2 * torch.randn_like(weights)
    model.save("model.zip")
    return model


def rewritten(change):
    with zipfile.ZipFile("model.zip") as file:
        members = {name: file.read(name) for name in file.namelist()}
    with zipfile.ZipFile("model.zip", "w") as file:
        for name, data in change(members).items():
            file.writestr(name, data)


@pytest.mark.parametrize(
    ("spaces", "arguments"),
    [
        (
            (
                Box(-np.inf, np.inf, (2, 3), np.float64),
                Box(np.float32([-2, 0.1]), np.float32([2, 0.4])),
            ),
            {},
        ),
        ((Box(-1, 1, (1500,)), Discrete(3)), {"policy_kwargs": ODD}),
        ((Discrete(5), MultiDiscrete([2, 3])), {"algorithm": sb3.A2C}),
        ((MultiDiscrete([2, 3]), MultiBinary(3)), {}),
        ((Dict(b=MultiBinary(2), a=Box(-1, 1, (2,))), Discrete(3)), {"policy": "MultiInputPolicy"}),
    ],
)
def test_an_imported_policy_is_the_same_policy(spaces, arguments):
    env = Anything(*spaces)
    model = saved(env, **arguments)
    policy = surefoot.import_sb3("model", env=env if isinstance(spaces[0], Dict) else None)
    assert (policy.observation_space, policy.action_space) == spaces
    observation = sample_batch(spaces[0], 20)
    action = model.predict(observation, deterministic=True)[0]
    np.testing.assert_allclose(policy.predict(observation)[0], action, atol=1e-5)
    with torch.no_grad():
        value, log_prob, _ = model.policy.evaluate_actions(
            model.policy.obs_to_tensor(observation)[0], torch.tensor(action)
        )
    np.testing.assert_allclose(policy.value(observation), value[:, 0], rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(policy.log_prob(observation, action), log_prob, rtol=1e-4, atol=1e-4)


def test_vecnormalize_is_noticed_and_its_statistics_carry_over():
    env = VecNormalize(make_vec_env("Pendulum-v1"))
    model = saved(env, n_steps=64, use_sde=True).learn(64)
    model.save("model.zip")
    with pytest.raises(ValueError, match="trained under VecNormalize"):
        surefoot.import_sb3("model.zip")
    np.savez("stats.npz", **vars(env.obs_rms))
    observation = sample_batch(env.observation_space)
    expected = model.predict(env.normalize_obs(observation), deterministic=True)[0]
    policy = surefoot.import_sb3("model.zip", statistics="stats.npz")
    np.testing.assert_allclose(policy.predict(observation)[0], expected, atol=1e-4)
    np.savez("stats.npz", mean=np.zeros(2), var=np.ones(2))
    with pytest.raises(ValueError, match="do not fit"):
        surefoot.import_sb3("model.zip", statistics="stats.npz")


def test_the_command_gives_a_policy_to_evaluate_export_and_train_on():
    saved("CartPole-v1", policy_kwargs=ODD)
    rewritten(lambda members: {f"repacked/{name}": data for name, data in members.items()})
    assert run(["import-sb3", "model.zip"]) == 0
    assert run(["import-sb3", "model.zip"]) == 2  # It would overwrite.
    assert run(["evaluate", "model.safetensors", "--env", "CartPole-v1", "--episodes", "2"]) == 0
    assert_exports(train("CartPole-v1", init="model.safetensors"))


def test_a_tilde_is_the_home_folder(monkeypatch):
    saved("CartPole-v1")
    np.savez("stats.npz", mean=np.arange(4), var=np.ones(4))
    monkeypatch.setenv("HOME", str(Path.cwd()))
    assert run(["import-sb3", "~/model", "--statistics", "~/stats.npz"]) == 0
    assert surefoot.load("model.safetensors").agent.moments.mean.tolist() == [0, 1, 2, 3]


def test_a_file_that_cannot_be_opened_is_named_and_not_called_damaged():
    saved("CartPole-v1")
    Path("folder").mkdir()
    with pytest.raises(ValueError, match=r"^Cannot read folder: Is a directory\.$"):
        surefoot.import_sb3("folder")
    with pytest.raises(ValueError, match=r"^Cannot read folder: Is a directory\.$"):
        surefoot.import_sb3("model.zip", statistics="folder")


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_nothing_in_the_file_is_run():
    saved("CartPole-v1")

    def without_pickles(members):
        data = json.loads(members["data"])
        for value in data.values():
            if isinstance(value, dict):
                value.pop(":serialized:", None)
        return members | {"data": json.dumps(data)}

    rewritten(without_pickles)
    assert surefoot.import_sb3("model.zip").action_space == Discrete(2)
    torch.save({"weights": Marker()}, weights := io.BytesIO())
    rewritten(lambda members: members | {"policy.pth": weights.getvalue()})
    with pytest.raises(ValueError, match="more than weights"):
        surefoot.import_sb3("model.zip")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        ("CartPole-v1", {"algorithm": sb3.DQN, "buffer_size": 10}, "Only the MLP policies"),
        ("CartPole-v1", {"policy_kwargs": {"activation_fn": torch.nn.GELU}}, "GELU must be one of"),
        ("CartPole-v1", {"policy_kwargs": {"net_arch": []}}, "no hidden layer"),
        (
            "Pendulum-v1",
            {"use_sde": True, "policy_kwargs": {"squash_output": True}},
            "squash_output",
        ),
        (
            Anything(Dict(a=Discrete(2)), Discrete(2)),
            {"policy": "MultiInputPolicy"},
            "Name the environment",
        ),
    ],
)
def test_what_cannot_be_imported_says_why(env, arguments, message):
    saved(env, **arguments)
    with pytest.raises(ValueError, match=message):
        surefoot.import_sb3("model.zip")


def test_a_cut_file_is_refused():
    saved("CartPole-v1")
    whole = Path("model.zip").read_bytes()

    @given(st.integers(0, len(whole) - 1))
    def check(size):
        Path("model.zip").write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"model\.zip"):
            surefoot.import_sb3("model.zip")

    check()


def test_a_dicts_saved_order_and_its_statistics_carry_over():
    pairs = [("position", Box(-9, 9, (3,))), ("id", Discrete(2)), ("goal", Box(0, 5, (2,)))]
    env = make_vec_env(lambda: Anything(Dict(pairs), Box(-9, 9, (2,))))
    vec_normalize = VecNormalize(env, norm_obs_keys=["position", "goal"])
    model = saved(vec_normalize, policy="MultiInputPolicy", n_steps=64).learn(64)
    model.save("model.zip")
    now = Anything(Dict(dict(pairs)), Box(-9, 9, (2,)))  # Sorted.
    with pytest.raises(ValueError, match="Save them with") as refusal:
        surefoot.import_sb3("model.zip", env=now)
    recipe = str(refusal.value).partition("Save them with ")[2].partition(" and pass")[0]
    exec(recipe, {"np": np, "vec_normalize": vec_normalize})
    policy = surefoot.import_sb3("model.zip", env=now, statistics="stats.npz")
    observation = sample_batch(now.observation_space)
    expected = model.predict(vec_normalize.normalize_obs(observation), deterministic=True)[0]
    np.testing.assert_allclose(policy.predict(observation)[0], expected, atol=1e-4)


def test_a_discrete_start_is_ignored_as_sb3_ignores_it():
    model = saved(Anything(Discrete(4, start=1), Discrete(3, start=-1)))
    with pytest.warns(UserWarning, match="ignores the start"):
        policy = surefoot.import_sb3("model.zip")
    observation = np.arange(1, 4)
    expected = model.predict(observation, deterministic=True)[0]
    assert policy.predict(observation)[0].tolist() == expected.tolist()


@pytest.mark.parametrize("size", [2, 1500])
def test_action_bounds_are_exact(size):
    high = np.random.default_rng(0).uniform(1e-3, 1, size) * np.pi
    saved(Anything(Discrete(2), Box(-high / 3, high, dtype=np.float64)))
    space = surefoot.import_sb3("model.zip").action_space
    np.testing.assert_array_equal([space.low, space.high], [-high / 3, high])
