"""The `surefoot` command: choosing a subcommand, and turning errors into exit codes."""

import contextlib
import ctypes
import json
import os
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import surefoot
from surefoot.base.console import log_message, protect_standard_streams
from surefoot.base.errors import InputError, SurefootError, did_you_mean, explain_out_of_memory
from surefoot.cli.common import Command, warn_of_overridden_flags
from surefoot.cli.process import enable_compilation_cache, raise_open_file_limit, shorten_warnings
from surefoot.runs.interrupts import Interrupts

COMMANDS = {
    "train": "Train a policy with PPO.",
    "tune": "Search PPO's hyperparameters, and confirm the best on fresh seeds.",
    "meta-train": "Meta-train a policy with MAML, so that it adapts in a few episodes.",
    "adapt": "Fit a copy of a policy to a new task, and show the gain.",
    "minimize": "Minimise a function or a program without derivatives.",
    "stream": "Train, adapt and compare video bitrate controllers.",
    "prune": "Prune a PyTorch network to a budget.",
    "resume": "Resume a run from its last checkpoint.",
    "evaluate": "Roll out a trained policy, and compare it with a random one.",
    "report": "Write an HTML report on one run, or compare several.",
    "export": "Write a policy or a pruned network as one ONNX file.",
    "import-sb3": "Turn a Stable-Baselines3 MLP policy into a Surefoot one.",
}


def main() -> NoReturn:
    protect_standard_streams()
    sys.path.append(str(Path.cwd()))  # For users' package.module:name.
    enable_compilation_cache()
    raise_open_file_limit()
    shorten_warnings()
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit code. Errors in users' code pass through."""
    first = arguments[0] if arguments else "--help"
    if first in ("-h", "--help", "--version"):
        print(f"surefoot {surefoot.__version__}" if first == "--version" else _usage())
        return 0
    try:
        command = parse_command(arguments)
        redirection = _stdout_to_stderr() if command.json else contextlib.nullcontext()
        with Interrupts(), explain_out_of_memory(), redirection:
            output = command.run()
    except SurefootError as error:
        log_message(f"error: {error}")
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    print(json.dumps(output.data) if command.json else output.text)
    return 0


def parse_command(arguments: Sequence[str]) -> Command:
    name, *rest = arguments
    if name not in COMMANDS:
        hint = did_you_mean(name, COMMANDS) or " See surefoot --help."
        raise InputError(f"There is no command {name!r}.{hint}")
    command: Command = import_module(f"surefoot.cli.{name.replace('-', '_')}").parse(rest)
    warn_of_overridden_flags(command, rest)
    return command


def _usage() -> str:
    lines = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: surefoot COMMAND [OPTIONS]\n\n"
        "Reinforcement learning and derivative-free optimisation.\n\n"
        f"commands:\n{lines}\n\n"
        "Start with `surefoot train CartPole-v1`. For a command's options: surefoot COMMAND --help"
    )


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep stdout for the JSON, whatever users' Python, C libraries or workers print."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL(None).fflush(None)  # C's own buffer would otherwise come out at exit.
        os.dup2(saved, 1)
        os.close(saved)
