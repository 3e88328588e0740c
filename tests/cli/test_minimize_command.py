import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from surefoot.cli.main import run


def script(body, name="simulate"):
    Path(name).write_text(f"#!/bin/sh\n{body}\n")
    Path(name).chmod(0o755)
    return f"./{name}"


def logged():
    return [json.loads(line) for line in Path("run/evaluations.jsonl").read_text().splitlines()]


@pytest.fixture
def minimize(capfd):
    def call(*arguments):
        assert run(["minimize", "--json", "--out", "run", *map(str, arguments)]) == 0
        return json.loads(capfd.readouterr().out)

    return call


def test_a_function_with_negative_bounds_and_a_resume(minimize, capfd):
    found = minimize(
        "scipy.optimize:rosen", "--bounds", "-2:2", "--dim", 2, "--x0", -1.2, 1, "--budget", 9
    )
    assert (found["nfev"], logged()[0]["x"]) == (9, [-1.2, 1])
    assert run(["resume", "run", "--budget", "300", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["x"] == pytest.approx([1, 1], abs=1e-4)
    assert len(logged()) == 300


def test_named_variables_from_a_file_reach_keywords_and_flags_win(minimize):
    Path("model.py").write_text(
        "def cost(rate, n):\n    print(rate)\n    return len(range(n)) + abs(rate - 0.5)\n"
    )
    toml = 'budget = 5\nTarget = 2.01\n[bounds]\nn = "2:9:int"\n'
    toml += "rate = {low = 0.01, high = 9, log = true}\n"
    Path("search.toml").write_text(toml)
    found = minimize("model.py:cost", "--bounds", "search.toml", "--budget", 400)
    assert (found["stopped_by"], found["names"], found["x"][0]) == ("target", ["n", "rate"], 2)


def test_a_program_gets_arguments_and_a_template_in_a_folder_of_its_own(minimize):
    program = script(
        """awk -v a="$1" '{ printf "loss %.6g\\ndone 1\\n", (a - 1)^2 + (a - $2)^2 }' in.txt"""
    )
    Path("in.txt.tmpl").write_bytes(b"b {b} {other} \xe9\r\n")
    flags = "--bounds a=-3:3 b=-3:3 --budget 120 --workers 2 --template in.txt.tmpl".split()  # noqa: SIM905
    found = minimize(*flags, "--pattern", r"loss (\S+)", "--", program, "{a}", "; touch owned")
    assert found["x"] == pytest.approx([1, 1], abs=0.02)
    row = logged()[7]
    folder = Path("run", row["note"])
    assert (folder / "in.txt").read_bytes() == f"b {row['x'][1]} {{other}} \xe9\r\n".encode(
        "latin-1"
    )
    assert "done" in (folder / "stdout.txt").read_text()
    assert not list(Path().rglob("owned"))


@pytest.mark.parametrize(
    ("form", "flags"),
    [
        ("MASS = %.12g kg\\nstress: %.12g\\n", []),
        ('{\\"MASS\\": %.12g, \\"STRESS\\": %.12g}', ["--result-file", "out.json"]),
    ],
)
def test_a_programs_outputs_give_the_objective_and_the_constraints(minimize, form, flags):
    """Steel must be 0.4 wide for a mass of 3.2, and alloy 1 wide for 3."""
    body = f'BEGIN {{ s = m == "steel"; printf "{form}", w * (s ? 8 : 3), (s ? 100 : 250) / w }}'
    program = script(f"awk -v w=$1 -v m=$2 '{body}' {'> out.json' if flags else ''}")
    line = ["--bounds", "w=0.1:2", "m=steel,alloy", "--budget", 120, "--objective", "MASS"]
    found = minimize(f"{program} {{w}} {{m}}", *line, "--constraint", "STRESS <= 250", *flags)
    assert found["x"] == [pytest.approx(1, abs=1e-3), "alloy"]
    assert logged()[0]["outputs"]["MASS"] > 0


def test_variables_are_compared_without_any_named_output(minimize):
    line = ["builtins:sum", "--bounds", "a=0:5", "b=0:5", "--budget", 200]
    found = minimize(*line, "--constraint", "a >= b", "b == 2")
    assert found["x"] == pytest.approx([2, 2], abs=1e-5)


def test_a_program_that_has_moved_is_named_again(minimize, capfd):
    minimize(script("echo $1") + " {a}", "--bounds", "a=0:1", "--budget", 3)
    Path("simulate").rename("moved")
    assert run(["resume", "run", "--budget", "9"]) == 2
    assert "--fun" in capfd.readouterr().err
    assert run(["resume", "run", "--budget", "9", "--fun", "./moved {a}"]) == 0
    assert [row["value"] for row in logged()] == [row["x"][0] for row in logged()]
    assert len(logged()) == 9


def test_a_program_that_fails_hangs_or_prints_nothing_counts_as_failed(minimize):
    program = script(
        "case $1 in 1) echo 0; echo '<b>' >&2; exit 4;; 2) sleep 600;; 3) ;; *) echo $1;; esac"
    )
    found = minimize(f"{program} {{n}}", "--bounds", "n=1:5:int", "--timeout", 1)
    assert (found["x"], found["nfev"], found["failures"]) == ([4], 5, 3)
    notes = {row["x"][0]: row["note"] for row in logged()}
    assert "exited with 4.\n<b>" in notes[1]
    assert "stopped after 1 s" in notes[2]
    assert "no number" in notes[3]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("é {a}\r\n", "utf-8"),
        ("\ufeffé {a}\r\n", "utf-8"),
        ("\ufeffé {a}\r\n値", "utf-16-le"),
        ("\ufeffé {a}\r\n値", "utf-16-be"),
        ("値、 {a} 。\r", "shift_jis"),
        ("Ѓ {a}\n", "cp1251"),
        ("\0\x81\x01{a}\xff", "latin-1"),
    ],
)
def test_a_template_is_unchanged_outside_its_placeholders(minimize, text, encoding):
    Path("in.tpl").write_bytes(text.encode(encoding))
    minimize("--bounds", "a=0:1", "--budget", 1, "--template", "in.tpl", "--", "echo", 3)
    written = Path("run/evaluations/000001/in").read_bytes()
    assert written == text.replace("{a}", "0.5").encode(encoding)


def test_a_stray_byte_in_the_output_does_not_change_the_value(minimize):
    Path("printed").write_bytes(b"\x81\xe9\n" + "\N{MINUS SIGN}4\n".encode())
    found = minimize("--bounds", "a=0:1", "--budget", 1, "--", script("cat $1"), "printed", "{a}")
    assert found["fun"] == -4


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    script('echo "$(cat "$1")$(cat in)"', tmp_path / "simulate")
    (tmp_path / "data").write_text("7")
    (tmp_path / "in.tpl").write_text("{a}")
    flags = ["--bounds", "a=0:1", "--budget", "1", "--template", "~/in.tpl", "--out", "~/run"]
    assert run(["minimize", "~/simulate ~/data", *flags]) == 0
    assert json.loads((tmp_path / "run/evaluations.jsonl").read_text())["value"] == 70.5


def test_an_output_file_that_evaluations_would_share_is_refused(capfd):
    Path("result.txt").write_text("old")
    os.utime("result.txt", (0, 0))
    program = script("echo $1 > $2; cat $2")
    assert run(["minimize", "--bounds", "a=0:1", "--", program, "{a}", "result.txt"]) == 2
    assert "all evaluations share it" in capfd.readouterr().err


def test_a_warm_start_matches_variables_by_name():
    Path("model.py").write_text("def cost(a, b):\n    return (a - 0.3) ** 2 + b * b\n")
    line = ["minimize", "model.py:cost", "--bounds"]
    assert run([*line, "a=0:1", "b=0:1", "--budget", "30", "--out", "old", "--json"]) == 0
    assert (
        run([*line, "b=0:1", "a=0:1", "--budget", "1", "--warm-start", "old", "--out", "run"]) == 0
    )
    assert min(logged(), key=lambda row: row["value"])["x"] == pytest.approx([0, 0.3])


def test_if_the_first_ones_all_fail_it_shows_why(capfd):
    line = [script("echo 'no licence' >&2; exit 1") + " {a}", "--bounds", "a=0:1", "--out", "run"]
    assert run(["minimize", *line]) == 1
    assert "no licence" in capfd.readouterr().err
    assert len(logged()) == 10
    script("echo $1")
    assert run(["resume", "run", "--budget", "40"]) == 0
    assert min(row["value"] for row in logged()[10:]) < 0.01


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("builtins:sum", "no variables"),
        ("builtins:sum --bounds a=2:1", "a=(2.0, 1.0) must go from low to high"),
        ("builtins:sum --bounds 0:1 --x0 5", "The start of x0=5.0 must be within"),
        ("builtins:sum --bounds 0:1 --budget 0", "budget=0"),
        ("builtins:sum --bounds 0:1 --method egl --egl bacth=3", "Did you mean batch"),
        ("nothing.py:f --bounds 0:1", "There is no file"),
        ("--bounds a=0:1 -- ./absent {a}", "neither a program"),
        ("--bounds rate=0:1 -- echo {rte}", "never gets rate"),
        ("--bounds a=0:1 --pattern ( -- echo {a}", "not a regular expression"),
    ],
)
def test_bad_input_exits_2_and_makes_no_run(line, message, capfd):
    assert run(["minimize", *line.split()]) == 2
    assert message in capfd.readouterr().err
    assert not Path("runs").exists()


def is_running(pid):
    """A zombie has ended, though in a container nothing may reap it."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_programs_and_their_children_die_with_the_run(number):
    program = script(f"sleep 60 & sleep 0.5; echo $$ $! >> '{Path.cwd()}/pids'; wait")
    Path("pids").touch()
    line = ["minimize", f"{program} {{a}}", "--bounds", "a=0:1", "--workers", "2"]
    with subprocess.Popen([sys.executable, "-m", "surefoot", *line]) as process:
        while len(pids := Path("pids").read_text().split()) < 4:
            assert process.poll() is None
            time.sleep(0.02)
        were_running = all(map(is_running, pids))
        process.send_signal(number)
    assert were_running
    deadline = time.monotonic() + 10
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.slow
def test_no_signal_loses_or_repeats_an_evaluation():
    program = script(f"echo $1 $2 >> '{Path.cwd()}/calls'; sleep 0.02; echo $1 $2")
    line = ["minimize", f"{program} {{a}} {{b}}", "--bounds", "a=-1:2", "b=-3:1", "--residuals"]
    line += ["--budget", "200", "--workers", "3", "--out", "run"]
    for number, code in ((signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 143)):
        goal = 30 + (len(logged()) if Path("run").exists() else 0)
        with subprocess.Popen([sys.executable, "-m", "surefoot", *line]) as process:
            while not (Path("calls").exists() and Path("calls").read_text().count("\n") > goal):
                assert process.poll() is None
                time.sleep(0.005)
            os.kill(process.pid, number)
            assert process.wait(60) == code
        line = ["resume", "run"]
    assert run(line) == 0
    assert len({tuple(row["order"][::2]) for row in logged()}) == len(logged()) == 200
    assert Path("calls").read_text().count("\n") <= 200 + 3 * 3
