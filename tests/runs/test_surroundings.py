"""Runs among users' files, threads, streams and settings."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib
import numpy as np
import pytest

import surefoot
from surefoot.base.errors import InputError, OutOfMemoryError, explain_out_of_memory
from surefoot.cli.main import run

from helpers import SMALL_FLAGS, TASKS, cli, rows, same, train
from permissions import restricted
from tasks import Counter

ROSEN = "minimize scipy.optimize:rosen --bounds -2:2 --dim 2 --budget 30"


def minimize(out, function=sum, **options):
    return surefoot.minimize(function, bounds=[(0, 1)], budget=10, out=out, **options)


def test_a_tilde_is_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", str(home := Path("home").resolve()))
    policy = train(Counter, out="~/run")
    policy.save("~/policy.safetensors")
    assert same(surefoot.load("~/policy.safetensors"), surefoot.resume("~/run"))
    assert surefoot.report("~/run", out="~/a.html") == home / "a.html"
    (home / "settings.toml").write_text("seed = 3")
    assert run(f"{ROSEN} --out=~/search --config=~/settings.toml".split()) == 0
    assert (home / "search/run.json").exists()
    assert list(Path().iterdir()) == [Path("home")]


@pytest.mark.parametrize("name", ["", "run.json", "checkpoint.safetensors"])
def test_what_may_not_be_read_is_named(name):
    train(Counter, out="run")
    with restricted(Path("run", name)), pytest.raises(InputError, match="Permission denied") as why:
        surefoot.load("run")
    assert str(Path("run", name)) in str(why.value)


@pytest.mark.charts
def test_runs_in_several_threads_equal_those_made_in_turn():
    def work(name):
        return train(Counter, out=name), minimize(f"{name}-search").fun

    alone = work("alone")
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(work, "abc"))
    for name, (policy, value) in zip("abc", results, strict=True):
        assert (same(policy, alone[0]), value, rows(name)) == (True, alone[1], rows("alone"))
        assert Path(name, "report.html").read_text().count("<svg") >= 10


def test_no_folder_is_renamed_while_a_file_in_it_is_open(monkeypatch):
    """As on a Windows drive under WSL."""
    rename, renamed = os.rename, []

    def strict(source, target):
        opened = [os.path.realpath(link) for link in Path("/dev/fd").iterdir()]
        assert not [file for file in opened if file.startswith(os.path.realpath(source))]
        renamed.append(target)
        rename(source, target)

    monkeypatch.setattr(os, "rename", strict)
    minimize("run")
    assert renamed == [Path("run")]


@pytest.mark.charts
def test_the_users_matplotlib_settings_neither_apply_nor_change():
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "#123456"}):
        before = dict.copy(matplotlib.rcParams)
        minimize("run")
        assert dict.copy(matplotlib.rcParams) == before
    html = Path("run/report.html").read_text()
    assert ("<svg" in html, "#123456" in html) == (True, False)


def test_searches_of_different_problems_are_not_averaged_but_seeds_are():
    def shifted(offset):
        return lambda x: x[0] + offset

    for name, offset, seed in (("a/0", 0, 0), ("a/1", 0, 1), ("b", 100, 2)):
        minimize(f"all/{name}", shifted(offset), seed=seed)
    html = surefoot.report("all").read_text()
    assert "<td>a</td><td>0, 1</td>" in html
    assert "<td>b</td><td>2</td>" in html


def test_searches_from_other_warm_starts_or_templates_are_not_averaged():
    minimize("first")
    minimize("all/cold")
    minimize("all/warm", warm_start="first", seed=1)
    for seed, name in enumerate("ab"):
        Path("in.txt").write_text(f"{name} {{x0}}")
        flags = f"--bounds 0:1 --budget 2 --template in.txt --seed {seed} --out all/{name}"
        assert run(["minimize", "cat in.txt", *flags.split()]) == 0
    assert "are averaged" not in surefoot.report("all").read_text()


def test_only_true_stops_a_search_however_many_callbacks_it_has():
    assert minimize(None, callback=[lambda result: 7, lambda metrics, result: "text"]).nfev == 10
    assert minimize(None, callback=[lambda result: 7, lambda result: np.True_]).nfev == 1


def test_seeds_that_stop_early_say_so(capsys):
    line = f"train {TASKS}:Counter --steps 128 --seeds 2 --max-seconds 1e-6 --out run"
    assert run([*line.split(), *SMALL_FLAGS]) == 0
    assert "Time ran out. To resume: surefoot resume run" in capsys.readouterr().out


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes."),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
)
def test_running_out_of_memory_is_one_clear_error(error):
    with pytest.raises(OutOfMemoryError, match="Try smaller batches"), explain_out_of_memory():
        raise error


def test_a_run_that_runs_out_of_memory_keeps_its_last_update():
    def exhaust(metrics, _):
        return metrics["update"] == 2 and bytearray(1 << 60)

    with pytest.raises(OutOfMemoryError):
        train(Counter, 640, out="run", callback=exhaust)
    assert same(surefoot.load("run"), train(Counter))


@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGTERM, signal.SIGINT, None])
def test_environments_are_closed_however_a_run_ends(ending):
    still_open = set()

    class Licensed(Counter):
        def __init__(self):
            super().__init__()
            still_open.add(self)

        def close(self):
            still_open.discard(self)

    def end(*_):
        assert len(still_open) == 5
        os.kill(os.getpid(), ending) if ending else 1 / 0

    with pytest.raises((SystemExit, KeyboardInterrupt, ZeroDivisionError)):
        train(Licensed, eval_episodes=1, callback=end)
    assert not still_open


@pytest.mark.parametrize("own", [signal.SIG_IGN, lambda *_: None], ids=["nohup", "handler"])
def test_a_hangup_is_left_to_a_program_that_deals_with_it(own):
    handler = signal.signal(signal.SIGHUP, own)
    try:
        train(Counter, out="run", callback=lambda *_: os.kill(os.getpid(), signal.SIGHUP))
    finally:
        signal.signal(signal.SIGHUP, handler)
    assert len(rows("run")) == 2


@pytest.mark.parametrize("streams", [">&- 2>&-", "2>&1 | true", ">/dev/full 2>&1"])
def test_streams_that_cannot_be_written_do_not_end_a_run(streams):
    Path("loud.py").write_text("def f(x):\n    print('é' * 9000)\n    return sum(x)\n")
    line = f"{sys.executable} -m surefoot minimize loud.py:f --bounds 0:1 --dim 2 --budget 30"
    script = f"set -o pipefail; PYTHONIOENCODING=ascii {line} --out run {streams}"
    assert subprocess.run(["bash", "-c", script], timeout=120).returncode == 0
    assert Path("run/evaluations.jsonl").read_text().count('"value": null') == 0
    assert len(Path("run/evaluations.jsonl").read_text().splitlines()) == 30


def test_a_closed_stderr_does_not_end_a_run_from_python(monkeypatch):
    with Path("log").open("w") as closed:
        monkeypatch.setattr(sys, "stderr", closed)
    assert run(["train", f"{TASKS}:Counter", "--steps", "128", "--out", "run", *SMALL_FLAGS]) == 0
    assert len(rows("run")) == 2


@pytest.mark.slow
def test_the_command_keeps_compiled_code_for_its_next_run(tmp_path):
    own = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    own |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def cached_after(*flags):
        assert not cli("train", "CartPole-v1", "--steps", 128, *flags, env=own).returncode
        return {path.name for path in tmp_path.glob("surefoot/jax/*-cache")}

    (tmp_path / "surefoot/jax").mkdir(parents=True)
    (tmp_path / "surefoot/jax/killed-cache").write_bytes(b"half of an entry")
    first = cached_after(*SMALL_FLAGS)
    assert first
    assert "killed-cache" not in first
    assert cached_after(*SMALL_FLAGS, "--seed", 1, "--learning-rate", 0.01) == first
