"""Fitting a policy to a few traces of a new network, to a new player, or to a new QoE."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from surefoot.base.checks import whole_number
from surefoot.base.errors import NothingToResumeError
from surefoot.base.paths import StrPath
from surefoot.base.seeds import rng_for
from surefoot.core.sgd import HostKey
from surefoot.core.trees import from_arrays, to_arrays
from surefoot.meta.adapter import Adapter
from surefoot.meta.inner_loop import InnerLoop
from surefoot.ppo.agent import Agent
from surefoot.ppo.policy import Policy
from surefoot.ppo.update import TrainState
from surefoot.runs.algorithm import Algorithm, CallbackLike, Ending, Plan, RunContext, RunResult
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.config import RunConfig
from surefoot.runs.launch import Method
from surefoot.runs.metrics import Metrics
from surefoot.streaming.config import PlayerConfig, StreamConfig
from surefoot.streaming.episodes import RolloutCollector, Validator
from surefoot.streaming.meta_tasks import TraceTask, TraceTasks
from surefoot.streaming.networks import to_policy, to_stream_policy
from surefoot.streaming.policy import StreamPolicy, require_policy
from surefoot.streaming.ppo_step import optimizer_for, ppo_step
from surefoot.streaming.readers.traces import TracesLike, read_traces
from surefoot.streaming.readers.videos import VideoLike, read_video
from surefoot.streaming.report import ADAPT_REPORT
from surefoot.streaming.simulator import EpisodeSpec
from surefoot.streaming.spec import StreamAdaptSpec, TracesRecord, load_traces, save_traces
from surefoot.streaming.traces import Trace, generate, replay_sample, shuffled_groups
from surefoot.streaming.video import Video

FOLDS = 3
REPLAY_SHARE = 0.4
"""Of the episodes, this share is on the policy's earlier traces."""
CONFIG = StreamConfig(
    playbacks=512, learning_rate=1e-3, jitter=0.25, rescaled=0.1, midstream=0.15, other_buffers=0.05
)
ENTROPY_WEIGHT = 0.03
VALIDATION_CHUNKS = 8_000
"""For each fold."""
MARGIN = 1.0
"""An update is kept only if its gain exceeds so many standard errors, taken over the traces."""


class _Result(NamedTuple):
    policy: StreamPolicy
    """The one that cross-validation chose, which may be the original."""
    qoe: list[float]
    """Cross-validated, before the first update and after each."""


class Adaptation(_Result):
    """What `adapt` returns. It unpacks as `policy, qoe`."""

    updates_kept: int = 0

    @classmethod
    def of(cls, policy: StreamPolicy, qoe: list[float], updates_kept: int) -> Self:
        result = cls(policy, qoe)
        result.updates_kept = updates_kept
        return result

    @property
    def qoe_before(self) -> float:
        return self.qoe[0]

    @property
    def qoe_after(self) -> float:
        return self.qoe[self.updates_kept]


def adapt(
    policy: StreamPolicy,
    traces: TracesLike,
    updates: int = 20,
    seed: int = 0,
    out: StrPath | None = None,
    *,
    video: VideoLike = None,
    player: PlayerConfig | Mapping[str, object] | None = None,
    callback: CallbackLike | None = None,
    checkpoint_seconds: float = 0.0,
    max_seconds: float | None = None,
    tensorboard: bool = False,
    progress: bool = True,
) -> Adaptation:
    """Update a copy of `policy` on `traces`, and keep it if cross-validation shows a clear gain.

    `video` and `player` are by default the policy's own; a dict changes only the player's settings
    that it names. The arguments after them are those of `surefoot.adapt`.
    """
    config = RunConfig(
        checkpoint_seconds=checkpoint_seconds, max_seconds=max_seconds, tensorboard=tensorboard
    )
    require_policy(policy)
    videos = policy.videos if video is None else [read_video(video)]
    traces = read_traces(traces)
    spec = new_spec(traces, videos, config, updates, seed, policy.outlook.player.changed(player))
    inputs = {"policy": policy, "traces": traces, "videos": videos}
    return METHOD.start(spec, out, callback=callback, progress=progress, **inputs).value


def new_spec(
    traces: Sequence[Trace],
    videos: Sequence[Video],
    config: RunConfig,
    updates: int,
    seed: int,
    player: PlayerConfig,
) -> StreamAdaptSpec:
    return StreamAdaptSpec(
        traces=TracesRecord.of(traces),
        videos=[video.name for video in videos],
        seed=whole_number("seed", seed, least=0),
        updates=whole_number("updates", updates, least=1),
        config=config,
        player=player,
    )


class State(NamedTuple):
    learners: list[TrainState]
    """One for each fold, which has not seen that fold's traces."""
    scores: list[list[float]]
    """Before the first update and after each, every trace's QoE where it was held out."""
    best: StreamPolicy
    updates_kept: int

    @property
    def adaptation(self) -> Adaptation:
        qoe = [float(np.mean(each)) for each in self.scores]
        return Adaptation.of(self.best, qoe, self.updates_kept)


class StreamAdapting(Algorithm[State]):
    """The first step only validates the original. Each later one updates, and then validates.

    The policy that is kept has the mean of the folds' weights, and so has learned from every trace.
    """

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
        policy = require_policy(policy)
        for video in videos:
            policy.check(video)
        player = spec.player or policy.outlook.player
        self.spec, self._traces = spec.resolving(**player.in_effect(videos)), traces
        self._first = first = _for_player(policy, player, list(videos))
        self._trained_on = sorted({*policy.trained_on, *(trace.fingerprint for trace in traces)})

        fold = shuffled_groups(traces, spec.seed) % FOLDS
        held_out = [np.flatnonzero(fold == index) for index in range(fold.max() + 1)]
        self._training = [np.flatnonzero(fold != index) for index in range(fold.max() + 1)]
        if len(held_out) == 1:
            self._training = held_out
            context.notify(
                "With one trace none can be held out, so the gain is measured where it was learned."
            )
        self._validators = [
            Validator(
                [traces[i] for i in own.tolist()], videos, first.outlook.player, VALIDATION_CHUNKS
            )
            for own in held_out
        ]
        # A policy of format 1 kept no traces, so synthetic ones stand in for them.
        replay = policy.replay or generate(30, spec.seed)
        self._next_replay = replay_sample([*policy.replay, *traces], spec.seed)
        new = [*traces, *map(_reversed, traces)]
        self._training = [np.append(own, own + len(traces)) for own in self._training]
        self._replay = len(new) + np.arange(len(replay))
        # Earlier traces keep their dips and outages, at the rates of the new network.
        old_mean, new_mean = (np.median([t.mean for t in each]) for each in (replay, traces))
        pool = [*new, *(trace.scaled(new_mean / old_mean) for trace in replay)]
        self._collector = RolloutCollector(pool, videos, first.outlook, CONFIG.longest_stall)
        self.plan = Plan(
            config=spec.config,
            total=spec.updates + 1,
            unit="validations",
            finished="updates",
            displayed={"eval_qoe": "validation QoE"},
        )

    def init(self, seed: int) -> State:
        learner = TrainState.create(to_policy(self._first).agent, optimizer_for(CONFIG))
        return State([learner] * len(self._validators), [], self._first, updates_kept=0)

    def step(self, state: State, progress: float) -> tuple[State, Metrics]:
        learners, number = state.learners, len(state.scores)
        if number == 1 and InnerLoop.of(start := to_policy(self._first)).step_kl:
            learners = self._inner_step(start, learners)
        elif number:
            learners = [self._update(each, number, fold) for fold, each in enumerate(learners)]
        by_fold = zip(self._validators, learners, strict=True)
        scores = [x.by_trace(self._to_policy(each.agent)) for x, each in by_fold]
        state = state._replace(
            learners=learners, scores=[*state.scores, np.concatenate(scores).tolist()]
        )
        if _gain_lower_bound(state.scores, number) > _gain_lower_bound(
            state.scores, state.updates_kept
        ):
            state = state._replace(best=self._averaged(learners), updates_kept=number)
        return state, {"step": number, "eval_qoe": float(np.mean(state.scores[-1]))}

    def save(self, state: State) -> Checkpoint:
        """The best policy; and while updates are left, what is needed to make them."""
        about = {"qoe": state.adaptation.qoe, "updates_kept": state.updates_kept}
        saved = state.best.to_checkpoint() | Checkpoint({}, about)
        if len(state.scores) > self.spec.updates:
            return saved
        folds = Checkpoint(to_arrays(_weights(state.learners), "folds"), {"scores": state.scores})
        return saved | folds | self._first.to_checkpoint().nested("latest")

    def restore(self, saved: Checkpoint) -> State:
        fresh, metadata = self.init(self.spec.seed), saved.metadata
        best = StreamPolicy.from_checkpoint(saved)
        if "scores" not in metadata:  # It had one learner, which `fresh` holds, and only means.
            scores = [[qoe] for qoe in metadata["qoe"]]
            return State(fresh.learners, scores, best, int(np.argmax(metadata["qoe"])))
        weights = from_arrays(_weights(fresh.learners), saved.arrays, "folds")
        agent = fresh.learners[0].agent
        learners = [TrainState(agent.with_weights(own), optimizer) for own, optimizer in weights]
        return State(learners, metadata["scores"], best, metadata["updates_kept"])

    def counters(self, state: State) -> dict[str, int]:
        return {"steps": max(len(state.scores) - 1, 0), "validations": len(state.scores)}

    def model(self, state: State) -> StreamPolicy:
        return state.best

    def result(self, state: State, ending: Ending) -> RunResult[Adaptation]:
        names, result = ("qoe_before", "qoe_after", "updates_kept"), state.adaptation
        return RunResult(result, {name: getattr(result, name) for name in names})

    def save_inputs(self, folder: Path) -> None:
        save_traces(folder, self._traces)

    def _update(self, learner: TrainState, number: int, fold: int) -> TrainState:
        seed, index = self.spec.seed, number * FOLDS + fold
        rng, groups = rng_for(seed, "adapting", index), CONFIG.playbacks // CONFIG.group
        old = round(REPLAY_SHARE * groups)
        parts = (
            self._collector.sample(rng, groups - old, CONFIG, self._training[fold]),
            self._collector.sample(rng, old, CONFIG, self._replay),
        )
        return ppo_step(
            self._collector,
            learner,
            EpisodeSpec._make(map(np.concatenate, zip(*parts, strict=True))),
            CONFIG,
            rng,
            HostKey(seed, index),
            lr_scale=1 - (number - 1) / max(self.spec.updates, 20),
            entropy_weight=ENTROPY_WEIGHT,
        )[0]

    def _inner_step(self, start: Policy, learners: list[TrainState]) -> list[TrainState]:
        """A meta-trained policy's first update is the one that it was trained to make."""
        adapter, sampler, updated = Adapter(start), TraceTasks(self._collector, [], CONFIG), []
        for fold, (learner, own) in enumerate(zip(learners, self._training, strict=True)):
            rng = rng_for(self.spec.seed, "inner step", fold)
            batch = sampler.rollout(start.agent, TraceTask(own), CONFIG.playbacks, rng)
            # Its rewards are relative to their groups' means.
            updated.append(learner._replace(agent=adapter._copy()._learn(batch, mean=0.0).agent))
        return updated

    def _averaged(self, learners: list[TrainState]) -> StreamPolicy:
        weights = jax.tree.map(
            lambda *x: np.mean(x, axis=0), *(each.agent.weights() for each in learners)
        )
        return self._to_policy(learners[0].agent.with_weights(weights))

    def _to_policy(self, agent: Agent) -> StreamPolicy:
        first = self._first
        return to_stream_policy(
            Policy(agent), first.outlook, first.videos, self._trained_on, self._next_replay
        )


def _for_player(policy: StreamPolicy, player: PlayerConfig, videos: list[Video]) -> StreamPolicy:
    """The same network with the same features, recorded as being for this player and video."""
    outlook = policy.outlook
    if player == outlook.player and videos == policy.videos:
        return policy
    outlook = outlook._replace(player=player, first_player=outlook.first_player or outlook.player)
    return dataclasses.replace(policy, outlook=outlook, videos=videos)


def _gain_lower_bound(scores: list[list[float]], update: int) -> float:
    """The mean gain over the original, less the margin."""
    gains = np.subtract(scores[update], scores[0])
    standard_error = gains.std(ddof=1) / np.sqrt(len(gains)) if len(gains) > 1 else 0.0
    return float(gains.mean() - MARGIN * standard_error)


def _reversed(trace: Trace) -> Trace:
    return Trace(trace.name, -trace.times[::-1], np.append(0, trace.rates[:0:-1]))


def _weights(learners: list[TrainState]) -> list[tuple[Agent, Any]]:
    return [(learner.agent.weights(), learner.optimizer) for learner in learners]


METHOD = Method(StreamAdapting, ADAPT_REPORT)
