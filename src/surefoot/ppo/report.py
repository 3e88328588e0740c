"""The report on one PPO run, or on several side by side."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from surefoot.ppo.job import read_job_record
from surefoot.runs.comparison import Columns, Comparison, Run, described, first, last
from surefoot.runs.curves import read_curves
from surefoot.runs.folder import Record
from surefoot.runs.page import Page

_COLUMNS: Columns = {
    "Steps": ("step", np.max),
    "Seconds": ("seconds", np.max),
    "First training return": ("episode_return", first),
    "Last training return": ("episode_return", last),
    "Best evaluation": ("eval_return", np.max),
    "Last evaluation": ("eval_return", last),
}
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


def build_page(paths: Sequence[Path]) -> Page:
    runs = Comparison((Run(p, read_job_record(p), read_curves(p)) for p in paths), _settings)
    page = Page(f"PPO on {runs.labels()}")
    runs.add_summary(page, _COLUMNS)
    page.heading("Results")
    if not any(run.curves for run in runs.runs):
        page.paragraph("No update has finished yet.")
    page.legend(runs.groups)
    logged = sorted({n for run in runs.runs for n in run.curves if n.startswith("eval_info/")})
    note = "From the last info of each evaluation episode."
    results = _RESULTS | {name: (name.partition("/")[2], note) for name in logged}
    page.charts(runs.charts(results), large=True)
    page.heading("Diagnostics")
    page.charts(runs.charts(_DIAGNOSTICS))
    runs.add_settings(page)
    return page


def _settings(record: Record) -> dict[str, Any]:
    envs = {name: described(record[name]) for name in ("env", "eval_env")}
    own = {
        name: record[name] for name in ("steps", "network", "optimizer", "curiosity_model", "init")
    }
    return envs | own | record["config"] | {"backend": record["backend"]}
