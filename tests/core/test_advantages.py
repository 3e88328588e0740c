import jax
import numpy as np
import pytest

from surefoot.core.advantages import generalized_advantage, running_sum


@pytest.mark.parametrize(("terminal", "expected"), [(False, (1.985, 2.3)), (True, (1.175, 0.5))])
def test_a_time_limit_bootstraps_and_a_terminal_state_does_not(terminal, expected):
    last = np.array([False, True])
    reward, value, next_value = np.array([[1, 1], [0.5, 0.5], [0.5, 2]])
    ends = last & terminal, last & (not terminal)
    found = generalized_advantage(reward, value, next_value, *ends, gamma=0.9, lam=0.5)
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("length", [1, 2, 37])
def test_gae_equals_its_recursion(length, compiled):
    rng = np.random.default_rng(length)
    reward, value, next_value = rng.normal(size=(3, length, 4))
    terminated, truncated, padding = rng.random((3, length, 4)) < 0.1
    expected = np.zeros((length + 1, 4))
    for t in reversed(range(length)):
        error = reward[t] + 0.9 * ~terminated[t] * next_value[t] - value[t]
        expected[t] = ~padding[t] * (
            error + 0.72 * ~(terminated[t] | truncated[t]) * expected[t + 1]
        )
    estimate = jax.jit(generalized_advantage) if compiled else generalized_advantage
    found = estimate(
        reward, value, next_value, terminated, truncated, gamma=0.9, lam=0.8, valid=~padding
    )
    np.testing.assert_allclose(found, expected[:-1], atol=1e-5)


def test_lambda_one_gives_plain_returns():
    value, no = np.array([7.0, -3.0, 0.5, 8.0]), np.zeros(3, bool)
    found = generalized_advantage(
        np.array([1.0, 2, 4]), value[:3], value[1:], no, no, gamma=0.5, lam=1
    )
    np.testing.assert_allclose(found + value[:3], [1 + 1 + 1 + 1, 2 + 2 + 2, 4 + 4])


def test_running_sums_go_along_time_and_restart():
    ended = np.array([[False, False], [True, False], [False, True]])
    carry, sums = running_sum(np.array([4.0, 0.0]), np.ones((3, 2)), ended, discount=0.5)
    np.testing.assert_allclose(sums.T, [[3, 2.5, 1], [1, 1.5, 1.75]])
    np.testing.assert_allclose(carry, [1, 0])
