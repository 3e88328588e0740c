"""PPO as three steps, `init`, `collect` and `update`, for `train` and for loops of your own."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any, Self

import jax
import numpy as np

from surefoot.base.checks import require, whole_number
from surefoot.base.console import log_message
from surefoot.base.errors import InputError, NonFiniteError
from surefoot.base.seeds import rng_for
from surefoot.base.user_code import resolve
from surefoot.core.compiler import Compiler, find_device
from surefoot.core.optimizers import OptimizerSpec, UserOptimizer
from surefoot.core.schedules import schedule_fraction
from surefoot.core.statistics import RunningMeanStd
from surefoot.envs.compiled import CompiledEnv
from surefoot.envs.factory import EnvFactory, EnvLike
from surefoot.envs.make import make_training_env
from surefoot.envs.subproc_vec_env import WorkerConfig
from surefoot.envs.vec_env import VecEnv, VecEnvOptions
from surefoot.ppo.agent import NetworkLike, create_agent
from surefoot.ppo.agent_spec import SHAPE_SETTINGS, AgentSpec
from surefoot.ppo.batch import Batch
from surefoot.ppo.bonus_models import ModelLike
from surefoot.ppo.collect_compiled import CompiledCollector
from surefoot.ppo.collect_gymnasium import GymnasiumCollector
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.curiosity import Curiosity
from surefoot.ppo.loss import Dials
from surefoot.ppo.policy import Policy, initial_policy
from surefoot.ppo.presets import preset_or_defaults
from surefoot.ppo.state import State
from surefoot.ppo.update import Learner, Updater
from surefoot.runs.metrics import Metrics


class PPO:
    """Holds what does not change over a run: the environments, the config and the compiled code.

    The arguments are those of `surefoot.train`; `steps` is the length that schedules run over.
    Use it in a `with` block, or `close` it, to release the environments.
    """

    def __init__(
        self,
        env: EnvLike | EnvFactory,
        config: PPOConfig | None = None,
        *,
        steps: int | None = None,
        init: Policy | str | PathLike[str] | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        network: NetworkLike | None = None,
        optimizer: UserOptimizer | str | None = None,
        curiosity_model: ModelLike | None = None,
        notify: Callable[[str], None] = log_message,
    ) -> None:
        env_factory = EnvFactory.of(env, env_kwargs)
        preset = preset_or_defaults(env_factory.task)
        self.steps = preset.steps if steps is None else whole_number("steps", steps, least=1)
        if not isinstance(config, PPOConfig | None):
            raise InputError(f"config={config!r} must be a PPOConfig. Try PPOConfig(**settings).")
        self.config = config or PPOConfig(**preset.settings)
        self._label, self._notify, self._network = env_factory.label, notify, resolve(network)
        self._init = None if init is None else initial_policy(init, self._network)
        if self._init is not None:
            self._adopt_shape(self._init.agent.spec)
        curiosity_model = resolve(curiosity_model)
        self._adopt_curiosity(custom=curiosity_model is not None)
        optimizer_spec = OptimizerSpec(
            self.config.learning_rate,
            self.config.max_gradient_norm,
            self.config.critic_learning_rate,
            resolve(optimizer),
        )
        self._compiler = Compiler()
        self._collector = self._open(env_factory)
        try:
            self._adopt_count(keep_rollout_size=config is None)
            on_python = self.backend == "gymnasium" and not self._collector.observations.image_parts
            self._device = find_device(self.config.device, prefer_cpu=on_python)
        except BaseException:
            self.close()
            raise
        curiosity = None
        if self.config.curiosity:
            spaces = self._collector.observations, self._collector.actions
            curiosity = Curiosity(
                self.config, *spaces, optimizer_spec, self._compiler, curiosity_model
            )
        self._updater = Updater(self.config, optimizer_spec, curiosity, self._compiler)

    @property
    def backend(self) -> str:
        """Either "compiled" or "gymnasium"."""
        return self._collector.backend

    @property
    def pool(self) -> VecEnv | None:
        """The environments, unless they are compiled."""
        return getattr(self._collector, "pool", None)

    @property
    def compile_seconds(self) -> float:
        return self._compiler.seconds

    def init(self, seed: int = 0, *, steps: int = 0) -> State:
        """Reset the environments, and start from fresh weights or from the `init` policy's.

        `steps` is how many to count as taken already.
        """
        seed, collector = whole_number("seed", seed, least=0), self._collector
        with jax.default_device(self._device):
            cursor = collector.start(seed, steps)
            agent = self._first_agent(seed, masked=cursor.action_mask is not None)
            if agent.network.memory_size:
                self.config.check_sequences()
            learner = self._updater.start(agent, seed)
        cursor = cursor._replace(memory=agent.initial_carry(collector.size))
        return State(learner, cursor, seed, steps, updates=0)

    def collect(self, state: State) -> tuple[State, Batch]:
        """Play one rollout with the current policy."""
        rng = rng_for(state.seed, "actions", state.steps)
        with jax.default_device(self._device):
            cursor, batch = self._collector.collect(
                state.learner.agent, state.cursor, rng, self.config.rollout_steps, state.steps
            )
        steps = state.steps + int(np.count_nonzero(batch.valid))
        return state._replace(cursor=cursor, steps=steps), batch

    def update(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        """Learn from the rollout that `state` has just collected."""
        config, dials = self.config, self._dials(state)
        with jax.default_device(self._device):
            learner, measured = self._updater(
                state.learner, batch, Dials(*map(np.float32, dials)), state.seed, state.updates
            )
        metrics = {"step": state.steps, "update": state.updates + 1} | measured
        self._check_finite(metrics, learner)
        metrics |= {
            "learning_rate": config.learning_rate * dials.lr_scale,
            "entropy_weight": dials.entropy_weight,
        }
        return state._replace(learner=learner, updates=state.updates + 1), metrics

    def policy(self, state: State) -> Policy:
        return Policy(state.learner.agent)

    def close(self) -> None:
        self._collector.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, env_factory: EnvFactory) -> CompiledCollector | GymnasiumCollector:
        config = self.config
        options = VecEnvOptions(config.rescale_actions, config.action_masks)
        supervision = WorkerConfig(
            config.workers, config.step_timeout, config.worker_restarts, self._notify
        )
        opened = make_training_env(
            env_factory, config.num_envs, options, supervision, config.backend
        )
        if not isinstance(opened, CompiledEnv):
            return GymnasiumCollector(opened, env_factory.label)
        if env_factory.spec is not None and env_factory.spec.namespace != "surefoot":
            unused = ", which needs no workers" if config.workers else ""
            self._notify(
                f"Training on the compiled twin of {env_factory.label}{unused} "
                "(--backend gymnasium declines it)."
            )
        return CompiledCollector(
            opened, config.num_envs, options, env_factory.label, self._compiler
        )

    def _adopt_shape(self, spec: AgentSpec) -> None:
        saved = {name: getattr(spec, name) for name in SHAPE_SETTINGS}
        changes = {name: v for name, v in saved.items() if v != getattr(self.config, name)}
        if changes:
            listed = ", ".join(f"{name}={value!r}" for name, value in changes.items())
            self._notify(f"Keeping the shape of the initial policy: {listed}.")
            self.config = dataclasses.replace(self.config, **changes)

    def _adopt_curiosity(self, *, custom: bool) -> None:
        kind = self.config.curiosity
        if custom:
            require(
                kind in (None, "custom"), "curiosity", kind, "give way to curiosity_model", "custom"
            )
            self.config = dataclasses.replace(self.config, curiosity="custom")
        else:
            require(kind != "custom", "curiosity", kind, "come with a curiosity_model", "forward")

    def _adopt_count(self, *, keep_rollout_size: bool) -> None:
        """A live or vector environment has as many copies as it has."""
        config, count = self.config, self._collector.size
        if count == config.num_envs:
            return
        length = config.rollout_steps
        if keep_rollout_size:
            unit = config.minibatch_size // math.gcd(config.minibatch_size, count)
            length = unit * max(round(config.rollout_size / count / unit), 1)
        self._notify(f"{self._label} sets num_envs={count}; each takes {length} steps an update.")
        self.config = dataclasses.replace(config, num_envs=count, rollout_steps=length)

    def _first_agent(self, seed: int, *, masked: bool) -> Any:
        observations, actions = self._collector.observations, self._collector.actions
        source = self._init.agent if self._init else None
        custom = source.spec.custom_network if source else self._network is not None
        spec = AgentSpec.of(
            observations.space, actions.space, self.config, masked=masked, custom_network=custom
        )
        if source is not None:
            source.spec.check_fits(observations, actions, self._label)
            if self.config.rescale_actions and actions.space != source.spec.actions.space:
                self._notify(f"The initial policy's actions are stretched to fit {actions.space}.")
            scale = (
                source.return_moments if self.config.normalize_rewards else RunningMeanStd.empty()
            )
            return dataclasses.replace(source, return_moments=scale, spec=spec)
        rng, log_std = rng_for(seed, "weights"), self.config.initial_log_std
        return create_agent(spec, rng, log_std=log_std, network=self._network)

    def _dials(self, state: State) -> Dials:
        config = self.config
        progress = (state.steps - config.rollout_size) / self.steps  # When the rollout began.
        entropy_share = (
            schedule_fraction(config.entropy_schedule, progress)
            * config.entropy_decay**state.updates
        )
        return Dials(
            lr_scale=schedule_fraction(config.learning_rate_schedule, progress),
            clip=config.clip * schedule_fraction(config.clip_schedule, progress),
            entropy_weight=config.entropy_weight * entropy_share,
            curiosity_weight=config.curiosity_weight
            * schedule_fraction(config.curiosity_schedule, progress),
        )

    def _check_finite(self, metrics: Metrics, learner: Learner) -> None:
        """Bad weights show in the losses, which are measured again after the update."""
        moments = {"observation": learner.agent.moments, "return": learner.agent.return_moments}
        checked = {f"the {name} variance": m.variance.max() for name, m in moments.items() if m}
        checked |= {
            name: metrics[name]
            for name in ("curiosity_bonus", "policy_loss", "value_loss")
            if name in metrics
        } | metrics
        for name, value in checked.items():
            if value is not None and not math.isfinite(value):
                raise NonFiniteError(
                    f"{self._label}, step {metrics['step']}: {name} is {value}. Try a lower "
                    "learning_rate, and check that observations and rewards are not enormous."
                )
