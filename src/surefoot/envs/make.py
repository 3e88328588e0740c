"""Choosing how an environment is stepped."""

import contextlib

from gymnasium.vector import VectorEnv

from surefoot.base.errors import InputError
from surefoot.envs.compiled import CompiledEnv
from surefoot.envs.factory import EnvFactory, Instance, as_gymnasium
from surefoot.envs.gym_vector import GymVectorAdapter
from surefoot.envs.registry import find_jax_port
from surefoot.envs.subproc_vec_env import SubprocVecEnv, WorkerConfig
from surefoot.envs.sync_vec_env import SyncVecEnv
from surefoot.envs.vec_env import VecEnv, VecEnvOptions


def make_training_env(
    env_factory: EnvFactory,
    count: int,
    options: VecEnvOptions,
    supervision: WorkerConfig,
    backend: str,
) -> VecEnv | CompiledEnv:
    """The compiled environment where `backend` allows and there is one; otherwise a pool."""
    first: Instance | None = None
    if backend != "gymnasium":
        if env_factory.spec is not None:
            first = find_jax_port(env_factory.spec, env_factory.kwargs)
        elif env_factory.live is not None or not supervision.workers or backend == "compiled":
            first = env_factory.make(0)  # Only an instance shows what a factory makes.
        if isinstance(first, CompiledEnv):
            return first
        if backend == "compiled":
            if first is not None and env_factory.live is None:
                first.close()
            raise InputError(
                f"backend='compiled' needs a compiled environment, and {env_factory.label} with "
                f"env_kwargs={env_factory.kwargs} has none. Try backend='auto'."
            )
    return make_vec_env(env_factory, range(count), options, supervision, first)


def make_vec_env(
    env_factory: EnvFactory,
    indices: range,
    options: VecEnvOptions,
    supervision: WorkerConfig | None = None,
    first: Instance | None = None,
) -> VecEnv:
    """An environment for each of `indices`, unless the env_factory is live or a vector: those set the
    count themselves. `first` is the first instance, if it has been made already."""
    live = env_factory.live
    copyable = live is None or isinstance(live, CompiledEnv)
    if supervision is not None and supervision.workers:
        if not copyable:
            raise InputError(
                f"workers={supervision.workers} needs an id or a factory, as a live environment "
                "cannot move to another process. Try workers=0."
            )
        return SubprocVecEnv(env_factory, indices, options, supervision)
    first = env_factory.make(indices[0]) if first is None else first
    if isinstance(first, CompiledEnv):  # It holds no state, so one serves all and compiles once.
        env_factory = EnvFactory.of(first)
    env = as_gymnasium(first)
    with contextlib.ExitStack() as on_failure:
        if copyable:
            on_failure.callback(env.close)
        pool: VecEnv
        if isinstance(env, VectorEnv):
            pool = GymVectorAdapter(env, options, owned=copyable)
        else:
            others = env_factory.make_gymnasium(indices[1:]) if copyable else []
            for other in others:
                on_failure.callback(other.close)
            if any(other.unwrapped is env.unwrapped for other in others):
                raise InputError(
                    f"{env_factory.label} returns the same environment on every call. Build a new one "
                    "each time, or pass the environment itself."
                )
            pool = SyncVecEnv([env, *others], options, owned=copyable)
        on_failure.pop_all()
    return pool
