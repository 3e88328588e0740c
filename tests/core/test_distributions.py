import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete, Tuple
from scipy import special, stats

from surefoot.core.distributions import MASKED_LOGIT, Categorical, Gaussian, Joint
from surefoot.envs.actions import ActionLayout

MEAN, LOG_STD, LOGITS = np.array([0.5, -2.0]), np.array([0.3, -1.0]), np.array([1.0, -1.0, 0.2])


def joint(count):
    gaussian = Gaussian(jnp.tile(MEAN, (count, 1)), jnp.asarray(LOG_STD))
    return Joint(gaussian, Categorical(jnp.tile(LOGITS, (count, 1, 1))))


def test_log_probability_and_entropy_match_scipy():
    normal, chances = stats.norm(MEAN, np.exp(LOG_STD)), special.softmax(LOGITS)
    log_prob = normal.logpdf([0.1, -1.5]).sum() + np.log(chances[2])
    np.testing.assert_allclose(joint(1).log_prob(jnp.array([[0.1, -1.5, 2]])), log_prob, rtol=1e-5)
    np.testing.assert_allclose(
        joint(1).entropy(), normal.entropy().sum() + stats.entropy(chances), rtol=1e-5
    )


def test_samples_follow_the_distribution_and_no_noise_gives_the_mode():
    layout = ActionLayout(Tuple([Box(-1, 1, (2,)), Discrete(3)]), rescale=True)
    samples = np.asarray(
        joint(50_000).sample(layout.draw_noise(np.random.default_rng(0), (50_000,)))
    )
    np.testing.assert_allclose(samples[:, :2].mean(0), MEAN, atol=0.02)
    np.testing.assert_allclose(samples[:, :2].std(0), np.exp(LOG_STD), rtol=0.02)
    np.testing.assert_allclose(
        np.bincount(samples[:, 2].astype(int)) / 50_000, special.softmax(LOGITS), atol=0.01
    )
    np.testing.assert_allclose(joint(1).sample(layout.zero_noise((1,))), [[*MEAN, 0]])


def test_an_excluded_option_has_no_entropy():
    np.testing.assert_allclose(
        Categorical(jnp.array([[0.0, MASKED_LOGIT, 0.0]])).entropy(), np.log(2), rtol=1e-6
    )
