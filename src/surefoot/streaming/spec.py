"""What a streaming run's folder holds of its inputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Self

import msgspec
import numpy as np

from surefoot.base.text import format_count
from surefoot.runs.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from surefoot.runs.config import RunConfig
from surefoot.runs.spec import RunSpec
from surefoot.streaming.config import PlayerConfig, StreamConfig
from surefoot.streaming.traces import Trace

INPUTS = "inputs.safetensors"


class TracesRecord(msgspec.Struct, frozen=True):
    label: str
    folders: list[str] = []

    @classmethod
    def of(cls, traces: Sequence[Trace]) -> Self:
        folders = list(dict.fromkeys(trace.folder for trace in traces))
        return cls(format_count(len(traces), "trace"), folders[:20])

    def __str__(self) -> str:
        return f"{self.label} in {', '.join(self.folders)}" if any(self.folders) else self.label


class TraceRunSpec(RunSpec, kw_only=True, frozen=True):
    traces: TracesRecord
    videos: list[str]

    @property
    def label(self) -> str:
        return self.traces.label


class StreamSpec(TraceRunSpec, kw_only=True, frozen=True):
    kind: ClassVar[str] = "stream"
    lengths: ClassVar[tuple[str, ...]] = ("steps",)

    steps: int
    player: PlayerConfig
    config: StreamConfig


class StreamAdaptSpec(TraceRunSpec, kw_only=True, frozen=True):
    kind: ClassVar[str] = "stream-adapt"

    updates: int
    config: RunConfig = RunConfig(checkpoint_seconds=0)
    player: PlayerConfig | None = None
    """None for the policy's own."""


def pack_traces(traces: Sequence[Trace]) -> Checkpoint:
    arrays = {
        "times": np.concatenate([trace.times for trace in traces]),
        "rates": np.concatenate([trace.rates for trace in traces]),
    }
    listed = [[t.name, len(t.times), t.folder, t.playback, t.format] for t in traces]
    return Checkpoint(arrays, {"kind": "inputs", "traces": listed})


def unpack_traces(saved: Checkpoint) -> list[Trace]:
    traces, end = [], 0
    for name, length, *others in saved.metadata["traces"]:
        rows, end = slice(end, end + length), end + length
        traces.append(
            Trace(name, saved.arrays["times"][rows], saved.arrays["rates"][rows], *others)
        )
    return traces


def save_traces(run: Path, traces: Sequence[Trace]) -> None:
    """The traces as they were read, so that the run needs no other file in order to resume."""
    write_checkpoint(run / INPUTS, pack_traces(traces))


def load_traces(run: Path) -> list[Trace]:
    return unpack_traces(read_checkpoint(run / INPUTS))
