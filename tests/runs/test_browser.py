import os
import re
import shutil
import subprocess

import pytest

import surefoot

from helpers import train
from tasks import Match

pytestmark = pytest.mark.slow
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


def test_a_browser_shows_the_charts_and_names_as_text(tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    train(Match, out="<img src=x>", eval_episodes=2)
    page = surefoot.report("<img src=x>", out=tmp_path / "report.html")
    line = [
        browser,
        *FLAGS.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    line += ["--no-sandbox"] * (os.geteuid() == 0)
    shown = subprocess.check_output([*line, "--dump-dom", page.as_uri()], text=True, timeout=120)
    assert "<img" not in shown
    assert "<td>&lt;img src=x&gt;</td>" in shown
    assert len(re.findall(r"</figcaption><svg", shown)) == shown.count(">steps</text>") >= 12
