import jax
import jax.numpy as jnp
import numpy as np
import pytest

from surefoot.core import losses

both_libraries = pytest.mark.parametrize("xp", [np, jnp])


@pytest.mark.parametrize("clip", [0.1, 0.3])
def test_the_policy_loss_is_the_papers_minimum(clip):
    log_ratio, advantage = np.random.default_rng(0).normal(scale=0.5, size=(2, 200))
    ratio = np.exp(log_ratio)
    plain, clipped = ratio * advantage, np.clip(ratio, 1 - clip, 1 + clip) * advantage
    loss, gradient = jax.value_and_grad(losses.policy_loss)(log_ratio, advantage, clip=clip)
    assert 0 < np.mean(clipped < plain) < 1
    np.testing.assert_allclose(loss, -np.minimum(plain, clipped).mean(), rtol=1e-5)
    np.testing.assert_allclose(gradient, np.where(clipped < plain, 0, -plain / 200), rtol=1e-5)


@pytest.mark.parametrize(("dual_clip", "loss", "slope"), [(None, 5, 5), (3, 3, 0), (6, 5, 5)])
def test_dual_clip_bounds_a_harmful_sample(dual_clip, loss, slope):
    found = jax.value_and_grad(losses.policy_loss)(
        jnp.log(jnp.array([5.0])), jnp.array([-1.0]), clip=0.2, dual_clip=dual_clip
    )
    assert (found[0], found[1][0]) == (pytest.approx(loss), pytest.approx(slope))


@both_libraries
def test_value_clipping_takes_the_maximum_for_each_sample(xp):
    value, old, target = xp.array([[1.0, 1.0], [0.0, 0.0], [1.0, -1.0]])
    # Errors are (0, 4) unclipped and (0.64, 1.44) clipped. The larger mean would give 1.
    assert losses.value_loss(value, old, target, clip=0.2) == pytest.approx((0.64 + 4) / 4)
    assert losses.value_loss(value, old, target) == pytest.approx(1.0)


@both_libraries
def test_the_kl_estimate_is_never_negative_and_finds_the_true_kl(xp):
    assert losses.kl_estimate(xp.array([0.1, 0.2])) > 0  # Where mean(-log ratio) is negative.
    x = np.random.default_rng(0).normal(size=200_000)
    log_ratio = xp.asarray(0.5 * x**2 - 0.5 * (x - 0.3) ** 2)
    assert losses.kl_estimate(log_ratio) == pytest.approx(0.3**2 / 2, rel=0.02)


def test_padding_counts_for_nothing():
    x, valid = jnp.array([0.5, -0.1, 99.0]), jnp.array([True, True, False])
    for loss in (
        lambda x, **k: losses.policy_loss(x, -x, clip=0.2, **k),
        lambda x, **k: losses.value_loss(x, 0 * x, -x, clip=0.2, **k),
        lambda x, **k: losses.clip_fraction(x, clip=0.2, **k),
        losses.kl_estimate,
    ):
        assert loss(x, valid=valid) == pytest.approx(float(loss(x[:2])))
        assert jax.grad(loss)(x, valid=valid)[2] == 0
