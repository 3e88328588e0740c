"""An Optuna sampler."""

import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from surefoot.base.errors import InputError
from surefoot.base.extras import import_extra
from surefoot.blackbox.optimizer import Optimizer

if TYPE_CHECKING:
    import optuna
else:
    optuna = import_extra("optuna", extra="optuna", purpose="OptunaSampler")

_COMPLETE = optuna.trial.TrialState.COMPLETE


class OptunaSampler(optuna.samplers.BaseSampler):
    """Samples together the numeric parameters that every trial has, for one objective.

    Args:
        seed, method, noisy: As for `minimize`.
        independent_sampler: For categorical and conditional parameters, and for the first trial.
            By default Optuna's TPE.
    """

    _study: str | None
    _space: dict[str, Any]

    def __init__(
        self,
        seed: int = 0,
        *,
        method: str = "auto",
        noisy: bool = False,
        independent_sampler: Any = None,
    ) -> None:
        self._options: dict[str, Any] = {"seed": seed, "method": method, "noisy": noisy}
        Optimizer([0.0], **self._options)  # Refuses bad options now.
        self._independent = independent_sampler or optuna.samplers.TPESampler(seed=seed)
        self.__setstate__({})

    def infer_relative_search_space(self, study: Any, trial: Any) -> dict[str, Any]:
        if len(study.directions) > 1:
            raise InputError("OptunaSampler takes one objective. Combine them, or use NSGA-II.")
        with self._lock:
            if self._study != study.study_name or trial.number == 0:
                self._study, self._space = study.study_name, {}
                self._common = optuna.search_space.IntersectionSearchSpace()
            found = self._common.calculate(study)
        return {name: d for name, d in found.items() if hasattr(d, "low") and not d.single()}

    def sample_relative(
        self, study: Any, trial: Any, search_space: dict[str, Any]
    ) -> dict[str, Any]:
        if not search_space:
            return {}
        with self._lock:
            if search_space != self._space:
                self._begin(study, search_space)
            (x,) = self._optimizer.ask()
            chosen = {
                n: _value(d, v) for (n, d), v in zip(self._space.items(), x.tolist(), strict=True)
            }
            self._asked[trial.number] = x, chosen
        return chosen

    def sample_independent(self, study: Any, trial: Any, name: str, distribution: Any) -> Any:
        return self._independent.sample_independent(study, trial, name, distribution)

    def after_trial(
        self, study: Any, trial: Any, state: Any, values: Sequence[float] | None
    ) -> None:
        self._independent.after_trial(study, trial, state, values)
        value = _signed(study, values[0]) if state == _COMPLETE and values else math.nan
        with self._lock:
            x, chosen = self._asked.pop(trial.number, (None, None))
            followed = chosen is not None and chosen.items() <= trial.params.items()
            if x is not None:
                self._optimizer.tell(x, value if followed else math.nan)
            if self._space and not followed:  # It was enqueued, in whole or in part.
                self._tell_of(trial, value)

    def reseed_rng(self) -> None:
        self._independent.reseed_rng()

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts again from its study's finished trials."""
        return {"_options": self._options, "_independent": self._independent}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._lock, self._study = threading.Lock(), None
        self._space = {}
        self._asked: dict[int, Any] = {}

    def _begin(self, study: Any, space: dict[str, Any]) -> None:
        self._space, self._asked, each = space, {}, space.values()
        trials = study.get_trials(deepcopy=False)
        # Categorical choices change under the numbers, which looks like noise to the search.
        mixed = any(hasattr(d, "choices") for trial in trials for d in trial.distributions.values())
        self._optimizer = Optimizer(
            bounds=[(_place(d, d.low), _place(d, d.high)) for d in each],
            # Processes that share a study begin at different trials, and must not ask alike.
            seed=self._options["seed"] + len(trials),
            method=self._options["method"],
            integer=[d.step is not None for d in each],
            log=[d.log for d in each],
            noisy=self._options["noisy"] or mixed,
        )
        for trial in trials:
            if trial.state == _COMPLETE:
                self._tell_of(trial, _signed(study, trial.value))

    def _tell_of(self, trial: Any, value: float) -> None:
        places = [trial.params.get(name, math.nan) for name in self._space]
        if all(d.low <= v <= d.high for d, v in zip(self._space.values(), places, strict=True)):
            self._optimizer.tell(list(map(_place, self._space.values(), places)), value)


def _signed(study: Any, value: float) -> float:
    return -value if study.direction == optuna.study.StudyDirection.MAXIMIZE else value


def _place(distribution: Any, value: float) -> float:
    """A parameter with a step is searched as the number of steps from its low end."""
    stepped = distribution.step is not None and not distribution.log
    return round((value - distribution.low) / distribution.step) if stepped else value


def _value(distribution: Any, place: float) -> Any:
    if distribution.step is None:
        return place
    if distribution.log:
        return int(place)
    return min(distribution.low + int(place) * distribution.step, distribution.high)
