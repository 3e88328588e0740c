"""What can go wrong around a run of any kind."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import surefoot
from surefoot.base.errors import InputError, StorageError
from surefoot.cli.main import run
from surefoot.runs.folder import RunFolder, new_folder
from surefoot.runs.page import Page

from helpers import SMALL_FLAGS, contents, rows, train

ROSEN = "minimize scipy.optimize:rosen --budget 40"


def printed(line, capsys):
    assert run([*line.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def refuse(*_):
    raise StorageError("Cannot write.")


def test_a_forked_child_does_not_keep_the_lock():
    script = """
import os, pathlib
from surefoot.runs.folder import RunFolder
(ready, tell), (wait, _) = os.pipe(), os.pipe()
with RunFolder(pathlib.Path()):
    if not os.fork():
        os.close(_), os.write(tell, b"!"), os.read(wait, 1), os._exit(0)
    os.read(ready, 1)
RunFolder(pathlib.Path())
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


def test_commands_started_together_get_their_own_folders_and_leave_no_empty_one():
    with new_folder(None, "a/b c") as first, new_folder(None, "a/b c") as second:
        assert (first, second) == (Path("runs/b-c-1"), Path("runs/b-c-2"))
    assert not Path("runs").exists()


def test_a_failed_start_leaves_an_existing_folder_vacant():
    def add(folder):
        (folder / "inputs").touch()
        refuse()

    Path("run").mkdir()
    with pytest.raises(StorageError):
        RunFolder.create(Path("run"), {"kind": "ppo"}, add)
    assert list(contents("run")) == [".lock"]


def test_a_report_that_cannot_be_written_does_not_cost_the_result(monkeypatch, capsys):
    monkeypatch.setattr(Page, "write", refuse)
    assert surefoot.minimize(sum, bounds=[(0, 1)], budget=20, out="run").nfev == 20
    assert "surefoot report run" in capsys.readouterr().err


def test_damaged_metrics_are_refused_before_the_work_and_can_be_moved_away():
    train("CartPole-v1", out="run")
    metrics = Path("run/metrics.jsonl")
    metrics.write_bytes(b"?" + metrics.read_bytes()[1:])
    before = contents("run")
    with pytest.raises(InputError, match=r"line 1 .* Move that file away"):
        surefoot.resume("run", 256)
    assert contents("run") == before
    metrics.unlink()
    surefoot.resume("run", 256, max_seconds=100, eval_episodes=1, workers=0)
    assert [row["step"] for row in rows("run")] == [192, 256]
    assert "eval_return" in rows("run")[-1]


def test_resumed_seeds_keep_the_returns_of_those_that_had_finished(capsys):
    line = f"train CartPole-v1 --steps 64 --seeds 2 --out all {' '.join(SMALL_FLAGS)}"
    runs = printed(f"{line} --eval-episodes 2", capsys), printed("resume all", capsys)
    first, again = ([each["eval_return"] for each in summary["runs"]] for summary in runs)
    assert again == first
    assert min(first) > 0


def test_lost_evaluations_are_noticed(capsys):
    printed(f"{ROSEN} --bounds -2:2 --dim 3 --out run", capsys)
    log = Path("run/evaluations.jsonl")
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:30]))
    assert surefoot.resume("run").nfev == 40
    assert "has lost 10 rows" in capsys.readouterr().err


def test_flags_win_over_a_minimisations_files(capsys):
    Path("settings.toml").write_text("noisy = true\nseed = 3")
    Path("bounds.toml").write_text("[bounds]\na = [0, 1]\nb = [0, 1]")
    printed(f"{ROSEN} --bounds bounds.toml --config settings.toml --no-noisy --out run", capsys)
    record = json.loads(Path("run/run.json").read_text())
    assert (record["noisy"], record["seed"], record["names"]) == (False, 3, ["a", "b"])
