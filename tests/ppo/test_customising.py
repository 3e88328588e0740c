"""Users' own networks, optimisers, callbacks and loops."""

from pathlib import Path

import equinox as eqx
import jax
import optax
import pytest

import surefoot

from compiled_tasks import Hold
from helpers import rows, same, small, train
from tasks import Match


class Network(eqx.Module):
    actor: eqx.nn.MLP
    critic: eqx.nn.MLP
    dropout: eqx.nn.Dropout

    def __init__(self, inputs, outputs, key, width=16):
        first, second = jax.random.split(key)
        self.actor = eqx.nn.MLP(inputs, outputs, width, 1, key=first)
        self.critic = eqx.nn.MLP(inputs, "scalar", width, 1, key=second)
        self.dropout = eqx.nn.Dropout(0.5)

    def __call__(self, x):
        return self.actor(self.dropout(x)), self.critic(x)


def build(inputs, outputs, key):
    return Network(inputs, outputs, key)


def test_a_users_network_and_optimiser_learn_save_and_load():
    policy = train(
        Match,
        1280,
        out="run",
        network=build,
        optimizer=optax.adamw,
        learning_rate=0.01,
        critic_learning_rate=0.02,
    )
    assert policy.predict([5, 6, 7])[0].tolist() == [-1, 0, 1]
    assert policy.value(5) == pytest.approx(1, abs=0.2)
    for network in (build, Network(3, 3, jax.random.key(9))):
        assert same(surefoot.load("run", network), policy)
    with pytest.raises(ValueError, match="Pass it again"):
        surefoot.load("run")
    with pytest.raises(ValueError, match=r"is \(16,\), but here it is \(4,\)"):
        surefoot.load("run", Network(3, 3, jax.random.key(0), width=4))


@pytest.mark.slow
def test_resume_imports_what_has_a_name_and_asks_for_the_rest():
    unnamed = {
        "env": lambda: Match(),
        "network": Network(3, 3, jax.random.key(0)),
        "optimizer": optax.sgd(0.1, 0.9),
    }
    train(**unnamed, out="run")
    for name in unnamed:
        with pytest.raises(ValueError, match=f"pass it again: {name}="):
            surefoot.resume("run", 192, **unnamed | {name: None})
    surefoot.resume("run", 192, **unnamed)
    train(Match, out="named", optimizer=optax.rmsprop)
    surefoot.resume("named", 192)
    assert rows("run")[-1]["step"] == rows("named")[-1]["step"] == 192


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"network": lambda i, o, key: Network(i, o + 1, key)},
            r"shapes \(\(3,\), \(\)\), but it returns \(\(4,\)",
        ),
        ({"network": lambda *_: "text"}, "must be a callable Equinox module"),
        ({"network": build, "recurrent": True}, "needs a network with a `memory_size`"),
        ({"optimizer": optax.sgd(0.1), "critic_learning_rate": 0.1}, "rate is already set"),
    ],
)
def test_an_unusable_network_or_optimiser_is_refused_early(arguments, message):
    with pytest.raises(ValueError, match=message):
        train(Match, out="run", **arguments)
    assert not Path("run").exists()


def test_a_callback_can_stop_the_run():
    policy = train(Match, 10_000, out="run", callback=lambda metrics, _: metrics["update"] == 3)
    assert len(rows("run")) == 3
    assert same(surefoot.load("run"), policy)


@pytest.mark.parametrize(("steps", "left"), [(None, 1), (200_000, 0.25), (180_000, 1)])
def test_a_loop_cools_down_only_toward_a_stated_end(steps, left):
    with surefoot.PPO(Match, small(learning_rate_schedule="cooldown"), steps=steps) as ppo:
        _, metrics = ppo.update(*ppo.collect(ppo.init(steps=180_000)))
    assert metrics["learning_rate"] == pytest.approx(left * ppo.config.learning_rate)


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
def test_the_log_std_stops_at_its_floor_unless_it_starts_below(backend):
    def log_std(first, floor):
        settings = {"initial_log_std": first, "min_log_std": floor, "learning_rate": 0.02}
        return train(Hold, 640, backend=backend, **settings).agent.log_std.item()

    assert log_std(-1, -20) < -1.15
    assert log_std(-1, -1.1) == pytest.approx(-1.1, abs=0.02)
    assert log_std(-1, 0) == log_std(-1, -20)


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
def test_the_entropy_bonus_raises_the_log_std_no_further_than_its_ceiling(backend):
    def log_std(ceiling):
        settings = {"entropy_weight": 5, "max_log_std": ceiling, "learning_rate": 0.02}
        return train(Hold, 640, backend=backend, **settings).agent.log_std.item()

    assert log_std(20) > 0.2
    assert log_std(0) == 0
    assert log_std(-1) == log_std(20)


@pytest.mark.parametrize("env", [Match, "CartPole-v1"])
def test_driving_the_loop_by_hand_equals_train(env):
    with surefoot.PPO(env, small(learning_rate_schedule="cosine"), steps=192) as ppo:
        state = ppo.init(seed=3)
        while state.steps < ppo.steps:
            state, batch = ppo.collect(state)
            state, _ = ppo.update(state, batch)
    evaluation = {"eval_episodes": 2, "eval_every": 64, "end_on_best": False}
    assert same(
        ppo.policy(state), train(env, 192, seed=3, learning_rate_schedule="cosine", **evaluation)
    )
