"""`surefoot.tune`."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surefoot.base.checks import require, whole_number
from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath, user_path
from surefoot.ppo.config import PPOConfig
from surefoot.ppo.spec import Kwargs, PPOSpec
from surefoot.runs.algorithm import CallbackLike, RunResult
from surefoot.runs.folder import new_folder
from surefoot.tuning.result import TuneResult
from surefoot.tuning.search_space import Variables, read_variables
from surefoot.tuning.spec import MAX_TRIALS, TuneSpec

if TYPE_CHECKING:
    from surefoot.core.optimizers import UserOptimizer
    from surefoot.core.trees import ModuleLike
    from surefoot.envs.factory import EnvLike
    from surefoot.envs.wrappers import Wrappers
    from surefoot.ppo.policy import Policy


def tune(
    env: "EnvLike",
    steps: int | None = None,
    *,
    trials: int = 30,
    space: Mapping[str, object] | None = None,
    confirm_seeds: int = 5,
    early_stopping: bool = True,
    seed: int = 0,
    out: StrPath | None = None,
    config: PPOConfig | None = None,
    init: "Policy | StrPath | None" = None,
    eval_env: "EnvLike | None" = None,
    env_kwargs: Kwargs | None = None,
    wrappers: "Wrappers | None" = None,
    eval_env_kwargs: Kwargs | None = None,
    network: "ModuleLike | str | None" = None,
    optimizer: "UserOptimizer | str | None" = None,
    curiosity_model: "ModuleLike | str | None" = None,
    parallel: int | None = None,
    ray: str | None = None,
    callback: CallbackLike | None = None,
    progress: bool = True,
    **settings: Any,
) -> TuneResult:
    """Search PPO's hyperparameters by Bayesian optimisation, and confirm the best on fresh seeds.

    The baseline is what `train` would do with the same arguments. The arguments that are not
    listed here are those of `sweep`.

    Args:
        steps: The length of each trial. Tune at the length that you will train for.
        trials: How many settings are tried, each with a seed of its own from `seed` upward.
        space: For each setting to search, a tuple `(low, high)` or a list of choices. It replaces
            the default space.
        confirm_seeds: On how many more seeds the best settings and the baseline are then trained.
        early_stopping: Stop a trial that is below the median after a quarter or half of its steps.
        parallel: The most trials that train at once. Only with 1 does one seed give one result.
        settings: These are fixed, and left out of the default space. After `max_seconds`, no
            further trial starts.
    """
    base, inputs = PPOSpec.of(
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
    return start_tuning(
        base,
        None if out is None else user_path(out),
        trials=trials,
        space={} if space is None else read_variables(space, lists_are_choices=True),
        fixed=list(settings),
        confirm_seeds=confirm_seeds,
        early_stopping=early_stopping,
        parallel=parallel,
        ray=ray,
        callback=callback,
        progress=progress,
        **inputs,
    ).value


def start_tuning(
    base: PPOSpec,
    out: Path | None,
    *,
    trials: int,
    space: Variables,
    fixed: Collection[str],
    confirm_seeds: int,
    early_stopping: bool,
    **inputs: Any,
) -> RunResult[TuneResult]:
    from surefoot.tuning.driver import METHOD

    if both := sorted(space.keys() & fixed):
        raise InputError(f"{both[0]} is both in the search space and fixed. Give only one.")
    require(early_stopping in (True, False), "early_stopping", early_stopping, "be a bool", True)
    seeds = whole_number("confirm_seeds", confirm_seeds, least=0)
    require(seeds <= MAX_TRIALS, "confirm_seeds", seeds, f"be at most {MAX_TRIALS:,}", 5)
    spec = TuneSpec.around(
        base,
        trials=whole_number("trials", trials, least=1),
        space=space,
        confirm_seeds=seeds,
        early_stopping=bool(early_stopping),
    )
    with new_folder(out, f"tune-{spec.label.rpartition('/')[2]}") as folder:
        return METHOD.start(spec, folder, fixed=tuple(fixed), **inputs)
