import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

import surefoot
from surefoot.cli.main import COMMANDS, run

ROOT = Path(__file__).parents[1]
LEARNERS = sorted(
    path
    for path in (ROOT / "examples").glob("*.py")
    if path.stem not in ("ray_executor", "prune_digits", "tank")
)


@pytest.mark.slow
@pytest.mark.parametrize("example", LEARNERS, ids=lambda p: p.name)
def test_an_example_runs_and_beats_its_baseline(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    ours, random = map(
        float, re.search(r"return (\S+), against (\S+)", capsys.readouterr().out).groups()
    )
    assert ours - random > abs(random) / 2


@pytest.mark.slow
def test_the_pruning_example_keeps_its_accuracy():
    report = runpy.run_path(str(ROOT / "examples/prune_digits.py"), run_name="__main__")[
        "result"
    ].report
    assert report.params <= 0.2
    assert report.accuracy_after > 0.95


@pytest.mark.slow
def test_the_manuals_tank_is_as_light_as_it_says(capfd):
    Path("examples").symlink_to(ROOT / "examples")
    page = (ROOT / "docs/minimize.md").read_text().replace("\\\n", "")
    command, value = re.search(r"\$ surefoot (minimize .*)\nValue: (.*)", page).groups()
    assert run([*shlex.split(command.replace("-- python", f"--json -- {sys.executable}"))]) == 0
    assert json.loads(capfd.readouterr().out)["fun"] == pytest.approx(float(value), rel=1e-3)


@pytest.mark.slow
def test_the_readmes_commands_run():
    Path("examples").symlink_to(ROOT / "examples")
    lines = re.findall(r"(?m)^surefoot .*", (ROOT / "README.md").read_text())
    commands = [command for line in lines for command in line.partition("#")[0].split("&&")]
    assert len(commands) > 5
    for command in commands:
        assert run(shlex.split(command)[1:]) == 0, command


@pytest.mark.slow
def test_the_readmes_python_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    exec(code, names := {})
    assert names["policy"].action_space.contains(names["action"])


def test_the_manual_names_every_setting_command_and_public_name():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    names = [
        *surefoot.PPOConfig.names(),
        *surefoot.MetaConfig.names(),
        *surefoot.EGLConfig.names(),
        *surefoot.__all__,
        *surefoot.pruning.__all__,
        *surefoot.pruning.PruneConfig.names(),
        *COMMANDS,
    ]
    streaming = surefoot.streaming
    names += [*streaming.__all__, *streaming.StreamConfig.names(), *vars(streaming.PlayerConfig())]
    assert [name for name in names if not re.search(rf"[`. ]{name}\b", manual)] == []


def test_every_link_in_the_manual_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], (
                    page,
                    anchor,
                )
