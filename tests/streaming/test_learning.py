import csv
import json
import os
import shutil
import subprocess
import sys
from itertools import groupby
from pathlib import Path
from textwrap import dedent

import jax
import numpy as np
import onnx
import onnxruntime
import pytest

import surefoot
from surefoot import streaming
from surefoot.api import read_policy
from surefoot.cli.main import run
from surefoot.runs.algorithm import RunContext
from surefoot.runs.config import RunConfig
from surefoot.streaming import PlayerConfig, StreamConfig, Trace, Video, adaptation, training
from surefoot.streaming.meta_tasks import split_tasks
from surefoot.streaming.networks import to_policy
from surefoot.streaming.policy import sample_players
from surefoot.streaming.traces import generate

from helpers import rows, same, same_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*were trained on")
SMALL = {"playbacks": 64, "minibatches": 2, "hidden_sizes": (32,)}
LADDERS = [Video.from_ladder([0.5, 1, 2, 4], 4, 20), Video.from_ladder([0.4, 1.5, 3], 2, 12)]


def steady(*rates):
    return [Trace(f"{rate} Mbit/s", [0, 100], [rate, rate]) for rate in rates]


def train(traces="synthetic:12", video=LADDERS[0], steps=2000, out=None, player=None, **settings):
    config = StreamConfig(**SMALL | settings)
    return streaming.train(traces, video, steps, 0, out, config, player=player, progress=False)


@pytest.fixture(scope="module")
def policy():
    return train(generate(30, 0), LADDERS, 400_000, learning_rate=5e-3)


def test_it_learns_to_beat_the_simple_controllers_on_every_ladder(policy):
    for video in LADDERS:
        result = streaming.evaluate(policy, generate(40, 9), video)
        assert result.qoe["policy"] > max(result.qoe["buffer"], result.qoe["bola"])
        assert result.qoe["policy"] > 0.9 * result.qoe["mpc"]
        assert result.chunks["policy"].level.max() == video.levels - 1
    with pytest.raises(ValueError, match="at most 4"):
        streaming.evaluate(policy, "synthetic", "1,2,3,4,5")


@pytest.mark.slow
@pytest.mark.parametrize(("videos", "usual", "other"), [(LADDERS[:1], 1, 0.9), (LADDERS, 0.9, 1)])
def test_an_unset_lambda_follows_the_number_of_videos(videos, usual, other):
    unset, alike, unlike = (train(video=videos, gae_lambda=x).layers for x in (None, usual, other))
    assert same(unset, alike)
    assert not same(unset, unlike)


def test_adapting_to_a_new_network_gains_and_leaves_the_original_alone(policy):
    def outages(seed):
        rates = np.where(np.arange(200) % 25 < 10, 6, 0.02) * np.random.default_rng(seed).uniform(
            0.8, 1.2, 200
        )
        return Trace(str(seed), np.arange(200), rates)

    before, test = policy.to_checkpoint(), [outages(seed) for seed in range(10, 20)]
    result = streaming.adapt(
        policy, [outages(seed) for seed in range(6)], 10, out="run", progress=False
    )
    assert result.qoe_after > result.qoe_before + 0.05
    old, new = (
        streaming.evaluate(each, test).qoe["policy"] for each in (policy, surefoot.load("run"))
    )
    assert new > old + 0.05
    assert same(policy.to_checkpoint().arrays, before.arrays)


def test_adapting_to_a_new_player_and_qoe_from_the_command_line(policy, capfd):
    policy.save("policy.safetensors")
    line = "stream adapt policy.safetensors --traces synthetic:6:5 --updates 8 --out run"
    assert run([*line.split(), "--stall-weight", "60", "--buffer-cap", "8", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["updates_kept"] > 0
    adapted, player = surefoot.load("run"), PlayerConfig(stall_weight=60, buffer_cap=8)
    assert adapted.outlook.player == player
    new = streaming.evaluate(adapted, generate(30, 9))
    with pytest.warns(UserWarning, match="another player"):
        old = streaming.evaluate(policy, generate(30, 9), player=player)
    assert new.qoe["policy"] > old.qoe["policy"] + 0.05
    assert new.scores["policy"]["stall"].mean() < old.scores["policy"]["stall"].mean()


@pytest.mark.parametrize(
    ("gains", "kept"),
    [
        ([[-0.1, -0.1, -0.1], [-1, 0, 0]], 0),
        ([[0.9, -0.2, -0.2], [0, 0, 0]], 0),  # The mean rises, but only by one trace.
        ([[0.1, 0.1, 0.1], [0.9, -0.2, -0.2]], 1),
    ],
)
def test_an_update_is_kept_only_for_a_clear_gain(policy, monkeypatch, gains, kept):
    scores = iter(np.ravel([[0, 0, 0], *gains]))
    monkeypatch.setattr(adaptation.Validator, "by_trace", lambda *_: np.array([next(scores)]))
    result = streaming.adapt(policy, "synthetic:3", 2, out="run", progress=False)
    best, qoe = result
    assert (result.updates_kept, result.qoe_after, best is policy) == (kept, qoe[kept], not kept)
    assert same(surefoot.load("run").layers, best.layers)


@pytest.mark.parametrize("meta", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_resumed_run_equals_an_unbroken_one_and_needs_no_other_file(meta, monkeypatch):
    whole = train(steps=170_000 if meta else 6000, out="whole", meta=meta)
    iterate, stop = training.StreamTraining.step, len(rows("whole")) - 1

    def interrupted(self, state, progress):
        if len(rows("run")) == stop:
            raise KeyboardInterrupt
        return iterate(self, state, progress)

    with monkeypatch.context() as patch:
        patch.setattr(training.StreamTraining, "step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            train(steps=170_000 if meta else 6000, out="run", meta=meta)
    assert same(surefoot.resume("run", progress=False).layers, whole.layers)
    assert same_checkpoint("run", "whole")
    assert rows("run") == rows("whole")
    scored = [row for row in rows("run") if "eval_qoe" in row and ("step_kl" in row) == meta]
    assert scored[-1].get("step_kl", 1) > 1e-4
    best = read_policy(Path("run")).metadata["score"]
    # A row's step is counted after its update, which is late if it began in the last quarter.
    began = dict(
        zip(
            (row["step"] for row in rows("run")),
            [0, *(row["step"] for row in rows("run"))],
            strict=False,
        )
    )
    late = [row for row in scored if began[row["step"]] >= 0.75 * (170_000 if meta else 6000)]
    assert best == pytest.approx(max(row["eval_qoe"] for row in [*late, scored[-1]]))


@pytest.mark.slow
def test_a_run_that_stopped_in_its_maml_phase_returns_to_ppo_when_given_more_steps():
    def phases():
        return [key for key, _ in groupby("maml" if "step_kl" in r else "ppo" for r in rows("run"))]

    train(steps=7000, out="run", meta=True)
    assert phases() == ["ppo", "maml"]
    before = rows("run")
    policy = surefoot.resume("run", 2 * before[-1]["step"], progress=False)
    assert phases() == ["ppo", "maml", "ppo", "maml"]
    assert rows("run")[: len(before)] == before
    assert to_policy(policy).attached.metadata  # The policy that is kept was meta-trained.


def test_the_command_trains_with_jaxs_64_bit_mode_set_in_the_environment():
    line = "stream train --traces synthetic:4 --steps 1 --playbacks 8 --minibatches 1 --out run"
    environment = os.environ | {"JAX_ENABLE_X64": "1"}
    subprocess.run([sys.executable, "-m", "surefoot", *line.split()], env=environment, check=True)
    assert {x.dtype.name for x in jax.tree.leaves(surefoot.load("run").layers)} == {"float32"}


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"network": "classic"}, {"meta": True}], ids=str)
def test_training_and_adapting_are_the_same_in_jaxs_64_bit_mode(settings):
    def weights():
        policy = train(steps=7000 if "meta" in settings else 1, **settings)
        if "network" not in settings:
            inputs = {"traces": generate(3, 1), "videos": policy.videos}
            spec = adaptation.new_spec(**inputs, config=RunConfig(), updates=1, seed=0, player=None)
            adapting = adaptation.StreamAdapting(spec, RunContext(), policy=policy, **inputs)
            state, _ = adapting.step(adapting.step(adapting.init(0), 0)[0], 0)
            policy = adapting._averaged(state.learners)
        return jax.tree.leaves(policy.layers)

    expected = weights()
    with jax.enable_x64():
        for actual, wanted in zip(weights(), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-4, strict=True)


def test_a_tilde_in_an_output_path_is_the_home_folder(policy, monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("HOME", str(tmp_path))
    policy.save("~/policy.safetensors")
    policy.export("~/policy.onnx")
    policy.export("~/policy.mjs")
    streaming.evaluate(policy, "synthetic:2:7", out="~/scores")
    assert run(["stream", "evaluate", "--traces", "synthetic:1", "--out", "~/table"]) == 0
    assert f"Report: {tmp_path}/table/report.html" in capfd.readouterr().out
    written = sorted(path.name for path in tmp_path.iterdir())
    assert written == [
        "policy.d.mts",
        "policy.mjs",
        "policy.onnx",
        "policy.safetensors",
        "scores",
        "table",
    ]
    assert not Path("~").exists()


def test_exporting_imports_no_jax_and_only_onnx_needs_the_extra(policy):
    policy.save("policy.safetensors")
    code = """
        import sys, surefoot
        policy = surefoot.load("policy.safetensors")
        policy.export("policy.mjs")
        assert not {"onnx", "onnxruntime"} & sys.modules.keys()
        policy.export("policy.onnx")
        assert "jax" not in sys.modules
        sys.modules["onnx"] = None
        try:
            policy.export("other.onnx")
        except surefoot.SurefootError as error:
            print(error)
    """
    printed = subprocess.check_output([sys.executable, "-c", dedent(code)], text=True)
    assert printed == 'Exporting needs the onnx extra: pip install "surefoot[onnx]"\n'


def test_tasks_come_from_folders_patterns_or_clusters_and_leave_no_trace_out():
    traces = generate(30, 0)
    assert list(split_tasks(traces, [], 0)) == ["patchy", "shifting", "steady"]
    assert {k: len(v) for k, v in split_tasks(traces, ["STEADY*1"], 0).items()} == {
        "(the rest)": 26,
        "STEADY*1": 4,
    }
    clusters = split_tasks(steady(1, 1.1, 1.2, 1.3, 50, 51, 52, 53), [], 0)
    assert sorted(own.tolist() for own in clusters.values()) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(ValueError, match="pattern 'tram'"):
        split_tasks(traces, ["tram"], 0)


def with_vmaf():
    video = Video.from_ladder([0.3, 0.75, 1.2, 1.85, 2.85, 4.3], 4, 10)
    return Video("v", video.bitrates, video.sizes, 4, 100 * video.sizes / (video.sizes + 3e5))


@pytest.mark.parametrize(
    ("network", "qoe"),
    [
        ("dense", "vmaf"),
        ("dense", "log"),
        pytest.param("classic", "linear", marks=pytest.mark.slow),
    ],
)
def test_the_policy_and_its_exports_act_as_the_agent_that_was_trained(network, qoe):
    policy = train(video=with_vmaf(), steps=1, network=network, player=PlayerConfig(qoe=qoe))
    players, agent = sample_players(policy), to_policy(policy).agent
    trained = agent(policy.outlook.features(players, np).astype("f")).distribution.log_prob(
        np.zeros((54, 1))
    )
    np.testing.assert_allclose(
        jax.nn.log_softmax(policy.logits(players, np))[:, 0], trained, atol=1e-5
    )
    assert surefoot.export(policy, "policy.onnx") < 1e-4
    graph = onnx.load("policy.onnx").graph
    assert {"buffer", "last_level"} < {each.name for each in graph.input}
    names = [node.name for node in graph.node]
    assert all(names)
    assert len(set(names)) == len(names)
    if network == "classic":
        assert sum(leaf.size for leaf in jax.tree.leaves(agent.network.module.actor)) == 265_734
    else:
        assert_javascript_agrees(policy, players, 6)


def assert_javascript_agrees(policy, players, levels):
    if not shutil.which("node"):
        pytest.skip("Node.js is not installed")
    policy.export("policy.mjs")
    names = [
        name.split("_")[0] + "".join(map(str.title, name.split("_")[1:]))
        for name in players._fields
    ]
    listed = [
        dict(zip(names, row, strict=True))
        for row in zip(*(x.tolist() for x in players), strict=True)
    ]
    for player in listed:  # As a player would have them: no padding.
        for name in ("downloadBytes", "downloadSeconds", "bitrates", "nextSizes"):
            player[name] = [x for x in player[name] if x]
    Path("players.json").write_text(json.dumps(listed))
    code = """import fs from "node:fs"; import choose, { scoreLevels } from "./policy.mjs";
    const players = JSON.parse(fs.readFileSync("players.json"));
    console.log(JSON.stringify([players.map(choose), players.map(scoreLevels)]));"""
    chosen, scores = json.loads(
        subprocess.check_output(["node", "--input-type=module", "-e", code])
    )
    np.testing.assert_allclose(scores, policy.logits(players, np)[:, :levels], atol=1e-5)
    assert chosen == policy(players).tolist()


def test_exports_mask_the_levels_that_a_video_lacks(policy):
    short = type(policy)(policy.outlook, policy.layers, policy.weights, LADDERS[1:], [])
    players = sample_players(short)
    short.export("policy.onnx")
    runtime = onnxruntime.InferenceSession("policy.onnx")
    feed = {each.name: getattr(players, each.name).astype("f") for each in runtime.get_inputs()}
    assert {"buffer", "download_bytes", "download_seconds", "next_sizes"} < feed.keys()
    np.testing.assert_array_equal(runtime.run(["level"], feed)[0], policy(players))
    assert_javascript_agrees(short, players, 3)


def test_the_commands_with_a_users_controller_and_awkward_names(capfd):
    def command(line):
        assert run([*line.split(), "--json"]) == 0
        printed = capfd.readouterr()
        return json.loads(printed.out) | {"stderr": printed.err}

    Path("logs").mkdir()
    for name, trace in zip(["=1+1", "<img src=x>", "c", "d"], generate(4, 0), strict=True):
        np.savetxt(f"logs/{name}", np.transpose([trace.times, trace.rates]))
    Path("own.py").write_text(
        "def top(player):\n    return len(player.bitrates) - 1\ndef wrong(player):\n    return 9\n"
    )
    Path("train.toml").write_text('qoe = "log"\nplaybacks = 64\nminibatches = 2\nsteps = 9e9\n')
    assert len(command("stream inspect --traces logs")["traces"]) == 4
    trained = command(
        "stream train --traces logs --video 1,2,3 --config train.toml --steps 1 --out run"
    )
    assert trained["steps"] == 64 * 47

    found = command("stream evaluate run --traces logs --controller own.py:top --out out")
    assert list(found["qoe"]) == ["policy", "buffer", "rate", "bola", "mpc", "top"]
    assert found["bitrate"]["top"] == 3
    assert found["stderr"].count("warning") == 1
    assert "4 of the 4 traces were trained on" in found["stderr"]
    table = list(csv.DictReader(Path("out/scores.csv").read_text().splitlines()))
    assert (len(table), table[1]["trace"]) == (24, "'=1+1")
    report = Path("out/report.html").read_text()
    assert "log QoE" in report
    assert "<img" not in report
    assert "policy" not in command("stream evaluate")["qoe"]

    for line, message in {
        "stream evaluate --controller own.py:wrong": "A level is from 0 to 5",
        "stream evaluate --qoe vmaf": "chunk_vmaf0",
        "stream evaluate run --out out": "not empty",
        "stream evaluate --traces": "--traces has no value",
        "stream trian": "Did you mean train",
        "evaluate run": "surefoot stream",
        "export run policy.txt": ".onnx, .mjs or .js",
    }.items():
        assert run(line.split()) == 2
        assert message in capfd.readouterr().err
