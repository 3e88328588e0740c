"""Collecting a rollout from environments that are stepped from Python."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Shaped

from surefoot.base.seeds import derive_seed
from surefoot.core.arrays import Array, PyTree
from surefoot.core.networks import Carry
from surefoot.envs.checks import StepChecker
from surefoot.envs.vec_env import VecEnv
from surefoot.ppo.agent import Agent
from surefoot.ppo.batch import Batch, batch_row
from surefoot.ppo.numpy_inference import make_actor


class RunnerState(NamedTuple):
    """Where the environments stand between two rollouts."""

    observation: Shaped[Array, "*envs packed"]
    action_mask: Bool[Array, "*envs options"] | None
    carry: Carry = None
    env_state: PyTree = None
    """For compiled environments, their state and how long each episode has run."""
    done: Bool[Array, "*envs"] | None = None
    """For compiled environments, which of them reset before their next step."""


class GymnasiumCollector:
    """The loop computes only actions. Values and log-probabilities follow in the update."""

    backend = "gymnasium"

    def __init__(self, envs: VecEnv, label: str) -> None:
        self.envs, self.size = envs, envs.size
        self.observations, self.actions = envs.observations, envs.actions
        self._checker = StepChecker(label, self.observations, self.actions)

    def start(self, seed: int, steps: int) -> RunnerState:
        first = self.envs.reset(derive_seed(seed, "training", steps))
        self._checker.check_observation(first, steps)
        return RunnerState(first.observation, first.action_mask)

    def collect(
        self, agent: Agent, runner: RunnerState, rng: np.random.Generator, length: int, steps: int
    ) -> tuple[RunnerState, Batch]:
        actor, rows = make_actor(agent), []
        observation, mask, carry = runner.observation, runner.action_mask, runner.carry
        for time, noise in enumerate(self.actions.draw_noise(rng, (length, self.size))):
            action, next_carry = actor(observation, mask, carry, noise)
            step = self.envs.step(action)
            self._checker.check_step(step, steps + time * self.size)
            rows.append(batch_row(observation, mask, carry, action, step))
            observation, mask = step.obs
            if next_carry is not None:
                carry = np.where((step.terminated | step.truncated)[:, None], 0, next_carry)
        return RunnerState(observation, mask, carry), Batch.stack(rows)

    def close(self) -> None:
        self.envs.close()
