"""Starting a run, and resuming one. Every kind of run goes through here."""

import contextlib
import inspect
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from surefoot.base.compile_time import announce_compilations
from surefoot.base.console import log_message, warn
from surefoot.base.errors import InputError, explain_out_of_memory
from surefoot.base.fingerprint import fingerprint
from surefoot.base.paths import StrPath, user_path
from surefoot.base.user_code import importable_name, resolve
from surefoot.runs.algorithm import Algorithm, Callback, CallbackLike, Driver, RunContext, RunResult
from surefoot.runs.folder import (
    REPORT,
    RunFolder,
    read_record,
    require_empty_dir,
    write_record,
)
from surefoot.runs.loop import TrainingLoop
from surefoot.runs.report import Report
from surefoot.runs.spec import RunSpec, read_spec

SETTINGS_FOR_ONE_CALL = {"workers", "max_seconds", "eval_episodes"}


@dataclass(frozen=True)
class Method:
    """A kind of run: how it is built from its spec, and how it is reported."""

    build: Callable[..., Algorithm[Any] | Driver]
    """Called as `build(spec, context, **inputs)`."""
    report: Report[Any]
    result_callbacks: bool = False
    """Whether a callback may take the result alone, as SciPy's do. Then only True stops."""
    vectorize: Callable[[Sequence[tuple[Any, Any]]], None] | None = None
    """Given algorithms with their states, lets them compute together as they step in turns."""
    fills_cluster: bool = False
    """Whether one run can use a whole Ray cluster, so that a sweep's members take turns on it."""

    def start(
        self,
        spec: RunSpec,
        out: StrPath | None,
        *,
        callback: CallbackLike | None = None,
        progress: bool = True,
        **inputs: object,
    ) -> RunResult[Any]:
        """Run it, in the new or empty folder `out`; or without one, writing nothing."""
        loaded = self.load_callback(callback)
        with _open_context(None if out is None else user_path(out), progress, callback) as context:
            driver = self._create(spec, context, inputs)
            return self._run(driver, context, loaded)

    def prepare(self, spec: RunSpec, out: Path, **inputs: object) -> RunSpec:
        """Make the run's folder, and leave all of the work to `resume`."""
        with _open_context(out, progress=False) as context:
            return self._create(spec, context, inputs).spec

    def resume(
        self,
        path: Path,
        *,
        callback: CallbackLike | None = None,
        progress: bool = True,
        **overrides: object,
    ) -> RunResult[Any]:
        """Continue from the last checkpoint. Overrides that are None count as not given."""
        loaded = self.load_callback(callback)
        with _open_context(path, progress, callback, resumed=True) as context:
            return self._run(self.reopen(context, overrides), context, loaded)

    def reopen(self, context: RunContext, overrides: Mapping[str, object]) -> Driver:
        """The run in the context's folder, ready to continue."""
        path = context.path
        assert path is not None
        recorded = read_spec(path, self.report.spec)
        given = {name: value for name, value in overrides.items() if value is not None}
        parameters = inspect.signature(self.build).parameters.keys()
        for_this_call = given.keys() & SETTINGS_FOR_ONE_CALL - parameters
        settings = {name: given.pop(name) for name in for_this_call}
        inputs = {name: value for name, value in given.items() if name not in recorded.lengths}
        if foreign := sorted(inputs.keys() - parameters):
            raise InputError(
                f"{foreign[0]} does not apply to the kind of run in {path}. Leave it out."
            )
        spec = recorded.with_overrides(given)
        folder = context.resources.enter_context(RunFolder(path))
        driver = self._open_driver(spec.with_settings(settings), context, inputs)
        new_total = any(getattr(spec, n, None) != getattr(recorded, n, None) for n in spec.lengths)
        if new_total and isinstance(driver, TrainingLoop):
            driver.check_new_total()
        driver.open_logs(path)
        # Only now is every file in the folder known to be sound.
        folder.remove_partial_files()
        if spec != recorded:
            write_record(path, read_record(path) | spec.to_record())
        return driver

    def load_callback(self, given: CallbackLike | None) -> Callback | None:
        """One function that calls each callback, and stops the run if any of them does."""
        if isinstance(given, list | tuple):
            callbacks = [each for each in map(self.load_callback, given) if each is not None]
            if len(callbacks) < 2:
                return callbacks[0] if callbacks else None
            return lambda metrics, model: any([each(metrics, model) for each in callbacks])
        if (callback := resolve(given)) is None:
            return None
        if self.result_callbacks and _accepts(callback, arguments=1):
            return lambda _, result: _is_true(callback(result))
        if not _accepts(callback, arguments=2):
            raise InputError(f"callback={given!r:.200} must be a function of (metrics, model).")
        if self.result_callbacks:
            return lambda metrics, result: _is_true(callback(metrics, result))
        return lambda metrics, model: _asks_to_stop(callback(metrics, model))

    def _create(self, spec: RunSpec, context: RunContext, inputs: dict[str, object]) -> Driver:
        if context.path is None:
            return self._open_driver(spec, context, inputs)
        require_empty_dir(context.path)
        unnamed = {name: value for name, value in inputs.items() if not _is_recorded(value)}
        spec = spec.replace(fingerprint=fingerprint(unnamed) if unnamed else None)
        driver = self._open_driver(spec, context, inputs)
        folder = RunFolder.create(context.path, driver.spec.to_record(), driver.create_files)
        context.resources.enter_context(folder)
        return driver

    def _open_driver(self, spec: RunSpec, context: RunContext, inputs: dict[str, object]) -> Driver:
        built = self.build(spec, context, **inputs)
        return built if isinstance(built, Driver) else TrainingLoop(built, context)

    def _run(
        self, driver: Driver, context: RunContext, callback: Callback | None
    ) -> RunResult[Any]:
        path, about = context.path, {"kind": driver.spec.kind, "seed": driver.spec.seed}
        if path is None:
            value, summary = driver.run(callback)
            return RunResult(value, about | summary)
        try:
            if not context.resumed:
                driver.open_logs(path)
            value, summary = driver.run(callback)
        except (KeyboardInterrupt, SystemExit) as stop:
            log_message(f"Stopped and saved. To resume: surefoot resume {shlex.quote(str(path))}")
            if isinstance(stop, KeyboardInterrupt):  # Whoever sends another signal may not wait.
                self.write_report(path)
            raise
        self.write_report(path)
        return RunResult(value, about | summary | {"path": str(path)})

    def write_report(self, path: Path) -> None:
        with warn_if_report_fails(path):
            self.report.build([path]).write(path / REPORT)


@contextlib.contextmanager
def warn_if_report_fails(path: Path) -> Iterator[None]:
    """The result matters more than its report, which can be written later."""
    try:
        yield
    except Exception as error:
        log_message(
            f"warning: The report could not be written ({type(error).__name__}: {error}). "
            f"To try again: surefoot report {shlex.quote(str(path))}"
        )


def _accepts(function: object, *, arguments: int) -> bool:
    """Whether `function` can be called with so many positional arguments."""
    if not callable(function):
        return False
    try:
        inspect.signature(function, follow_wrapped=False).bind(*range(arguments))
    except TypeError:
        return False
    except ValueError:  # Some built-in functions do not say.
        pass
    return True


def _asks_to_stop(returned: object) -> bool:
    if returned and np.asarray(returned).dtype != bool:
        warn(f"The callback returned {returned!r:.80}, which is true, so the run stops.")
    return bool(returned)


def _is_true(returned: object) -> bool:
    return returned is True or returned is np.True_


def _is_recorded(value: object) -> bool:
    """Whether `run.json` says enough of this input to tell it from another."""
    if isinstance(value, str | int | PathLike | None):
        return True
    return importable_name(value) is not None or getattr(value, "is_recordable", False) is True


@contextlib.contextmanager
def _open_context(
    path: Path | None, progress: bool, callback: CallbackLike | None = None, resumed: bool = False
) -> Iterator[RunContext]:
    context = RunContext(path=path, progress=progress, resumed=resumed, callback=callback)
    announced = announce_compilations(context.notify)
    with context.interrupts, explain_out_of_memory(), announced, context.resources:
        yield context
