from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformObservation

import surefoot

from helpers import first_rollout, rows, small, train
from tasks import Counter

every_mode = pytest.mark.parametrize("mode", list(AutoresetMode))


def counters(mode, ending="terminated", lengths=(3, 4, 5, 15)):
    def make(length):  # Gymnasium itself loses a final observation whose array is reused.
        return TransformObservation(Counter(length, ending), np.copy, None)

    makers = [partial(make, length) for length in lengths]
    return SyncVectorEnv(makers, copy=False, autoreset_mode=mode)


@every_mode
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_every_mode_gives_the_true_transitions(mode, ending):
    lengths = (3, 4, 5, 16)  # The last ends just as a rollout does.
    with surefoot.PPO(counters(mode, ending, lengths), small()) as ppo:
        state, first = ppo.collect(ppo.init())
        state, second = ppo.collect(state)
    batch = type(first)(
        *(a if a is None else np.concatenate([a, b]) for a, b in zip(first, second, strict=True))
    )
    assert state.steps == batch.valid.sum()
    assert batch.valid.all() == (mode is not AutoresetMode.NEXT_STEP)
    for index, length in enumerate(lengths):
        real = batch.valid[:, index], index
        times = np.arange(real[0].sum()) % length
        np.testing.assert_array_equal(batch.observation[real][:, 0], times)
        np.testing.assert_array_equal(batch.successor[real][:, 0], times + 1)
        np.testing.assert_array_equal(getattr(batch, ending)[real], times == length - 1)
        assert (batch.reward[real] == 1).all()


@every_mode
def test_filler_steps_stay_out_of_the_statistics(mode):
    policy = train(
        counters(mode, lengths=[3] * 4), 600, out="run", eval_episodes=6, info_keys=["count"]
    )
    assert {(row["episode_return"], row["episode_length"]) for row in rows("run")} == {(3, 3)}
    assert policy.agent.moments.mean == pytest.approx(1, abs=0.02)  # Of 0, 1 and 2; never the 3.
    assert rows("run")[-1].items() >= {"eval_return": 3, "eval_info/count": 3}.items()


def test_a_native_vector_environment_sets_the_count():
    policy = surefoot.train(gymnasium.make_vec("CartPole-v1", 3), 100, out="run", progress=False)
    assert 700 < rows("run")[0]["step"] < 3 * 256  # Near the preset's size, less the fillers.
    assert surefoot.evaluate(policy, gymnasium.make_vec("CartPole-v1", 3), 7).mean_return >= 8


def test_a_factory_may_make_a_vector_environment():
    batch = first_rollout(lambda: counters(AutoresetMode.SAME_STEP, lengths=(2, 2)))
    assert batch.reward.shape == (16, 2)


def test_a_vector_environment_cannot_go_to_workers():
    with pytest.raises(ValueError, match="Try workers=0"):
        train(counters(AutoresetMode.SAME_STEP), workers=2)


def test_a_reset_that_was_pending_does_not_swallow_an_action():
    makers = [partial(Counter, 3)] * 2
    with closing(AsyncVectorEnv(makers, shared_memory=False, context="spawn")) as envs:
        assert surefoot.evaluate(train(Counter), envs, 6).lengths == [3] * 6


@every_mode
def test_infos_may_come_as_a_list(mode):
    envs = gymnasium.wrappers.vector.DictInfoToList(counters(mode, lengths=[3] * 4))
    assert surefoot.evaluate(train(envs), envs, 4).info["count"] == 3
