"""Sampling training episodes, with domain randomisation of traces and bitrate ladders."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from surefoot.streaming.simulator import EpisodeSpec, SimParams
from surefoot.streaming.traces import Trace
from surefoot.streaming.video import Video

MAX_EPISODE_STEPS = 47
"""A longer video is trained on in windows of this many decisions."""
SYNTHETIC_VIDEOS = 96


class EpisodeSampler:
    """With a `ladder_rng`, about half of the episodes have synthetic variants of the videos."""

    def __init__(
        self,
        traces: Sequence[Trace],
        videos: Sequence[Video],
        levels: int,
        *,
        ladder_rng: np.random.Generator | None = None,
        first_level: int = 1,
    ) -> None:
        self.num_real_videos = len(videos)
        variants = [(video, 1.0) for video in videos]
        if ladder_rng is not None:
            originals = islice(cycle(videos), SYNTHETIC_VIDEOS)
            variants += [_synthetic_variant(video, first_level, ladder_rng) for video in originals]
        all_videos, bitrate_scales = zip(*variants, strict=True)
        self.params = SimParams.of(traces, all_videos, levels)
        self.episode_steps = min(int(self.params.chunks.max()) - 1, MAX_EPISODE_STEPS)
        self._bitrate_scales = np.array(bitrate_scales)
        self._mean_rates = np.array([trace.mean for trace in traces])

    def sample(
        self,
        rng: np.random.Generator,
        count: int,
        *,
        jitter: float = 0.0,
        rescale_probability: float = 0.0,
        traces: np.ndarray | None = None,
    ) -> EpisodeSpec:
        """Sample `count` episodes, on the `traces` with these indices or else on any."""
        params = self.params
        trace = rng.choice(params.traces.num_traces if traces is None else traces, count)
        real_video = rng.integers(self.num_real_videos, size=count)
        any_video = rng.integers(len(params.chunks), size=count)
        video = np.where(rng.random(count) < 0.5, real_video, any_video)
        # Three windows in ten reach the end of the video, which is otherwise rarely seen.
        last_start = np.maximum(params.chunks[video] - 1 - self.episode_steps, 0)
        first_chunk = np.where(rng.random(count) < 0.3, last_start, rng.integers(last_start + 1))

        # A rescaled trace has a log-uniform mean rate, over about the range of the ladder.
        low = np.log(params.bitrates[video, 0] * 1.5)
        high = np.log(params.bitrates[video].max(axis=1) * 2)
        mean_rate = np.exp(rng.uniform(np.minimum(low, high), np.maximum(low, high)))
        rate_jitter, time_scale = np.exp(jitter * rng.standard_normal((2, count)))
        rate_scale = np.where(
            rng.random(count) < rescale_probability,
            mean_rate / self._mean_rates[trace],
            rate_jitter * self._bitrate_scales[video],
        )
        start_time = rng.random(count) * params.traces.duration(trace)
        return EpisodeSpec(trace, video, start_time, first_chunk, rate_scale, time_scale)


def _synthetic_variant(
    video: Video, first_level: int, rng: np.random.Generator
) -> tuple[Video, float]:
    """A video with other levels and chunk length, and the factor on its top bitrate."""
    count = rng.integers(min(max(4, first_level + 1), video.levels), video.levels + 1)
    levels = np.sort(rng.choice(video.levels, count, replace=False))
    original = video.bitrates[levels]
    bitrate_scale = np.exp(rng.uniform(-0.7, 2.3))
    duration_scale = np.exp(rng.uniform(-0.5, 0.3))
    spacing = rng.uniform(0.7, 1.5)
    bitrates = bitrate_scale * video.bitrates[-1] * (original / original[-1]) ** spacing
    length = 3 * MAX_EPISODE_STEPS
    start = rng.integers(max(video.chunks - length, 0) + 1)
    chunks = slice(start, start + length)
    variant = replace(
        video,
        bitrates=bitrates,
        sizes=video.sizes[chunks, levels] * duration_scale * bitrates / original,
        vmaf=None if video.vmaf is None else video.vmaf[chunks, levels],
        chunk_seconds=float(np.clip(video.chunk_seconds * duration_scale, 0.01, 600)),
    )
    return variant, bitrate_scale
