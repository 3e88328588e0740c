"""Playing a fixed number of whole episodes on one task. A step quota would favour short ones."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import jax
import numpy as np

from surefoot.base.errors import InputError
from surefoot.core.compiler import Compiler
from surefoot.envs.actions import ActionLayout
from surefoot.envs.checks import StepChecker
from surefoot.envs.observations import ObservationLayout
from surefoot.envs.previous_step import add_previous_step, has_previous_step
from surefoot.envs.sync_vec_env import SyncVecEnv
from surefoot.envs.task_distribution import CompiledTasks, GymnasiumTasks, Task, TaskDistribution
from surefoot.envs.vec_env import VecEnvOptions
from surefoot.meta.config import MAX_HORIZON, MetaConfig
from surefoot.ppo.agent import Agent
from surefoot.ppo.agent_spec import AgentSpec, outline
from surefoot.ppo.batch import Batch
from surefoot.ppo.collect_compiled import CompiledCollector
from surefoot.ppo.numpy_inference import make_actor

MAX_COPIES = 20
"""Copies of a Python environment that play side by side; more episodes take more rounds."""
SHORTEST = 32


class Stage:
    """A family, opened. Batches have one episode a column, and are padded with zeros."""

    def __init__(
        self,
        family: TaskDistribution,
        config: MetaConfig,
        options: VecEnvOptions,
        compiler: Compiler,
    ) -> None:
        self.tasks, self.label = family.open(config.backend), family.label
        self._options, self._compiler, self._horizon = options, compiler, config.horizon
        self._wrap = add_previous_step if config.previous_step else lambda env: env
        self._env = self._wrap(self.tasks.env)
        self.observations = ObservationLayout(self._env.observation_space)
        self.actions = ActionLayout(self._env.action_space, rescale=options.rescale_actions)
        self._spaces = _spaces(self.tasks.env)
        self._limit = min(config.horizon or MAX_HORIZON, self.tasks.limit or MAX_HORIZON)
        self._collectors: dict[int, tuple[CompiledCollector, Any]] = {}

    @classmethod
    def for_policy(
        cls, family: TaskDistribution, config: MetaConfig, spec: AgentSpec, compiler: Compiler
    ) -> Self:
        """A stage that policies of this shape can play on."""
        config = replace(config, previous_step=has_previous_step(spec.observations.space))
        stage = cls(family, config, spec.vec_env_options, compiler)
        if stage.backend == "compiled" and stage.actions.space != spec.actions.space:
            # Only the Python loop translates actions from one set of bounds to another.
            stage = cls(
                family, replace(config, backend="gymnasium"), spec.vec_env_options, compiler
            )
        try:
            spec.check_fits(stage.observations, stage.actions, stage.label)
        except InputError:
            stage.close()
            raise
        return stage

    @property
    def backend(self) -> str:
        return "compiled" if isinstance(self.tasks, CompiledTasks) else "gymnasium"

    def play(self, agent: Agent, task: Task, episodes: int, rng: np.random.Generator) -> Batch:
        if isinstance(self.tasks, CompiledTasks):
            rounds = [self._scan(agent, self.tasks.params(task), episodes, rng)]
        else:
            envs = self._copies(self.tasks, task, min(episodes, MAX_COPIES))
            starts = range(0, episodes, len(envs))
            rounds = [self._step(agent, envs[: episodes - done], rng) for done in starts]
        return join_episodes([self._cut(batch) for batch in rounds], self._limit)

    def has_masks(self, task: Task) -> bool:
        if isinstance(self.tasks, CompiledTasks):
            return self._collector(1, self.tasks.params(task))[1].action_mask is not None
        pool = SyncVecEnv(self._copies(self.tasks, task, 1), self._options)
        return pool.reset(0).action_mask is not None

    def close(self) -> None:
        self.tasks.close()

    def _copies(self, tasks: GymnasiumTasks, task: Task, count: int) -> list[Any]:
        envs = tasks.at(task, count)
        (seen, done), (first_seen, first_done) = _spaces(envs[0]), self._spaces
        if outline(seen) != outline(first_seen) or done != first_done:
            raise InputError(
                f"{self.label} changes its spaces between tasks: from {first_seen} and "
                f"{first_done} to {seen} and {done} on the task {task!r:.200}. One policy needs "
                "the same spaces on every task; only the bounds of observations may differ."
            )
        return [self._wrap(env) for env in envs]

    def _collector(self, episodes: int, params: Any) -> tuple[CompiledCollector, Any]:
        if episodes not in self._collectors:
            made = CompiledCollector(self._env, episodes, self._options, self.label, self._compiler)
            self._collectors.setdefault(episodes, (made, made.start(0, 0, params)))
        return self._collectors[episodes]

    def _scan(self, agent: Agent, params: Any, episodes: int, rng: np.random.Generator) -> Batch:
        collector, cursor = self._collector(episodes, params)
        cursor = cursor._replace(memory=agent.initial_carry(episodes))
        length = self._limit if self._limit <= 256 else 128
        parts: list[Batch] = []
        playing = np.ones(episodes, bool)
        while playing.any() and len(parts) * length < self._limit:
            cursor, part = collector.collect(agent, cursor, rng, length, 0, params)
            earlier_ends = np.cumsum(part.ended, axis=0) - part.ended
            parts.append(part._replace(valid=playing & (earlier_ends == 0), memory=None))
            playing = playing & ~part.ended.any(axis=0)
        return jax.tree.map(lambda *x: np.concatenate(x)[: self._limit], *parts)

    def _step(self, agent: Agent, envs: Sequence[Any], rng: np.random.Generator) -> Batch:
        pool, actions = SyncVecEnv(envs, self._options), agent.spec.actions
        checker = StepChecker(self.label, self.observations, self.actions)
        actor, translate = make_actor(agent), self.actions.translator(actions)
        view, memory = pool.reset(int(rng.integers(2**31))), agent.initial_carry(pool.size)
        checker.check_view(view, 0)
        rows: list[tuple[Any, ...]] = []
        playing = np.ones(pool.size, bool)
        while np.count_nonzero(playing) and len(rows) < self._limit:
            action, memory = actor(*view, memory, actions.draw_noise(rng, (pool.size,)))
            step = pool.step(translate(action), playing)
            checker.check_step(step, len(rows) * pool.size)
            rows.append((*view, None, action, *step[1:-1]))
            view, playing = step.view, playing & ~(step.terminated | step.truncated)
        return Batch._make(None if c[0] is None else np.array(c) for c in zip(*rows, strict=True))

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
    """Side by side, with blank padding. There are few lengths, as each is compiled anew."""
    longest = max(int(batch.valid.sum(axis=0).max()) for batch in batches)
    length = max(SHORTEST, 1 << (longest - 1).bit_length())
    length = limit if limit and limit <= max(length, 128) else length

    def blanked(batch: Batch) -> Batch:
        if len(batch.valid) == length and batch.valid.all():
            return batch
        batch = lengthen(batch, length)
        valid = batch.valid
        batch = jax.tree.map(lambda x: np.where(valid.T, x.T, x.dtype.type(0)).T, batch)
        mask = None if batch.action_mask is None else batch.action_mask | ~valid[..., None]
        return batch._replace(action_mask=mask)

    return jax.tree.map(lambda *x: np.concatenate(x, axis=1), *map(blanked, batches))


def lengthen(tree: Any, length: int) -> Any:
    """Cut or pad every array of `tree` along time."""

    def fit(x: np.ndarray) -> np.ndarray:
        if len(x) >= length:
            return x[:length]
        return np.concatenate([x, np.zeros((length - len(x), *x.shape[1:]), x.dtype)])

    return jax.tree.map(fit, tree)


def _spaces(env: Any) -> tuple[Any, Any]:
    return env.observation_space, env.action_space
