"""Checks on what environments return, with errors that name the environment, step and field."""

from collections.abc import Callable
from typing import Any

import numpy as np

from surefoot.base.errors import NonFiniteError, RunError
from surefoot.envs.actions import ActionLayout
from surefoot.envs.masks import blocked
from surefoot.envs.observations import ObservationLayout
from surefoot.envs.vec_env import Observation, VecStep


class StepChecker:
    """`step` is how many steps all copies had taken before the rows being checked."""

    def __init__(self, label: str, observations: ObservationLayout, actions: ActionLayout) -> None:
        self._label, self._observations, self._actions = label, observations, actions

    def check_view(self, view: Observation, step: int) -> None:
        self._check_observation(view.observation, step)
        if (
            view.action_mask is not None
            and (stuck := blocked(view.action_mask, self._actions)).any()
        ):
            raise RunError(
                f"{self._where(int(stuck.argmax()), step)}: the action mask allows no action. "
                "Allow at least one, such as doing nothing, or end the episode there."
            )

    def check_step(self, result: VecStep, step: int) -> None:
        self._check(result.reward[:, None], step, lambda _: "reward")
        if result.successor is not result.view.observation:
            self._check_observation(result.successor, step)
        self.check_view(result.view, step)

    def check_rollout(
        self, observation: Any, masks: Any, successor: Any, reward: Any, step: int
    ) -> None:
        """Check arrays over time and copies, and report the earliest fault."""
        vector = self._observations.vector
        if all(np.isfinite(x).all() for x in (vector(observation), vector(successor), reward)) and (
            masks is None or not blocked(masks, self._actions).any()
        ):
            return
        for time in range(len(reward)):
            now = step + time * reward.shape[1]
            self.check_view(
                Observation(observation[time], None if masks is None else masks[time]), now
            )
            self._check(reward[time, :, None], now, lambda _: "reward")
            self._check_observation(successor[time], now)

    def _check_observation(self, rows: np.ndarray, step: int) -> None:
        self._check(self._observations.vector(rows), step, self._observations.feature_name)

    def _check(self, rows: np.ndarray, step: int, name: Callable[[int], str]) -> None:
        finite = np.isfinite(rows)
        if np.count_nonzero(finite) != finite.size:  # Quicker than `all` on a few numbers.
            index, column = np.argwhere(~finite)[0]
            raise NonFiniteError(
                f"{self._where(index, step)}: {name(column)} is {rows[index, column]}. "
                "Observations and rewards must be finite, and fit in float32."
            )

    def _where(self, index: int, step: int) -> str:
        return f"{self._label}, environment {index}, step {step + index + 1}"
