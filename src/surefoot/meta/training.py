"""`meta_train`: MAML-PPO on a family of environments, as the training loop runs it."""

import dataclasses
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath
from surefoot.base.seeds import rng_for
from surefoot.base.text import format_number
from surefoot.base.user_code import UNNAMED, importable_name, resolve, resolve_override
from surefoot.core.devices import Devices
from surefoot.core.optimizers import UserOptimizer
from surefoot.core.trees import ModuleLike
from surefoot.envs.episodes import warn_of_missing_keys
from surefoot.envs.factory import EnvFactory, EnvLike
from surefoot.envs.previous_step import has_previous_step
from surefoot.envs.task_distribution import TaskDistribution
from surefoot.envs.unused_settings import warn_of_unused_settings
from surefoot.envs.vec_env import VecEnvOptions
from surefoot.envs.wrappers import Wrappers
from surefoot.meta.algorithm import MetaTrainer, State
from surefoot.meta.config import MetaConfig
from surefoot.meta.inner_loop import InnerLoop
from surefoot.meta.report import REPORT
from surefoot.meta.sampler import EnvSampler
from surefoot.meta.scheduler import TaskScheduler
from surefoot.meta.spec import MetaSpec
from surefoot.meta.task_worker import RemoteTaskWorker
from surefoot.ppo.agent import Agent, create_agent
from surefoot.ppo.agent_spec import AgentSpec
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.policy import Policy, initial_policy
from surefoot.ppo.spec import Kwargs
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
from surefoot.workers.pool import Worker, WorkerPool
from surefoot.workers.processes import ProcessWorker, cpu_jax_environment
from surefoot.workers.ray import RayWorker, connect_to_ray, count_gpu_workers
from surefoot.workers.remote import WorkerJob
from surefoot.workers.threads import InlineWorker, ThreadWorker, available_cores

MAX_LOCAL_WORKERS = 8


def meta_train(
    family: EnvLike,
    iterations: int | None = None,
    seed: int = 0,
    out: StrPath | None = None,
    config: MetaConfig | None = None,
    *,
    steps: int | None = None,
    vary: Mapping[str, tuple[float, float]] | None = None,
    env_kwargs: Kwargs | None = None,
    wrappers: Wrappers | None = None,
    init: Policy | StrPath | None = None,
    network: ModuleLike | str | None = None,
    optimizer: UserOptimizer | str | None = None,
    ray: str | None = None,
    callback: CallbackLike | None = None,
    progress: bool = True,
    **settings: Any,
) -> Policy:
    """Train a policy that `adapt` can fit to a new task of `family` in a few episodes.

    Args:
        family: A built-in family, such as "navigation"; an environment with `sample_tasks` and
            `set_task`, named in any way that `train` takes; or any environment, with `vary`.
        iterations: By default the preset's, or 200.
        seed: One seed gives one result on a CPU.
        out: A new or empty folder for the run. Without one, nothing is written.
        config: Taken whole. Without one, a built-in family gets its preset.
        steps: The length in environment steps, in place of `iterations`.
        vary: Ranges of the environment's keyword arguments or attributes, as `{"g": (5, 15)}`.
        env_kwargs: Keyword arguments for making the environment.
        wrappers: Gymnasium wrappers, as `train` takes them.
        init: A policy, or the path of one, whose weights and statistics to start from.
        network: Your own Equinox module, or a function `(inputs, outputs, key)` that builds one.
        optimizer: For the outer step: an Optax optimiser, or a function of the learning rate.
        ray: The address of a Ray cluster to work on, or "auto".
        callback: Called as `callback(metrics, policy)` after each iteration; True stops the run.
        progress: Whether to show progress and notices on stderr.
        settings: Any field of `MetaConfig`, such as `tasks`. They override `config`, or without
            one the preset.
    """
    spec, inputs = MetaSpec.of(
        TaskDistribution.of(family, env_kwargs, vary, wrappers),
        config,
        seed=seed,
        iterations=iterations,
        steps=steps,
        init=init,
        network=network,
        optimizer=optimizer,
        settings=settings,
    )
    return METHOD.start(spec, out, callback=callback, progress=progress, ray=ray, **inputs).value


class MetaTraining(MetaTrainer, Algorithm[State]):
    spec: MetaSpec
    sampler: EnvSampler

    def __init__(
        self,
        spec: MetaSpec,
        context: RunContext,
        *,
        env: EnvLike | EnvFactory | None = None,
        env_kwargs: Kwargs | None = None,
        wrappers: Wrappers | None = None,
        network: ModuleLike | str | None = None,
        optimizer: UserOptimizer | str | None = None,
        init: Policy | StrPath | None = None,
        ray: str | None = None,
    ) -> None:
        self._context, config, family = context, spec.config, spec.family(env, env_kwargs, wrappers)
        network = resolve_override(spec.network, network, "network")
        optimizer = resolve(resolve_override(spec.optimizer, optimizer, "optimizer"))
        self._wants_gpus = config.device == "gpu"
        if ray is not None and self._wants_gpus:  # The actors have them; this machine need not.
            config = dataclasses.replace(config, device="cpu")
        if context.saved is None:
            warn_of_unused_settings(family)
        with Devices.find(config.device).use():
            if context.saved is not None:
                init = Policy.from_checkpoint(context.saved, network)
                config = dataclasses.replace(config, backend=spec.backend)  # type: ignore[arg-type]
            sampler, self._initial = _open(family, config, spec.seed, init, network, context)
        if init is not None and context.saved is None:
            config = _with_shape_of(self._initial, config, context)
            spec = spec.replace(config=dataclasses.replace(config, device=spec.config.device))
        super().__init__(sampler, self._initial.agent, config, spec.seed, optimizer)
        self._start_workers = self._choose_workers(family, network, ray)

        if self._initial.agent.spec.custom_network and network is None:
            spec = spec.replace(network=UNNAMED)
        unit = "iterations" if spec.iterations else "steps"
        total = spec.iterations or spec.steps or 1
        interval = Interval(Fraction(total, 10), unit)
        if config.eval_every:
            interval = Interval(config.eval_every, "iterations")
        self.spec = spec.replace(backend=sampler.backend).resolving(
            device="gpu" if self._wants_gpus else self.devices.platform,
            horizon=config.horizon or sampler.tasks.limit,
            workers=len(self._start_workers),
            eval_every=config.eval_every or f"{format_number(total / 10)} {unit}",
        )
        self.plan = Plan(
            config=config,
            total=total,
            unit=unit,
            evaluation=interval if config.eval_tasks else None,
            displayed={"return_0": "return", "return": "adapted", "success_rate": "success"},
            on_accelerator=self.devices.is_accelerator,
            reason_to_avoid_workers=family.env_factory.reason_to_avoid_workers,
        )

    @cached_property
    def scheduler(self) -> TaskScheduler:
        """The workers start at the first step, so preparing a folder starts none."""
        pool = WorkerPool((start() for start in self._start_workers), notify=self._context.notify)
        return TaskScheduler(self._context.resources.enter_context(pool))

    def init(self, seed: int) -> State:
        state, rates = self.start_from(self._initial.agent), InnerLoop.of(self._initial).rates
        if self.config.meta_sgd and rates is not None:
            return state._replace(params=state.params._replace(rates=rates))
        return state

    def step(self, state: State, progress: float) -> tuple[State, Metrics]:
        state, metrics = super().step(state, progress)
        if state.iteration == 1:
            warn_of_missing_keys(metrics, self.config.info_keys)
        return state, metrics

    def restore(self, saved: Checkpoint) -> State:
        return self.restore_with(self._initial, saved)

    def counters(self, state: State) -> dict[str, int]:
        return {"steps": state.steps, "iterations": state.iteration}

    def score(self, state: State, evaluation: Metrics) -> float:
        return float(evaluation["eval_return"])

    def result(self, state: State, ending: Ending) -> RunResult[Policy]:
        last = ending.last_metrics
        summary = {
            "backend": self.spec.backend,
            "workers": len(self._start_workers),
            "eval_return": last.get("eval_return"),
            "eval_returns": [last[name] for name in last if name.startswith("eval_return_")],
        }
        if rates := [last[name] for name in last if name.startswith("eval_success_rate_")]:
            summary |= {"eval_success_rate": rates[-1], "eval_success_rates": rates}
        return RunResult(self.model(state), summary)

    def _choose_workers(
        self, family: TaskDistribution, network: ModuleLike | str | None, ray: str | None
    ) -> list[Callable[[], Worker]]:
        """For each worker, a function that starts it."""
        config, name = self.config, f"A worker of {family.label}"
        if ray is not None:
            job = self._worker_job(family, network)
            cpus = self._context.resources.enter_context(connect_to_ray(ray))
            room = count_gpu_workers() if self._wants_gpus else cpus or available_cores()
            start = partial(RayWorker, name, job, gpus=int(self._wants_gpus))
            return [start] * min(config.workers or room, config.tasks)
        inline = partial(InlineWorker, self._worker)
        cores = 1 if self.devices.is_accelerator else min(available_cores(), MAX_LOCAL_WORKERS)
        others = min(config.workers or cores, config.tasks) - 1
        if self.sampler.backend == "compiled" or not others:  # It holds no state, so threads do.
            return [inline, *[partial(ThreadWorker, self._worker)] * others]
        try:
            job = self._worker_job(family, network)
        except InputError:
            if config.workers:
                raise
            return [inline]
        variables = cpu_jax_environment()
        if self.devices.is_accelerator:  # Or each would reserve most of its memory.
            variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        return [inline, *[partial(ProcessWorker, name, job, environment=variables)] * others]

    def _worker_job(self, family: TaskDistribution, network: ModuleLike | str | None) -> WorkerJob:
        if not family.env_factory.makes_copies:
            raise InputError(
                f"{family.label} is an environment instance, which cannot move to a worker. Give "
                "its id or a factory, or try workers=1."
            )
        network = importable_name(network) if isinstance(network, str) else network
        policy = Policy(self._initial.agent).to_checkpoint()
        config = dataclasses.replace(self.config, device="gpu") if self._wants_gpus else self.config
        build = partial(RemoteTaskWorker, family, policy, network, config)
        names = family.env_factory.name, network
        return WorkerJob.of(build, names, label=family.label, instead="workers=1")


def _open(
    family: TaskDistribution,
    config: MetaConfig,
    seed: int,
    init: Policy | StrPath | None,
    network: ModuleLike | str | None,
    context: RunContext,
) -> tuple[EnvSampler, Policy]:
    """The family's sampler, and the policy to start from."""
    if init is None:
        options = VecEnvOptions(rescale_actions=True, action_masks=True)
        sampler = EnvSampler(family, config, options, context.resources)
        return sampler, Policy(_new_agent(sampler, config, seed, resolve(network)))
    policy = initial_policy(init, resolve(network))
    sampler = EnvSampler.for_policy(family, config, policy.agent.spec, context.resources)
    sampler.sample_tasks(1, rng_for(seed, "first task"))  # Refuse a bad family early.
    return sampler, policy


def _with_shape_of(policy: Policy, config: MetaConfig, context: RunContext) -> MetaConfig:
    spec, names = policy.agent.spec, ("hidden_sizes", "activation", "normalize_observations")
    saved = {name: getattr(spec, name) for name in names}
    saved["previous_step"] = has_previous_step(spec.observations.space)
    if changes := {name: x for name, x in saved.items() if x != getattr(config, name)}:
        listed = ", ".join(f"{name}={value!r}" for name, value in changes.items())
        context.notify(f"Keeping the shape of the initial policy: {listed}.")
    return dataclasses.replace(config, **changes)


def _new_agent(
    sampler: EnvSampler, config: MetaConfig, seed: int, network: ModuleLike | None
) -> Agent:
    (task,) = sampler.sample_tasks(1, rng_for(seed, "first task"))
    shape = PPOConfig(
        hidden_sizes=config.hidden_sizes,
        activation=config.activation,
        normalize_observations=config.normalize_observations,
        shared_trunk=config.baseline == "linear",  # Which leaves the critic one unused row.
    )
    spaces = sampler.observations.space, sampler.actions.space
    masked, custom = sampler.has_masks(task), network is not None
    spec = AgentSpec.of(*spaces, shape, masked=masked, custom_network=custom)
    rng = rng_for(seed, "weights")
    return create_agent(spec, rng, log_std=config.initial_log_std, network=network)


METHOD = Method(MetaTraining, REPORT, fills_cluster=True)
