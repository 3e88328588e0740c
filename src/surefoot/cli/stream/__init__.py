"""`surefoot stream`, whose commands have a file each."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from surefoot.base.errors import InputError, did_you_mean

COMMANDS = {
    "inspect": "Show what is understood of some traces and a video.",
    "train": "Train a bitrate controller.",
    "evaluate": "Compare it with BOLA, RobustMPC and others.",
    "adapt": "Fit it to a few traces of a new network.",
    "export": "Write it as ONNX or JavaScript.",
}


def parse(arguments: Sequence[str]) -> Any:
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help"):
        lines = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
        print(f"usage: surefoot stream COMMAND [OPTIONS]\n\ncommands:\n{lines}")
        raise SystemExit(0)
    if name not in COMMANDS:
        hint = did_you_mean(name, COMMANDS) or " See surefoot stream --help."
        raise InputError(f"There is no command stream {name!r}.{hint}")
    return import_module("surefoot.cli.export" if name == "export" else f"{__name__}.{name}").parse(
        rest
    )
