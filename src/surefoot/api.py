"""What spans the methods: loading, resuming and reporting on runs, by their kind."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath, user_path
from surefoot.base.user_code import load_object
from surefoot.runs.algorithm import CallbackLike, RunResult
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.folder import BEST, REPORT, find_runs, is_file, read_model, read_record
from surefoot.runs.grid import SweepRecord
from surefoot.runs.launch import Method
from surefoot.runs.notebook import ReportPath
from surefoot.runs.ranking import build_page, rank
from surefoot.runs.report import Report
from surefoot.runs.sweep import resume_sweep
from surefoot.runs.trainer import SweepOptions

if TYPE_CHECKING:
    import torch

    from surefoot.core.optimizers import UserOptimizer
    from surefoot.core.trees import ModuleLike
    from surefoot.envs.factory import EnvLike
    from surefoot.envs.wrappers import Wrappers


class Kind(NamedTuple):
    """Both are named, not imported: a method may need JAX or PyTorch, and its report neither."""

    method_name: str
    report_name: str
    artifact: Literal["policy", "controller", "point", "model", "settings"]

    @property
    def method(self) -> Method:
        return load_object(f"surefoot.{self.method_name}")

    @property
    def report(self) -> Report[Any]:
        return load_object(f"surefoot.{self.report_name}")


KINDS = {
    "ppo": Kind("ppo.training:METHOD", "ppo.report:REPORT", "policy"),
    "meta": Kind("meta.training:METHOD", "meta.report:REPORT", "policy"),
    "adapt": Kind("meta.adaptation:METHOD", "meta.report:ADAPT_REPORT", "policy"),
    "minimize": Kind("blackbox.api:METHOD", "blackbox.report:REPORT", "point"),
    "tune": Kind("tuning.driver:METHOD", "tuning.report:REPORT", "settings"),
    "stream": Kind("streaming.training:METHOD", "streaming.report:REPORT", "controller"),
    "stream-adapt": Kind(
        "streaming.adaptation:METHOD", "streaming.report:ADAPT_REPORT", "controller"
    ),
    "prune": Kind("pruning.api:METHOD", "pruning.report:REPORT", "model"),
}
_NOT_A_POLICY = {
    "controller": "is a bitrate controller. See surefoot stream --help.",
    "point": "is a minimisation, which has no policy. Try surefoot report.",
    "settings": "is a search of hyperparameters. Name one of the runs in it.",
    "model": "is a pruned network, not a policy. Open it with surefoot.pruning.load(path, model).",
}


def load(path: StrPath, network: "ModuleLike | str | None" = None, *, best: bool = False) -> Any:
    """The policy that a run has reached, its `best` in evaluation, or one from `Policy.save`.

    No code is run or imported, so a network of your own has to be passed again. A streaming run
    gives a `StreamPolicy`, and always its best.
    """
    saved = read_policy(user_path(path), best=best)
    if KINDS[saved.metadata["kind"]].artifact == "controller":
        from surefoot.streaming.policy import StreamPolicy

        return StreamPolicy.from_checkpoint(saved)
    from surefoot.ppo.policy import Policy

    return Policy.from_checkpoint(saved, network)


def resume(
    path: StrPath,
    steps: int | None = None,
    env: "EnvLike | None" = None,
    network: "ModuleLike | str | None" = None,
    optimizer: "UserOptimizer | str | None" = None,
    *,
    iterations: int | None = None,
    ray: str | None = None,
    parallel: int | None = None,
    vectorize: bool | None = None,
    budget: int | None = None,
    trials: int | None = None,
    fun: Callable[..., object] | str | None = None,
    args: tuple[object, ...] | None = None,
    constraints: object = None,
    workers: int | Executor | tuple[Executor, int] | None = None,
    max_seconds: float | None = None,
    eval_episodes: int | None = None,
    eval_env: "EnvLike | None" = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    wrappers: "Wrappers | None" = None,
    curiosity_model: "ModuleLike | str | None" = None,
    model: "torch.nn.Module | None" = None,
    batches: Iterable[object] | None = None,
    validation: Iterable[object] | None = None,
    forward: Callable[..., object] | str | None = None,
    loss: Callable[..., object] | str | None = None,
    score: Callable[..., object] | str | None = None,
    cost: Callable[..., object] | str | None = None,
    callback: CallbackLike | None = None,
    progress: bool = True,
) -> Any:
    """Resume from a run's last checkpoint, to its end or to a new total of `steps`.

    This imports the environment, network and optimiser that the run names. Pass again whatever
    had no importable name, such as a lambda or an environment instance, and the address of any
    `ray` cluster. A meta-training run also takes a total of `iterations`. Both return a policy.
    `workers`, `max_seconds` and `eval_episodes` replace the run's own for this call.

    A sweep resumes as a whole, takes `parallel` and `vectorize`, and returns what `sweep` does.
    A search of hyperparameters takes `parallel` and a new total of `trials`.

    A minimisation takes a new `budget`, and `fun`, `args` and `constraints` if it could
    not name them. It returns what `minimize` does.

    Pruning that was started from Python takes its `model`, `batches` and `validation` again, and
    any function that it could not name. It returns what `prune` does.
    """
    arguments = dict(locals())
    folder = user_path(arguments.pop("path"))
    return resume_folder(folder, **arguments).value


def resume_folder(folder: Path, **arguments: Any) -> RunResult[Any]:
    """Resume a run or a sweep."""
    if (record := SweepRecord.find(folder)) is None:
        return kind_of(folder).method.resume(folder, **arguments)
    names = arguments.keys() & {field.name for field in dataclasses.fields(SweepOptions)}
    options = SweepOptions(**{name: arguments.pop(name) for name in names})
    return resume_sweep(_find_kind(record.kind, folder).method, folder, record, arguments, options)


def report(*paths: StrPath, out: StrPath | None = None) -> Path:
    """Write an HTML report on runs, or on folders of runs, and return its path.

    It goes into the folder if there is one, and otherwise to `report.html` in the current one.
    In a notebook, the path shows as the report itself.
    """
    if not paths:
        raise InputError("A report needs at least one run folder.")
    folders = [user_path(path) for path in paths]
    runs = {run.resolve(): run for folder in folders for run in find_runs(folder)}
    if out is None:
        out = folders[0] if len(folders) == 1 else Path()
    target = user_path(out)
    target = target / REPORT if os.path.isdir(target) else target  # noqa: PTH112
    if target.suffix.lower() not in (".html", ".htm"):
        raise InputError(
            f"out={str(target)!r} must end in .html. Try {target.with_suffix('.html')}."
        )
    if len(folders) == 1 and (record := SweepRecord.find(folders[0])):
        sweep_report = _find_kind(record.kind, folders[0]).report
        result = rank(folders[0], record, sweep_report)
        if {member.path.resolve() for member in result.members} == runs.keys():
            build_page(result, sweep_report).write(target)
            return ReportPath(target)
    by_kind = defaultdict(list)
    for run in runs.values():
        by_kind[kind_of(run)].append(run)
    page, *others = (kind.report.build(paths) for kind, paths in by_kind.items())
    for other in others:
        page.extend(other)
    page.write(target)
    return ReportPath(target)


def kind_of(run: Path) -> Kind:
    return _find_kind(read_record(run)["kind"], run)


def require_artifact(kind: Kind, path: Path, *wanted: str) -> None:
    if kind.artifact not in wanted:
        raise InputError(f"{path} {_NOT_A_POLICY[kind.artifact]}")


def read_policy(path: Path, *, best: bool = False) -> Checkpoint:
    """A policy file; or a run's policy, or its `best`. A controller is always its run's best."""
    if not is_file(path):
        require_artifact(kind := kind_of(path), path, "policy", "controller")
        best = (path / BEST).exists() if kind.artifact == "controller" else best
    saved = read_model(path, best=best)
    if saved.metadata.get("kind") == "optimizer":
        raise InputError(f"{path} is a saved Optimizer. Open it with surefoot.Optimizer.load.")
    require_artifact(_find_kind(saved.metadata.get("kind"), path), path, "policy", "controller")
    return saved


def _find_kind(name: object, path: Path) -> Kind:
    if not isinstance(name, str) or name not in KINDS:
        raise InputError(
            f"{path} is of a kind, {name!r}, that this Surefoot does not know. Upgrade it."
        )
    return KINDS[name]
