"""From whatever a user calls an environment to instances of it."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, load_env_creator
from gymnasium.vector import VectorEnv

from surefoot.base.arguments import arguments_to_json
from surefoot.base.checks import whole_number
from surefoot.base.errors import InputError, MissingExtraError, did_you_mean
from surefoot.base.extras import missing_extra
from surefoot.base.user_code import import_source, importable_name, is_code_name, load_object
from surefoot.envs.compiled import CompiledEnv

Instance = gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any] | CompiledEnv
EnvLike = str | Callable[..., Instance] | Instance
"""A Gymnasium id, `file.py:name`, `package.module:name`, a factory or a live environment."""

_INSTANCES = (gymnasium.Env, VectorEnv, CompiledEnv)


@dataclass(frozen=True)
class EnvFactory:
    """How to make an environment, in this process or another."""

    source: Any
    """An `EnvSpec`, the name of some code, a factory or an instance."""
    kwargs: dict[str, Any]
    label: str
    """What to call it in messages and reports."""
    name: str | None
    """What a later process can rebuild it from, with `kwargs`; None if nothing."""
    wrapper: Callable[[Instance], Instance] | None = None
    """Applied to each instance."""

    @classmethod
    def of(
        cls, env: "EnvLike | EnvFactory", kwargs: Mapping[str, Any] | None = None
    ) -> "EnvFactory":
        if isinstance(env, EnvFactory):
            return env
        kwargs = dict(kwargs or {})
        source: Any = env
        name = None
        if isinstance(env, _INSTANCES):
            if kwargs:
                raise InputError(
                    f"env_kwargs={kwargs} cannot apply to an environment that is already built. "
                    "Pass its id or a factory instead."
                )
            spec = getattr(env, "spec", None)
            label = spec.id if spec else type(getattr(env, "unwrapped", env)).__name__
        elif isinstance(env, str) and is_code_name(env):
            label, name = env, importable_name(env)
            source = name
        elif isinstance(env, str):
            source, name = _find_spec(env), importable_name(env)
            label = source.id
        elif callable(env):
            label, name = getattr(env, "__name__", type(env).__name__), importable_name(env)
        else:
            raise InputError(
                f"env={env!r} must be a Gymnasium id, file.py:name, a function that makes an "
                "environment, or a Gymnasium environment. Try env='CartPole-v1'."
            )
        return cls(source, kwargs, label, name)

    @property
    def spec(self) -> EnvSpec | None:
        return self.source if isinstance(self.source, EnvSpec) else None

    @property
    def task(self) -> str:
        """The id that presets go by; empty for a factory, which could make anything."""
        return self.label if self.spec or is_instance(self.source) else ""

    @property
    def live(self) -> Instance | None:
        """The instance, if the user gave one rather than a way to make them."""
        source = load_object(self.source) if isinstance(self.source, str) else self.source
        return source if isinstance(source, _INSTANCES) else None

    def make(self, index: int, **extra: Any) -> Instance:
        """An instance. A factory with a `worker_index` parameter is given `index`."""
        env = self._make(index, self.kwargs | extra)
        return env if self.wrapper is None else self.wrapper(env)

    def _make(self, index: int, kwargs: dict[str, Any]) -> Instance:
        if (live := self.live) is not None:
            return live
        if self.spec is not None:
            return self._make_registered(self.spec, kwargs, index)
        factory = load_object(self.source) if isinstance(self.source, str) else self.source
        env = factory(**self._arguments(factory, kwargs, index)) if callable(factory) else factory
        if not isinstance(env, _INSTANCES):
            raise InputError(
                f"{self.label} gave {env!r}. It must give a gymnasium.Env, a Gymnasium vector "
                "environment or a surefoot.CompiledEnv."
            )
        return env

    def make_gymnasium(self, indices: Iterable[int]) -> list[gymnasium.Env[Any, Any]]:
        """Separate, single Gymnasium environments."""
        envs = []
        with contextlib.ExitStack() as on_failure:
            for index in indices:
                env = as_gymnasium(self.make(index))
                on_failure.callback(env.close)
                if not isinstance(env, gymnasium.Env):
                    raise InputError(
                        f"{self.label} is a vector environment, which steps its own copies. "
                        "Try workers=0, or give a factory of single environments."
                    )
                envs.append(env)
            on_failure.pop_all()
        return envs

    def to_json(self) -> dict[str, Any]:
        return {"label": self.label, "name": self.name, "kwargs": arguments_to_json(self.kwargs)}

    def _make_registered(self, spec: EnvSpec, kwargs: dict[str, Any], index: int) -> Instance:
        limit = kwargs.pop("max_episode_steps", None)
        if limit not in (None, -1):
            limit = whole_number("max_episode_steps", limit, least=1)
        try:
            entry: Any = spec.entry_point
            creator = load_env_creator(entry) if isinstance(entry, str) else entry
            kwargs = self._arguments(creator, spec.kwargs | kwargs, index)
            # Our own checks are cheaper than Gymnasium's, and name the step.
            return gymnasium.make(spec, limit, disable_env_checker=True, **kwargs)
        except gymnasium.error.DependencyNotInstalled as error:
            if "mujoco" in str(error).lower():
                raise missing_extra("mujoco", self.label) from None
            raise MissingExtraError(f"{self.label} cannot be made: {error}") from None
        except ImportError as error:
            latest = find_highest_version(spec.namespace, spec.name)
            if latest == spec.version:
                raise
            raise InputError(
                f"{spec.id} cannot be made: {error} Try {spec.name}-v{latest}."
            ) from None
        except TypeError as error:  # A class that takes **kwargs gets past the check on signatures.
            unknown = next(
                (k for k in self.kwargs if f"keyword argument {k!r}" in str(error)), None
            )
            if unknown is None:
                raise
            near = did_you_mean(unknown, inspect.signature(creator).parameters)
            raise InputError(f"{self.label} takes no argument {unknown!r}.{near}") from None

    def _arguments(self, factory: Any, kwargs: dict[str, Any], index: int) -> dict[str, Any]:
        try:
            signature = inspect.signature(factory)
        except (TypeError, ValueError):  # Some extension types have none.
            return kwargs
        if "worker_index" in signature.parameters:
            kwargs = kwargs | {"worker_index": index}
        try:
            signature.bind(**kwargs)
        except TypeError as error:
            takes = ", ".join(signature.parameters) or "no arguments"
            raise InputError(
                f"{self.label} cannot be made with env_kwargs={self.kwargs}: {error}. "
                f"It takes {takes}."
            ) from None
        return kwargs


def is_instance(env: object) -> bool:
    return isinstance(env, _INSTANCES)


def as_gymnasium(env: Instance) -> gymnasium.Env[Any, Any] | VectorEnv[Any, Any, Any]:
    if not isinstance(env, CompiledEnv):
        return env
    from surefoot.envs.as_gymnasium import AsGymnasium  # Imports JAX.

    played, limit = AsGymnasium(env), env.max_episode_steps
    return gymnasium.wrappers.TimeLimit(played, limit) if limit else played


def _find_spec(name: str) -> EnvSpec:
    """Look up `Name-v0`, or `module:Name-v0` where importing the module registers it."""
    module, _, env_id = name.rpartition(":")
    if module:
        import_source(module)
    if env_id.endswith(".py"):
        raise InputError(f"{name!r} names a file but nothing in it. Try {name}:make_env.")
    if env_id not in gymnasium.registry:
        raise InputError(
            f"There is no environment {env_id!r}.{did_you_mean(env_id, gymnasium.registry)} "
            "Name your own as file.py:name, or as module:Id-v0 if importing a module registers it."
        )
    spec = gymnasium.registry[env_id]
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        # A worker has another __main__, so it needs the class itself.
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec
