"""The report on one meta-training run, or on several side by side."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from surefoot.meta.job import read_meta_record
from surefoot.runs.comparison import Columns, Comparison, Run, described, last
from surefoot.runs.curves import Curve, read_curves
from surefoot.runs.folder import Record
from surefoot.runs.page import Chart, Page

_COLUMNS: Columns = {
    "Iterations": ("iteration", np.max),
    "Steps": ("step", np.max),
    "Seconds": ("seconds", np.max),
    "Before adapting": ("eval_return_0", last),
    "After adapting": ("eval_return", last),
    "Best after adapting": ("eval_return", np.max),
}
_RESULTS = {
    "eval_return": ("Held-out tasks, after adapting", "The same tasks in each validation."),
    "return": ("Training tasks, after adapting", "Fresh tasks in each iteration."),
    "return_0": ("Training tasks, before adapting", "It need not rise: the task is hidden."),
}
_DIAGNOSTICS = {
    "step_kl": ("Inner step", "How far the first one moves the policy, in KL."),
    "kl": ("Outer step", "How far an iteration moves the adapted policy, in KL."),
    "entropy": ("Entropy", "Of the adapted policy."),
    "clip_fraction": ("Clip fraction", "Share of samples outside the clip, in the last epoch."),
    "gradient_norm": ("Meta-gradient", "Its norm, before clipping."),
    "value_loss": ("Value loss", "Half the critic's squared error."),
}


def build_page(paths: Sequence[Path]) -> Page:
    runs = Comparison(map(_read, paths), _settings)
    page = Page(f"Meta-training on {runs.labels()}")
    runs.add_summary(page, _COLUMNS)
    page.heading("Results")
    if not any(run.curves for run in runs.runs):
        page.paragraph("No iteration has finished yet.")
    page.legend(runs.groups)
    note = "On held-out tasks, in the last validation."
    gain = Chart("Return against updates", note, runs.lines("adapting"), "updates")
    page.charts([gain, *runs.charts(_RESULTS)], large=True)
    page.heading("Diagnostics")
    page.charts(runs.charts(_DIAGNOSTICS))
    runs.add_settings(page)
    return page


def _read(path: Path) -> Run:
    record, curves = read_meta_record(path), read_curves(path)
    if "eval_return" in curves:
        updates = np.arange(record["config"]["inner_steps"] + 1)
        returns = [curves[f"eval_return_{k}"].values[-1] for k in updates]
        curves["adapting"] = Curve(updates, np.array(returns))
    return Run(path, record, curves)


def _settings(record: Record) -> dict[str, Any]:
    names = ("vary", "iterations", "steps", "network", "optimizer", "init")
    own = {"family": described(record["env"])} | {name: record[name] for name in names}
    return own | record["config"] | {"backend": record["backend"]}
