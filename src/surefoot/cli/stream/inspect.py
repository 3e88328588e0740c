"""`surefoot stream inspect`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

import numpy as np
import tyro

from surefoot.base.text import format_number, format_table
from surefoot.cli.common import Output, parse_as
from surefoot.cli.stream.inputs import WithInputs

if TYPE_CHECKING:
    from surefoot.streaming import Trace, Video

MAX_LISTED_TRACES = 20
"""More traces than this are summarised by folder."""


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
    chunks = f"{video.chunks} chunks of {video.chunk_seconds:.4g} s"
    return f"{video.name} ({video.format}): {chunks} at {ladder} Mbit/s{vmaf}"


def parse(arguments: Sequence[str]) -> Inspect:
    return parse_as(Inspect, "stream inspect", arguments)
