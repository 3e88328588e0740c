"""An external program as an objective. It is run directly, never through a shell."""

import codecs
import dataclasses
import itertools
import math
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Self

import numpy as np
from charset_normalizer import from_bytes

from surefoot.base.errors import InputError, did_you_mean
from surefoot.base.paths import user_path, wrap_read_error
from surefoot.blackbox.objective import Evaluation, to_evaluation
from surefoot.blackbox.variables import named_values
from surefoot.runs.files import wrap_os_error
from surefoot.workers.programs import ProgramRunner

EVALUATION_FOLDERS = "evaluations"
MAX_TEMPLATE_BYTES = 16 << 20
MAX_OUTPUT_BYTES = 1 << 20
"""A program's value is looked for in this many of the last bytes that it printed."""
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_TEMPLATE_SUFFIXES = (".template", ".tmpl", ".tpl")
_NUMBER = re.compile(
    r"(?<![\w.])[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[ed][-+]?\d+)?(?!\.?\d)|(?:nan|inf(?:inity)?)\b)",
    re.I,
)
_DECIMAL_COMMA = re.compile(r"(?<![\d.,])(0|\d+(?!,\d{3}(?!\d))),(\d+)(?![\d.,])")
_ANSI_ESCAPE = re.compile(r"\x1b\[[\d;]*[a-zA-Z]")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Command:
    arguments: list[str]
    templates: list[str]
    pattern: str | None
    residuals: bool
    timeout: float | None

    def with_absolute_paths(self) -> Self:
        """The program runs in another folder, so every file that it is given needs a full path."""
        program, *arguments = self.arguments
        executable = shutil.which(user_path(program) if program.startswith("~") else program)
        if executable is None:
            message = f"{program!r} is neither a program that can be run nor file.py:function."
            if _is_file(user_path(program)):
                message += f" It exists: write ./{program}, and make it executable."
            raise InputError(message)
        generated = {_output_name(Path(template)) for template in self.templates}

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
    """Runs the command for a point, in a new folder that keeps its input and its output."""

    def __init__(self, command: Command, names: list[str], integer: np.ndarray, run: Path) -> None:
        self._command, self._names, self._integer = command, names, integer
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

    def __call__(self, x: np.ndarray) -> Evaluation:
        values = named_values(self._names, x, self._integer)

        def fill(text: str) -> str:
            return _PLACEHOLDER.sub(lambda match: str(values.get(match[1], match[0])), text)

        folder = self._root / f"{next(self._folder_numbers):06d}"
        note = f"{EVALUATION_FOLDERS}/{folder.name}"
        with wrap_os_error(folder):
            folder.mkdir(parents=True)
            for name, (text, encoding) in self.templates.items():
                (folder / name).write_bytes(fill(text).encode(encoding))
        try:
            self._run([fill(argument) for argument in self._command.arguments], folder)
            self._check_inputs()
            stdout = _read_tail(folder / "stdout.txt")
            numbers = parse_output(stdout, self._pattern, many=self._command.residuals)
        except InputError:
            raise
        except ValueError as failure:
            stderr = _read_tail(folder / "stderr.txt")[-1000:].strip()
            return Evaluation(math.inf, note=f"{note}: {failure}\n{stderr}".strip())
        if self._command.residuals and len(numbers) == 1:
            numbers.append(0.0)  # One number alone would count as a value, and not be squared.
        return to_evaluation(numbers)._replace(note=note)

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
                raise ValueError(f"it could not start: {error.strerror}.") from None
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


def parse_output(text: str, pattern: re.Pattern[str] | None, *, many: bool) -> list[float]:
    """The numbers in the last line or the pattern's last match. A `ValueError` says why not."""
    text = re.sub(r"\r\n?", "\n", _ANSI_ESCAPE.sub("", text))
    text = text.replace("\N{MINUS SIGN}", "-").strip()
    if pattern is None:
        part = text.rpartition("\n")[2]
    elif matches := list(pattern.finditer(text)):
        part = matches[-1][1 if pattern.groups else 0] or ""
    else:
        raise ValueError(f"nothing that it printed matches {pattern.pattern!r}.")
    numbers = _NUMBER.findall(part)
    if len(numbers) == 2 and not many:
        numbers = _NUMBER.findall(_DECIMAL_COMMA.sub(r"\1.\2", part))
    if not numbers:
        where = f" in {part[-100:]!r}" if part else ""
        raise ValueError(f"it printed no number{where}.")
    if len(numbers) > 1 and not many:
        raise ValueError(
            f"it printed {len(numbers)} numbers in {part[-100:]!r}. Pick one with --pattern, or "
            "take them all with --residuals."
        )
    return [float(number.lower().replace("d", "e")) for number in numbers]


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
