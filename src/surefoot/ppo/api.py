"""`surefoot.train` and `surefoot.sweep`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath, user_path
from surefoot.core.optimizers import UserOptimizer
from surefoot.core.trees import ModuleLike
from surefoot.envs.factory import EnvLike
from surefoot.envs.wrappers import Wrappers
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.policy import Policy
from surefoot.ppo.spec import Kwargs, PPOSpec
from surefoot.ppo.training import METHOD
from surefoot.runs.algorithm import CallbackLike
from surefoot.runs.folder import new_folder
from surefoot.runs.grid import expand_grid, list_seeds, settings_of
from surefoot.runs.ranking import SweepResult
from surefoot.runs.sweep import start_sweep
from surefoot.runs.trainer import SweepOptions


def train(
    env: EnvLike,
    steps: int | None = None,
    seed: int = 0,
    out: StrPath | None = None,
    config: PPOConfig | None = None,
    init: Policy | StrPath | None = None,
    eval_env: EnvLike | None = None,
    *,
    env_kwargs: Kwargs | None = None,
    wrappers: Wrappers | None = None,
    eval_env_kwargs: Kwargs | None = None,
    network: ModuleLike | str | None = None,
    optimizer: UserOptimizer | str | None = None,
    curiosity_model: ModuleLike | str | None = None,
    ray: str | None = None,
    callback: CallbackLike | None = None,
    progress: bool = True,
    **settings: Any,
) -> Policy:
    """Train a policy with PPO, and return it.

    That is the last one; or the best in evaluation, if a larger evaluation confirms it.

    Args:
        env: A Gymnasium id, `file.py:name`, `package.module:name`, a factory, or an
            environment instance: single, vector or compiled.
        steps: Environment steps, rounded up to whole rollouts. By default the preset's, or 200,000.
        seed: One seed gives one result on a CPU.
        out: A new or empty folder for the run. Without one, nothing is written.
        config: Taken whole. Without one, a known task gets its preset and any other the defaults.
        init: A policy, or the path of one, whose weights and statistics to start from.
        eval_env: Where periodic evaluation runs, if not in copies of `env`.
        env_kwargs: Keyword arguments for making `env`.
        wrappers: Gymnasium wrappers, innermost first, for training and evaluation: classes,
            functions, or text such as "gymnasium.wrappers:FrameStackObservation(stack_size=4)".
            By default, Atari and MiniGrid get their standard preprocessing.
        eval_env_kwargs: Keyword arguments for `eval_env`; alone, for evaluation's copies of `env`.
        network: Your own Equinox module, or a function `(inputs, outputs, key)` that builds one.
        optimizer: An Optax optimiser, or a function from a learning rate to one.
        curiosity_model: Your own intrinsic reward model, or a function that builds one.
        ray: The address of a Ray cluster on which to step the environments, or "auto".
        callback: Called as `callback(metrics, policy)` after each update; True stops the run.
            It may also be a name, `file.py:name`, or a list of callbacks.
        progress: Whether to show progress and notices on stderr.
        settings: Any field of `PPOConfig`, such as `learning_rate`. They override `config`, or
            without one the preset.
    """
    spec, inputs = PPOSpec.of(
        env,
        env_kwargs=env_kwargs,
        eval_env=eval_env,
        eval_env_kwargs=eval_env_kwargs,
        steps=steps,
        seed=seed,
        config=config,
        settings=settings,
        wrappers=wrappers,
        init=init,
        network=network,
        optimizer=optimizer,
        curiosity_model=curiosity_model,
    )
    return METHOD.start(spec, out, callback=callback, progress=progress, ray=ray, **inputs).value


def sweep(
    env: EnvLike,
    steps: int | None = None,
    *,
    seeds: int | Iterable[int] = 1,
    grid: Mapping[str, Sequence[object]] | None = None,
    seed: int = 0,
    out: StrPath | None = None,
    config: PPOConfig | None = None,
    init: Policy | StrPath | None = None,
    eval_env: EnvLike | None = None,
    env_kwargs: Kwargs | None = None,
    wrappers: Wrappers | None = None,
    eval_env_kwargs: Kwargs | None = None,
    network: ModuleLike | str | None = None,
    optimizer: UserOptimizer | str | None = None,
    curiosity_model: ModuleLike | str | None = None,
    parallel: int | None = None,
    vectorize: bool | None = None,
    ray: str | None = None,
    callback: CallbackLike | None = None,
    progress: bool = True,
    **settings: Any,
) -> SweepResult:
    """Train each combination of `grid` with each seed, and rank the combinations.

    Each member is an ordinary run folder. One that diverges is recorded, and the others go on.
    The arguments that are not listed here are those of `train`.

    Args:
        seeds: How many, from `seed` upward; or the seeds themselves.
        grid: Values for settings of `PPOConfig`, as `{"learning_rate": [1e-3, 3e-4]}`.
        out: A new or empty folder. By default, a numbered one in `runs`.
        parallel: The most members that train at once. By default one for each core, or all of
            them under `vmap`.
        vectorize: Whether compiled members train under `vmap`. By default, on an accelerator.
        ray: The address of a Ray cluster on which to train the members, or "auto".
        callback: As for `train`; its metrics also have the `seed` and the `member`'s folder. On a
            CPU, members train side by side only if it is named, as `file.py:name`.
    """
    spec, inputs = PPOSpec.of(
        env,
        env_kwargs=env_kwargs,
        eval_env=eval_env,
        eval_env_kwargs=eval_env_kwargs,
        steps=steps,
        seed=seed,
        config=config,
        settings=settings,
        wrappers=wrappers,
        init=init,
        network=network,
        optimizer=optimizer,
        curiosity_model=curiosity_model,
    )
    listed = list_seeds(seeds, spec.seed)
    combinations = expand_grid(PPOConfig, settings_of(spec.config), grid, len(listed))
    if both := sorted(settings.keys() & (grid or {}).keys()):
        raise InputError(f"{both[0]} is both in the grid and an argument. Give only one.")
    inputs["default_rollout"] &= not grid
    options = SweepOptions(
        parallel=parallel, vectorize=vectorize, ray=ray, callback=callback, progress=progress
    )
    with new_folder(None if out is None else user_path(out), spec.label) as folder:
        return start_sweep(METHOD, spec, combinations, listed, folder, inputs, options).value
