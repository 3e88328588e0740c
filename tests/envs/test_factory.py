from pathlib import Path

import gymnasium
import numpy as np
import pytest

import surefoot
from surefoot.base.errors import NonFiniteError

from helpers import TASKS, first_rollout, rows, same, train
from tasks import Counter, Faulty

SHARED = Counter()


@pytest.mark.parametrize(
    "env", [f"{TASKS}:Counter", "tasks:Counter", Counter, lambda length: Counter(length)]
)
def test_every_way_to_name_an_environment_takes_keyword_arguments(env):
    train(env, 64, out="run", env_kwargs={"length": 4})
    assert rows("run")[0]["episode_return"] == 4


def test_an_id_takes_keyword_arguments_on_both_backends():
    for backend in ("compiled", "gymnasium"):
        train("Pendulum-v1", 64, out=backend, env_kwargs={"max_episode_steps": 7}, backend=backend)
        assert rows(backend)[0]["episode_length"] == 7


def test_an_environment_instance_is_used_alone_and_left_open():
    env = Counter()
    env.close = lambda: pytest.fail("closed")
    train(env, 64, out="run", rollout_steps=32, eval_episodes=2, eval_every=1)
    assert [(row["step"], row.get("eval_return")) for row in rows("run")] == [(32, None), (64, 5)]


def test_a_reused_observation_array_does_not_corrupt_the_last_step():
    batch = first_rollout(Counter)
    np.testing.assert_array_equal(batch.successor, batch.observation + 1)


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        ("cartpole-v1", {}, "Did you mean CartPole-v1"),
        ("HalfCheeta", {}, "Did you mean HalfCheetah"),
        ("my_env.py", {}, "Try my_env.py:make_env"),
        (3, {}, "must be a Gymnasium id"),
        (lambda: None, {}, "gave None"),
        (lambda: SHARED, {}, "same environment on every call"),
        ("Pendulum-v1", {"env_kwargs": {"gravity": 3}}, "'gravity'. It takes render_mode, g"),
        ("Pendulum-v1", {"env_kwargs": {"g": "high"}}, "g='high' must be a finite number"),
        (SHARED, {"env_kwargs": {"length": 3}}, "already built"),
        (Counter, {"backend": "compiled"}, "has none. Try backend='auto'"),
        (Counter, {"eval_env": "CartPole-v1", "eval_episodes": 1}, "Only the bounds may differ"),
        (Counter, {"init": "nowhere"}, "no run or policy at nowhere"),
        (Counter, {"seed": -1}, "seed=-1 must be at least 0"),
        (Counter, {"steps": 0}, "steps=0 must be at least 1"),
        (Counter, {"optimizer": "builtins:str"}, "must be an Optax optimiser"),
    ],
)
def test_bad_input_is_refused_before_a_folder_is_made(env, arguments, message):
    with pytest.raises(ValueError, match=message) as caught:
        train(env, out="runs/x", **arguments)
    assert isinstance(caught.value, surefoot.SurefootError)
    assert not list(Path().iterdir())


def test_a_missing_extra_names_its_install_command(monkeypatch):
    def missing(_):
        raise gymnasium.error.DependencyNotInstalled("MuJoCo is not installed")

    monkeypatch.setattr("surefoot.envs.factory.load_env_creator", missing)
    with pytest.raises(surefoot.SurefootError, match=r'pip install "surefoot\[mujoco\]"'):
        train("Hopper-v5")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ((np.zeros(1), 1.0, False, {}), "must return .observation, reward, terminated"),
        ((np.zeros(1), [1.0, 2.0], False, False, {}), "one number as the reward"),
        ((np.zeros(1), None, False, False, {}), "one number as the reward"),
        ((np.zeros(3), 1.0, False, False, {}), r"has shape \(3,\)"),
    ],
)
def test_an_environment_that_breaks_the_api_is_told_how(step, message):
    with pytest.raises(ValueError, match=message):
        train(type("Broken", (Counter,), {"step": lambda *_: step}))


@pytest.mark.parametrize(
    ("fault", "field"), [("observation", r"observation\[0\] is nan"), ("reward", "reward is inf")]
)
def test_a_non_finite_value_stops_the_run_and_keeps_the_last_good_checkpoint(fault, field):
    # Copy 1's twentieth step is the run's 4 x 19 + 2.
    with pytest.raises(NonFiniteError, match=f"Faulty, environment 1, step 78: {field}"):
        train(Faulty, 256, out="run", env_kwargs={"fault": fault})
    assert same(surefoot.load("run"), train(Counter, 64))
