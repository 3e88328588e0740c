"""Comparing controllers on the same traces."""

import csv
import io
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath, user_path
from surefoot.base.text import format_number
from surefoot.base.user_code import resolve
from surefoot.runs.files import replace_file
from surefoot.runs.folder import REPORT, require_empty_dir
from surefoot.runs.intervals import mean_and_margin
from surefoot.streaming.baselines import baseline_controllers
from surefoot.streaming.config import PlayerConfig
from surefoot.streaming.policy import StreamPolicy, require_policy
from surefoot.streaming.readers.traces import TracesLike, read_traces
from surefoot.streaming.readers.videos import VideoLike, read_video
from surefoot.streaming.rollout import (
    UserController,
    episode_scores,
    rollout,
    rollout_optimum,
    rollout_sequentially,
)
from surefoot.streaming.simulator import ChunkInfo, EpisodeSpec, SimParams, Simulator
from surefoot.streaming.traces import Trace
from surefoot.streaming.video import Video

SCORES = "scores.csv"
MAX_CHUNKS = 20_000_000
"""The limit on the number of traces times the video's chunks."""
_RESERVED_NAMES = ("policy", "buffer", "rate", "bola", "mpc", "optimum")
_HEADER = ("controller", "QoE", "against mpc, 95%", "Mbit/s", "stall, s a chunk", "switch, Mbit/s")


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
        return {name: episode_scores(chunks) for name, chunks in self.chunks.items()}

    @property
    def qoe(self) -> dict[str, float]:
        """Each controller's mean QoE."""
        return {name: float(scores["qoe"].mean()) for name, scores in self.scores.items()}

    def difference(self, name: str, other: str = "mpc") -> tuple[float, float]:
        """The 95% confidence interval of `name`'s QoE less `other`'s, paired by trace."""
        first, second = episode_scores(self.chunks[name]), episode_scores(self.chunks[other])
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
        """Write each trace's scores as CSV, and the report."""
        from surefoot.streaming.comparison_report import build_page  # Imports matplotlib.

        folder, text = user_path(folder), io.StringIO()
        writer = csv.writer(text)
        writer.writerow(["trace", "folder", "controller", "qoe", "bitrate", "stall", "switching"])
        for name, scores in self.scores.items():
            rows = np.column_stack(list(scores.values())).tolist()
            for trace, row in zip(self.traces, rows, strict=True):
                writer.writerow([*map(_escape_formula, (trace.name, trace.folder, name)), *row])
        replace_file(folder / SCORES, text.getvalue().encode(errors="replace"))
        page = build_page(
            self.traces, self.video, self.player, self.chunks, self.caveats, self.table()
        )
        page.write(folder / REPORT)

    def __repr__(self) -> str:
        return f"Comparison({', '.join(f'{name}={qoe:.4g}' for name, qoe in self.qoe.items())})"


def evaluate(
    policy: StreamPolicy | None,
    traces: TracesLike,
    video: VideoLike = None,
    *,
    controllers: Mapping[str, UserController | str] | None = None,
    optimum: bool = False,
    player: PlayerConfig | None = None,
    out: StrPath | None = None,
) -> Comparison:
    """Simulate each trace once from its start, with `policy` and with the baseline controllers.

    Args:
        policy: A trained policy, or None.
        traces: Whatever `read_traces` takes.
        video: Whatever `read_video` takes. The default is the policy's first training video.
        controllers: Your own controllers by name, each a function from a `Player` to a level.
        optimum: Whether also to find the best plan for each trace, as if it were known in advance.
        player: The simulated player. The default is the one that the policy was trained for.
        out: A new or empty folder, for `scores.csv` and a report.
    """
    folder = None if out is None else user_path(out)
    result = compare(policy, read_traces(traces), video, controllers or {}, optimum, player, folder)
    for caveat in result.caveats:
        warnings.warn(caveat, stacklevel=2)
    return result


def compare(
    policy: StreamPolicy | None,
    traces: list[Trace],
    video: VideoLike,
    controllers: Mapping[str, UserController | str],
    optimum: bool,
    player: PlayerConfig | None,
    out: Path | None,
) -> Comparison:
    """`evaluate`, leaving it to the caller to show the warnings."""
    if out is not None:
        require_empty_dir(out)
    if policy is not None:
        require_policy(policy)
        video = policy.videos[0] if video is None else video
        player = player or policy.outlook.player
    video = read_video(video)
    player = PlayerConfig.of(player)
    simulator = Simulator(player)
    simulator.check(video)
    if len(traces) * video.chunks > MAX_CHUNKS:
        raise InputError(
            f"That makes over {MAX_CHUNKS:,} chunks, the limit. Give fewer traces, or --chunks."
        )
    functions = {name: _resolve_controller(name, given) for name, given in controllers.items()}
    batched = baseline_controllers(video, simulator.qoe)
    if policy is not None:
        policy.check(video)
        batched = {"policy": policy, **batched}

    params = SimParams.of(traces, [video])
    episodes = EpisodeSpec.from_start(np.arange(len(traces)))
    # The user's controllers run first, so that a mistake in one is found at once.
    users = {
        name: rollout_sequentially(simulator, params, name, f) for name, f in functions.items()
    }
    chunks = {name: rollout(simulator, params, episodes, f) for name, f in batched.items()} | users
    if optimum:
        chunks["optimum"] = rollout_optimum(simulator, params)
    caveats = [] if policy is None else _policy_warnings(policy, traces, player)
    result = Comparison(traces, video, player, chunks, caveats + rate_warnings(traces, video))
    if out is not None:
        require_empty_dir(out)  # Again, since the rollouts can take minutes.
        result.write(out)
    return result


def rate_warnings(traces: list[Trace], video: Video) -> list[str]:
    """A warning if the traces are so fast or so slow that no controller has a choice to make."""
    lowest, highest = video.bitrates[0], video.bitrates[-1]
    median = float(np.median([trace.mean for trace in traces]))
    if not lowest / 2 < median < 10 * highest:
        return [
            f"The traces average {format_number(median)} Mbit/s, far from the ladder's {lowest:g} "
            f"to {highest:g}. If their unit is another, give --rate-unit; or try --scale."
        ]
    if slow := [trace.name for trace in traces if trace.mean < lowest / 10]:
        return [
            f"{len(slow):,} of the traces are far too slow for the video, and will dominate: "
            f"{', '.join(slow[:3])}"
        ]
    return []


def _policy_warnings(policy: StreamPolicy, traces: list[Trace], player: PlayerConfig) -> list[str]:
    messages = []
    trained_on = set(policy.trained_on)
    if leaked := [trace.name for trace in traces if trace.fingerprint in trained_on]:
        messages.append(
            f"{len(leaked):,} of the {len(traces):,} traces were trained on, such as {leaked[0]}. "
            "That flatters the policy."
        )
    if policy.outlook.player != player:
        messages.append(
            "The policy was trained for another player or QoE than the one that scores it."
        )
    return messages


def _resolve_controller(name: str, given: UserController | str) -> UserController:
    function = resolve(given)
    if name in _RESERVED_NAMES or not callable(function):
        reserved = ", ".join(_RESERVED_NAMES)
        raise InputError(f"The controller {name} must be a function, named other than {reserved}.")
    return function


def _escape_formula(cell: str) -> str:
    """Keep a spreadsheet from taking the cell for a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
