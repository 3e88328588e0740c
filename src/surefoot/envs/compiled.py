"""The interface of environments written in JAX. This module itself imports no JAX."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from gymnasium import Space

if TYPE_CHECKING:
    import jax
    from jax.typing import ArrayLike

    from surefoot.core.arrays import PyTree


class Outcome(NamedTuple):
    """What one step of a compiled environment returns."""

    state: PyTree
    observation: PyTree
    reward: ArrayLike
    terminated: ArrayLike
    truncated: ArrayLike = False
    """Whether the environment cut the episode short. `max_episode_steps` applies in any case."""
    info: Mapping[str, PyTree] | None = None


class CompiledEnv(ABC):
    """One environment as two pure functions, which training batches and compiles.

    The state is any pytree of arrays that keeps its shapes. Data that the functions read, such as
    a task or a table, belongs in `params`: it is passed as an argument, not baked into the code.
    """

    observation_space: Space[Any]
    action_space: Space[Any]
    max_episode_steps: int | None = None
    params: PyTree = None
    generator: str = "threefry2x32"
    """The PRNG implementation of the keys. "philox4x32" compiles a second sooner than the default,
    but lacks a few samplers."""

    @abstractmethod
    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        """Return the first state and observation of an episode."""

    @abstractmethod
    def step(self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree) -> Outcome:
        """Apply an action, which always lies in `action_space`. Do not reset when done."""

    def action_masks(self, state: PyTree, params: PyTree) -> PyTree:
        """Return the action mask for `state`, or None if every action is always allowed."""
        return None

    def task_params(self, task: Any) -> PyTree:
        """Return the `params` for one of the tasks that `sample_tasks(count, rng)` draws."""
        return task
