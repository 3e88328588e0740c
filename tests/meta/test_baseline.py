import numpy as np
import pytest

import surefoot
from surefoot.meta import baseline
from surefoot.ppo.batch import Batch


def episodes(reward, lengths, terminated=False):
    time = np.arange(len(reward))[:, None]
    valid, last = time < lengths, time == np.subtract(lengths, 1)
    blank = Batch._make([None] * len(Batch._fields))
    ends = {"terminated": last & terminated, "truncated": last & (not terminated)}
    return blank._replace(reward=np.asarray(reward) * valid, valid=valid, **ends)


def test_returns_and_advantages_worked_by_hand():
    batch = episodes([[1.0, 4.0], [2.0, 9.0]], [2, 1])
    returns = baseline.discounted_returns(batch, 0.5)
    np.testing.assert_allclose(returns, [[2, 4], [2, 0]])
    config, value = surefoot.MetaConfig(gamma=0.5, gae_lambda=0.5), np.ones((2, 2))
    found = baseline.advantages(batch, returns, value, np.zeros(2), config)
    np.testing.assert_allclose(found[batch.valid], [0.5 + 0.25 * 1, 3, 1])


@pytest.mark.parametrize(("finite", "expected"), [(True, [1.75, 1.5, 1]), (False, [2, 2, 2])])
def test_the_horizon_ends_the_return_only_if_it_is_finite(finite, expected):
    batch, config = (
        episodes(np.ones((3, 4)), [3] * 4),
        surefoot.MetaConfig(gamma=0.5, finite_horizon=finite),
    )
    returns, seen = baseline.discounted_returns(batch, 0.5), np.zeros((3, 4, 1))
    value, last = baseline.linear_values(batch, returns, seen, seen[0], config)
    np.testing.assert_allclose(value[:, 0], expected, rtol=1e-3)
    np.testing.assert_allclose(
        baseline.advantages(batch, returns, value, last, config), 0, atol=1e-3
    )


def test_the_linear_baseline_is_least_squares_on_its_features():
    rng = np.random.default_rng(0)
    batch, seen = (
        episodes(rng.normal(size=(20, 5)), [20, 3, 9, 20, 14]),
        rng.normal(size=(20, 5, 2)),
    )
    returns = baseline.discounted_returns(batch, 0.9)
    value, _ = baseline.linear_values(batch, returns, seen, seen[0], surefoot.MetaConfig())
    x, t = seen[batch.valid], np.nonzero(batch.valid)[0] / 100
    features = np.column_stack([x, x**2, t, t**2, t**3, np.ones_like(t)])
    fitted = features @ np.linalg.lstsq(features, returns[batch.valid])[0]
    np.testing.assert_allclose(value[batch.valid], fitted, atol=2e-3)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_advantages_are_standard_at_any_scale_of_reward(scale):
    valid = np.array([True, True, False])
    found = baseline.standard_advantages(scale * np.array([1, 3, 0.0]), np.full(3, scale), valid)
    np.testing.assert_allclose(found, [-1, 1, 0], atol=1e-5)


def test_rounding_errors_are_not_blown_up_into_advantages():
    noise, valid = np.array([1e-9, -1e-9]), np.ones(2, bool)
    assert not baseline.standard_advantages(noise, np.ones(2), valid).any()
