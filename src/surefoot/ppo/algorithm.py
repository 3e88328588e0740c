"""PPO as three steps, `init`, `collect` and `update`, for `train` and for loops of your own."""

import contextlib
import dataclasses
import math
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from surefoot.base.checks import apply_settings, require, whole_number
from surefoot.base.compile_time import total_compile_seconds
from surefoot.base.console import Notify, log_message, warn
from surefoot.base.errors import InputError, NonFiniteError, explain_out_of_memory
from surefoot.base.paths import StrPath
from surefoot.base.seeds import rng_for
from surefoot.base.user_code import resolve
from surefoot.core.arrays import Array
from surefoot.core.compiler import compiled
from surefoot.core.devices import Devices
from surefoot.core.optimizers import OptimizerSpec, UserOptimizer
from surefoot.core.schedules import schedule_fraction
from surefoot.core.sgd import HostKey
from surefoot.core.statistics import RunningMeanStd
from surefoot.core.trees import ModuleLike
from surefoot.envs.compiled import CompiledEnv
from surefoot.envs.factory import EnvFactory, EnvLike
from surefoot.envs.make import make_env
from surefoot.envs.observations import MASK_KEY
from surefoot.envs.packages import STANDARD_WRAPPERS
from surefoot.envs.packed import pack_env
from surefoot.envs.subproc_vec_env import WorkerConfig
from surefoot.envs.vec_env import Stagger, VecEnv, VecEnvOptions, close_on_error
from surefoot.envs.wrappers import Wrappers
from surefoot.ppo import curiosity
from surefoot.ppo.agent import Agent, create_agent
from surefoot.ppo.agent_spec import IMAGE_SETTINGS, SHAPE_SETTINGS, AgentSpec
from surefoot.ppo.batch import Batch
from surefoot.ppo.compiled_rollout import CompiledCollector
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.curiosity import CuriosityHyperparameters
from surefoot.ppo.episode_stats import EpisodeStats
from surefoot.ppo.policy import Policy, initial_policy
from surefoot.ppo.presets import preset_or_defaults
from surefoot.ppo.rollout import GymnasiumCollector, RunnerState
from surefoot.ppo.update import Hyperparameters, Minibatches, TrainState, update
from surefoot.runs.metrics import Metrics
from surefoot.workers.ray import connect_to_ray

MAX_QUIET_PIXELS = 128 * 128
_VARIANCES = ("the observation variance", "the return variance")
_CURIOSITY_SETTINGS = [x for x in PPOConfig.names() if x.startswith(("curiosity_", "ensemble_"))]
_CAUSES = (*_VARIANCES, "curiosity_bonus", "policy_loss", "value_loss")
"""They are checked before their effects, so that an error names the first."""


class State(NamedTuple):
    """A run between two updates. Every random number derives from `seed` and the two counters."""

    learner: TrainState
    runner: RunnerState
    seed: int
    steps: int
    updates: int
    collected: Metrics | None = None
    """What the last rollout logs beyond its batch, until it has been learned from."""


class PPO:
    """Holds what does not change over a run: the environments and the config.

    The arguments are those of `surefoot.train`; `steps` is the length that schedules run over.
    A loop that gives none, or goes past it, has no "cooldown".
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
        wrappers: Wrappers | None = None,
        network: ModuleLike | str | None = None,
        optimizer: UserOptimizer | str | None = None,
        curiosity_model: ModuleLike | str | None = None,
        ray: str | None = None,
        notify: Notify = log_message,
        **settings: Any,
    ) -> None:
        factory = EnvFactory.of(env, env_kwargs, wrappers)
        preset = preset_or_defaults(factory.task)
        self.steps = preset.steps if steps is None else whole_number("steps", steps, least=1)
        self.config = apply_settings(
            PPOConfig, config, settings, where="PPO", preset=preset.settings
        )
        self._has_end = steps is not None
        self._label, self._notify = factory.label, notify
        self._compiled_before = total_compile_seconds()
        self._network, self._curiosity_model = resolve(network), resolve(curiosity_model)
        self.devices = Devices.find(self.config.device, self.config.devices)
        with Devices.host().use():
            self._init = None if init is None else initial_policy(init, self._network)
        if self._init is not None:
            self._resolve_shape(self._init.agent.spec)
        self._resolve_curiosity()
        self._optimizer, self._curiosity_optimizer = _optimizers(self.config, resolve(optimizer))
        self._resources = contextlib.ExitStack()
        with close_on_error([self]):
            self.workers = self._worker_config(ray)
            with self.devices.first.use():
                self.collector = self._open(factory)
            self._resources.callback(self.collector.close)
            self._resolve_hidden_sizes()
            self._resolve_num_envs(
                keep_rollout_size=config is None and "rollout_steps" not in settings
            )
            on_host = self.backend == "gymnasium" and not self.collector.observations.image_leaves
            self.devices = Devices.find(self.config.device, self.config.devices, prefer_cpu=on_host)

    @property
    def backend(self) -> str:
        """Either "compiled" or "gymnasium"."""
        return self.collector.backend

    @property
    def pool(self) -> VecEnv | None:
        """The environments, unless they are compiled."""
        return self.collector.envs if isinstance(self.collector, GymnasiumCollector) else None

    @property
    def compile_seconds(self) -> float:
        return total_compile_seconds() - self._compiled_before

    @explain_out_of_memory()
    def init(self, seed: int = 0, *, steps: int = 0) -> State:
        """Reset the environments, and start from fresh weights or from the `init` policy's.

        `steps` is how many to count as taken already.
        """
        seed, config = whole_number("seed", seed, least=0), self.config
        with self.devices.first.use():
            runner = self.collector.start(seed, steps)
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
        with self.devices.use():
            runner, batch, collected = self.collector.collect(
                state.learner.agent, state.runner, rng, self.config.rollout_steps, state.steps
            )
        steps = state.steps + int(np.count_nonzero(batch.valid))
        return state._replace(runner=runner, steps=steps, collected=collected), batch

    @explain_out_of_memory()
    def update(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        """Learn from the rollout that `state` has just collected."""
        hyperparameters = self.hyperparameters(state.steps, state.updates)
        if hyperparameters.lr_scale == 0:
            warn(
                f"The learning rate has decayed to 0 at steps={self.steps:,}, so nothing is "
                "learned. Pass a larger steps, or learning_rate_schedule='constant'."
            )
        key = HostKey(state.seed, state.updates)
        with self.devices.use():
            if self.backend == "compiled":
                learner, arrays = _update_as_in_a_block(state.learner, batch, hyperparameters, key)
            else:
                learner, arrays = update(state.learner, batch, hyperparameters, key)
        measured = {k: x.item() for k, x in (arrays | largest_variances(learner.agent)).items()}
        measured |= state.collected or {}
        state = state._replace(learner=learner, updates=state.updates + 1, collected=None)
        return state, self.checked_row(measured, state.steps, state.updates)

    def policy(self, state: State) -> Policy:
        return Policy(state.learner.agent)

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def hyperparameters(
        self, steps: int | np.ndarray, updates: int | np.ndarray
    ) -> Hyperparameters:
        """The config with its schedules applied, where the rollout that ended at `steps` began.

        Given arrays, those that change hold a value for each entry.
        """
        config, scheduled = self.config, partial(self._decayed, steps=steps)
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
        return Hyperparameters(
            optimizer=self._optimizer,
            lr_scale=scheduled(1.0, config.learning_rate_schedule),
            gamma=config.gamma,
            gae_lambda=config.gae_lambda if config.gae else 1.0,
            clip=scheduled(config.clip, config.clip_schedule),
            dual_clip=config.dual_clip,
            value_weight=config.value_weight,
            value_clip=config.value_clip,
            entropy_weight=self._entropy_weight(steps, updates),
            kl_weight=config.kl_weight,
            target_kl=config.target_kl,
            min_log_std=config.min_log_std,
            max_log_std=config.max_log_std,
            reward_scale=config.extrinsic_weight,
            curiosity=curiosity,
            epochs=config.epochs,
            minibatch_size=config.minibatch_size,
            sequence_length=config.sequence_length,
            normalize_rewards=config.normalize_rewards,
            normalize_advantages=config.normalize_advantages,
            value_target=config.value_target,
        )

    def checked_row(self, measured: Mapping[str, float], steps: int, updates: int) -> Metrics:
        """An update's row of metrics, from what it `measured` and its `largest_variances`."""
        row: Metrics = {"step": steps, "update": updates, **measured}
        if not row["episodes"]:
            row |= {"episode_return": None, "episode_length": None}
        # Bad weights show in the losses, which are measured again after the update.
        for name in (*_CAUSES, *row):
            if (value := row.get(name)) is not None and not math.isfinite(value):
                raise NonFiniteError(
                    f"{self._label}, step {steps}: {name} is {value}. Try a lower "
                    "learning_rate, and check that observations and rewards are not enormous."
                )
        config = self.config
        return {name: value for name, value in row.items() if name not in _VARIANCES} | {
            "learning_rate": self._decayed(
                config.learning_rate, config.learning_rate_schedule, steps
            ),
            "entropy_weight": self._entropy_weight(steps, updates - 1),
        }

    def _decayed(self, value: Any, schedule: str, steps: int | np.ndarray) -> Any:
        progress = (steps - self.config.rollout_size) / self.steps
        if schedule == "cooldown":  # It is the default, so it must never bring learning to a halt.
            progress = progress * (self._has_end & (progress < 1))
        return value * schedule_fraction(schedule, progress)

    def _entropy_weight(self, steps: int | np.ndarray, updates: int | np.ndarray) -> Any:
        weight = self.config.entropy_weight * self.config.entropy_decay**updates
        return self._decayed(weight, self.config.entropy_schedule, steps)

    def _worker_config(self, ray: str | None) -> WorkerConfig:
        config, count = self.config, self.config.workers
        if ray is not None:
            require(count != 0, "workers", count, "be at least 1 on a Ray cluster", None)
            cpus = self._resources.enter_context(connect_to_ray(ray))
            count = count or min(max(cpus, 1), config.num_envs)
        limits = config.step_timeout, config.worker_restarts
        return WorkerConfig(count, *limits, self._notify, ray is not None, self.steps)

    def _open(self, factory: EnvFactory) -> CompiledCollector | GymnasiumCollector:
        config = self.config
        stagger = Stagger(config.num_envs, config.rollout_steps) if config.stagger_resets else None
        options = VecEnvOptions(config.rescale_actions, config.action_masks, stagger)
        env = make_env(factory, range(config.num_envs), options, self.workers, config.backend)
        if not isinstance(env, CompiledEnv):
            for wrapper in filter(factory.wrappers.__contains__, STANDARD_WRAPPERS):
                self._notify(STANDARD_WRAPPERS[wrapper])
            return GymnasiumCollector(env, factory.label, config.info_keys)
        if self.workers.on_ray:
            raise InputError(
                f"ray puts a Python simulator's copies or a sweep's runs on a cluster, and "
                f"{factory.label} is compiled. Try several seeds, or backend='gymnasium'."
            )
        if factory.has_jax_port:
            unused = ", which needs no workers" if config.workers else ""
            self._notify(
                f"Training on the JAX implementation of {factory.label}{unused} "
                "(--backend gymnasium uses the original)."
            )
        elif config.workers:
            self._notify(f"{factory.label} is compiled, so it needs no workers.")
        packed = pack_env(env, options, factory)
        return CompiledCollector(packed, config.num_envs, factory.label, config.info_keys)

    def _resolve_shape(self, spec: AgentSpec) -> None:
        unused = () if spec.observations.image_leaves else IMAGE_SETTINGS
        saved = {name: getattr(spec, name) for name in SHAPE_SETTINGS if name not in unused}
        changes = {name: v for name, v in saved.items() if v != getattr(self.config, name)}
        if changes:
            listed = ", ".join(f"{name}={value!r}" for name, value in changes.items())
            self._notify(f"Keeping the shape of the initial policy: {listed}.")
            self.config = dataclasses.replace(self.config, **changes)

    def _resolve_hidden_sizes(self) -> None:
        """A preset for images has none, which would leave a linear policy where there is no CNN."""
        if not (self.config.hidden_sizes or self.collector.observations.image_leaves):
            sizes = PPOConfig.hidden_sizes
            self._notify(f"There is no image for a CNN to read, so hidden_sizes={sizes}.")
            self.config = dataclasses.replace(self.config, hidden_sizes=sizes)

    def _resolve_curiosity(self) -> None:
        kind = self.config.curiosity
        if self._curiosity_model is None:
            require(kind != "custom", "curiosity", kind, "come with a curiosity_model", "forward")
        else:
            rule = "be None or 'custom' when curiosity_model is given"
            require(kind in (None, "custom"), "curiosity", kind, rule, "custom")
            self.config = dataclasses.replace(self.config, curiosity="custom")

    def _resolve_num_envs(self, *, keep_rollout_size: bool) -> None:
        """An environment instance, single or vector, has as many copies as it has."""
        config, count = self.config, self.collector.size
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
        observations, actions = self.collector.observations, self.collector.actions
        source = self._init.agent if self._init else None
        custom = source.spec.custom_network if source else self._network is not None
        spec = AgentSpec.of(
            observations.space, actions.space, config, masked=masked, custom_network=custom
        )
        _warn_of_unused_input(spec, config, self._label)
        if source is None:
            rng = rng_for(seed, "weights")
            return create_agent(spec, rng, log_std=config.initial_log_std, network=self._network)
        source.spec.check_fits(observations, actions, self._label)
        if config.rescale_actions and actions.space != source.spec.actions.space:
            self._notify(f"The initial policy's actions are stretched to fit {actions.space}.")
        if spec.mask_in_observation and not source.spec.mask_in_observation:
            warn(
                f"This policy learned without obeying observation[{MASK_KEY!r}], so its actions "
                "are not masked now either."
            )
            spec = dataclasses.replace(spec, mask_in_observation=False)
        moments = source.return_moments if config.normalize_rewards else RunningMeanStd.empty()
        return dataclasses.replace(source, return_moments=moments, spec=spec)


def _warn_of_unused_input(spec: AgentSpec, config: PPOConfig, label: str) -> None:
    layout = spec.observations
    has_key = any(path[-1:] == (MASK_KEY,) for path, _ in layout.parts)
    if has_key and config.action_masks and not (spec.mask_in_observation or spec.masked):
        warn(
            f"observation[{MASK_KEY!r}] of {label} is not obeyed as a mask, as it does not hold "
            f"{spec.actions.options} flags, one for each option of each discrete choice."
        )
    if config.cnn != "small" and (spec.custom_network or not layout.image_leaves):
        reason = (
            "with a network of your own"
            if spec.custom_network
            else f"as {label} gives no image of uint8"
        )
        warn(f"cnn={config.cnn!r} has no effect, {reason}.")
    inactive = [] if config.curiosity else _CURIOSITY_SETTINGS
    if changed := [name for name in inactive if getattr(config, name) != getattr(PPOConfig, name)]:
        warn(f"{changed[0]} has no effect without curiosity.")
    if config.lstm_size != PPOConfig.lstm_size and not config.recurrent:
        warn("lstm_size has no effect without recurrent=True.")
    for height, width, _ in layout.image_shapes:
        if height * width > MAX_QUIET_PIXELS:
            warn(
                f"{label} gives frames of {height} x {width} pixels, which are slow to learn from. "
                "Shrink them, as with the wrapper gymnasium.wrappers:ResizeObservation((84, 84))."
            )


def _update_as_in_a_block(
    learner: TrainState, batch: Batch, hp: Hyperparameters, key: HostKey
) -> tuple[TrainState, dict[str, Array]]:
    """All of it compiled, so that a loop of the user's own rounds as `train` does."""
    minibatches = Minibatches.draw(key, batch.reward.shape, hp, batch.memory is not None)
    valid = None if np.all(batch.valid) else batch.valid
    return _compiled_update(learner, batch, valid, jax.tree.map(np.float32, hp), minibatches)


@compiled
def _compiled_update(
    learner: TrainState, batch: Batch, valid: Array | None, hp: Hyperparameters, key: Minibatches
) -> tuple[TrainState, dict[str, Array]]:
    batch = batch._replace(valid=jnp.ones_like(batch.valid) if valid is None else valid)
    learner, metrics = update(learner, batch, hp, key)
    return learner, OrderedDict(metrics)  # A plain one would come back sorted.


def largest_variances(agent: Agent) -> dict[str, Array]:
    moments = zip(_VARIANCES, (agent.moments, agent.return_moments), strict=True)
    return {name: each.variance.max() for name, each in moments if each is not None}


def _optimizers(
    config: PPOConfig, user: UserOptimizer | None
) -> tuple[OptimizerSpec, OptimizerSpec | None]:
    """The policy's, and the curiosity model's if it has its own."""
    norm, curiosity_rate = config.max_gradient_norm, config.curiosity_learning_rate
    policy = OptimizerSpec.of(config.learning_rate, norm, config.critic_learning_rate, user=user)
    if not config.curiosity or curiosity_rate is None:
        return policy, None
    return policy, OptimizerSpec.of(curiosity_rate, norm, user=user if callable(user) else None)
