"""The flags that name traces and videos, and say how to read them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from surefoot import api
from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.cli.common import Command, Pairs, keywords

if TYPE_CHECKING:
    from surefoot.streaming import StreamPolicy, Trace, Video


@dataclass(frozen=True, kw_only=True)
class WithInputs(Command):
    traces: Annotated[tuple[str, ...], tyro.conf.arg(metavar="PATH ...")] = ()
    """Files, folders or archives, or a part of one as logs.zip/train. By default made-up ones."""
    video: Annotated[tuple[str, ...], tyro.conf.arg(metavar="PATH")] = ()
    """A Pensieve folder, Sabre movie, DASH manifest or HLS playlist; or a ladder: 0.3,0.75,1.2."""
    time_unit: str | None = None
    """Of the traces: s, ms, us, ns or min. By default what a header says, or s."""
    rate_unit: str | None = None
    """Such as kbps or MB/s. By default what a header says, or Mbit/s."""
    columns: Pairs = ()
    """The column, by name or number, for time and rate; or playback, bytes, start and end."""
    scale: float = 1.0
    """Multiplies every trace's bandwidth."""
    bitrates: str | None = None
    """The ladder of a Pensieve folder, if it is not Pensieve's own."""
    chunk_seconds: float | None = None
    """For a Pensieve folder or a ladder. By default 4."""
    chunks: int | None = None
    """Play only so many of the video's chunks."""

    def read_traces(self, otherwise: str) -> "list[Trace]":
        from surefoot.streaming import read_traces

        units: Any = {"time_unit": self.time_unit, "rate_unit": self.rate_unit}
        return read_traces(
            self.traces or otherwise, columns=keywords(self.columns), scale=self.scale, **units
        )

    def read_videos(self, otherwise: "Video | None" = None) -> "list[Video]":
        from surefoot.streaming import read_video

        if otherwise and not self.video and (self.bitrates or self.chunk_seconds):
            log_message(
                "warning: --bitrates and --chunk-seconds describe a --video, and none is given."
            )
        return [
            read_video(
                each, bitrates=self.bitrates, chunk_seconds=self.chunk_seconds, chunks=self.chunks
            )
            for each in self.video or [otherwise]
        ]

    def read_video(self, otherwise: "Video | None") -> "Video":
        if len(self.video) > 1:
            raise InputError("Only training takes several videos. Give one.")
        return self.read_videos(otherwise)[0]


def load_policy(path: Path) -> "StreamPolicy":
    from surefoot.streaming.policy import checked

    return checked(api.load(path))
