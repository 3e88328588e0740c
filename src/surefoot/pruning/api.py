"""`prune` and `load`, and starting, resuming and exporting pruning runs."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from surefoot.base.checks import apply_settings, whole_number
from surefoot.base.errors import InputError
from surefoot.base.extras import missing_extra
from surefoot.base.paths import StrPath, user_path
from surefoot.base.user_code import code_name, resolve, resolve_override
from surefoot.pruning.config import PruneConfig
from surefoot.pruning.report import REPORT
from surefoot.pruning.spec import ModelRecord, PruneSpec, Sources
from surefoot.pruning.summary import Report
from surefoot.runs.algorithm import Callback, CallbackLike, Driver, RunContext, RunResult
from surefoot.runs.checkpoint import Checkpoint, read_checkpoint
from surefoot.runs.folder import PRUNED, is_file, read_record
from surefoot.runs.launch import Method
from surefoot.runs.spec import library_versions, read_spec

try:
    import torch_pruning  # noqa: F401
    from torch import nn
except ImportError as error:
    raise missing_extra("prune", "Pruning") from error

from surefoot.pruning.checks import check_model, ignored_names
from surefoot.pruning.clock import Clock
from surefoot.pruning.context import PruningContext
from surefoot.pruning.data import read_samples
from surefoot.pruning.isolation import seeded
from surefoot.pruning.pipeline import FINISHED, Pipeline
from surefoot.pruning.pretrained import from_pretrained as from_pretrained
from surefoot.pruning.pretrained import is_pretrained
from surefoot.pruning.result import Pruned, rebuild, saved_indices, saved_weights, weight_arrays
from surefoot.pruning.samples import typical
from surefoot.pruning.sources import open_sources, with_absolute_paths
from surefoot.pruning.task import CostFn, ForwardFn, MetricFn, Task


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
    cost: CostFn | None = None,
    callback: CallbackLike | None = None,
    progress: bool = True,
    **settings: Any,
) -> Pruned:
    """Remove channels, heads and blocks from a copy of `model` until it is within a budget.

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
        callback: Called as `callback(metrics, model)` after each step; True stops the run. `model`
            is the network in fine-tuning, and None during the search.
        settings: Any field of `PruneConfig`, such as `macs`, `speedup`, `max_drop`, `seconds`,
            `hf_compatible` and `metric`. They override `config`.
    """
    check_model(model)
    if params is not None:
        settings["params"] = params
    config = apply_settings(PruneConfig, config, settings, where="prune")
    functions = {"forward": forward, "loss": loss, "score": score, "cost": cost}
    spec = new_spec(config, seed, ignored_names(model, ignore), None, functions)
    inputs = {"model": model, "batches": batches, "validation": validation} | functions
    return METHOD.start(spec, out, callback=callback, progress=progress, **inputs).value


def load(path: StrPath, model: nn.Module) -> nn.Module:
    """Load the pruned network of a run or a saved file, onto a copy of the dense `model`."""
    check_model(model)
    saved = _read_result(user_path(path))
    return rebuild(model, saved_indices(saved), saved_weights(saved), path)


def export_run(path: Path, file: Path) -> float | None:
    """Write ONNX, and return its relative error; or write a Hugging Face model's folder."""
    spec = read_spec(path, PruneSpec)
    if spec.sources is None:
        raise InputError(f"{path} was made from Python, so export it there: result.export(file).")
    model, batches, _, processor = open_sources(spec.sources, spec.seed)
    result = _reopen(path, model, batches, Task(forward=resolve(spec.forward)))
    if is_pretrained(model) and not file.suffix[1:].isalpha():
        result.save_pretrained(file, processor)
        return None
    return result.export(file)


def new_spec(
    config: PruneConfig,
    seed: int,
    ignore: list[str],
    sources: Sources | None,
    functions: Mapping[str, object],
) -> PruneSpec:
    """What depends on the model and the data is filled in once they are open."""
    return PruneSpec(
        model=ModelRecord("", ""),
        validates=False,
        config=config,
        seed=whole_number("seed", seed, least=0),
        ignore=ignore,
        sources=sources,
        schedule=None,
        versions=library_versions("torch", "torch-pruning"),
        resolved={},
        **{name: code_name(function) for name, function in functions.items()},
    )


@dataclasses.dataclass
class _FinishedRun(Driver):
    spec: PruneSpec
    result: Pruned

    def run(self, callback: Callback | None) -> RunResult[Pruned]:
        return RunResult(self.result, self.result.report.to_json() | {"stopped_by": FINISHED})


def _open_run(
    spec: PruneSpec,
    run: RunContext,
    *,
    model: nn.Module | None = None,
    batches: Iterable[object] | None = None,
    validation: Iterable[object] | None = None,
    forward: ForwardFn | str | None = None,
    loss: MetricFn | str | None = None,
    score: MetricFn | str | None = None,
    cost: CostFn | str | None = None,
) -> Pipeline | _FinishedRun:
    """The keyword arguments replace what the spec names, or could not name."""
    if spec.sources and (model is None or batches is None):
        named_model, named_batches, named_validation, _ = open_sources(spec.sources, spec.seed)
        model = named_model if model is None else model
        batches = named_batches if batches is None else batches
        validation = named_validation if validation is None else validation
    if run.resumed and (
        model is None or batches is None or (spec.validates and validation is None)
    ):
        more = ", validation=..." if spec.validates else ""
        raise InputError(
            "This run was started from Python, so pass its inputs again: "
            f"surefoot.resume(path, model=..., batches=...{more})."
        )
    model = check_model(model)
    task = _load_task(spec, forward=forward, loss=loss, score=score, cost=cost)
    run.resources.enter_context(seeded(spec.seed))
    if run.path is not None and run.resumed:
        saved = _read_result(run.path) if (run.path / PRUNED).exists() else None
        if saved and saved.metadata.get("stopped_by", FINISHED) == FINISHED:
            return _FinishedRun(spec, _reopen(run.path, model, batches, task))
        if _fingerprint(model) != spec.model.fingerprint:
            raise InputError(f"The model's weights are not those that {run.path} began with.")
    else:
        label = type(model).__name__
        if spec.sources:
            sources = with_absolute_paths(spec.sources)
            label = Path(sources.model).name
            spec = spec.replace(sources=sources, ignore=ignored_names(model, spec.ignore))
        record = ModelRecord(label, "" if run.path is None else _fingerprint(model))
        spec = spec.replace(model=record, validates=validation is not None)
    clock = Clock(spec.config.seconds, run.notify, run.began)
    return Pipeline(spec, run, PruningContext(spec, model, task, batches, validation, clock))


def _load_task(spec: PruneSpec, **given: object) -> Task:
    functions = {}
    for name, override in given.items():
        code = resolve_override(getattr(spec, name), override, name)
        functions[name] = resolve(code)
        if code is not None and not callable(functions[name]):
            raise InputError(f"{name}={code!r:.200} must be a function.")
    if spec.config.limits_cost != (functions["cost"] is not None):
        raise InputError(
            "cost and its limit go together. Give cost=your_measure, and cost_share=0.5 or "
            "cost_limit in its own unit."
        )
    return Task(**functions)


def _reopen(path: Path, model: nn.Module, batches: object, task: Task) -> Pruned:
    saved = _read_result(path)
    samples, _ = read_samples(batches, "batches", seed=0, limit=4)
    task = dataclasses.replace(task, example=typical(samples, 3))
    report = Report.from_json(saved.metadata["report"])
    kept = saved_indices(saved)
    return Pruned(rebuild(model, kept, saved_weights(saved), path), report, kept, task, model)


def _read_result(path: Path) -> Checkpoint:
    file = path if is_file(path) else path / PRUNED
    if file != path and read_record(path)["kind"] == PruneSpec.kind and not is_file(file):
        raise InputError(f"{path} has not finished, so it has no model yet. Resume it.")
    saved = read_checkpoint(file)
    if saved.metadata.get("kind") != PruneSpec.kind:
        raise InputError(f"{path} is not a pruned network. For a policy, use surefoot.load.")
    return saved


def _fingerprint(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for array in weight_arrays(model).values():
        digest.update(array.tobytes())
    return digest.hexdigest()


METHOD = Method(_open_run, REPORT)
