"""Choosing how an environment is stepped: compiled, in this process, or in workers."""

from gymnasium.vector import VectorEnv

from surefoot.base.checks import require
from surefoot.base.errors import InputError
from surefoot.envs.auto_vec_env import AutoVecEnv
from surefoot.envs.compiled import CompiledEnv
from surefoot.envs.factory import EnvFactory, EnvInstance, as_gymnasium
from surefoot.envs.gym_vector import GymVectorAdapter
from surefoot.envs.registry import find_jax_port
from surefoot.envs.subproc_vec_env import SubprocVecEnv, WorkerConfig
from surefoot.envs.sync_vec_env import SyncVecEnv
from surefoot.envs.vec_env import VecEnv, VecEnvOptions


def make_env(
    factory: EnvFactory,
    indices: range,
    options: VecEnvOptions,
    worker_config: WorkerConfig,
    backend: str,
) -> VecEnv | CompiledEnv:
    """A compiled environment if there is one and `backend` allows it, and otherwise a `VecEnv`."""
    first: EnvInstance | None = None
    if factory.wrappers:
        rule = "be auto or gymnasium with wrappers, as they cannot be compiled"
        require(backend != "compiled", "backend", backend, rule, "auto")
    elif backend != "gymnasium":
        if factory.spec is not None:
            first = find_jax_port(factory.spec, factory.kwargs)
        elif factory.live is not None or not worker_config.workers or backend == "compiled":
            first = factory.make(indices[0])  # Only an instance shows what a factory makes.
        if isinstance(first, CompiledEnv):
            return first
        if backend == "compiled":
            with factory.close_on_error([first]):
                raise InputError(
                    f"backend='compiled' needs a compiled environment, and {factory.label} with "
                    f"env_kwargs={factory.kwargs} has none. Try backend='auto'."
                )
    return make_vec_env(factory, indices, options, worker_config, first)


def make_vec_env(
    factory: EnvFactory,
    indices: range,
    options: VecEnvOptions,
    worker_config: WorkerConfig | None = None,
    first: EnvInstance | None = None,
) -> VecEnv:
    """A `VecEnv` with an environment for each of `indices`.

    An environment instance or a Gymnasium vector environment sets the count itself. `first` is the
    first environment, if it has been made already.
    """
    owned = factory.makes_copies
    if worker_config is not None and worker_config.workers:
        if not owned:
            raise InputError(
                f"workers={worker_config.workers} needs an id or a factory, as an environment "
                "instance cannot move to another process. Try workers=0."
            )
        return SubprocVecEnv(factory, indices, options, worker_config)
    first = factory.make_first(indices) if first is None else first
    if isinstance(first, CompiledEnv):  # It holds no state, so one serves all and compiles once.
        factory = EnvFactory.of(first)
    env = as_gymnasium(first)
    with factory.close_on_error([env]):
        if isinstance(env, VectorEnv):
            return GymVectorAdapter(env, options, owned=owned)
        copies = factory.make_gymnasium(indices[1:], [env]) if owned else []
        with factory.close_on_error(copies):
            envs = SyncVecEnv([env, *copies], options, owned=owned)
    if (
        worker_config is None
        or worker_config.workers == 0
        or not copies
        or factory.live is not None
    ):
        return envs
    return AutoVecEnv(envs, factory, indices, options, worker_config)
