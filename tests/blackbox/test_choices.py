"""Integers and categories."""

import numpy as np
import pytest

import surefoot

CHOICES = {2: ["sgd", "adam", None, True]}
BOUNDS = [(-2, 2), (1, 30), None]


def loss(x):
    rate, layers, kind = x
    penalty = {"sgd": 1, "adam": 2, None: 0, True: 3}[kind]
    return (rate - 0.3 - penalty / 2) ** 2 + (layers - 17) ** 2 / 50 + penalty


@pytest.mark.parametrize("seed", range(3))
def test_a_linear_function_of_integers_reaches_its_corner(seed):
    weights = np.array([1, -2, 3, -4, 5, -0.1, 0.01, 1])
    result = surefoot.minimize(weights.dot, None, [(0, 100)] * 8, 200, seed=seed, integer=True)
    assert result.x.tolist() == [0, 100, 0, 100, 0, 100, 0, 0]


@pytest.mark.parametrize(("budget", "tolerance"), [(45, 0.1), (400, 1e-5)])
def test_choices_reach_the_function_the_result_and_a_resumed_run(budget, tolerance):
    surefoot.minimize(loss, None, BOUNDS, budget - 5, integer=[1], choices=CHOICES, out="run")
    result = surefoot.resume("run", fun=loss, budget=budget, progress=False)
    assert result.x.tolist() == [pytest.approx(0.3, abs=tolerance), 17, None]
    assert set(result.x_iters[:, 2]) == set(CHOICES[2])
    again = surefoot.minimize(
        loss, None, BOUNDS, 1, integer=[1], choices=CHOICES, warm_start=result
    )
    assert again.fun == result.fun


def test_ask_and_tell_with_choices():
    optimizer = surefoot.Optimizer([0, 3, "adam"], BOUNDS, integer=[1], choices=CHOICES)
    points = optimizer.ask(4)
    assert points[0].tolist() == [0, 3, "adam"]
    optimizer.tell(points[:2], [loss(x) for x in points[:2]])
    optimizer.tell([0.3, 17, None], 0)
    optimizer.save("saved")
    loaded = surefoot.Optimizer.load("saved")
    assert loaded.pending.tolist() == points[2:].tolist()
    assert loaded.result().x.tolist() == [0.3, 17, None]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x0": [0, 3, "rmsprop"]}, "not among"),
        ({"choices": {2: ["a", "a"]}}, "each value once"),
        ({"choices": {2: [np.sum, np.max]}}, "List names"),
        ({"choices": {0: ["a", "b"]}}, "both choices and the bounds"),
        ({"choices": {"kind": ["a", "b"]}}, "position"),
    ],
)
def test_bad_choices_are_refused(arguments, message):
    with pytest.raises(surefoot.SurefootError, match=message):
        surefoot.minimize(loss, **{"bounds": BOUNDS, "choices": CHOICES} | arguments)


def test_tol_waits_for_the_real_variables():
    def ridge(x):
        return abs(x[0] - 3) + np.abs(x[1:] - 2).max()

    bounds = [(0, 10), (-5, 5), (-5, 5)]
    assert surefoot.minimize(ridge, bounds=bounds, integer=[0], tol=1e-8).fun < 1e-4
