"""One run of Surefoot's pruning or of Torch-Pruning's, scored in the same way."""

import copy
import io
import math
import resource
import statistics
import time
import warnings
import zipfile

import numpy as np
import onnxruntime
import torch
import torch_pruning as tp
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import surefoot

import cifar

RECIPES = {
    "uniform L1": (tp.importance.GroupMagnitudeImportance(p=1), False),
    "uniform L2": (tp.importance.GroupMagnitudeImportance(p=2), False),
    "global L2": (tp.importance.GroupMagnitudeImportance(p=2), True),
    "global LAMP": (tp.importance.LAMPImportance(p=2), True),
}


def ours(name, budget, split, timed=True, **settings):
    model, (images, labels), test = problem(name, split)
    batches = images.split(100)
    batches = batches if labels is None else list(zip(batches, labels.split(100), strict=True))
    start = time.perf_counter()
    result = surefoot.pruning.prune(model, batches, **budget, **settings, progress=False)
    seconds = time.perf_counter() - start
    return {"solver": "Surefoot", "seconds": seconds} | scored(result.model, model, test, timed)


def peer(name, budget, finetune_seconds, split):
    """Each recipe is bisected to the budget and has BatchNorm re-estimated. The best is kept."""
    model, (images, labels), test = problem(name, split)
    start = time.perf_counter()
    held = len(images) // 5
    targets = predictions(model, images[:held]) if labels is None else labels[:held]
    forms = {"": (model, [model.classifier[1]])} if labels is None else cifar_forms(name)
    candidates = []
    for form, (dense, ignored) in forms.items():
        for recipe, options in RECIPES.items():
            small = to_budget(dense, ignored, options, images[:1], budget, sizes(model, images[:1]))
            reestimate(small, images[held : held + 1000])
            score = (predictions(small, images[:held]) == targets).float().mean()
            candidates.append((score, f"Torch-Pruning, {recipe}{form}", small))
    _, solver, small = max(candidates, key=lambda each: each[0])
    if finetune_seconds:
        finetune(small, images, labels, finetune_seconds)
    seconds = time.perf_counter() - start
    return {"solver": solver, "seconds": seconds} | scored(small, model, test, True)


def problem(name, split):
    """The model, the data to prune with, and the data to score on. Tuning never sees the test."""
    if name.startswith("resnet"):
        model, (images, labels) = cifar.trained(int(name[6:])), cifar.images("train")
        if split == "test":
            return model, (images, labels), cifar.images("test")
        return model, (images[:7000], labels[:7000]), (images[7000:], labels[7000:])
    from transformers import AutoModelForImageClassification

    train, test = imagenet(split)
    return AutoModelForImageClassification.from_pretrained(name).eval(), (train, None), (test, None)


def imagenet(split):
    with zipfile.ZipFile(cifar.DATA / "pruning" / "imagenet_1k_samples.zip") as archive:
        files = sorted(file for file in archive.namelist() if file.endswith(".jpg"))
        pixels = np.stack([Image.open(archive.open(file)).convert("RGB") for file in files])
    train, test = pixels[0::2], pixels[1::2]
    train, test = (train, test) if split == "test" else (train[0::2], train[1::2])
    return cifar.normalized(train), cifar.normalized(test)


def cifar_forms(name):
    """Prune only inside the blocks, or everywhere, which needs the shortcuts rewritten."""
    plain, rewritten = (cifar.trained(int(name[6:]), streams) for streams in (False, True))
    streams = [layer for key, layer in plain.named_modules() if key.endswith("conv2")]
    return {
        "": (plain, [plain.conv1, plain.linear, *streams]),
        ", all groups": (rewritten, [rewritten.linear]),
    }


def to_budget(dense, ignored, recipe, example, budget, dense_sizes):
    importance, global_pruning = recipe
    low, high = 0.0, 0.8
    best = None
    for _ in range(7):
        ratio = (low + high) / 2
        model, skipped = copy.deepcopy((dense, ignored))
        tp.pruner.BasePruner(
            model,
            example,
            importance,
            global_pruning=global_pruning,
            pruning_ratio=ratio,
            ignored_layers=skipped,
            output_transform=logits,
        ).step()
        kept = sizes(model, example)
        if all(kept[key] <= fraction * dense_sizes[key] for key, fraction in budget.items()):
            high, best = ratio, model
        else:
            low = ratio
    return best.to(memory_format=torch.channels_last)


@torch.no_grad()
def reestimate(model, images):
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None
        norm.train()
    for batch in images.split(50):
        model(batch)
    for norm in norms:
        norm.momentum = 0.1
    model.eval()


def finetune(model, images, labels, seconds):
    """As Torch-Pruning's CIFAR scripts do: SGD from 0.01 with decay, crops and flips."""
    optimizer = torch.optim.SGD(
        model.train().parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4
    )
    padded = functional.pad(images, (4, 4, 4, 4))
    start = time.perf_counter()
    while (progress := (time.perf_counter() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 0.005 * (1 + math.cos(math.pi * progress))
        rows = torch.randint(len(images), (64,))
        crops = zip(rows, torch.randint(9, (64, 2)).tolist(), strict=True)
        batch = torch.stack([padded[row, :, y : y + 32, x : x + 32] for row, (y, x) in crops])
        batch[:32] = batch[:32].flip(3)
        outputs = model(batch.contiguous(memory_format=torch.channels_last))
        functional.cross_entropy(outputs, labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()


def scored(small, dense, test, timed):
    """Accuracy, or without labels agreement with the dense model."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    images, labels = test
    dense_predictions = predictions(dense, images) if timed else labels
    targets = dense_predictions if labels is None else labels
    kept, dense_sizes = sizes(small, images[:1]), sizes(dense, images[:1])
    return {key: kept[key] / dense_sizes[key] for key in kept} | {
        "right": "".join(map(str, (predictions(small, images) == targets).int().tolist())),
        "dense": 100 * (dense_predictions == targets).float().mean().item(),
        "faster": speed_ups(small, dense, images) if timed else [],
        "peak_mb": peak,
    }


@torch.no_grad()
def predictions(model, images):
    return torch.cat([logits(model(batch)).argmax(1) for batch in images.split(25)])


def logits(output):
    return getattr(output, "logits", output)


def sizes(model, example):
    """Count with PyTorch's own counter, independently of Surefoot's."""
    with FlopCounterMode(display=False) as counter:
        model(example)
    return {"params": sum(p.numel() for p in model.parameters()), "macs": counter.get_total_flops()}


def speed_ups(small, dense, images):
    """Time the models in turn in onnxruntime, on two threads, for batches of 1 and 64."""
    sessions = []
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    # An idle session's spinning threads would slow the other one.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for model in (dense, small):
        names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, (images[:2],), file := io.BytesIO(), dynamo=False, **names)
        sessions.append(onnxruntime.InferenceSession(file.getvalue(), options))

    def ratio(batch):
        def once(session):
            start = time.perf_counter()
            session.run(None, {"x": batch})
            return time.perf_counter() - start

        ratios = []
        start = time.perf_counter()
        while len(ratios) < 3 or time.perf_counter() - start < 3:
            ratios.append(once(sessions[0]) / once(sessions[1]))
        return statistics.median(ratios)

    return [ratio(images[:size].contiguous().numpy()) for size in (1, 64)]
