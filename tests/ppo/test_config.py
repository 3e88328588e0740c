import pytest

from surefoot import PPOConfig, SurefootError
from surefoot.ppo.presets import PRESETS


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"minibatch_size": 100},
            "minibatch_size=100 must divide .* = 2048. Try minibatch_size=128",
        ),
        ({"gamma": 1.5}, "gamma=1.5 must be from 0 to 1. Try gamma=0.99"),
        ({"learning_rate": float("nan")}, "must be a finite number"),
        (
            {"learning_rate": "0,001"},
            "must be a finite number. Try learning_rate=0.0005",
        ),
        ({"epochs": 2.5}, "must be a whole number"),
        ({"epochs": True}, "must be a whole number"),
        ({"epochs": 10**400}, "must be a whole number"),
        ({"num_envs": 0}, "must be at least 1"),
        ({"dual_clip": 1}, "must be above 1. Try dual_clip=3"),
        ({"backend": "jax"}, "one of 'auto', 'compiled', 'gymnasium'"),
        ({"hidden_sizes": []}, "one or more numbers"),
        ({"workers": 16}, "Try num_envs=16"),
        ({"step_timeout": 5}, "Try workers=1"),
        ({"rollout_steps": 10**9}, "within 16,777,216"),
        ({"recurrent": True, "sequence_length": 7}, "Try sequence_length=8"),
    ],
)
def test_an_impossible_config_gives_the_value_the_rule_and_a_fix(settings, message):
    with pytest.raises(ValueError, match=message) as caught:
        PPOConfig(**settings)
    assert isinstance(caught.value, SurefootError)


def test_values_take_their_declared_types():
    config = PPOConfig(
        eval_every=1e5,
        gamma="0.99",
        eval_max_steps="10k",
        hidden_sizes=[8],
        activation="ReLU",
        max_gradient_norm="none",
    )
    assert config == PPOConfig(
        eval_every=100_000, hidden_sizes=(8,), activation="relu", max_gradient_norm=None
    )
    assert isinstance(config.eval_every, int)


@pytest.mark.parametrize("env", PRESETS)
def test_a_preset_is_valid_and_can_be_changed(env):
    config = PPOConfig.preset(env, gamma=0.9)
    assert (config.gamma, config.learning_rate) == (0.9, PRESETS[env].settings["learning_rate"])


def test_unknown_presets_and_settings_suggest_near_ones():
    with pytest.raises(ValueError, match="Did you mean Hopper-v5"):
        PPOConfig.preset("Hopper-v4")
    with pytest.raises(ValueError, match="Did you mean gamma"):
        PPOConfig.preset("Hopper-v5", gama=0.9)
