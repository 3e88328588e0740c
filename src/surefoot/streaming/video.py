"""An encoded video: its bitrate ladder, and the size of every chunk at every level."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from surefoot.base.errors import InputError
from surefoot.base.seeds import rng_for

LADDER = (0.3, 0.75, 1.2, 1.85, 2.85, 4.3)
"""Pensieve's bitrates, in Mbit/s."""
MAX_LEVELS, MAX_CHUNKS = 32, 20_000


@dataclass(frozen=True, eq=False)
class Video:
    name: str
    bitrates: np.ndarray
    """In Mbit/s, from the lowest level up."""
    sizes: np.ndarray
    """In bytes, by chunk and level."""
    chunk_seconds: float
    vmaf: np.ndarray | None = None
    format: str = "arrays"
    audio: float = 0.0
    """The Mbit/s of a separate audio track, which is downloaded too and adds no quality."""
    durations: np.ndarray | None = None
    """Each chunk's seconds, if they differ. `chunk_seconds` is then their mean."""

    def __post_init__(self) -> None:
        bitrates, sizes = np.asarray(self.bitrates, float), np.asarray(self.sizes, float)
        valid_ladder = (
            bitrates.ndim == 1
            and 2 <= len(bitrates) <= MAX_LEVELS
            and np.all(np.diff([0, *bitrates, 1e6]) > 0)
        )
        valid_sizes = (
            sizes.shape[1:] == bitrates.shape
            and 2 <= len(sizes) <= MAX_CHUNKS
            and np.all((sizes > 0) & (sizes < 1e13))
        )
        rules = {
            f"2 to {MAX_LEVELS} levels, each with a higher bitrate than the last": valid_ladder,
            f"2 to {MAX_CHUNKS:,} chunks, each with a size above 0 at every level": valid_sizes,
            "chunks of 0.01 to 600 seconds": 0.01 <= self.chunk_seconds <= 600,
            "a VMAF for every size": self.vmaf is None or np.shape(self.vmaf) == sizes.shape,
            "an audio bitrate from 0 to 1,000 Mbit/s": 0 <= self.audio <= 1000,
            "a duration above 0 for every chunk": self.durations is None
            or (np.shape(self.durations) == sizes.shape[:1] and np.min(self.durations) > 0),
        }
        for rule, holds in rules.items():
            if not holds:
                raise InputError(f"The video {self.name} must have {rule}.")
        object.__setattr__(self, "bitrates", bitrates)
        object.__setattr__(self, "sizes", sizes)

    @classmethod
    def from_ladder(
        cls, bitrates: Sequence[float], chunk_seconds: float = 4, chunks: int = 48
    ) -> Self:
        """A synthetic video, whose sizes vary by about a tenth from chunk to chunk."""
        rng = rng_for(0, "scenes")
        scene_noise = 0.1 * rng.standard_normal((chunks, 1))  # The same at every level.
        noise = scene_noise + 0.03 * rng.standard_normal((chunks, len(bitrates)))
        sizes = np.ceil(np.multiply(bitrates, 1e6 / 8 * chunk_seconds) * np.exp(noise))
        name = ",".join(f"{bitrate:g}" for bitrate in bitrates)
        return cls(name, np.array(bitrates), sizes, chunk_seconds, format="ladder")

    @property
    def chunks(self) -> int:
        return len(self.sizes)

    @property
    def levels(self) -> int:
        return len(self.bitrates)

    @property
    def is_from_manifest(self) -> bool:
        return self.format in ("DASH", "HLS")

    def first(self, chunks: int) -> Self:
        """The video cut to its first `chunks`."""
        if not 2 <= chunks <= self.chunks:
            raise InputError(f"chunks={chunks} must be from 2 to the {self.chunks} of {self.name}.")
        return self.take(np.arange(chunks))

    def take(self, chunks: np.ndarray) -> Self:
        """A video of the chunks with these indices."""
        return replace(
            self,
            sizes=self.sizes[chunks],
            vmaf=None if self.vmaf is None else self.vmaf[chunks],
            durations=None if self.durations is None else np.asarray(self.durations)[chunks],
        )

    def __repr__(self) -> str:
        return f"Video({self.name!r}, {self.levels} levels, {self.chunks} chunks)"
