"""Least squares: stopping, standard errors, masks and rounded outputs."""

import numpy as np
import pytest
from scipy import optimize

import surefoot

from data import public_data

pytestmark = pytest.mark.filterwarnings("error")
TIME = np.linspace(0, 4, 40)
NOISE = 0.01 * np.random.default_rng(0).normal(size=40)


def decay(time, a, k, c):
    return a * np.exp(-k * time) + c


DATA = decay(TIME, 2.5, 1.3, 0.5) + NOISE


def residuals(p):
    return decay(TIME, *p) - DATA


@pytest.mark.parametrize("options", [{}, {"bounds": [(0.1, 99)] * 3, "log": True}])
def test_tol_stops_a_fit_with_curve_fits_errors(options):
    result = surefoot.minimize(residuals, [1, 0.5, 0.2], tol=1e-10, **options)
    expected, covariance = optimize.curve_fit(decay, TIME, DATA, [1, 0.5, 0.2])
    assert (result.stopped_by, result.success) == ("tol", True)
    assert result.nfev < 50
    np.testing.assert_allclose(result.x, expected, rtol=1e-5)
    np.testing.assert_allclose(result.cov, covariance, rtol=1e-2)
    a, k, _ = result.x
    by_hand = [np.exp(-k * TIME), -a * TIME * np.exp(-k * TIME), np.ones(40)]
    np.testing.assert_allclose(result.jac.T, by_hand, atol=2e-3)


def test_standard_errors_are_nists_certified_ones():
    y, x = np.loadtxt(public_data("blackbox", "nist", "Misra1a.dat"), skiprows=60, unpack=True)
    result = surefoot.minimize(lambda b: b[0] * -np.expm1(-b[1] * x) - y, [500, 1e-4], tol=1e-12)
    np.testing.assert_allclose(result.x, [2.3894212918e2, 5.5015643181e-4], rtol=1e-6)
    np.testing.assert_allclose(result.stderr, [2.7070075241, 7.2668688436e-6], rtol=1e-3)


def test_what_the_data_leave_open_has_an_infinite_error_and_a_fixed_variable_none():
    def redundant(p):
        return residuals([p[0] + p[1], p[2], p[3]])

    result = surefoot.minimize(redundant, [1, 1, 1, 0.5], [None, None, None, (0.5, 0.5)], 100)
    assert result.stderr[:2].tolist() == [np.inf, np.inf]
    assert 0 < result.stderr[2] < 0.02
    assert np.isnan(result.stderr[3])


def test_outputs_with_four_digits_are_fitted():
    def rounded(p):
        return np.char.mod("%.4g", decay(TIME, *p)).astype(float) - DATA

    best = optimize.least_squares(residuals, [1, 0.5, 0.2])
    assert surefoot.minimize(rounded, [1, 0.5, 0.2], budget=70).fun < 1.03 * 2 * best.cost


@pytest.mark.parametrize("sign", [1, -1])
def test_masked_readings_are_left_out(sign):
    data = np.ma.masked_equal(np.where(np.arange(40) % 9, 1.5 * TIME + 4 + NOISE, -9999), -9999)
    result = surefoot.minimize(lambda p: sign * (data - p[0] * TIME - p[1]), [1, 1], budget=40)
    np.testing.assert_allclose(result.x, np.polyfit(TIME[~data.mask], data.compressed(), 1))
    assert not surefoot.minimize(lambda x: np.ma.masked, [1], budget=3).success


@pytest.mark.parametrize("fun", [optimize.rosen, lambda x: np.abs(x - 1).sum()])
def test_tol_stops_other_searches_too(fun):
    result = surefoot.minimize(fun, [-1.2, 2, 0.5], budget=20_000, tol=1e-7)
    assert result.stopped_by == "tol"
    assert result.nfev < 2000
    np.testing.assert_allclose(result.x, 1, atol=1e-3)
