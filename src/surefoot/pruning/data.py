"""Users' batches, read once and divided between the search and the report."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from surefoot.base.errors import InputError
from surefoot.pruning import nests

MAX_SAMPLES, MAX_BYTES = 100_000, 1 << 30
"""Reading stops at either."""
BLOCK_BYTES = 64 << 20
"""Batches are joined to this size as they come: the allocator never gives small ones back."""
LEAST_SAMPLES = 4


class Samples(NamedTuple):
    inputs: Any
    labels: Any = None
    dense: Any = None
    """The dense model's outputs, once they are known."""

    @property
    def size(self) -> int:
        return len(nests.tensors(self.inputs)[0])

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(x.shape[1:]) for x in nests.tensors(self)]

    def take(self, rows: Any) -> Self:
        return nests.take(self, rows)

    def first(self, count: int) -> Self:
        return self.take(slice(count))

    def chunks(self, size: int) -> Iterator[Self]:
        """None of a single sample, which a model's `squeeze()` would take for no batch at all."""
        edges = [*range(0, max(self.size - 1, 1), size), self.size]
        return (self.take(slice(*ends)) for ends in itertools.pairwise(edges))

    def digests(self, seed: int = 0) -> list[bytes]:
        """One for each sample's inputs."""
        columns = [x.reshape(self.size, -1).numpy() for x in nests.tensors(self.inputs)]
        rows = (b"".join(part.tobytes() for part in row) for row in zip(*columns, strict=True))
        return [hashlib.sha1(b"%d " % seed + row).digest() for row in rows]


@torch.random.fork_rng(devices=[])  # What a loader draws must not shift the search's numbers.
def read_samples(
    batches: Any, name: str, seed: int, most: int = MAX_SAMPLES
) -> tuple[Samples, bool]:
    """The samples, and whether they are all of them.

    They come in a random order that depends on their content and not on the loader's, so a
    resumed run holds out the same ones.
    """
    blocks: list[Samples] = []
    parts: list[Samples] = []
    shapes, count, size, whole = None, 0, 0, True
    for part in each_batch(batches, name):
        if count >= most or size >= MAX_BYTES:
            whole = False
            break
        if size >= BLOCK_BYTES * (len(blocks) + 1):
            blocks, parts = [*blocks, nests.join(parts)], []
        # A loader may fill one buffer again and again.
        parts.append(nests.each(lambda x: x.detach().to("cpu", copy=True), part))
        count, size = count + part.size, size + nests.size_in_bytes(part)
        if part.shapes != (shapes := shapes or part.shapes):
            pair = isinstance(batches, tuple) and len(batches) == 2
            advice = "Put one batch in a list: [(inputs, labels)]" if pair else "Resize or pad them"
            raise InputError(
                f"The samples of {name} must share one shape, but {shapes} is followed "
                f"by {part.shapes}. {advice}."
            )
    if count < LEAST_SAMPLES:
        found = f"holds only {count} samples" if count else "is empty"
        raise InputError(f"{name} {found}. Give at least {LEAST_SAMPLES}; hundreds are better.")
    if next(each_batch(batches, name), None) is None:
        raise InputError(
            f"{name} can be read only once: a second pass is empty. "
            f"Pass a DataLoader, or list({name})."
        )
    blocks += parts
    if not all(x.isfinite().all() for block in blocks for x in nests.floats(block.inputs)):
        raise InputError(f"The inputs in {name} hold NaN or infinite values. Remove those samples.")
    samples = nests.join(blocks)
    del blocks, parts
    keys = samples.digests(seed)
    return samples.take(torch.tensor(sorted(range(count), key=keys.__getitem__))), whole


def each_batch(batches: Any, name: str) -> Iterator[Samples]:
    if isinstance(batches, Iterator):
        raise InputError(
            f"{name} can be read only once, as it is a {type(batches).__name__}. "
            f"Pass a DataLoader, or list({name})."
        )
    unbatched = isinstance(batches, Tensor | str | Mapping | torch.utils.data.Dataset)
    if not isinstance(batches, Iterable) or (
        unbatched and not isinstance(batches, torch.utils.data.IterableDataset)
    ):
        raise InputError(
            f"{name} must give batches, and is a {type(batches).__name__}. "
            "Pass a DataLoader, or a list such as [(inputs, labels)]."
        )
    return (_split(batch, name) for batch in batches)


def _split(batch: Any, name: str) -> Samples:
    if isinstance(batch, Mapping):
        inputs = {key: value for key, value in batch.items() if _is_input(key, value)}
        batch = inputs, batch.get("labels", batch.get("label"))
    elif not isinstance(batch, tuple | list):
        batch = (batch,)
    if len(batch) not in (1, 2) or not nests.tensors(batch[0]):
        raise InputError(
            f"Each batch of {name} must be inputs or (inputs, labels), made of tensors. "
            "Put several inputs in a tuple or a dict."
        )
    samples = Samples(*batch)
    if isinstance(samples.labels, list) and all(type(x) in (int, float) for x in samples.labels):
        samples = samples._replace(labels=torch.tensor(samples.labels))
    samples = nests.each(lambda x: x.float() if x.is_floating_point() else x, samples)
    lengths = {len(x) if x.ndim else 0 for x in nests.tensors(samples)}
    if len(lengths) > 1:
        raise InputError(
            f"In a batch of {name}, every tensor must have a row for each sample, but the shapes "
            f"are {[tuple(x.shape) for x in nests.tensors(samples)]}. Is it a batch?"
        )
    if samples.labels is not None and not nests.tensors(samples.labels):
        raise InputError(f"The labels in {name} must be tensors. Give classes by their numbers.")
    return samples


def _is_input(key: str, value: Any) -> bool:
    """A list without tensors, such as of file names, could not be shuffled with its samples."""
    listed = isinstance(value, list | tuple) and not nests.tensors(value)
    return key not in ("label", "labels") and not listed
