"""`prune` and `load`, and starting, resuming and exporting pruning runs."""

import dataclasses
import hashlib
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from surefoot.base.checks import check_names, whole_number
from surefoot.base.console import log_message
from surefoot.base.errors import InputError
from surefoot.base.extras import missing_extra
from surefoot.base.paths import StrPath, user_path, wrap_read_error
from surefoot.pruning.config import PruneConfig
from surefoot.pruning.job import KIND, Job, read_job_record
from surefoot.pruning.summary import Report
from surefoot.runs.checkpoint import Checkpoint, read_checkpoint
from surefoot.runs.folder import PRUNED, RunFolder, read_record, require_empty_dir
from surefoot.runs.metrics import Metrics
from surefoot.runs.recorder import recording

try:
    import torch_pruning  # noqa: F401
    from torch import nn
except ImportError as error:
    raise missing_extra("prune", "Pruning") from error

from surefoot.pruning.data import read_samples
from surefoot.pruning.isolation import isolated, seeded
from surefoot.pruning.pipeline import INITIAL_CHECKPOINT, Pipeline
from surefoot.pruning.result import Pruned, rebuild, saved_indices, saved_weights, weight_arrays
from surefoot.pruning.setup import set_up
from surefoot.pruning.sources.sources import Sources
from surefoot.pruning.task import ForwardFn, MetricFn, Task
from surefoot.pruning.working_copy import check_model, ignored_names

CHECKPOINT_SECONDS = 10.0


class Finished(NamedTuple):
    result: Pruned
    summary: Metrics


def prune(
    model: nn.Module,
    batches: Iterable[object],
    params: float | None = None,
    *,
    seed: int = 0,
    out: StrPath | None = None,
    config: PruneConfig | None = None,
    validation: Iterable[object] | None = None,
    ignore: str | nn.Module | Iterable[str | nn.Module] = (),
    forward: ForwardFn | None = None,
    loss: MetricFn | None = None,
    score: MetricFn | None = None,
    cost: Callable[[nn.Module], float] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Pruned:
    """Remove channels from a copy of `model` until it is within a budget.

    The result has the smaller network as `.model`, and its metrics as `.report`. Calls from
    several threads run one after another.

    Args:
        model: A trained network. It is never changed.
        batches: A DataLoader or a list, of `(inputs, labels)` or of inputs alone.
        params: The most parameters to keep, as a fraction up to 1 or as a count.
        out: A folder for the run, so that it can be resumed. By default nothing is written.
        validation: Batches to report on. By default a part of `batches` is held out.
        ignore: Layers that keep their output channels, as modules, names or patterns.
        forward: `forward(model, inputs)`, if the model is not simply called on its inputs.
        loss: `loss(outputs, labels)`. The default is a distillation loss from the dense outputs.
        score: `score(outputs, labels)` over all held-out samples, for which higher is better.
        cost: `cost(model)`, such as its latency, to be held to `cost_share` or `cost_limit`.
        settings: Any field of `PruneConfig`, such as `macs`, `seconds`, `finetune_seconds`,
            `search` and `round_to`. They override `config`.
    """
    check_names(settings, PruneConfig.names(), where="prune")
    if not isinstance(config, PruneConfig | None):
        raise InputError(f"config={config!r:.200} must be a surefoot.pruning.PruneConfig.")
    check_model(model)
    if params is not None:
        settings["params"] = params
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
    return start(job, None if out is None else user_path(out), progress=progress).result


def load(path: StrPath, model: nn.Module) -> nn.Module:
    """Load the pruned network of a run or a saved file, onto a copy of the dense `model`."""
    check_model(model)
    saved = _read_result(user_path(path))
    return rebuild(model, saved_indices(saved), saved_weights(saved), path)


def start(job: Job, out: Path | None, *, progress: bool) -> Finished:
    if out is not None:
        require_empty_dir(out)
    with seeded(job.seed):
        pipeline = _make_pipeline(job, INITIAL_CHECKPOINT, progress)
        if out is None:
            return _finished(pipeline.run(None, progress), out)
        record = job.to_record(_fingerprint(job.model))
        with RunFolder.create(out, record, INITIAL_CHECKPOINT) as folder:
            return _run_in_folder(pipeline, folder, INITIAL_CHECKPOINT, progress)


def proceed(
    path: Path,
    model: nn.Module | None = None,
    batches: Iterable[object] | None = None,
    validation: Iterable[object] | None = None,
    forward: ForwardFn | str | None = None,
    loss: MetricFn | str | None = None,
    score: MetricFn | str | None = None,
    cost: Callable[[nn.Module], float] | str | None = None,
    changes: dict[str, object] | None = None,
    progress: bool = True,
) -> Finished:
    check_names(changes or {}, [], where="A pruning run that is resumed")
    functions = {"forward": forward, "loss": loss, "score": score, "cost": cost}
    job = _recorded_job(path, model=model, batches=batches, validation=validation, **functions)
    with RunFolder(path) as folder, seeded(job.seed):
        if (path / PRUNED).exists():
            return _finished(_reopen(path, job), path)
        if _fingerprint(job.model) != read_record(path)["model"]["fingerprint"]:
            raise InputError(f"The model's weights are not those that {path} began with.")
        saved = folder.read_checkpoint()
        return _run_in_folder(_make_pipeline(job, saved, progress), folder, saved, progress)


def export_run(path: Path, file: Path) -> float:
    path = user_path(path)
    if not read_job_record(path)["sources"]:
        raise InputError(f"{path} was made from Python, so export it there: result.export(file).")
    return _reopen(path, _recorded_job(path)).export(file)


def _make_pipeline(job: Job, saved: Checkpoint, progress: bool) -> Pipeline:
    start_time = time.monotonic()
    setup = set_up(job)
    if progress:
        log_message(
            f"Groups of channels to prune: {len(setup.context.groups)}. Layers left alone: "
            f"{len(setup.context.skipped)}. Building the uniform baseline."
        )
    return Pipeline(job, setup, start_time, saved)


def _run_in_folder(
    pipeline: Pipeline, folder: RunFolder, saved: Checkpoint, progress: bool
) -> Finished:
    with recording(folder, saved, CHECKPOINT_SECONDS) as recorder:
        result = pipeline.run(recorder, progress)
        result.save(folder.path / PRUNED)
    return _finished(result, folder.path)


def _finished(result: Pruned, path: Path | None) -> Finished:
    return Finished(result, result.report.to_json() | {"path": str(path)})


def _recorded_job(path: Path, **overrides: object) -> Job:
    record = read_job_record(path)
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if record["sources"] and not {"model", "batches"} <= overrides.keys():
        with isolated():  # Building a model draws its initial weights.
            overrides = Sources(**record["sources"]).open(record["seed"])._asdict() | overrides
    job = Job.from_record(record, **overrides)
    check_model(job.model)
    return job


def _reopen(path: Path, job: Job) -> Pruned:
    saved = _read_result(path)
    kept = saved_indices(saved)
    samples, _ = read_samples(job.batches, "batches", seed=0, limit=4)
    model = rebuild(job.model, kept, saved_weights(saved), path)
    report = Report.from_json(saved.metadata["report"])
    task = Task(forward=job.function("forward"))
    return Pruned(model, report, kept, task, samples.first(3).inputs)


def _read_result(path: Path) -> Checkpoint:
    with wrap_read_error(path):
        file = path if path.is_file() else path / PRUNED
        if file != path and read_record(path)["kind"] == KIND and not file.exists():
            raise InputError(f"{path} has not finished, so it has no model yet. Resume it.")
        if file.exists():
            file.open("rb").close()  # safetensors would not say why it cannot be opened.
    saved = read_checkpoint(file)
    if saved.metadata.get("kind") != KIND:
        raise InputError(f"{path} is not a pruned network. For a policy, use surefoot.load.")
    return saved


def _fingerprint(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for array in weight_arrays(model.state_dict()).values():
        digest.update(array.tobytes())
    return digest.hexdigest()
