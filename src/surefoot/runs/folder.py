"""The run folder: making one, finding one, and being its only writer."""

import contextlib
import fcntl
import itertools
import json
import os
import platform
import re
import shutil
import weakref
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import IO, Any, Self

from surefoot.base.errors import InputError, did_you_mean
from surefoot.runs.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from surefoot.runs.files import (
    FORMAT_VERSION,
    CorruptFileError,
    check_format,
    replace_file,
    wrap_os_error,
)
from surefoot.runs.shapes import misfits

RECORD = "run.json"
CHECKPOINT = "checkpoint.safetensors"
BEST = "best.safetensors"
METRICS = "metrics.jsonl"
PRUNED = "pruned.safetensors"
REPORT = "report.html"
_LOCK, _PARTIAL = ".lock", ".*.partial"

Record = dict[str, Any]
"""What `run.json` holds: the kind of run, and all that is needed to go on with it."""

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
    def create(
        cls,
        path: Path,
        record: Record,
        first: Checkpoint | None = None,
        add: Callable[[Path], None] | None = None,
    ) -> Self:
        """Make a run. A new folder appears all at once, so that it can always be resumed.

        `add` writes any further files into it.
        """
        require_empty_dir(path)
        staging = path if path.exists() else path.with_name(f".{path.name}.{os.getpid()}.partial")
        with contextlib.ExitStack() as on_failure, wrap_os_error(path):
            staging.mkdir(parents=True, exist_ok=True)
            if staging != path:
                on_failure.callback(shutil.rmtree, staging, ignore_errors=True)
            folder = cls(staging)
            on_failure.push(folder)
            require_empty_dir(path)  # Again, now that nobody else can be part of the way in.
            on_failure.callback(_empty, staging)
            if first is not None:
                write_checkpoint(staging / CHECKPOINT, first)
            if add is not None:
                add(staging)
            folder.write_record(record | {"versions": record.get("versions") or versions()})
            if staging != path:
                folder.path = staging.rename(path)
            on_failure.pop_all()
        return folder

    def write_record(self, record: Record) -> None:
        text = json.dumps({"format": FORMAT_VERSION} | record, indent=2)
        replace_file(self.path / RECORD, text.encode() + b"\n")

    def read_checkpoint(self) -> Checkpoint:
        try:
            return read_checkpoint(self.path / CHECKPOINT)
        except InputError as error:
            best = self.path / BEST
            way_out = f" The best policy is still in {best}." * best.exists()
            raise InputError(f"{error}{way_out}") from None

    def sweep(self) -> None:
        """Remove the half-written files that a killed writer left."""
        for partial in self.path.glob(_PARTIAL):
            partial.unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()


def require_empty_dir(path: Path) -> None:
    """Refuse a place where a new run would overwrite something, or could not be made."""
    if (path / RECORD).exists():
        raise InputError(f"{path} already holds a run. Resume it, or choose another folder.")
    nearest = next(place for place in (path, *path.parents) if place.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, so {path} cannot be a run folder. Choose another.")
    if path.exists() and any(x.name != _LOCK and not x.match(_PARTIAL) for x in path.iterdir()):
        raise InputError(f"{path} is not empty. Choose a new or an empty folder.")


@contextlib.contextmanager
def new_folder(given: Path | None, label: str) -> Iterator[Path]:
    """`given`, if it is vacant; or else the first free one of runs/<label>-1, -2 and so on.

    That is made at once, so that no other process picks it, and removed if it stays empty.
    """
    if given is not None:
        require_empty_dir(given)
        yield given
        return
    stem = re.sub(r"[^\w.-]+", "-", label.rpartition("/")[2]).strip("-.")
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


def find_runs(path: Path) -> list[Path]:
    """`path` if it is a run; otherwise the runs below it, such as those of `--seeds`."""
    if (path / RECORD).is_file():
        return [path]
    records = [*path.glob(f"[!.]*/{RECORD}"), *path.glob(f"[!.]*/[!.]*/{RECORD}")]
    if not records:
        raise _not_a_run(path)
    return sorted((record.parent for record in records), key=_natural_order)


def read_record(path: Path, keys: Iterable[str] = ()) -> Record:
    file = path / RECORD
    if not file.is_file():
        inner = find_runs(path)
        raise InputError(f"{path} holds {len(inner)} runs. Name one of them, such as {inner[0]}.")
    try:
        record = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise CorruptFileError(file, error) from None
    if not isinstance(record, dict) or "kind" not in record:
        raise CorruptFileError(file, "it names no kind of run")
    check_format(file, record.get("format"))
    if missing := set(keys) - record.keys():
        raise CorruptFileError(file, f"it lacks {', '.join(sorted(missing))}")
    if wrong := next(misfits(record), None):
        raise CorruptFileError(file, f"{wrong} cannot be {json.dumps(record[wrong]):.200}")
    return record


def _empty(staging: Path) -> None:
    for file in staging.glob("[!.]*"):
        file.unlink()


def _not_a_run(path: Path) -> InputError:
    if path.exists():
        return InputError(f"{path} is not a run folder: it has no {RECORD}.")
    near = did_you_mean(path.name, (other.name for other in path.parent.glob("*")))
    return InputError(f"There is no run or policy at {path}.{near}")


def _natural_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))


def versions(*more: str) -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("surefoot", "jax", "equinox", "optax", "gymnasium", "numpy", "scipy", *more):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
