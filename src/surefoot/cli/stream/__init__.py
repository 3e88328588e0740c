"""`surefoot stream`, whose commands have a file each."""

from collections.abc import Sequence
from importlib import import_module

from surefoot.base.errors import InputError, did_you_mean
from surefoot.cli.common import Command

COMMANDS = {
    "inspect": "Show how some traces and a video are read.",
    "train": "Train a bitrate controller.",
    "evaluate": "Compare a controller with BOLA, RobustMPC and others.",
    "adapt": "Adapt a controller to a few traces of a new network.",
    "export": "Write a controller as ONNX or JavaScript.",
}


def parse(arguments: Sequence[str]) -> Command:
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help"):
        lines = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
        print(f"usage: surefoot stream COMMAND [OPTIONS]\n\ncommands:\n{lines}")
        raise SystemExit(0)
    if name not in COMMANDS:
        hint = did_you_mean(name, COMMANDS) or " See surefoot stream --help."
        raise InputError(f"There is no command stream {name!r}.{hint}")
    module = "surefoot.cli.export" if name == "export" else f"{__name__}.{name}"
    return import_module(module).parse(rest)
