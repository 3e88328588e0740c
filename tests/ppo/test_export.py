import sys
from functools import partial
from pathlib import Path

import equinox as eqx
import numpy as np
import onnx
import pytest
from gymnasium.spaces import Box

import surefoot
from surefoot.cli.main import run

from helpers import assert_exports, run_onnx, train
from tasks import Aim, Anything, Match


@pytest.mark.parametrize(
    "settings",
    [
        {"activation": "relu", "normalize_observations": False, "rescale_actions": False},
        {"activation": "elu", "state_dependent_std": True},
        {"activation": "silu", "recurrent": True, "shared_trunk": True},
    ],
)
def test_every_built_in_network_exports(settings):
    assert_exports(train("Pendulum-v1", backend="gymnasium", learning_rate=0.01, **settings))


def test_every_node_has_a_unique_name():
    """onnxruntime 1.19 to 1.21 cannot load a recurrent policy otherwise."""
    assert_exports(train(Match, recurrent=True))
    names = [node.name for node in onnx.load("policy.onnx").graph.node]
    assert all(names)
    assert len(set(names)) == len(names)


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    surefoot.export(train(Match), "~/policy.onnx")
    assert (tmp_path / "policy.onnx").is_file()


@pytest.mark.parametrize("shape", [(2, 50, 60), (2, 16, 20, 3)])
@pytest.mark.slow
def test_large_images_and_stacked_frames_export(shape):
    assert_exports(train(partial(Anything, Box(0, 255, shape, np.uint8), Box(-1, 1, (2,))), 64))


def test_normalisation_and_clipping_are_inside_the_file():
    policy = train(Aim, 1280, learning_rate=0.01)
    surefoot.export(policy, "aim.onnx")
    observation = np.array([[1e9], [-1e9], [2000]], np.float32)
    action = run_onnx("aim.onnx", observation)["action"]
    np.testing.assert_allclose(action, policy.predict(observation)[0], rtol=1e-5)
    assert all(map(Aim.action_space.contains, action))


@pytest.mark.parametrize("env", [Aim, Match])
def test_a_graph_that_disagrees_is_not_written(env, monkeypatch):
    monkeypatch.setattr("surefoot.ppo.export._activation", lambda graph, x, _: graph.node("Cos", x))
    with pytest.raises(surefoot.SurefootError, match="differs from the policy"):
        surefoot.export(train(env), "wrong.onnx")
    assert not Path("wrong.onnx").exists()


def test_the_command_exports_a_run_and_refuses_clearly(capfd, monkeypatch):
    class Own(eqx.nn.Linear):
        def __call__(self, x):
            return super().__call__(x), x[0]

    train(Match, out="run")
    train(Match, out="own", network=lambda i, o, key: Own(i, o, key=key))
    assert run(["export", "run", "p.onnx", "--json"]) == 0
    assert '"max_error": 0.0' in capfd.readouterr().out
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for line, message in {
        "own q.onnx": "Only the built-in networks",
        "run run/run.json": "must end in .onnx",
        "run q.onnx": 'pip install "surefoot[onnx]"',
    }.items():
        assert run(["export", *line.split()]) == 2
        assert message in capfd.readouterr().err
