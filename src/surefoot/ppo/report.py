"""The report on one PPO run, or on several side by side."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from surefoot.base.arguments import arguments_from_json
from surefoot.base.text import number
from surefoot.ppo.job import read_job_record
from surefoot.runs.curves import Curve, average, read_curves
from surefoot.runs.folder import Record
from surefoot.runs.intervals import mean_and_margin
from surefoot.runs.page import Chart, Page

_RESULTS = {
    "eval_return": ("Evaluation return", "The likeliest actions, on fixed episodes."),
    "episode_return": ("Training return", "Sampled actions, in the episodes trained on."),
    "eval_success_rate": ("Success rate", "Share of evaluation episodes."),
}
_DIAGNOSTICS = {
    "episode_length": ("Episode length", "Steps, in training."),
    "policy_loss": ("Policy loss", "The clipped surrogate; it hovers near 0."),
    "value_loss": ("Value loss", "Half the critic's squared error."),
    "explained_variance": ("Explained variance", "1 is a perfect critic, 0 a useless one."),
    "entropy": ("Entropy", "It falls as the policy makes up its mind."),
    "kl": ("KL divergence", "How far each update moves the policy."),
    "clip_fraction": ("Clip fraction", "Share of samples outside the clip."),
    "policy_loss_change": ("Change in policy loss", "Over one update; below 0 is a gain."),
    "value_loss_change": ("Change in value loss", "Over one update; below 0 is a gain."),
    "curiosity_reward": ("Curiosity reward", "A step's bonus, scaled and weighted."),
    "curiosity_loss": ("Curiosity loss", "The error of the model behind the bonus."),
}


class Run(NamedTuple):
    path: Path
    record: Record
    curves: dict[str, Curve]


def write_report(paths: Sequence[Path], out: Path) -> None:
    groups = _group([Run(path, read_job_record(path), read_curves(path)) for path in paths])
    runs = [run for group in groups.values() for run in group]
    page = Page("PPO on " + ", ".join(dict.fromkeys(run.record["env"]["label"] for run in runs)))
    page.table(["Run", "Seeds", *_COLUMNS], [_summary(*group) for group in groups.items()])
    if len(runs) > len(groups):
        page.paragraph(
            "Runs that differ only in their seed are averaged; ± and shading give the 95% interval "
            "of that mean."
        )

    def charts(metrics: dict[str, tuple[str, str]]) -> list[Chart]:
        return [Chart(*words, _lines(groups, metric)) for metric, words in metrics.items()]

    page.heading("Results")
    if not any(run.curves for run in runs):
        page.paragraph("No update has finished yet.")
    page.legend(groups)
    logged = sorted({name for run in runs for name in run.curves if name.startswith("eval_info/")})
    note = "From the last info of each evaluation episode."
    page.charts(charts(_RESULTS | {n: (n.partition("/")[2], note) for n in logged}), large=True)
    page.heading("Diagnostics")
    page.charts(charts(_DIAGNOSTICS))
    page.heading("Settings")
    page.table(["", *groups], _settings([group[0].record for group in groups.values()]))
    page.write(out)


def _group(runs: list[Run]) -> dict[str, list[Run]]:
    """Runs that differ only in their seed, under the path that they share."""
    alike = defaultdict(list)
    for run in runs:
        alike[json.dumps(_flat_settings(run.record), sort_keys=True)].append(run)
    root = Path(os.path.commonpath([run.path.resolve().parent for run in runs]))
    groups: dict[str, list[Run]] = {}
    for group in alike.values():
        names = [str(run.path.resolve().relative_to(root)) for run in group]
        shared = os.path.commonpath(names) or (root.name if len(alike) == 1 else "")
        groups[shared if shared and shared not in groups else ", ".join(names)] = group
    return groups


def _lines(groups: dict[str, list[Run]], metric: str) -> dict[int, Curve]:
    found = [
        [run.curves[metric] for run in runs if metric in run.curves] for runs in groups.values()
    ]
    return {index: average(curves) for index, curves in enumerate(found) if curves}


_COLUMNS: dict[str, tuple[str, Callable[[np.ndarray], Any]]] = {
    "Steps": ("step", np.max),
    "Seconds": ("seconds", np.max),
    "First training return": ("episode_return", lambda values: values[0]),
    "Last training return": ("episode_return", lambda values: values[-1]),
    "Best evaluation": ("eval_return", np.max),
    "Last evaluation": ("eval_return", lambda values: values[-1]),
}


def _summary(name: str, runs: list[Run]) -> list[str]:
    cells = [name, ", ".join(str(run.record["seed"]) for run in runs)]
    for metric, pick in _COLUMNS.values():
        values = [pick(run.curves[metric].values) for run in runs if metric in run.curves]
        mean, margin = mean_and_margin(values) if values else (None, 0)
        cells.append(
            "none" if mean is None else number(mean) + f" ± {number(margin)}" * bool(margin)
        )
    return cells


def _flat_settings(record: Record) -> dict[str, Any]:
    def described(env: Record | None) -> str | None:
        kwargs = env and arguments_from_json(env["kwargs"] or {})
        return f"{env['label']} {kwargs or ''}".strip() if env else None

    envs = {name: described(record[name]) for name in ("env", "eval_env")}
    own = {
        name: record[name] for name in ("steps", "network", "optimizer", "curiosity_model", "init")
    }
    return envs | own | record["config"] | {"backend": record["backend"]}


def _settings(records: list[Record]) -> list[list[str]]:
    """A row for each setting; those on which the runs differ come first."""
    columns = [_flat_settings(record) | record["versions"] for record in records]
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[name, *(str(column.get(name)) for column in columns)] for name in names]
    return sorted(rows, key=lambda row: len(set(row[1:])) == 1)
