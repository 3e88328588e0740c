"""Rolling out a fixed number of whole episodes on one task. A step quota favours short ones."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Protocol, Self

import gymnasium
import jax
import numpy as np

from surefoot.base.errors import InputError
from surefoot.core.arrays import PyTree
from surefoot.core.compiler import for_each
from surefoot.envs.actions import ActionLayout
from surefoot.envs.checks import StepChecker
from surefoot.envs.episodes import Entries
from surefoot.envs.observations import ObservationLayout
from surefoot.envs.packed import PackedEnv
from surefoot.envs.previous_step import add_previous_step, has_previous_step
from surefoot.envs.sync_vec_env import SyncVecEnv
from surefoot.envs.task_distribution import CompiledTasks, GymnasiumTasks, Task, TaskDistribution
from surefoot.envs.vec_env import VecEnvOptions
from surefoot.meta.config import MAX_HORIZON, MetaConfig
from surefoot.ppo.agent import Agent
from surefoot.ppo.agent_spec import AgentSpec, space_signature
from surefoot.ppo.batch import Batch, Row, batch_row
from surefoot.ppo.compiled_rollout import CompiledCollector, Draws, Infos, rollout
from surefoot.ppo.numpy_inference import make_actor

MAX_COPIES = 20
"""Copies of a Python environment that step side by side; more episodes take more rounds."""
SHORTEST = 32

Rollout = tuple[Agent, Task, np.random.Generator]
"""Who acts, on which task, with what random numbers."""
Episodes = tuple[Batch, list[Entries]]
"""With the numbers in each one's last `info`."""

_rollout_each = for_each(rollout)


class TaskSampler(Protocol):
    """Where meta-learning gets its tasks and their episodes."""

    label: str

    @property
    def backend(self) -> str:
        """Either "compiled" or "gymnasium"."""

    def sample_tasks(
        self, count: int, rng: np.random.Generator, held_out: bool = False
    ) -> list[Task]: ...

    def rollout_each(self, rows: Sequence[Rollout], episodes: int) -> list[Episodes]:
        """For each row, a batch with one episode a column, padded with zeros."""


class EnvSampler:
    """The `TaskSampler` of a family of environments. Closing `resources` closes them."""

    def __init__(
        self,
        family: TaskDistribution,
        config: MetaConfig,
        options: VecEnvOptions,
        resources: ExitStack,
    ) -> None:
        self.tasks, self.label = family.open(config.backend), family.label
        resources.callback(self.tasks.close)
        self._options, self._horizon = options, config.horizon
        self._wrap: Callable[[Any], Any] = (
            add_previous_step if config.previous_step else lambda env: env
        )
        self._env: Any = self._wrap(self.tasks.env)
        self.observations = ObservationLayout(self._env.observation_space)
        self.actions = ActionLayout(self._env.action_space, rescale=options.rescale_actions)
        self._spaces = _spaces(self.tasks.env)
        self._limit = min(config.horizon or MAX_HORIZON, self.tasks.limit or MAX_HORIZON)
        self._packed: PackedEnv | None = None

    @classmethod
    def for_policy(
        cls, family: TaskDistribution, config: MetaConfig, spec: AgentSpec, resources: ExitStack
    ) -> Self:
        """One whose spaces fit policies of this shape."""
        config = replace(config, previous_step=has_previous_step(spec.observations.space))
        sampler = cls(family, config, spec.vec_env_options, resources)
        if sampler.backend == "compiled" and sampler.actions.space != spec.actions.space:
            # Only the Python loop translates actions from one set of bounds to another.
            sampler = cls(
                family, replace(config, backend="gymnasium"), spec.vec_env_options, resources
            )
        spec.check_fits(sampler.observations, sampler.actions, sampler.label)
        return sampler

    @property
    def backend(self) -> str:
        return "compiled" if isinstance(self.tasks, CompiledTasks) else "gymnasium"

    def sample_tasks(
        self, count: int, rng: np.random.Generator, held_out: bool = False
    ) -> list[Task]:
        return self.tasks.sample(count, rng, held_out)

    def rollout_each(self, rows: Sequence[Rollout], episodes: int) -> list[Episodes]:
        """Several tasks of a compiled family are rolled out together, under `vmap`."""
        if isinstance(self.tasks, CompiledTasks):
            return [
                self._join([each]) for each in self._rollout_compiled(self.tasks, rows, episodes)
            ]
        joined = []
        for agent, task, rng in rows:
            envs = self._copies(self.tasks, task, min(episodes, MAX_COPIES))
            starts = range(0, episodes, len(envs))
            rounds = (self._rollout_gymnasium(agent, envs[: episodes - n], rng) for n in starts)
            joined.append(self._join(list(rounds)))
        return joined

    def has_masks(self, task: Task) -> bool:
        if isinstance(self.tasks, CompiledTasks):
            return self._pack(self.tasks.params(task)).shapes.action_mask is not None
        vec_env = SyncVecEnv(self._copies(self.tasks, task, 1), self._options)
        return vec_env.reset(0).action_mask is not None

    def _copies(
        self, tasks: GymnasiumTasks, task: Task, count: int
    ) -> list[gymnasium.Env[Any, Any]]:
        envs = tasks.at(task, count)
        (observations, actions), (first_observations, first_actions) = (
            _spaces(envs[0]),
            self._spaces,
        )
        if (
            space_signature(observations) != space_signature(first_observations)
            or actions != first_actions
        ):
            raise InputError(
                f"{self.label} changes its spaces between tasks: from {first_observations} and "
                f"{first_actions} to {observations} and {actions} on the task {task!r:.200}. One "
                "policy needs the same spaces on every task; only observations' bounds may differ."
            )
        return [self._wrap(env) for env in envs]

    def _pack(self, params: PyTree) -> PackedEnv:
        if self._packed is None:
            self._packed = PackedEnv(self._env, self._options, params, self.label)
        return self._packed

    def _rollout_compiled(
        self, tasks: CompiledTasks, rows: Sequence[Rollout], episodes: int
    ) -> list[Episodes]:
        agents, params = [row[0] for row in rows], [tasks.params(row[1]) for row in rows]
        collector = CompiledCollector(self._pack(params[0]), episodes, self.label)
        start = collector.start(0, 0)._replace(carry=agents[0].initial_carry(episodes))
        length = self._limit if self._limit <= 256 else 128
        runners, running = [start] * len(rows), np.ones((len(rows), episodes), bool)
        draws: dict[int, Draws] = {}
        parts: list[list[tuple[Batch, Infos]]] = [[] for _ in rows]
        for _ in range(0, self._limit, length):
            # A task whose episodes have all ended steps along with the others, on its old draws.
            if not (live := np.flatnonzero(running.any(axis=1)).tolist()):
                break
            draws |= {i: Draws.on_host(rows[i][2], self.actions, (length, episodes)) for i in live}
            arguments = list(zip(params, agents, runners, draws.values(), strict=True))
            results = _rollout_each(collector.env, arguments)
            for i in live:
                runners[i], part, infos = results[i]
                collector.check(part, 0)
                earlier_ends = np.cumsum(part.ended, axis=0) - part.ended
                part = part._replace(valid=running[i] & (earlier_ends == 0), memory=None)
                parts[i].append((part, infos))
                running[i] &= ~part.ended.any(axis=0)
        whole = (jax.tree.map(lambda *x: np.concatenate(x)[: self._limit], *own) for own in parts)
        return [(batch, _last_infos(batch, infos)) for batch, infos in whole]

    def _rollout_gymnasium(
        self, agent: Agent, envs: Sequence[gymnasium.Env[Any, Any]], rng: np.random.Generator
    ) -> Episodes:
        vec_env, actions = SyncVecEnv(envs, self._options), agent.spec.actions
        checker = StepChecker(self.label, self.observations, self.actions)
        actor, translate = make_actor(agent), self.actions.translator(actions)
        obs, carry = vec_env.reset(int(rng.integers(2**31))), agent.initial_carry(vec_env.size)
        checker.check_observation(obs, 0)
        rows: list[Row] = []
        running = np.ones(vec_env.size, bool)
        infos: dict[int, Entries] = {}
        while np.count_nonzero(running) and len(rows) < self._limit:
            action, carry = actor(*obs, carry, actions.draw_noise(rng, (vec_env.size,)))
            step = vec_env.step(translate(action), running, is_last=len(rows) + 1 == self._limit)
            checker.check_step(step, len(rows) * vec_env.size)
            rows.append(batch_row(obs.observation, obs.action_mask, None, action, step))
            obs, running = step.obs, running & ~(step.terminated | step.truncated)
            infos |= step.final_info
        return Batch.stack(rows), [infos[index] for index in range(vec_env.size)]

    def _join(self, rounds: Sequence[Episodes]) -> Episodes:
        batch = join_episodes([self._cut(batch) for batch, _ in rounds], self._limit)
        return batch, [info for _, infos in rounds for info in infos]

    def _cut(self, batch: Batch) -> Batch:
        """End the episodes that are still going."""
        if self._horizon is None and (batch.valid & ~batch.ended)[-1].any():
            raise InputError(
                f"An episode of {self.label} had not ended after {len(batch.valid):,} steps, and "
                "meta-learning needs whole ones. Give the environment a time limit, or set "
                "horizon, such as horizon=200."
            )
        truncated = np.array(batch.truncated)
        truncated[-1] = True
        return batch._replace(truncated=truncated)


def join_episodes(batches: Sequence[Batch], limit: int | None = None) -> Batch:
    """Side by side, padded with zeros. There are few lengths, as each is compiled anew."""
    longest = max(int(batch.valid.sum(axis=0).max()) for batch in batches)
    length = max(SHORTEST, 1 << (longest - 1).bit_length())
    length = limit if limit and limit <= max(length, 128) else length

    def zero_padded(batch: Batch) -> Batch:
        if len(batch.valid) == length and batch.valid.all():
            return batch
        batch = pad_time(batch, length)
        valid = batch.valid
        batch = jax.tree.map(lambda x: np.where(valid.T, x.T, x.dtype.type(0)).T, batch)
        mask = None if batch.action_mask is None else batch.action_mask | ~valid[..., None]
        return batch._replace(action_mask=mask)

    return jax.tree.map(lambda *x: np.concatenate(x, axis=1), *map(zero_padded, batches))


def pad_time(tree: PyTree, length: int) -> PyTree:
    """Cut or pad every array of `tree` along time."""

    def fit(x: np.ndarray) -> np.ndarray:
        if len(x) >= length:
            return x[:length]
        return np.concatenate([x, np.zeros((length - len(x), *x.shape[1:]), x.dtype)])

    return jax.tree.map(fit, tree)


def _last_infos(batch: Batch, infos: Infos) -> list[Entries]:
    lasts = enumerate(batch.valid.sum(axis=0) - 1)
    return [{key: float(x[time, episode]) for key, x in infos.items()} for episode, time in lasts]


def _spaces(env: Any) -> tuple[Any, Any]:
    return env.observation_space, env.action_space
