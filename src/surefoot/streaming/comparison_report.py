"""The report that compares controllers: a table, distributions, and the worst episodes."""

import dataclasses
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from surefoot.base.text import format_count
from surefoot.runs.charts import line_style
from surefoot.runs.page import Drawing, Page
from surefoot.streaming.config import PlayerConfig
from surefoot.streaming.rollout import episode_scores
from surefoot.streaming.simulator import ChunkInfo
from surefoot.streaming.traces import Trace
from surefoot.streaming.video import Video

if TYPE_CHECKING:
    from matplotlib.axes import Axes

WORST_EPISODES = 3
_CDF_LABELS = {
    "qoe": ("QoE", "Further right is better.", "QoE for each chunk"),
    "bitrate": ("Bitrate", "The mean over a playback.", "Mbit/s"),
    "stall": ("Rebuffering (stall)", "Further left is better.", "seconds for each chunk"),
    "switching": ("Switching", "The mean change in bitrate between chunks.", "Mbit/s"),
}


def build_page(
    traces: list[Trace],
    video: Video,
    player: PlayerConfig,
    chunks: dict[str, ChunkInfo],
    caveats: list[str],
    table: list[list[str]],
) -> Page:
    names = list(chunks)
    scores = {name: episode_scores(chunks[name]) for name in names}
    page = Page(f"Bitrate controllers on {format_count(len(traces), 'trace')}")
    page.paragraph(
        f"These are simulator scores for the video {video.name}, under the {player.qoe} QoE. "
        "Confidence intervals are paired by trace."
    )
    for caveat in caveats:
        page.paragraph(f"Warning: {caveat}")
    page.table(table[0], table[1:])

    page.heading("Fraction of traces at or below each score")
    page.legend(names)
    cdfs = [
        Drawing(title, note, partial(_plot_cdfs, [scores[name][key] for name in names], unit))
        for key, (title, note, unit) in _CDF_LABELS.items()
    ]
    page.drawings(cdfs, large=True)

    shown = ["policy", "mpc"] if "policy" in names else ["mpc"]
    page.heading(f"The worst playbacks of {shown[0]}")
    page.legend(names, only=shown)
    for index in scores[shown[0]]["qoe"].argsort()[:WORST_EPISODES]:
        by_style = {
            names.index(name): ChunkInfo._make(field[index] for field in chunks[name])
            for name in shown
        }
        qoe = ", ".join(f"{name} {scores[name]['qoe'][index]:.3f}" for name in shown)
        note = f"Bitrate in Mbit/s, over the throughput in grey. QoE: {qoe}."
        bitrates = Drawing(traces[index].name, note, partial(_plot_bitrates, by_style))
        note = "Seconds of video. Shading marks rebuffering."
        buffers = Drawing("Buffer", note, partial(_plot_buffers, by_style))
        page.drawings([bitrates, buffers], large=True)

    page.heading("Settings")
    settings = dataclasses.asdict(player)
    settings |= {"bitrates": video.bitrates.tolist(), "chunks": video.chunks}
    page.table(["Setting", "Value"], [[name, str(value)] for name, value in settings.items()])
    return page


def _plot_cdfs(samples: list[np.ndarray], unit: str, axes: "Axes") -> None:
    axes.set_xlabel(unit)
    for index, values in enumerate(samples):
        color, dash = line_style(index)
        axes.ecdf(values, color=color, linestyle=dash, compress=False)
    low, high = np.percentile(samples, [12, 88])  # A few traces with an outage would flatten it.
    if (margin := 0.7 * (high - low)) > 0:
        left = max(np.min(samples) - margin / 20, low - margin)
        axes.set_xlim(left, min(axes.get_xlim()[1], high + margin))


def _download_edges(chunks: ChunkInfo) -> np.ndarray:
    """When each download began, and when the last one was over."""
    return np.append(0, np.cumsum(chunks.delay + chunks.sleep))


def _plot_bitrates(by_style: dict[int, ChunkInfo], axes: "Axes") -> None:
    first = next(iter(by_style.values()))
    axes.stairs(first.size * 8e-6 / first.delay, _download_edges(first), color="#dddddd", fill=True)
    for style, chunks in by_style.items():
        color, _ = line_style(style)
        edges, width = _download_edges(chunks), 1.2 if style else 2.6
        axes.stairs(chunks.bitrate, edges, color=color, baseline=None, linewidth=width)
    axes.set_xlabel("seconds")


def _plot_buffers(by_style: dict[int, ChunkInfo], axes: "Axes") -> None:
    for style, chunks in by_style.items():
        color, _ = line_style(style)
        starts = _download_edges(chunks)[:-1]
        ends = starts + chunks.delay
        at_start = np.append(0, chunks.buffer[:-1])
        drained = np.maximum(at_start - chunks.delay, 0)
        times = np.column_stack([starts, ends - chunks.stall, ends, ends])
        buffers = np.column_stack([at_start, drained, drained, chunks.buffer + chunks.sleep])
        axes.plot(times.ravel(), buffers.ravel(), color=color, linewidth=1 if style else 2.2)
        for end, stall in zip(ends, chunks.stall, strict=True):
            if stall > 0:
                axes.axvspan(end - stall, end, color=color, alpha=0.15, linewidth=0)
    axes.set_xlabel("seconds")
