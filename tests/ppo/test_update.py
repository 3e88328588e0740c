"""One update, checked against arithmetic done here, and each option's effect on it."""

import gymnasium
import jax
import numpy as np
import optax
import pytest
from scipy import stats

import surefoot
from surefoot.base.errors import NonFiniteError
from surefoot.core.sgd import HostKey, minibatch_indices

from helpers import rows, same, small, train
from tasks import Aim, Counter

RAW = {"normalize_rewards": False, "normalize_observations": False, "rescale_actions": False}


def one_update(env="Pendulum-v1", optimizer=None, **settings):
    """The policies before and after, the batch and the metrics."""
    with surefoot.PPO(env, small(backend="gymnasium", **settings), optimizer=optimizer) as ppo:
        state, batch = ppo.collect(ppo.init())
        new, metrics = ppo.update(state, batch)
        return ppo.policy(state), ppo.policy(new), batch, metrics


def distance(a, b):
    return float(optax.tree.norm(optax.tree.sub(a, b)))


def moves(**arguments):
    """How far one SGD step takes the actor and the critic."""
    before, after, *_ = one_update(optimizer=optax.sgd, epochs=1, minibatch_size=64, **arguments)
    old, new = before.agent.network, after.agent.network
    actor = distance((old.actor, before.agent.log_std), (new.actor, after.agent.log_std))
    return actor, distance(old.critic, new.critic)


def flat(array):
    return array.reshape(-1, *array.shape[2:])


def reference_targets(policy, batch, gamma, lam):
    value, next_value = (
        policy.value(flat(x)).reshape(16, 4) for x in (batch.observation, batch.successor)
    )
    advantage = np.zeros((17, 4))
    for t in reversed(range(16)):
        error = batch.reward[t] + gamma * ~batch.terminated[t] * next_value[t] - value[t]
        advantage[t] = error + gamma * lam * ~batch.ended[t] * advantage[t + 1]
    return advantage[:16].ravel(), (advantage[:16] + value).ravel()


@pytest.mark.parametrize(
    ("settings", "advantage_lambda", "target_lambda"),
    [({}, 0.95, 0.95), ({"gae": False}, 1, 1), ({"value_target": "returns"}, 0.95, 1)],
)
def test_the_metrics_are_what_the_formulas_give(settings, advantage_lambda, target_lambda):
    def env():
        return gymnasium.make("Pendulum-v1", max_episode_steps=6)

    before, after, batch, metrics = one_update(
        env,
        epochs=1,
        minibatch_size=64,
        learning_rate=0.01,
        entropy_weight=0.1,
        value_weight=0.7,
        normalize_advantages="off",
        **RAW,
        **settings,
    )
    advantage = reference_targets(before, batch, 0.99, advantage_lambda)[0]
    target = reference_targets(before, batch, 0.99, target_lambda)[1]
    observation, action = flat(batch.observation), flat(batch.action)
    ratio = np.exp(after.log_prob(observation, action) - before.log_prob(observation, action))
    surrogate = np.minimum(ratio * advantage, np.clip(ratio, 0.8, 1.2) * advantage).mean()
    old, new = (0.5 * np.mean((p.value(observation) - target) ** 2) for p in (before, after))
    entropy = stats.norm.entropy(scale=np.exp(surefoot.PPOConfig.initial_log_std))
    expected = {
        "policy_loss": -advantage.mean(),
        "value_loss": old,
        "entropy": entropy,
        "loss": -advantage.mean() + 0.7 * old - 0.1 * entropy,
        "explained_variance": 1 - np.var(target - before.value(observation)) / np.var(target),
        "policy_loss_change": advantage.mean() - surrogate,
        "value_loss_change": new - old,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=2e-3, abs=1e-5)


def test_logged_losses_are_means_over_exactly_the_steps_taken():
    still = {"learning_rate": 1e-12, "normalize_advantages": "rollout"}
    once, often = (
        one_update(epochs=e, minibatch_size=m, **still)[3] for e, m in ((1, 64), (3, 16))
    )
    assert (once["gradient_steps"], often["gradient_steps"]) == (1, 12)
    for name in ("loss", "value_loss", "entropy"):
        assert often[name] == pytest.approx(once[name], rel=1e-5)
    assert often["policy_loss"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
def test_the_update_sees_the_policy_that_acted_while_statistics_move(backend):
    with surefoot.PPO("Pendulum-v1", small(backend=backend, initial_log_std=-12)) as ppo:
        state = ppo.init()
        for _ in range(3):
            state, batch = ppo.collect(state)
            # With next to no noise, the actions are the policy's means under frozen statistics.
            means = ppo.policy(state).predict(flat(batch.observation))[0]
            np.testing.assert_allclose(2 * flat(batch.action).clip(-1, 1), means, atol=1e-4)
            state, _ = ppo.update(state, batch)
    assert state.learner.agent.moments.count == 192


def test_the_first_minibatch_has_a_ratio_of_one():
    train("Pendulum-v1", 192, out="run", epochs=1, minibatch_size=64, learning_rate=0.01)
    assert all(row["clip_fraction"] == 0 and row["kl"] < 1e-10 for row in rows("run"))


def test_an_update_is_pure():
    with surefoot.PPO(Aim, small()) as ppo:
        state, batch = ppo.collect(ppo.init())
        copies = jax.tree.map(np.array, (state, batch))
        assert same(ppo.update(state, batch), ppo.update(state, batch))
        assert same((state, batch), copies)


def test_a_one_sample_rollout_learns_something_finite():
    before, after, _, metrics = one_update(num_envs=1, rollout_steps=1, minibatch_size=1)
    assert np.isfinite(metrics["loss"])
    assert 0 < distance(before.agent.network.actor, after.agent.network.actor) < 1


def test_one_optimiser_clips_the_whole_gradient():
    assert np.hypot(*moves(learning_rate=1.0, max_gradient_norm=0.01)) == pytest.approx(
        0.01, rel=1e-3
    )


def test_separate_optimisers_have_their_own_rates_and_clipping():
    found = moves(learning_rate=1.0, critic_learning_rate=3.0, max_gradient_norm=0.01)
    assert found == pytest.approx((0.01, 0.03), rel=1e-3)


@pytest.mark.parametrize("critic_rate", [None, 0.1])
def test_the_value_weight_scales_the_critics_gradient(critic_rate):
    common = {"learning_rate": 0.1, "critic_learning_rate": critic_rate, "max_gradient_norm": None}
    (actor, critic), halved = moves(**common), moves(value_weight=0.5, **common)
    assert halved == pytest.approx((actor, critic / 2), rel=1e-3)


def test_value_clipping_has_its_own_range():
    def drift(**settings):
        before, after, batch, _ = one_update(
            Counter, epochs=30, learning_rate=1e-3, **RAW, **settings
        )
        return np.mean(after.value(flat(batch.observation)) - before.value(flat(batch.observation)))

    free = drift()
    assert drift(value_clip=0.05) < free / 2
    assert drift(value_clip=100, clip=0.01) == pytest.approx(free, rel=0.1)


def test_kl_penalty_and_early_stop_hold_the_policy_back():
    bold = {"epochs": 20, "learning_rate": 0.01, "clip": 5}
    free, penalised, stopped = (
        one_update(**bold, **k)[3] for k in ({}, {"kl_weight": 20}, {"target_kl": 0.01})
    )
    assert penalised["kl"] < free["kl"] / 5
    assert 1 <= stopped["gradient_steps"] < 10 < free["gradient_steps"]


def test_the_minibatch_that_stops_an_update_takes_no_step():
    stopped = one_update(epochs=5, minibatch_size=64, learning_rate=0.01, target_kl=1e-9)[1]
    single = one_update(epochs=1, minibatch_size=64, learning_rate=0.01)[1]
    assert distance(stopped.agent.network, single.agent.network) < 1e-5


def test_dual_clip_reaches_the_update():
    bold = {"epochs": 20, "learning_rate": 0.01}
    assert not same(one_update(**bold, dual_clip=1.01)[1], one_update(**bold)[1])


def test_the_entropy_bonus_widens_the_policy():
    after = one_update(entropy_weight=100, initial_log_std=0, learning_rate=3e-4)[1]
    assert after.agent.log_std == pytest.approx(4 * 3e-4, rel=0.05)


def test_schedules_reach_the_update():
    fading = {"entropy_weight": 0.4, "entropy_schedule": "linear", "entropy_decay": 0.5}
    weights = []
    train(
        Aim,
        256,
        out="run",
        optimizer=optax.sgd(1.0),
        learning_rate_schedule="linear",
        epochs=1,
        minibatch_size=64,
        max_gradient_norm=0.01,
        **fading,
        callback=lambda _, p: weights.append((p.agent.network, p.agent.log_std)),
    )
    assert [row["entropy_weight"] for row in rows("run")] == pytest.approx(
        [0.4, 0.15, 0.05, 0.0125]
    )
    assert list(map(distance, weights, weights[1:])) == pytest.approx(
        [0.0075, 0.005, 0.0025], rel=1e-3
    )
    brisk = {"learning_rate": 0.002, "initial_log_std": 0, "normalize_advantages": "minibatch"}
    for schedule in ("constant", "linear"):
        train(Aim, 640, out=schedule, clip_schedule=schedule, **brisk)
    assert rows("linear")[-1]["clip_fraction"] > rows("constant")[-1]["clip_fraction"] + 0.1


def test_rewards_are_scaled_by_the_spread_of_the_discounted_return():
    _, after, _, metrics = one_update(lambda: Counter(length=2), gamma=0.5)
    assert after.agent.return_moments.std == pytest.approx(np.std([1, 1.5]))
    assert metrics["episode_return"] == 2


def test_each_epoch_uses_every_sample_once():
    epochs = minibatch_indices(HostKey(0, 0), "test", (16, 4), size=32, epochs=2).reshape(2, 64)
    np.testing.assert_array_equal(np.sort(epochs), [range(64)] * 2)
    assert (epochs[0] != epochs[1]).any()


def test_a_non_finite_loss_stops_the_run_and_saves_no_bad_weights():
    with pytest.raises(NonFiniteError, match=r"Aim, step 64: \w+_loss is (nan|inf)"):
        train(Aim, out="run", learning_rate=1e30)
    assert np.isfinite(surefoot.load("run").value(np.array([2000.0])))
