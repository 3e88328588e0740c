"""Which of PPO's settings are searched, and over what values."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from surefoot.base.checks import check_names, convert_setting
from surefoot.base.config_file import parse_grid, parse_value
from surefoot.base.errors import InputError
from surefoot.base.text import format_number
from surefoot.blackbox.choices import are_ordered
from surefoot.blackbox.space import Space
from surefoot.blackbox.variables import Variable, parse_bounds_table, to_space
from surefoot.ppo.config import PPOConfig
from surefoot.runs.grid import Settings

Variables = dict[str, Variable]
"""By the setting's name. A choice of layer widths is text, such as "[64, 64]"."""

_NOT_HYPERPARAMETERS = (
    "backend", "device", "devices", "workers", "step_timeout", "worker_restarts",
    "checkpoint_seconds", "max_seconds", "tensorboard", "eval_every", "eval_episodes",
    "eval_max_steps", "info_keys",
)  # fmt: skip
_SCALES = ("learning_rate", "_weight", "max_gradient_norm", "target_kl")
"""A range of a setting whose name ends so is log-scaled, if it is above 0."""
_DIGITS = 3


def default_variables(base: PPOConfig, *, learns_std: bool, fixed: Collection[str]) -> Variables:
    """Ranges that hold most published settings. Sizes are multiples of those in `base`."""

    def choices(name: str, *values: float) -> Variable:
        return Variable(choices=tuple(sorted({*values, getattr(base, name)})))

    def multiples(name: str, *factors: float) -> Variable:
        sizes = (getattr(base, name) * factor for factor in factors)
        return choices(name, *(int(size) for size in sizes if size % 1 == 0 and size >= 8))

    def between(name: str, low: float, high: float, log: bool = False) -> Variable:
        value = getattr(base, name) or low
        return Variable(min(low, value), max(high, value), log=log)

    variables = {
        "learning_rate": between("learning_rate", 1e-4, 5e-3, log=True),
        "gamma": choices("gamma", 0.9, 0.95, 0.98, 0.99, 0.995, 0.999),
        "gae_lambda": choices("gae_lambda", 0.7, 0.8, 0.9, 0.95, 0.98),
        "clip": between("clip", 0.1, 0.4),
        "entropy_weight": between("entropy_weight", 1e-4, 0.03, log=True),
        "epochs": choices("epochs", 3, 5, 10, 20),
        "rollout_steps": multiples("rollout_steps", 1 / 8, 1 / 4, 1 / 2, 2),
        "minibatch_size": multiples("minibatch_size", 1 / 2, 2, 4),
    }
    if learns_std:
        variables["initial_log_std"] = Variable(
            min(-2.0, base.initial_log_std), max(0.5, base.initial_log_std)
        )
    if not (left := {name: each for name, each in variables.items() if name not in fixed}):
        raise InputError("Every setting of the default search space is fixed. Give a space.")
    return left


def read_variables(space: object, *, lists_are_choices: bool) -> Variables:
    """Entries as for the bounds of `minimize`. Each gets its setting's type."""
    if not isinstance(space, Mapping) or not space:
        raise InputError(
            f"space={space!r:.200} must map settings to ranges or choices, such as "
            "{'learning_rate': (1e-4, 1e-2), 'epochs': [4, 10]}."
        )
    names = [str(key).strip().lower().replace("-", "_") for key in space]
    check_names(names, PPOConfig.names(), where="The search space")
    variables: Variables = {}
    for name, entry in zip(names, space.values(), strict=True):
        if name in _NOT_HYPERPARAMETERS:
            raise InputError(f"{name} is not a hyperparameter. Take it out of the search space.")
        if name in variables:
            raise InputError(f"The search space has {name} twice. Keep one.")
        variables[name] = _read_variable(name, entry, lists_are_choices)
    if to_space(variables, None).dim == 0:
        raise InputError("The search space has one value for every setting. Give a range.")
    return variables


def describe_variable(variable: Variable) -> str:
    if variable.choices is not None:
        return ", ".join(map(str, variable.choices))
    low, high = (format_number(end or 0) for end in (variable.low, variable.high))
    return f"{low} to {high}" + (", log scale" if variable.log else "")


class SearchSpace:
    """Translates between settings and the optimiser's points."""

    def __init__(self, variables: Variables, base: PPOConfig) -> None:
        self._variables, self._base = variables, base
        self.space: Space = to_space(variables, None)

    def settings(self, x: np.ndarray) -> Settings:
        """Real numbers are rounded to a few digits, for people to read."""
        settings = self.space.named(list(self._variables), x)
        for name, variable in self._variables.items():
            if isinstance(value := settings[name], float) and variable.choices is None:
                low, high = variable.low or 0.0, variable.high or 0.0
                size = value if variable.log else high - low or 1.0
                rounded = round(value, _DIGITS - 1 - math.floor(math.log10(size)))
                settings[name] = min(max(rounded, low), high)
        return {name: _to_setting(name, value) for name, value in settings.items()}

    def point(self, settings: Settings) -> np.ndarray:
        """The nearest one, where the space does not hold these settings."""
        x = []
        for name, variable in self._variables.items():
            value = settings[name]
            if variable.choices is None:
                x.append(np.clip(value or 0, variable.low, variable.high))
            elif (choice := _to_choice(name, value)) in variable.choices:
                x.append(variable.choices.index(choice))
            elif value is not None and are_ordered(variable.choices):
                x.append(np.abs(np.subtract(variable.choices, value)).argmin())  # type: ignore[arg-type]
            else:
                x.append(0)
        return np.array(x, float)

    def config(self, settings: Settings) -> PPOConfig:
        return dataclasses.replace(self._base, **settings)

    def is_valid(self, x: np.ndarray) -> bool:
        """Some settings rule out others: a minibatch must divide the rollout, for one."""
        try:
            self.config(self.settings(x))
        except InputError:
            return False
        return True


def _read_variable(name: str, entry: Any, lists_are_choices: bool) -> Variable:
    kind = _type_of(name)
    entry = entry.tolist() if isinstance(entry, np.ndarray) else entry
    if kind is tuple and isinstance(entry, str):
        entry = parse_grid([f"{name}={entry}"])[name]
    is_list = isinstance(entry, range) or (lists_are_choices and isinstance(entry, list))
    if is_list or (kind not in (int, float) and isinstance(entry, list | tuple)):
        entry = {"choices": list(entry[:10_000])}
    variable = parse_bounds_table({name: entry})[name]
    if variable.start is not None:
        raise InputError(f"In the search space, {name} takes no start. Leave that out.")
    if variable.choices is not None:
        return Variable(choices=_read_choices(name, variable.choices))
    if kind not in (int, float):
        raise InputError(f"{name} is not a number, so it has no range. List its choices.")
    if not all(end is not None and math.isfinite(end) for end in (variable.low, variable.high)):
        raise InputError(f"The range of {name} needs both a low end and a high one.")
    low, high = (convert_setting(PPOConfig, name, end) for end in (variable.low, variable.high))
    log = variable.log or (name.endswith(_SCALES) and low > 0)
    return Variable(low, high, variable.integer or kind is int, log)


def _read_choices(name: str, given: Sequence[object]) -> tuple[Any, ...]:
    """Numbers are sorted, so that the search can use their order."""
    choices = [_to_choice(name, convert_setting(PPOConfig, name, each)) for each in given]
    are_numbers = all(type(choice) in (int, float) for choice in choices)
    return tuple(sorted(choices) if are_numbers else choices)


def _type_of(name: str) -> type:
    hint = get_type_hints(PPOConfig)[name]
    if type(None) in get_args(hint):
        hint = get_args(hint)[0]
    return get_origin(hint) or hint


def _to_choice(name: str, value: Any) -> Any:
    return str(list(value)) if name.endswith("_sizes") else value


def _to_setting(name: str, choice: Any) -> Any:
    return tuple(parse_value(choice)) if name.endswith("_sizes") else choice
