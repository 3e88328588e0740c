"""`OptunaSampler`: the optimiser as an Optuna sampler."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from surefoot.base.errors import InputError
from surefoot.base.extras import import_extra
from surefoot.blackbox.optimizer import Optimizer

if TYPE_CHECKING:
    import optuna
    from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution
    from optuna.study import Study
    from optuna.trial import FrozenTrial, TrialState

    NumericDistribution = FloatDistribution | IntDistribution
else:
    optuna = import_extra("optuna", extra="optuna", purpose="OptunaSampler")

_COMPLETE = optuna.trial.TrialState.COMPLETE
_NUMERIC = optuna.distributions.FloatDistribution, optuna.distributions.IntDistribution


class OptunaSampler(optuna.samplers.BaseSampler):
    """Samples together the numeric parameters that every trial has, for one objective.

    Args:
        seed, method, noisy: These are as for `minimize`.
        independent_sampler: This samples categorical and conditional parameters, and the first
            trial. The default is Optuna's TPE.
    """

    _study_name: str | None
    _space: dict[str, NumericDistribution]
    _asked: dict[int, tuple[np.ndarray, dict[str, float]]]
    """For each running trial, the optimiser's point and the parameters that it stands for."""

    def __init__(
        self,
        seed: int = 0,
        *,
        method: str = "auto",
        noisy: bool = False,
        independent_sampler: optuna.samplers.BaseSampler | None = None,
    ) -> None:
        self._options: dict[str, Any] = {"seed": seed, "method": method, "noisy": noisy}
        Optimizer([0.0], **self._options)  # This refuses bad options now.
        self._independent = independent_sampler or optuna.samplers.TPESampler(seed=seed)
        self._reset()

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        if len(study.directions) > 1:
            raise InputError("OptunaSampler takes one objective. Combine them, or use NSGA-II.")
        with self._lock:
            if self._study_name != study.study_name or trial.number == 0:
                self._study_name = study.study_name
                self._space = {}
                self._intersection = optuna.search_space.IntersectionSearchSpace()
            return dict(_numeric_part(self._intersection.calculate(study)))

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, float]:
        if not search_space:
            return {}
        with self._lock:
            if search_space != self._space:
                self._start_optimizer(study, _numeric_part(search_space))
            (x,) = self._optimizer.ask()
            values = map(_from_coordinate, self._space.values(), x.tolist())
            params = dict(zip(self._space, values, strict=True))
            self._asked[trial.number] = x, params
        return params

    def sample_independent(
        self, study: Study, trial: FrozenTrial, name: str, distribution: BaseDistribution
    ) -> object:
        return self._independent.sample_independent(study, trial, name, distribution)

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        self._independent.after_trial(study, trial, state, values)
        loss = _loss(study, values[0]) if state == _COMPLETE and values else math.nan
        with self._lock:
            used_our_params = False
            if trial.number in self._asked:
                x, params = self._asked.pop(trial.number)
                used_our_params = params.items() <= trial.params.items()
                self._optimizer.tell(x, loss if used_our_params else math.nan)
            if self._space and not used_our_params:  # It was enqueued, in whole or in part.
                self._tell_external(trial, loss)

    def reseed_rng(self) -> None:
        self._independent.reseed_rng()

    def __getstate__(self) -> dict[str, object]:
        """A copy starts again from its study's finished trials."""
        return {"_options": self._options, "_independent": self._independent}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._study_name = None
        self._space, self._asked = {}, {}

    def _start_optimizer(self, study: Study, space: dict[str, NumericDistribution]) -> None:
        self._space, self._asked = space, {}
        trials = study.get_trials(deepcopy=False)
        # Categorical choices change under the numbers, which looks like noise to the search.
        mixed = any(hasattr(d, "choices") for trial in trials for d in trial.distributions.values())
        self._optimizer = Optimizer(
            bounds=[(_to_coordinate(d, d.low), _to_coordinate(d, d.high)) for d in space.values()],
            # Processes that share a study begin at different trials, and must not ask alike.
            seed=self._options["seed"] + len(trials),
            method=self._options["method"],
            integer=[d.step is not None for d in space.values()],
            log=[d.log for d in space.values()],
            noisy=self._options["noisy"] or mixed,
        )
        for trial in trials:
            if trial.state == _COMPLETE and trial.value is not None:
                self._tell_external(trial, _loss(study, trial.value))

    def _tell_external(self, trial: FrozenTrial, loss: float) -> None:
        pairs = [(d, trial.params.get(name, math.nan)) for name, d in self._space.items()]
        if all(d.low <= value <= d.high for d, value in pairs):
            self._optimizer.tell([_to_coordinate(d, value) for d, value in pairs], loss)


def _numeric_part(space: dict[str, BaseDistribution]) -> dict[str, NumericDistribution]:
    return {name: d for name, d in space.items() if isinstance(d, _NUMERIC) and not d.single()}


def _loss(study: Study, value: float) -> float:
    return -value if study.direction == optuna.study.StudyDirection.MAXIMIZE else value


def _to_coordinate(distribution: NumericDistribution, value: float) -> float:
    """A parameter with a step is searched as the number of steps from its low end."""
    if distribution.step is None or distribution.log:
        return value
    return round((value - distribution.low) / distribution.step)


def _from_coordinate(distribution: NumericDistribution, coordinate: float) -> float:
    if distribution.step is None:
        return coordinate
    if distribution.log:
        return int(coordinate)
    return min(distribution.low + int(coordinate) * distribution.step, distribution.high)
