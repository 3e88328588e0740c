"""Drawing the playbacks to learn from. Their variety matters more than their number."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from surefoot.streaming.simulator import Viewing, World
from surefoot.streaming.traces import Trace
from surefoot.streaming.video import Video

LONGEST = 47
"""Decisions in a training playback. A longer video is learned in stretches."""
VARIANTS = 96


class Programme:
    """Traces and videos, and the random conditions to play them under."""

    def __init__(
        self,
        traces: Sequence[Trace],
        videos: Sequence[Video],
        levels: int,
        *,
        variants: np.random.Generator | None = None,
        first_level: int = 1,
    ) -> None:
        """With `variants`, half of the playbacks are of ladders made up from the real ones."""
        self.videos = len(videos)
        """How many are real."""
        made = (
            [_variant(videos[i % len(videos)], first_level, variants) for i in range(VARIANTS)]
            if variants
            else []
        )
        self.world = World.of(traces, [*videos, *(video for video, _ in made)], levels)
        self._factors = np.array([1.0] * len(videos) + [factor for _, factor in made])
        self._means = np.array([trace.mean for trace in traces])
        self.length = min(int(self.world.chunks.max()) - 1, LONGEST)

    def draw(
        self,
        rng: np.random.Generator,
        count: int,
        *,
        jitter: float = 0.0,
        rescaled: float = 0.0,
        among: np.ndarray | None = None,
    ) -> Viewing:
        """`among` narrows the traces down."""
        world, links = self.world, self.world.links
        trace = rng.choice(len(self._means) if among is None else among, count)
        real, any_one = (
            rng.integers(high, size=count) for high in (self.videos, len(world.chunks))
        )
        video = np.where(rng.random(count) < 0.5, real, any_one)
        spare = np.maximum(world.chunks[video] - 1 - self.length, 0)
        chunk = np.where(rng.random(count) < 0.3, spare, rng.integers(spare + 1))

        ladders = (
            np.log(world.bitrates[video, 0] * 1.5),
            np.log(world.bitrates[video].max(axis=1) * 2),
        )
        moved = np.exp(rng.uniform(np.minimum(*ladders), np.maximum(*ladders))) / self._means[trace]
        factors = np.exp(jitter * rng.standard_normal((2, count)))
        bandwidth = np.where(rng.random(count) < rescaled, moved, factors[0] * self._factors[video])
        position = rng.random(count) * links.period(trace)
        return Viewing(trace, video, position, chunk, bandwidth, factors[1])


def _variant(video: Video, first_level: int, rng: np.random.Generator) -> tuple[Video, float]:
    """With fewer levels, spread otherwise, in other chunks; and the factor on its top bitrate."""
    count = rng.integers(min(max(4, first_level + 1), video.levels), video.levels + 1)
    kept = np.sort(rng.choice(video.levels, count, replace=False))
    old, factor, longer = (
        video.bitrates[kept],
        np.exp(rng.uniform(-0.7, 2.3)),
        np.exp(rng.uniform(-0.5, 0.3)),
    )
    bitrates = factor * video.bitrates[-1] * (old / old[-1]) ** rng.uniform(0.7, 1.5)
    start = rng.integers(max(video.chunks - 3 * LONGEST, 0) + 1)
    part = slice(start, start + 3 * LONGEST), kept
    sizes, vmaf = (
        video.sizes[part] * longer * bitrates / old,
        None if video.vmaf is None else video.vmaf[part],
    )
    seconds = float(np.clip(video.chunk_seconds * longer, 0.01, 600))
    return replace(video, bitrates=bitrates, sizes=sizes, vmaf=vmaf, chunk_seconds=seconds), factor
