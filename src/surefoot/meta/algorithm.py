"""MAML-PPO's outer loop, as steps over an explicit state."""

import math
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
import optax

from surefoot.base.errors import NonFiniteError
from surefoot.base.seeds import rng_for
from surefoot.core.compiler import compiled
from surefoot.core.optimizers import OptimizerSpec, UserOptimizer
from surefoot.core.schedules import schedule_fraction
from surefoot.core.trees import from_arrays, to_arrays
from surefoot.envs.episodes import mean_entries
from surefoot.meta.config import MetaConfig
from surefoot.meta.inner_loop import InnerLoop
from surefoot.meta.maml import LossMetrics, LossWeights
from surefoot.meta.params import MetaParams, Normalizers, Vector
from surefoot.meta.sampler import TaskSampler
from surefoot.meta.scheduler import TaskScheduler
from surefoot.meta.task_worker import TaskResult, TaskSpec, TaskWorker
from surefoot.ppo.agent import Agent
from surefoot.ppo.policy import Policy
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.metrics import Metrics
from surefoot.workers.pool import WorkerPool
from surefoot.workers.threads import InlineWorker

KL_WEIGHT_RANGE = (1e-8, 1e3)


class State(NamedTuple):
    """A run between two iterations. Every random number derives from the seed and `iteration`."""

    params: MetaParams
    optimizer: optax.OptState
    kl_weight: float
    step_kl: list[float]
    iteration: int
    steps: int


class MetaTrainer:
    """Holds what does not change over a run: the tasks, the workers and the compiled code."""

    def __init__(
        self,
        sampler: TaskSampler,
        agent: Agent,
        config: MetaConfig,
        seed: int,
        optimizer: UserOptimizer | None = None,
    ) -> None:
        self.sampler, self.config, self.seed = sampler, config, seed
        self._optimizer = OptimizerSpec.of(
            config.learning_rate, config.max_gradient_norm, user=optimizer
        )
        self._worker = TaskWorker(sampler, agent, config)
        self._loss, self.devices = self._worker.learner.loss, self._worker.devices

    @cached_property
    def scheduler(self) -> TaskScheduler:
        return TaskScheduler(WorkerPool([InlineWorker(self._worker)]))

    def start_from(self, agent: Agent) -> State:
        weights = self._loss.flattener.flatten(agent)
        rates = np.full_like(weights, self.config.inner_learning_rate)
        params = MetaParams(weights, rates, Normalizers(agent.moments, agent.return_moments))
        with self.devices.use():
            optimizer = self._optimizer.init(self._learned(params))
        return State(params, optimizer, self.config.kl_weight, step_kl=[], iteration=0, steps=0)

    def step(self, state: State, progress: float) -> tuple[State, Metrics]:
        """One iteration. `progress` is the fraction of the run that came before it."""
        config = self.config
        if not state.steps:
            state = self._warm_up_normalizers(state)
        params, optimizer = state.params, state.optimizer
        tasks = self._sample_tasks("training", state.iteration, config.tasks)
        results = self.scheduler.rollout(params, tasks, keep=True)

        entropy_weight = config.entropy_weight * config.entropy_decay**state.iteration
        loss_weights = LossWeights(entropy_weight, state.kl_weight)
        lr_scale, epochs = (
            np.float32(schedule_fraction(config.learning_rate_schedule, progress)),
            [],
        )
        for _ in range(config.epochs):
            gradient, metrics = np.split(
                self.scheduler.gradient(params, loss_weights), [-len(LossMetrics._fields)]
            )
            epochs.append([*metrics, np.linalg.norm(gradient)])
            learned = self._learned(params)
            with self.devices.use():
                change, optimizer = _update(
                    self._optimizer, gradient.astype(np.float32), optimizer, learned
                )
            change = lr_scale * np.asarray(change)
            change[len(params.weights) :] *= config.meta_sgd_speed
            params = self._with_learned(params, learned + change)

        measured = dict(zip((*LossMetrics._fields, "gradient_norm"), epochs[-1], strict=True))
        if config.baseline != "critic":
            del measured["value_loss"]
        new = State(
            params._replace(normalizers=_merged(params.normalizers, results)),
            optimizer,
            self._next_kl_weight(state.kl_weight, float(measured["inner_batch_kl"])),
            np.mean([result.step_kl for result in results], axis=0).tolist(),
            state.iteration + 1,
            state.steps + sum(result.steps for result in results),
        )
        row = {"step": new.steps, "iteration": new.iteration} | _returns("", results)
        row |= {name: float(value) for name, value in measured.items()}
        if new.step_kl:
            row["step_kl"] = new.step_kl[0]
        self._check_finite(row, new.params)
        rate = float(lr_scale) * config.learning_rate
        return new, row | {
            "learning_rate": rate,
            "entropy_weight": entropy_weight,
            "kl_weight": state.kl_weight,
        }

    def evaluate(self, state: State) -> Metrics:
        """The inner steps on held-out tasks, the same ones each time."""
        tasks = self._sample_tasks("validation", 0, self.config.eval_tasks)
        return _returns("eval_", self.scheduler.rollout(state.params, tasks, keep=False))

    def model(self, state: State) -> Policy:
        rates = state.params.rates if self.config.meta_sgd else None
        agent = self._worker.learner.agent(state.params)
        return InnerLoop(self.config, rates, state.step_kl).attach(agent)

    def save(self, state: State) -> Checkpoint:
        counters = {"kl_weight": state.kl_weight, "iteration": state.iteration}
        training = Checkpoint(to_arrays(state.optimizer, "optimizer"), counters)
        return self.model(state).to_checkpoint() | training

    def restore_with(self, policy: Policy, saved: Checkpoint) -> State:
        """The state in `saved`, given the policy that it holds."""
        fresh, inner_loop = self.start_from(policy.agent), InnerLoop.of(policy)
        rates = fresh.params.rates if inner_loop.rates is None else inner_loop.rates
        return State(
            params=fresh.params._replace(rates=rates),
            optimizer=from_arrays(fresh.optimizer, saved.arrays, "optimizer"),
            kl_weight=saved.metadata["kl_weight"],
            step_kl=inner_loop.step_kl,
            iteration=saved.metadata["iteration"],
            steps=saved.metadata["steps"],
        )

    def _sample_tasks(self, purpose: str, number: int, count: int) -> list[TaskSpec]:
        with self.devices.use():
            rng = rng_for(self.seed, f"{purpose} tasks", number)
            tasks = self.sampler.sample_tasks(count, rng, held_out=purpose == "validation")
        return [TaskSpec(task, self.seed, purpose, number, i) for i, task in enumerate(tasks)]

    def _warm_up_normalizers(self, state: State) -> State:
        """Fill empty normalisers first, or they would change beyond recognition after a step."""
        params = state.params
        needed = [params.normalizers.observation]
        if self.config.baseline == "critic":
            needed.append(params.normalizers.returns)
        if all(moments is None or moments.count for moments in needed):
            return state
        frozen = params._replace(rates=np.zeros_like(params.rates))
        results = self.scheduler.rollout(frozen, self._sample_tasks("priming", 0, 2), keep=False)
        params = params._replace(normalizers=_merged(params.normalizers, results))
        return state._replace(params=params, steps=sum(result.steps for result in results))

    def _learned(self, params: MetaParams) -> np.ndarray:
        return np.concatenate(
            [params.weights, params.rates] if self.config.meta_sgd else [params.weights]
        )

    def _with_learned(self, params: MetaParams, learned: np.ndarray) -> MetaParams:
        weights, rates = np.split(learned, [len(params.weights)])
        weights = np.maximum(weights, self._loss.floor)
        return MetaParams(
            weights, rates if self.config.meta_sgd else params.rates, params.normalizers
        )

    def _next_kl_weight(self, weight: float, kl: float) -> float:
        target = self.config.target_kl
        if target is None or target / 1.5 <= kl <= 1.5 * target:
            return weight
        return float(np.clip(weight * (2 if kl > target else 0.5), *KL_WEIGHT_RANGE))

    def _check_finite(self, row: Metrics, params: MetaParams) -> None:
        largest = np.max([np.abs(x).max() for x in jax.tree.leaves(params)])
        for name, value in (row | {"a weight or a normaliser": largest}).items():
            if not math.isfinite(value):
                raise NonFiniteError(
                    f"{self.sampler.label}, iteration {row['iteration']}: {name} is {value}. Try a "
                    "lower inner_learning_rate, and check that observations are not enormous."
                )


@compiled
def _update(
    optimizer: OptimizerSpec, gradient: Vector, state: optax.OptState, learned: Vector
) -> tuple[Vector, optax.OptState]:
    return optimizer.build().update(gradient, state, learned)


def _merged(normalizers: Normalizers, results: list[TaskResult]) -> Normalizers:
    observations, returns = normalizers
    for result in results:
        if observations is not None and result.normalizers.observation is not None:
            observations = observations.merge(result.normalizers.observation)
        returns = returns.merge(result.normalizers.returns)
    return Normalizers(observations, returns)


def _returns(prefix: str, results: list[TaskResult]) -> Metrics:
    """The mean return after each number of inner steps; the last also as plain `return`.

    Likewise any success rate. The entries of `info_keys` are those after the last step.
    """
    metrics: Metrics = {}
    for steps, mean in enumerate(np.mean([result.returns for result in results], axis=0).tolist()):
        last = {"return": mean} | mean_entries([result.infos[steps] for result in results])
        metrics |= {f"{k}_{steps}": last[k] for k in ("return", "success_rate") if k in last}
    return {f"{prefix}{name}": value for name, value in (metrics | last).items()}
