"""What `reset` and `step` may return, and the errors for what they may not."""

import re
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import TimeLimit

import surefoot
from surefoot.base.errors import InputError
from surefoot.envs.as_gymnasium import AsGymnasium
from surefoot.envs.factory import EnvFactory
from surefoot.envs.make import make_vec_env
from surefoot.envs.previous_step import add_previous_step
from surefoot.envs.subproc_vec_env import WorkerConfig
from surefoot.envs.vec_env import VecEnvOptions

from helpers import TASKS
from tasks import Counter, Scripted

OBSERVATION = np.array([1, 2], np.float32)
GOOD = {"observation": OBSERVATION, "reward": 1.0, "terminated": False, "truncated": False}


def result(**changes):
    return tuple((GOOD | {"info": {}} | changes).values())


def first_step(env, workers=0):
    options = VecEnvOptions(rescale_actions=True, action_masks=True)
    envs = make_vec_env(EnvFactory.of(env), range(2), options, WorkerConfig(workers))
    try:
        envs.reset(0)
        return envs.step(np.zeros((envs.size, 1), np.float32))
    finally:
        envs.close()


def refused(message):
    return pytest.raises(InputError, match=re.escape(message))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (result(truncated={"t": 1}, info=False), "one bool as truncated, not {'t': 1}"),
        (result(truncated={}, info=False), "one bool as truncated, not {}"),
        (result(reward=False, terminated=-0.5), "one bool as terminated, not -0.5"),
        (result(reward=False, terminated=-1), "one bool as terminated, not -1"),
        (result(terminated=np.zeros(2, bool)), "as terminated, not array([False, False])"),
        (result(terminated="no"), "one bool as terminated, not 'no'"),
        (result(reward="1.5"), "one number as the reward, not '1.5'"),
        (result(reward=1j), "one number as the reward, not 1j"),
        (result(info=[1]), "a dict as info, not [1]"),
        (result(observation=[[1.0], 2.0]), "must be an array of numbers, not [[1.0], 2.0]"),
        (result(observation=None), "observation must be an array of numbers, not None"),
        (result(observation=np.array(["a", "b"])), "observation has shape (2,) and dtype <U1"),
        ((0, 1.0, False, {}), "terminated, truncated, info), not (0, 1.0, False, {})"),
        (None, "terminated, truncated, info), not None"),
    ],
)
@pytest.mark.parametrize("wrap", [lambda env: env, add_previous_step], ids=["plain", "wrapped"])
def test_a_wrong_step_is_refused_by_field_and_value(step, message, wrap):
    if wrap is add_previous_step:
        message = message.removeprefix("observation")  # It is now observation.observation.
    with refused(message):
        first_step(lambda: wrap(Scripted(step)))


def test_a_worker_refuses_a_wrong_step_in_the_same_words():
    step = result(info=[1])
    source = f"{TASKS}:Scripted"
    with refused("a dict as info, not [1]"):
        first_step(EnvFactory.of(source, {"step": step}), workers=1)


@pytest.mark.parametrize(
    ("reset", "message"),
    [
        (OBSERVATION, "reset must return (observation, info), not array([1., 2.]"),
        (None, "reset must return (observation, info), not None"),
        ((OBSERVATION, [1]), "reset must return a dict as info, not [1]"),
    ],
)
@pytest.mark.parametrize("first", [True, False])
def test_a_wrong_reset_is_refused_in_any_episode(reset, message, first):
    resets = [reset] if first else [(OBSERVATION, {}), reset]
    with refused(message):
        first_step(Scripted(result(terminated=True), resets))


@pytest.mark.parametrize(
    "convert", [np.bool_, int, float, np.int8, np.atleast_1d, jnp.asarray, lambda x: [x]]
)
@pytest.mark.parametrize("flag", [False, True])
def test_a_flag_or_a_reward_may_be_any_single_number(convert, flag):
    changes = {"reward": convert(flag), "terminated": convert(flag), "truncated": convert(not flag)}
    step = first_step(Scripted(result(**changes)))
    assert (step.reward[0], step.terminated[0], step.truncated[0]) == (flag, flag, not flag)


def test_none_counts_and_lists_are_accepted_where_they_have_one_reading():
    fields = result(reward=Fraction(1, 2), terminated=2, truncated=None, info=None)
    step = first_step(Scripted(list(fields)))
    assert (step.reward[0], step.terminated[0], step.truncated[0]) == (0.5, True, False)
    assert step.final_info == {0: {}}


def test_pytorch_tensors_are_accepted():
    torch = pytest.importorskip("torch")
    step = first_step(Scripted((*map(torch.tensor, result(terminated=True)[:4]), {})))
    assert (step.reward[0], step.terminated[0], step.truncated[0]) == (1, True, False)
    np.testing.assert_array_equal(step.successor[0], OBSERVATION)
    with refused("one bool as terminated, not tensor([0., 0.])"):
        first_step(Scripted(result(terminated=torch.zeros(2))))


def in_sync_vector(env):
    return SyncVectorEnv([lambda: env])


@pytest.mark.parametrize(
    ("wrap", "step", "message"),
    [
        (lambda env: TimeLimit(env, 9), result()[:4], "expected 5, got 4"),
        (lambda env: TimeLimit(env, 9), None, "cannot unpack non-iterable NoneType"),
        (in_sync_vector, result()[:4], "expected 5, got 4"),
        (in_sync_vector, result(info=[1]), "'list' object has no attribute"),
        (in_sync_vector, result(terminated=np.zeros(2, bool)), "ValueError"),
        (in_sync_vector, result(observation=[[1.0], 2.0]), "inhomogeneous"),
    ],
)
def test_a_step_that_gymnasiums_wrappers_fail_on_is_explained(wrap, step, message):
    with pytest.raises(InputError, match=f"{message}.*step must return .observation, reward"):
        first_step(wrap(Scripted(step)))


def test_a_reset_that_gymnasiums_wrappers_fail_on_is_explained():
    with refused("reset must return (observation, info)"):
        first_step(in_sync_vector(Scripted(result(), [None])))


@pytest.mark.parametrize("wrap", [lambda env: TimeLimit(env, 9), in_sync_vector])
def test_an_error_in_the_users_own_step_stays_theirs(wrap):
    class Buggy(Counter):
        def step(self, action):
            _, _ = [1]

    with pytest.raises(ValueError, match="not enough values") as caught:
        first_step(wrap(Buggy()))
    assert not isinstance(caught.value, surefoot.SurefootError)


class ChangedVector(VectorWrapper):
    """Two environments whose batched step has some fields replaced."""

    def __init__(self, length=5, mode=AutoresetMode.NEXT_STEP, **changes):
        super().__init__(SyncVectorEnv([Counter] * 2, autoreset_mode=mode))
        self.length, self.changes = length, changes

    def step(self, actions):
        fields = dict(zip([*GOOD, "info"], self.env.step(actions), strict=True))
        return tuple((fields | self.changes).values())[: self.length]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"length": 4}, "must return (observation, reward, terminated, truncated, info), not"),
        ({"truncated": {"t": 1}}, "bool for each of 2 environments as truncated, not {'t': 1}"),
        ({"terminated": [0, 0, 1]}, "bool for each of 2 environments as terminated, not [0, 0, 1]"),
        ({"terminated": [0.3, 0.0]}, "as terminated, not [0.3, 0.0]"),
        ({"reward": None}, "one number for each of 2 environments as reward, not None"),
        ({"info": [1]}, "a dict as info, not [1]"),
        ({"info": [1, 2]}, "a dict as info, not 1"),
        ({"observation": [[1.0], 2.0]}, "must be an array of numbers, not [[1.0], 2.0]"),
        ({"terminated": [1, 0], "mode": AutoresetMode.SAME_STEP}, "info['final_obs']"),
    ],
)
def test_a_wrong_vector_step_is_refused_by_field_and_value(changes, message):
    with refused(message):
        first_step(ChangedVector(**changes))


def test_a_vector_step_may_give_columns_scalars_and_no_info():
    vector = ChangedVector(reward=[[2], [3]], terminated=[1, 0], truncated=False, info=None)
    step = first_step(vector)
    assert step.reward.tolist() == [2, 3]
    assert step.terminated.tolist() == [True, False]
    assert step.truncated.tolist() == [False, False]


class ScriptedJax(surefoot.CompiledEnv):
    observation_space, action_space = Box(0, 9, (2,)), Discrete(2)

    def __init__(self, make_outcome):
        self.make_outcome = make_outcome

    def reset(self, key, params):
        return jnp.ones(2), jnp.ones(2)

    def step(self, key, state, action, params):
        return self.make_outcome(state)


@pytest.mark.parametrize(
    ("make_outcome", "message"),
    [
        (lambda x: None, "ScriptedJax.step must return Outcome(state, observation, reward"),
        (lambda x: (x, x, 1.0), "ScriptedJax.step must return Outcome(state, observation, reward"),
        (lambda x: (x, 1.0, False, False, {}), "one bool as truncated, not {}"),
        (lambda x: (x, x, x, False), "one number as the reward, not"),
        (lambda x: (x, x, None, False), "one number as the reward, not None"),
        (lambda x: (x, x, 1.0, x > 0), "one bool as terminated, not"),
        (lambda x: (x, x, 1.0, False, False, [1]), "a dict as info, not [1]"),
        (lambda x: (x, [x, 1.0], 1.0, False), "observation must be an array of numbers"),
    ],
)
def test_a_wrong_outcome_is_refused_by_field_and_value(make_outcome, message):
    with refused(message):
        first_step(ScriptedJax(make_outcome))


def test_a_wrong_compiled_reset_is_refused():
    env = ScriptedJax(None)
    env.reset = lambda key, params: jnp.ones(2)
    with refused("ScriptedJax.reset must return (state, observation), not"):
        first_step(env)
    env = ScriptedJax(None)
    env.observation_space = Dict(position=env.observation_space)
    with refused("observation.position is in the observation space, but not in"):
        first_step(env)


def test_an_outcome_may_be_a_tuple_with_one_element_arrays():
    env = AsGymnasium(ScriptedJax(lambda x: (x, x, 2 * x[:1].astype(jnp.bfloat16), [x[0] > 0], 0)))
    env.reset(seed=0)
    assert env.step(0)[1:] == (2.0, True, False, {})
