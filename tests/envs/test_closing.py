"""Whatever makes environments closes them, however it ends."""

from dataclasses import replace

import pytest
from gymnasium.spaces import Text
from gymnasium.vector import SyncVectorEnv

from surefoot.base.errors import InputError
from surefoot.envs.factory import EnvFactory
from surefoot.envs.ipc import Shard
from surefoot.envs.make import make_env, make_vec_env
from surefoot.envs.previous_step import add_previous_step
from surefoot.envs.subproc_vec_env import WorkerConfig
from surefoot.envs.task_distribution import TaskDistribution
from surefoot.envs.vec_env import VecEnvOptions

from tasks import Counter

OPTIONS = VecEnvOptions(rescale_actions=True, action_masks=True)


class Tracked(Counter):
    made: list["Tracked"]

    def __init__(self, bad_space=False, bad_close=False, bad_index=None, worker_index=0):
        if worker_index == bad_index:
            raise InputError("no licence left")
        super().__init__()
        self.closed, self.bad_close = False, bad_close
        if bad_space:
            self.action_space = Text(3)
        self.made.append(self)

    def close(self):
        self.closed = True
        if self.bad_close:
            raise OSError("the simulator will not stop")


@pytest.fixture(autouse=True)
def made():
    Tracked.made = []
    return Tracked.made


def factory(**kwargs):
    return EnvFactory.of(Tracked, kwargs)


def vector():
    return SyncVectorEnv([Tracked] * 2)


FAILURES = {
    "a later copy": lambda: make_vec_env(factory(bad_index=2), range(3), OPTIONS),
    "a space": lambda: make_vec_env(factory(bad_space=True), range(3), OPTIONS),
    "a space in a worker": lambda: Shard.open(
        lambda: factory(bad_space=True).make_gymnasium(range(3)), OPTIONS, 0, None
    ),
    "a vector in a worker": lambda: EnvFactory.of(vector).make_gymnasium(range(2)),
    "a wrapper": lambda: replace(EnvFactory.of(vector), wrapper=add_previous_step).make(0),
    "the backend": lambda: make_env(factory(), range(2), OPTIONS, WorkerConfig(), "compiled"),
    "the backend of tasks": lambda: TaskDistribution.of(Tracked).open("compiled"),
    "a vector of tasks": lambda: TaskDistribution.of(vector).open("auto"),
    "an unknown range": lambda: TaskDistribution.of(Tracked, vary={"x": (0, 1)}).open("auto"),
    "with_task": lambda: TaskDistribution.of(Tracked).with_task({"length": "long"}),
    "on_task": lambda: TaskDistribution.of(Tracked).on_task(3).make(0),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_while_opening_leaves_nothing_open(made, failure):
    with pytest.raises(InputError):
        FAILURES[failure]()
    assert {env.closed for env in made} == {True}


def test_a_failure_leaves_the_users_own_instance_open():
    env = Tracked(bad_space=True)
    with pytest.raises(InputError):
        make_vec_env(EnvFactory.of(env), range(1), OPTIONS)
    with pytest.raises(InputError):
        TaskDistribution.of(env).open("compiled")
    with pytest.raises(InputError):
        TaskDistribution.of(env).on_task(3).make(0)
    assert not env.closed


def test_one_close_that_raises_leaves_no_other_environment_open(made):
    envs = make_vec_env(factory(bad_close=True), range(3), OPTIONS)
    tasks = TaskDistribution(factory(bad_close=True), {}).open("auto")
    tasks.at(None, 3)
    for owner in (envs, tasks):
        with pytest.raises(OSError, match="will not stop"):
            owner.close()
    assert [env.closed for env in made] == [True] * 6
