"""`OptunaSampler`: the optimiser as an Optuna sampler, which learns from the study's storage."""

from __future__ import annotations

import math
import secrets
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from surefoot.base.errors import InputError
from surefoot.base.extras import import_extra
from surefoot.base.seeds import derive_seed, rng_for
from surefoot.blackbox.choices import MAX_CHOICES, are_ordered
from surefoot.blackbox.learning_curves import final_losses
from surefoot.blackbox.optimizer import Optimizer
from surefoot.blackbox.solvers import bayes
from surefoot.blackbox.space import Space
from surefoot.blackbox.state import NEURAL_METHODS, SearchOptions

if TYPE_CHECKING:
    import optuna
    from optuna.distributions import BaseDistribution
    from optuna.study import Study
    from optuna.trial import FrozenTrial, TrialState
else:
    optuna = import_extra("optuna", extra="optuna", purpose="OptunaSampler")

_STATE = optuna.trial.TrialState


class OptunaSampler(optuna.samplers.BaseSampler):
    """Samples together the parameters that every trial has, for one objective.

    Args:
        seed: By default each sampler has its own. Workers that share one still differ.
        method, noisy: These are as for `minimize`.
        independent_sampler: This samples conditional parameters, and the first trial. The default
            is Optuna's TPE.
    """

    _search: _StudySearch | None

    def __init__(
        self,
        seed: int | None = None,
        *,
        method: str = "auto",
        noisy: bool = False,
        independent_sampler: optuna.samplers.BaseSampler | None = None,
    ) -> None:
        options = SearchOptions(method, secrets.randbits(32) if seed is None else seed, noisy)
        self._options, self._independent = options.checked(Space([0], None)), independent_sampler
        self._reset()

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        if len(study.directions) > 1:
            raise InputError("OptunaSampler takes one objective. Combine them, or use NSGA-II.")
        trials = study.get_trials(deepcopy=False)
        only_pruned = not any(each.state == _STATE.COMPLETE for each in trials)
        shared = optuna.search_space.intersection_search_space(trials, include_pruned=only_pruned)
        return {
            name: d
            for name, d in shared.items()
            if not d.single() and len(getattr(d, "choices", ())) <= MAX_CHOICES
        }

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if not search_space:
            return {}
        with self._lock:
            search, key = self._search, (study.study_name, search_space)
            if search is None or search.key != key or trial.number in search.proposed:
                search = self._search = _StudySearch(key, self._options)
            return search.propose(study, trial.number)

    def sample_independent(
        self, study: Study, trial: FrozenTrial, name: str, distribution: BaseDistribution
    ) -> object:
        seed = derive_seed(self._options.seed, name, trial.number)
        sampler = self._independent or optuna.samplers.TPESampler(seed=seed, multivariate=False)
        return sampler.sample_independent(study, trial, name, distribution)

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        if self._independent is not None:
            self._independent.before_trial(study, trial)

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        if self._independent is not None:
            self._independent.after_trial(study, trial, state, values)

    def reseed_rng(self) -> None:
        """Its own random numbers depend on the trial's number, so no two trials share them."""
        if self._independent is not None:
            self._independent.reseed_rng()

    def __getstate__(self) -> dict[str, object]:
        """A copy starts again from its study's trials."""
        return {"_options": self._options, "_independent": self._independent}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["_options"], dict):  # As release 1 pickled it.
            self._options = SearchOptions(**state["_options"]).checked(Space([0], None))
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._search = None


class _StudySearch:
    """The search of one study over one set of parameters.

    Bayesian optimisation needs nothing but the stored trials. A process that outlasts that phase
    hands over to an `Optimizer`, which is far quicker per trial, if the values are exact.
    """

    def __init__(
        self, key: tuple[str, dict[str, BaseDistribution]], options: SearchOptions
    ) -> None:
        self.key, self._distributions, self._options = key, key[1], options
        coordinates = list(map(_Coordinate, key[1].values()))
        self._coordinates = dict(zip(key[1], coordinates, strict=True))
        self._arguments: dict[str, Any] = {
            "bounds": [each.bounds for each in coordinates],
            "integer": [each.is_integer for each in coordinates],
            "log": [each.is_log for each in coordinates],
            "choices": {i: each.labels for i, each in enumerate(coordinates) if each.labels},
        }
        self._space = Space(None, **self._arguments)
        self.proposed: dict[int, np.ndarray] = {}
        """By the trial's number."""
        self._optimizer: Optimizer | None = None
        self._told: set[int] = set()
        self._constraint_names: list[str] = []

    def propose(self, study: Study, number: int) -> dict[str, Any]:
        trials = [each for each in study.get_trials(deepcopy=False) if each.number != number]
        sign = -1 if study.direction == optuna.study.StudyDirection.MAXIMIZE else 1
        if self._optimizer is None and self._should_hand_over(trials):
            self._start_optimizer(trials, sign, number)
        if self._optimizer is None:
            if (x := self._propose_by_bayes(trials, sign, number)) is None:
                return {}  # Every combination has been tried, so the independent sampler chooses.
        else:
            self._tell_new_trials(self._optimizer, trials, sign)
            x = self._space.choices.encode(self._optimizer.ask()[0])
        self.proposed[number] = x
        pairs = zip(self._coordinates.items(), x.tolist(), strict=True)
        return {name: coordinate.to_parameter(value) for (name, coordinate), value in pairs}

    def _should_hand_over(self, trials: list[FrozenTrial]) -> bool:
        method, dim = self._options.method, self._space.dim
        if method in NEURAL_METHODS or dim > bayes.MAX_DIM:
            return True
        is_due = method == "auto" and len(self.proposed) >= bayes.max_bayes_evaluations(dim)
        is_exact = not any(each.state == _STATE.PRUNED for each in trials)
        return is_due and is_exact and not self._has_other_parameters(trials)

    def _has_other_parameters(self, trials: list[FrozenTrial]) -> bool:
        """Conditional ones change under the others, which looks like noise to the search."""
        return any(
            name not in self._distributions and not d.single()
            for trial in trials
            for name, d in trial.distributions.items()
        )

    def _propose_by_bayes(
        self, trials: list[FrozenTrial], sign: int, number: int
    ) -> np.ndarray | None:
        located = [(each, x) for each in trials if (x := self._point(each)) is not None]
        ended = [(each, x) for each, x in located if each.state.is_finished()]
        pending = [x for each, x in located if each.state == _STATE.RUNNING]
        names, finished = _constraint_names(trials), [each for each, _ in ended]
        g = [[_constraints(each).get(name, math.nan) for name in names] for each in finished]
        observations = bayes.Observations.from_points(
            self._space, [x for _, x in ended], _losses(finished, sign), g, pending
        )
        rng = rng_for(self._options.seed, "trial", number)
        noisy = self._options.noisy or self._has_other_parameters(trials)
        z = bayes.Proposer(self._space, observations, rng, noisy=noisy).propose()
        return None if z is None else self._space.to_x(z[None])[0]

    def _start_optimizer(self, trials: list[FrozenTrial], sign: int, number: int) -> None:
        """It starts from the best trial, whose value it is then told."""
        done = [t for t in trials if t.state == _STATE.COMPLETE and self._point(t) is not None]
        x0 = self._point(done[int(np.argmin(_losses(done, sign)))]) if done else None
        self._constraint_names = _constraint_names(trials)
        method, noisy = self._options.method, self._options.noisy
        self._optimizer = Optimizer(
            None if x0 is None else self._space.choices.decode(x0),
            seed=derive_seed(self._options.seed, "optimizer", number),
            method=method if method in NEURAL_METHODS else "auto",
            noisy=noisy or self._has_other_parameters(trials),
            **self._arguments,
        )

    def _tell_new_trials(self, optimizer: Optimizer, trials: list[FrozenTrial], sign: int) -> None:
        decode = self._space.choices.decode
        for trial in trials:
            if trial.state.is_finished() and trial.number not in self._told:
                self._told.add(trial.number)
                x, proposed = self._point(trial), self.proposed.get(trial.number)
                if proposed is not None and not np.array_equal(x, proposed):  # type: ignore[arg-type]
                    optimizer.tell(decode(proposed), math.nan)  # It was enqueued in part.
                if x is not None:
                    found = _constraints(trial)
                    margins = [-found.get(name, math.nan) for name in self._constraint_names]
                    loss = sign * (trial.value or 0) if trial.state == _STATE.COMPLETE else math.nan
                    optimizer.tell(decode(x), loss, margins or None)

    def _point(self, trial: FrozenTrial) -> np.ndarray | None:
        """None if it has no place in the space. What it has yet to ask for is as proposed."""
        x = self.proposed.get(trial.number, np.full(len(self._coordinates), np.nan)).copy()
        for index, (name, coordinate) in enumerate(self._coordinates.items()):
            if name in trial.params:
                x[index] = coordinate.from_parameter(trial.params[name])
        return x if self._space.contains(x) else None


class _Coordinate:
    """A parameter as a number: itself, a count of steps, or the index of a choice."""

    def __init__(self, distribution: Any) -> None:
        self._distribution = d = distribution
        self._choices = getattr(d, "choices", None)
        self.is_log = self._choices is None and d.log
        self.is_integer = self._choices is not None or d.step is not None
        self.labels = None
        """What stands for its choices, if those have no order."""
        if self._choices is None:
            self.bounds = self.from_parameter(d.low), self.from_parameter(d.high)
        else:
            self.bounds = 0, len(d.choices) - 1
            self.labels = None if are_ordered(d.choices) else list(map(str, range(len(d.choices))))

    def from_parameter(self, value: Any) -> float:
        d = self._distribution
        try:
            number = d.to_internal_repr(value)
        except ValueError:  # It was enqueued, and is none of the choices.
            return math.nan
        has_steps = self._choices is None and self.is_integer and not self.is_log
        return round((number - d.low) / d.step) if has_steps else number

    def to_parameter(self, coordinate: float) -> object:
        d = self._distribution
        if self._choices is not None or self.is_log or not self.is_integer:
            return d.to_external_repr(coordinate)
        return min(d.low + int(coordinate) * d.step, d.high)


def _constraints(trial: FrozenTrial) -> dict[str, float]:
    return getattr(trial, "constraints", {})  # Optuna 4 has none.


def _constraint_names(trials: list[FrozenTrial]) -> list[str]:
    return sorted({name for trial in trials for name in _constraints(trial)})


def _losses(trials: list[FrozenTrial], sign: int) -> list[float]:
    """A failed trial's is infinite, and a pruned one's is estimated from its last report."""
    curves = [{k: sign * v for k, v in trial.intermediate_values.items()} for trial in trials]
    finals = [sign * (t.value or 0) if t.state == _STATE.COMPLETE else math.inf for t in trials]
    return final_losses(curves, finals, [trial.state == _STATE.PRUNED for trial in trials])
