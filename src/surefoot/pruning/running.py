"""`prune`, and starting, resuming and opening its runs."""

import contextlib
import dataclasses
import hashlib
import time
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.base.checks import check_names, whole_number
from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.base.extras import missing_extra
from surefoot.base.seeds import derive_seed
from surefoot.pruning.config import PruneConfig
from surefoot.pruning.figures import Report
from surefoot.pruning.job import KIND, Job, read_job_record
from surefoot.runs.checkpoint import Checkpoint, read_checkpoint
from surefoot.runs.folder import PRUNED, RunFolder, read_record, require_empty_dir
from surefoot.runs.recorder import recording

try:
    import torch
    import torch_pruning  # noqa: F401
except ImportError as error:
    raise missing_extra("prune", "Pruning") from error

from surefoot.pruning.data import read_samples
from surefoot.pruning.pipeline import FIRST, Pipeline
from surefoot.pruning.preparation import prepare
from surefoot.pruning.result import Pruned, rebuilt, saved_cuts, saved_weights, weight_arrays
from surefoot.pruning.sources.sources import Sources
from surefoot.pruning.subject import check_model, ignored_names
from surefoot.pruning.task import Task

CHECKPOINT_SECONDS = 10.0


class Finished(NamedTuple):
    result: Pruned
    summary: dict[str, Any]


def prune(
    model: torch.nn.Module,
    batches: Any,
    params: float | None = None,
    *,
    seed: int = 0,
    out: str | PathLike[str] | None = None,
    config: PruneConfig | None = None,
    validation: Any = None,
    ignore: Any = (),
    forward: Callable[[Any, Any], Any] | None = None,
    loss: Callable[[Any, Any], Any] | None = None,
    score: Callable[[Any, Any], Any] | None = None,
    cost: Callable[[Any], float] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Pruned:
    """A smaller copy of `model` that is within a budget, as `.model`, with its `.report`.

    Args:
        model: A trained network. It is never changed.
        batches: A DataLoader or a list, of `(inputs, labels)` or of inputs alone.
        params: The most parameters to keep, as a share up to 1 or as a count.
        out: A folder for the run, so that it can be resumed. By default nothing is written.
        validation: Batches to report on. By default a part of `batches` is held out.
        ignore: Layers that keep their output channels: modules, names or patterns.
        forward: `forward(model, inputs)`, if the model is not simply called on its inputs.
        loss: `loss(outputs, labels)`. By default, the distance from the dense model's outputs.
        score: `score(outputs, labels)` over all held-out samples; higher is better.
        cost: `cost(model)`, such as its latency, to be held to `cost_share` or `cost_limit`.
        settings: Any of `PruneConfig`'s, such as `macs`, `seconds`, `finetune_seconds`, `search`
            and `round_to`. They win over `config`.
    """
    check_names(settings, PruneConfig.names(), where="prune")
    if not isinstance(config, PruneConfig | None):
        raise InputError(f"config={config!r:.200} must be a surefoot.pruning.PruneConfig.")
    check_model(model)
    settings |= {} if params is None else {"params": params}
    job = Job(
        model=model,
        batches=batches,
        validation=validation,
        config=dataclasses.replace(config, **settings) if config else PruneConfig(**settings),
        seed=whole_number("seed", seed, least=0),
        ignore=ignored_names(model, ignore),
        forward=forward,
        loss=loss,
        score=score,
        cost=cost,
    )
    return start(job, None if out is None else Path(out), shown=progress).result


def load(path: str | PathLike[str], model: torch.nn.Module) -> torch.nn.Module:
    """The pruned network in a run or a saved file. `model` is a dense one, which is only copied."""
    check_model(model)
    saved = _read_result(Path(path))
    return rebuilt(model, saved_cuts(saved), saved_weights(saved), path)


def start(job: Job, out: Path | None, *, shown: bool) -> Finished:
    if out is not None:
        require_empty_dir(out)
    with _isolated(job.seed):
        pipeline = _pipeline(job, FIRST, shown)
        if out is None:
            return _finished(pipeline.run(None, shown), out)
        with RunFolder.create(out, job.to_record(_fingerprint(job.model)), FIRST) as folder:
            return _record(pipeline, folder, FIRST, shown)


def proceed(
    path: Path,
    model: Any = None,
    batches: Any = None,
    validation: Any = None,
    forward: Any = None,
    loss: Any = None,
    score: Any = None,
    cost: Any = None,
    changes: dict[str, Any] | None = None,
    progress: bool = True,
) -> Finished:
    check_names(changes or {}, [], where="A pruning run that is resumed")
    functions = {"forward": forward, "loss": loss, "score": score, "cost": cost}
    job = _recorded_job(path, model=model, batches=batches, validation=validation, **functions)
    with RunFolder(path) as folder, _isolated(job.seed):
        if (path / PRUNED).exists():
            return _finished(_reopen(path, job), path)
        if _fingerprint(job.model) != read_record(path)["model"]["fingerprint"]:
            raise InputError(f"The model's weights are not those that {path} began with.")
        saved = folder.read_checkpoint()
        return _record(_pipeline(job, saved, progress), folder, saved, progress)


def export_run(path: Path, file: Path) -> float:
    if not read_job_record(path)["sources"]:
        raise InputError(f"{path} was made from Python, so export it there: result.export(file).")
    return _reopen(path, _recorded_job(path)).export(file)


def _pipeline(job: Job, saved: Checkpoint, shown: bool) -> Pipeline:
    began = time.monotonic()
    prepared = prepare(job)
    if shown:
        bench = prepared.bench
        log_message(
            f"Groups of channels to prune: {len(bench.groups)}. Layers left alone: "
            f"{len(bench.left_alone)}. Repairing the uniform baseline."
        )
    return Pipeline(job, prepared, began, saved)


def _record(pipeline: Pipeline, folder: RunFolder, saved: Checkpoint, shown: bool) -> Finished:
    with recording(folder, saved, CHECKPOINT_SECONDS) as recorder:
        result = pipeline.run(recorder, shown)
        result.save(folder.path / PRUNED)
    return _finished(result, folder.path)


def _finished(result: Pruned, path: Path | None) -> Finished:
    return Finished(result, result.report.to_json() | {"path": str(path)})


def _recorded_job(path: Path, **given: Any) -> Job:
    record = read_job_record(path)
    given = {name: value for name, value in given.items() if value is not None}
    if record["sources"] and not {"model", "batches"} <= given.keys():
        given = Sources(**record["sources"]).open(record["seed"]) | given
    job = Job.from_record(record, **given)
    check_model(job.model)
    return job


def _reopen(path: Path, job: Job) -> Pruned:
    saved = _read_result(path)
    cuts, example = saved_cuts(saved), read_samples(job.batches, "batches", 0, most=4)[0].first(3)
    model = rebuilt(job.model, cuts, saved_weights(saved), path)
    report = Report.from_json(saved.metadata["report"])
    return Pruned(model, report, cuts, Task(job.function("forward")), example.inputs)


def _read_result(path: Path) -> Checkpoint:
    if not path.is_file() and read_record(path)["kind"] == KIND and not (path / PRUNED).exists():
        raise InputError(f"{path} has not finished, so it has no model yet. Resume it.")
    saved = read_checkpoint(path if path.is_file() else path / PRUNED)
    if saved.metadata.get("kind") != KIND:
        raise InputError(f"{path} is not a pruned network. For a policy, use surefoot.load.")
    return saved


def _fingerprint(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for array in weight_arrays(model).values():
        digest.update(array.tobytes())
    return digest.hexdigest()


@contextlib.contextmanager
def _isolated(seed: int) -> Iterator[None]:
    """PyTorch's generator follows `seed` inside, and the caller's is as it was afterwards."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices), torch.inference_mode(False), torch.no_grad():
        torch.default_generator.manual_seed(derive_seed(seed, "pruning"))
        if devices:
            torch.cuda.manual_seed_all(derive_seed(seed, "pruning"))
        yield
