"""Comparing controllers on the same traces."""

import csv
import io
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from surefoot.base.errors import InputError
from surefoot.base.text import format_number
from surefoot.base.user_code import resolve
from surefoot.runs.files import replace_file
from surefoot.runs.folder import REPORT, require_empty_dir
from surefoot.runs.intervals import mean_and_margin
from surefoot.streaming import playing
from surefoot.streaming.config import PlayerConfig
from surefoot.streaming.controllers import Controller, classic_controllers
from surefoot.streaming.policy import StreamPolicy, checked
from surefoot.streaming.readers.traces import TracesLike, read_traces
from surefoot.streaming.readers.videos import VideoLike, read_video
from surefoot.streaming.simulator import Chunk, Simulator, Viewing, World
from surefoot.streaming.traces import Trace
from surefoot.streaming.video import Video

SCORES = "scores.csv"
MAX_CHUNKS = 20_000_000
"""Traces times the video's chunks."""
_TAKEN = ("policy", "buffer", "rate", "bola", "mpc", "optimum")


@dataclass(frozen=True)
class Comparison:
    """What `evaluate` returns."""

    traces: list[Trace]
    video: Video
    player: PlayerConfig
    chunks: dict[str, Chunk]
    """For each controller, every figure by trace and chunk."""
    caveats: list[str]

    @property
    def scores(self) -> dict[str, dict[str, np.ndarray]]:
        """For each controller, each trace's `qoe`, `bitrate`, `stall` and `switching`."""
        return {name: playing.scores(chunks) for name, chunks in self.chunks.items()}

    @property
    def qoe(self) -> dict[str, float]:
        return {name: float(each["qoe"].mean()) for name, each in self.scores.items()}

    def difference(self, name: str, other: str = "mpc") -> tuple[float, float]:
        """The 95% interval of how much more QoE `name` has than `other`, paired by trace."""
        mean, margin = mean_and_margin(
            np.subtract(*(playing.scores(self.chunks[n])["qoe"] for n in (name, other)))
        )
        return float(mean - margin), float(mean + margin)

    def table(self) -> list[list[str]]:
        rows = [
            [
                "controller",
                "QoE",
                "against mpc, 95%",
                "Mbit/s",
                "stall, s a chunk",
                "switch, Mbit/s",
            ]
        ]
        for name, each in self.scores.items():
            qoe, *others = (f"{values.mean():.3f}" for values in each.values())
            interval = "{:+.3f} to {:+.3f}".format(*self.difference(name)) * (
                name != "mpc" and len(self.traces) > 1
            )
            rows.append([name, qoe, interval, *others])
        return rows

    def write(self, folder: Path) -> None:
        from surefoot.streaming.comparison_report import build_page  # Imports matplotlib.

        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(["trace", "folder", "controller", "qoe", "bitrate", "stall", "switching"])
        for name, each in self.scores.items():
            for trace, *figures in zip(
                self.traces, *(x.tolist() for x in each.values()), strict=True
            ):
                writer.writerow([*map(_as_text, (trace.name, trace.folder, name)), *figures])
        replace_file(folder / SCORES, text.getvalue().encode(errors="replace"))
        build_page(self).write(folder / REPORT)

    def __repr__(self) -> str:
        return f"Comparison({', '.join(f'{name}={qoe:.4g}' for name, qoe in self.qoe.items())})"


def evaluate(
    policy: StreamPolicy | None,
    traces: TracesLike,
    video: VideoLike = None,
    *,
    controllers: Mapping[str, Controller | str] | None = None,
    optimum: bool = False,
    player: PlayerConfig | None = None,
    out: str | PathLike[str] | None = None,
) -> Comparison:
    """Play each trace once from its start, with `policy` and with the classic controllers.

    Args:
        policy: A trained one, or None.
        traces: Whatever `read_traces` takes.
        video: Whatever `read_video` takes. By default the first that the policy was trained on.
        controllers: Your own, by name: each a function from a `Player` to a level.
        optimum: Also find the best plan for each trace, as if it were known in advance.
        player: By default the one that the policy was trained for.
        out: A new or empty folder, for `scores.csv` and a report.
    """
    result = compare(policy, read_traces(traces), video, controllers or {}, optimum, player, out)
    for caveat in result.caveats:
        warnings.warn(caveat, stacklevel=2)
    return result


def compare(
    policy: StreamPolicy | None,
    traces: list[Trace],
    video: Any,
    own: Mapping[str, Any],
    optimum: bool,
    player: Any,
    out: Any,
) -> Comparison:
    if out is not None:
        require_empty_dir(Path(out))
    if policy is not None:
        video = checked(policy).videos[0] if video is None else video
        player = player or policy.outlook.player
    video, simulator = read_video(video), Simulator(PlayerConfig.of(player))
    simulator.check(video)
    if len(traces) * video.chunks > MAX_CHUNKS:
        raise InputError(
            f"That makes over {MAX_CHUNKS:,} chunks, the limit. Give fewer traces, or --chunks."
        )
    functions = {name: resolve(each) for name, each in own.items()}
    for name, function in functions.items():
        if name in _TAKEN or not callable(function):
            raise InputError(
                f"The controller {name} must be a function, named other than {', '.join(_TAKEN)}."
            )
    batched = classic_controllers(video, simulator.qoe)
    if policy is not None:
        policy.check(video)
        batched = {"policy": policy} | batched

    world, viewing = World.of(traces, [video]), Viewing.plain(np.arange(len(traces)))
    theirs = {
        name: playing.play_in_turn(simulator, world, name, f) for name, f in functions.items()
    }
    chunks = {
        name: playing.play(simulator, world, viewing, each) for name, each in batched.items()
    } | theirs
    chunks |= {"optimum": playing.play_optimum(simulator, world)} if optimum else {}
    result = Comparison(
        traces, video, simulator.config, chunks, _caveats(policy, traces, video, simulator.config)
    )
    if out is not None:
        require_empty_dir(Path(out))  # Again: playing can take minutes.
        result.write(Path(out))
    return result


def _caveats(
    policy: StreamPolicy | None, traces: list[Trace], video: Video, player: PlayerConfig
) -> list[str]:
    found, seen = [], set(policy.trained_on if policy else ())
    if known := [trace.name for trace in traces if trace.fingerprint in seen]:
        found.append(
            f"{len(known):,} of the {len(traces):,} traces were trained on, such as {known[0]}. "
            "That flatters the policy."
        )
    if policy is not None and policy.outlook.player != player:
        found.append(
            "The policy was trained for another player or QoE than the one that scores it."
        )
    return found + mismatch(traces, video)


def mismatch(traces: list[Trace], video: Video) -> list[str]:
    """A warning if the traces are so fast or so slow that no controller has a choice to make."""
    usual = float(np.median([trace.mean for trace in traces]))
    if video.bitrates[0] / 2 < usual < 10 * video.bitrates[-1]:
        slow = [trace.name for trace in traces if trace.mean < video.bitrates[0] / 10]
        caveat = f"are far too slow for the video, and will dominate: {', '.join(slow[:3])}"
        return [f"{len(slow):,} of the traces {caveat}"] * bool(slow)
    return [
        f"The traces average {format_number(usual)} Mbit/s, far from the ladder's {video.bitrates[0]:g} "
        "to "
        f"{video.bitrates[-1]:g}. If their unit is another, give --rate-unit; or try --scale."
    ]


def _as_text(cell: str) -> str:
    """So that a spreadsheet does not take it for a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
