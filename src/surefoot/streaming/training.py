"""Training a controller: dual-clip PPO on whole episodes, and for `meta` MAML after it."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from surefoot.base.checks import apply_settings, whole_number
from surefoot.base.console import warn
from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath
from surefoot.base.seeds import rng_for
from surefoot.core.sgd import HostKey
from surefoot.core.statistics import masked_mean
from surefoot.core.trees import from_arrays, to_arrays
from surefoot.meta import algorithm as maml
from surefoot.ppo.policy import Policy
from surefoot.ppo.update import TrainState
from surefoot.runs.algorithm import (
    Algorithm,
    CallbackLike,
    Ending,
    Interval,
    Plan,
    RunContext,
    RunResult,
)
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.launch import Method
from surefoot.runs.metrics import Metrics
from surefoot.streaming.config import PlayerConfig, StreamConfig
from surefoot.streaming.episodes import RolloutCollector, Validator
from surefoot.streaming.meta_tasks import META_CONFIG, TraceTasks, split_tasks
from surefoot.streaming.networks import new_agent, to_policy, to_stream_policy
from surefoot.streaming.observation import ObservationSpec
from surefoot.streaming.policy import StreamPolicy
from surefoot.streaming.ppo_step import gae_lambda_for, optimizer_for, ppo_step
from surefoot.streaming.readers.traces import TracesLike, read_traces
from surefoot.streaming.readers.videos import VideoLike, read_video
from surefoot.streaming.report import REPORT
from surefoot.streaming.spec import StreamSpec, TracesRecord, load_traces, save_traces
from surefoot.streaming.traces import Trace, hold_out, replay_sample
from surefoot.streaming.video import Video

DEFAULT_STEPS = {"dense": 40_000_000, "classic": 3_000_000}
PPO_FRACTION = 0.8
"""Of a run with `meta`. MAML takes the rest."""
VALIDATIONS = 20
SETTLED = 0.9
"""Before this fraction of a run, a policy that leads in validation does so by luck."""
FIRST_ENTROPY, LAST_ENTROPY = 0.7, 0.12
"""The entropy's weight is adjusted so that it falls between these fractions of its maximum."""
FIRST_ENTROPY_WEIGHT = 0.05


def train(
    traces: TracesLike = "synthetic",
    video: VideoLike | Sequence[VideoLike] = None,
    steps: int | None = None,
    seed: int = 0,
    out: StrPath | None = None,
    config: StreamConfig | None = None,
    *,
    player: PlayerConfig | None = None,
    callback: CallbackLike | None = None,
    progress: bool = True,
    **settings: Any,
) -> StreamPolicy:
    """Train a bitrate controller, and return the one that did best on held-out traces.

    Args:
        traces: Whatever `read_traces` takes.
        video: Whatever `read_video` takes; or several, for one policy that fits many ladders.
        steps: How many chunks to simulate. By default 40M, or 3M for the classic network.
        seed: One seed gives one result on a CPU, unless `max_seconds` shortens the run.
        out: A new or empty folder for the run. Without one, nothing is written.
        config: The hyperparameters.
        player: The settings of the simulated player and of its QoE.
        callback: Called as `callback(metrics, policy)` after each update; True stops the run.
        progress: Whether to show progress and notices on stderr.
        settings: Any field of `StreamConfig`, such as `learning_rate`. They override `config`.
    """
    config = apply_settings(StreamConfig, config, settings, where="train")
    several = isinstance(video, list | tuple) and bool(video) and not isinstance(video[0], Real)
    sources: Any = video if several else [video]
    videos = [read_video(source) for source in sources]
    inputs: dict[str, Any] = {"traces": read_traces(traces), "videos": videos}
    spec = new_spec(**inputs, player=player, config=config, steps=steps, seed=seed)
    return METHOD.start(spec, out, callback=callback, progress=progress, **inputs).value


def new_spec(
    traces: Sequence[Trace],
    videos: Sequence[Video],
    player: PlayerConfig | None,
    config: StreamConfig,
    steps: int | None,
    seed: int,
) -> StreamSpec:
    steps = DEFAULT_STEPS[config.network] if steps is None else steps
    return StreamSpec(
        traces=TracesRecord.of(traces),
        videos=[video.name for video in videos],
        seed=whole_number("seed", seed, least=0),
        steps=whole_number("steps", steps, least=1),
        player=PlayerConfig.of(player),
        config=config,
    )


class State(NamedTuple):
    learner: TrainState | maml.State
    """PPO's state, or MAML's during its phase."""
    entropy_weight: float
    updates: int
    """Of PPO."""
    steps: int
    progress: float = 0.0
    """At the start of the last step."""


class StreamTraining(Algorithm[State]):
    spec: StreamSpec

    def __init__(
        self,
        spec: StreamSpec,
        context: RunContext,
        *,
        traces: Sequence[Trace] = (),
        videos: Sequence[Video] = (),
    ) -> None:
        observations = None
        if context.path is not None and context.saved is not None:
            saved = StreamPolicy.from_checkpoint(context.saved)
            traces, videos, observations = load_traces(context.path), saved.videos, saved.outlook
        self._traces, self._videos = traces, list(videos)
        config = spec.config
        levels, chunks = max(v.levels for v in videos), max(v.chunks for v in videos)
        if config.network == "classic" and levels < 4:
            raise InputError(f"The classic network needs 4 levels or more, and there are {levels}.")
        for name in ("hidden_sizes", "other_buffers") if config.network == "classic" else ():
            if getattr(config, name) != getattr(StreamConfig, name):
                warn(f"{name} has no effect on the classic network.")
        self._observations = observations or ObservationSpec(
            config.network, levels, chunks, spec.player, sees_cap=config.network == "dense"
        )
        self._trained_on = sorted({trace.fingerprint for trace in traces})

        training, held_out = hold_out(traces, config.validation, spec.seed)
        if held_out == training:
            context.notify("No trace is held out, so validation uses the training traces.")
        self._validate = Validator(held_out, videos, self._observations.player)
        self._replay = replay_sample(training, spec.seed)
        self._tasks = split_tasks(training, config.tasks, spec.seed) if config.meta else {}
        if self._tasks:
            listed = ", ".join(f"{name} ({len(own)})" for name, own in self._tasks.items())
            context.notify(f"Tasks: {listed}")
        ladder_rng = rng_for(spec.seed, "ladders") if len(videos) > 1 else None
        self._collector = RolloutCollector(
            training, videos, self._observations, config.longest_stall, ladder_rng
        )
        self.spec = spec.resolving(
            **spec.player.in_effect(videos),
            gae_lambda=gae_lambda_for(config, self._collector),
            tasks=list(self._tasks),
        )
        self._optimizer = optimizer_for(config)
        self._first_agent = new_agent(
            self._observations, config.hidden_sizes, rng_for(spec.seed, "weights")
        )
        self.plan = Plan(
            config=config,
            total=spec.steps,
            evaluation=Interval(Fraction(spec.steps, VALIDATIONS), "steps"),
            displayed={"eval_qoe": "validation QoE"},
            fit_to_max_seconds=True,
        )

    def init(self, seed: int) -> State:
        learner = TrainState.create(self._first_agent, self._optimizer)
        return State(learner, FIRST_ENTROPY_WEIGHT, updates=0, steps=0)

    def step(self, state: State, progress: float) -> tuple[State, Metrics]:
        """The phase follows from `progress`, so a run that is given more steps returns to PPO."""
        ppo_fraction, learner = PPO_FRACTION if self._tasks else 1.0, state.learner
        if progress < ppo_fraction:
            if not isinstance(learner, TrainState):
                learner = TrainState.create(self._policy(state).agent, self._optimizer)
            state, metrics = self._ppo_step(state, learner, progress / ppo_fraction)
            return state._replace(progress=progress), metrics
        if isinstance(learner, TrainState):
            learner = self._maml.start_from(learner.agent)._replace(steps=state.steps)
        learner, metrics = self._maml.step(learner, (progress - ppo_fraction) / (1 - ppo_fraction))
        # Its returns are relative to their groups' means, and so always 0.
        metrics = {name: value for name, value in metrics.items() if "return" not in name}
        return state._replace(learner=learner, steps=learner.steps, progress=progress), metrics

    def evaluate(self, state: State) -> Metrics:
        return {"eval_qoe": self._validate(self.model(state))}

    def save(self, state: State) -> Checkpoint:
        learner, meta = state.learner, isinstance(state.learner, maml.State)
        metadata = {"entropy_weight": state.entropy_weight, "updates": state.updates, "meta": meta}
        if isinstance(learner, maml.State):
            metadata |= {"kl_weight": learner.kl_weight, "iteration": learner.iteration}
        training = Checkpoint(to_arrays(learner.optimizer, "optimizer"), metadata)
        return self.model(state).to_checkpoint() | training

    def restore(self, saved: Checkpoint) -> State:
        policy, metadata = to_policy(StreamPolicy.from_checkpoint(saved)), saved.metadata
        learner: TrainState | maml.State
        if metadata["meta"]:
            learner = self._maml.restore_with(policy, saved)
        else:
            like = TrainState.create(policy.agent, self._optimizer).optimizer
            learner = TrainState(policy.agent, from_arrays(like, saved.arrays, "optimizer"))
        # In MAML's phase, format 1 did not keep these two. Any unused count will do for the seeds.
        entropy_weight = metadata.get("entropy_weight", FIRST_ENTROPY_WEIGHT)
        updates = metadata.get("updates", metadata["steps"])
        return State(learner, entropy_weight, updates, metadata["steps"])

    def counters(self, state: State) -> dict[str, int]:
        return {"steps": state.steps}

    def model(self, state: State) -> StreamPolicy:
        policy = self._policy(state)
        return to_stream_policy(
            policy, self._observations, self._videos, self._trained_on, self._replay
        )

    def score(self, state: State, evaluation: Metrics) -> float | None:
        """Only a late policy can be the best; and with `meta`, only one that is meta-trained."""
        is_early = state.progress < SETTLED and state.steps < self.spec.steps
        before_maml = bool(self._tasks) and isinstance(state.learner, TrainState)
        return None if is_early or before_maml else evaluation["eval_qoe"]

    def result(self, state: State, ending: Ending) -> RunResult[StreamPolicy]:
        if ending.best is None:
            policy, qoe = self.model(state), ending.last_metrics.get("eval_qoe")
        else:
            policy, qoe = StreamPolicy.from_checkpoint(ending.best), ending.best.metadata["score"]
        return RunResult(policy, {"validation_qoe": qoe})

    def save_inputs(self, folder: Path) -> None:
        save_traces(folder, self._traces)

    @cached_property
    def _maml(self) -> maml.MetaTrainer:
        sampler = TraceTasks(self._collector, list(self._tasks.values()), self.spec.config)
        return maml.MetaTrainer(sampler, self._first_agent, META_CONFIG, self.spec.seed)

    def _policy(self, state: State) -> Policy:
        if isinstance(state.learner, TrainState):
            return Policy(state.learner.agent)
        return self._maml.model(state.learner)

    def _ppo_step(
        self, state: State, learner: TrainState, progress: float
    ) -> tuple[State, Metrics]:
        config = self.spec.config
        rng = rng_for(self.spec.seed, "playbacks", state.updates)
        episodes = self._collector.sample(rng, config.playbacks // config.group, config)
        learner, batch, losses = ppo_step(
            self._collector,
            learner,
            episodes,
            config,
            rng,
            HostKey(self.spec.seed, state.updates),
            lr_scale=1 - progress,
            entropy_weight=state.entropy_weight,
        )
        assert batch.action_mask is not None
        max_entropy = np.log(batch.action_mask[0].sum(axis=1)).mean()
        target = max_entropy * (FIRST_ENTROPY + (LAST_ENTROPY - FIRST_ENTROPY) * progress)
        shortfall = np.clip(1 - losses["entropy"] / target, -1, 1)
        weight = float(np.clip(state.entropy_weight * math.exp(0.1 * shortfall), 1e-4, 1))
        steps = state.steps + int(np.count_nonzero(batch.valid))
        reward = float(masked_mean(batch.reward, batch.valid))
        metrics = {"step": steps, "reward": reward, "entropy_weight": weight} | losses
        return State(learner, weight, state.updates + 1, steps), metrics


METHOD = Method(StreamTraining, REPORT)
