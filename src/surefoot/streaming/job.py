"""The inputs of a streaming run, and their form in its folder."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from surefoot.base.checks import check_names
from surefoot.runs.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from surefoot.runs.folder import RECORD, Record, read_record
from surefoot.streaming.config import PlayerConfig, StreamConfig
from surefoot.streaming.policy import KIND
from surefoot.streaming.traces import Trace
from surefoot.streaming.video import Video

INPUTS = "inputs.safetensors"
_KEYS = ("traces", "videos", "seed", "steps", "player", "config", "versions")


@dataclass(frozen=True)
class Job:
    traces: list[Trace]
    videos: list[Video]
    player: PlayerConfig
    config: StreamConfig
    steps: int
    seed: int

    def to_record(self) -> Record:
        folders = list(dict.fromkeys(trace.folder for trace in self.traces))
        label = f"{len(self.traces):,} traces"
        return {
            "kind": KIND,
            "traces": {"label": label, "folders": folders[:20]},
            "videos": [video.name for video in self.videos],
            "seed": self.seed,
            "steps": self.steps,
            "player": dataclasses.asdict(self.player),
            "config": dataclasses.asdict(self.config),
        }

    def save_inputs(self, run: Path) -> None:
        """The traces as they were understood, so that the run needs no other file to go on."""
        arrays = {
            "times": np.concatenate([trace.times for trace in self.traces]),
            "rates": np.concatenate([trace.rates for trace in self.traces]),
        }
        traces = [[t.name, len(t.times), t.folder, t.playback, t.format] for t in self.traces]
        write_checkpoint(run / INPUTS, Checkpoint(arrays, {"kind": "inputs", "traces": traces}))

    @classmethod
    def of_run(cls, run: Path, videos: list[Video]) -> Self:
        record, (arrays, notes) = read_job_record(run), read_checkpoint(run / INPUTS)
        check_names(record["config"], StreamConfig.names(), where=f"The config in {RECORD}")
        traces, end = [], 0
        for name, rows, *others in notes["traces"]:
            part, end = slice(end, end + rows), end + rows
            traces.append(Trace(name, arrays["times"][part], arrays["rates"][part], *others))
        configs: Any = PlayerConfig.of(record["player"]), StreamConfig(**record["config"])
        return cls(traces, videos, configs[0], configs[1], record["steps"], record["seed"])


def read_job_record(run: Path) -> Record:
    return read_record(run, _KEYS)
