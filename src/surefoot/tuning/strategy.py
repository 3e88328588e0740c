"""What the search decides: the next settings, when a trial is too poor to go on, and the best."""

import math
from collections import Counter

import numpy as np

from surefoot.base.errors import InputError
from surefoot.base.seeds import rng_for
from surefoot.blackbox.learning_curves import final_losses
from surefoot.blackbox.solvers.bayes import Observations, Proposer
from surefoot.runs.grid import Settings, describe, settings_of
from surefoot.tuning.search_space import SearchSpace
from surefoot.tuning.spec import TuneSpec
from surefoot.tuning.trials import Trial

EVALUATIONS = 4
"""A trial is evaluated so many times, and compared with others after the first and the second."""
MIN_TRIALS_TO_COMPARE = 5
INITIAL_TRIALS = 6
"""So many fill the space. With only tens of trials, a model should guide most of them."""


class Strategy:
    """Each decision depends on the trials alone, so a resumed search makes the same ones."""

    def __init__(self, spec: TuneSpec) -> None:
        self._spec, self._space = spec, SearchSpace(spec.space, spec.config)
        self.eval_every = spec.config.eval_every or max(spec.steps // EVALUATIONS, 1)
        self.milestones = [spec.steps // EVALUATIONS * count for count in (1, 2)]

    def propose(self, trials: list[Trial]) -> Settings:
        """At first the nearest to the baseline. Once all have been tried, settings are repeated."""
        space, baseline = self._space, self._space.point(settings_of(self._spec.config))
        if not trials and space.is_valid(baseline):
            return space.settings(baseline)
        if (z := self._proposer(trials).propose(INITIAL_TRIALS)) is not None:
            return space.settings(space.space.to_x(z[None])[0])
        if not trials:
            try:
                space.config(space.settings(baseline))
            except InputError as error:
                raise InputError(f"No valid settings were found in the space. {error}") from None
        counts = Counter(describe(trial.member.settings) for trial in trials)
        return min(trials, key=lambda t: counts[describe(t.member.settings)]).member.settings

    def thresholds(self, trials: list[Trial]) -> dict[int, float]:
        """The median stopping rule (Golovin et al. 2017), for the next trial."""
        found, curves = {}, [trial.milestones for trial in trials if trial.state == "complete"]
        for steps in self.milestones if self._spec.early_stopping else ():
            scores = [curve[steps] for curve in curves if steps in curve]
            if len(scores) >= MIN_TRIALS_TO_COMPARE:
                found[steps] = float(np.median(scores))
        return found

    def best(self, trials: list[Trial]) -> int | None:
        """The complete trial with the best posterior mean: the highest score is partly luck."""
        complete = [index for index, trial in enumerate(trials) if trial.state == "complete"]
        if len(complete) < 3:
            return max(complete, key=lambda index: trials[index].score or 0.0, default=None)
        points = self._space.space.to_unit(self._points([trials[index] for index in complete]))
        return complete[int(self._proposer(trials).posterior_mean(points).argmin())]

    def _proposer(self, trials: list[Trial]) -> Proposer:
        space = self._space.space
        ended = [trial for trial in trials if trial.state != "running"]
        running = [trial for trial in trials if trial.state == "running"]
        known = Observations.from_points(
            space, self._points(ended), _losses(ended), (), self._points(running)
        )

        def is_valid(z: np.ndarray) -> bool:
            return self._space.is_valid(space.to_x(z[None])[0])

        rng = rng_for(self._spec.seed, "trial", len(trials))
        return Proposer(space, known, rng, noisy=True, is_valid=is_valid)

    def _points(self, trials: list[Trial]) -> np.ndarray:
        return np.array([self._space.point(trial.member.settings) for trial in trials])


def _losses(trials: list[Trial]) -> list[float]:
    curves = [{steps: -score for steps, score in trial.milestones.items()} for trial in trials]
    finals = [-(t.score or 0.0) if t.state == "complete" else math.inf for t in trials]
    return final_losses(curves, finals, [trial.state == "stopped" for trial in trials])
