"""`surefoot stream`. The library is imported once a command runs, so that --help is fast."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import tyro

from surefoot import api, streaming
from surefoot.base.config_file import parse_pairs
from surefoot.base.console import log_message
from surefoot.base.errors import InputError, did_you_mean
from surefoot.base.text import format_count, format_number, format_table
from surefoot.cli import export
from surefoot.cli.common import (
    Command,
    Count,
    Group,
    Output,
    Pairs,
    RunCommand,
    config_flag,
    parse_as,
    read_settings,
)
from surefoot.cli.summary import describe_run
from surefoot.runs.config import RunConfig
from surefoot.runs.folder import REPORT, new_folder
from surefoot.streaming.config import PlayerConfig, StreamConfig

if TYPE_CHECKING:
    from surefoot.streaming import StreamPolicy, Trace, Video

COMMANDS = {
    "inspect": "Show how some traces and a video are read.",
    "train": "Train a bitrate controller.",
    "evaluate": "Compare a controller with BOLA, RobustMPC and others.",
    "adapt": "Adapt a controller to a new network, player or QoE, from a few traces.",
    "export": "Write a controller as ONNX or JavaScript.",
}
_LIST_FLAGS = ("--traces", "--video", "--columns", "--controller", "--tasks")
MAX_LISTED_TRACES = 20
"""More traces than this are summarised by folder."""


@dataclass(frozen=True, kw_only=True)
class WithInputs(Command):
    """The flags that name traces and videos, and say how to read them."""

    traces: Annotated[tuple[str, ...], tyro.conf.arg(metavar="PATH ...")] = ()
    """Read these files, folders or archives, such as logs.zip/train. The default is synthetic."""
    video: Annotated[tuple[str, ...], tyro.conf.arg(metavar="PATH")] = ()
    """Give a Pensieve folder, Sabre movie, DASH or HLS manifest, or a ladder like 0.3,0.75,1.2."""
    time_unit: str | None = None
    """Set the traces' time unit, such as s, ms, ns or days. The default is the header's, or s."""
    rate_unit: str | None = None
    """Set the traces' rate unit, such as kbps or MB/s. The default is the header's, or Mbit/s."""
    columns: Pairs = ()
    """Choose columns by name or number for time, duration, rate, bytes, counter, start, end or
    playback, as in rate=dl_speed."""
    scale: float = 1.0
    """Multiply every trace's bandwidth by this factor."""
    bitrates: str | None = None
    """Set the bitrate ladder of a Pensieve folder, if it is not Pensieve's own."""
    chunk_seconds: float | None = None
    """Set the chunk duration of a Pensieve folder or a ladder. The default is 4 seconds."""
    chunks: int | None = None
    """Play only this many chunks, from the start of the video."""
    codec: str | None = None
    """Choose among a manifest's ladders, such as h264 or hevc. The default has the most levels."""

    def read_traces(self, default: str) -> "list[Trace]":
        if not self.traces:
            log_message("No --traces are given, so synthetic ones are used.")
        return streaming.read_traces(
            self.traces or default,
            time_unit=self.time_unit,
            rate_unit=self.rate_unit,
            columns=parse_pairs(self.columns),
            scale=self.scale,
        )

    def read_videos(self, default: "Video | None" = None) -> "list[Video]":
        if default and not self.video and (self.bitrates or self.chunk_seconds):
            log_message(
                "warning: --bitrates and --chunk-seconds describe a --video, and none is given."
            )
        return [
            streaming.read_video(
                each,
                bitrates=self.bitrates,
                chunk_seconds=self.chunk_seconds,
                chunks=self.chunks,
                codec=self.codec,
            )
            for each in self.video or [default]
        ]

    def read_video(self, default: "Video | None") -> "Video":
        if len(self.video) > 1:
            raise InputError("Only training takes several videos. Give one.")
        return self.read_videos(default)[0]


@dataclass(frozen=True, kw_only=True)
class Inspect(WithInputs):
    """Show how traces and videos are read: their formats, columns, durations and rates."""

    paths: Annotated[
        tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="[PATH ...]")
    ] = ()
    """Traces may be given here, as well as with --traces."""

    def run(self) -> Output:
        inputs = replace(self, traces=self.paths + self.traces)
        traces = inputs.read_traces("synthetic") if inputs.traces or not self.video else []
        videos = self.read_videos() if self.video or not inputs.traces else []
        lines = [_format_traces(traces)] if traces else []
        lines += map(_format_video, videos)
        trace_records = [
            {
                "name": t.name,
                "format": t.format,
                "rows": len(t.times),
                "seconds": t.seconds,
                "mean": t.mean,
            }
            for t in traces
        ]
        video_records = [
            {
                "name": v.name,
                "format": v.format,
                "bitrates": v.bitrates.tolist(),
                "chunks": v.chunks,
                "chunk_seconds": v.chunk_seconds,
                "vmaf": v.vmaf is not None,
                "audio": v.audio,
            }
            for v in videos
        ]
        return Output({"traces": trace_records, "videos": video_records}, "\n".join(lines))


def _format_traces(traces: "list[Trace]") -> str:
    groups = defaultdict(list)
    for trace in traces:
        groups[trace.name if len(traces) <= MAX_LISTED_TRACES else trace.folder].append(trace)
    rows = [["traces", "count", "format", "median s", "Mbit/s: 10%", "50%", "90%"]]
    for name, group in groups.items():
        formats = ", ".join(dict.fromkeys(trace.format for trace in group))
        seconds = np.median([trace.seconds for trace in group])
        rates = np.percentile([trace.mean for trace in group], [10, 50, 90])
        rows.append([name, str(len(group)), formats, *map(format_number, [seconds, *rates])])
    return format_table(rows)


def _format_video(video: "Video") -> str:
    ladder = ", ".join(map(format_number, video.bitrates))
    vmaf = "" if video.vmaf is None else ", with VMAF"
    audio = f", with audio at {format_number(video.audio)}" if video.audio else ""
    chunks = f"{video.chunks} chunks of {video.chunk_seconds:.4g} s"
    chunks += "" if video.durations is None else " on average"
    return f"{video.name} ({video.format}): {chunks} at {ladder} Mbit/s{vmaf}{audio}"


@dataclass(frozen=True, kw_only=True)
class Train(WithInputs, RunCommand):
    """Train a bitrate controller. With several videos, it fits all their ladders and others."""

    steps: Count = None
    """The number of chunks to simulate. The default is 20M, or 3M for the classic network."""
    seed: int = 0
    """The random seed. One seed gives one result on a CPU."""
    out: Path | None = None
    """A new or empty folder for the run. The default is runs/stream-N."""
    config: Path | None = None
    """A TOML file of player and training settings. It may also hold steps and seed."""
    player: Group[PlayerConfig] = PlayerConfig()
    training: Group[StreamConfig] = StreamConfig()

    def run(self) -> Output:
        traces, videos = self.read_traces("synthetic"), self.read_videos()
        from surefoot.streaming import training
        from surefoot.streaming.evaluation import rate_warnings

        for warning in rate_warnings(traces, videos[0]):
            log_message(f"warning: {warning}")
        spec = training.new_spec(traces, videos, self.player, self.training, self.steps, self.seed)
        with new_folder(self.out, "stream") as out:
            result = training.METHOD.start(
                spec, out, callback=self.callback, traces=traces, videos=videos
            )
        return describe_run(result.summary)


@dataclass(frozen=True, kw_only=True)
class Evaluate(WithInputs):
    """Compare controllers in the simulator. The video and player default to the policy's."""

    path: Annotated[tyro.conf.Positional[Path | None], tyro.conf.arg(metavar="DIR")] = None
    """A run or a policy file. Without one, only the other controllers are compared."""
    controller: Annotated[tuple[str, ...], tyro.conf.arg(metavar="file.py:name ...")] = ()
    """Your own controllers, each a function from a Player to a level."""
    optimum: bool = False
    """Also find the offline optimum, the best plan given the whole trace. It is slow."""
    seed: int = 0
    """The seed of the synthetic traces, if no others are given. Scoring is deterministic."""
    out: Path | None = None
    """A new or empty folder for scores.csv and the report. The default is runs/comparison-N."""
    player: Group[PlayerConfig] = PlayerConfig()

    def run(self) -> Output:
        from surefoot.streaming.comparison import SCORES
        from surefoot.streaming.evaluation import evaluate

        policy = _load_policy(self.path) if self.path else None
        traces = self.read_traces(f"synthetic:60:{1000 + abs(self.seed)}")
        video = self.read_video(policy.videos[0] if policy else None)
        controllers = {name.rpartition(":")[2]: name for name in self.controller}
        if len(controllers) < len(self.controller):
            raise InputError("Two controllers have the same name. Rename one.")
        with new_folder(self.out, "comparison") as out, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=__name__)  # The caveats are logged instead.
            result = evaluate(
                policy,
                traces,
                video,
                controllers=controllers,
                optimum=self.optimum,
                player=self.player,
                out=out,
            )
        for caveat in result.caveats:
            log_message(f"warning: {caveat}")
        scores = result.scores
        means = {
            metric: {name: float(scores[name][metric].mean()) for name in scores}
            for metric in scores["mpc"]
        }
        data = {
            **means,
            "against_mpc": {name: result.difference(name) for name in scores},
            "stalled_share": {name: float(np.mean(x["stalls"] > 0)) for name, x in scores.items()},
            "traces": len(traces),
            "warnings": result.caveats,
            "path": str(out),
        }
        lines = [
            f"{video.name}, {format_count(len(traces), 'trace')}, in the simulator",
            format_table(result.table()),
            f"Each trace: {out / SCORES}",
        ]
        if (out / REPORT).exists():
            lines.append(f"Report: {out / REPORT}")
        return Output(data, "\n".join(lines))


@dataclass(frozen=True, kw_only=True)
class Adapt(WithInputs, RunCommand):
    """Fit a copy of a controller to a few traces, and to any new player or QoE that is given.

    Without a clear gain in cross-validation, the old one is kept.
    """

    path: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]
    """A run or a policy file."""
    updates: int = 20
    """The number of updates. Cross-validation chooses after which of them to stop."""
    seed: int = 0
    """The random seed, which picks the held-out traces and the episodes."""
    out: Path | None = None
    """A new or empty folder for the adapted policy. The default is runs/stream-adapted-N."""
    player: Group[PlayerConfig] = PlayerConfig()
    run_config: Group[RunConfig] = RunConfig(checkpoint_seconds=0)

    def run(self) -> Output:
        policy = _load_policy(self.path)
        traces = self.read_traces("synthetic:10:2000")
        first = self.read_video(policy.videos[0])
        videos = [first] if self.video or self.chunks else policy.videos
        from surefoot.streaming import adaptation

        spec = adaptation.new_spec(
            traces, videos, self.run_config, self.updates, self.seed, self.player
        )
        with new_folder(self.out, "stream-adapted") as out:
            result = adaptation.METHOD.start(
                spec, out, callback=self.callback, policy=policy, traces=traces, videos=videos
            )
        return describe_run(result.summary)


def parse(arguments: Sequence[str]) -> Command:
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help"):
        lines = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
        print(f"usage: surefoot stream COMMAND [OPTIONS]\n\ncommands:\n{lines}")
        raise SystemExit(0)
    if name not in COMMANDS:
        hint = did_you_mean(name, COMMANDS) or " See surefoot stream --help."
        raise InputError(f"There is no command stream {name!r}.{hint}")
    if name == "export":
        return export.parse(rest)
    _reject_empty_flags(rest)
    if name == "train":
        return parse_as(Train, "stream train", rest, default=_train_defaults(config_flag(rest)))
    kind = {"inspect": Inspect, "evaluate": Evaluate, "adapt": Adapt}[name]
    command: Command = parse_as(kind, f"stream {name}", rest)
    if isinstance(command, Evaluate | Adapt) and command.path is not None:
        # Now that the policy is known, parse again with its player as the default.
        player = _load_policy(command.path).outlook.player
        default = type(command)(path=command.path, player=player)
        return parse_as(type(command), f"stream {name}", rest, default=default)
    return command


def _reject_empty_flags(arguments: Sequence[str]) -> None:
    """An unset shell variable must not bring in the synthetic traces or the default video."""
    for flag, value in pairwise([*arguments, "--"]):
        if flag in _LIST_FLAGS and (not value or value.startswith("--")):
            raise InputError(f"{flag} has no value. Give one, or leave the flag out.")


def _load_policy(path: Path) -> "StreamPolicy":
    from surefoot.streaming.policy import require_policy

    return require_policy(api.load(path))


def _train_defaults(config: Path | None) -> Train:
    names = PlayerConfig.names()
    file, counts, _ = read_settings(config, names + StreamConfig.names(), {"steps": 1, "seed": 0})
    player = PlayerConfig(**{name: file.pop(name) for name in names if name in file})
    return Train(player=player, training=StreamConfig(**file), **counts)  # type: ignore[arg-type]
