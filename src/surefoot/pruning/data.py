"""Reading users' batches into memory, as samples."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from surefoot.base.errors import InputError
from surefoot.base.text import format_count
from surefoot.pruning import tree
from surefoot.pruning.isolation import isolated
from surefoot.pruning.tree import TensorTree

MIN_SAMPLES = 4
MAX_SAMPLES = 100_000
MAX_BYTES = 1 << 30
BLOCK_BYTES = 64 << 20
"""Batches are joined to this size as they come: the allocator never gives small ones back."""


class Samples(NamedTuple):
    inputs: TensorTree
    labels: TensorTree = None
    dense_outputs: TensorTree = None
    """The dense model's outputs, once they are known."""

    @property
    def size(self) -> int:
        return len(tree.leaves(self.inputs)[0])

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(x.shape[1:]) for x in tree.leaves(self)]

    def take(self, rows: tree.Rows) -> Self:
        return tree.take(self, rows)

    def first(self, count: int) -> Self:
        return self.take(slice(count))

    def chunks(self, size: int) -> Iterator[Self]:
        """No chunk is a single sample, whose batch axis a model's `squeeze()` would remove."""
        edges = [*range(0, max(self.size - 1, 1), size), self.size]
        return (self.take(slice(start, stop)) for start, stop in itertools.pairwise(edges))

    def digests(self, seed: int = 0) -> list[bytes]:
        """A hash of each sample's inputs."""
        columns = [x.reshape(self.size, -1).numpy() for x in tree.leaves(self.inputs)]
        rows = (b"".join(part.tobytes() for part in row) for row in zip(*columns, strict=True))
        return [hashlib.sha1(b"%d " % seed + row).digest() for row in rows]


@isolated()  # A loader's random draws must not shift those of the search.
def read_samples(
    batches: object, name: str, seed: int, limit: int = MAX_SAMPLES
) -> tuple[Samples, bool]:
    """The samples up to `limit` or `MAX_BYTES`, and whether they are all of them.

    They come in a random order that depends on their content and not on the loader's order, so a
    resumed run holds out the same ones.
    """
    blocks: list[Samples] = []
    pending: list[Samples] = []
    shapes = None
    count = total_bytes = 0
    complete = True
    for batch in iterate_batches(batches, name):
        if count >= limit or total_bytes >= MAX_BYTES:
            complete = False
            break
        if total_bytes >= BLOCK_BYTES * (len(blocks) + 1):
            blocks.append(tree.concatenate(pending))
            pending = []
        # Copy it, as a loader may reuse one buffer for every batch.
        pending.append(tree.map_tensors(lambda x: x.detach().to("cpu", copy=True), batch))
        count += batch.size
        total_bytes += tree.size_in_bytes(batch)
        shapes = shapes or batch.shapes
        if batch.shapes != shapes:
            pair = isinstance(batches, tuple) and len(batches) == 2
            advice = "Put one batch in a list: [(inputs, labels)]" if pair else "Resize or pad them"
            raise InputError(
                f"The samples of {name} must share one shape, but {shapes} is followed "
                f"by {batch.shapes}. {advice}."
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
    samples = tree.concatenate(blocks)
    del blocks, pending
    digests = samples.digests(seed)
    order = sorted(range(count), key=lambda row: digests[row])
    return samples.take(torch.tensor(order)), complete


def iterate_batches(batches: object, name: str) -> Iterator[Samples]:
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
    return (_parse_batch(batch, name) for batch in batches)


def _parse_batch(batch: object, name: str) -> Samples:
    if isinstance(batch, Mapping):
        inputs = {key: value for key, value in batch.items() if _is_input(key, value)}
        parts = [inputs, batch.get("labels", batch.get("label"))]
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
    samples = tree.map_tensors(lambda x: x.float() if x.is_floating_point() else x, samples)
    lengths = {len(x) if x.ndim else 0 for x in tree.leaves(samples)}
    if len(lengths) > 1:
        raise InputError(
            f"In a batch of {name}, every tensor must have a row for each sample, but the shapes "
            f"are {[tuple(x.shape) for x in tree.leaves(samples)]}. Is it a batch?"
        )
    if samples.labels is not None and not tree.leaves(samples.labels):
        raise InputError(f"The labels in {name} must be tensors. Give classes by their numbers.")
    return samples


def _is_input(key: str, value: object) -> bool:
    """A list without tensors, such as of file names, could not be shuffled with its samples."""
    is_plain_list = isinstance(value, list | tuple) and not tree.leaves(value)
    return key not in ("label", "labels") and not is_plain_list
