"""Showing a policy its previous action and reward, as two more parts of the observation."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict

from surefoot.base.errors import InputError
from surefoot.envs.actions import ActionLayout
from surefoot.envs.compiled import CompiledEnv, Outcome

KEYS = ("observation", "previous_action", "previous_reward")


def has_previous_step(space: Space[Any]) -> bool:
    return isinstance(space, Dict) and tuple(space) == KEYS


def add_previous_step(env: Any) -> Any:
    """Before an episode's first step, the reward is 0 and the action the middle or first one."""
    if has_previous_step(env.observation_space):
        return env
    if isinstance(env, CompiledEnv):
        return _Compiled(env)
    if not isinstance(env, gymnasium.Env):
        raise InputError(
            "A policy that sees its previous step needs single environments, not a vector of them."
        )
    return _Wrapper(env)


def _space(env: Any) -> Dict:
    parts = env.observation_space, env.action_space, Box(-np.inf, np.inf, (1,))
    return Dict(list(zip(KEYS, parts, strict=True)))


def first_action(space: Space[Any]) -> Any:
    layout = ActionLayout(space, rescale=True)
    return layout.decode(np.zeros(layout.size, np.float32))


def _joined(*parts: Any) -> dict[str, Any]:
    return dict(zip(KEYS, parts, strict=True))


class _Wrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self.observation_space, self._first = _space(env), first_action(env.action_space)

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        return _joined(observation, self._first, np.zeros(1, np.float32)), info

    def step(self, action: Any) -> Any:
        observation, reward, *rest = self.env.step(action)
        return _joined(observation, action, np.array(reward, np.float32).reshape(-1)), reward, *rest


class _Compiled(CompiledEnv):
    def __init__(self, env: CompiledEnv) -> None:
        self.env, self._first = env, first_action(env.action_space)
        self.observation_space, self.action_space = _space(env), env.action_space
        self.max_episode_steps, self.params = env.max_episode_steps, env.params
        self.generator = env.generator

    def reset(self, key: Any, params: Any) -> tuple[Any, Any]:
        state, observation = self.env.reset(key, params)
        return state, _joined(observation, self._first, np.zeros(1, np.float32))

    def step(self, key: Any, state: Any, action: Any, params: Any) -> Outcome:
        outcome = Outcome(*self.env.step(key, state, action, params))
        reward = outcome.reward + np.zeros(1, np.float32)
        return outcome._replace(observation=_joined(outcome.observation, action, reward))

    def action_masks(self, state: Any, params: Any) -> Any:
        return self.env.action_masks(state, params)
