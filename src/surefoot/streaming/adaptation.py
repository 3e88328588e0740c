"""Fitting a policy to a few traces of a new network."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surefoot.base.checks import whole_number
from surefoot.base.errors import NothingToResumeError
from surefoot.base.paths import StrPath
from surefoot.base.seeds import rng_for
from surefoot.meta.adapter import Adapter
from surefoot.meta.inner_loop import InnerLoop
from surefoot.runs.algorithm import Algorithm, CallbackLike, Ending, Plan, RunContext, RunResult
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.config import RunConfig
from surefoot.runs.launch import Method
from surefoot.runs.metrics import Metrics
from surefoot.streaming.config import StreamConfig
from surefoot.streaming.episodes import RolloutCollector, Validator
from surefoot.streaming.meta_tasks import META_CONFIG, TraceTask, TraceTasks
from surefoot.streaming.networks import to_policy, to_stream_policy
from surefoot.streaming.policy import StreamPolicy, require_policy
from surefoot.streaming.readers.traces import TracesLike, read_traces
from surefoot.streaming.readers.videos import VideoLike, read_video
from surefoot.streaming.report import ADAPT_REPORT
from surefoot.streaming.spec import StreamAdaptSpec, TracesRecord, load_traces, save_traces
from surefoot.streaming.traces import Trace, hold_out
from surefoot.streaming.video import Video

EPISODES = 512
"""For each update. They cost little, as it is traces that are scarce."""
HELD_OUT = 0.3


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
    out: StrPath | None = None,
    *,
    video: VideoLike = None,
    callback: CallbackLike | None = None,
    checkpoint_seconds: float = 0.0,
    max_seconds: float | None = None,
    tensorboard: bool = False,
    progress: bool = True,
) -> Adaptation:
    """Update a copy of `policy` on `traces`, of which three in ten are held out for validation.

    `video` is by default the policy's own. The arguments after it are those of `surefoot.adapt`.
    """
    config = RunConfig(
        checkpoint_seconds=checkpoint_seconds, max_seconds=max_seconds, tensorboard=tensorboard
    )
    require_policy(policy)
    videos = policy.videos if video is None else [read_video(video)]
    traces = read_traces(traces)
    spec = new_spec(traces, videos, config, updates, seed)
    inputs = {"policy": policy, "traces": traces, "videos": videos}
    return METHOD.start(spec, out, callback=callback, progress=progress, **inputs).value


def new_spec(
    traces: Sequence[Trace], videos: Sequence[Video], config: RunConfig, updates: int, seed: int
) -> StreamAdaptSpec:
    return StreamAdaptSpec(
        traces=TracesRecord.of(traces),
        videos=[video.name for video in videos],
        seed=whole_number("seed", seed, least=0),
        updates=whole_number("updates", updates, least=1),
        config=config,
    )


class State(NamedTuple):
    adapter: Adapter
    best: Adaptation


class StreamAdapting(Algorithm[State]):
    """The first step only validates the original. Each later one updates, and then validates."""

    spec: StreamAdaptSpec

    def __init__(
        self,
        spec: StreamAdaptSpec,
        context: RunContext,
        *,
        policy: StreamPolicy | None = None,
        traces: Sequence[Trace] = (),
        videos: Sequence[Video] = (),
    ) -> None:
        if context.path is not None and context.saved is not None:
            if "latest" not in context.saved.metadata:
                raise NothingToResumeError(context.path)
            policy = StreamPolicy.from_checkpoint(context.saved.part("latest"))
            traces, videos = load_traces(context.path), policy.videos
        self.spec, self._traces, self._videos = spec, traces, list(videos)
        self._first = policy = require_policy(policy)
        for video in videos:
            policy.check(video)
        training, held_out = hold_out(traces, HELD_OUT, spec.seed)
        if training == held_out:
            context.notify(
                "With one trace none can be held out, so the gain is measured where it was learned."
            )
        self._validate = Validator(held_out, videos, policy.outlook.player)
        self._trained_on = sorted({*policy.trained_on, *(trace.fingerprint for trace in traces)})
        collector = RolloutCollector(training, videos, policy.outlook, StreamConfig.longest_stall)
        self._sampler = TraceTasks(collector, [])
        self.plan = Plan(
            config=spec.config,
            total=spec.updates + 1,
            unit="validations",
            finished="updates",
            displayed={"eval_qoe": "validation QoE"},
        )

    def init(self, seed: int) -> State:
        policy = to_policy(self._first)
        if not policy.attached.metadata:  # It was not meta-trained.
            config = dataclasses.replace(META_CONFIG, meta_sgd=False)
            policy = InnerLoop(config, rates=None, step_kl=[]).attach(policy.agent)
        return State(Adapter(policy), Adaptation(self._first, []))

    def step(self, state: State, progress: float) -> tuple[State, Metrics]:
        adapter, (best, scores) = state.adapter._copy(), state.best
        if not scores:
            qoe = self._validate(best)
        else:
            rng = rng_for(self.spec.seed, "adapting", len(scores) - 1)
            batch = self._sampler.rollout(adapter.policy.agent, TraceTask(), EPISODES, rng)
            adapter._learn(batch, mean=0.0)  # Its rewards are relative to their groups' means.
            latest = self._latest(adapter)
            qoe = self._validate(latest)
            best = latest if qoe > max(scores) else best
        metrics = {"step": len(scores), "eval_qoe": qoe}
        return State(adapter, Adaptation(best, [*scores, qoe])), metrics

    def save(self, state: State) -> Checkpoint:
        """The best policy; and while updates are left, the latest one."""
        saved = state.best.policy.to_checkpoint() | Checkpoint({}, {"qoe": state.best.qoe})
        if len(state.best.qoe) > self.spec.updates:
            return saved
        return saved | self._latest(state.adapter).to_checkpoint().nested("latest")

    def restore(self, saved: Checkpoint) -> State:
        best = Adaptation(StreamPolicy.from_checkpoint(saved), saved.metadata["qoe"])
        return self.init(self.spec.seed)._replace(best=best)

    def counters(self, state: State) -> dict[str, int]:
        return {"steps": max(len(state.best.qoe) - 1, 0), "validations": len(state.best.qoe)}

    def model(self, state: State) -> StreamPolicy:
        return state.best.policy

    def result(self, state: State, ending: Ending) -> RunResult[Adaptation]:
        names = ("qoe_before", "qoe_after", "updates_kept")
        return RunResult(state.best, {name: getattr(state.best, name) for name in names})

    def save_inputs(self, folder: Path) -> None:
        save_traces(folder, self._traces)

    def _latest(self, adapter: Adapter) -> StreamPolicy:
        return to_stream_policy(adapter.policy, self._first.outlook, self._videos, self._trained_on)


METHOD = Method(StreamAdapting, ADAPT_REPORT)
