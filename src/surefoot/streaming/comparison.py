"""Controllers compared on the same traces: their scores, overall and by network."""

import csv
import io
import re
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import PurePath

import numpy as np

from surefoot.base.console import log_message
from surefoot.base.paths import StrPath, user_path
from surefoot.runs.files import replace_file
from surefoot.runs.folder import REPORT
from surefoot.runs.intervals import mean_and_margin
from surefoot.streaming.comparison_page import comparison_page
from surefoot.streaming.config import PlayerConfig
from surefoot.streaming.simulator import ChunkInfo
from surefoot.streaming.traces import Trace
from surefoot.streaming.video import Video

SCORES = "scores.csv"
_HEADER = (
    *("controller", "QoE", "against mpc, 95%", "Mbit/s", "stall, s a chunk", "switch, Mbit/s"),
    *("rebuffering", "with a stall", "start-up, s"),
)
MAX_NETWORKS = 12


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
        """For each controller, each trace's `qoe`, `bitrate`, `stall` and `switching` as means over
        its chunks; and its `rebuffering_ratio`, number of `stalls` and `startup` seconds.
        """
        return {name: chunks.scores() for name, chunks in self.chunks.items()}

    @property
    def qoe(self) -> dict[str, float]:
        """Each controller's mean QoE."""
        return {name: float(scores["qoe"].mean()) for name, scores in self.scores.items()}

    @property
    def networks(self) -> dict[str, np.ndarray]:
        """The indices of each network's traces: by folder, by a name's first words, or by rate."""
        folders = [PurePath(trace.folder) for trace in self.traces]
        by_depth = zip(*(folder.parts for folder in folders), strict=False)
        shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, by_depth)))
        by_folder = ["/".join(folder.parts[shared:]) or "." for folder in folders]
        by_name = [re.sub(r"[\W_]*\d.*", "", PurePath(trace.name).stem) for trace in self.traces]
        for labels in (by_folder, by_name):
            names = sorted(set(labels))
            most = len(labels) if labels is by_folder else min(MAX_NETWORKS, len(labels) // 2)
            if 1 < len(names) <= most and all(names):
                return {name: np.flatnonzero(np.equal(labels, name)) for name in names}
        means = np.array([trace.mean for trace in self.traces])
        thirds = np.array_split(means.argsort(), min(3, len(means)))
        return {f"{means[own[0]]:.3g} to {means[own[-1]]:.3g} Mbit/s": own for own in thirds}

    def difference(self, name: str, other: str = "mpc") -> tuple[float, float]:
        """The 95% confidence interval of `name`'s QoE less `other`'s, paired by trace."""
        first, second = self.chunks[name].scores(), self.chunks[other].scores()
        mean, margin = mean_and_margin(first["qoe"] - second["qoe"])
        return float(mean - margin), float(mean + margin)

    def table(self) -> list[list[str]]:
        """A header, and then a row for each controller."""
        rows = [list(_HEADER)]
        for name, scores in self.scores.items():
            qoe, *means = (
                f"{scores[k].mean():.3f}" for k in ("qoe", "bitrate", "stall", "switching")
            )
            interval = ""
            if name != "mpc" and len(self.traces) > 1:
                low, high = self.difference(name)
                interval = f"{low:+.3f} to {high:+.3f}"
            stalls = (
                f"{scores['rebuffering_ratio'].mean():.2%}",
                f"{np.mean(scores['stalls'] > 0):.0%}",
            )
            rows.append([name, qoe, interval, *means, *stalls, f"{scores['startup'].mean():.2f}"])
        return rows

    def subset(self, traces: np.ndarray) -> "Comparison":
        """The same comparison on the traces with these indices."""
        chunks = {k: ChunkInfo._make(x[traces] for x in each) for k, each in self.chunks.items()}
        return replace(self, traces=[self.traces[index] for index in traces], chunks=chunks)

    def write(self, folder: StrPath) -> None:
        """Write each trace's scores as CSV, and the report if it can be drawn."""
        folder, text = user_path(folder), io.StringIO()
        writer = csv.writer(text)
        writer.writerow(["trace", "folder", "controller", *self.scores["mpc"]])
        for name, scores in self.scores.items():
            rows = np.column_stack(list(scores.values())).tolist()
            for trace, row in zip(self.traces, rows, strict=True):
                writer.writerow([*map(_escape_formula, (trace.name, trace.folder, name)), *row])
        replace_file(folder / SCORES, text.getvalue().encode(errors="replace"))
        try:
            comparison_page(self).write(folder / REPORT)
        except Exception as error:  # The scores matter more than their report.
            reason = f"{type(error).__name__}: {error}"
            log_message(f"warning: The report could not be written ({reason}).")

    def __repr__(self) -> str:
        return f"Comparison({', '.join(f'{name}={qoe:.4g}' for name, qoe in self.qoe.items())})"


def _escape_formula(cell: str) -> str:
    """Keep a spreadsheet from taking the cell for a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
