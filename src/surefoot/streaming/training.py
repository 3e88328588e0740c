"""Starting a streaming run, and going on with one."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.base.checks import check_names, check_total, whole_number
from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.folder import Record, RunFolder, require_empty_dir
from surefoot.runs.kinds import read_policy
from surefoot.runs.recorder import recording
from surefoot.streaming.config import PlayerConfig, StreamConfig
from surefoot.streaming.job import Job, read_job_record
from surefoot.streaming.policy import StreamPolicy
from surefoot.streaming.readers.traces import TracesLike, read_traces
from surefoot.streaming.readers.videos import VideoLike, read_video
from surefoot.streaming.session import Session

DEFAULT_STEPS = {"dense": 20_000_000, "classic": 3_000_000}
CHECKPOINT_SECONDS = 10.0


def train(
    traces: TracesLike = "synthetic",
    video: VideoLike | Sequence[VideoLike] = None,
    steps: int | None = None,
    seed: int = 0,
    out: str | PathLike[str] | None = None,
    config: StreamConfig | None = None,
    *,
    player: PlayerConfig | None = None,
    progress: bool = True,
) -> StreamPolicy:
    """Train a bitrate controller, and return the one that did best on held-out traces.

    Args:
        traces: Whatever `read_traces` takes.
        video: Whatever `read_video` takes; or several, for one policy that fits many ladders.
        steps: Chunks to play. By default 20 million, or 3 million for the classic network.
        seed: One seed gives one result on a CPU, unless `max_seconds` shortens the run.
        out: A new or empty folder for the run. Without one, nothing is written.
        config: The settings of training.
        player: Those of the simulated player, and of its QoE.
        progress: Whether to show progress and notices on stderr.
    """
    several = isinstance(video, list | tuple) and bool(video) and not isinstance(video[0], Real)
    videos = [read_video(each) for each in (video if several else [video])]  # type: ignore[arg-type,union-attr]
    job = make_job(read_traces(traces), videos, player, config, steps, seed)
    return start(job, None if out is None else Path(out), progress=progress).policy


def make_job(traces: Any, videos: Any, player: Any, config: Any, steps: Any, seed: Any) -> Job:
    if not isinstance(config := config or StreamConfig(), StreamConfig):
        raise InputError(f"config={config!r:.200} must be a StreamConfig.")
    steps = whole_number(
        "steps", DEFAULT_STEPS[config.network] if steps is None else steps, least=1
    )
    return Job(
        traces, videos, PlayerConfig.of(player), config, steps, whole_number("seed", seed, least=0)
    )


class Result(NamedTuple):
    policy: StreamPolicy
    summary: dict[str, Any]


def start(job: Job, out: Path | None, *, progress: bool = True) -> Result:
    began = time.monotonic()
    if out is not None:
        require_empty_dir(out)
    session = Session(job, log_message if progress else lambda _: None)
    if out is None:
        session.run(None, progress)
        assert session.best is not None
        return Result(session.best[1], {})
    first = session.checkpoint()
    with RunFolder.create(out, job.to_record(), first, job.save_inputs) as folder:
        return _record(session, folder, first, None, began, progress)


def proceed(
    path: Path,
    *,
    steps: int | None = None,
    changes: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Result:
    began, record = time.monotonic(), read_job_record(path)
    check_names(changes or {}, ["max_seconds"], where="A streaming run")
    with RunFolder(path) as folder:
        saved = folder.read_checkpoint()
        job = Job.of_run(path, StreamPolicy.from_checkpoint(saved).videos)
        total = job.steps if steps is None else whole_number("steps", steps, least=1)
        if total != job.steps:
            check_total("steps", total, saved.metadata["steps"])
        config = dataclasses.replace(job.config, **(changes or {}))
        session = Session(dataclasses.replace(job, steps=total, config=config), lambda _: None)
        session.restore(saved)
        return _record(session, folder, saved, record | {"steps": total}, began, progress)


def _record(
    session: Session,
    folder: RunFolder,
    last: Checkpoint,
    changed: Record | None,
    began: float,
    shown: bool,
) -> Result:
    with recording(folder, last, CHECKPOINT_SECONDS, changed=changed) as recorder:
        session.run(recorder, shown)
    best = read_policy(folder.path)
    summary = {
        "steps": session.steps,
        "seconds": time.monotonic() - began,
        "compile_seconds": session.compile_seconds,
        "validation_qoe": best.metadata.get("score"),
        "path": str(folder.path),
    }
    return Result(StreamPolicy.from_checkpoint(best), summary)
