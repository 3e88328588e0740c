"""`prune` as users call it."""

import copy
import itertools
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import surefoot
from surefoot.pruning import data
from surefoot.pruning.context import PruningContext
from surefoot.pruning.search import WidthSearch

import networks
from data import public_data
from helpers import rows
from networks import batches, images, made, prune, same_weights, trained


def test_the_callers_model_and_generator_are_untouched_and_a_seed_repeats():
    model = copy.deepcopy(trained()).train().requires_grad_(False)
    x = images()
    loader = DataLoader(TensorDataset(x, networks.classes(x)), 50, shuffle=True)
    state = torch.get_rng_state()
    with torch.inference_mode():
        result = prune(model, loader, params=0.4, finetune_seconds=0.2)
    assert torch.equal(state, torch.get_rng_state())
    assert model.training
    assert same_weights(model, trained())
    assert result.report.params <= 0.4
    assert result.report.accuracy_after >= result.report.repaired.accuracy > 0.8
    assert not result.model.training
    assert not any(p.requires_grad or not p.is_contiguous() for p in result.model.parameters())
    assert not any(
        layer._forward_hooks or layer._forward_pre_hooks for layer in result.model.modules()
    )
    assert same_weights(*(prune(model, each, params=0.4).model for each in (loader, batches())))


def test_calls_from_several_threads_give_their_own_results_and_restore_the_generator():
    model = trained()

    def run(seed):
        return prune(model, params=0.4, seed=seed).model

    expected = [run(seed) for seed in range(3)]
    state = torch.get_rng_state()
    with ThreadPoolExecutor(3) as threads:
        assert all(map(same_weights, threads.map(run, range(3)), expected))
    assert torch.equal(state, torch.get_rng_state())


def test_the_home_folder_is_expanded_for_out_save_and_load(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    result = prune(trained(), params=0.5, out="~/run")
    result.save("~/small.safetensors")
    for name in ("run", "small.safetensors"):
        assert (tmp_path / name).exists()
        assert same_weights(surefoot.pruning.load(f"~/{name}", trained()), result.model)
    assert not Path("~").exists()


@pytest.mark.slow
def test_export_expands_the_home_folder_and_leaves_the_exporters_logger_alone(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("HOME", str(tmp_path))
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    monkeypatch.setattr(logger, "level", logging.INFO)
    assert prune(trained(), params=0.5).export("~/small.onnx") < 1e-4
    assert (tmp_path / "small.onnx").is_file()
    assert (logger.level, logger.filters) == (logging.INFO, [])


def test_the_result_trains_saves_reloads_and_keeps_its_type():
    model = made(networks.concatenated).to(torch.bfloat16)
    result = prune(model, params=0.5)
    result.save("small.safetensors")
    loaded = surefoot.pruning.load("small.safetensors", networks.concatenated().bfloat16())
    assert same_weights(loaded, result.model)
    loaded.train()(images(4).bfloat16()).sum().backward()
    assert all(p.grad.dtype == torch.bfloat16 for p in loaded.parameters())
    with pytest.raises(ValueError, match="does not fit this Sequential"):
        surefoot.pruning.load("small.safetensors", networks.plain())
    with pytest.raises(ValueError, match=r"surefoot\.pruning\.load"):
        surefoot.load("small.safetensors")


def test_reported_accuracy_is_on_samples_that_nothing_was_fitted_to(monkeypatch):
    seen, scored, build = [], [], PruningContext.__init__

    def build_and_record(context, *arguments):
        build(context, *arguments)
        seen.append(context.train_set.labels)

    monkeypatch.setattr(PruningContext, "__init__", build_and_record)

    def score(_, labels):
        scored.append(labels)
        return 0

    prune(trained(), [(images(200), torch.arange(200))], params=0.5, score=score)
    assert sorted(torch.cat([seen[0], scored[-1]]).tolist()) == list(range(200))
    assert len(scored[-1]) == 40


def test_accuracy_is_on_the_validation_data_and_without_labels_it_is_agreement():
    x = images(300, 5)
    result = prune(trained(), params=0.1, validation=[(x, networks.classes(x))])
    right = result.model(x).argmax(1) == networks.classes(x)
    assert result.report.accuracy_after == right.double().mean()
    result = prune(
        trained(), list(images().numpy().reshape(4, 64, 3, 8, 8)), params=0.1, validation=[x]
    )
    agree = result.model(x).argmax(1) == trained()(x).argmax(1)
    assert (result.report.metric, result.report.accuracy_before) == ("agreement", 1)
    assert result.report.accuracy_after == agree.double().mean()


@pytest.mark.slow
def test_a_two_headed_segmenter_with_its_own_loss_and_score_exports():
    def truth(x):
        return {"mask": (x[:, 0] > 0).long(), "depth": x[:, 1:2] * 0.5}

    def loss(maps, labels):
        depth = functional.mse_loss(maps.depth, labels["depth"])
        return functional.cross_entropy(maps.classes, labels["mask"]) + depth

    def overlap(maps, labels):
        found, wanted = maps.classes.argmax(1) == 1, labels["mask"] == 1
        return (found & wanted).sum() / (found | wanted).sum()

    torch.manual_seed(0)
    model = networks.Segmenter()
    networks.fit(model, lambda x: loss(model(image=x), truth(x)))
    x = images(64, 1)
    result = prune(
        model,
        [(part, truth(part)) for part in images().split(32)],
        macs=0.4,
        validation=[(x, truth(x))],
        ignore=[model.down],
        forward=lambda net, inputs: net(image=inputs),
        loss=loss,
        score=overlap,
        search="agent",
        agent_updates=5,
        candidates=3,
        finetune_seconds=0.5,
    )
    maps, report = result.model(image=x), result.report
    assert report.accuracy_after == pytest.approx(overlap(maps, truth(x)).item())
    assert report.accuracy_after > report.accuracy_before - 0.03 > 0.85
    assert report.macs <= 0.4
    assert list(report.left_alone) == ["down.0", "classes", "depth"]

    assert result.export("small.onnx") < 1e-4
    found = onnxruntime.InferenceSession("small.onnx").run(None, {"input": x.numpy()})
    for theirs, ours in zip(found, (maps.classes, maps.depth), strict=True):
        np.testing.assert_allclose(theirs, ours.detach(), atol=1e-4)


def test_keyword_inputs_and_ignored_patterns():
    torch.manual_seed(0)
    result = prune(networks.Segmenter(), [{"image": images()}], params=0.7, ignore="d*")
    assert list(result.report.widths) == ["up", "merge.0"]
    assert result.report.accuracy_after > 0.8


@pytest.mark.parametrize("search", ["agent", "minimize"])
def test_an_interrupted_search_resumes_with_the_same_candidates(search, monkeypatch):
    options = {"params": 0.3, "search": search, "candidates": 6, "agent_updates": 4}
    prune(trained(), out="whole", **options)
    calls, trial = itertools.count(), PruningContext.trial_losses

    def interrupted(*arguments):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return trial(*arguments)

    monkeypatch.setattr(PruningContext, "trial_losses", interrupted)
    with pytest.raises(KeyboardInterrupt):
        prune(trained(), out="run", **options)
    assert "has not finished" in Path("run/report.html").read_text()
    with pytest.raises(ValueError, match="has no model yet"):
        surefoot.pruning.load("run", trained())
    with pytest.raises(ValueError, match=r"resume\(path, model=\.\.\., batches=\.\.\.\)"):
        surefoot.resume("run")
    with pytest.raises(ValueError, match="not those that run began with"):
        surefoot.resume("run", model=made(networks.plain), batches=batches())
    result = surefoot.resume("run", model=trained(), batches=batches()[::-1], progress=False)
    assert rows("run") == rows("whole")
    assert same_weights(result.model, surefoot.pruning.load("whole", trained()))
    assert surefoot.resume("run", model=trained(), batches=batches()).report == result.report


@pytest.mark.parametrize("dropped", [2, 4], ids=["an update", "a trial"])
def test_a_step_that_is_interrupted_at_its_very_end_is_made_again(dropped, monkeypatch):
    options = {"params": 0.3, "search": "agent", "candidates": 4, "agent_updates": 3}
    prune(trained(), out="whole", **options)
    calls, step = itertools.count(), WidthSearch.step

    def interrupted(*arguments):
        metrics = step(*arguments)
        if next(calls) == dropped:
            raise KeyboardInterrupt
        return metrics

    monkeypatch.setattr(WidthSearch, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        prune(trained(), out="run", **options)
    surefoot.resume("run", model=trained(), batches=batches(), progress=False)
    assert rows("run") == rows("whole")


class Once:
    def __init__(self):
        self.left = iter(batches())

    def __iter__(self):
        return self.left


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": []}, "batches is empty"),
        ({"data": iter(batches())}, "can be read only once"),
        ({"data": Once()}, "a second pass is empty"),
        ({"data": TensorDataset(images())}, "must give batches"),
        ({"data": (images(), torch.zeros(256))}, "share one shape"),
        ({"data": [(images(), torch.zeros(3))]}, "a row for each sample"),
        ({"data": [(images(), ["cat"] * 256)]}, "by their numbers"),
        ({"data": [(images(), torch.full((256,), 4))]}, "label 4, which is out of range"),
        ({"validation": [(images(), torch.full((256,), -1))]}, "validation holds the label -1"),
        ({"validation": [images()]}, "Only one of"),
        ({"data": [images() / 0]}, "NaN or infinite"),
        ({"data": [images()[:, :2]]}, r"cannot run on inputs of torch.float32 \(3, 2, 8, 8\)"),
        ({"model": nn.Sequential(nn.Flatten(), nn.Linear(192, 4))}, "(?s)Nothing can be.*output"),
        ({"model": nn.Flatten()}, "no parameters"),
        ({"model": {"weight": 1}}, "must be a torch.nn.Module"),
        ({"ignore": ["0.O"]}, "no layer of the model. Did you mean .*0.0"),
        ({"ignore": [nn.ReLU()]}, "no layer of the model"),
        ({"params": None}, "no budget"),
        ({"params": 1.5}, "a fraction up to 1, or a whole count"),
        ({"param": 0.5}, "Did you mean params"),
        ({"cost": len}, "cost and its limit go together"),
        ({"loss": 3}, "must be a function"),
        ({"score": lambda outputs, labels: outputs}, "one finite number"),
    ],
)
def test_bad_input_is_named_before_any_folder_is_made(arguments, message):
    with pytest.raises(surefoot.SurefootError, match=message):
        prune(**{"model": trained(), "params": 0.5, "out": "run"} | arguments)
    assert not Path("run").exists()


def test_an_endless_loader_is_read_up_to_the_limit(monkeypatch):
    class Endless:
        def __iter__(self):
            return itertools.cycle(batches())

    monkeypatch.setattr(data, "MAX_BYTES", 100_000)
    result = prune(
        trained(), Endless(), params=0.5, validation=batches(64, 1), finetune_seconds=0.2
    )
    assert result.report.notes[0] == "Only the first 192 samples were read."


@pytest.mark.slow
def test_a_real_resnet_keeps_most_of_its_accuracy_at_half_its_size(monkeypatch):
    public_data("pruning")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import cifar

    x, labels = cifar.images("train")
    report = prune(cifar.trained(20), [(x[:1500], labels[:1500])], params=0.5).report
    assert [name.endswith("conv1") for name in report.widths] == [True] * 9
    assert report.accuracy_after > 0.83
