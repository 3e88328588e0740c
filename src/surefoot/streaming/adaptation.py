"""Fitting a policy to a few traces of a new network."""

import dataclasses
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from surefoot.base.checks import whole_number
from surefoot.base.console import log_message
from surefoot.base.seeds import rng_for
from surefoot.base.text import format_number
from surefoot.core.compiler import Compiler
from surefoot.meta.adapter import Adapter
from surefoot.meta.rule import Rule
from surefoot.runs.folder import RunFolder, require_empty_dir
from surefoot.runs.progress import Progress
from surefoot.runs.recorder import recording
from surefoot.streaming.collector import RolloutCollector
from surefoot.streaming.config import StreamConfig
from surefoot.streaming.episode_sampler import EpisodeSampler
from surefoot.streaming.meta_tasks import META_CONFIG, TraceTask, TraceTasks
from surefoot.streaming.networks import to_policy, to_stream_policy
from surefoot.streaming.policy import StreamPolicy, require_policy
from surefoot.streaming.readers.traces import TracesLike, read_traces
from surefoot.streaming.readers.videos import VideoLike, read_video
from surefoot.streaming.rollout import Validator
from surefoot.streaming.simulator import Simulator
from surefoot.streaming.traces import Trace, hold_out
from surefoot.streaming.video import Video

KIND = "stream-adapt"
PLAYBACKS = 512
"""For each update. They cost little, as it is traces that are scarce."""


class Adaptation(NamedTuple):
    policy: StreamPolicy
    """The one that did best on the held-out traces, which may be the original."""
    qoe: list[float]
    """On those traces, before the first update and after each."""

    @property
    def qoe_before(self) -> float:
        return self.qoe[0]

    @property
    def qoe_after(self) -> float:
        return max(self.qoe)

    @property
    def updates_kept(self) -> int:
        return int(np.argmax(self.qoe))


def adapt(
    policy: StreamPolicy,
    traces: TracesLike,
    updates: int = 20,
    seed: int = 0,
    out: str | PathLike[str] | None = None,
    *,
    video: VideoLike = None,
    progress: bool = True,
) -> Adaptation:
    """Update a copy of `policy` on `traces`, of which three in ten are held out to judge it.

    `video` is by default the policy's own.
    """
    updates, seed = whole_number("updates", updates, least=1), whole_number("seed", seed, least=0)
    videos = require_policy(policy).videos if video is None else [read_video(video)]
    simulator, every = Simulator(require_policy(policy).outlook.player), read_traces(traces)
    for each in videos:
        policy.check(each)
        simulator.check(each)
    if out is not None:
        require_empty_dir(Path(out))
    own, held = hold_out(every, 0.3, seed)
    if own == held and progress:
        log_message(
            "With one trace none can be held out, so the gain is measured where it was learned."
        )
    validate, seen = Validator(held, videos, simulator), {trace.fingerprint for trace in every}
    result = Adaptation(policy, [validate(policy)])

    def rounds() -> Iterator[Adaptation]:
        nonlocal result
        with Progress("adapting", 0, updates, shown=progress, unit="updates") as bar:
            for adapted in adaptation_steps(policy, own, videos, updates, seed):
                adapted.trained_on = sorted({*policy.trained_on, *seen})
                score = validate(adapted)
                result = Adaptation(
                    adapted if score > result.qoe_after else result.policy, [*result.qoe, score]
                )
                bar.advance(len(result.qoe) - 1, f"validation QoE {format_number(score)}")
                yield result

    if out is None:
        return list(rounds())[-1]
    record: dict[str, Any] = {
        "kind": KIND,
        "traces": {"label": f"{len(every):,} traces"},
        "seed": seed,
    }
    record |= {"videos": [each.name for each in videos], "updates": updates}
    first = policy.to_checkpoint()
    with (
        RunFolder.create(Path(out), record, first) as folder,
        recording(folder, first) as log,
    ):
        log.log({"step": 0, "eval_qoe": result.qoe_before})
        for so_far in rounds():
            log.log({"step": len(so_far.qoe) - 1, "eval_qoe": so_far.qoe[-1]})
            log.save(so_far.policy.to_checkpoint())
    return result


def adaptation_steps(
    policy: StreamPolicy, traces: Sequence[Trace], videos: list[Video], updates: int, seed: int
) -> Iterator[StreamPolicy]:
    """The policy after each update, whether or not that helped."""
    start, outlook = to_policy(policy), policy.outlook
    if not start.attached.metadata:  # It was not meta-trained.
        start = Rule(dataclasses.replace(META_CONFIG, meta_sgd=False), None, []).attach(start.agent)
    collector = RolloutCollector(
        EpisodeSampler(traces, videos, outlook.levels),
        outlook,
        StreamConfig.longest_stall,
        Compiler(),
    )
    adapter, networks = Adapter(start), TraceTasks(collector, [], start.agent)
    for update in range(updates):
        batch = networks.play(
            adapter.policy.agent, TraceTask(), PLAYBACKS, rng_for(seed, "adapting", update)
        )
        yield to_stream_policy(adapter._learn(batch, mean=0.0), outlook, videos, policy.trained_on)
