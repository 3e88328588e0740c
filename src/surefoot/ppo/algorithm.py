"""PPO as three steps, `init`, `collect` and `update`, for `train` and for loops of your own."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from surefoot.base.checks import require, whole_number
from surefoot.base.compile_time import total_compile_seconds
from surefoot.base.console import Notify, log_message
from surefoot.base.errors import InputError, NonFiniteError, explain_out_of_memory
from surefoot.base.paths import StrPath
from surefoot.base.seeds import rng_for
from surefoot.base.user_code import resolve
from surefoot.core.compiler import find_device
from surefoot.core.optimizers import OptimizerSpec, UserOptimizer
from surefoot.core.schedules import schedule_fraction
from surefoot.core.sgd import HostKey
from surefoot.core.statistics import RunningMeanStd
from surefoot.core.trees import ModuleLike
from surefoot.envs.compiled import CompiledEnv
from surefoot.envs.factory import EnvFactory, EnvLike
from surefoot.envs.make import make_training_env
from surefoot.envs.subproc_vec_env import WorkerConfig
from surefoot.envs.vec_env import VecEnv, VecEnvOptions, close_on_error
from surefoot.ppo import curiosity
from surefoot.ppo.agent import Agent, create_agent
from surefoot.ppo.agent_spec import SHAPE_SETTINGS, AgentSpec
from surefoot.ppo.batch import Batch
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.curiosity import CuriosityHyperparameters
from surefoot.ppo.episode_stats import EpisodeStats
from surefoot.ppo.policy import Policy, initial_policy
from surefoot.ppo.presets import preset_or_defaults
from surefoot.ppo.rollout import CompiledCollector, GymnasiumCollector, RunnerState
from surefoot.ppo.update import Hyperparameters, TrainState, update
from surefoot.runs.metrics import Metrics


class State(NamedTuple):
    """A run between two updates. Every random number derives from `seed` and the two counters."""

    learner: TrainState
    runner: RunnerState
    seed: int
    steps: int
    updates: int


class PPO:
    """Holds what does not change over a run: the environments and the config.

    The arguments are those of `surefoot.train`; `steps` is the length that schedules run over.
    Use it in a `with` block, or `close` it, to release the environments.
    """

    def __init__(
        self,
        env: EnvLike | EnvFactory,
        config: PPOConfig | None = None,
        *,
        steps: int | None = None,
        init: Policy | StrPath | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        network: ModuleLike | str | None = None,
        optimizer: UserOptimizer | str | None = None,
        curiosity_model: ModuleLike | str | None = None,
        notify: Notify = log_message,
    ) -> None:
        factory = EnvFactory.of(env, env_kwargs)
        preset = preset_or_defaults(factory.task)
        self.steps = preset.steps if steps is None else whole_number("steps", steps, least=1)
        if not isinstance(config, PPOConfig | None):
            raise InputError(f"config={config!r} must be a PPOConfig. Try PPOConfig(**settings).")
        self.config = config or PPOConfig(**preset.settings)
        self._label, self._notify = factory.label, notify
        self._compiled_before = total_compile_seconds()
        self._network, self._curiosity_model = resolve(network), resolve(curiosity_model)
        self._init = None if init is None else initial_policy(init, self._network)
        if self._init is not None:
            self._resolve_shape(self._init.agent.spec)
        self._resolve_curiosity()
        self._optimizer, self._curiosity_optimizer = _optimizers(self.config, resolve(optimizer))
        self._collector = self._open(factory)
        with close_on_error([self]):
            self._resolve_num_envs(keep_rollout_size=config is None)
            on_host = self.backend == "gymnasium" and not self._collector.observations.image_leaves
            self._device = find_device(self.config.device, prefer_cpu=on_host)

    @property
    def backend(self) -> str:
        """Either "compiled" or "gymnasium"."""
        return self._collector.backend

    @property
    def pool(self) -> VecEnv | None:
        """The environments, unless they are compiled."""
        return self._collector.envs if isinstance(self._collector, GymnasiumCollector) else None

    @property
    def compile_seconds(self) -> float:
        return total_compile_seconds() - self._compiled_before

    @explain_out_of_memory()
    def init(self, seed: int = 0, *, steps: int = 0) -> State:
        """Reset the environments, and start from fresh weights or from the `init` policy's.

        `steps` is how many to count as taken already.
        """
        seed, config = whole_number("seed", seed, least=0), self.config
        with jax.default_device(self._device):
            runner = self._collector.start(seed, steps)
            agent = self._initial_agent(seed, masked=runner.action_mask is not None)
            if agent.network.memory_size:
                config.check_sequences()
            curiosity_state = None
            if config.curiosity:
                rng = rng_for(seed, "curiosity weights")
                curiosity_state = curiosity.init(
                    config, agent.spec, self._curiosity_optimizer, self._curiosity_model, rng
                )
            episodes = EpisodeStats.empty(config.num_envs)
            learner = TrainState.create(agent, self._optimizer, episodes, curiosity_state)
        runner = runner._replace(carry=agent.initial_carry(config.num_envs))
        return State(learner, runner, seed, steps, updates=0)

    @explain_out_of_memory()
    def collect(self, state: State) -> tuple[State, Batch]:
        """Collect one rollout with the current policy, as NumPy arrays."""
        rng = rng_for(state.seed, "actions", state.steps)
        with jax.default_device(self._device):
            runner, batch = self._collector.collect(
                state.learner.agent, state.runner, rng, self.config.rollout_steps, state.steps
            )
        steps = state.steps + int(np.count_nonzero(batch.valid))
        return state._replace(runner=runner, steps=steps), batch

    @explain_out_of_memory()
    def update(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        """Learn from the rollout that `state` has just collected."""
        hyperparameters, key = self._hyperparameters(state), HostKey(state.seed, state.updates)
        with jax.default_device(self._device):
            learner, arrays = update(state.learner, batch, hyperparameters, key)
        metrics: Metrics = {"step": state.steps, "update": state.updates + 1}
        metrics |= {name: value.item() for name, value in arrays.items()}
        if not metrics["episodes"]:
            metrics |= {"episode_return": None, "episode_length": None}
        self._check_finite(metrics, learner.agent)
        metrics["learning_rate"] = self.config.learning_rate * hyperparameters.lr_scale
        metrics["entropy_weight"] = hyperparameters.entropy_weight
        return state._replace(learner=learner, updates=state.updates + 1), metrics

    def policy(self, state: State) -> Policy:
        return Policy(state.learner.agent)

    def close(self) -> None:
        self._collector.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _hyperparameters(self, state: State) -> Hyperparameters:
        """The config with its schedules applied, at the point where the rollout began."""
        config = self.config
        progress = (state.steps - config.rollout_size) / self.steps

        def scheduled(value: float, schedule: str) -> float:
            return value * schedule_fraction(schedule, progress)

        curiosity = None
        if config.curiosity:
            curiosity = CuriosityHyperparameters(
                weight=scheduled(config.curiosity_weight, config.curiosity_schedule),
                loss_weight=config.curiosity_loss_weight,
                optimizer=self._curiosity_optimizer,
                epochs=config.curiosity_epochs,
                minibatch_size=config.minibatch_size,
                target=config.curiosity_target,
            )
        entropy_weight = config.entropy_weight * config.entropy_decay**state.updates
        return Hyperparameters(
            optimizer=self._optimizer,
            lr_scale=scheduled(1.0, config.learning_rate_schedule),
            gamma=config.gamma,
            gae_lambda=config.gae_lambda if config.gae else 1.0,
            clip=scheduled(config.clip, config.clip_schedule),
            dual_clip=config.dual_clip,
            value_weight=config.value_weight,
            value_clip=config.value_clip,
            entropy_weight=scheduled(entropy_weight, config.entropy_schedule),
            kl_weight=config.kl_weight,
            target_kl=config.target_kl,
            reward_scale=config.extrinsic_weight,
            curiosity=curiosity,
            epochs=config.epochs,
            minibatch_size=config.minibatch_size,
            sequence_length=config.sequence_length,
            normalize_rewards=config.normalize_rewards,
            normalize_advantages=config.normalize_advantages,
            value_target=config.value_target,
        )

    def _open(self, factory: EnvFactory) -> CompiledCollector | GymnasiumCollector:
        config = self.config
        options = VecEnvOptions(config.rescale_actions, config.action_masks)
        workers = WorkerConfig(
            config.workers, config.step_timeout, config.worker_restarts, self._notify
        )
        env = make_training_env(factory, config.num_envs, options, workers, config.backend)
        if not isinstance(env, CompiledEnv):
            return GymnasiumCollector(env, factory.label)
        if factory.spec is not None and factory.spec.namespace != "surefoot":
            unused = ", which needs no workers" if config.workers else ""
            self._notify(
                f"Training on the JAX implementation of {factory.label}{unused} "
                "(--backend gymnasium uses the original)."
            )
        return CompiledCollector(env, config.num_envs, options, factory.label)

    def _resolve_shape(self, spec: AgentSpec) -> None:
        saved = {name: getattr(spec, name) for name in SHAPE_SETTINGS}
        changes = {name: v for name, v in saved.items() if v != getattr(self.config, name)}
        if changes:
            listed = ", ".join(f"{name}={value!r}" for name, value in changes.items())
            self._notify(f"Keeping the shape of the initial policy: {listed}.")
            self.config = dataclasses.replace(self.config, **changes)

    def _resolve_curiosity(self) -> None:
        kind = self.config.curiosity
        if self._curiosity_model is None:
            require(kind != "custom", "curiosity", kind, "come with a curiosity_model", "forward")
        else:
            rule = "give way to curiosity_model"
            require(kind in (None, "custom"), "curiosity", kind, rule, "custom")
            self.config = dataclasses.replace(self.config, curiosity="custom")

    def _resolve_num_envs(self, *, keep_rollout_size: bool) -> None:
        """An environment instance, single or vector, has as many copies as it has."""
        config, count = self.config, self._collector.size
        if count == config.num_envs:
            return
        length = config.rollout_steps
        if keep_rollout_size:
            unit = config.minibatch_size // math.gcd(config.minibatch_size, count)
            length = unit * max(round(config.rollout_size / count / unit), 1)
        self._notify(f"{self._label} sets num_envs={count}; each takes {length} steps an update.")
        self.config = dataclasses.replace(config, num_envs=count, rollout_steps=length)

    def _initial_agent(self, seed: int, *, masked: bool) -> Agent:
        config = self.config
        observations, actions = self._collector.observations, self._collector.actions
        source = self._init.agent if self._init else None
        custom = source.spec.custom_network if source else self._network is not None
        spec = AgentSpec.of(
            observations.space, actions.space, config, masked=masked, custom_network=custom
        )
        if source is None:
            rng = rng_for(seed, "weights")
            return create_agent(spec, rng, log_std=config.initial_log_std, network=self._network)
        source.spec.check_fits(observations, actions, self._label)
        if config.rescale_actions and actions.space != source.spec.actions.space:
            self._notify(f"The initial policy's actions are stretched to fit {actions.space}.")
        moments = source.return_moments if config.normalize_rewards else RunningMeanStd.empty()
        return dataclasses.replace(source, return_moments=moments, spec=spec)

    def _check_finite(self, metrics: Metrics, agent: Agent) -> None:
        """Bad weights show in the losses, which are measured again after the update."""
        # Causes come before their effects, so that the error names the first.
        moments = {"observation": agent.moments, "return": agent.return_moments}
        checked = {f"the {name} variance": m.variance.max() for name, m in moments.items() if m}
        causes = ("curiosity_bonus", "policy_loss", "value_loss")
        checked |= {name: metrics[name] for name in causes if name in metrics}
        for name, value in (checked | metrics).items():
            if value is not None and not math.isfinite(value):
                raise NonFiniteError(
                    f"{self._label}, step {metrics['step']}: {name} is {value}. Try a lower "
                    "learning_rate, and check that observations and rewards are not enormous."
                )


def _optimizers(
    config: PPOConfig, user: UserOptimizer | None
) -> tuple[OptimizerSpec, OptimizerSpec | None]:
    """The policy's, and the curiosity model's if it has its own."""
    norm, curiosity_rate = config.max_gradient_norm, config.curiosity_learning_rate
    policy = OptimizerSpec.of(config.learning_rate, norm, config.critic_learning_rate, user=user)
    if not config.curiosity or curiosity_rate is None:
        return policy, None
    return policy, OptimizerSpec.of(curiosity_rate, norm, user=user if callable(user) else None)
