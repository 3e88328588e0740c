"""What a search of hyperparameters found, and the config file that holds it."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import tomli_w

from surefoot.base.arguments import arguments_from_json
from surefoot.base.console import warn
from surefoot.base.text import format_table, format_with_margin
from surefoot.base.user_code import UNNAMED
from surefoot.ppo.config import PPOConfig
from surefoot.runs.files import replace_file
from surefoot.runs.folder import REPORT
from surefoot.runs.grid import Settings, format_setting, settings_of
from surefoot.runs.intervals import mean_and_margin
from surefoot.runs.notebook import ReportPath
from surefoot.runs.ranking import Member, Setting, summarize
from surefoot.tuning.search_space import describe_variable
from surefoot.tuning.spec import TuneSpec
from surefoot.tuning.trials import BEST_CONFIG, Confirmation, Trial


class TrialResult(NamedTuple):
    path: Path
    """Its run folder."""
    seed: int
    settings: Settings
    state: str
    """One of "complete", "stopped" (early), "diverged" and "failed"."""
    score: float | None
    steps: int


@dataclass(frozen=True)
class TuneResult:
    path: Path
    settings: Settings
    """The best values of the settings that were searched."""
    config: PPOConfig
    """With those, for `train`."""
    trials: list[TrialResult]
    tuned: Setting | None
    """The scores of `config` on fresh seeds; None without any."""
    baseline: Setting | None
    """Those of the untuned settings, on the same seeds."""
    _spec: TuneSpec

    @classmethod
    def of(cls, path: Path, spec: TuneSpec, search: list[Trial], final: Confirmation) -> Self:
        def chosen(trial: Trial) -> Settings:
            config = spec.training(trial.member.settings).config
            return {name: getattr(config, name) for name in spec.space}

        def over_seeds(runs: list[Trial]) -> Setting | None:
            members = [
                Member(path / t.member.folder, t.member.seed, chosen(t), t.score, t.error)
                for t in runs
            ]
            return summarize(members) if members else None

        trials = [
            TrialResult(path / t.member.folder, t.member.seed, chosen(t), t.state, t.score, t.steps)
            for t in search
        ]
        settings = trials[final.best].settings
        confirmed = over_seeds(final.tuned), over_seeds(final.baseline)
        return cls(path, settings, spec.training(settings).config, trials, *confirmed, spec)

    @property
    def config_file(self) -> Path:
        """For `surefoot train --config`."""
        return self.path / BEST_CONFIG

    def table(self) -> list[list[str]]:
        rows = [["Setting", "Searched", "Baseline", "Tuned"]]
        for name, variable in self._spec.space.items():
            values = (getattr(config, name) for config in (self._spec.config, self.config))
            rows.append([name, describe_variable(variable), *map(format_setting, values)])
        if self.tuned and self.baseline:
            rows.append(["Return on fresh seeds", "", *map(_score, (self.baseline, self.tuned))])
        return rows

    def verdict(self) -> str:
        """Whether the confirmation shows a gain, by the 95% interval of the paired differences."""
        if not (self.tuned and self.baseline):
            return "The settings were not confirmed on fresh seeds, so their gain may be luck."
        if self.tuned.failures or self.baseline.failures:
            return (
                f"On fresh seeds, {self.tuned.failures} of the tuned runs and "
                f"{self.baseline.failures} of the baseline's diverged or failed."
            )
        pairs = zip(self.tuned.members, self.baseline.members, strict=True)
        gains = [(tuned.score or 0.0) - (baseline.score or 0.0) for tuned, baseline in pairs]
        gain, margin = mean_and_margin(gains)
        if gain <= 0:
            return "On fresh seeds the tuned settings did not beat the baseline, so keep that."
        text = f"On fresh seeds the tuned settings gain {format_with_margin(gain, margin)}"
        if len(gains) == 1:
            return f"{text}. One seed cannot tell that from luck."
        doubt = "" if gain > margin else ", which may be luck"
        return f"{text} (95% interval){doubt}."

    def write_config_file(self) -> None:
        """It holds every setting, so that it does not depend on the preset or the release."""
        spec, env = self._spec, self._spec.env
        values = {k: "none" if v is None else v for k, v in settings_of(self.config).items()}
        searched = {name: values.pop(name) for name in spec.space}
        values = {"steps": spec.steps} | values
        if UNNAMED not in env.wrappers:
            values["wrappers"] = env.wrappers
        try:
            kwargs = tomli_w.dumps({"env_kwargs": arguments_from_json(env.kwargs or {})})
        except TypeError:
            kwargs = ""
        if UNNAMED in env.wrappers or env.kwargs is None or not kwargs:
            warn(f"{BEST_CONFIG} cannot hold these wrappers or env_kwargs. Give them to train too.")
        text = (
            f"# The settings that were searched.\n{tomli_w.dumps(searched)}\n"
            f"# The others, as in the trials.\n{tomli_w.dumps(values)}"
        )
        replace_file(self.config_file, (f"{text}\n{kwargs}" if env.kwargs else text).encode())

    def __repr__(self) -> str:
        return f"{format_table(self.table())}\n{self.verdict()}"

    def _repr_html_(self) -> str | None:
        return ReportPath(self.path, REPORT)._repr_html_()


def _score(setting: Setting) -> str:
    if setting.mean is None:
        return "none"
    margin = setting.interval[1] - setting.mean if setting.interval else 0.0
    return format_with_margin(setting.mean, margin)
