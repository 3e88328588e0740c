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
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
from charset_normalizer import from_bytes

from surefoot.base.errors import InputError, RunError, did_you_mean
from surefoot.base.paths import user_path, wrap_read_error
from surefoot.base.text import decode
from surefoot.blackbox.evaluation import Evaluation, to_evaluation
from surefoot.blackbox.printed import parse_named, parse_output
from surefoot.blackbox.space import Space
from surefoot.runs.files import wrap_os_error
from surefoot.workers.programs import ProgramRunner

EVALUATION_FOLDERS = "evaluations"
MAX_TEMPLATE_BYTES = 16 << 20
MAX_OUTPUT_BYTES = 1 << 20
"""A program's value is looked for in this many of the last bytes that it printed."""
MAX_RESULT_BYTES = 16 << 20
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_TEMPLATE_SUFFIXES = (".template", ".tmpl", ".tpl")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Command:
    arguments: list[str]
    templates: list[str]
    pattern: str | None
    residuals: bool
    timeout: float | None
    result_file: str | None = None
    """The file in the program's folder that is read in place of what it prints."""

    def with_line(self, line: str) -> Self:
        """With the program and the arguments of this command line."""
        try:
            words = shlex.split(line) or [""]
        except ValueError as error:
            raise InputError(f"The command {line!r} cannot be read: {error}.") from None
        return dataclasses.replace(self, arguments=words)._with_absolute_paths()

    def _with_absolute_paths(self) -> Self:
        """The program runs in another folder, so every file that it is given needs a full path."""
        program, *arguments = self.arguments
        executable = shutil.which(user_path(program) if program.startswith("~") else program)
        if executable is None:
            message = f"{program!r} is neither a program that can be run nor file.py:function."
            if _is_file(user_path(program)):
                message += f" It exists: write ./{program}, and make it executable."
            raise InputError(message)
        generated = {self.result_file, *(_output_name(Path(name)) for name in self.templates)}

        def absolute(argument: str) -> str:
            option, equals, value = argument.rpartition("=")
            if value in generated or not _is_file(user_path(value)):
                return argument
            return f"{option}{equals}{user_path(value).absolute()}"

        return dataclasses.replace(
            self,
            arguments=[str(Path(executable).absolute()), *map(absolute, arguments)],
            templates=[str(user_path(template).absolute()) for template in self.templates],
        )

    @property
    def label(self) -> str:
        words = (Path(word).name if word.startswith("/") else word for word in self.arguments)
        return shlex.join(words)


class CommandObjective:
    """Runs the command for a point, in a new folder that keeps its input and its output.

    If `is_named`, an evaluation has only the program's named outputs, and no value yet.
    """

    def __init__(
        self, command: Command, names: list[str], space: Space, run: Path, is_named: bool
    ) -> None:
        self._command, self._names, self._space, self._is_named = command, names, space, is_named
        if shutil.which(command.arguments[0]) is None:
            raise InputError(
                f"The program {command.arguments[0]} is no longer there. If it has moved, give "
                "the whole command again: surefoot resume DIR --fun './simulate {rate}'."
            )
        result = Path(command.result_file or "stdout.txt")
        if result.is_absolute() or ".." in result.parts:
            raise InputError(
                f"result_file={command.result_file!r} must be within the folder that the program "
                "runs in, which each evaluation has for itself. Try 'result.json'."
            )
        try:
            self._pattern = None if command.pattern is None else re.compile(command.pattern, re.M)
        except re.error as error:
            raise InputError(
                f"pattern={command.pattern!r} is not a regular expression: {error}. Try "
                "'loss: (\\S+)'."
            ) from None
        paths = [Path(template) for template in command.templates]
        self.templates = {_output_name(path): _read_template(path) for path in paths}
        if len(self.templates) < len(paths):
            raise InputError("Two templates would be written under one name. Rename one.")
        texts = [*command.arguments, *(text for text, _ in self.templates.values())]
        used = {name for text in texts for name in _PLACEHOLDER.findall(text)}
        if unused := [name for name in names if name not in used]:
            raise InputError(
                f"The command never gets {unused[0]}. Write {{{unused[0]}}} in an argument, or in "
                f"a --template file.{did_you_mean(unused[0], used - set(names))}"
            )
        files = [Path(argument.rpartition("=")[2]) for argument in command.arguments[1:]]
        self._input_times = {
            path: _modified_time(path) for path in files if path.is_absolute() and _is_file(path)
        }
        self._root = run.absolute() / EVALUATION_FOLDERS
        taken = (int(path.name) for path in self._root.glob("*") if path.name.isdecimal())
        self._folder_numbers = itertools.count(max(taken, default=0) + 1)
        self.runner = ProgramRunner()

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[object, ...]]:
        """On another machine it starts programs of its own, in the same run folder."""
        arguments = self._command, self._names, self._space, self._root.parent, self._is_named
        return type(self)._on_worker, arguments

    @classmethod
    def _on_worker(cls, *arguments: Any) -> Self:
        if not (run := arguments[3]).is_dir():
            raise InputError(f"There is no {run}. A command needs --out on a shared file system.")
        return cls(*arguments)

    def __call__(self, x: np.ndarray) -> Evaluation:
        values = self._space.named(self._names, self._space.choices.encode(x))

        def fill(text: str) -> str:
            return _PLACEHOLDER.sub(lambda match: str(values.get(match[1], match[0])), text)

        folder = self._new_folder()
        note = f"{EVALUATION_FOLDERS}/{folder.name}"
        with wrap_os_error(folder):
            for name, (text, encoding) in self.templates.items():
                (folder / name).write_bytes(fill(text).encode(encoding))
        try:
            self._run([fill(argument) for argument in self._command.arguments], folder)
            self._check_inputs()
            return self._read_result(folder)._replace(note=note)
        except InputError:
            raise
        except ValueError as failure:
            stderr = _read_tail(folder / "stderr.txt")[-1000:].strip()
            return Evaluation(math.inf, note=f"{note}: {failure}\n{stderr}".strip())

    def _new_folder(self) -> Path:
        """Workers on other machines count from the same number."""
        while True:
            folder = self._root / f"{next(self._folder_numbers):06d}"
            with wrap_os_error(folder), contextlib.suppress(FileExistsError):
                folder.mkdir(parents=True)
                return folder

    def _read_result(self, folder: Path) -> Evaluation:
        """Raises a `ValueError` that says why, if there is none."""
        name, residuals = self._command.result_file, self._command.residuals
        if name is not None and not _is_file(folder / name):
            raise ValueError(f"it wrote no {name}.")
        text = _read_tail(folder / "stdout.txt") if name is None else _read_file(folder / name)
        if self._is_named:
            return Evaluation(math.inf, outputs=parse_named(text))
        numbers = parse_output(text, self._pattern, many=residuals)
        if residuals and len(numbers) == 1:
            numbers.append(0.0)  # One number alone would count as a value, and not be squared.
        return to_evaluation(numbers)

    def _run(self, arguments: list[str], folder: Path) -> None:
        """Raises a `ValueError` that says why, if the program fails."""
        with (
            wrap_os_error(folder),
            (folder / "stdout.txt").open("wb") as stdout,
            (folder / "stderr.txt").open("wb") as stderr,
        ):
            timeout = self._command.timeout
            try:
                code = self.runner.run(
                    arguments, cwd=folder, stdout=stdout, stderr=stderr, timeout=timeout
                )
            except OSError as error:
                raise RunError(f"{arguments[0]} could not start: {error.strerror}.") from None
            except subprocess.TimeoutExpired:
                raise ValueError(f"it was stopped after {timeout:g} s.") from None
        if code < 0:
            raise ValueError(f"it died of signal {-code}.")
        if code > 0:
            raise ValueError(f"it exited with {code}.")

    def _check_inputs(self) -> None:
        for path, time in self._input_times.items():
            if _modified_time(path) != time:
                raise InputError(
                    f"{path} changed during an evaluation, and all evaluations share it. If it is "
                    "an output, remove it first: each evaluation then writes one in its own folder."
                )


def _read_template(path: Path) -> tuple[str, str]:
    """Its text, and a codec that turns that back into its bytes, with any byte order mark."""
    with wrap_read_error(path), path.open("rb") as file:
        data = file.read(MAX_TEMPLATE_BYTES + 1)
    if len(data) > MAX_TEMPLATE_BYTES:
        raise InputError(f"{path} is over 16 MiB, the limit for a template.")
    # Placeholders and numbers are ASCII, so Latin-1 carries any other encoding through as is.
    match = from_bytes(data, cp_isolation=["utf_16", "latin_1"], threshold=math.inf).best()
    assert match is not None
    encoding = match.encoding
    if encoding == "utf_16":  # That codec would write in this machine's byte order.
        encoding = "utf_16_be" if data.startswith(codecs.BOM_UTF16_BE) else "utf_16_le"
    return data.decode(encoding), encoding


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises if the name is too long.)


def _modified_time(path: Path) -> int | None:
    return path.stat().st_mtime_ns if _is_file(path) else None


def _output_name(template: Path) -> str:
    return template.stem if template.suffix.lower() in _TEMPLATE_SUFFIXES else template.name


def _read_file(path: Path) -> str:
    with wrap_read_error(path), path.open("rb") as file:
        data = file.read(MAX_RESULT_BYTES + 1)
    if len(data) > MAX_RESULT_BYTES:
        raise ValueError(f"its {path.name} is over 16 MiB, the limit for a result file.")
    if (text := decode(data)) is None:
        raise ValueError(f"its {path.name} is not text.")
    return text


def _read_tail(path: Path) -> str:
    """The end of a program's output, as UTF-8.

    Detecting the encoding would be wrong here: one stray byte, or a cut within a character, would
    garble a Unicode minus sign, and so change the value.
    """
    if not _is_file(path):  # The program cleaned its folder.
        return ""
    with wrap_read_error(path), path.open("rb") as file:
        file.seek(max(path.stat().st_size - MAX_OUTPUT_BYTES, 0))
        return file.read(MAX_OUTPUT_BYTES).decode("utf-8-sig", errors="replace")
