import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import surefoot
from surefoot import streaming

pytestmark = [pytest.mark.slow, pytest.mark.charts]
FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
NAME = "<img src=x onerror=alert(1)>"
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --enable-logging=stderr"
)


@pytest.mark.parametrize(
    "kind", ["plain", "meta", "adapt", "minimize", "stream", "stream-adapt", "prune", "comparison"]
)
def test_a_browser_shows_the_charts_and_names_as_text(kind, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    if kind == "comparison":
        traces = [streaming.Trace(NAME, [0, 100], [rate, rate]) for rate in (1, 2, 3)]
        streaming.evaluate(None, traces, controllers={NAME: lambda _: 0}, out="compared")
        page = Path("compared/report.html")
    else:
        page = surefoot.report(shutil.copytree(FIXTURES / kind, NAME))
    line = [
        browser,
        *FLAGS.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'profile'}",
        *["--no-sandbox"] * (os.geteuid() == 0),
        "--dump-dom",
        page.resolve().as_uri(),
    ]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120, check=True)
    assert "CONSOLE" not in done.stderr
    assert not re.search("<img|<script", done.stdout)
    assert "&lt;img src=x onerror=alert(1)&gt;" in done.stdout
    charts = re.findall(r"</figcaption><svg.*?</svg>", done.stdout, re.S)
    assert charts
    assert all(re.search(r">[A-Za-z][^<]*</text>", chart) for chart in charts)  # A named axis.
