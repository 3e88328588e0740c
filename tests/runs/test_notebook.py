"""In a real IPython kernel."""

import html
from pathlib import Path

import nbclient
import nbformat
import pytest

import surefoot

from helpers import train
from tasks import Counter


def test_a_report_is_a_path_that_shows_itself():
    train(Counter, out="run")
    path = surefoot.report("run")
    assert path == Path("run/report.html")
    assert html.escape(path.read_text()) in path._repr_html_()
    assert path.parent._repr_html_() is None


@pytest.mark.slow
def test_progress_is_one_live_bar_and_a_report_shows_inline():
    sources = [
        "import surefoot\n"
        "policy = surefoot.train('Taxi-v4', 40_000, out='run', eval_episodes=0, workers=0)",
        "surefoot.report('run')",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    manager = nbclient.NotebookClient(notebook, timeout=200)
    manager.km = manager.create_kernel_manager()
    manager.km.transport = "ipc"
    training, report = (cell.outputs for cell in manager.execute(cleanup_kc=True).cells)
    (bar,) = training
    assert '<progress value="1.0000">' in bar.data["text/html"]
    assert "PPO on Taxi-v4" in report[0].data["text/html"]
