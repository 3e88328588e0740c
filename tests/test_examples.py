import re
import runpy
from pathlib import Path

import pytest

import surefoot
from surefoot.cli.main import COMMANDS

ROOT = Path(__file__).parents[1]
LEARNERS = sorted(path for path in (ROOT / "examples").glob("*.py") if "ray" not in path.name)


@pytest.mark.slow
@pytest.mark.parametrize("example", LEARNERS, ids=lambda p: p.name)
def test_an_example_runs_and_beats_its_baseline(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    ours, random = map(
        float, re.search(r"return (\S+), against (\S+)", capsys.readouterr().out).groups()
    )
    assert ours - random > abs(random) / 2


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
        *COMMANDS,
    ]
    streaming = surefoot.streaming
    names += [*streaming.__all__, *streaming.StreamConfig.names(), *vars(streaming.PlayerConfig())]
    assert [name for name in names if not re.search(rf"[`. ]{name}\b", manual)] == []
