"""Checks on what environments return, with errors that name the field and its value.

The `checked_` functions check the form of a result of `reset` or `step`. `StepChecker` checks the
numbers once they are packed.
"""

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat

import numpy as np

from surefoot.base.errors import InputError, NonFiniteError, RunError, SurefootError
from surefoot.envs.actions import ActionLayout
from surefoot.envs.compiled import CompiledEnv, Outcome
from surefoot.envs.masks import blocked
from surefoot.envs.observations import ObservationLayout
from surefoot.envs.spaces import Array, GymEnv, GymVectorEnv, PyTree
from surefoot.envs.vec_env import Info, Observation, VecStep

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
_UNPACKING_ERRORS = (TypeError, ValueError, AttributeError)
_CONVERSION_ERRORS = (TypeError, ValueError, RuntimeError)  # The last is PyTorch's.
_NUMBERS = (float, np.floating, int)
_NUMPY_FALSE = np.False_


def checked_call(env: object, method: str, *arguments: object, **options: object) -> Sequence[Any]:
    """Call Gymnasium's `reset` or `step`, and check only how many results there are."""
    try:
        result = getattr(env, method)(*arguments, **options)
    except _UNPACKING_ERRORS as error:
        _explain_wrapper_error(env, method, error)
        raise
    return _fields(env, method, result, [2] if method == "reset" else [5])


def checked_reset(env: GymEnv, **options: object) -> tuple[PyTree, Info]:
    observation, info = checked_call(env, "reset", **options)
    return observation, checked_info(env, "reset", info)


def checked_step(env: GymEnv, action: object) -> tuple[PyTree, SupportsFloat, bool, bool, Info]:
    """Step `env`. This is the hottest code in training, so the usual values skip their checks."""
    try:
        result = env.step(action)
    except _UNPACKING_ERRORS as error:
        _explain_wrapper_error(env, "step", error)
        raise
    try:
        observation, reward, terminated, truncated, info = result
    except (TypeError, ValueError):
        observation, reward, terminated, truncated, info = _fields(env, "step", result, [5])
    if terminated is not False and terminated is not _NUMPY_FALSE:
        terminated = _checked_flag(env, "terminated", terminated)
    if truncated is not False and truncated is not _NUMPY_FALSE:
        truncated = _checked_flag(env, "truncated", truncated)
    if type(info) is not dict:
        info = checked_info(env, "step", info)
    if not isinstance(reward, _NUMBERS):
        reward = _checked_reward(env, reward)
    return observation, reward, terminated, truncated, info


def checked_info(env: object, method: str, info: object) -> Info:
    if not isinstance(info, Mapping | None):
        raise _wrong_field(env, method, "a dict as info", info)
    return dict(info or {})


def checked_batch(envs: GymVectorEnv, field: str, value: object) -> np.ndarray:
    """One reward or flag for each environment of a vector. A scalar stands for all of them."""
    size = envs.num_envs
    try:
        array = np.asarray(value)
        array = array.reshape(size) if array.ndim else np.full(size, array)
        if field == "reward":
            if array.dtype.kind in "biuf":
                return array
        elif array.dtype.kind == "b" or all(map(_is_flag, array.tolist())):
            return array.astype(bool)
    except _CONVERSION_ERRORS:
        pass
    rule = f"one {'number' if field == 'reward' else 'bool'} for each of {size} environments"
    raise _wrong_field(envs, "step", f"{rule} as {field}", value)


def checked_compiled_reset(env: CompiledEnv, result: object) -> tuple[PyTree, PyTree]:
    state, observation = _fields(env, "reset", result, [2])
    return state, observation


def checked_outcome(env: CompiledEnv, result: object) -> Outcome:
    """The result of a compiled environment's `step`, with the reward and the flags as scalars.

    This reads only shapes and types, so it runs while JAX traces and costs nothing afterwards.
    """
    outcome = Outcome(*_fields(env, "step", result, [4, 5, 6]))
    checked_info(env, "step", outcome.info)
    return outcome._replace(
        reward=_checked_scalar(env, "one number as the reward", outcome.reward),
        terminated=_checked_scalar(env, "one bool as terminated", outcome.terminated),
        truncated=_checked_scalar(env, "one bool as truncated", outcome.truncated),
    )


class StepChecker:
    """Checks that observations and rewards are finite, and that each mask allows an action.

    In each method, `step` is how many steps all copies had taken before the rows being checked,
    and `first` is the index of the copy in the first row.
    """

    def __init__(self, label: str, observations: ObservationLayout, actions: ActionLayout) -> None:
        self._label, self._observations, self._actions = label, observations, actions

    def check_observation(self, obs: Observation, step: int, first: int = 0) -> None:
        self._check_features(obs.observation, step, first)
        if obs.action_mask is None:
            return
        if (stuck := blocked(obs.action_mask, self._actions)).any():
            where = self._where(first + int(stuck.argmax()), step)
            raise RunError(
                f"{where}: the action mask allows no action. "
                "Allow at least one, such as doing nothing, or end the episode there."
            )

    def check_step(self, result: VecStep, step: int, first: int = 0) -> None:
        self._check_finite(result.reward[:, None], step, lambda _: "reward", first)
        if result.successor is not result.obs.observation:
            self._check_features(result.successor, step, first)
        self.check_observation(result.obs, step, first)

    def check_rollout(
        self, observation: Array, masks: Array | None, successor: Array, reward: Array, step: int
    ) -> None:
        """Check arrays over time and copies, and report the earliest fault."""
        vector = self._observations.vector
        finite = all(np.isfinite(x).all() for x in (vector(observation), vector(successor), reward))
        if finite and (masks is None or not blocked(masks, self._actions).any()):
            return
        for time in range(len(reward)):
            now = step + time * reward.shape[1]
            mask = None if masks is None else np.asarray(masks[time])
            self.check_observation(Observation(np.asarray(observation[time]), mask), now)
            self._check_finite(reward[time, :, None], now, lambda _: "reward")
            self._check_features(successor[time], now)

    def _check_features(self, rows: Array, step: int, first: int = 0) -> None:
        self._check_finite(
            self._observations.vector(rows), step, self._observations.feature_name, first
        )

    def _check_finite(
        self, rows: Array, step: int, column_name: Callable[[int], str], first: int = 0
    ) -> None:
        finite = np.isfinite(rows)
        if np.count_nonzero(finite) != finite.size:  # Quicker than `all` on a few numbers.
            index, column = np.argwhere(~finite)[0]
            where = self._where(first + index, step)
            raise NonFiniteError(
                f"{where}: {column_name(column)} is {rows[index, column]}. "
                "Observations and rewards must be finite, and fit in float32."
            )

    def _where(self, index: int, step: int) -> str:
        return f"{self._label}, environment {index}, step {step + index + 1}"


def _explain_wrapper_error(env: object, method: str, error: Exception) -> None:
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


def _fields(env: object, method: str, result: object, lengths: list[int]) -> Sequence[Any]:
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


def _checked_reward(env: object, reward: object) -> float:
    try:
        if not isinstance(number := _item(reward), str | bytes):
            return float(number)
    except _CONVERSION_ERRORS:
        pass
    raise _wrong_field(env, "step", "one number as the reward", reward)


def _checked_flag(env: object, field: str, value: object) -> bool:
    try:
        flag = value if isinstance(value, int) else _item(value)
        if _is_flag(flag):
            return bool(flag)
    except _CONVERSION_ERRORS:
        pass
    raise _wrong_field(env, "step", f"one bool as {field}", value)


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
