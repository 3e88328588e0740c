"""One run of pruning on a pretrained transformer, scored apart from Surefoot's own measures."""

import resource
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import surefoot

import pruning_runs
from harness import DATA

MODELS = {
    "DistilBERT": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "MiniLM": "sentence-transformers/all-MiniLM-L6-v2",
    "DINOv2": "facebook/dinov2-small",
}
WINDOW, TEST_WINDOWS = 256, 64


def ours(name, split, timed=False, **settings):
    dense, train, test = problem(name, split)
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        result = surefoot.pruning.prune(dense, train, **{"progress": False} | settings)
    seconds = time.perf_counter() - start
    run = {
        "seconds": seconds,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
    small = result.model
    with tempfile.TemporaryDirectory() as folder:
        if settings.get("hf_compatible"):
            result.save_pretrained(folder)
            small = transformers.AutoModelForCausalLM.from_pretrained(folder)
        if timed:
            run["onnx"] = in_onnxruntime(result, dense, test, Path(folder))
    kept, whole = sizes(small, test[0]), sizes(dense, test[0])
    run |= {key: kept[key] / whole[key] for key in kept}
    return run | {"search": result.report.search} | scores(name, small.float(), dense.float(), test)


def problem(name, split):
    """The model, the batches to prune with, and those to score on. Tuning never sees the test."""
    source = MODELS[name]
    if name == "DINOv2":
        train, test = pruning_runs.imagenet(split)
        batches = ([{"pixel_values": x} for x in part.split(10)] for part in (train, test[:200]))
        return transformers.AutoModel.from_pretrained(source), *batches
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    if name == "SmolLM2":
        train, test = (
            windows(tokenizer, "wikitext2_valid"),
            windows(tokenizer, "wikitext2_test_first_half"),
        )
        train, test = (train, test) if split == "test" else (train[:-100], train[-100:])
        spread = test[:: len(test) // TEST_WINDOWS][: TEST_WINDOWS // (1 if split == "test" else 4)]
        batches = ([{"input_ids": x} for x in part.split(2)] for part in (train, spread))
        return transformers.AutoModelForCausalLM.from_pretrained(source), *batches
    train, test = sentences("sst2_train"), sentences("sst2_dev")
    train, test = (train, test) if split == "test" else (train[:-872], train[-872:])
    test = sorted(test, key=lambda row: len(row[0]))
    is_classifier = name == "DistilBERT"
    kind = (
        transformers.AutoModelForSequenceClassification if is_classifier else transformers.AutoModel
    )

    def batch(rows):
        texts, labels = zip(*rows, strict=True)
        inputs = tokenizer(
            list(texts), padding=True, return_tensors="pt", return_token_type_ids=False
        )
        return dict(inputs) | ({"labels": torch.tensor(labels)} if is_classifier else {})

    batches = ([batch(rows[i : i + 32]) for i in range(0, len(rows), 32)] for rows in (train, test))
    return kind.from_pretrained(source), *batches


def sentences(name):
    lines = (DATA / "text" / f"{name}.tsv").read_text().splitlines()
    return [(text, int(label)) for text, _, label in (line.rpartition("\t") for line in lines)]


def windows(tokenizer, name):
    ids = tokenizer((DATA / "text" / f"{name}.txt").read_text(), verbose=False)["input_ids"]
    return torch.tensor(ids[: len(ids) // WINDOW * WINDOW]).reshape(-1, WINDOW)


def inputs_of(batch):
    return {key: x for key, x in batch.items() if key != "labels"}


@torch.no_grad()
def scores(name, small, dense, test):
    """For each sample: 100 if it is right, its loss in nats a token, or its cosine to the dense."""

    def by_sample(model, batch, reference):
        outputs = model(**inputs_of(batch))
        if name == "DistilBERT":
            return 100.0 * (outputs.logits.argmax(1) == batch["labels"]), outputs.logits
        if name == "SmolLM2":
            logits, following = outputs.logits[:, :-1].mT, batch["input_ids"][:, 1:]
            return functional.cross_entropy(logits, following, reduction="none").mean(1), None
        mask = batch.get("attention_mask")
        pooled = outputs.pooler_output if mask is None else (outputs[0] * mask[..., None]).sum(1)
        return functional.cosine_similarity(
            pooled, pooled if reference is None else reference
        ), pooled

    before, after, divergences = [], [], []
    for batch in test:
        values, reference = by_sample(dense, batch, None)
        before += values.tolist()
        values, found = by_sample(small, batch, reference)
        after += values.tolist()
        if name == "DistilBERT":
            log_q, log_p = found.log_softmax(1), reference.log_softmax(1)
            divergences += (log_p.exp() * (log_p - log_q)).sum(1).tolist()
    return {"dense": before, "pruned": after, "kl": divergences}


def summary(name, values):
    mean = np.mean(values)
    return np.exp(mean) if name == "SmolLM2" else mean


def sizes(model, batch):
    """By PyTorch's own counter, which sees attention's products only in their eager form."""
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(**{key: x[:1] for key, x in inputs_of(batch).items()})
    model.set_attn_implementation("sdpa")
    return {"params": sum(p.numel() for p in model.parameters()), "macs": counter.get_total_flops()}


def in_onnxruntime(result, dense, test, folder):
    """A classifier's accuracy, file size and speed-ups, pruned or not, in float32 and in int8."""
    result.export(folder / "pruned.onnx")
    example = {key: x[:2] for key, x in inputs_of(test[len(test) // 2]).items()}
    axes = {key: {0: "batch", 1: "sequence"} for key in example}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            dense, (), folder / "dense.onnx", kwargs=example, dynamic_shapes=axes,
            external_data=False, verbose=False,
        )  # fmt: skip
    for stem in ("dense", "pruned"):
        quantize_dynamic(folder / f"{stem}.onnx", folder / f"{stem}, int8.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    options.add_session_config_entry("session.force_spinning_stop", "1")
    files = sorted(folder.glob("*.onnx"), key=lambda file: file.stem)
    sessions = {file.stem: onnxruntime.InferenceSession(file, options) for file in files}

    def run(session, batch, count=None):
        return session.run(None, {key: x[:count].numpy() for key, x in inputs_of(batch).items()})[0]

    def speed_up(session, count):
        ratios, start = [], time.perf_counter()
        while len(ratios) < 3 or time.perf_counter() - start < 1.5:
            times = [time.perf_counter()]
            for each in (sessions["dense"], session):
                run(each, test[len(test) // 2], count)
                times.append(time.perf_counter())
            ratios.append((times[1] - times[0]) / (times[2] - times[1]))
        return statistics.median(ratios)

    rows = {}
    for file, (stem, session) in zip(files, sessions.items(), strict=True):
        right = np.concatenate([run(session, b).argmax(1) == b["labels"].numpy() for b in test])
        faster = [speed_up(session, count) for count in (1, 32)]
        rows[stem] = {
            "score": 100 * right.mean(),
            "mb": file.stat().st_size >> 20,
            "faster": faster,
        }
    return rows
