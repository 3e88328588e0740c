"""Reading users' batches into memory, as samples."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from surefoot.base.errors import InputError
from surefoot.base.text import format_count
from surefoot.pruning import tree
from surefoot.pruning.clock import Clock
from surefoot.pruning.isolation import isolated
from surefoot.pruning.padding import find_mask
from surefoot.pruning.samples import Samples, SampleSet, join, shuffled_by_content

MIN_SAMPLES = 4
MAX_SAMPLES = 100_000
MAX_BYTES = 1 << 30
READING_SHARE, MIN_READING_SECONDS = 0.15, 2.0
BLOCK_BYTES = 64 << 20
"""Batches are joined to this size as they come: the allocator never gives small ones back."""


@isolated()  # A loader's random draws must not shift those of the search.
def read_samples(
    batches: object,
    name: str,
    seed: int,
    limit: int = MAX_SAMPLES,
    pad_id: int | None = None,
    clock: Clock | None = None,
) -> tuple[SampleSet, bool]:
    """The samples, shuffled, and whether they are all of them.

    Reading stops at `limit` or `MAX_BYTES`, and after `READING_SHARE` of the `clock`'s time.
    """
    clock = clock or Clock()
    advance, began = clock.phase(f"Reading {name}"), clock.elapsed
    allowed = max(READING_SHARE * clock.seconds, MIN_READING_SECONDS)
    blocks: list[Samples] = []
    pending: list[Samples] = []
    first = None
    count = total_bytes = joined_bytes = 0
    complete = True
    for batch in iterate_batches(batches, name, pad_id):
        used = max(
            count / limit,
            total_bytes / MAX_BYTES,
            (clock.elapsed - began) / allowed * (count >= 64),
        )
        advance(used)
        if used >= 1:
            complete = False
            break
        if total_bytes - joined_bytes >= BLOCK_BYTES:
            blocks += join(pending).buckets
            pending, joined_bytes = [], total_bytes
        # Copy it, as a loader may reuse one buffer for every batch.
        pending.append(tree.map_tensors(lambda x: x.detach().to("cpu", copy=True), batch))
        count += batch.size
        total_bytes += tree.size_in_bytes(batch)
        first = first or pending[0]
        if _without_lengths(batch) != _without_lengths(first):
            pair = isinstance(batches, tuple) and len(batches) == 2
            advice = "Put one batch in a list: [(inputs, labels)]" if pair else "Resize or pad them"
            raise InputError(
                f"The samples of {name} must share one shape, except for the length of sequences, "
                f"but {list(first.shapes)} is followed by {list(batch.shapes)}. {advice}."
            )
    if count < MIN_SAMPLES:
        found = f"holds only {format_count(count, 'sample')}" if count else "is empty"
        raise InputError(f"{name} {found}. Give at least {MIN_SAMPLES}; hundreds are better.")
    if next(iterate_batches(batches, name), None) is None:
        raise InputError(
            f"{name} can be read only once: a second pass is empty. "
            f"Pass a DataLoader, or list({name})."
        )
    blocks += pending
    if not all(x.isfinite().all() for block in blocks for x in tree.float_leaves(block.inputs)):
        raise InputError(f"The inputs in {name} hold NaN or infinite values. Remove those samples.")
    is_ragged = len({block.shapes for block in blocks}) > 1
    if is_ragged or any(block.mask is not None for block in blocks):
        blocks = [_as_sequences(block) for block in blocks]
    samples = join(blocks)
    del blocks, pending
    return shuffled_by_content(samples, seed), complete


def _without_lengths(batch: Samples) -> list[tuple[int, ...]]:
    """The length of a sequence is the first axis of a sample that is not an image."""
    return [shape if len(shape) > 2 else (len(shape), *shape[1:]) for shape in batch.shapes]


def _as_sequences(batch: Samples) -> Samples:
    if batch.mask is not None:
        return batch
    shape = next((x.shape[:2] for x in tree.leaves(batch) if x.ndim > 1), (batch.size, 1))
    return batch._replace(mask=torch.ones(shape, dtype=torch.bool))


def iterate_batches(batches: object, name: str, pad_id: int | None = None) -> Iterator[Samples]:
    if isinstance(batches, Iterator):
        raise InputError(
            f"{name} can be read only once, as it is a {type(batches).__name__}. "
            f"Pass a DataLoader, or list({name})."
        )
    unbatched = isinstance(batches, Tensor | str | Mapping | Dataset)
    if not isinstance(batches, Iterable) or (
        unbatched and not isinstance(batches, IterableDataset)
    ):
        raise InputError(
            f"{name} must give batches, and is a {type(batches).__name__}. "
            "Pass a DataLoader, or a list such as [(inputs, labels)]."
        )
    return (_parse_batch(batch, name, pad_id) for batch in batches)


def _parse_batch(batch: object, name: str, pad_id: int | None) -> Samples:
    parts: list[tree.TensorTree]
    if isinstance(batch, Mapping):
        inputs = {key: value for key, value in batch.items() if _is_input(key, value)}
        parts = [tree.like_mapping(batch, inputs), batch.get("labels", batch.get("label"))]
    else:
        parts = list(batch) if isinstance(batch, tuple | list) else [batch]
    if len(parts) not in (1, 2) or not tree.leaves(parts[0]):
        raise InputError(
            f"Each batch of {name} must be inputs or (inputs, labels), made of tensors. "
            "Put several inputs in a tuple or a dict."
        )
    samples = Samples(*parts)
    if isinstance(samples.labels, list) and all(type(x) in (int, float) for x in samples.labels):
        samples = samples._replace(labels=torch.tensor(samples.labels))
    samples = tree.map_tensors(_plain, samples)
    lengths = {len(x) if x.ndim else 0 for x in tree.leaves(samples)}
    if len(lengths) > 1:
        raise InputError(
            f"In a batch of {name}, every tensor must have a row for each sample, but the shapes "
            f"are {[tuple(x.shape) for x in tree.leaves(samples)]}. Is it a batch?"
        )
    if samples.labels is not None and not tree.leaves(samples.labels):
        raise InputError(f"The labels in {name} must be tensors. Give classes by their numbers.")
    return samples._replace(mask=find_mask(samples.inputs, pad_id))


def _plain(x: Tensor) -> Tensor:
    """A subclass, as of images with metadata, would add nodes of its own to autograd's graph."""
    x = x.as_subclass(Tensor)
    return x.float() if x.is_floating_point() else x


def _is_input(key: str, value: object) -> bool:
    """A list without tensors, such as of file names, could not be shuffled with its samples."""
    is_plain_list = isinstance(value, list | tuple) and not tree.leaves(value)
    return key not in ("label", "labels") and not is_plain_list
