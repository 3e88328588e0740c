"""Each saved file of each kind of run, cut short or edited: a clear error, and nothing lost."""

import json
import shutil
from pathlib import Path

import pytest

from surefoot.cli.main import run

from helpers import contents

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
RUNS = sorted(path.parent.name for path in FIXTURES.glob("*/run.json"))
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("kind", RUNS)]


def attempt(kind, name, data, commands, capsys):
    """What each command said, if it refused."""
    refusals = []
    for command in commands:
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree(FIXTURES / kind, "run")
        Path("run", name).write_bytes(data)
        before, code = contents("run"), run(command.split())
        said = capsys.readouterr().err
        assert code in (0, 2), said
        if code:
            assert {k: v for k, v in contents("run").items() if k != ".lock"} == before, said
            refusals.append(said)
    return refusals


def test_a_truncated_file(kind, capsys):
    commands = ["resume run", "report run", "export run policy.onnx"]
    for file in (FIXTURES / kind).iterdir():
        if file.name == "expected.json":
            continue
        whole = file.read_bytes()
        for kept in (0, len(whole) // 2, len(whole) - 2):
            said = "".join(attempt(kind, file.name, whole[:kept], commands, capsys))
            if file.name == "run.json":
                assert said.count("run.json is damaged") == len(commands)


def test_an_edited_record(kind, capsys):
    record = json.loads((FIXTURES / kind / "run.json").read_text())
    refused = 0
    for key in record:
        for value in ("text", [], {}, None):
            edited = json.dumps(record | {key: value}).encode()
            refused += len(attempt(kind, "run.json", edited, ["resume run"], capsys))
    assert refused > len(record)
