"""Compiled environments: many updates in one dispatch, and evaluation on the device."""

import threading

import gymnasium
import jax
import numpy as np
import pytest

import surefoot
from surefoot.base import compile_time
from surefoot.base.compile_time import announce_compilations, compiling, total_compile_seconds
from surefoot.base.errors import NonFiniteError
from surefoot.ppo import blocks
from surefoot.ppo.update import update

from compiled_tasks import CountedResets, Walk
from helpers import rows, same, same_checkpoint, small, train


@pytest.fixture
def dispatches(monkeypatch):
    """The number of updates in each block."""
    counts, original = [], blocks.Block.__init__

    def record(self, outputs, first, count, members):
        counts.append(count)
        original(self, outputs, first, count, members)

    monkeypatch.setattr(blocks.Block, "__init__", record)
    monkeypatch.setattr(blocks, "BLOCK_SECONDS", 1e6)
    return counts


def test_the_size_of_a_block_leaves_no_trace(dispatches, monkeypatch):
    settings = {"learning_rate_schedule": "linear", "eval_episodes": 3, "eval_every": 640}
    train(Walk, 64 * 40, out="long", **settings)
    assert dispatches == [1, 32, 7]
    monkeypatch.setattr(blocks, "BLOCK_SECONDS", 0)
    train(Walk, 64 * 40, out="short", **settings)
    assert set(dispatches[3:]) == {1}
    assert rows("long") == rows("short")
    assert same_checkpoint("long", "short")


def test_a_callback_sees_every_policy_and_stops_inside_a_block(dispatches):
    seen = []

    def stop_at_five(metrics, policy):
        seen.append(policy)
        return metrics["update"] == 5

    stopped = train(Walk, 64 * 20, out="run", callback=stop_at_five)
    assert max(dispatches) > 5
    assert same(stopped, train(Walk, 64 * 5))
    assert same(seen[2], train(Walk, 64 * 3))
    assert same(surefoot.resume("run"), train(Walk, 64 * 20))


def test_nothing_is_transferred_but_at_the_edges_of_blocks(dispatches, monkeypatch):
    train(Walk, 64, eval_episodes=3)  # Tracing may make constants.
    dispatches.clear()
    explicit = []
    for name in ("device_put", "device_get"):
        function = getattr(jax, name)
        monkeypatch.setattr(jax, name, lambda *a, f=function: explicit.append(f) or f(*a))
    with jax.transfer_guard("disallow"):
        train(Walk, 64 * 97, out="run", eval_episodes=3)
        with pytest.raises(RuntimeError, match="Disallowed"):
            jax.jit(abs)(np.zeros(3))
    assert dispatches == [1, 32, 32, 32]
    assert len(rows("run")) == 97
    assert len(explicit) <= 2 * len(dispatches) + 6  # And the start, the evaluation and the end.


def test_a_block_agrees_with_the_update_in_numpy():
    """The traced update finds the values at time limits by a route of its own."""
    logged = []
    policy = train(Walk, 64, callback=lambda metrics, _: logged.append(metrics))
    with surefoot.PPO(Walk, small(), steps=64) as ppo:
        state, batch = ppo.collect(ppo.init())
        assert batch.truncated[:-1].any()
        assert batch.terminated.any()
        key = blocks.HostKey(0, 0)
        learner, metrics = update(state.learner, batch, ppo.hyperparameters(64, 0), key)
    for name, value in metrics.items():
        assert logged[0][name] == pytest.approx(float(value), abs=1e-5), name
    for ours, theirs in zip(*map(jax.tree.leaves, (policy.agent, learner.agent)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_fault_inside_a_block_is_named_and_the_update_before_it_is_kept(dispatches):
    env = Walk(ends=0, breaks_at=41)
    env.max_episode_steps = None
    with pytest.raises(NonFiniteError, match="environment 0, step 161: reward is nan"):
        train(env, 640, out="run")
    assert [row["step"] for row in rows("run")] == [64, 128]
    assert surefoot.load("run").agent.moments.count == 128


def test_only_the_environments_that_are_done_are_reset():
    env = CountedResets()
    with surefoot.PPO(env, small()) as ppo:
        ppo.collect(ppo.init())
    jax.effects_barrier()
    assert len(env.resets) == 4 * 3  # Before the steps 1, 7 and 13 of 16.


def test_another_seed_or_number_compiles_nothing_but_a_changed_environment_does():
    train(Walk, eval_episodes=3)
    compiled = []

    def listen(event, seconds, **_):
        compiled.append(event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        numbers = {"learning_rate": 0.01, "gamma": 0.5, "clip": 0.1, "entropy_weight": 0.1}
        train(Walk, 640, seed=5, env_kwargs={"ends": 0.5}, eval_episodes=3, **numbers)
        assert not any(compiled)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    train(Walk, 64, out="run", env_kwargs={"reward": 2.0, "ends": 0})
    assert rows("run")[0]["episode_return"] == 12


def test_an_id_is_not_even_traced_again():
    train("CartPole-v1")
    before = total_compile_seconds()
    train("CartPole-v1", seed=1, learning_rate=0.1)
    assert total_compile_seconds() == before


def test_evaluation_counts_each_episode_to_its_own_end():
    train(Walk, 64, out="run", eval_episodes=3, info_keys=["time"])
    row = rows("run")[0]
    assert row["eval_return"] == row["eval_length"] == row["eval_info/time"] < 6


def test_evaluation_cuts_episodes_and_checks_them(capsys):
    config = small(eval_episodes=3, eval_max_steps=4)
    surefoot.train(Walk, 64, out="run", config=config, env_kwargs={"ends": 0})
    assert rows("run")[0]["eval_length"] == 4
    assert "cut at 4 steps" in capsys.readouterr().err
    with pytest.raises(
        NonFiniteError, match=r"in evaluation, environment 0, step 4: reward is nan"
    ):
        train(Walk, 64, eval_episodes=3, eval_env_kwargs={"breaks_at": 2, "ends": 0})


@pytest.mark.parametrize(
    "env_id", ["Pendulum-v1", pytest.param("CartPole-v1", marks=pytest.mark.slow)]
)
def test_evaluation_on_the_device_gives_what_the_original_does(env_id):
    train(env_id, 64, out="device", eval_episodes=6)
    train(env_id, 64, out="host", eval_episodes=6, eval_env=lambda: gymnasium.make(env_id))
    for name in ("eval_return", "eval_length"):
        assert rows("device")[0][name] == pytest.approx(rows("host")[0][name], rel=1e-3)


def test_a_long_compilation_is_announced(monkeypatch):
    monkeypatch.setattr(compile_time, "LONG_SECONDS", 0)
    told = threading.Event()
    with announce_compilations(lambda message: "compiling" in message and told.set()), compiling():
        assert told.wait(30)
