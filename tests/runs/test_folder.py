import errno
import json
import os
import pickle
import sys
from pathlib import Path

import pytest

import surefoot
from surefoot.base.errors import StorageError

from helpers import contents, rows, same, train
from tasks import Counter


def test_a_run_folder_holds_the_documented_files_and_versions():
    train(Counter, out="run", eval_episodes=1, gamma=0.5)
    names = {
        ".lock",
        "run.json",
        "checkpoint.safetensors",
        "best.safetensors",
        "metrics.jsonl",
        "report.html",
    }
    assert contents("run").keys() == names
    record = json.loads(Path("run/run.json").read_text())
    assert (record["format"], record["kind"], record["config"]["gamma"]) == (2, "ppo", 0.5)
    assert record["versions"]["surefoot"] == surefoot.__version__


def test_without_out_nothing_is_written():
    train(Counter)
    assert not list(Path().iterdir())


def test_a_run_overwrites_nothing():
    train(Counter, out="run")
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("mine")
    before = contents("run"), contents("notes")
    for out, message in {
        "run": "already holds a run",
        "notes": "not empty",
        "notes/mine.txt/x": "is a file",
    }.items():
        with pytest.raises(ValueError, match=message):
            train(Counter, out=out)
    assert (contents("run"), contents("notes")) == before


def test_a_run_has_one_writer_but_can_be_read_meanwhile():
    def intrude(metrics, _):
        with pytest.raises(ValueError, match="Another process is writing"):
            surefoot.resume("run")
        return surefoot.load("run").agent.moments.count == metrics["step"]

    train(Counter, out="run", checkpoint_seconds=0, callback=intrude)
    assert len(rows("run")) == 1


DAMAGE = {
    "emptied": lambda data: b"",
    "halved": lambda data: data[: len(data) // 2],
    "one bit": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "a pickle": lambda data: pickle.dumps({"weights": [1]}),
}


@pytest.mark.parametrize(
    ("name", "how"),
    [("checkpoint.safetensors", how) for how in DAMAGE]
    + [(name, "halved") for name in ("best.safetensors", "run.json", "metrics.jsonl")],
)
def test_a_damaged_file_is_named_and_nothing_is_changed(name, how):
    train(Counter, out="run", eval_episodes=1)
    Path("run", name).write_bytes(DAMAGE[how](Path("run", name).read_bytes()))
    before = contents("run")
    with pytest.raises(surefoot.SurefootError, match=f"{name} is damaged"):
        surefoot.resume("run", 256)
    assert contents("run") == before


def test_a_newer_format_asks_for_an_upgrade():
    train(Counter, out="run")
    Path("run/run.json").write_text('{"format": 99, "kind": "ppo"}')
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        surefoot.load("run")


def full_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_keeps_the_last_checkpoint(monkeypatch):
    def fill(metrics, _):
        if metrics["update"] == 2:
            monkeypatch.setattr(os, "fsync", full_disk)

    real = os.fsync
    with pytest.raises(StorageError, match="No space left on device"):
        train("CartPole-v1", 320, out="run", checkpoint_seconds=0, callback=fill)
    with pytest.raises(StorageError):
        train(Counter, out="other")
    assert [path.name for path in Path().iterdir()] == ["run"]
    monkeypatch.setattr(os, "fsync", real)
    assert same(surefoot.resume("run"), train("CartPole-v1", 320))
    assert len(rows("run")) == 5


def test_a_missing_tensorboard_is_refused_before_any_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(ValueError, match=r'pip install "surefoot\[tensorboard\]"'):
        train(Counter, out="run", tensorboard=True)
    assert not Path("run").exists()
