"""Samples in memory: of one shape, or sequences in buckets of equal length."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from jaxtyping import Bool
from torch import Tensor

from surefoot.pruning import tree
from surefoot.pruning.tree import TensorTree

Mask: TypeAlias = Bool[Tensor, "samples length"] | None
"""Which positions of some sequences are tokens, and not padding. None if they are not sequences."""


class Samples(NamedTuple):
    """Samples of one shape."""

    inputs: TensorTree
    labels: TensorTree = None
    dense_outputs: TensorTree = None
    """The dense model's outputs, once they are known."""
    mask: Mask = None

    @property
    def size(self) -> int:
        return len(tree.leaves(self.inputs)[0])

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(x.shape[1:]) for x in tree.leaves((self.inputs, self.labels)))

    @property
    def length(self) -> int:
        """That of a sequence with its padding, and otherwise 1."""
        return 1 if self.mask is None else self.mask.shape[1]

    @property
    def buckets(self) -> tuple["Samples", ...]:
        return (self,)

    def map(self, change: Callable[["Samples"], "Samples"]) -> "Samples":
        return change(self)

    def take(self, rows: tree.Rows) -> Self:
        return tree.take(self, rows)

    def first(self, count: int) -> Self:
        return self.take(slice(count))

    def chunks(self, size: int) -> Iterator[Self]:
        """A last sample joins the chunk before it, as models often `squeeze()` a lone one."""
        edges = [*range(0, max(self.size - 1, 1), size), self.size]
        return (self.take(slice(start, stop)) for start, stop in itertools.pairwise(edges))

    def digests(self, seed: int = 0) -> list[bytes]:
        """A hash of each sample's inputs. Padding is left out, as it depends on the batch."""

        def column(x: Tensor) -> Iterable[np.ndarray]:
            if self.mask is not None and is_per_token(x, self.mask):
                return (row[real] for row, real in zip(x.numpy(), self.mask.numpy(), strict=True))
            return x.reshape(self.size, -1).numpy()

        columns = map(column, tree.leaves(self.inputs))
        rows = (b"".join(part.tobytes() for part in row) for row in zip(*columns, strict=True))
        return [hashlib.sha1(b"%d " % seed + row).digest() for row in rows]


@dataclass(frozen=True)
class RaggedSamples:
    """Sequences of several lengths. None is ever padded further, as only the user knows how."""

    buckets: tuple[Samples, ...]
    bucket_of: np.ndarray
    """The bucket of each sample in turn. Within a bucket they are in the same order."""

    @property
    def size(self) -> int:
        return len(self.bucket_of)

    def map(self, change: Callable[[Samples], Samples]) -> "RaggedSamples":
        return RaggedSamples(tuple(map(change, self.buckets)), self.bucket_of)

    def take(self, rows: tree.Rows) -> "RaggedSamples":
        chosen = np.arange(self.size)[rows if isinstance(rows, slice) else np.asarray(rows)]
        used, bucket_of = np.unique(self.bucket_of[chosen], return_inverse=True)
        within = self._rows_in_buckets()[chosen]
        buckets = (self.buckets[old].take(within[bucket_of == new]) for new, old in enumerate(used))
        return RaggedSamples(tuple(buckets), bucket_of)

    def first(self, count: int) -> "RaggedSamples":
        return self.take(slice(count))

    def digests(self, seed: int = 0) -> list[bytes]:
        by_bucket = [iter(bucket.digests(seed)) for bucket in self.buckets]
        return [next(by_bucket[index]) for index in self.bucket_of]

    def _rows_in_buckets(self) -> np.ndarray:
        rows = np.empty(self.size, int)
        rows[self.bucket_of.argsort(stable=True)] = np.concatenate(
            [np.arange(bucket.size) for bucket in self.buckets]
        )
        return rows


SampleSet: TypeAlias = Samples | RaggedSamples


def join(batches: Iterable[Samples]) -> SampleSet:
    """The samples of `batches`, in the order of their shapes."""
    by_shape = defaultdict(list)
    for batch in batches:
        by_shape[batch.shapes].append(batch)
    buckets = [tree.concatenate(by_shape.pop(shapes)) for shapes in sorted(by_shape)]
    if len(buckets) == 1:
        return buckets[0]
    sizes = [bucket.size for bucket in buckets]
    return RaggedSamples(tuple(buckets), np.repeat(np.arange(len(sizes)), sizes))


def shuffled_by_content(samples: SampleSet, seed: int) -> SampleSet:
    """The order does not depend on the loader's, so a resumed run holds out the same samples."""
    digests = samples.digests(seed)
    return samples.take(np.array(sorted(range(samples.size), key=digests.__getitem__)))


def typical(samples: SampleSet, count: int) -> Samples:
    """`count` samples of the length nearest to the mean. They repeat if there are too few."""
    mean = sum(bucket.size * bucket.length for bucket in samples.buckets) / samples.size
    bucket = min(samples.buckets, key=lambda bucket: abs(bucket.length - mean))
    return bucket.take(np.arange(count) % bucket.size)


def draw(samples: SampleSet, rng: np.random.Generator, count: int) -> Samples:
    """Random samples of one shape, with replacement."""
    if isinstance(samples, RaggedSamples):
        samples = samples.buckets[rng.choice(samples.bucket_of)]
    return samples.take(rng.integers(samples.size, size=count))


def is_per_token(x: Tensor, mask: Mask) -> bool:
    return mask is not None and x.shape[:2] == mask.shape


def token_rows(x: Tensor, mask: Mask) -> Tensor:
    """The vectors along the last axis of a layer's input or output, without those of padding."""
    rows = x.reshape(-1, x.shape[-1])
    real = aligned(mask, x)
    return rows if real is None or real.all() else rows[real.flatten().to(x.device)]


def aligned(by_token: Tensor | None, x: Tensor) -> Tensor | None:
    """A value for each token, laid out as the vectors of `x` are; None if those are not tokens."""
    if by_token is None:
        return None
    layouts = by_token, by_token.T, by_token.flatten()
    return next((each for each in layouts if each.shape == x.shape[:-1]), None)
