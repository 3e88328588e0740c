"""Constrained problems whose solutions are known, and the quadratic programs behind SQP."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from scipy.optimize import rosen

import surefoot
from surefoot.blackbox.solvers.quadratic_program import inverse_root, solve_qp

pytestmark = pytest.mark.filterwarnings("error")
BOX = [(-5, 5)] * 2


@given(st.integers(0, 10_000), st.integers(1, 6), st.integers(1, 9))
def test_a_quadratic_programs_solution_meets_the_kkt_conditions(seed, dim, count):
    rng = np.random.default_rng(seed)
    factor, matrix = rng.normal(size=(dim + 2, dim)), rng.normal(size=(count, dim))
    hessian, gradient = factor.T @ factor, 10 * rng.normal(size=dim)
    limits = matrix @ rng.normal(size=dim) + rng.random(count)  # So that a point is feasible.
    step, multipliers = solve_qp(inverse_root(hessian), gradient, matrix, limits)
    np.testing.assert_allclose(hessian @ step + gradient, -multipliers @ matrix, atol=1e-6)
    assert np.all(matrix @ step <= limits + 1e-8)
    assert np.all(multipliers >= 0)
    np.testing.assert_allclose(multipliers * (matrix @ step - limits), 0, atol=1e-6)


def test_a_quadratic_program_without_a_feasible_point_has_no_solution():
    assert solve_qp(np.eye(1), np.ones(1), np.array([[1.0], [-1.0]]), -np.ones(2)) is None


@pytest.mark.parametrize(("size", "gain"), [(1, 1), (1e-6, 1e8), (1e5, 1e-7)])
def test_hock_and_schittkowskis_problem_71_at_any_scale(size, gain):
    def cost(x):
        x = x / size
        return gain * (x[0] * x[3] * x[:3].sum() + x[2])

    constraints = [
        {"type": "INEQ", "fun": lambda x: (x / size).prod() - 25},
        {"type": "eq", "fun": lambda x: (x / size) @ (x / size) - 40},
    ]
    x0, bounds = size * np.array([1, 5, 5, 1]), [(size, 5 * size)]
    result = surefoot.minimize(cost, x0, bounds, constraints=constraints, tol=1e-9)
    assert (result.success, result.stopped_by) == (True, "tol")
    assert result.nfev < 70
    assert result.fun / gain == pytest.approx(17.0140173, rel=1e-6)
    np.testing.assert_allclose(result.x / size, [1, 4.7429994, 3.8211503, 1.3794082], rtol=1e-4)


@pytest.mark.parametrize(
    "constraints",
    [
        {"type": "eq", "fun": lambda x, total: x.sum() - total, "args": (1,)},
        optimize.LinearConstraint([1, 1], 1, 1),
        optimize.NonlinearConstraint(lambda x: [x.sum(), x[0]], [1, -9], [1, 9]),
    ],
)
def test_equalities_in_every_form(constraints):
    """By Lagrange's rule, 2x = 4y on the line x + y = 1."""
    result = surefoot.minimize(lambda x: x**2 @ [1, 2], [3, 3], BOX, 60, constraints=constraints)
    assert result.success
    np.testing.assert_allclose(result.x, [2 / 3, 1 / 3], atol=1e-5)


def test_the_feasibility_tolerance_is_used():
    arguments = {"bounds": [(0, 1)], "budget": 200, "constraints": lambda x: x[0] - 1.001}
    assert not surefoot.minimize(np.sum, **arguments).success
    loose = surefoot.minimize(np.sum, **arguments, feasibility_tol=0.011)
    assert loose.success
    assert loose.x[0] == pytest.approx(0.99, abs=2e-3)


def test_an_idle_constraint_costs_a_fit_nothing_and_an_active_one_little():
    time = np.linspace(0, 4, 40)

    def residuals(p):
        return p[0] * np.exp(-p[1] * time) - 2.5 * np.exp(-1.3 * time)

    def fit(**arguments):
        return surefoot.minimize(residuals, [1, 0.5], **arguments)

    assert fit(target=1e-12, constraints=lambda p: 9 - p[0]).nfev == fit(target=1e-12).nfev < 30
    limited = fit(tol=1e-10, constraints=lambda p: 2 - p[0])
    expected = optimize.least_squares(residuals, [1, 0.5], bounds=(0, [2, 9]), xtol=1e-14).x
    np.testing.assert_allclose(limited.x, expected, rtol=1e-4)
    assert limited.nfev < 80


def test_cmaes_takes_over_where_a_constrained_function_is_rugged():
    def steps(x):
        return np.floor(40 * np.abs(x - 2)).sum()

    result = surefoot.minimize(steps, [-4, -4], BOX, 1500, constraints=lambda x: 2 - x @ x)
    assert result.success
    assert result.fun <= 80


def test_integers_move_along_an_active_constraint():
    """Each further unit of x[0] costs 1 and lets x[1] fall, until 30 / n² is below that."""
    bounds, limit = [(1, 60), (0, 40)], lambda x: x[0] * x[1] - 30
    result = surefoot.minimize(np.sum, [50, 20], bounds, 400, integer=[0], constraints=limit)
    assert result.fun == pytest.approx(11, abs=1e-4)


def test_ask_and_tell_take_equalities_and_save_them():
    optimizer = surefoot.Optimizer([3, 3], BOX)
    for step in range(50):
        if step == 4:
            optimizer.save("saved")
            optimizer = surefoot.Optimizer.load("saved")
        (x,) = optimizer.ask()
        optimizer.tell(x, x**2 @ [1, 2], equalities=x.sum() - 1)
    np.testing.assert_allclose(optimizer.result().x, [2 / 3, 1 / 3], atol=1e-5)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        (optimize.NonlinearConstraint(np.sum, 0, 1, keep_feasible=True), "keep_feasible"),
        (optimize.LinearConstraint([1, 1, 1], 0, 1), "3 columns"),
        (optimize.NonlinearConstraint(np.sum, 2, 1), "no finite value"),
        ({"type": "equal", "fun": np.sum}, "'ineq' or 'eq'"),
        ("STRESS <= 250", "also name the one to minimise"),
    ],
)
def test_a_constraint_that_cannot_be_kept_is_refused(constraint, message):
    with pytest.raises(surefoot.SurefootError, match=message):
        surefoot.minimize(rosen, bounds=BOX, constraints=constraint)


@pytest.mark.parametrize("edge", [1e6, 1e8])
def test_a_bound_far_beyond_the_start_changes_nothing(edge):
    result = surefoot.minimize(
        rosen, [0.5, 0.5], [(-edge, edge)], 200, constraints=lambda x: 1 - x @ x
    )
    assert result.fun == pytest.approx(0.0456748, abs=1e-6)


def test_a_noisy_recommendation_meets_an_equality():
    rng, line = np.random.default_rng(0), optimize.LinearConstraint([1, 2], 1, 1)
    result = surefoot.minimize(
        lambda x: x @ x + 1e-3 * rng.normal(), None, [(0, 1)] * 2, 300, noisy=True, constraints=line
    )
    assert result.success
    np.testing.assert_allclose(result.x, [0.2, 0.4], atol=0.1)


def test_a_linear_constraint_beside_a_category():
    arguments = {"bounds": [(0, 5), None], "budget": 200, "choices": {1: ["a", "b"]}}
    result = surefoot.minimize(
        lambda x: x[0], constraints=optimize.LinearConstraint([1, 0], 2), **arguments
    )
    assert result.fun == pytest.approx(2)
    with pytest.raises(surefoot.SurefootError, match="real number"):
        surefoot.minimize(
            lambda x: x[0], constraints=optimize.LinearConstraint([1, 1], 2), **arguments
        )
