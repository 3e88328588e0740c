"""The flags that name traces and videos, and say how to read them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from surefoot import api
from surefoot.base.config_file import parse_pairs
from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.cli.common import Command, Pairs

if TYPE_CHECKING:
    from surefoot.streaming import StreamPolicy, Trace, Video


@dataclass(frozen=True, kw_only=True)
class WithInputs(Command):
    traces: Annotated[tuple[str, ...], tyro.conf.arg(metavar="PATH ...")] = ()
    """Read these files, folders or archives, such as logs.zip/train. The default is synthetic."""
    video: Annotated[tuple[str, ...], tyro.conf.arg(metavar="PATH")] = ()
    """Give a Pensieve folder, Sabre movie, DASH or HLS manifest, or a ladder like 0.3,0.75,1.2."""
    time_unit: str | None = None
    """Set the traces' time unit: s, ms, us, ns or min. The default is the header's, or s."""
    rate_unit: str | None = None
    """Set the traces' rate unit, such as kbps or MB/s. The default is the header's, or Mbit/s."""
    columns: Pairs = ()
    """Choose columns by name or number for time and rate, or for playback, bytes, start and end."""
    scale: float = 1.0
    """Multiply every trace's bandwidth by this factor."""
    bitrates: str | None = None
    """Set the bitrate ladder of a Pensieve folder, if it is not Pensieve's own."""
    chunk_seconds: float | None = None
    """Set the chunk duration of a Pensieve folder or a ladder. The default is 4 seconds."""
    chunks: int | None = None
    """Play only this many chunks, from the start of the video."""

    def read_traces(self, default: str) -> "list[Trace]":
        from surefoot.streaming import read_traces

        return read_traces(
            self.traces or default,
            time_unit=self.time_unit,
            rate_unit=self.rate_unit,
            columns=parse_pairs(self.columns),
            scale=self.scale,
        )

    def read_videos(self, default: "Video | None" = None) -> "list[Video]":
        from surefoot.streaming import read_video

        if default and not self.video and (self.bitrates or self.chunk_seconds):
            log_message(
                "warning: --bitrates and --chunk-seconds describe a --video, and none is given."
            )
        return [
            read_video(
                each, bitrates=self.bitrates, chunk_seconds=self.chunk_seconds, chunks=self.chunks
            )
            for each in self.video or [default]
        ]

    def read_video(self, default: "Video | None") -> "Video":
        if len(self.video) > 1:
            raise InputError("Only training takes several videos. Give one.")
        return self.read_videos(default)[0]


def load_policy(path: Path) -> "StreamPolicy":
    from surefoot.streaming.policy import require_policy

    return require_policy(api.load(path))
