import json
import sys
from functools import partial
from pathlib import Path

import gymnasium
import pytest
from hypothesis import given
from hypothesis import strategies as st

import surefoot
from surefoot.base.errors import InputError, MissingExtraError
from surefoot.cli.main import run
from surefoot.envs.factory import EnvFactory
from surefoot.envs.wrappers import parse_wrapper, wrapper_name

from families import meta_train
from helpers import SMALL_FLAGS, TASKS, rows, train
from tasks import Counter, Scale

STACK = "gymnasium.wrappers:FrameStackObservation(stack_size=3)"


def evaluated(capsys, *flags):
    capsys.readouterr()
    assert run(["evaluate", "run", "--episodes", "2", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)["mean_return"]


def test_the_stack_applies_in_order_and_is_rebuilt(capsys):
    wrappers = [f"{TASKS}:Scale(3, offset=1)", Scale, partial(Scale, factor=5), STACK]
    policy = train(Counter, out="run", wrappers=wrappers, eval_episodes=2)
    assert policy.observation_space.shape == (3, 1)
    surefoot.resume("run", 256)
    score = 5 * (3 + 1) * 2 * 5
    assert {row["episode_return"] for row in rows("run")} == {score}
    assert rows("run")[-1]["eval_return"] == evaluated(capsys) == score
    assert evaluated(capsys, "--env", "tasks:Counter", "--env-kwargs", "length=1") == score / 5
    assert evaluated(capsys, "--wrapper", STACK) == 5
    assert surefoot.evaluate(policy, Counter, 1, wrappers=wrappers).returns == [score]


def test_flags_replace_the_config_file_and_a_video_has_the_stack(capsys):
    Path("a.toml").write_text(f'wrappers = ["{STACK}"]')
    line = ["train", "CartPole-v1", *SMALL_FLAGS, "--steps", "64", "--config", "a.toml"]
    assert run([*line, "--out", "run"]) == 0
    assert surefoot.load("run").observation_space.shape == (3, 4)
    assert run(["evaluate", "run", "--episodes", "1", "--video"]) == 0
    flags = ["--wrapper", STACK, "--wrapper", "gymnasium.wrappers:FlattenObservation"]
    assert run([*line, *flags, "--out", "flat"]) == 0
    assert surefoot.load("flat").observation_space.shape == (12,)
    assert "more than once" not in capsys.readouterr().err


def test_a_wrapper_without_a_name_is_passed_again():
    wrappers = [lambda env: Scale(env, 7)]
    train(Counter, out="run", wrappers=wrappers)
    with pytest.raises(InputError, match="pass them all again"):
        surefoot.resume("run", 256)
    surefoot.resume("run", 256, wrappers=wrappers, workers=1)
    assert rows("run")[-1]["episode_return"] == 35


def test_meta_training_and_adapting_keep_the_stack(capsys):
    meta_train(Counter, 1, out="meta", vary={"length": (3, 3)}, wrappers=[Scale])
    assert rows("meta")[0]["return"] == 6
    assert run(["adapt", "meta", "--updates", "0", "--episodes", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_returns"] == [6]


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ("Scale", "must have the form module:Name"),
        ("tasks:Scal", "Did you mean Scale"),
        ("tasks:Scale(factor=open('ran', 'w'))", "must be Python literals"),
        ("tasks:Scale(factor=two)", "must be Python literals"),
        ("tasks:Scale(1)(2)", "must be Python literals"),
        ("tasks:Scale(**{'factor': 1})", "must be Python literals"),
        ("tasks:Scale(factor=1, factor=2)", "each given once"),
        ("tasks:Scale(size=1)", "takes factor, offset"),
        ("gymnasium.wrappers.vector:ClipReward", "does not fit"),
        (lambda env: None, "must return an environment"),
        (3, "must be a class"),
    ],
)
def test_a_bad_wrapper_is_refused_and_leaves_nothing(wrapper, message):
    with pytest.raises(InputError, match=message):
        train(Counter, out="run", wrappers=[wrapper])
    assert not list(Path().iterdir())


LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(["factor", "offset"]), LITERALS))
def test_arguments_read_back_as_they_were_recorded(keywords):
    assert parse_wrapper(wrapper_name(partial(Scale, **keywords))) == (Scale, [], keywords)


@pytest.mark.parametrize(
    ("env_id", "module", "package"),
    [
        ("ALE/Nothing-v5", "ale_py", r"ale-py.*surefoot\[atari\]"),
        ("NothingNoFrameskip-v4", "ale_py", "ale-py"),
        ("MiniGrid-Nothing-v0", "minigrid", "pip install minigrid"),
        ("parking-v9", "highway_env", "pip install highway-env"),
        ("FetchReach-v9", "gymnasium_robotics", "pip install gymnasium-robotics"),
        ("Meta-World/MT9", "metaworld", "pip install metaworld"),
        ("Meta-World/ML1-reach-v3", "metaworld", "metaworld"),
    ],
)
def test_a_missing_package_is_named(env_id, module, package, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=package):
        train(env_id)


def test_an_id_with_only_a_vector_entry_point(monkeypatch):
    def make(num_envs, length=5):
        return gymnasium.vector.SyncVectorEnv([partial(Counter, length)] * num_envs)

    spec = gymnasium.envs.registration.EnvSpec("OnlyVector-v0", vector_entry_point=make)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    policy = train(spec.id, out="run", env_kwargs={"length": 3}, eval_episodes=2)
    assert (rows("run")[-1]["episode_return"], rows("run")[-1]["eval_return"]) == (3, 3)
    assert json.loads(Path("run/run.json").read_text())["config"]["num_envs"] == 4
    assert surefoot.evaluate(policy, spec.id, 2).returns == [5, 5]
    assert not EnvFactory.of(spec.id).is_movable
