"""Finding the padding of sequences, and trimming it so that no time is spent on it."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch
from torch import Tensor, nn

from surefoot.pruning import tree
from surefoot.pruning.samples import (
    Mask,
    Samples,
    SampleSet,
    is_per_token,
    join,
    shuffled_by_content,
)
from surefoot.pruning.tree import TensorTree, is_close

_TRUE_AT_PADDING = ("src_key_padding_mask", "key_padding_mask", "padding_mask")
SHORT_LENGTH = 12
"""Sequences are cut to this for the checks of a model's structure."""

Run: TypeAlias = Callable[[TensorTree], TensorTree]
"""Maps inputs to the dense model's outputs."""


def padding_id(model: nn.Module) -> int | None:
    """The `padding_idx` of the model's largest embedding."""
    embeddings = (layer for layer in model.modules() if isinstance(layer, nn.Embedding))
    largest = max(embeddings, key=lambda layer: layer.num_embeddings, default=None)
    return None if largest is None else largest.padding_idx


def find_mask(inputs: TensorTree, pad_id: int | None) -> Mask:
    """From a mask among the inputs, or else from runs of `pad_id` at the ends of token ids."""
    if isinstance(inputs, Mapping):
        for key in ("attention_mask", *_TRUE_AT_PADDING):
            if (given := inputs.get(key)) is not None and getattr(given, "ndim", 0) == 2:
                return given == 0 if key in _TRUE_AT_PADDING else given != 0
    first, *others = tree.leaves(inputs)
    for x in (
        x for x in others if x.ndim == 2 and x.shape == first.shape[:2] and is_run_of_ones(x)
    ):
        # Zeros that come first could also be a token type, but then their tokens would differ.
        if x[:, 0].all() or len(first[x == 0].unique()) == 1:
            return x != 0
    if (ids := token_ids(inputs)) is None:
        return None
    is_token = torch.ones_like(ids, dtype=torch.bool) if pad_id is None else ids != pad_id
    mask = (is_token.cumsum(1) > 0) & (is_token.flip(1).cumsum(1).flip(1) > 0)
    return mask | ~mask.any(1, keepdim=True)


def token_ids(inputs: TensorTree) -> Tensor | None:
    named = inputs.get("input_ids") if isinstance(inputs, Mapping) else None
    ids = tree.leaves(inputs)[0] if named is None else named
    return ids if ids.ndim == 2 and ids.dtype in (torch.int32, torch.int64) else None


def is_run_of_ones(x: Tensor) -> bool:
    """Whether every row is ones and then zeros, or every row is zeros and then ones."""
    steps = x.int().diff()
    is_monotonic = (steps <= 0).all() or (steps >= 0).all()
    return bool(((x == 0) | (x == 1)).all() and x.any(1).all() and is_monotonic)


def cropped(samples: Samples, positions: slice, *, labels: bool = True) -> Samples:
    def crop(x: Tensor) -> Tensor:
        return x[:, positions].contiguous() if is_per_token(x, samples.mask) else x

    result = tree.map_tensors(crop, samples)
    return result if labels else result._replace(labels=samples.labels)


def shortened(samples: Samples, run: Run) -> Samples | None:
    """Shorter sequences, if these are sequences and the model takes another length."""
    if samples.mask is None or samples.length < 3:
        return None
    length = min(SHORT_LENGTH, samples.length - 1)
    short = cropped(samples, slice(length) if samples.mask[:, 0].all() else slice(-length, None))
    assert short.mask is not None
    return short if short.mask.any(1).all() and _outputs(run, short) is not None else None


def trimmed(samples: SampleSet, run: Run, seed: int) -> SampleSet:
    """Without most of the padding at the ends of sequences, unless the model's outputs need it."""
    buckets = samples.buckets
    if buckets[0].mask is None:
        return samples
    lengths = [_trimmed_lengths(bucket) for bucket in buckets]
    pairs = list(zip(buckets, lengths, strict=True))
    bucket, shortest = max(pairs, key=lambda pair: pair[0].length - int(pair[1].min()))
    example = bucket.take(shortest.argmin().repeat(2))
    if shortest.min() == bucket.length or not _ignores_padding(run, example, int(shortest.min())):
        return samples
    # A row of classes may be as long as some sequences, but not as all of them.
    per_token = all(
        is_per_token(y, each.mask) for each in buckets for y in tree.leaves(each.labels)
    )
    parts = (
        cropped(bucket.take(own == length), slice(length), labels=per_token)
        for bucket, own in pairs
        for length in own.unique().tolist()
    )
    return shuffled_by_content(join(parts), seed)


def _trimmed_lengths(samples: Samples) -> Tensor:
    """Up to each last token, rounded up by at most an eighth so that buckets are few."""
    assert samples.mask is not None
    lengths = (samples.mask * torch.arange(1, samples.length + 1)).amax(1).clamp(min=2)
    unit = 2 ** (lengths.log2().long() - 3).clamp(min=0)
    return (-(-lengths // unit) * unit).clamp(max=samples.length)


def _ignores_padding(run: Run, samples: Samples, length: int) -> bool:
    short = cropped(samples, slice(length))
    whole, found = _outputs(run, samples), _outputs(run, short)
    if whole is None or found is None or len(whole) != len(found):
        return False
    return all(
        is_close(x[short.mask], y[samples.mask])
        if x.shape != y.shape and is_per_token(x, short.mask) and is_per_token(y, samples.mask)
        else is_close(x, y)
        for x, y in zip(found, whole, strict=True)
    )


def _outputs(run: Run, samples: Samples) -> list[Tensor] | None:
    try:
        return [x.cpu() for x in tree.float_leaves(run(samples.inputs))]
    except Exception:  # The user's forward may raise anything at another length.
        return None
