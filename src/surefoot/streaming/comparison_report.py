"""The report that compares controllers: a table, distributions, and the worst playbacks."""

import dataclasses
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from surefoot.runs.charts import line_style
from surefoot.runs.page import Drawing, Page
from surefoot.streaming.simulator import Chunk

if TYPE_CHECKING:
    from surefoot.streaming.evaluation import Comparison

WORST = 3
_FIGURES = {
    "qoe": ("QoE", "Further right is better.", "QoE for each chunk"),
    "bitrate": ("Bitrate", "The mean over a playback.", "Mbit/s"),
    "stall": ("Stall", "Further left is better.", "seconds for each chunk"),
    "switching": ("Switching", "The mean change in bitrate between chunks.", "Mbit/s"),
}


def build_page(result: "Comparison") -> Page:
    scores, names = result.scores, list(result.chunks)
    page = Page(f"Bitrate controllers on {len(result.traces):,} traces")
    page.paragraph(
        f"These are simulator scores for the video {result.video.name}, under the "
        f"{result.player.qoe} QoE. Intervals are paired by trace."
    )
    for caveat in result.caveats:
        page.paragraph(f"Warning: {caveat}")
    header, *rows = result.table()
    page.table(header, rows)
    page.heading("Share of traces at or below each score")
    page.legend(names)
    cdfs = (
        Drawing(title, note, partial(_cdf, [each[key] for each in scores.values()], unit))
        for key, (title, note, unit) in _FIGURES.items()
    )
    page.drawings(cdfs, large=True)

    shown = list(dict.fromkeys([names[0] if names[0] == "policy" else "mpc", "mpc"]))
    lines = {names.index(name): result.chunks[name] for name in shown}
    page.heading(f"The worst playbacks of {shown[0]}")
    page.legend(names, only=shown)
    for index in scores[shown[0]]["qoe"].argsort()[:WORST]:
        title = result.traces[index].name
        each = ", ".join(f"{name} {scores[name]['qoe'][index]:.3f}" for name in shown)
        own = {style: Chunk._make(x[index] for x in chunks) for style, chunks in lines.items()}
        level = Drawing(
            title,
            f"Bitrate in Mbit/s, over the throughput in grey. QoE: {each}.",
            partial(_bitrates, own),
        )
        page.drawings(
            [level, Drawing("Buffer", "In seconds. Shading marks stalls.", partial(_buffers, own))],
            large=True,
        )
    page.heading("Settings")
    settings = dataclasses.asdict(result.player) | {
        "bitrates": result.video.bitrates.tolist(),
        "chunks": result.video.chunks,
    }
    page.table(["Setting", "Value"], [[name, str(value)] for name, value in settings.items()])
    return page


def _cdf(columns: list[np.ndarray], unit: str, axes: Axes) -> None:
    axes.set_xlabel(unit)
    for index, values in enumerate(columns):
        color, dash = line_style(index)
        axes.ecdf(values, color=color, linestyle=dash, compress=False)
    low, high = np.percentile(columns, [12, 88])  # A few traces with an outage would flatten it.
    if (room := 0.7 * (high - low)) > 0:
        left = max(np.min(columns) - room / 20, low - room)
        axes.set_xlim(left, min(axes.get_xlim()[1], high + room))


def _clock(chunks: Chunk) -> np.ndarray:
    """When each download began, and when the last one was over."""
    return np.append(0, np.cumsum(chunks.delay + chunks.sleep))


def _bitrates(lines: dict[int, Chunk], axes: Axes) -> None:
    first = next(iter(lines.values()))
    axes.stairs(first.size * 8e-6 / first.delay, _clock(first), color="#dddddd", fill=True)
    for style, chunks in lines.items():
        axes.stairs(
            chunks.bitrate,
            _clock(chunks),
            color=line_style(style)[0],
            baseline=None,
            linewidth=1.2 if style else 2.6,
        )
    axes.set_xlabel("seconds")


def _buffers(lines: dict[int, Chunk], axes: Axes) -> None:
    for style, chunks in lines.items():
        color, starts = line_style(style)[0], _clock(chunks)[:-1]
        before, ends = np.append(0, chunks.buffer[:-1]), starts + chunks.delay
        left = np.maximum(before - chunks.delay, 0)
        times = np.column_stack([starts, ends - chunks.stall, ends, ends])
        axes.plot(
            times.ravel(),
            np.column_stack([before, left, left, chunks.buffer + chunks.sleep]).ravel(),
            color=color,
            linewidth=1 if style else 2.2,
        )
        for end, stall in zip(ends[chunks.stall > 0], chunks.stall[chunks.stall > 0], strict=True):
            axes.axvspan(end - stall, end, color=color, alpha=0.15, linewidth=0)
    axes.set_xlabel("seconds")
