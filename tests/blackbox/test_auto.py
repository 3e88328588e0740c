"""The default method, on functions whose minimum is known."""

import tracemalloc

import numpy as np
import pytest
from scipy import optimize
from scipy.optimize import rosen

import surefoot
from surefoot.blackbox.solvers.cmaes import CMAES, CMAParams, DiagonalCovariance, FullCovariance
from surefoot.blackbox.solvers.probe import Precision
from surefoot.blackbox.solvers.quasi_newton import BFGS, LBFGS
from surefoot.blackbox.solvers.surrogate import fit_quadratic
from surefoot.blackbox.space import Space

pytestmark = pytest.mark.filterwarnings("error")
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(5, 5)))[0]


def box(dim):
    return [(-5, 5)] * dim


def ellipsoid(x):
    return np.logspace(0, 6, 5) @ (ROTATION @ (x - 1)) ** 2


def rastrigin(x):
    return np.sum((x - 1.3) ** 2 + 10 * (1 - np.cos(2 * np.pi * (x - 1.3))))


@pytest.mark.parametrize(
    ("fun", "dim", "budget"),
    [
        (rosen, 2, 200),
        (rosen, 10, 1500),
        (rosen, 50, 20_000),
        (ellipsoid, 5, 150),
        (rastrigin, 8, 1600),
        (rastrigin, 1, 150),
        (lambda x: np.abs(ROTATION @ (x - 1)).sum() ** 2, 5, 3000),
        (lambda x: np.floor(np.abs(ROTATION @ (x - 1)) * 20).sum(), 5, 2000),
        (lambda x: rastrigin(x) + (x[0] - x[1]) ** 2, 2, 10_000),
    ],
)
def test_it_finds_the_minimum(fun, dim, budget):
    assert surefoot.minimize(fun, bounds=box(dim), budget=budget, target=1e-8).fun <= 1e-8


@pytest.mark.parametrize(
    ("size", "offset", "gain"), [(1e-6, 0, 1e12), (1e5, 3e6, 1e-12), (1, -40, 1)]
)
@pytest.mark.parametrize("fun", [ellipsoid, rastrigin, rosen])
def test_no_origin_or_scale_is_assumed(fun, size, offset, gain):
    def moved(x):
        return gain * (fun((x - offset) / size) + 7)

    result = surefoot.minimize(
        moved, bounds=[(offset - 5 * size, offset + 5 * size)] * 5, budget=1500
    )
    assert fun((result.x - offset) / size) < 1e-7


def test_open_bounds_reach_far_and_closed_ones_hold():
    far = surefoot.minimize(lambda x: rosen(x / 300), [0, 0], [None, (0, None)], 1000)
    np.testing.assert_allclose(far.x, 300, rtol=1e-4)
    bounds = [(-2, 0.5)] * 6
    expected = optimize.minimize(rosen, np.zeros(6), bounds=bounds).fun
    assert surefoot.minimize(rosen, np.zeros(6), bounds, 600).fun <= expected + 1e-8


@pytest.mark.parametrize("form", [".6g", ".6f", ".5e"])
def test_it_sees_through_values_printed_to_six_digits(form):
    result = surefoot.minimize(lambda x: float(format(rosen(x), form)), bounds=box(4), budget=800)
    assert rosen(result.x) < 1e-5


@pytest.mark.parametrize(
    ("seen", "value", "error"),
    [([123456.0, 0.654321], 20.0, 1e-4), ([123.456, 0.001], 1e-2, 5e-4), ([np.pi], 1.0, 9e-16)],
)
def test_the_rounding_of_values_is_read_from_their_digits(seen, value, error):
    assert Precision(seen).error(value) == pytest.approx(error, rel=0.02, abs=0)


def test_thousands_of_variables_need_no_matrix():
    aim = np.linspace(-2, 2, 3000)
    tracemalloc.start()
    result = surefoot.minimize(
        lambda x: (x - aim) @ (x - aim) + (x - aim).sum() ** 2, bounds=box(3000), budget=9100
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.fun < 1e-3 * aim @ aim
    assert peak < 3000**2 * 8 * 0.7


def test_noise_gives_a_recommendation_that_is_evaluated_again():
    rng = np.random.default_rng(0)
    result = surefoot.minimize(
        lambda x: (x - 1) @ (x - 1) + rng.normal(), bounds=box(3), budget=2000, noisy=True
    )
    assert (result.nfev, result.reevaluations) == (2000, 100)
    np.testing.assert_array_equal(result.x_iters[-100:], np.tile(result.x, (100, 1)))
    assert result.fun == pytest.approx(result.func_vals[-100:].mean())
    assert result.fun_error == pytest.approx(0.1, rel=0.25)
    assert np.sum((result.x - 1) ** 2) < 0.1
    assert result.func_vals.min() < -2


@pytest.mark.parametrize("bounds", [None, [(0, 10), (0, 1.0), (-3, 3)]])
def test_residuals_take_no_more_than_twice_least_squares(bounds):
    time, calls = np.linspace(0, 4, 40), []
    data = 2.5 * np.exp(-1.3 * time) + 0.5 + 0.01 * np.random.default_rng(0).normal(size=40)

    def residuals(p):
        calls.append(p)
        return p[0] * np.exp(-p[1] * time) + p[2] - data

    theirs = optimize.least_squares(
        residuals, [1, 0.5, 0], bounds=np.transpose(bounds or [(-np.inf, np.inf)] * 3)
    )
    ours = surefoot.minimize(residuals, [1, 0.5, 0], bounds, 2 * len(calls))
    assert ours.fun <= 2 * theirs.cost * (1 + 1e-6)
    np.testing.assert_array_equal(ours.residuals, residuals(ours.x))


@pytest.mark.parametrize(
    "constraints",
    [
        lambda x: 1 - x @ x,
        [lambda x: 1e9 * (1 - x @ x), lambda x: [x[0] + 3, 9 - x[1]]],
        {"type": "ineq", "fun": lambda x, r: r - x @ x, "args": (1,)},
        optimize.NonlinearConstraint(lambda x: x @ x, -np.inf, 1),
        optimize.LinearConstraint(np.eye(2), -(0.5**0.5), 4),
    ],
)
def test_constraints_in_every_form(constraints):
    result = surefoot.minimize(np.sum, [3, 3], box(2), 800, constraints=constraints)
    assert (result.success, result.maxcv) == (True, 0)
    assert result.fun == pytest.approx(-np.sqrt(2), abs=1e-4)


def test_constraints_that_cannot_hold_are_reported():
    result = surefoot.minimize(rosen, [1, 1], box(2), 600, constraints=lambda x: x[0] - 9)
    assert (result.success, result.maxcv) == (False, 4)


def test_integer_log_and_fixed_variables():
    def cost(x):
        return (x[0] - 7.3) ** 2 + (np.log10(x[1]) + 6) ** 2 + (x[2] - x[3]) ** 2

    result = surefoot.minimize(
        cost, None, [(-20, 20), (1e-9, 10), (0.3, 0.3), (0, 1)], 600, integer=[0], log=[1]
    )
    np.testing.assert_allclose(result.x, [7, 1e-6, 0.3, 0.3], rtol=1e-3)
    assert not (result.x_iters[:, 0] % 1).any()
    assert set(result.x_iters[:, 2]) == {0.3}


def test_the_quadratic_surrogate_minimises_egls_loss_over_all_pairs():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(30, 2))
    values = np.sin(points).prod(axis=1) + points[:, 0] ** 2
    model = fit_quadratic(points, values, np.zeros(2), 1e-4 * np.eye(2))  # All weigh the same.
    i, j = np.triu_indices(30, 1)

    def errors(p):
        gradient = p[:2] + (points[i] + points[j]) / 2 @ [[p[2], p[3]], [p[3], p[4]]]
        return (gradient * (points[j] - points[i])).sum(axis=1) - (values[j] - values[i])

    p = optimize.least_squares(errors, np.zeros(5)).x
    expected = p[:2] + points @ [[p[2], p[3]], [p[3], p[4]]]
    np.testing.assert_allclose(model.gradients(points), expected, atol=1e-5)


@pytest.mark.parametrize("make", [lambda: BFGS(5), LBFGS], ids=["BFGS", "L-BFGS"])
def test_conjugate_steps_give_the_exact_inverse_hessian(make):
    hessian = ROTATION.T @ np.diag([1.0, 2, 5, 9, 30]) @ ROTATION
    inverse = make()
    for step in ROTATION:
        inverse.update(step, hessian @ step)
    np.testing.assert_allclose(inverse.dot(hessian @ np.arange(5.0)), np.arange(5), atol=1e-10)


def test_the_strategy_parameters_are_the_tutorials():
    params = CMAParams(10, popsize=10, learning_rate_scale=1.0)
    assert 1 / (params.weights @ params.weights) == pytest.approx(3.167, abs=1e-3)
    assert params.c1 == pytest.approx(2 / (11.3**2 + 3.167), rel=1e-3)
    assert params.decay == pytest.approx(1)


@pytest.mark.parametrize(
    ("kind", "identity"), [(FullCovariance, np.eye(4)), (DiagonalCovariance, np.ones(4))]
)
def test_the_covariance_approaches_the_inverse_hessian(kind, identity):
    weights = np.logspace(0, 6, 4)
    space, rng = Space(np.zeros(4), None), np.random.default_rng(0)
    cma = CMAES(space, rng, mean=np.ones(4), sigma=1.0, popsize=10, covariance=kind(identity))
    for _ in range(200):
        points = cma.sample()
        cma.update(points, points**2 @ weights)
    assert np.ptp(np.log10(cma.covariance.variances * weights)) < 1.3
    assert cma.mean**2 @ weights < 1e-8
