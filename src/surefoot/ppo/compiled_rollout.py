"""Collecting a rollout from a compiled environment, in one scan."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Integer

from surefoot.core.arrays import Array, PyTree, namespace
from surefoot.core.compiler import compiled, to_host
from surefoot.core.devices import on_shards, targets_accelerator
from surefoot.envs.actions import ActionLayout
from surefoot.envs.as_gymnasium import KEY_WORDS, draw_keys
from surefoot.envs.checks import StepChecker
from surefoot.envs.episodes import SUCCESS_KEYS
from surefoot.envs.packed import EnvState, PackedEnv
from surefoot.ppo.agent import Agent, act
from surefoot.ppo.batch import Batch
from surefoot.ppo.rollout import RunnerState
from surefoot.runs.metrics import Metrics

RESET_FRACTION = 1 / 16
"""Of the environments, at most so many are reset in one batch."""
SMALL_STATE_BYTES = 1024

Infos = dict[str, Float[Array, "time envs"]]
"""The numbers in each step's `info`."""


class Draws(NamedTuple):
    """The random numbers of one rollout."""

    noise: Float[Array, "*updates time envs noise"]
    reset_keys: Integer[Array, "*updates time envs words"]
    step_keys: Integer[Array, "*updates time envs words"]

    @classmethod
    def on_host(
        cls, rng: np.random.Generator, actions: ActionLayout, shape: tuple[int, int]
    ) -> Self:
        noise = actions.draw_noise(rng, shape)
        return cls(noise, *draw_keys(rng, (2, *shape)))

    @classmethod
    def on_device(cls, key: jax.Array, actions: ActionLayout, shape: tuple[int, int]) -> Self:
        normal_key, gumbel_key, bits_key = jax.random.split(key, 3)
        options = len(actions.counts) * actions.max_options
        normal = jax.random.normal(normal_key, (*shape, actions.continuous), jnp.float32)
        gumbel = jax.random.gumbel(gumbel_key, (*shape, options), jnp.float32)
        keys = jax.random.bits(bits_key, (2, *shape, KEY_WORDS), jnp.uint32)
        return cls(jnp.concatenate([normal, gumbel], axis=-1), *keys)


class CompiledCollector:
    backend = "compiled"

    def __init__(
        self, env: PackedEnv, size: int, label: str, info_keys: Sequence[str] = ()
    ) -> None:
        self.env, self.size, self._info_keys = env, size, info_keys
        self.observations, self.actions = env.observations, env.actions
        self.checker = StepChecker(label, self.observations, self.actions)

    def start(self, seed: int, steps: int) -> RunnerState:
        """Zeros that the first step resets, which saves compiling the reset on its own."""
        zeros = jax.tree.map(lambda x: np.zeros((self.size, *x.shape), x.dtype), self.env.shapes)
        observation, mask, env_state = zeros
        return RunnerState(observation, mask, None, env_state, done=np.ones(self.size, bool))

    def collect(
        self, agent: Agent, runner: RunnerState, rng: np.random.Generator, length: int, steps: int
    ) -> tuple[RunnerState, Batch, Metrics]:
        draws = Draws.on_host(rng, self.actions, (length, self.size))
        runner, batch, infos = to_host(rollout(self.env, self.env.env.params, agent, runner, draws))
        self.check(batch, steps)
        return runner, batch, self.info_metrics(summarize_infos(infos, batch))

    def info_metrics(self, summary: Mapping[str, Array | float]) -> Metrics:
        """The entries of `summarize_infos` that were asked for, if any episode ended."""
        wanted = ["success_rate", *(f"info/{key}" for key in self._info_keys)]
        values = {name: float(summary.get(name, math.nan)) for name in wanted}
        return {name: value for name, value in values.items() if math.isfinite(value)}

    def check(self, batch: Batch, steps: int) -> None:
        self.checker.check_rollout(
            batch.observation, batch.action_mask, batch.successor, batch.reward, steps
        )

    def close(self) -> None:
        """There is nothing to release."""


@compiled
def rollout(
    env: PackedEnv, params: PyTree, agent: Agent, runner: RunnerState, draws: Draws
) -> tuple[RunnerState, Batch, Infos]:
    """Under several devices, each steps its own share of the environments."""
    scan = on_shards(_scan, in_axes=(None, None, None, 0, 1), out_axes=(0, 1))
    runner, (columns, infos) = scan(env, params, agent, runner, draws)
    return runner, Batch._make([*columns, jnp.ones(draws.noise.shape[:2], bool)]), infos


@np.errstate(invalid="ignore")
def summarize_infos(infos: Infos, batch: Batch) -> dict[str, Array]:
    """Means over the last steps of episodes, as `info_metrics` names them; NaN if none ended."""
    xp, ended = namespace(batch.reward), batch.ended
    values = {f"info/{key}": x for key, x in infos.items()}
    if key := next((key for key in SUCCESS_KEYS if key in infos), None):
        values["success_rate"] = infos[key] != 0
    return {name: xp.where(ended, x, 0).sum() / ended.sum() for name, x in values.items()}


def _scan(
    env: PackedEnv, params: PyTree, agent: Agent, runner: RunnerState, draws: Draws
) -> tuple[RunnerState, tuple[tuple[Array | None, ...], Infos]]:
    """The new state, and the fields of a `Batch` without `valid`."""

    def step(runner: RunnerState, draws: PyTree) -> tuple[RunnerState, PyTree]:
        noise, reset_keys, step_keys = draws
        assert runner.done is not None
        before = EnvState(runner.observation, runner.action_mask, runner.env_state)
        observation, mask, state = _reset_done(env, params, before, runner.done, reset_keys)
        carry = None if runner.carry is None else where_rows(runner.done, 0.0, runner.carry)
        action, next_carry = act(agent, observation, mask, carry, noise)
        after, reward, terminated, truncated, info = jax.vmap(env.step, (0, 0, 0, None))(
            step_keys, state, action, params
        )
        row = observation, mask, carry, action, after.observation, reward, terminated, truncated
        done = terminated | truncated
        runner = RunnerState(after.observation, after.action_mask, next_carry, after.state, done)
        return runner, (row, info)

    return jax.lax.scan(step, runner, tuple(draws))


def _reset_done(
    env: PackedEnv, params: PyTree, envs: EnvState, done: Array, keys: Array
) -> EnvState:
    """Reset the environments that are `done`, a few at a time, and spend nothing on the others."""
    count = math.ceil(RESET_FRACTION * len(done))
    reset = jax.vmap(env.reset, (0, None))

    def reset_some(loop: tuple[EnvState, jax.Array]) -> tuple[EnvState, jax.Array]:
        envs, waiting = loop
        rows = jax.lax.top_k(waiting.astype(jnp.float32), count)[1]

        def put(old: jax.Array, new: jax.Array) -> jax.Array:
            return old.at[rows].set(where_rows(waiting[rows], new, old[rows]), unique_indices=True)

        return jax.tree.map(put, envs, reset(keys[rows], params)), waiting.at[rows].set(False)

    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(env.shapes))
    if size <= SMALL_STATE_BYTES and targets_accelerator():
        # It waits for the host at each turn of a loop, which costs more than these resets.
        return jax.tree.map(lambda new, old: where_rows(done, new, old), reset(keys, params), envs)
    return jax.lax.while_loop(lambda loop: loop[1].any(), reset_some, (envs, jnp.asarray(done)))[0]


def where_rows(rows: Array, new: Array | float, old: Array) -> jax.Array:
    return jnp.where(rows.reshape(-1, *[1] * (old.ndim - 1)), new, old)
