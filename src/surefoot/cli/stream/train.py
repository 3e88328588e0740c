"""`surefoot stream train`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from surefoot.base.console import log_message
from surefoot.cli.common import (
    Count,
    Group,
    Output,
    RunCommand,
    config_flag,
    parse_as,
    read_settings,
)
from surefoot.cli.stream.inputs import WithInputs
from surefoot.cli.summary import describe_run
from surefoot.runs.folder import new_folder
from surefoot.streaming.config import PlayerConfig, StreamConfig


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


def parse(arguments: Sequence[str]) -> Train:
    path, names = config_flag(arguments), PlayerConfig.names()
    file, counts, _ = read_settings(path, names + StreamConfig.names(), {"steps": 1, "seed": 0})
    player = PlayerConfig(**{name: file.pop(name) for name in names if name in file})
    default = Train(player=player, training=StreamConfig(**file), **counts)  # type: ignore[arg-type]
    return parse_as(Train, "stream train", arguments, default=default)
