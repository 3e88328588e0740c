"""Meta-training as steps over an explicit state: `init`, then `iterate` and `validate`."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import optax

from surefoot.base.errors import InputError, NonFiniteError
from surefoot.base.seeds import rng_for
from surefoot.base.user_code import importable_name, resolve
from surefoot.core.compiler import Compiler
from surefoot.core.optimizers import OptimizerSpec
from surefoot.core.schedules import schedule_fraction
from surefoot.core.trees import from_arrays, to_arrays
from surefoot.envs.task_distribution import TaskDistribution
from surefoot.envs.vec_env import VecEnvOptions
from surefoot.meta.config import MetaConfig
from surefoot.meta.episodes import Stage
from surefoot.meta.objective import Figures, Weighting
from surefoot.meta.rule import Rule
from surefoot.meta.runner import Assignment, Outcome, Runner
from surefoot.meta.scheduler import TaskScheduler
from surefoot.meta.weights import Scales, Start
from surefoot.ppo.agent import Agent, create_agent
from surefoot.ppo.agent_spec import AgentSpec
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.policy import Policy
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.metrics import Metrics
from surefoot.workers.pool import Worker, WorkerPool
from surefoot.workers.processes import ProcessWorker
from surefoot.workers.ray import RayWorker, connect_to_ray
from surefoot.workers.remote import WorkerJob
from surefoot.workers.threads import InlineWorker, ThreadWorker, available_cores

KL_WEIGHT_RANGE = (1e-8, 1e3)
MAX_LOCAL_WORKERS = 8


class State(NamedTuple):
    """A run between two iterations. Every random number derives from the seed and `iteration`."""

    start: Start
    optimizer: optax.OptState
    kl_weight: float
    step_kl: list[float]
    iteration: int
    steps: int


class MetaTrainer:
    """Holds what does not change over a run: the family, the workers and the compiled code.

    In place of a `TaskDistribution` it takes anything that plays tasks as a compiled `Stage` does.
    """

    def __init__(
        self,
        family: Any,
        config: MetaConfig,
        seed: int,
        *,
        init: Policy | None = None,
        network: Any = None,
        optimizer: Any = None,
        ray: str | None = None,
        notify: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.config, self.seed, self._compiler = config, seed, Compiler()
        self._optimizer = OptimizerSpec(
            config.learning_rate, config.max_gradient_norm, user=resolve(optimizer)
        )
        self._update = self._compiler.compiled(jax.jit(self._optimizer.build().update))
        with contextlib.ExitStack() as stack:
            if not isinstance(family, TaskDistribution):
                self.stage: Stage = family
            elif init is None:
                self.stage = Stage(family, config, VecEnvOptions(True, True), self._compiler)
            else:
                self.stage = Stage.for_policy(family, config, init.agent.spec, self._compiler)
            stack.callback(self.stage.close)
            self._first = self._first_agent(init, resolve(network))
            self._runner = Runner(self.stage, self._first, config, self._compiler)
            self._objective = self._runner.learner.objective
            cpus = None if ray is None else stack.enter_context(connect_to_ray(ray))
            pool = WorkerPool(self._start_workers(family, network, cpus), notify=notify)
            self.scheduler = TaskScheduler(stack.enter_context(pool))
            self._stack = stack.pop_all()

    @property
    def compile_seconds(self) -> float:
        """In this process; other workers compile at the same time."""
        return self._compiler.seconds

    def init(self) -> State:
        agent, config = self._first, self.config
        weights = self._objective.flattener.flatten(agent)
        rates = np.full_like(weights, config.inner_learning_rate)
        start = Start(weights, rates, Scales(agent.moments, agent.return_moments))
        optimizer = self._optimizer.init(self._learned(start))
        return State(start, optimizer, config.kl_weight, [], 0, 0)

    def iterate(self, state: State, progress: float) -> tuple[State, Metrics]:
        """One iteration. `progress` is the share of the run that came before it."""
        config = self.config
        if not state.steps:
            state = self._prime(state)
        start, optimizer = state.start, state.optimizer
        tasks = self._assign("training", state.iteration, config.tasks)
        outcomes = self.scheduler.play(start, tasks, keep=True)

        entropy_weight = config.entropy_weight * config.entropy_decay**state.iteration
        weighting = Weighting(np.float32(entropy_weight), np.float32(state.kl_weight))
        share, epochs = np.float32(schedule_fraction(config.learning_rate_schedule, progress)), []
        for _ in range(config.epochs):
            gradient, figures = np.split(
                self.scheduler.gradient(start, weighting), [-len(Figures._fields)]
            )
            epochs.append([*figures, np.linalg.norm(gradient)])
            learned = self._learned(start)
            change, optimizer = self._update(gradient.astype(np.float32), optimizer, learned)
            change = share * np.asarray(change)
            change[len(start.weights) :] *= config.meta_sgd_speed
            start = self._with_learned(start, learned + change)

        measured = dict(zip((*Figures._fields, "gradient_norm"), epochs[-1], strict=True))
        if config.baseline != "critic":
            del measured["value_loss"]
        new = State(
            start._replace(scales=_pooled(start.scales, outcomes)),
            optimizer,
            self._next_kl_weight(state.kl_weight, float(measured["inner_batch_kl"])),
            np.mean([outcome.step_kl for outcome in outcomes], axis=0).tolist(),
            state.iteration + 1,
            state.steps + sum(outcome.steps for outcome in outcomes),
        )
        row = {"step": new.steps, "iteration": new.iteration} | _returns("", outcomes)
        row |= {name: float(value) for name, value in measured.items()}
        row |= {"step_kl": new.step_kl[0]} if new.step_kl else {}
        self._check_finite(row, new.start)
        rate = float(share) * config.learning_rate
        return new, row | {
            "learning_rate": rate,
            "entropy_weight": entropy_weight,
            "kl_weight": state.kl_weight,
        }

    def validate(self, state: State) -> Metrics:
        """The inner steps on tasks of their own stream, the same ones each time."""
        tasks = self._assign("validation", 0, self.config.eval_tasks)
        return _returns("eval_", self.scheduler.play(state.start, tasks, keep=False))

    def policy(self, state: State) -> Policy:
        rates = state.start.rates if self.config.meta_sgd else None
        return Rule(self.config, rates, state.step_kl).attach(
            self._runner.learner.agent(state.start)
        )

    def to_checkpoint(self, state: State) -> Checkpoint:
        arrays, notes = self.policy(state).to_checkpoint()
        counters = {name: getattr(state, name) for name in ("kl_weight", "iteration", "steps")}
        return Checkpoint(arrays | to_arrays(state.optimizer, "optimizer"), notes | counters)

    def restore(self, saved: Checkpoint, policy: Policy) -> State:
        """The state in `saved`, whose `policy` this trainer was given as `init`."""
        fresh, rule = self.init(), Rule.of(policy)
        return State(
            fresh.start if rule.rates is None else fresh.start._replace(rates=rule.rates),
            from_arrays(fresh.optimizer, saved.arrays, "optimizer"),
            saved.metadata["kl_weight"],
            rule.step_kl,
            saved.metadata["iteration"],
            saved.metadata["steps"],
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _first_agent(self, init: Policy | None, network: Any) -> Agent:
        config, stage = self.config, self.stage
        (task,) = stage.tasks.sample(1, rng_for(self.seed, "first task"))
        if init is not None:
            return init.agent
        shape = PPOConfig(
            hidden_sizes=config.hidden_sizes,
            activation=config.activation,
            normalize_observations=config.normalize_observations,
            shared_trunk=config.baseline == "linear",  # Which leaves the critic one unused row.
        )
        spaces = stage.observations.space, stage.actions.space
        spec = AgentSpec.of(
            *spaces, shape, masked=stage.has_masks(task), custom_network=network is not None
        )
        rng = rng_for(self.seed, "weights")
        return create_agent(spec, rng, log_std=config.initial_log_std, network=network)

    def _start_workers(
        self, family: TaskDistribution, network: Any, ray_cpus: int | None
    ) -> Iterator[Worker]:
        config, name = self.config, f"A worker of {self.stage.label}"
        count = config.workers or ray_cpus or min(available_cores(), MAX_LOCAL_WORKERS)
        count = min(count, config.tasks)
        if ray_cpus is not None:
            job = self._worker_job(family, network)
            yield from (RayWorker(name, job) for _ in range(count))
            return
        yield InlineWorker(self._runner)
        if self.stage.backend == "compiled":  # It holds no state, so threads can share it.
            yield from (ThreadWorker(self._runner) for _ in range(count - 1))
        elif count > 1:
            try:
                job = self._worker_job(family, network)
            except InputError:
                if config.workers:
                    raise
                return
            yield from (ProcessWorker(name, job) for _ in range(count - 1))

    def _worker_job(self, family: TaskDistribution, network: Any) -> WorkerJob:
        if not getattr(self.stage.tasks, "copyable", True):
            raise InputError(
                f"{family.label} is a live environment, which cannot move to a worker. Give its "
                "id or a factory, or try workers=1."
            )
        network = importable_name(network) if isinstance(network, str) else network
        policy = Policy(self._first).to_checkpoint()
        build = partial(Runner.build, family, policy, network, self.config)
        names = family.env_factory.name, network
        return WorkerJob.of(build, names, label=family.label, instead="workers=1")

    def _assign(self, purpose: str, number: int, count: int) -> list[Assignment]:
        tasks = self.stage.tasks.sample(count, rng_for(self.seed, f"{purpose} tasks", number))
        return [Assignment(task, (self.seed, purpose, number, i)) for i, task in enumerate(tasks)]

    def _prime(self, state: State) -> State:
        """Give empty normalisers a first look, or they would change beyond recognition."""
        start = state.start
        needed = [
            start.scales.observation,
            self.config.baseline == "critic" and start.scales.returns,
        ]
        if not any(moments and not moments.count for moments in needed):
            return state
        still = start._replace(rates=np.zeros_like(start.rates))
        outcomes = self.scheduler.play(still, self._assign("priming", 0, 2), keep=False)
        start = start._replace(scales=_pooled(start.scales, outcomes))
        return state._replace(start=start, steps=sum(outcome.steps for outcome in outcomes))

    def _learned(self, start: Start) -> np.ndarray:
        return np.concatenate(start[:2] if self.config.meta_sgd else start[:1])

    def _with_learned(self, start: Start, learned: np.ndarray) -> Start:
        weights, rates = np.split(learned, [len(start.weights)])
        weights = np.maximum(weights, self._objective.floor)
        return Start(weights, rates if self.config.meta_sgd else start.rates, start.scales)

    def _next_kl_weight(self, weight: float, kl: float) -> float:
        target = self.config.target_kl
        if target is None or target / 1.5 <= kl <= 1.5 * target:
            return weight
        return float(np.clip(weight * (2 if kl > target else 0.5), *KL_WEIGHT_RANGE))

    def _check_finite(self, row: Metrics, start: Start) -> None:
        largest = np.max([np.abs(x).max() for x in jax.tree.leaves(start)])
        for name, value in (row | {"a weight or a normaliser": largest}).items():
            if not math.isfinite(value):
                raise NonFiniteError(
                    f"{self.stage.label}, iteration {row['iteration']}: {name} is {value}. Try a "
                    "lower inner_learning_rate, and check that observations are not enormous."
                )


def _pooled(scales: Scales, outcomes: list[Outcome]) -> Scales:
    seen, returns = scales
    for outcome in outcomes:
        seen = seen and seen.merge(outcome.scales.observation)  # type: ignore[arg-type]
        returns = returns.merge(outcome.scales.returns)
    return Scales(seen, returns)


def _returns(prefix: str, outcomes: list[Outcome]) -> Metrics:
    """The mean return after each number of inner steps; the last also as plain `return`."""
    means = np.mean([outcome.returns for outcome in outcomes], axis=0).tolist()
    return {f"{prefix}return_{k}": mean for k, mean in enumerate(means)} | {
        f"{prefix}return": means[-1]
    }
