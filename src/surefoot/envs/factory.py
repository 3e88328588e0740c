"""Making environments from an id, the name of some code, a factory or an instance."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeGuard, cast

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, load_env_creator
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics

from surefoot.base.arguments import arguments_to_json
from surefoot.base.checks import whole_number
from surefoot.base.errors import InputError, MissingExtraError, did_you_mean
from surefoot.base.extras import missing_extra
from surefoot.base.module_state import find_changed_constant, is_installed
from surefoot.base.user_code import (
    UNNAMED,
    import_source,
    importable_name,
    is_code_name,
    load_object,
    was_imported_by_name,
)
from surefoot.envs import atari
from surefoot.envs.compiled import CompiledEnv
from surefoot.envs.episodes import STATS_KEY
from surefoot.envs.foreign_vectors import ForeignVectorEnv
from surefoot.envs.packages import ATARI, import_package_of, is_atari, standard_wrappers
from surefoot.envs.registry import checked_time_limit, find_jax_port, is_ported
from surefoot.envs.simulators import adapt_simulator, is_simulator, unregistered_spec
from surefoot.envs.spaces import GymEnv, GymVectorEnv
from surefoot.envs.vec_env import close_on_error
from surefoot.envs.wrappers import (
    Wrapper,
    Wrappers,
    apply_wrappers,
    checked_wrappers,
    parse_wrapper,
    wrapper_name,
)

EnvInstance = GymEnv | GymVectorEnv | CompiledEnv
EnvLike = str | Callable[..., EnvInstance] | EnvInstance
"""A Gymnasium id, `file.py:name`, `package.module:name`, a factory or an environment instance."""


@dataclass(frozen=True)
class EnvFactory:
    """How to make an environment, in this process or another."""

    source: EnvSpec | EnvLike
    """A string here is the name of some code, as an id has become its `EnvSpec`."""
    kwargs: dict[str, Any]
    label: str
    """What to call it in messages and reports."""
    name: str | None
    """The name from which a later process can rebuild it with `kwargs`, if it has one."""
    wrappers: tuple[Wrapper, ...] = ()
    """The user's, or the standard ones for the id. A run records them."""
    wrapper: Callable[[EnvInstance], EnvInstance] | None = None
    """A function that is applied to each instance after those, because a policy needs it."""
    runs_without_callbacks: bool = False
    """Whether none of the user's other code, such as a callback, runs beside the environment."""

    @classmethod
    def of(
        cls,
        env: "EnvLike | Self",
        kwargs: Mapping[str, object] | None = None,
        wrappers: Wrappers | None = None,
    ) -> Self:
        """Without `wrappers`, an id gets its standard ones."""
        if isinstance(env, EnvFactory):
            return env
        factory = cls._unwrapped(adapt_simulator(env), dict(kwargs or {}))
        if wrappers is None:
            wrappers = standard_wrappers(factory.spec, factory.kwargs) if factory.spec else ()
        return dataclasses.replace(factory, wrappers=checked_wrappers(wrappers))

    @classmethod
    def _unwrapped(cls, env: EnvLike, kwargs: dict[str, object]) -> Self:
        if is_instance(env):
            if kwargs:
                raise InputError(
                    f"env_kwargs={kwargs} cannot apply to an environment that is already built. "
                    "Pass its id or a factory instead."
                )
            spec = getattr(env, "spec", None)
            label = spec.id if spec else type(getattr(env, "unwrapped", env)).__name__
            if isinstance(env, CompiledEnv | ForeignVectorEnv):
                label = str(getattr(env, "label", label))
            return cls(env, kwargs, label, name=None)
        name = importable_name(env)
        if isinstance(env, str):
            if is_code_name(env):
                return cls(name or env, kwargs, env, name)
            spec = _find_spec(env)
            return cls(spec, kwargs, spec.id, name)
        if not callable(env):
            raise InputError(
                f"env={env!r} must be a Gymnasium id, file.py:name, a function that makes an "
                "environment, or a Gymnasium environment. Try env='CartPole-v1'."
            )
        return cls(env, kwargs, getattr(env, "__name__", type(env).__name__), name)

    @property
    def spec(self) -> EnvSpec | None:
        return self.source if isinstance(self.source, EnvSpec) else None

    @property
    def task(self) -> str:
        """The id that selects a preset. It is empty for a factory, which could make anything."""
        return self.label if self.spec or is_instance(self.source) else ""

    @property
    def has_jax_port(self) -> bool:
        return self.spec is not None and is_ported(self.spec) and not self.wrappers

    @property
    def live(self) -> EnvInstance | None:
        """The instance, if the user gave one rather than a way to make them."""
        source = None if self.spec else self.load_source()
        return source if is_instance(source) else None

    @property
    def makes_copies(self) -> bool:
        """False for the user's own Gymnasium instance, which is used alone and never closed."""
        return isinstance(self.live, CompiledEnv | None)

    @property
    def is_movable(self) -> bool:
        """Whether a worker's copy will do unasked: no code here can be reaching into this one."""
        by_name = self.spec.entry_point if self.spec else self.source
        if not isinstance(by_name, str) or not self.is_recordable or self.reason_to_avoid_workers():
            return False
        code = [self.load_source(), *(parse_wrapper(each)[0] for each in self.wrappers)]
        modules = [inspect.getmodule(getattr(each, "func", each)) for each in code]
        return all(
            module
            and (
                is_installed(module)
                or (self.runs_without_callbacks and was_imported_by_name(module))
            )
            for module in modules
        )

    def reason_to_avoid_workers(self) -> str | None:
        """Why copies that other processes make beside these might go wrong, if they might."""
        source = self.load_source()
        with contextlib.suppress(TypeError, ValueError):  # Two with one index might share a port.
            if "worker_index" in inspect.signature(source).parameters:
                return f"{self.label} takes a worker_index"
        if (module := inspect.getmodule(source)) and (name := find_changed_constant(module)):
            return f"{name} was changed here, and would not be in a worker"
        return None

    @property
    def is_recordable(self) -> bool:
        """Whether a run's record says all about it. `runs.launch` looks this up by name."""
        has_names = self.name is not None and UNNAMED not in map(wrapper_name, self.wrappers)
        return has_names and arguments_to_json(self.kwargs) is not None

    def load_source(self) -> Any:
        """The class, function or instance that `source` names."""
        if isinstance(self.source, EnvSpec):
            entry_point = self.source.entry_point or self.source.vector_entry_point
            return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
        if isinstance(self.source, str):
            return adapt_simulator(load_object(self.source))
        return self.source

    def with_kwargs(self, kwargs: Mapping[str, object]) -> Self:
        return dataclasses.replace(self, kwargs={**self.kwargs, **kwargs})

    def make(self, index: int, **extra: object) -> EnvInstance:
        """Make an instance. A factory with a `worker_index` parameter is given `index`."""
        kwargs = self.kwargs | extra
        env = self._make_registered(self.spec, kwargs, index) if self.spec else self.load_source()
        if callable(env) and not is_instance(env):
            env = adapt_simulator(env(**self._arguments(env, kwargs, index)))
        with self.close_on_error([] if isinstance(env, type) else [env]):
            if not is_instance(env):
                raise InputError(
                    f"{self.label} gave {env!r}. It must give a gymnasium.Env, a Gymnasium vector "
                    "environment, a surefoot.CompiledEnv, or an environment of gymnax or Brax."
                )
            if self.wrappers:
                env = as_gymnasium(env)
                if is_atari(self.spec) and self.wrappers[0] != ATARI:  # They may hide the score.
                    env = RecordEpisodeStatistics(cast(GymEnv, env), stats_key=STATS_KEY)
                env = apply_wrappers(env, self.wrappers)
            return env if self.wrapper is None else self.wrapper(env)

    def make_first(self, indices: range) -> EnvInstance:
        """All of the copies as one vector environment, if the id is best made so; or the first."""
        spec, count = self.spec, len(indices)
        if spec is not None and spec.entry_point is None:
            return self.make(indices[0], num_envs=self.kwargs.get("num_envs", count))
        if spec and is_atari(spec) and (self.wrappers, self.wrapper) == ((ATARI,), None):
            games = atari.make_vector(spec.kwargs | self.kwargs, count) if count > 1 else None
            return games or self.make(indices[0])
        return self.make(indices[0])

    def make_gymnasium(self, indices: Iterable[int], others: Sequence[GymEnv] = ()) -> list[GymEnv]:
        """Make a single Gymnasium environment for each of `indices`, distinct from `others`."""
        envs: list[GymEnv] = []
        with self.close_on_error(envs):
            for index in indices:
                env = as_gymnasium(self.make(index))
                if isinstance(env, VectorEnv):
                    env.close()
                    raise InputError(
                        f"{self.label} is a vector environment, which steps its own copies. "
                        "Try workers=0, or give a factory of single environments."
                    )
                envs.append(env)
            if len({id(env.unwrapped) for env in (*others, *envs)}) < len(others) + len(envs):
                raise InputError(
                    f"{self.label} returns the same environment on every call. Build a new one "
                    "each time, or pass the environment itself."
                )
        return envs

    def close_on_error(self, envs: Sequence[object]) -> contextlib.AbstractContextManager[None]:
        """If the block raises, close `envs`, unless they are the user's own instance."""
        return close_on_error(envs if self.makes_copies else ())

    def _make_registered(self, spec: EnvSpec, kwargs: dict[str, Any], index: int) -> EnvInstance:
        if is_simulator(spec) and (env := find_jax_port(spec, kwargs)):
            return env
        try:
            constructor = self.load_source()
            if spec.entry_point is None:
                count = whole_number("num_envs", kwargs.pop("num_envs", 1), least=1)
                return gymnasium.make_vec(spec, count, "vector_entry_point", **kwargs)
            limit = checked_time_limit(kwargs.pop("max_episode_steps", None))
            kwargs = self._arguments(constructor, spec.kwargs | kwargs, index)
            # Our own checks are cheaper than Gymnasium's, and name the step.
            return gymnasium.make(spec, limit, disable_env_checker=True, **kwargs)
        except gymnasium.error.DependencyNotInstalled as error:
            if "mujoco" in str(error).lower():
                raise missing_extra("mujoco", self.label) from None
            raise MissingExtraError(f"{self.label} cannot be made: {error}") from None
        except ImportError as error:
            latest = find_highest_version(spec.namespace, spec.name)
            if latest in (None, spec.version) or isinstance(error, MissingExtraError):
                raise
            raise InputError(
                f"{spec.id} cannot be made: {error} Try {spec.name}-v{latest}."
            ) from None
        except TypeError as error:  # A class that takes **kwargs gets past the check on signatures.
            for name in kwargs:
                if f"keyword argument {name!r}" in str(error):
                    hint = did_you_mean(name, inspect.signature(constructor).parameters)
                    raise InputError(f"{self.label} takes no argument {name!r}.{hint}") from None
            raise

    def _arguments(
        self, constructor: Callable[..., object], kwargs: dict[str, Any], index: int
    ) -> dict[str, Any]:
        """The keyword arguments for `constructor`, checked against its signature."""
        try:
            signature = inspect.signature(constructor)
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


def is_instance(env: object) -> TypeGuard[EnvInstance]:
    return isinstance(env, gymnasium.Env | VectorEnv | CompiledEnv)


def as_gymnasium(env: EnvInstance) -> GymEnv | GymVectorEnv:
    """Put a compiled environment behind Gymnasium's interface, and leave any other as it is."""
    if not isinstance(env, CompiledEnv):
        return env
    from surefoot.envs.as_gymnasium import AsGymnasium  # Here, as it imports JAX.

    if env.max_episode_steps:
        return gymnasium.wrappers.TimeLimit(AsGymnasium(env), env.max_episode_steps)
    return AsGymnasium(env)


def _find_spec(name: str) -> EnvSpec:
    """Look up `Name-v0`, or `module:Name-v0` where importing the module registers it."""
    module, _, env_id = name.rpartition(":")
    if module:
        import_source(module)
    if env_id.endswith(".py"):
        raise InputError(f"{name!r} names a file but nothing in it. Try {name}:make_env.")
    if spec := unregistered_spec(env_id):
        return spec
    if env_id not in gymnasium.registry:
        import_package_of(env_id)
    if env_id not in gymnasium.registry:
        raise InputError(
            f"There is no environment {env_id!r}.{did_you_mean(env_id, gymnasium.registry)} "
            "Name your own as file.py:name, or as module:Id-v0 if importing a module registers it."
        )
    spec = gymnasium.registry[env_id]
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        # A worker has another __main__, so it needs the class itself.
        constructor: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=constructor)
    return spec
