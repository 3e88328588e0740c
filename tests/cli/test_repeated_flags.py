"""A list flag that is repeated adds up; any other keeps its last value, with a warning."""

import json
from pathlib import Path

import pytest

from surefoot.cli.main import parse_command, run


@pytest.mark.parametrize(
    ("line", "flag", "values"),
    [
        ("train X", "--hidden-sizes", "8 16 32"),
        ("train X", "--env-kwargs", "a=1 b=2 c=3"),
        ("train X", "--info-keys", "a b c"),
        ("meta-train X", "--vary", "a=1,2 b=1,2 c=1,2"),
        ("adapt X", "--env-kwargs", "a=1 b=2 c=3"),
        ("evaluate X", "--info-keys", "a b c"),
        ("import-sb3 X", "--env-kwargs", "a=1 b=2 c=3"),
        ("minimize X", "--constraint", "a:f b:f c:f"),
        ("minimize X", "--bounds", "0:1 -1:2 3:4"),
        ("stream train", "--traces", "a b c"),
        ("stream train", "--video", "a b c"),
        ("stream evaluate", "--traces", "a b c"),
    ],
)
def test_a_repeated_list_flag_equals_one_with_all_the_values(line, flag, values):
    first, second, third = values.split()
    repeated = f"{line} {flag} {first} --json {flag} {second} {flag}={third}"
    assert parse_command(repeated.split()) == parse_command(
        f"{line} --json {flag} {values}".split()
    )


def test_both_constraints_bind(capsys):
    Path("p.py").write_text("f = sum\ndef a(x): return x[0] - 0.5\ndef b(x): return x[1] - 0.25\n")
    line = (
        "minimize p.py:f --bounds 0:1 --dim 2 --budget 600 --constraint p.py:a --constraint p.py:b"
    )
    assert run([*line.split(), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["x"] == pytest.approx([0.5, 0.25], abs=0.01)


def test_files_of_bounds_add_up_with_ranges(capsys):
    Path("a.toml").write_text("[bounds]\na = [1, 2]")
    Path("b.toml").write_text("budget = 5\n[bounds]\nb = [1, 2]")
    line = "minimize builtins:sum --bounds a.toml --bounds c=0:1 --bounds b.toml --json"
    assert run(line.split()) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["names"], found["nfev"]) == (["a", "b", "c"], 5)


def test_a_single_value_that_is_given_twice_brings_a_warning(capsys):
    assert parse_command(["evaluate", "X", "--seed", "1", "--seed=2"]).seed == 2
    assert "--seed is given more than once" in capsys.readouterr().err
