"""Controllers compared on the same traces: a table of scores, CDFs and the worst episodes."""

import csv
import io
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from surefoot.base.console import log_message
from surefoot.base.paths import StrPath, user_path
from surefoot.base.text import format_count
from surefoot.runs.charts import line_style
from surefoot.runs.files import replace_file
from surefoot.runs.folder import REPORT
from surefoot.runs.intervals import mean_and_margin
from surefoot.runs.page import Drawing, Page
from surefoot.streaming.config import PlayerConfig
from surefoot.streaming.simulator import ChunkInfo
from surefoot.streaming.traces import Trace
from surefoot.streaming.video import Video

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SCORES = "scores.csv"
WORST_EPISODES = 3
_HEADER = ("controller", "QoE", "against mpc, 95%", "Mbit/s", "stall, s a chunk", "switch, Mbit/s")
_CDF_LABELS = {
    "qoe": ("QoE", "Further right is better.", "QoE for each chunk"),
    "bitrate": ("Bitrate", "The mean over a playback.", "Mbit/s"),
    "stall": ("Rebuffering (stall)", "Further left is better.", "seconds for each chunk"),
    "switching": ("Switching", "The mean change in bitrate between chunks.", "Mbit/s"),
}


@dataclass(frozen=True)
class Comparison:
    """What `evaluate` returns."""

    traces: list[Trace]
    video: Video
    player: PlayerConfig
    chunks: dict[str, ChunkInfo]
    """For each controller, every download by trace and chunk."""
    caveats: list[str]
    """Warnings about what the scores can be trusted for."""

    @property
    def scores(self) -> dict[str, dict[str, np.ndarray]]:
        """For each controller, each trace's `qoe`, `bitrate`, `stall` and `switching`."""
        return {name: chunks.scores() for name, chunks in self.chunks.items()}

    @property
    def qoe(self) -> dict[str, float]:
        """Each controller's mean QoE."""
        return {name: float(scores["qoe"].mean()) for name, scores in self.scores.items()}

    def difference(self, name: str, other: str = "mpc") -> tuple[float, float]:
        """The 95% confidence interval of `name`'s QoE less `other`'s, paired by trace."""
        first, second = self.chunks[name].scores(), self.chunks[other].scores()
        mean, margin = mean_and_margin(first["qoe"] - second["qoe"])
        return float(mean - margin), float(mean + margin)

    def table(self) -> list[list[str]]:
        """A header, and then a row for each controller."""
        rows = [list(_HEADER)]
        for name, scores in self.scores.items():
            qoe, *others = (f"{values.mean():.3f}" for values in scores.values())
            interval = ""
            if name != "mpc" and len(self.traces) > 1:
                low, high = self.difference(name)
                interval = f"{low:+.3f} to {high:+.3f}"
            rows.append([name, qoe, interval, *others])
        return rows

    def write(self, folder: StrPath) -> None:
        """Write each trace's scores as CSV, and the report if it can be drawn."""
        folder, text = user_path(folder), io.StringIO()
        writer = csv.writer(text)
        writer.writerow(["trace", "folder", "controller", "qoe", "bitrate", "stall", "switching"])
        for name, scores in self.scores.items():
            rows = np.column_stack(list(scores.values())).tolist()
            for trace, row in zip(self.traces, rows, strict=True):
                writer.writerow([*map(_escape_formula, (trace.name, trace.folder, name)), *row])
        replace_file(folder / SCORES, text.getvalue().encode(errors="replace"))
        try:
            _build_page(self).write(folder / REPORT)
        except Exception as error:  # The scores matter more than their report.
            reason = f"{type(error).__name__}: {error}"
            log_message(f"warning: The report could not be written ({reason}).")

    def __repr__(self) -> str:
        return f"Comparison({', '.join(f'{name}={qoe:.4g}' for name, qoe in self.qoe.items())})"


def _build_page(result: Comparison) -> Page:
    traces, video, scores = result.traces, result.video, result.scores
    names = list(scores)
    page = Page(f"Bitrate controllers on {format_count(len(traces), 'trace')}")
    page.paragraph(
        f"These are simulator scores for the video {video.name}, under the {result.player.qoe} "
        "QoE. Confidence intervals are paired by trace."
    )
    for caveat in result.caveats:
        page.paragraph(f"Warning: {caveat}")
    header, *rows = result.table()
    page.table(header, rows)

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
            names.index(name): ChunkInfo._make(field[index] for field in result.chunks[name])
            for name in shown
        }
        qoe = ", ".join(f"{name} {scores[name]['qoe'][index]:.3f}" for name in shown)
        note = f"Bitrate in Mbit/s, over the throughput in grey. QoE: {qoe}."
        bitrates = Drawing(traces[index].name, note, partial(_plot_bitrates, by_style))
        note = "Seconds of video. Shading marks rebuffering."
        buffers = Drawing("Buffer", note, partial(_plot_buffers, by_style))
        page.drawings([bitrates, buffers], large=True)

    page.heading("Settings")
    settings = asdict(result.player) | {"bitrates": video.bitrates.tolist(), "chunks": video.chunks}
    page.table(["Setting", "Value"], [[name, str(value)] for name, value in settings.items()])
    return page


def _escape_formula(cell: str) -> str:
    """Keep a spreadsheet from taking the cell for a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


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
