"""The training loop: PPO, and then for `meta` MAML, with validation and checkpoints."""

import math
import time
from collections.abc import Callable
from typing import Any

from surefoot.base.errors import InputError
from surefoot.base.seeds import rng_for
from surefoot.base.text import format_number
from surefoot.core.compiler import Compiler
from surefoot.meta.trainer import MetaTrainer
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.metrics import Metrics
from surefoot.runs.progress import Progress
from surefoot.runs.recorder import Recorder, saving
from surefoot.streaming.collector import RolloutCollector
from surefoot.streaming.episode_sampler import EpisodeSampler
from surefoot.streaming.job import Job
from surefoot.streaming.meta_tasks import META_CONFIG, TraceTasks, split_tasks
from surefoot.streaming.networks import new_agent, to_policy, to_stream_policy
from surefoot.streaming.observation import ObservationSpec
from surefoot.streaming.policy import StreamPolicy
from surefoot.streaming.ppo_learner import PPOLearner
from surefoot.streaming.rollout import Validator
from surefoot.streaming.simulator import Simulator
from surefoot.streaming.traces import hold_out

PPO_SHARE = 0.8
"""Of a meta-training run's length."""
VALIDATIONS = 20


class Session:
    def __init__(self, job: Job, notify: Callable[[str], None]) -> None:
        self.job, config, videos = job, job.config, job.videos
        simulator, self._compiler = Simulator(job.player), Compiler()
        for video in videos:
            simulator.check(video)
        levels, chunks = max(v.levels for v in videos), max(v.chunks for v in videos)
        if config.network == "classic" and levels < 4:
            raise InputError(f"The classic network needs 4 levels or more, and there are {levels}.")
        self._outlook = ObservationSpec(config.network, levels, chunks, job.player)
        traces, held = hold_out(job.traces, config.validation, job.seed)
        if held == traces:
            notify("No trace is held out, so validation plays the training traces.")
        self._tasks = split_tasks(traces, config.tasks, job.seed) if config.meta else {}
        if self._tasks:
            notify(
                "Tasks: " + ", ".join(f"{name} ({len(own)})" for name, own in self._tasks.items())
            )
        variants = rng_for(job.seed, "ladders") if len(videos) > 1 else None
        sampler = EpisodeSampler(
            traces, videos, levels, ladder_rng=variants, first_level=job.player.first_level
        )
        self._collector = RolloutCollector(
            sampler, self._outlook, config.longest_stall, self._compiler
        )
        self._validate = Validator(held, videos, simulator)
        self._seen = sorted({trace.fingerprint for trace in job.traces})
        self._learner: Any = PPOLearner(self._collector, config, job.seed, self._compiler)
        agent = new_agent(self._outlook, config.hidden_sizes, rng_for(job.seed, "weights"))
        self._state: Any = self._learner.init(agent)
        self.best: tuple[float, StreamPolicy] | None = None

    @property
    def steps(self) -> int:
        return int(self._state.steps)

    @property
    def compile_seconds(self) -> float:
        return self._compiler.seconds + getattr(self._learner, "compile_seconds", 0)

    def policy(self) -> StreamPolicy:
        learned = self._learner.policy(self._state)
        return to_stream_policy(learned, self._outlook, self.job.videos, self._seen)

    def checkpoint(self) -> Checkpoint:
        (arrays, notes), own = (
            self.policy().to_checkpoint(),
            self._learner.to_checkpoint(self._state),
        )
        optimizer = {name: x for name, x in own.arrays.items() if name.startswith("optimizer.")}
        counters = {name: x for name, x in own.metadata.items() if isinstance(x, int | float)}
        return Checkpoint(arrays | optimizer, notes | counters | {"meta": self._in_meta})

    def restore(self, saved: Checkpoint) -> None:
        policy = to_policy(StreamPolicy.from_checkpoint(saved))
        if saved.metadata["meta"]:
            self._begin_meta(policy)
        self._state = self._learner.restore(saved, policy)

    def run(self, recorder: Recorder | None, shown: bool) -> None:
        """However it ends, the last good state is saved."""
        job, began, first = self.job, time.monotonic(), self.steps / self.job.steps
        limit, status, progress = job.config.max_seconds or math.inf, "", first
        bar = Progress("streaming", self.steps, job.steps, shown=shown)
        with saving(recorder, self.checkpoint) as interrupts, bar:
            while progress < 1:
                with interrupts.allowed():
                    state, row = self._iterate(progress)
                self._state, before = state, progress
                by_time = first + (1 - first) * (time.monotonic() - began) / limit
                progress = max(self.steps / job.steps, by_time)
                if progress >= 1 or int(VALIDATIONS * progress) > int(VALIDATIONS * before):
                    row["eval_qoe"] = self._judge(recorder, last=progress >= 1)
                    status = f"validation QoE {format_number(row['eval_qoe'])}"
                if recorder is not None:
                    recorder.log(row)
                    if recorder.checkpoint_due:
                        recorder.save(self.checkpoint())
                bar.advance(self.steps, status)

    @property
    def _in_meta(self) -> bool:
        return isinstance(self._learner, MetaTrainer)

    def _iterate(self, progress: float) -> tuple[Any, Metrics]:
        share = PPO_SHARE if self._tasks else 1.0
        if progress >= share and not self._in_meta:
            self._begin_meta(self._learner.policy(self._state))
        if not self._in_meta:
            return self._learner.iterate(self._state, progress / share)
        state, row = self._learner.iterate(self._state, max(progress - share, 0) / (1 - share))
        return state, {name: value for name, value in row.items() if "return" not in name}

    def _begin_meta(self, policy: Any) -> None:
        networks = TraceTasks(self._collector, list(self._tasks.values()), policy.agent)
        trainer = MetaTrainer(networks, META_CONFIG, self.job.seed, init=policy)
        self._learner, self._state = trainer, trainer.init()._replace(steps=self.steps)

    def _judge(self, recorder: Recorder | None, last: bool) -> float:
        """In a meta-training run, only a policy that has been meta-trained can be the best."""
        policy = self.policy()
        score = self._validate(policy)
        if self._in_meta or not self._tasks or last:
            if self.best is None or score >= self.best[0]:
                self.best = score, policy
            if recorder is not None:
                recorder.offer_best(policy.to_checkpoint(), score, self.steps)
        return score
