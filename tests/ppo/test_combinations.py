"""Curiosity, memory, masks and nested spaces, in every combination."""

from functools import partial
from itertools import product

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import surefoot

from helpers import assert_exports, rows, same, train
from tasks import Anything

FLAT = Box(-1, 1, (3,)), Discrete(4)
NESTED = (
    Dict(arm=Tuple([Box(-1, 1, (2, 2)), Discrete(3)]), camera=Box(0, 255, (16, 16, 3), np.uint8)),
    Dict(
        force=Box(0, np.inf, (2,), np.float64), tool=Tuple([MultiDiscrete([2, 3]), MultiBinary(2)])
    ),
)


@pytest.mark.parametrize("nested", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("curious", "recurrent", "masked"), list(product([False, True], repeat=3)))
def test_it_trains_resumes_loads_and_exports(curious, recurrent, masked, nested):
    env = partial(Anything, *(NESTED if nested else FLAT), "info" if masked else None)
    kind = ["forward", "rnd", "ensemble"][(recurrent + masked) % 3] if curious else None
    first = train(
        env, 64, out="run", curiosity=kind, recurrent=recurrent, lstm_size=8, eval_episodes=1
    )
    policy = surefoot.resume("run", 128, env=env)
    assert [row["step"] for row in rows("run")] == [64, 128]
    assert ("curiosity_reward" in rows("run")[-1]) == curious
    assert same(surefoot.load("run"), policy)
    assert not same(first, policy)
    masks = (
        np.array([env().reset(seed=seed)[1]["action_mask"] for seed in range(8)])
        if masked
        else None
    )
    assert_exports(surefoot.load("run", best=True), masks)
