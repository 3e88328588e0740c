"""What spans the methods: opening, continuing and reporting on runs, by their kind."""

import inspect
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surefoot.base.errors import InputError
from surefoot.runs.folder import REPORT, find_runs
from surefoot.runs.kinds import check_product, find_kind, kind_of, module, read_policy, write_report

if TYPE_CHECKING:
    from surefoot.envs.factory import EnvLike
    from surefoot.ppo.agent import NetworkLike
    from surefoot.ppo.loop import Callback

StrPath = str | PathLike[str]
_FOR_ONE_CALL = ("workers", "max_seconds", "eval_episodes")


def load(path: StrPath, network: "NetworkLike | None" = None, *, best: bool = False) -> Any:
    """A run's latest policy, its `best` one in evaluation, or a file from `Policy.save`.

    No code is run or imported, so a network of your own has to be passed again. A streaming run
    gives a `StreamPolicy`, and always its best.
    """
    saved = read_policy(Path(path), best=best)
    if saved.metadata.get("kind") == "optimizer":
        raise InputError(f"{path} is a saved Optimizer. Open it with surefoot.Optimizer.load.")
    kind = find_kind(saved.metadata.get("kind"), path)
    check_product(kind, Path(path), "policy", "controller")
    if kind.product == "controller":
        from surefoot.streaming.policy import StreamPolicy

        return StreamPolicy.from_checkpoint(saved)
    from surefoot.ppo.policy import Policy

    return Policy.from_checkpoint(saved, network)


def resume(
    path: StrPath,
    steps: int | None = None,
    env: "EnvLike | None" = None,
    network: "NetworkLike | None" = None,
    optimizer: Any = None,
    *,
    iterations: int | None = None,
    ray: str | None = None,
    budget: int | None = None,
    fun: Any = None,
    args: tuple[Any, ...] | None = None,
    constraints: Any = None,
    workers: Any = None,
    max_seconds: float | None = None,
    eval_episodes: int | None = None,
    eval_env: "EnvLike | None" = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    curiosity_model: Any = None,
    model: Any = None,
    batches: Any = None,
    validation: Any = None,
    forward: Any = None,
    loss: Any = None,
    score: Any = None,
    cost: Any = None,
    callback: "Callback | None" = None,
    progress: bool = True,
) -> Any:
    """Go on from a run's last checkpoint, to its end or to a new total of `steps`.

    This imports the environment, network and optimiser that the run names. Pass again whatever
    had no importable name, such as a lambda or a live environment. A meta-training run also takes
    a total of `iterations`, and the address of a `ray` cluster. Both return a policy.
    `workers`, `max_seconds` and `eval_episodes` replace the run's own for this call.

    A minimisation takes a new `budget`, and `fun`, `args` and `constraints` if it could
    not name them. It returns what `minimize` does.

    Pruning that was started from Python takes its `model`, `batches` and `validation` again, and
    any function that it could not name. It returns what `prune` does.
    """
    return resume_run(
        Path(path),
        steps=steps,
        iterations=iterations,
        ray=ray,
        budget=budget,
        fun=fun,
        args=args,
        constraints=constraints,
        workers=workers,
        max_seconds=max_seconds,
        eval_episodes=eval_episodes,
        env=env,
        env_kwargs=env_kwargs,
        eval_env=eval_env,
        eval_env_kwargs=eval_env_kwargs,
        network=network,
        optimizer=optimizer,
        curiosity_model=curiosity_model,
        model=model,
        batches=batches,
        validation=validation,
        forward=forward,
        loss=loss,
        score=score,
        cost=cost,
        callback=callback,
        progress=progress,
    )[0]


def report(*paths: StrPath, out: StrPath | None = None) -> Path:
    """Write an HTML report on runs, or on folders of runs, and return its path.

    It goes into the folder if there is one, and otherwise to `report.html` in the current one.
    """
    if not paths:
        raise InputError("A report needs at least one run folder.")
    runs = list({run.resolve(): run for path in paths for run in find_runs(Path(path))}.values())
    target = Path(paths[0] if len(paths) == 1 else "", REPORT) if out is None else Path(out)
    target = target / REPORT if target.is_dir() else target
    if target.suffix.lower() not in (".html", ".htm"):
        raise InputError(
            f"out={str(target)!r} must end in .html. Try {target.with_suffix('.html')}."
        )
    write_report(runs, target)
    return target


def resume_run(path: Path, **arguments: Any) -> Any:
    """Its product and its `summary`. Arguments that are None count as not given."""
    if (method := kind_of(path).resume) is None:
        raise InputError(
            f"{path} is an adapted policy, not a training run. For more updates, adapt it."
        )
    proceed = module(method).proceed
    given = {name: value for name, value in arguments.items() if value is not None}
    changes = {name: given.pop(name) for name in _FOR_ONE_CALL if name in given}
    if foreign := sorted(given.keys() - inspect.signature(proceed).parameters.keys()):
        raise InputError(f"{foreign[0]} does not apply to the kind of run in {path}. Leave it out.")
    return proceed(path, changes=changes, **given)
