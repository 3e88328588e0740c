"""Checks on what environments return, with errors that name the field and its value.

The `checked_` functions check the form of one result of `reset` or `step`. `StepChecker` checks
the numbers once they are packed.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from surefoot.base.errors import InputError, NonFiniteError, RunError, SurefootError
from surefoot.envs.actions import ActionLayout
from surefoot.envs.compiled import CompiledEnv, Outcome
from surefoot.envs.masks import blocked
from surefoot.envs.observations import ObservationLayout
from surefoot.envs.vec_env import Info, Observation, VecStep

if TYPE_CHECKING:
    from surefoot.core.arrays import Array, PyTree

_GYMNASIUM_RESULTS = {
    "reset": "(observation, info)",
    "step": "(observation, reward, terminated, truncated, info)",
}
_COMPILED_RESULTS = {
    "reset": "(state, observation)",
    "step": "Outcome(state, observation, reward, terminated, truncated=False, info=None)",
}
_GYMNASIUM_WRAPPERS = (
    "gymnasium.core",
    "gymnasium.wrappers",
    "gymnasium.vector.sync_vector_env",
    "gymnasium.vector.utils",
    "gymnasium.vector.vector_env",
)
_CONVERSION_ERRORS = (TypeError, ValueError, RuntimeError)  # The last is PyTorch's.


def checked_reset(env: object, result: object) -> tuple[object, Info]:
    """The observation and `info` from a Gymnasium environment's `reset`."""
    observation, info = _fields(env, "reset", result, range(2, 3))
    return observation, checked_info(env, "reset", info)


def checked_step(env: object, result: object) -> tuple[object, float, bool, bool, Info]:
    """The five results of a Gymnasium environment's `step`, as Python's own types."""
    observation, reward, terminated, truncated, info = _fields(env, "step", result, range(5, 6))
    return (
        observation,
        checked_reward(env, reward),
        checked_flag(env, "terminated", terminated),
        checked_flag(env, "truncated", truncated),
        checked_info(env, "step", info),
    )


def checked_reward(env: object, reward: object) -> float:
    if isinstance(reward, (float, int, np.floating)):
        return float(reward)
    try:
        if not isinstance(number := _item(reward), str | bytes):
            return float(number)
    except _CONVERSION_ERRORS:
        pass
    raise _wrong_field(env, "step", "one number as the reward", reward)


def checked_flag(env: object, field: str, value: object) -> bool:
    try:
        flag = value if isinstance(value, int) else _item(value)
        if _is_flag(flag):
            return bool(flag)
    except _CONVERSION_ERRORS:
        pass
    raise _wrong_field(env, "step", f"one bool as {field}", value)


def checked_info(env: object, method: str, info: object) -> Info:
    if info is None:
        return {}
    if not isinstance(info, Mapping):
        raise _wrong_field(env, method, "a dict as info", info)
    return info


def checked_vector_reset(
    env: object, result: object, size: int
) -> tuple[object, Info | list[Info]]:
    """The observations and `info` from the `reset` of a vector of `size` environments."""
    observation, info = _fields(env, "reset", result, range(2, 3))
    return observation, _checked_vector_info(env, "reset", info, size)


def checked_vector_step(
    env: object, result: object, size: int
) -> tuple[object, np.ndarray, np.ndarray, np.ndarray, Info | list[Info]]:
    """The five results of the `step` of a vector of `size` environments."""
    observation, reward, terminated, truncated, info = _fields(env, "step", result, range(5, 6))
    return (
        observation,
        _checked_batch(env, "reward", reward, size),
        _checked_batch(env, "terminated", terminated, size).astype(bool),
        _checked_batch(env, "truncated", truncated, size).astype(bool),
        _checked_vector_info(env, "step", info, size),
    )


def checked_compiled_reset(env: CompiledEnv, result: object) -> tuple[PyTree, PyTree]:
    """The state and observation from a compiled environment's `reset`."""
    state, observation = _fields(env, "reset", result, range(2, 3))
    return state, observation


def checked_outcome(env: CompiledEnv, result: object) -> Outcome:
    """The result of a compiled environment's `step`, with the reward and the flags as scalars.

    This reads only shapes and types, so it runs while JAX traces and costs nothing afterwards.
    """
    outcome = Outcome(*_fields(env, "step", result, range(4, 7)))
    outcome = outcome._replace(
        reward=_checked_scalar(env, "one number as the reward", outcome.reward),
        terminated=_checked_scalar(env, "one bool as terminated", outcome.terminated),
        truncated=_checked_scalar(env, "one bool as truncated", outcome.truncated),
    )
    checked_info(env, "step", outcome.info)
    return outcome


def explain_wrapper_error(env: object, method: str, error: Exception) -> None:
    """Raise an `InputError` if one of Gymnasium's wrappers failed on what `method` returned.

    `TimeLimit` and `SyncVectorEnv` unpack a result before it can be checked here. The sign of that
    is a traceback with their code in it, and none of the user's.
    """
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    modules = [name for name in modules if not name.startswith(("surefoot.", "numpy", "functools"))]
    in_wrapper = bool(modules) and all(name.startswith(_GYMNASIUM_WRAPPERS) for name in modules)
    if in_wrapper and not isinstance(error, SurefootError):
        raise InputError(
            f"Gymnasium could not use the result of {env}.{method} ({type(error).__name__}: "
            f"{error}). Each environment's {method} must return {_GYMNASIUM_RESULTS[method]}."
        ) from error


class StepChecker:
    """Checks that observations and rewards are finite, and that each mask allows an action.

    In each method, `step` is how many steps all copies had taken before the rows being checked.
    """

    def __init__(self, label: str, observations: ObservationLayout, actions: ActionLayout) -> None:
        self._label, self._observations, self._actions = label, observations, actions

    def check_view(self, view: Observation, step: int) -> None:
        self._check_observation(view.observation, step)
        if view.action_mask is None:
            return
        if (stuck := blocked(view.action_mask, self._actions)).any():
            raise RunError(
                f"{self._where(int(stuck.argmax()), step)}: the action mask allows no action. "
                "Allow at least one, such as doing nothing, or end the episode there."
            )

    def check_step(self, result: VecStep, step: int) -> None:
        self._check_finite(result.reward[:, None], step, lambda _: "reward")
        if result.successor is not result.view.observation:
            self._check_observation(result.successor, step)
        self.check_view(result.view, step)

    def check_rollout(
        self,
        observation: Array,
        masks: Array | None,
        successor: Array,
        reward: Array,
        step: int,
    ) -> None:
        """Check arrays over time and copies, and report the earliest fault."""
        vector = self._observations.vector
        finite = all(np.isfinite(x).all() for x in (vector(observation), vector(successor), reward))
        if finite and (masks is None or not blocked(masks, self._actions).any()):
            return
        for time in range(len(reward)):
            now = step + time * reward.shape[1]
            mask = None if masks is None else np.asarray(masks[time])
            self.check_view(Observation(np.asarray(observation[time]), mask), now)
            self._check_finite(reward[time, :, None], now, lambda _: "reward")
            self._check_observation(successor[time], now)

    def _check_observation(self, rows: Array, step: int) -> None:
        self._check_finite(self._observations.vector(rows), step, self._observations.feature_name)

    def _check_finite(self, rows: Array, step: int, column_name: Callable[[int], str]) -> None:
        finite = np.isfinite(rows)
        if np.count_nonzero(finite) != finite.size:  # Quicker than `all` on a few numbers.
            index, column = np.argwhere(~finite)[0]
            raise NonFiniteError(
                f"{self._where(index, step)}: {column_name(column)} is {rows[index, column]}. "
                "Observations and rewards must be finite, and fit in float32."
            )

    def _where(self, index: int, step: int) -> str:
        return f"{self._label}, environment {index}, step {step + index + 1}"


def _fields(env: object, method: str, result: object, lengths: range) -> Sequence[Any]:
    if isinstance(result, (tuple, list)) and len(result) in lengths:
        return result
    name, expected = _describe(env, method)
    raise InputError(f"{name} must return {expected}, not {result!r:.300}.")


def _item(value: object) -> Any:
    """The one Python value in a number, a list, or an array of NumPy, JAX or PyTorch."""
    return value.item() if hasattr(value, "item") else np.asarray(value).item()


def _is_flag(value: object) -> bool:
    """A count and None have one reading as a flag. Other numbers are likely a misplaced reward."""
    return value >= 0 if isinstance(value, int) else value in (0.0, 1.0, None)


def _checked_batch(env: object, field: str, value: object, size: int) -> np.ndarray:
    """One reward or flag for each environment. A scalar stands for all of them."""
    try:
        array = np.asarray(value)
        array = array.reshape(size) if array.ndim else np.full(size, array)
        if field != "reward":
            if array.dtype.kind == "b" or all(map(_is_flag, array.tolist())):
                return array
        elif array.dtype.kind in "biuf":
            return array
    except _CONVERSION_ERRORS:
        pass
    kind = "number" if field == "reward" else "bool"
    raise _wrong_field(env, "step", f"one {kind} for each of {size} environments as {field}", value)


def _checked_vector_info(env: object, method: str, info: object, size: int) -> Info | list[Info]:
    if isinstance(info, list) and len(info) == size:  # As Gymnasium's DictInfoToList gives it.
        return [checked_info(env, method, own) for own in info]
    return checked_info(env, method, info)


def _checked_scalar(env: CompiledEnv, rule: str, value: Any) -> Array:
    if isinstance(value, tuple | list) and len(value) == 1:
        return _checked_scalar(env, rule, value[0])
    array = np.asarray(value) if isinstance(value, int | float) else value
    kind = getattr(getattr(array, "dtype", None), "kind", None)
    if kind not in ("b", "i", "u", "f", "V") or array.size != 1:  # "V" is the kind of bfloat16.
        raise _wrong_field(env, "step", rule, value)
    return array.reshape(())


def _wrong_field(env: object, method: str, rule: str, value: object) -> InputError:
    name, expected = _describe(env, method)
    return InputError(f"{name} must return {rule}, not {value!r:.200}. Return {expected}.")


def _describe(env: object, method: str) -> tuple[str, str]:
    """The method's name in a message, and the form of its result."""
    if isinstance(env, CompiledEnv):
        return f"{type(env).__name__}.{method}", _COMPILED_RESULTS[method]
    return f"{env}.{method}", _GYMNASIUM_RESULTS[method]
