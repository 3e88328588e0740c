"""`surefoot stream inspect`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import tyro

from surefoot.base.text import format_number, format_table
from surefoot.cli.common import Output, parse_as
from surefoot.cli.stream.inputs import WithInputs

LISTED = 20


@dataclass(frozen=True, kw_only=True)
class Inspect(WithInputs):
    """Show what is understood of some traces and videos."""

    paths: Annotated[
        tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="[PATH ...]")
    ] = ()
    """Traces, as for --traces."""

    def run(self) -> Output:
        named = replace(self, traces=self.paths + self.traces)
        traces = named.read_traces("synthetic") if named.traces or not self.video else []
        videos = self.read_videos() if self.video or not named.traces else []
        groups = defaultdict(list)
        for trace in traces:
            groups[trace.name if len(traces) <= LISTED else trace.folder].append(trace)
        rows = [["traces", "count", "format", "median s", "Mbit/s: 10%", "50%", "90%"]]
        for name, group in groups.items():
            formats = ", ".join(Counter(trace.format for trace in group))
            figures = (
                np.median([t.seconds for t in group]),
                *np.percentile([t.mean for t in group], [10, 50, 90]),
            )
            rows.append([name, str(len(group)), formats, *map(format_number, figures)])
        lines = [format_table(rows)] * bool(traces) + [
            f"{v.name} ({v.format}): {v.chunks} chunks of {v.chunk_seconds:.4g} s at "
            f"{', '.join(map(format_number, v.bitrates))} Mbit/s{', with VMAF' * (v.vmaf is not None)}"
            for v in videos
        ]
        data: dict[str, Any] = {
            "traces": [
                {
                    "name": t.name,
                    "format": t.format,
                    "rows": len(t.times),
                    "seconds": t.seconds,
                    "mean": t.mean,
                }
                for t in traces
            ],
            "videos": [
                {
                    "name": v.name,
                    "format": v.format,
                    "bitrates": v.bitrates.tolist(),
                    "chunks": v.chunks,
                }
                | {"chunk_seconds": v.chunk_seconds, "vmaf": v.vmaf is not None}
                for v in videos
            ],
        }
        return Output(data, "\n".join(lines))


def parse(arguments: Sequence[str]) -> Inspect:
    return parse_as(Inspect, "stream inspect", arguments)
