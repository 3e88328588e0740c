"""The run folder: making one, finding one, and being its only writer."""

import contextlib
import fcntl
import itertools
import json
import os
import re
import shutil
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Self

from surefoot.base.console import warn
from surefoot.base.errors import InputError, did_you_mean
from surefoot.base.paths import wrap_read_error
from surefoot.runs.checkpoint import Checkpoint, read_checkpoint
from surefoot.runs.files import (
    FORMAT_VERSION,
    PARTIAL,
    CorruptFileError,
    check_format,
    partial_path,
    replace_file,
    wrap_os_error,
)
from surefoot.runs.migrations import upgrade_record

RECORD = "run.json"
CHECKPOINT = "checkpoint.safetensors"
BEST = "best.safetensors"
METRICS = "metrics.jsonl"
PRUNED = "pruned.safetensors"
REPORT = "report.html"
FINAL = "final"
"""The part of a checkpoint with the model that the run ended on, if that was not its last."""
_LOCK = ".lock"

Record = dict[str, Any]
"""The JSON in `run.json`. `runs.spec` gives it types."""

_LOCKS: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()
# A forked child, such as a DataLoader's worker, would keep its parent's runs locked.
os.register_at_fork(after_in_child=lambda: [lock.close() for lock in _LOCKS])


class RunFolder:
    """A run folder, locked against other writers until it is closed or the process ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with wrap_os_error(path):
            self._lock = (path / _LOCK).open("ab")
        _LOCKS.add(self._lock)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise InputError(
                f"Another process is writing to {path}. Wait for it, or stop it."
            ) from None

    @classmethod
    def create(cls, path: Path, record: Record, create_files: Callable[[Path], None]) -> Self:
        """Make a run. Its record comes last, so a folder that has one can always be resumed."""
        require_empty_dir(path)
        with contextlib.ExitStack() as on_failure, wrap_os_error(path):
            if path.exists():
                folder = cls(path)
                on_failure.push(folder)
                require_empty_dir(path)  # Again, now that nobody else can be part of the way in.
                on_failure.callback(_remove_files, path)
                create_files(path)
                write_record(path, record)
            else:
                staging = partial_path(path)
                staging.mkdir(parents=True)
                on_failure.callback(shutil.rmtree, staging, ignore_errors=True)
                create_files(staging)
                write_record(staging, record)
                require_empty_dir(path)
                # The lock comes after: Windows drives refuse to rename a folder with an open file.
                folder = cls(staging.rename(path))
            on_failure.pop_all()
        return folder

    def remove_partial_files(self) -> None:
        """Remove the half-written files that a killed writer left."""
        for partial in self.path.glob(PARTIAL):
            partial.unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()


def require_empty_dir(path: Path) -> None:
    """Refuse a place where a new run would overwrite something, or could not be made."""
    try:
        nearest = next(place for place in (path, *path.parents) if place.exists())
        entries = list(path.iterdir()) if path.is_dir() else []
    except OSError as error:
        raise InputError(f"{path} cannot be a run folder: {error.strerror}.") from None
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, so {path} cannot be a run folder. Choose another.")
    if path / RECORD in entries:
        raise InputError(f"{path} already holds a run. Resume it, or choose another folder.")
    if any(entry.name != _LOCK and not entry.match(PARTIAL) for entry in entries):
        raise InputError(f"{path} is not empty. Choose a new or an empty folder.")


@contextlib.contextmanager
def new_folder(given: Path | None, label: str) -> Iterator[Path]:
    """`given`, if it is empty; or else the first free one of runs/<label>-1, -2 and so on.

    That is made at once, so that no other process picks it, and removed if it stays empty.
    """
    if given is not None:
        require_empty_dir(given)
        yield given
        return
    stem = re.sub(r"[^\w.-]+", "-", label.rpartition("/")[2]).strip("-.")[:60]
    if os.path.lexists("runs") and not Path("runs").is_dir():
        raise InputError("runs is not a folder, so no run can be made in it. Give --out.")
    for number in itertools.count(1):
        path = Path("runs", f"{stem}-{number}")
        with wrap_os_error(path), contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):
            os.removedirs(path)


def is_file(path: Path) -> bool:
    with wrap_read_error(path):
        return path.is_file()


def find_runs(path: Path) -> list[Path]:
    """`path` if it is a run; otherwise the runs up to two levels below, as a sweep makes them."""
    with wrap_read_error(path):
        if runs := sorted(_runs_in(path, depth=2), key=_natural_order):
            return runs
        if path.exists():
            raise InputError(f"{path} is not a run folder: it has no {RECORD}.")
        near = did_you_mean(path.name, (other.name for other in path.parent.glob("*")))
    raise InputError(f"There is no run or policy at {path}.{near}")


def read_record(path: Path, name: str = RECORD) -> Record:
    file = path / name
    if not is_file(file):
        inner = find_runs(path)
        raise InputError(f"{path} holds {len(inner)} runs. Name one of them, such as {inner[0]}.")
    with wrap_read_error(file):
        data = file.read_bytes()
    try:
        record = json.loads(data)
    except ValueError as error:
        raise CorruptFileError(file, error) from None
    if not isinstance(record, dict) or not isinstance(record.get("kind"), str):
        raise CorruptFileError(file, "it names no kind of run")
    check_format(file, record.pop("format", None))
    return upgrade_record(record)


def write_record(path: Path, record: Record, name: str = RECORD) -> None:
    text = json.dumps({"format": FORMAT_VERSION} | record, indent=2)
    replace_file(path / name, text.encode() + b"\n")


def read_last_checkpoint(path: Path) -> Checkpoint:
    try:
        return read_checkpoint(path / CHECKPOINT)
    except InputError as error:
        if not (path / BEST).exists():
            raise
        raise InputError(f"{error} The best policy is still in {path / BEST}.") from None


def read_model(path: Path, *, best: bool = False) -> Checkpoint:
    """A saved file; or the model that a run has reached, or its `best` in evaluation."""
    if is_file(path):
        if best:
            warn(f"best picks from a run's folder, so it has no effect on the file {path}.")
        return read_checkpoint(path)
    kind = read_record(path)["kind"]
    if best and not (path / BEST).exists():
        raise InputError(
            f"{path} has no best policy, as it was never evaluated. Leave out --best (best=True)."
        )
    if not best and not (path / CHECKPOINT).exists():
        raise InputError(f"{path} is a run of the kind {kind!r}, and has no {CHECKPOINT}.")
    saved = read_checkpoint(path / (BEST if best else CHECKPOINT))
    return saved.part(FINAL) if FINAL in saved.metadata else saved


def _runs_in(path: Path, depth: int) -> Iterator[Path]:
    if (path / RECORD).is_file():
        yield path
    elif depth and path.is_dir():
        for child in path.iterdir():
            if not child.name.startswith("."):
                yield from _runs_in(child, depth - 1)


def _remove_files(folder: Path) -> None:
    for file in folder.glob("[!.]*"):
        file.unlink()


def _natural_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))
