"""Choosing how an environment is stepped."""

import contextlib

from gymnasium.vector import VectorEnv

from surefoot.base.errors import InputError
from surefoot.envs.compiled import CompiledEnv
from surefoot.envs.local import LocalPool
from surefoot.envs.pool import Pool, PoolOptions
from surefoot.envs.recipe import Instance, Recipe, as_gymnasium
from surefoot.envs.registry import find_twin
from surefoot.envs.vector import VectorPool
from surefoot.envs.workers import Supervision, WorkerPool


def open_for_training(
    recipe: Recipe, count: int, options: PoolOptions, supervision: Supervision, backend: str
) -> Pool | CompiledEnv:
    """The compiled environment where `backend` allows and there is one; otherwise a pool."""
    first: Instance | None = None
    if backend != "gymnasium":
        if recipe.spec is not None:
            first = find_twin(recipe.spec, recipe.kwargs)
        elif recipe.live is not None or not supervision.workers or backend == "compiled":
            first = recipe.make(0)  # Only an instance shows what a factory makes.
        if isinstance(first, CompiledEnv):
            return first
        if backend == "compiled":
            if first is not None and recipe.live is None:
                first.close()
            raise InputError(
                f"backend='compiled' needs a compiled environment, and {recipe.label} with "
                f"env_kwargs={recipe.kwargs} has none. Try backend='auto'."
            )
    return open_pool(recipe, range(count), options, supervision, first)


def open_pool(
    recipe: Recipe,
    indices: range,
    options: PoolOptions,
    supervision: Supervision | None = None,
    first: Instance | None = None,
) -> Pool:
    """An environment for each of `indices`, unless the recipe is live or a vector: those set the
    count themselves. `first` is the first instance, if it has been made already."""
    live = recipe.live
    copyable = live is None or isinstance(live, CompiledEnv)
    if supervision is not None and supervision.workers:
        if not copyable:
            raise InputError(
                f"workers={supervision.workers} needs an id or a factory, as a live environment "
                "cannot move to another process. Try workers=0."
            )
        return WorkerPool(recipe, indices, options, supervision)
    first = recipe.make(indices[0]) if first is None else first
    if isinstance(first, CompiledEnv):  # It holds no state, so one serves all and compiles once.
        recipe = Recipe.of(first)
    env = as_gymnasium(first)
    with contextlib.ExitStack() as on_failure:
        if copyable:
            on_failure.callback(env.close)
        pool: Pool
        if isinstance(env, VectorEnv):
            pool = VectorPool(env, options, owned=copyable)
        else:
            others = recipe.make_gymnasium(indices[1:]) if copyable else []
            for other in others:
                on_failure.callback(other.close)
            if any(other.unwrapped is env.unwrapped for other in others):
                raise InputError(
                    f"{recipe.label} returns the same environment on every call. Build a new one "
                    "each time, or pass the environment itself."
                )
            pool = LocalPool([env, *others], options, owned=copyable)
        on_failure.pop_all()
    return pool
