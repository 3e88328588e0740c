"""Task families: what users name as one, drawing its tasks, and putting environments on a task."""

import contextlib
import dataclasses
import inspect
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

from surefoot.base.checks import finite_number, require
from surefoot.base.errors import InputError, did_you_mean
from surefoot.base.user_code import is_code_name, resolve
from surefoot.envs.compiled import CompiledEnv
from surefoot.envs.factory import EnvFactory, EnvLike, as_gymnasium
from surefoot.envs.registry import FAMILIES, find_jax_port

Task = Any
"""Whatever the family draws. None stands for the environment as it was made."""

_HOW = (
    "A family has sample_tasks(count) and set_task(task). Or give ranges for its keyword "
    "arguments or attributes: vary={'g': (5, 15)} in Python, or --vary g=5,15."
)


@dataclass(frozen=True)
class TaskDistribution:
    """How to make a family's environments, in this process or another."""

    env_factory: EnvFactory
    vary: dict[str, tuple[float, float]]
    """Ranges of keyword arguments or attributes. If there are any, they define the tasks."""

    @classmethod
    def of(
        cls,
        family: EnvLike | EnvFactory,
        kwargs: Mapping[str, Any] | None = None,
        vary: Mapping[str, Any] | None = None,
    ) -> Self:
        if not isinstance(vary, Mapping | None):
            raise InputError(f"vary={vary!r} must map names to ranges, such as {{'g': (5, 15)}}.")
        ranges = {name: _range(name, ends) for name, ends in (vary or {}).items()}
        family = cls.resolve_id(family)
        unknown = isinstance(family, str) and not is_code_name(family)
        if (
            unknown
            and family not in gymnasium.registry
            and (near := did_you_mean(family, FAMILIES))
        ):
            raise InputError(f"There is no family {family!r}.{near}")
        env_factory = EnvFactory.of(family, kwargs)
        short = {full: name for name, full in FAMILIES.items()}.get(
            env_factory.task, env_factory.label
        )
        return cls(dataclasses.replace(env_factory, label=short), ranges)

    @staticmethod
    def resolve_id(family: Any) -> Any:
        """The Gymnasium id for a built-in family's short name; anything else as it is."""
        return FAMILIES.get(family, family) if isinstance(family, str) else family

    @property
    def label(self) -> str:
        return self.env_factory.label

    def open(self, backend: str) -> "CompiledTasks | GymnasiumTasks":
        env_factory = self.env_factory
        first: Any = self.twin({}) if backend != "gymnasium" and self._twin_can_vary() else None
        first = env_factory.make(0) if first is None else first
        if isinstance(first, CompiledEnv) and backend != "gymnasium":
            if env_factory.spec is not None or not self.vary:
                return CompiledTasks(self, first)
        elif backend == "compiled":
            raise InputError(
                f"backend='compiled' needs a compiled family, and {self.label} is not one. "
                "Try backend='auto'."
            )
        return GymnasiumTasks(self, as_gymnasium(first))

    def with_task(self, task: Task) -> Self:
        """For an environment that is no family, a mapping sets keyword arguments or attributes."""
        if self.vary or not isinstance(task, Mapping):
            return self
        with contextlib.closing(self.open("gymnasium")) as tasks:
            if tasks.env.has_wrapper_attr("set_task"):  # type: ignore[union-attr]
                return self
        return self.of(
            self.env_factory, vary={name: (value, value) for name, value in task.items()}
        )

    def twin(self, task: Mapping[str, Any]) -> CompiledEnv | None:
        spec = self.env_factory.spec
        return None if spec is None else find_jax_port(spec, self.env_factory.kwargs | dict(task))

    def on_task(self, task: Task) -> EnvFactory:
        """A env_factory for environments that are on `task`."""
        if task is None:
            return self.env_factory

        def make(**kwargs: Any) -> Any:
            env_factory = dataclasses.replace(
                self.env_factory, kwargs=self.env_factory.kwargs | kwargs
            )
            return TaskDistribution(env_factory, self.vary).open("gymnasium").at(task, 1)[0]  # type: ignore[union-attr]

        return EnvFactory(make, {}, self.label, None)

    def draw(self, count: int, rng: np.random.Generator) -> list[Task]:
        """Tasks from the ranges."""
        return [{k: rng.uniform(*ends) for k, ends in self.vary.items()} for _ in range(count)]

    def _twin_can_vary(self) -> bool:
        """Compiled code sees a task only through `params`, so each range must move those."""
        for name, ends in self.vary.items():
            low, high = (self.twin({name: end}) for end in ends)
            if low is None or high is None or repr(low.params) == repr(high.params):
                return False
        return True


class CompiledTasks:
    def __init__(self, family: TaskDistribution, env: CompiledEnv) -> None:
        self.family, self.env = family, env
        self.limit = env.max_episode_steps

    def sample(self, count: int, rng: np.random.Generator) -> list[Task]:
        if self.family.vary:
            return self.family.draw(count, rng)
        return _sample(getattr(self.env, "sample_tasks", None), self.family.label, count, rng)

    def params(self, task: Task) -> Any:
        if task is None:
            return self.env.params
        if self.family.vary:
            return self.family.twin(_checked(task, self.family)).params  # type: ignore[union-attr]
        if not hasattr(self.env, "sample_tasks"):
            raise InputError(f"{self.family.label} has no tasks to set. {_HOW}")
        return self.env.task_params(task)

    def close(self) -> None:
        """There is nothing to release."""


class GymnasiumTasks:
    """Copies of an environment, made as they are needed. A live one is its only copy."""

    def __init__(self, family: TaskDistribution, first: Any) -> None:
        self.family, self._envs = family, [first]
        self.copyable = isinstance(family.env_factory.live, CompiledEnv | None)
        if not isinstance(first, gymnasium.Env):
            raise InputError(
                f"{family.label} is a vector environment, whose copies cannot each be held to "
                "whole episodes. Give a single environment, or a factory of them."
            )
        self.limit = _time_limit(first)
        self._keywords = _keywords(family.env_factory) & family.vary.keys()
        for name in family.vary.keys() - self._keywords:
            _owner(first, name, family.label)

    @property
    def env(self) -> gymnasium.Env[Any, Any]:
        return self._envs[0]

    def sample(self, count: int, rng: np.random.Generator) -> list[Task]:
        if self.family.vary:
            return self.family.draw(count, rng)
        self._method(self.env, "set_task")
        self.env.np_random = rng
        return _sample(self._method(self.env, "sample_tasks"), self.family.label, count, rng)

    def at(self, task: Task, count: int) -> list[gymnasium.Env[Any, Any]]:
        """Up to `count` copies, all on `task`. They still have to be reset."""
        env_factory, varied = self.family.env_factory, task is not None and self.family.vary
        if varied:
            task = _checked(task, self.family)
            if self._keywords:  # Only the constructor knows what follows from its arguments.
                self.close()
                kwargs = env_factory.kwargs | {name: task[name] for name in self._keywords}
                env_factory, self._envs = dataclasses.replace(env_factory, kwargs=kwargs), []
        if self.copyable:
            self._envs += env_factory.make_gymnasium(range(len(self._envs), count))
        envs = self._envs[:count]
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise InputError(
                f"{env_factory.label} returns the same environment on every call. Build a new one "
                "each time, or pass the environment itself."
            )
        for env in envs:
            if varied:
                for name in task.keys() - self._keywords:
                    setattr(*_owner(env, name, env_factory.label), task[name])
            elif task is not None:
                self._method(env, "set_task")(task)
        return envs

    def close(self) -> None:
        for env in self._envs if self.copyable else ():
            env.close()

    def _method(self, env: gymnasium.Env[Any, Any], name: str) -> Any:
        if not env.has_wrapper_attr(name):
            raise InputError(f"{self.family.label} has no method {name}. {_HOW}")
        return env.get_wrapper_attr(name)


def _sample(sampler: Any, label: str, count: int, rng: np.random.Generator) -> list[Task]:
    if not callable(sampler):
        raise InputError(f"{label} has no method sample_tasks. {_HOW}")
    with _seeded_globals(int(rng.integers(2**31))):
        wants_rng = "rng" in inspect.signature(sampler).parameters
        tasks = sampler(count, rng=rng) if wants_rng else sampler(count)
    if isinstance(tasks, Mapping | str) or not hasattr(tasks, "__len__") or len(tasks) != count:
        raise InputError(
            f"{label}.sample_tasks({count}) must return {count} tasks, not {tasks!r:.200}."
        )
    return list(tasks)


@contextlib.contextmanager
def _seeded_globals(seed: int) -> Iterator[None]:
    """Most families draw tasks from the global generators. They are seeded, and then put back."""
    saved = np.random.get_state(), random.getstate()
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(saved[0])
        random.setstate(saved[1])


def _range(name: str, ends: Any) -> tuple[float, float]:
    pair = isinstance(ends, tuple | list | np.ndarray) and len(ends) == 2
    require(pair, name, ends, "be a range of two numbers", (5, 15))
    low, high = (finite_number(name, end) for end in ends)
    require(low <= high, name, ends, "go from low to high", (high, low))
    return low, high


def _checked(task: Task, family: TaskDistribution) -> dict[str, float]:
    fits = isinstance(task, Mapping) and task.keys() == family.vary.keys()
    example = {name: low for name, (low, _) in family.vary.items()}
    require(fits, "task", task, f"give a value to each of {', '.join(family.vary)}", example)
    return {name: finite_number(name, value) for name, value in task.items()}


def _keywords(env_factory: EnvFactory) -> set[str]:
    if env_factory.live is not None:
        return set()
    maker: Any = (
        resolve(env_factory.source) if env_factory.spec is None else env_factory.spec.entry_point
    )
    maker = load_env_creator(maker) if isinstance(maker, str) else maker
    if env_factory.spec is not None and "compiled" in env_factory.spec.kwargs:
        maker = resolve(env_factory.spec.kwargs["compiled"])
    return {*inspect.signature(maker).parameters, *env_factory.kwargs}


def _owner(env: gymnasium.Env[Any, Any], name: str, label: str) -> tuple[Any, str]:
    """The object that holds the attribute `name`, which may be dotted, and its last part."""
    found: Any = getattr(env.unwrapped, "compiled", env.unwrapped)
    if isinstance(found, CompiledEnv):
        raise InputError(
            f"{label} is compiled, so only its keyword arguments can vary, and {name!r} is not one."
        )
    for part in name.split("."):
        if not hasattr(found, part):
            near = did_you_mean(part, dir(found))
            raise InputError(f"{label} has no keyword argument or attribute {name!r}.{near}")
        owner, found = found, getattr(found, part)
    return owner, part


def _time_limit(env: gymnasium.Env[Any, Any]) -> int | None:
    name = "_max_episode_steps"
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
