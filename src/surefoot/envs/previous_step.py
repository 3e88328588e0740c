"""The previous action and reward as parts of the observation, as in RL² (Duan et al. 2016)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

from surefoot.base.errors import InputError
from surefoot.envs import checks
from surefoot.envs.actions import ActionLayout
from surefoot.envs.compiled import CompiledEnv, Outcome
from surefoot.envs.factory import EnvInstance
from surefoot.envs.spaces import GymEnv, PyTree
from surefoot.envs.vec_env import Info

if TYPE_CHECKING:
    from jax import Array

KEYS = ("observation", "previous_action", "previous_reward")


def has_previous_step(space: gymnasium.Space[Any]) -> bool:
    return isinstance(space, Dict) and tuple(space) == KEYS


def add_previous_step(env: EnvInstance) -> EnvInstance:
    """Before an episode's first step, the reward is 0 and the action the middle or first one."""
    if has_previous_step(env.observation_space):
        return env
    if isinstance(env, CompiledEnv):
        return _CompiledPreviousStep(env)
    if not isinstance(env, gymnasium.Env):
        raise InputError(
            "A policy that sees its previous step needs single environments, not a vector of them."
        )
    return _PreviousStep(env)


class _PreviousStep(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: GymEnv) -> None:
        super().__init__(env)
        self.observation_space = _augmented_space(env)
        self._initial_action = _initial_action(env)

    def reset(self, **options: Any) -> tuple[PyTree, Info]:
        observation, info = checks.checked_reset(self.env, **options)
        return _augment(observation, self._initial_action, np.zeros(1, np.float32)), info

    def step(self, action: PyTree) -> tuple[PyTree, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = checks.checked_step(self.env, action)
        observation = _augment(observation, action, np.array([reward], np.float32))
        return observation, reward, terminated, truncated, info


class _CompiledPreviousStep(CompiledEnv):
    def __init__(self, env: CompiledEnv) -> None:
        self.env = env
        self.observation_space = _augmented_space(env)
        self.action_space = env.action_space
        self.max_episode_steps = env.max_episode_steps
        self.params = env.params
        self.generator = env.generator
        self._initial_action = _initial_action(env)

    def reset(self, key: Array, params: PyTree) -> tuple[PyTree, PyTree]:
        state, observation = checks.checked_compiled_reset(self.env, self.env.reset(key, params))
        return state, _augment(observation, self._initial_action, np.zeros(1, np.float32))

    def step(self, key: Array, state: PyTree, action: PyTree, params: PyTree) -> Outcome:
        outcome = checks.checked_outcome(self.env, self.env.step(key, state, action, params))
        reward = outcome.reward + np.zeros(1, np.float32)
        return outcome._replace(observation=_augment(outcome.observation, action, reward))

    def action_masks(self, state: PyTree, params: PyTree) -> PyTree:
        return self.env.action_masks(state, params)


def _augment(observation: PyTree, action: PyTree, reward: PyTree) -> dict[str, PyTree]:
    return dict(zip(KEYS, (observation, action, reward), strict=True))


def _augmented_space(env: GymEnv | CompiledEnv) -> Dict:
    spaces = _augment(env.observation_space, env.action_space, Box(-np.inf, np.inf, (1,)))
    return Dict(list(spaces.items()))


def _initial_action(env: GymEnv | CompiledEnv) -> PyTree:
    layout = ActionLayout(env.action_space, rescale=True)
    return layout.decode(np.zeros(layout.size, np.float32))
