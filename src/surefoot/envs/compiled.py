"""The protocol for environments written in JAX."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from gymnasium import Space


class Outcome(NamedTuple):
    """What one step of a compiled environment returns."""

    state: Any
    observation: Any
    reward: Any
    terminated: Any
    truncated: Any = False
    """For cuts of the environment's own; `max_episode_steps` is applied for it."""
    info: Mapping[str, Any] | None = None


class CompiledEnv(ABC):
    """One environment as two pure functions, which training batches and compiles.

    The state is any pytree of arrays that keeps its shapes. Data that the functions read, such as
    a task or a table, belongs in `params`: it is passed as an argument, not baked into the code.
    """

    observation_space: Space[Any]
    action_space: Space[Any]
    max_episode_steps: int | None = None
    params: Any = None
    generator: str = "threefry2x32"
    """The kind of the keys. "philox4x32" compiles a second sooner, but lacks a few samplers."""

    @abstractmethod
    def reset(self, key: Any, params: Any) -> tuple[Any, Any]:
        """The first state and observation of an episode."""

    @abstractmethod
    def step(self, key: Any, state: Any, action: Any, params: Any) -> Outcome:
        """Apply an action, which always lies in `action_space`. Do not reset when done."""

    def action_masks(self, state: Any, params: Any) -> Any:
        """Flags for the options that are allowed in `state`; None if all always are."""
        return None

    def task_params(self, task: Any) -> Any:
        """In a family, which also has `sample_tasks(count, rng)`: the `params` for one task."""
        return task
