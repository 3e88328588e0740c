"""The report on training a controller, or on adapting one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from surefoot.runs.comparison import Columns, Comparison, Run, first
from surefoot.runs.curves import read_curves
from surefoot.runs.folder import Record, read_record
from surefoot.runs.page import Page

_RESULTS = {
    "eval_qoe": (
        "Validation QoE",
        "On held-out traces, from many starts. The best policy is kept.",
    ),
    "reward": ("Training reward", "QoE over the top quality, with sampled levels."),
}
_DIAGNOSTICS = {
    "entropy": ("Entropy", "Its weight is steered so that it falls evenly."),
    "value_loss": ("Value loss", "Half the critic's squared error."),
    "kl": ("KL divergence", "How far each update moves the policy."),
    "step_kl": ("Inner step", "How far meta-training's update moves the policy, in KL."),
}


def build_page(paths: Sequence[Path]) -> Page:
    keys = ["traces", "videos", "seed", "versions"]
    runs = Comparison((Run(p, read_record(p, keys), read_curves(p)) for p in paths), _settings)
    adapting = "updates" in runs.runs[0].record
    page = Page(
        f"{'Adapting' if adapting else 'Training'} a bitrate controller on {runs.labels('traces')}"
    )
    unit = "updates" if adapting else "steps"
    columns: Columns = {
        unit.title(): ("step", np.max),
        "Seconds": ("seconds", np.max),
        "First validation": ("eval_qoe", first),
        "Best validation": ("eval_qoe", np.max),
    }
    runs.add_summary(page, columns)
    page.paragraph("These are simulator scores. To compare controllers: surefoot stream evaluate")
    page.legend(runs.groups)
    page.charts(runs.charts(_RESULTS, unit), large=True)
    page.charts(runs.charts(_DIAGNOSTICS))
    runs.add_settings(page)
    return page


def _settings(record: Record) -> dict[str, Any]:
    own = {"traces": record["traces"]["label"], "videos": ", ".join(record["videos"])}
    lengths = {name: record[name] for name in ("steps", "updates") if name in record}
    return own | lengths | record.get("player", {}) | record.get("config", {})
