"""Environments that the benchmarks build themselves."""

import time
from typing import Any

import gymnasium
import numpy as np


class Waiting(gymnasium.Wrapper):
    """CartPole behind a simulator that takes 10 ms to answer."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(0.01)
        return self.env.step(action)


def cartpole_without_velocities() -> gymnasium.Env:
    shown = np.array([1, 0, 1, 0], np.float32)
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"), shown.__mul__, None
    )
