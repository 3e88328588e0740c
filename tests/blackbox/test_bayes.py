"""Bayesian optimisation, and its Gaussian process against scikit-learn's."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import integrate, optimize, stats
from scipy.spatial.distance import pdist
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import surefoot
from surefoot.blackbox.solvers.bayes import log_expected_improvement
from surefoot.blackbox.solvers.gaussian_process import (
    GaussianProcess,
    Prior,
    matern,
    squared_exponential,
)

pytestmark = pytest.mark.filterwarnings("error")
BOX = [(-3, 2.5), (-2, 3)]


def camel(x):
    """Two of its six minima are -1.0316285."""
    a, b = x
    return (4 - 2.1 * a**2 + a**4 / 3) * a**2 + a * b + 4 * (b**2 - 1) * b**2


@pytest.mark.parametrize(("kernel", "nu"), [(matern, 2.5), (squared_exponential, np.inf)])
def test_the_posterior_and_the_likelihoods_gradient(kernel, nu):
    points, new = np.random.default_rng(0).random((2, 12, 3))
    values, parameters = np.sin(points @ [3, 1, 2]), np.log([0.4, 1.5, 0.8, 1e-3])

    def process(parameters):
        prior = Prior(kernel, 1, 1, 0)
        return GaussianProcess(points, values, np.zeros(3, bool), prior, parameters)

    ours = process(parameters)
    covariance = ours.variance * kernels.Matern([0.4, 1.5, 0.8], nu=nu)
    theirs = GaussianProcessRegressor(covariance, alpha=1e-3 * ours.variance, optimizer=None)
    mean, std = theirs.fit(points, values - ours.mean).predict(new, return_std=True)
    np.testing.assert_allclose(ours.predict(new), [mean + ours.mean, std], rtol=1e-6)
    slope = optimize.approx_fprime(parameters, lambda p: process(p).log_likelihood)
    np.testing.assert_allclose(ours.likelihood_gradient(), slope, rtol=1e-3, atol=1e-4)


def test_expected_improvement_is_its_integral_and_never_underflows():
    gains = np.array([-8, -1, 0, 0.5, 7])
    expected = [
        integrate.quad(lambda y, g=g: y * stats.norm.pdf(y, g, 2), 0, 40, epsabs=0)[0]
        for g in gains
    ]
    np.testing.assert_allclose(np.exp(log_expected_improvement(gains, np.full(5, 2))), expected)
    tail = log_expected_improvement(np.array([-100.0]), np.ones(1))  # The density over u².
    assert tail == pytest.approx(stats.norm.logpdf(100) - 2 * np.log(100), abs=1e-3)


@pytest.mark.parametrize(("size", "gain"), [(1, 1), (1e-5, 1e9)])
def test_a_small_budget_finds_the_global_minimum_to_several_digits(size, gain):
    result = surefoot.minimize(lambda x: gain * camel(x / size), None, size * np.array(BOX), 50)
    assert result.method == "bayes"
    assert result.fun / gain == pytest.approx(-1.0316285, abs=1e-3)


def test_the_choice_is_recorded_and_a_larger_budget_goes_on_from_it():
    first = surefoot.minimize(camel, bounds=BOX, budget=12, out="run")
    assert json.loads(Path("run/run.json").read_text())["initial_method"] == "bayes"
    assert surefoot.minimize(camel, bounds=BOX, budget=300).method == "auto"
    longer = surefoot.resume("run", fun=camel, budget=300, progress=False)
    np.testing.assert_array_equal(longer.x_iters[:12], first.x_iters)
    assert len(np.unique(longer.x_iters, axis=0)) == 300
    assert longer.fun == pytest.approx(-1.03162845, abs=1e-8)


def test_a_batch_is_spread_out():
    optimizer = surefoot.Optimizer(bounds=BOX, method="bayes")
    for _ in range(3):
        points = optimizer.ask(6)
        assert np.median(pdist(points)) > 0.3
        assert pdist(points).min() > 1e-3
        optimizer.tell(points, camel(points.T))
    optimizer.ask(2)
    optimizer.save("saved")
    np.testing.assert_array_equal(surefoot.Optimizer.load("saved").ask(), optimizer.ask())


def test_it_learns_where_evaluations_fail_and_where_constraints_hold():
    def cost(x):
        return np.nan if x[1] > 1 else np.sum((x + 1) ** 2)

    result = surefoot.minimize(cost, None, BOX, 35, "bayes", constraints=lambda x: x[0] - 0.5)
    assert result.fun == pytest.approx(2.25, abs=0.02)
    assert result.failures < 10  # Of uniform points, 14 would.


def test_with_noise_it_recommends_by_the_posterior_mean():
    rng = np.random.default_rng(0)
    result = surefoot.minimize(lambda x: x @ x + rng.normal(0, 0.5), [2, 2], BOX, 50, noisy=True)
    assert result.method == "bayes"
    assert result.x @ result.x < 0.2
    assert result.fun > result.func_vals.min()


def test_a_small_discrete_space_is_exhausted_without_repeats():
    result = surefoot.minimize(np.sum, None, [(0, 2), (0, 3)], 40, "bayes", integer=True)
    assert (result.stopped_by, result.nfev, result.fun) == ("exhausted", 12, 0)


@pytest.mark.parametrize("edge", [1e3, 1e6])
def test_a_good_start_in_a_wide_box_is_followed_up(edge):
    def bowl(x):
        return np.sum((x - [1.1, 2.1, 0.9, 3]) ** 2)

    assert surefoot.minimize(bowl, [1, 2, 1, 2.5], [(-edge, edge)], 40).fun < 1e-10


def test_tol_stops_it_and_an_equality_makes_it_give_way():
    result = surefoot.minimize(lambda x: x @ x, [2, 2], BOX, 60, tol=1e-3)
    assert (result.method, result.stopped_by, result.fun < 1e-5) == ("bayes", "tol", True)
    line = optimize.LinearConstraint([1, 1], 1, 1)
    assert surefoot.minimize(camel, None, BOX, 9, "bayes", constraints=line).method == "auto"
