"""The default method, on functions whose minimum is known."""

import tracemalloc

import numpy as np
import pytest
from scipy import optimize
from scipy.optimize import rosen

import surefoot
from surefoot.blackbox.auto import curvature, quadratic
from surefoot.blackbox.auto.precision import Precision
from surefoot.blackbox.auto.region import Region, _Rates
from surefoot.blackbox.auto.shapes import Diagonal, Full
from surefoot.blackbox.space import Space

pytestmark = pytest.mark.filterwarnings("error")
TURN = np.linalg.qr(np.random.default_rng(0).normal(size=(5, 5)))[0]


def box(dim):
    return [(-5, 5)] * dim


def ellipsoid(x):
    return np.logspace(0, 6, 5) @ (TURN @ (x - 1)) ** 2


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
        (lambda x: np.abs(TURN @ (x - 1)).sum() ** 2, 5, 3000),
        (lambda x: np.floor(np.abs(TURN @ (x - 1)) * 20).sum(), 5, 2000),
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


def test_noise_gives_a_recommendation_that_was_evaluated_afresh():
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


def test_the_closed_form_field_minimises_egls_loss_over_all_pairs():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(30, 2))
    values = np.sin(points).prod(axis=1) + points[:, 0] ** 2
    model = quadratic.fit(points, values, np.zeros(2), 1e-4 * np.eye(2))  # All weigh the same.
    i, j = np.triu_indices(30, 1)

    def misses(p):
        field = p[:2] + (points[i] + points[j]) / 2 @ [[p[2], p[3]], [p[3], p[4]]]
        return (field * (points[j] - points[i])).sum(axis=1) - (values[j] - values[i])

    p = optimize.least_squares(misses, np.zeros(5)).x
    expected = p[:2] + points @ [[p[2], p[3]], [p[3], p[4]]]
    np.testing.assert_allclose(model.gradients(points), expected, atol=1e-5)


@pytest.mark.parametrize("kind", [curvature.Dense, lambda _: curvature.Limited()])
def test_conjugate_steps_teach_the_whole_inverse_hessian(kind):
    hessian, memory = TURN.T @ np.diag([1.0, 2, 5, 9, 30]) @ TURN, kind(5)
    for step in TURN:
        memory.update(step, hessian @ step)
    np.testing.assert_allclose(memory.times(hessian @ np.arange(5.0)), np.arange(5), atol=1e-10)


def test_the_regions_rates_are_the_tutorials():
    rates = _Rates(10, 10, 1.0)
    assert 1 / (rates.mean @ rates.mean) == pytest.approx(3.167, abs=1e-3)
    assert rates.one == pytest.approx(2 / (11.3**2 + 3.167), rel=1e-3)
    assert rates.keep == pytest.approx(1)


@pytest.mark.parametrize("shape", [lambda: Full(np.eye(4)), lambda: Diagonal(np.ones(4))])
def test_a_region_takes_the_shape_of_the_inverse_hessian(shape):
    weights = np.logspace(0, 6, 4)
    region = Region(
        Space(np.zeros(4), None), np.random.default_rng(0), np.ones(4), 1.0, shape(), 10
    )
    for _ in range(200):
        points = region.sample()
        region.update(points, points**2 @ weights)
    assert np.ptp(np.log10(region.shape.variances * weights)) < 1.3
    assert region.centre**2 @ weights < 1e-8
