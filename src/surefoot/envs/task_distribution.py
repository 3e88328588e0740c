"""Task distributions for meta-RL: sampling tasks, and setting environments to them.

The public interface calls a task distribution a family.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import random
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import gymnasium
import numpy as np

from surefoot.base.checks import finite_number, require
from surefoot.base.errors import InputError, did_you_mean
from surefoot.base.user_code import is_code_name, load_object
from surefoot.envs.attributes import Attribute, by_entry
from surefoot.envs.compiled import CompiledEnv
from surefoot.envs.factory import EnvFactory, EnvInstance, EnvLike, as_gymnasium
from surefoot.envs.registry import FAMILIES, find_jax_port
from surefoot.envs.spaces import GymEnv, PyTree
from surefoot.envs.vec_env import close_all
from surefoot.envs.wrappers import Wrappers, time_limit

Task = Any
"""Whatever the user's `sample_tasks` returns. None stands for the environment as it was made."""

T = TypeVar("T")
_HOW_TO_DEFINE_TASKS = (
    "A family has sample_tasks(count) and set_task(task). Or give ranges for its keyword "
    "arguments or attributes: vary={'g': (5, 15)} in Python, or --vary g=5,15."
)
_GLOBAL_RNG_LOCK = threading.RLock()


@dataclass(frozen=True)
class TaskDistribution:
    """How to make the environments of a task distribution, in this process or another."""

    env_factory: EnvFactory
    vary: dict[str, tuple[float, float]]
    """Ranges of keyword arguments or attributes. If there are any, they define the tasks."""

    @classmethod
    def of(
        cls,
        family: EnvLike | EnvFactory,
        kwargs: Mapping[str, object] | None = None,
        vary: Mapping[str, object] | None = None,
        wrappers: Wrappers | None = None,
    ) -> Self:
        if not isinstance(vary, Mapping | None):
            raise InputError(f"vary={vary!r} must map names to ranges, such as {{'g': (5, 15)}}.")
        ranges = {name: _checked_range(name, bounds) for name, bounds in (vary or {}).items()}
        family = cls.resolve_id(family)
        if isinstance(family, str) and not is_code_name(family):
            suggestion = did_you_mean(family, FAMILIES)
            is_env_id = family in gymnasium.registry or re.search(r"[:/]|-v\d+$", family)
            if suggestion and not is_env_id:
                raise InputError(f"There is no family {family!r}.{suggestion}")
        factory = EnvFactory.of(family, kwargs, wrappers)
        short_names = {env_id: name for name, env_id in FAMILIES.items()}
        label = short_names.get(factory.task, factory.label)
        return cls(dataclasses.replace(factory, label=label), ranges)

    @staticmethod
    def resolve_id(family: T) -> T | str:
        """The Gymnasium id for a built-in family's short name, and anything else unchanged."""
        return FAMILIES.get(family, family) if isinstance(family, str) else family

    @property
    def label(self) -> str:
        return self.env_factory.label

    def open(self, backend: str) -> CompiledTasks | GymnasiumTasks:
        """Make the first environment. The caller closes the result."""
        factory = self.env_factory
        port = self.jax_port({}) if backend != "gymnasium" and self._jax_port_can_vary() else None
        first = factory.make(0) if port is None else port
        if isinstance(first, CompiledEnv) and backend != "gymnasium":
            if factory.spec is not None or not self.vary:
                return CompiledTasks(self, first)
        elif backend == "compiled":
            with factory.close_on_error([first]):
                raise InputError(
                    f"backend='compiled' needs a compiled family, and {self.label} is not one. "
                    "Try backend='auto'."
                )
        return GymnasiumTasks(self, first)

    def with_task(self, task: Task) -> Self:
        """A distribution that accepts `task`.

        If the environment has no `set_task`, a mapping gives keyword arguments or attributes.
        """
        if self.vary or not isinstance(task, Mapping):
            return self
        with contextlib.closing(GymnasiumTasks(self, self.env_factory.make(0))) as tasks:
            if tasks.env.has_wrapper_attr("set_task"):
                return self
        return self.of(self.env_factory, vary={name: (x, x) for name, x in by_entry(task).items()})

    def on_task(self, task: Task) -> EnvFactory:
        """A factory of environments that are set to `task`."""
        if task is None:
            return self.env_factory

        def make(**kwargs: object) -> GymEnv:
            factory = self.env_factory.with_kwargs(kwargs)
            tasks = GymnasiumTasks(TaskDistribution(factory, self.vary), factory.make(0))
            with factory.close_on_error([tasks]):
                return tasks.at(task, 1)[0]

        return EnvFactory(source=make, kwargs={}, label=self.label, name=None)

    def jax_port(self, task: Mapping[str, float]) -> CompiledEnv | None:
        """The JAX implementation with `task` as keyword arguments, if there is one."""
        spec = self.env_factory.spec
        if spec is None or self.env_factory.wrappers:
            return None
        return find_jax_port(spec, {**self.env_factory.kwargs, **task})

    def sample(
        self, env: GymEnv | CompiledEnv, count: int, rng: np.random.Generator, held_out: bool
    ) -> list[Task]:
        """Sample tasks uniformly from the ranges, or else with the environment's `sample_tasks`.

        Those that are `held_out` come from its `sample_test_tasks`, if it has that.
        """
        if self.vary:
            ranges = self.vary.items()
            return [{name: rng.uniform(*bounds) for name, bounds in ranges} for _ in range(count)]
        if not isinstance(env, CompiledEnv):
            self.find_method(env, "set_task")
            env.np_random = rng
        has_test_tasks = held_out and _wrapper_attribute(env, "sample_test_tasks") is not None
        sampler = self.find_method(
            env, name := "sample_test_tasks" if has_test_tasks else "sample_tasks"
        )
        with _seeded_globals(int(rng.integers(2**31))):
            takes_rng = "rng" in inspect.signature(sampler).parameters
            tasks = sampler(count, rng=rng) if takes_rng else sampler(count)
        if isinstance(tasks, Mapping | str) or not hasattr(tasks, "__len__") or len(tasks) != count:
            raise InputError(
                f"{self.label}.{name}({count}) must return {count} tasks, not {tasks!r:.200}."
            )
        return list(tasks)

    def find_method(self, env: GymEnv | CompiledEnv, name: str) -> Callable[..., Any]:
        method = _wrapper_attribute(env, name)
        if not callable(method):
            raise InputError(f"{self.label} has no method {name}. {_HOW_TO_DEFINE_TASKS}")
        return method

    def checked_task(self, task: Task) -> dict[str, float]:
        task = by_entry(task) if isinstance(task, Mapping) else task
        complete = isinstance(task, Mapping) and task.keys() == self.vary.keys()
        example = {name: low for name, (low, _) in self.vary.items()}
        require(complete, "task", task, f"give a value to each of {', '.join(self.vary)}", example)
        return {name: finite_number(name, value) for name, value in task.items()}

    def _jax_port_can_vary(self) -> bool:
        """Compiled code sees a task only through `params`, so each range must change those."""
        for name, bounds in self.vary.items():
            low, high = (self.jax_port({name: bound}) for bound in bounds)
            if low is None or high is None or repr(low.params) == repr(high.params):
                return False
        return True


class CompiledTasks:
    """The tasks of a compiled environment, each of which is a value of its `params`."""

    def __init__(self, distribution: TaskDistribution, env: CompiledEnv) -> None:
        self._distribution, self.env = distribution, env
        self.limit = env.max_episode_steps

    def sample(self, count: int, rng: np.random.Generator, held_out: bool = False) -> list[Task]:
        return self._distribution.sample(self.env, count, rng, held_out)

    def params(self, task: Task) -> PyTree:
        distribution = self._distribution
        if task is None:
            return self.env.params
        if distribution.vary:
            env = distribution.jax_port(distribution.checked_task(task))
            assert env is not None  # `open` has tried every name.
            return env.params
        if not hasattr(self.env, "sample_tasks"):
            raise InputError(f"{distribution.label} has no tasks to set. {_HOW_TO_DEFINE_TASKS}")
        return self.env.task_params(task)

    def close(self) -> None:
        """There is nothing to release."""


class GymnasiumTasks:
    """Copies of an environment, made as they are needed. An instance is its own only copy."""

    def __init__(self, distribution: TaskDistribution, first: EnvInstance) -> None:
        factory = distribution.env_factory
        self._distribution, self._label = distribution, distribution.label
        self._owned = factory.makes_copies
        with factory.close_on_error([first]):
            env = as_gymnasium(first)
            if not isinstance(env, gymnasium.Env):
                raise InputError(
                    f"{self._label} is a vector environment, whose copies cannot each be held to "
                    "whole episodes. Give a single environment, or a factory of them."
                )
            self._envs = [env]
            self.limit = time_limit(env)
            self._varied_kwargs = _keyword_names(factory) & distribution.vary.keys()
            for name in distribution.vary.keys() - self._varied_kwargs:
                Attribute.find(env, name, self._label)

    @property
    def env(self) -> GymEnv:
        return self._envs[0]

    def sample(self, count: int, rng: np.random.Generator, held_out: bool = False) -> list[Task]:
        return self._distribution.sample(self.env, count, rng, held_out)

    def at(self, task: Task, count: int) -> list[GymEnv]:
        """Up to `count` copies, all set to `task`. They still have to be reset."""
        factory = self._distribution.env_factory
        varied = task is not None and bool(self._distribution.vary)
        if varied:
            task = self._distribution.checked_task(task)
            if self._varied_kwargs:  # Only the constructor knows what follows from its arguments.
                stale, self._envs = self._envs, []
                close_all(stale)
                factory = factory.with_kwargs({name: task[name] for name in self._varied_kwargs})
        if self._owned:
            self._envs += factory.make_gymnasium(range(len(self._envs), count), self._envs)
        envs = self._envs[:count]
        for env in envs:
            if varied:
                for name in task.keys() - self._varied_kwargs:
                    Attribute.find(env, name, self._label).set(task[name])
            elif task is not None:
                self._distribution.find_method(env, "set_task")(task)
        return envs

    def close(self) -> None:
        if self._owned:
            close_all(self._envs)


def draws_tasks(name: str | None, kwargs: object) -> bool:
    """Whether `name` stands for a whole family. A built-in one's `kwargs` would set its task."""
    return str(name).startswith("Meta-World/ML1") or (name in FAMILIES and not kwargs)


@contextlib.contextmanager
def _seeded_globals(seed: int) -> Iterator[None]:
    """Seed the global generators, which most users' samplers draw from, and then restore them."""
    with _GLOBAL_RNG_LOCK:
        numpy_state, python_state = np.random.get_state(), random.getstate()
        np.random.seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def _checked_range(name: str, bounds: Any) -> tuple[float, float]:
    is_pair = isinstance(bounds, tuple | list | np.ndarray) and len(bounds) == 2
    require(is_pair, name, bounds, "be a range of two numbers", (5, 15))
    low, high = (finite_number(name, bound) for bound in bounds)
    require(low <= high, name, bounds, "go from low to high", (high, low))
    return low, high


def _keyword_names(factory: EnvFactory) -> set[str]:
    """The keyword arguments that the environment's constructor is known to take."""
    if factory.live is not None:
        return set()
    if factory.spec is not None and "compiled" in factory.spec.kwargs:
        constructor = load_object(factory.spec.kwargs["compiled"])
    else:
        constructor = factory.load_source()
    return {*inspect.signature(constructor).parameters, *factory.kwargs}


def _wrapper_attribute(env: GymEnv | CompiledEnv, name: str) -> Any:
    """The attribute of `env`, or of an environment that it wraps; None if there is none."""
    if isinstance(env, CompiledEnv):
        return getattr(env, name, None)
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
