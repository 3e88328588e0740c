"""Choosing the objective and the metric, from the model's outputs, the labels and `metric`."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from surefoot.base.errors import InputError
from surefoot.pruning import padding, tree
from surefoot.pruning.objectives import (
    IGNORE_INDEX,
    Classes,
    Embeddings,
    Objective,
    Tokens,
    Values,
    logits_of,
    named_output,
)
from surefoot.pruning.samples import Samples, SampleSet, is_per_token
from surefoot.pruning.task import Task

_NEEDS = {
    "accuracy": "class scores, and a class label for each",
    "agreement": "class scores",
    "token-accuracy": "class scores for each token, and labels or a causal language model",
    "perplexity": "class scores for each token, and labels or a causal language model",
}


def infer_task(task: Task, model: nn.Module, samples: Samples, asked: str) -> Task:
    """`task` with its objective and metric. `samples` are a few of the user's, whole."""
    if asked != "auto" and task.score is not None:
        raise InputError(f'metric="{asked}" and score each say what to report. Give one of them.')
    outputs = task.run(model, samples.inputs)
    task = replace(task, output_ndims=tuple(x.ndim for x in tree.leaves(outputs)))
    samples = samples._replace(dense_outputs=outputs)
    options = _options(task, model, samples, asked)
    if asked != "auto" and asked not in options:
        shapes = ", ".join(str(tuple(x.shape)) for x in tree.float_leaves(outputs))
        labels = ", ".join(str(tuple(y.shape)) for y in tree.leaves(samples.labels)) or "absent"
        raise InputError(
            f'metric="{asked}" needs {_NEEDS[asked]}. For {samples.size} samples, the outputs are '
            f"{shapes} and the labels are {labels}. Choose from {', '.join(options)}."
        )
    metric = next(iter(options)) if asked == "auto" else asked
    objective = options[metric]
    if task.score is not None:
        metric = "score"
    elif (
        asked == "auto" and task.loss is not None and metric in ("agreement", "cosine", "fidelity")
    ):
        metric = "negated loss"
    labelled = samples.labels is not None
    return replace(task, objective=objective, metric=metric.replace("-", " "), labelled=labelled)


def with_variances(task: Task, samples: SampleSet) -> Task:
    """The squared error is relative to the variance of each dense output."""
    if not isinstance(task.objective, Values):
        return task
    columns = []
    for bucket in samples.buckets:
        outputs, mask = tree.float_leaves(bucket.dense_outputs), bucket.mask
        columns.append([x[mask] if is_per_token(x, mask) else x for x in outputs])
    variances = []
    for parts in zip(*columns, strict=True):
        if len({x.shape[1:] for x in parts}) > 1:
            parts = tuple(x.flatten() for x in parts)
        variances.append(max(torch.cat(parts).var(0).mean().item(), 1e-12))
    return replace(task, objective=Values(tuple(variances)))


def remarks(task: Task, asked: str) -> list[str]:
    """What the user should know about a guess."""
    if task.labelled and task.metric in ("fidelity", "cosine", "agreement") and task.loss is None:
        why = "they do not each name one output" if asked == "auto" else f"{asked} needs none"
        return [f"The labels went unused: {why}. Give loss= or score= to use them."]
    if task.metric == "agreement" and asked == "auto":
        return ['The outputs were taken for class scores. If they are not, give metric="cosine".']
    return []


def _options(task: Task, model: nn.Module, samples: Samples, asked: str) -> dict[str, Objective]:
    """The metrics that apply, the likeliest first."""
    outputs, labels = samples.dense_outputs, tree.leaves(samples.labels)
    options: dict[str, Objective] = {}
    has_logits = named_output(outputs, "logits") is not None
    if not has_logits and named_output(outputs, "last_hidden_state") is not None:
        options["cosine"] = Embeddings()
    elif has_logits or len(tree.float_leaves(outputs)) == 1:
        logits = logits_of(outputs)
        classes = labels[0] if len(labels) == 1 and not labels[0].is_floating_point() else None
        if logits.ndim == 3:
            options |= _token_options(task, model, samples, classes, asked)
        if not options and logits.ndim > 1 and logits.shape[1] > 1:
            if classes is not None and classes.numel() == logits[:, 0].numel():
                objective = Classes(logits.shape[1], labelled=True)
                options |= {"accuracy": objective, "agreement": objective}
            elif logits.ndim == 2 and (not labels or asked == "agreement"):
                options["agreement"] = Classes(logits.shape[1], labelled=False)
    return options | {"fidelity": Values(), "cosine": Embeddings()}


def _token_options(
    task: Task, model: nn.Module, samples: Samples, labels: Tensor | None, asked: str
) -> dict[str, Objective]:
    logits, ids = logits_of(samples.dense_outputs), padding.token_ids(samples.inputs)
    count = logits.shape[2]
    labels_fit = labels is not None and labels.shape == logits.shape[:2]
    if count < 2 or (samples.labels is not None and not labels_fit):
        return {}
    agreement = {"agreement": Tokens(count, "predictions")}
    vocabularies = {m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)}
    is_language_model = (
        ids is not None
        and ids.shape == logits.shape[:2]
        and (count in vocabularies or asked == "perplexity")
        and _is_causal(task, model, samples, ids)
    )
    if labels is None and not is_language_model:
        is_named = named_output(samples.dense_outputs, "logits") is not None
        return dict(agreement) if is_named or asked == "agreement" else {}
    if labels is None:
        objective = Tokens(count, "next inputs")
    else:  # Hugging Face's labels repeat the inputs, and others' are already the next tokens.
        repeats = is_language_model and ((labels == ids) | (labels == IGNORE_INDEX)).all()
        objective = Tokens(count, "next labels" if repeats else "labels")
    names = ["perplexity", "token-accuracy"]
    return {**dict.fromkeys(names if is_language_model else names[::-1], objective), **agreement}


def _is_causal(task: Task, model: nn.Module, samples: Samples, ids: Tensor) -> bool:
    """Whether the outputs for all other tokens stay the same if a sample's last token changes."""
    assert samples.mask is not None
    row = int(samples.mask.sum(1).argmax())
    *earlier, last = samples.mask[row].nonzero()[:, 0].tolist()
    changed = ids.clone()
    changed[row, last] = ids[row, last] - 1 if ids[row, last] > 0 else 1
    inputs = tree.map_tensors(lambda x: changed if x is ids else x, samples.inputs)
    after, before = logits_of(task.run(model, inputs)), logits_of(samples.dense_outputs)
    effects = (after[row] - before[row]).abs().amax(-1)
    return bool(earlier) and bool(effects[earlier].max() < 1e-4 * effects[last])
