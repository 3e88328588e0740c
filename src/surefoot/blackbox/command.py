"""An external program as an objective. It is run directly, never through a shell."""

import codecs
import contextlib
import dataclasses
import itertools
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from surefoot.base.errors import InputError, did_you_mean
from surefoot.blackbox.outcomes import Noted
from surefoot.blackbox.printed import compile_pattern, read_printed
from surefoot.runs.files import wrap_os_error

FOLDERS = "evaluations"
MAX_BYTES = 1 << 20
"""Of a template, and of the end of a program's output, where its value is looked for."""
_PLACEHOLDER = r"\{(\w+)\}"
_SUFFIXES = (".template", ".tmpl", ".tpl")


@dataclass(frozen=True)
class Command:
    arguments: list[str]
    templates: list[str]
    pattern: str | None
    residuals: bool
    timeout: float | None

    @classmethod
    def of(cls, arguments: list[str], templates: list[Path], **others: Any) -> Self:
        """Files that the arguments name get full paths, as the program runs in another folder."""
        program, *rest = arguments
        found = shutil.which(program)
        if found is None:
            exists = (
                f" It exists: write ./{program}, and make it executable." * Path(program).is_file()
            )
            raise InputError(
                f"{program!r} is neither a program that can be run nor file.py:function.{exists}"
            )
        filled = {_filled_name(path) for path in templates}

        def anchored(word: str) -> str:
            option, equals, value = word.rpartition("=")
            is_file = value not in filled and os.path.isfile(value)  # noqa: PTH113 (any length)
            return f"{option}{equals}{Path(value).absolute()}" if is_file else word

        words = [str(Path(found).absolute()), *map(anchored, rest)]
        return cls(words, [str(path.absolute()) for path in templates], **others)

    @property
    def label(self) -> str:
        return shlex.join(
            Path(word).name if word.startswith("/") else word for word in self.arguments
        )

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


class Runner:
    """Runs the command for a point, in a new folder that keeps its input and its output."""

    def __init__(self, command: Command, names: list[str], integer: np.ndarray, run: Path) -> None:
        self._command, self._names, self._integer = command, names, integer
        self._pattern = compile_pattern(command.pattern)
        self._templates = {
            _filled_name(Path(t)): _read_template(Path(t)) for t in command.templates
        }
        if len(self._templates) < len(command.templates):
            raise InputError("Two templates would be written under one name. Rename one.")
        texts = [*command.arguments, *(text for text, _ in self._templates.values())]
        used = {name for text in texts for name in re.findall(_PLACEHOLDER, text)}
        if unused := [name for name in names if name not in used]:
            raise InputError(
                f"The command never gets {unused[0]}. Write {{{unused[0]}}} in an argument, or in "
                f"a --template file.{did_you_mean(unused[0], used - set(names))}"
            )
        named = [word.rpartition("=")[2] for word in command.arguments[1:]]
        self._inputs = {
            path: _stamp(path)
            for path in named
            if path.startswith("/") and _stamp(path) is not None
        }
        self._root = run.absolute() / FOLDERS
        taken = (int(path.name) for path in self._root.glob("*") if path.name.isdecimal())
        self._numbers = itertools.count(max(taken, default=0) + 1)
        self._running: set[subprocess.Popen[bytes]] = set()
        self._closed = False

    def __call__(self, x: np.ndarray) -> Noted:
        pairs = zip(self._names, x.tolist(), self._integer, strict=True)
        values = {name: str(int(value) if whole else value) for name, value, whole in pairs}

        def filled(text: str) -> str:
            return re.sub(_PLACEHOLDER, lambda found: values.get(found[1], found[0]), text)

        folder = self._root / f"{next(self._numbers):06d}"
        with wrap_os_error(folder):
            folder.mkdir(parents=True)
            for name, (text, encoding) in self._templates.items():
                (folder / name).write_bytes(filled(text).encode(encoding))
        try:
            self._run(list(map(filled, self._command.arguments)), folder)
            self._check_inputs()
            value = read_printed(
                _tail(folder / "stdout.txt"), self._pattern, self._command.residuals
            )
        except InputError:
            raise
        except ValueError as failure:
            errors = _tail(folder / "stderr.txt")[-1000:].strip()
            return Noted(math.nan, f"{FOLDERS}/{folder.name}: {failure}\n{errors}".strip())
        lone = self._command.residuals and len(value) == 1  # It is still to be squared.
        return Noted(value + [0.0] * lone, f"{FOLDERS}/{folder.name}")

    def close(self) -> None:
        self._closed = True
        for process in list(self._running):
            _kill(process)

    def _check_inputs(self) -> None:
        for path, stamp in self._inputs.items():
            if _stamp(path) != stamp:
                raise InputError(
                    f"{path} changed during an evaluation, and all evaluations share it. If it is "
                    "an output, remove it first: each evaluation then writes one in its own folder."
                )

    def _run(self, line: list[str], folder: Path) -> None:
        with (
            wrap_os_error(folder),
            (folder / "stdout.txt").open("wb") as out,
            (folder / "stderr.txt").open("wb") as errors,
        ):
            try:  # In a session of its own, so that whatever it starts can be stopped with it.
                streams: Any = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": errors}
                process = subprocess.Popen(line, cwd=folder, start_new_session=True, **streams)
            except OSError as error:
                raise ValueError(f"it could not start: {error.strerror}.") from None
        self._running.add(process)
        try:
            code = process.wait(0 if self._closed else self._command.timeout)
        except subprocess.TimeoutExpired as error:
            raise ValueError(f"it was stopped after {error.timeout:g} s.") from None
        finally:
            _kill(process)
            self._running.discard(process)
        if code:
            raise ValueError(
                f"it died of signal {-code}." if code < 0 else f"it exited with {code}."
            )


def _stamp(path: str) -> int | None:
    return Path(path).stat().st_mtime_ns if os.path.isfile(path) else None  # noqa: PTH113


def _kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _filled_name(template: Path) -> str:
    return template.stem if template.suffix.lower() in _SUFFIXES else template.name


def _read_template(path: Path) -> tuple[str, str]:
    """Its text, and an encoding that gives back the same bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(16 * MAX_BYTES + 1)
        if len(data) > 16 * MAX_BYTES:
            raise InputError(f"{path} is over 16 MiB, the limit for a template.")
        wide = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
        encoding = wide.get(data[:2], "latin-1")
        return data.decode(encoding), encoding
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None


def _tail(path: Path) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - MAX_BYTES, 0))
            return file.read(MAX_BYTES).decode("utf-8-sig", errors="replace")
    except FileNotFoundError:  # The program cleaned its folder.
        return ""
