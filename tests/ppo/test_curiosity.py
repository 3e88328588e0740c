import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium.vector import SyncVectorEnv

import surefoot

from helpers import rows, same, same_checkpoint, small, train
from tasks import Aim, Counter, Television

KINDS = ["forward", "rnd", "ensemble"]


class Probe(eqx.Module):
    """Pays for the action that it is shown, and learns a weight of 3."""

    weight: jax.Array

    def __init__(self, *_):
        self.weight = jnp.zeros(())

    def __call__(self, observation, action, successor):
        return action[-1], 0.5 * (self.weight - 3) ** 2


def updates(env, count, config, **arguments):
    with surefoot.PPO(env, config, **arguments) as ppo:
        state = ppo.init()
        for _ in range(count):
            before, batch = ppo.collect(state)
            state, metrics = ppo.update(before, batch)
            yield before.learner, batch, state.learner, metrics


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("env", ["CartPole-v1", Aim])
def test_a_weight_of_zero_is_exactly_plain_ppo(env, kind):
    plain = train(env, 192)
    assert same(train(env, 192, curiosity=kind, curiosity_weight=0), plain)
    assert not same(train(env, 192, curiosity=kind), plain)


@pytest.mark.parametrize("target", ["difference", "next"])
def test_the_forward_bonus_is_the_error_before_learning(target):
    config = small(curiosity="forward", curiosity_target=target, curiosity_hidden_sizes=[8])
    ((before, batch, _, metrics),) = updates("Pendulum-v1", 1, config)
    now, after = (x.reshape(64, 3).astype(float) for x in (batch.observation, batch.successor))
    wanted = after - now if target == "difference" else after
    x = np.hstack([(now - after.mean(0)) / after.std(0), batch.action.reshape(64, 1).clip(-1, 1)])
    first, last = before.curiosity.model.layers
    error = np.maximum(x @ first.weight.T, 0) @ last.weight.T - (
        wanted - wanted.mean(0)
    ) / wanted.std(0)
    assert metrics["curiosity_bonus"] == pytest.approx(0.5 * np.mean(error**2), rel=1e-3)


def test_the_bonus_is_weighted_scaled_along_time_and_kept_apart():
    config = small(gamma=0.9, curiosity_weight=2, curiosity_schedule="linear")
    total, totals = np.zeros(4), []
    for number, (_, batch, _, metrics) in enumerate(
        updates(Counter, 2, config, curiosity_model=Probe, steps=128)
    ):
        bonus = batch.action[..., 0]
        totals += [total := 0.9 * total + row for row in bonus]
        expected = (2, 1)[number] * bonus.mean() / np.std(totals)
        assert metrics["curiosity_reward"] == pytest.approx(expected, rel=1e-4)
        assert (batch.reward == 1).all()
        assert metrics["episode_return"] == 5


def test_a_model_sees_the_action_as_the_environment_did():
    ((_, batch, _, metrics),) = updates(Aim, 1, small(initial_log_std=2), curiosity_model=Probe)
    assert metrics["curiosity_bonus"] == pytest.approx(batch.action.clip(-1, 1).mean(), abs=1e-5)


@pytest.mark.parametrize("env", [Counter, lambda: SyncVectorEnv([Counter] * 4)])
def test_a_reset_is_never_seen_as_a_transition(env):
    *_, (_, _, learner, metrics) = updates(env, 30, small(curiosity="forward"))
    _, mean, variance = learner.curiosity.change_moments
    assert (mean, variance) == (pytest.approx(1), pytest.approx(0, abs=1e-9))
    assert metrics["curiosity_bonus"] < 0.01


def test_with_no_extrinsic_weight_only_the_bonus_counts():
    class Contrary(Counter):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, -100.0 * action, *rest

    for weight, action in ((0, 1), (100, 0)):
        policy = train(
            Contrary, 1280, curiosity_model=Probe, extrinsic_weight=weight, learning_rate=0.003
        )
        assert policy.predict([1])[0] == action


@pytest.mark.parametrize(("rate", "moved"), [(0.2, 0.2 * 0.25 * 3), (None, 0.1 * 0.25 * 3)])
def test_the_model_learns_with_its_own_or_the_shared_optimiser(rate, moved):
    def step(norm):
        config = small(
            epochs=1,
            curiosity_epochs=1,
            minibatch_size=64,
            learning_rate=0.1,
            max_gradient_norm=norm,
            curiosity_learning_rate=rate,
            curiosity_loss_weight=0.25,
        )
        ((_, _, learner, metrics),) = updates(
            Counter, 1, config, curiosity_model=Probe, optimizer=optax.sgd
        )
        assert metrics["curiosity_loss"] == 4.5
        return float(learner.curiosity.model.module.weight)

    assert step(None) == pytest.approx(moved)
    assert 0 < step(0.01) <= 0.01 * (rate or 0.1) * 1.001  # It does not escape clipping.


def test_rnd_pays_for_what_is_new_and_leaves_its_target_alone():
    first, *_, last = updates(Counter, 20, small(curiosity="rnd"), optimizer=optax.adamw)
    assert last[3]["curiosity_bonus"] < first[3]["curiosity_bonus"] / 20
    assert same(first[0].curiosity.rnd_target, last[2].curiosity.rnd_target)


@pytest.mark.slow
def test_the_ensemble_loses_interest_in_noise_and_the_forward_model_does_not():
    def watch(kind):
        config = small(
            curiosity=kind,
            curiosity_schedule="constant",
            rollout_steps=128,
            minibatch_size=128,
            learning_rate=1e-3,
            gamma=0.5,
            normalize_advantages="minibatch",
            entropy_weight=0,
        )
        found = [
            (np.mean(b.action == 0), m["curiosity_bonus"])
            for _, b, _, m in updates(Television, 60, config)
        ]
        watched, bonus = np.transpose(found)
        return watched[-5:].mean(), bonus[-5:].mean() / bonus[0]

    (hooked, lasting), (bored, fading) = watch("forward"), watch("ensemble")
    assert hooked > 0.9
    assert lasting > 0.2
    assert bored < 0.6
    assert fading < lasting / 5


@pytest.mark.parametrize(("kind", "rate"), [("forward", None), ("rnd", 1e-3), ("ensemble", 1e-3)])
def test_curiosity_is_checkpointed(kind, rate):
    settings = {"curiosity": kind, "curiosity_learning_rate": rate, "curiosity_target": "next"}
    train("CartPole-v1", 256, out="whole", **settings)
    train("CartPole-v1", 256, out="parts", callback=lambda *_: True, **settings)
    surefoot.resume("parts")
    assert same_checkpoint("parts", "whole")
    assert rows("parts") == rows("whole")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"curiosity": "custom"}, "must come with a curiosity_model"),
        ({"curiosity": "rnd", "curiosity_model": Probe}, "when curiosity_model is given"),
        ({"curiosity_model": type("Odd", (Probe,), {"__call__": lambda *x: x[1]})}, "two numbers"),
    ],
)
def test_a_model_and_the_config_must_agree(arguments, message):
    with pytest.raises(ValueError, match=message):
        train(Counter, **arguments)
