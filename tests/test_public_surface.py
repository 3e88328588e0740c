"""What released programs and saved runs rely on."""

import contextlib
import inspect
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch

import surefoot
from surefoot.cli import main, stream

import networks
from helpers import rows

FIXTURES = Path(__file__).with_name("fixtures")


def test_the_public_names():
    names = "PPO Adapter CompiledEnv EGLConfig MetaConfig Optimizer Outcome PPOConfig Policy"
    names += " SurefootError adapt evaluate export import_sb3 load meta_train minimize report"
    names += " resume sweep train tune"
    assert sorted(surefoot.__all__) == sorted(names.split())
    assert all(getattr(surefoot, name).__name__ == name for name in surefoot.__all__)


@pytest.mark.parametrize(
    "saved",
    sorted(FIXTURES.glob("format-*/*/expected.json")),
    ids=lambda path: str(path.parent.relative_to(FIXTURES)),
)
def test_a_saved_run_still_loads_resumes_and_reports(saved):
    """`expected.json` has what the release that wrote the run predicted, and logged next."""
    shutil.copytree(saved.parent, "run")
    expected = json.loads(Path("run/expected.json").read_text())
    for best in (False, True):
        policy = surefoot.load("run", best=best)
        np.testing.assert_allclose(
            policy.predict(expected["observation"])[0], expected["action"], rtol=1e-4
        )
        np.testing.assert_allclose(
            policy.value(expected["observation"]), expected["value"], rtol=1e-4
        )
    surefoot.resume("run", expected["next_row"]["step"])
    assert rows("run")[-1] == pytest.approx(expected["next_row"], rel=1e-2, abs=1e-4)
    assert surefoot.report("run").is_file()
    config = json.loads(Path("run/run.json").read_text())["config"]
    assert (config["min_log_std"], config["end_on_best"]) == (None, False)
    assert (config["max_log_std"], config["stagger_resets"]) == (None, False)


def surface():
    """A line for each argument of each public function and class, and for each flag."""
    for package in (surefoot, surefoot.streaming, surefoot.pruning):
        for name in set(package.__all__) - {"SurefootError"}:
            parameters = inspect.signature(getattr(package, name)).parameters.values()
            yield f"{package.__name__}.{name}"
            for place, parameter in enumerate(parameters):
                where = "" if parameter.kind >= parameter.KEYWORD_ONLY else f"{place}:"
                yield f"{package.__name__}.{name} {where}{parameter.name}"
    for command in {*main.COMMANDS, *(f"stream {name}" for name in stream.COMMANDS)}:
        with contextlib.redirect_stdout(io.StringIO()) as shown, pytest.raises(SystemExit):
            main.run([*command.split(), "--help"])
        starts = re.findall(r"(?m)^\W{0,2}((?:-[\w-]+,? )+)", shown.getvalue())
        yield from (f"{command} {flag}" for flag in re.findall(r"--\w[\w-]*", " ".join(starts)))


def test_every_argument_and_flag_is_pinned():
    lines = (FIXTURES / "surface.txt").read_text().splitlines()
    pinned = set()
    for owner, _, words in (line.partition(" = ") for line in lines):
        pinned |= {f"{owner} {word}" for word in words.split()} | (
            {owner} if "." in owner else set()
        )
    assert set(surface()) == pinned


@pytest.mark.usefixtures("format_1")
def test_a_saved_pruning_run_still_loads_and_an_unfinished_one_resumes():
    small = surefoot.pruning.load("prune", networks.plain())
    expected = [0.76064, 4.54176, -7.27287, -3.74782]
    assert small(networks.images(1))[0].tolist() == pytest.approx(expected, abs=1e-4)
    dense = networks.plain()
    dense.load_state_dict(safetensors.torch.load_file("dense.safetensors"))
    result = surefoot.resume("prune-unfinished", model=dense, batches=networks.batches())
    assert result.report.params <= 0.5
    assert [row["step"] for row in rows("prune-unfinished")] == list(range(1, 7))
    assert surefoot.report("prune", "prune-unfinished").is_file()


@pytest.fixture
def format_1():
    shutil.copytree(FIXTURES / "format-1", ".", dirs_exist_ok=True)


@pytest.mark.filterwarnings("ignore:Adapting brought")
@pytest.mark.usefixtures("format_1")
def test_saved_meta_runs_still_load_adapt_and_resume():
    start, adapted = surefoot.load("meta"), surefoot.load("adapt")
    assert start.predict([0.1, 0.2])[0] == pytest.approx([-0.00457002, 0.01755758], rel=1e-4)
    assert adapted.predict([0.1, 0.2])[0] == pytest.approx([0.0423402, -0.09905618], rel=1e-4)
    returns = surefoot.adapt(start, "navigation", 1, 2).mean_returns
    assert returns == pytest.approx([-2.406335, -2.1258], rel=1e-3)
    surefoot.resume("meta", iterations=3)
    assert rows("meta")[-1]["iteration"] == 3
    assert surefoot.report("meta", "adapt").is_file()


@pytest.mark.usefixtures("format_1")
def test_saved_searches_still_resume():
    optimizer = surefoot.Optimizer.load("optimizer.safetensors")
    assert (optimizer.result().nfev, optimizer.result().fun, len(optimizer.pending)) == (9, 1, 3)
    assert optimizer.pending[0] == pytest.approx([0.85260142, 0.07545985])
    assert surefoot.resume("minimize").fun == 0.2961646995116513
    assert surefoot.resume("minimize", budget=300).fun < 1e-8


def logits(run):
    downloads = [0] * 9 + [5e5], [0] * 9 + [2]
    fields = 4, 1, 3, 4, *downloads, [0.5, 1, 3], [2e5, 5e5, 1e6], [0, 0, 0], 0
    player = surefoot.streaming.Player._make(np.array(field, float) for field in fields)
    return surefoot.load(run).logits(player, np)


@pytest.mark.usefixtures("format_1")
def test_saved_bitrate_controllers_still_play_and_resume():
    for run in ("stream", "stream-adapt"):  # No update was kept, so their weights are equal.
        assert logits(run) == pytest.approx([0.00534999929, 0.00746076321, -0.00637468835])
    surefoot.resume("stream", 96)
    assert rows("stream")[-1]["step"] == 96
    assert surefoot.report("stream", "stream-adapt").is_file()


@pytest.mark.parametrize(
    "folder", ["format-1-more", pytest.param("format-2", marks=pytest.mark.slow)]
)
def test_a_saved_adapted_controller_differs_from_its_meta_trained_start(folder):
    shutil.copytree(FIXTURES / folder, ".", dirs_exist_ok=True)
    assert logits("stream-meta") == pytest.approx([-0.01406674, 0.00828266, 0.01469405], rel=1e-5)
    assert logits("stream-adapted") == pytest.approx([0.0992401, 0.0519052, -0.1422356], rel=1e-5)
    assert "iteration" in rows("stream-meta")[-1]  # It ended in its MAML phase.
    kept = len(rows("stream-meta"))
    surefoot.resume("stream-meta", 8000, callback=lambda metrics, _: "iteration" in metrics)
    first, *_, last = rows("stream-meta")[kept:]
    assert "iteration" not in first
    assert "iteration" in last


@pytest.mark.filterwarnings("ignore:Adapting brought")
def test_the_other_runs_of_format_2_still_load_and_resume():
    shutil.copytree(FIXTURES / "format-2", ".", dirs_exist_ok=True)
    start, adapted = surefoot.load("meta"), surefoot.load("adapt")
    assert start.predict([0.1, 0.2])[0] == pytest.approx([-0.00457002, 0.01755758], rel=1e-4)
    assert adapted.predict([0.1, 0.2])[0] == pytest.approx([0.0423402, -0.09905618], rel=1e-4)
    surefoot.resume("meta", iterations=3)
    assert rows("meta")[-1]["iteration"] == 3
    assert len(surefoot.resume("adapt").mean_returns) == 3
    assert len(surefoot.resume("stream-adapted").qoe) == 11

    optimizer = surefoot.Optimizer.load("optimizer.safetensors")
    assert (optimizer.result().fun, len(optimizer.pending)) == (0.29764893651643015, 3)
    assert surefoot.resume("minimize").fun == 0.2961646995116513

    small = surefoot.pruning.load("prune", networks.plain())
    expected = [0.76064, 4.54176, -7.27287, -3.74782]
    assert small(networks.images(1))[0].tolist() == pytest.approx(expected, abs=1e-4)
    dense = networks.plain()
    dense.load_state_dict(safetensors.torch.load_file(FIXTURES / "format-1" / "dense.safetensors"))
    surefoot.resume("prune", model=dense, batches=networks.batches())
    assert [row["step"] for row in rows("prune")] == list(range(1, 7))


def test_a_saved_adaptation_to_another_player_resumes_with_its_folds():
    shutil.copytree(FIXTURES / "format-2" / "stream-new-player", "run")
    assert logits("run") == pytest.approx([0.005999364, 0.005998556, -0.005999432], rel=1e-5)
    policy = surefoot.load("run")
    assert (policy.player.client, policy.player.buffer_cap) == ("dash.js", 8)
    assert (policy.videos[0].audio, policy.videos[0].durations[0]) == (0.1, 3)
    assert (policy.outlook.first_player.buffer_cap, len(policy.replay)) == (60, 1)
    assert len(surefoot.resume("run", progress=False).qoe) == 3


def test_a_saved_tuning_run_still_gives_its_trials_and_takes_more():
    shutil.copytree(FIXTURES / "format-2" / "tune", "run")
    first, second = surefoot.resume("run", progress=False).trials
    assert (first.settings, first.score) == ({"clip": 0.2, "activation": "tanh"}, 12)
    assert (second.settings, second.score) == ({"clip": 0.3, "activation": "relu"}, 9)
    assert len(surefoot.resume("run", trials=3, parallel=1, progress=False).trials) == 3


def test_saved_searches_with_choices_and_constraints_still_resume():
    def beam(x):
        weight, strength = {"steel": (2, 4), "wood": (1, 1)}[x[1]]
        return {"mass": x[0] + weight, "strength": x[0] * strength}

    shutil.copytree(FIXTURES / "format-2" / "minimize-outputs", "run")
    result = surefoot.resume("run", fun=beam)
    assert (result.x.tolist(), result.method) == ([0.5347028192163268, "steel"], "bayes")
    assert result.outputs == beam(result.x)
    assert surefoot.resume("run", fun=beam, budget=16).fun == pytest.approx(2.5, abs=0.02)

    optimizer = surefoot.Optimizer.load(FIXTURES / "format-2" / "optimizer-bayes.safetensors")
    assert optimizer.result().x.tolist() == [0.9802986066860147, "steel"]
    assert optimizer.pending.tolist() == [[0.9808282474638328, "wood"]]


def test_a_saved_pruned_transformer_still_loads_from_its_folder_and_its_file():
    import torch
    import transformers

    from_folder = surefoot.pruning.from_pretrained(FIXTURES / "format-2" / "bert")
    sizes = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 12}
    config = transformers.BertConfig(**sizes, intermediate_size=16, max_position_embeddings=8)
    dense = transformers.BertForSequenceClassification(config).eval()
    from_file = surefoot.pruning.load(FIXTURES / "format-2" / "bert.safetensors", dense)
    for model in (from_folder, from_file):
        logits = model(torch.arange(1, 7)[None]).logits
        assert logits[0].tolist() == pytest.approx([-0.4340, 0.2737], abs=1e-4)
