"""The update under JAX's transformations, against plain calls of it."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import TypeCheckError

import surefoot
from surefoot.base.compile_time import total_compile_seconds
from surefoot.core.losses import policy_loss
from surefoot.ppo.update import update

from helpers import small

CASES = {
    "plain": {},
    "recurrent and curious": {"recurrent": True, "lstm_size": 4, "curiosity": "rnd"},
    "every term": {
        "curiosity": "forward",
        "curiosity_learning_rate": None,
        "critic_learning_rate": 0.01,
        "dual_clip": 3,
        "value_clip": 0.2,
        "kl_weight": 0.1,
        "target_kl": 1,
    },
}
KEY = jax.random.key(0)


def collect(settings):
    """A state, a rollout in which episodes end, and hyperparameters."""
    config = small(hidden_sizes=(8,), curiosity_hidden_sizes=(8,), learning_rate=0.01, **settings)
    with surefoot.PPO("CartPole-v1", config) as ppo:
        state, batch = ppo.collect(ppo.init())
        assert batch.ended.any()
        return state.learner, batch, ppo.hyperparameters(state.steps, state.updates)


def assert_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize(
    "case",
    [
        "plain",
        pytest.param("recurrent and curious", marks=pytest.mark.slow),
        pytest.param("every term", marks=pytest.mark.slow),
    ],
)
def test_under_jit_it_gives_what_a_plain_call_does(case):
    arguments = *collect(CASES[case]), KEY
    assert_close(jax.jit(update)(*arguments), update(*arguments))


def test_under_scan_it_gives_what_a_loop_does():
    state, batch, hyperparameters = collect({})
    keys = jax.random.split(KEY, 3)
    scanned, metrics = jax.lax.scan(
        lambda state, key: update(state, batch, hyperparameters, key), state, keys
    )
    losses = []
    for key in keys:
        state, row = update(state, batch, hyperparameters, key)
        losses.append(row["loss"])
    assert_close((scanned, list(metrics["loss"])), (state, losses))


def test_under_vmap_each_member_has_its_own_hyperparameters_and_key():
    state, batch, hyperparameters = collect({})
    other = replace(
        hyperparameters,
        optimizer=replace(hyperparameters.optimizer, learning_rate=0.03),
        gamma=0.5,
        clip=0.05,
        entropy_weight=0.1,
    )
    members, keys = (hyperparameters, other), jax.random.split(KEY)
    stacked = jax.tree.map(lambda *values: jnp.array(values), *members)
    together = jax.vmap(update, (None, None, 0, 0))(state, batch, stacked, keys)
    for index, member in enumerate(members):
        found = jax.tree.map(lambda x, index=index: x[index], together)
        assert_close(found, update(state, batch, member, keys[index]))
    assert np.ptp(together[1]["value_loss"]) > 0.01


def test_another_numeric_hyperparameter_compiles_nothing():
    state, batch, hyperparameters = collect({})
    first = update(state, batch, hyperparameters, KEY)[1]
    compiled = total_compile_seconds()
    optimizer = replace(hyperparameters.optimizer, learning_rate=0.1, max_gradient_norm=2.0)
    other = replace(hyperparameters, optimizer=optimizer, clip=0.1, value_weight=0.3)
    assert update(state, batch, other, KEY)[1]["loss"] != first["loss"]
    assert total_compile_seconds() == compiled


def test_the_shapes_in_annotations_are_checked_while_the_tests_run():
    with pytest.raises(TypeCheckError):
        policy_loss(np.zeros(3), np.zeros((3, 1)), clip=0.2)
