"""The standard preprocessing of MiniGrid (Chevalier-Boisvert et al. 2023)."""

from operator import itemgetter
from typing import Any

import numpy as np
from gymnasium.spaces import MultiDiscrete
from gymnasium.wrappers import TransformObservation

from surefoot.envs.spaces import GymEnv

_CHOICES = (11, 6, 4)
"""For each cell: its object, its colour, and a door's state or the agent's direction."""


def preprocess(env: GymEnv) -> GymEnv:
    """Keep only the view of the grid, as the discrete choices that it is. Runs record this name."""
    spaces: Any = env.observation_space
    view = MultiDiscrete(np.broadcast_to(_CHOICES, spaces["image"].shape))
    return TransformObservation(env, itemgetter("image"), view)
