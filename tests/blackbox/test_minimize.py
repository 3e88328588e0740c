import json
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from scipy.optimize import rosen

import surefoot
from surefoot.blackbox.space import Space

from helpers import contents

BOX = [(-2, 2)] * 3


class Counted:
    def __init__(self, fun=rosen, fail_at=None, error=RuntimeError):
        self.fun, self.fail_at, self.error, self.points = fun, fail_at, error, []

    def __call__(self, x):
        if len(self.points) == self.fail_at:
            self.fail_at = None
            raise self.error("The simulator broke.")
        self.points.append(x.copy())
        value = self.fun(x)
        x[...] = np.nan  # Which must not reach the optimiser.
        return value


def logged(run="run"):
    return [json.loads(line) for line in Path(run, "evaluations.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("method", ["auto", "egl"])
@pytest.mark.parametrize("budget", [1, 2, 7, 333])
def test_the_budget_is_exact_and_the_best_evaluation_is_returned(method, budget):
    fun = Counted(lambda x: np.nan if x[1] > 1 else -np.inf if x[1] < -1 else rosen(x))
    result = surefoot.minimize(fun, [0.1, 0.2, 2], BOX, budget, method)
    assert len(fun.points) == result.nfev == len(np.unique(fun.points, axis=0)) == budget
    assert fun.points[0].tolist() == [0.1, 0.2, 2]
    assert np.abs(fun.points).max() <= 2
    assert result.fun == rosen(result.x) == min(rosen(x) for x in fun.points if abs(x[1]) <= 1)


def test_the_generator_is_private_and_seed_0_is_a_seed():
    before = np.random.get_state()[1].copy(), random.getstate(), np.geterr()
    a, b, c = (surefoot.minimize(rosen, bounds=BOX, budget=50, seed=s).x_iters for s in (0, 0, 1))
    assert np.array_equal(a, b)
    assert not np.array_equal(a, c)
    np.testing.assert_equal((np.random.get_state()[1], random.getstate(), np.geterr()), before)


def test_auto_starts_without_jax():
    code = (
        "import sys, surefoot; surefoot.minimize(sum, [1], budget=9); print('jax' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_it_recovers_from_a_start_that_fails_and_says_if_everything_does():
    result = surefoot.minimize(lambda x: rosen(x) if x[0] > 0.5 else np.nan, [0, 0, 0], BOX, 1000)
    assert result.fun < 1e-8
    result = surefoot.minimize(lambda x: np.nan, [0, 0, 0], BOX, 100)
    assert (result.success, result.failures) == (False, 100)


def test_the_reasons_to_stop():
    result = surefoot.minimize(rosen, bounds=BOX, target=0.5)
    assert result.func_vals[-1] <= 0.5 < result.func_vals[:-1].min()
    assert surefoot.minimize(rosen, bounds=BOX, callback=lambda r: r.nfev == 12).nfev == 12
    assert (
        surefoot.minimize(rosen, bounds=BOX, budget=1e9, max_seconds=0.05).stopped_by
        == "max_seconds"
    )
    result = surefoot.minimize(rosen, bounds=[(-1, 1)] * 2, integer=True)
    assert (result.stopped_by, result.nfev, result.fun) == ("exhausted", 9, 0)
    assert surefoot.minimize(sum, bounds=[(3, 3)]).nfev == 1


def test_a_vectorised_objective_gets_rows():
    sizes = []

    def many(rows):
        sizes.append(len(rows))
        return rosen(rows.T)

    plain = surefoot.minimize(rosen, bounds=BOX, budget=500)
    assert surefoot.minimize(many, bounds=BOX, budget=500, vectorized=True).fun == plain.fun
    assert sum(sizes) == 500 > 2 * len(sizes)
    sizes.clear()
    surefoot.minimize(many, bounds=BOX, budget=100, vectorized=32)
    assert sizes == [32, 32, 32, 4]
    with pytest.raises(ValueError, match="a value or a row for each"):
        surefoot.minimize(np.sum, bounds=BOX, vectorized=True)


def test_the_rest_of_a_batch_is_kept_when_the_callback_raises():
    with pytest.raises(ZeroDivisionError) as caught:
        surefoot.minimize(lambda x: rosen(x.T), bounds=BOX, vectorized=50, callback=lambda _: 1 / 0)
    assert caught.value.partial_result.nfev == 50


@pytest.mark.parametrize("seed", range(4))
def test_a_noisy_recommendation_meets_its_constraint(seed):
    rng = np.random.default_rng(seed)

    def fun(x):
        return (x - 0.3) @ (x - 0.3) + 0.01 * rng.normal()

    result = surefoot.minimize(
        fun, None, BOX, 400, seed=seed, noisy=True, constraints=lambda x: x[0] <= 0
    )
    assert result.success
    assert result.x[0] <= 0


def test_workers_continue_while_one_evaluation_hangs():
    release, seen = threading.Event(), []

    def fun(x):
        seen.append(x)
        if len(seen) == 300:
            release.set()
        assert x.any() or release.wait(60)
        return rosen(x)

    with ThreadPoolExecutor(4) as pool:
        result = surefoot.minimize(fun, bounds=BOX, budget=1500, workers=pool)
    assert len(seen) == result.nfev == 1500
    assert result.fun < 1e-6


def test_worker_processes_take_a_lambda_and_survive_a_crash():
    def fun(x):
        return os.getpid() if x.any() else os._exit(3)

    result = surefoot.minimize(fun, bounds=BOX, budget=40, workers=2, on_error="fail")
    assert (result.nfev, result.failures) == (40, 1)
    assert os.getpid() not in result.func_vals


def test_an_exception_passes_through_with_all_that_was_evaluated():
    with pytest.raises(RuntimeError, match="simulator broke") as caught:
        surefoot.minimize(Counted(fail_at=30), bounds=BOX)
    earlier, again = caught.value.partial_result, Counted()
    assert len(earlier.x_iters) == 30
    result = surefoot.minimize(again, bounds=BOX, budget=200, warm_start=earlier)
    assert result.nfev == 200
    assert not {x.tobytes() for x in earlier.x_iters} & {x.tobytes() for x in again.points}

    assert (
        surefoot.minimize(Counted(fail_at=30), bounds=BOX, budget=99, on_error="fail").failures == 1
    )
    with pytest.raises(surefoot.SurefootError, match=r"(?s)first 10 .*ZeroDivisionError"):
        surefoot.minimize(lambda x: 1 / 0, bounds=BOX, on_error="fail")


def test_evaluations_in_flight_are_kept_when_one_raises():
    together = threading.Barrier(4, timeout=60)

    def fun(x):
        together.wait()
        return rosen(x) if x.any() else 1 / 0

    with ThreadPoolExecutor(4) as pool, pytest.raises(ZeroDivisionError):
        surefoot.minimize(fun, bounds=BOX, budget=4, workers=pool, out="run")
    assert len(logged()) == 3


def test_a_warm_start_begins_at_its_best_point():
    points = np.array([[9, 9, 9], [1.001, 1, 1], [0, 1, 0]])
    local = {"bounds": BOX, "budget": 60, "scale": 2}
    result = surefoot.minimize(rosen, **local, warm_start=(points, rosen(points.T)), out="run")
    assert result.fun < 1e-6 < surefoot.minimize(rosen, **local).fun
    assert surefoot.minimize(rosen, bounds=BOX, budget=1, warm_start="run").fun == result.fun
    assert surefoot.resume("run", budget=70, progress=False).nfev == 70


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (KeyboardInterrupt, {}),
        (RuntimeError, {"method": "egl"}),
        (RuntimeError, {"noisy": True, "budget": 152, "scale": 2}),
        (RuntimeError, {"fun": lambda x: [x[0] - 1, x[1] * x[2] - 1, x[2] ** 3]}),
    ],
    ids=["auto", "egl", "noisy", "residuals"],
)
def test_a_resumed_run_repeats_nothing_and_equals_an_unbroken_one(error, options):
    options = {"bounds": BOX, "budget": 200, "fun": rosen} | options
    fun = Counted(options["fun"], 148, error)
    with pytest.raises(error):
        surefoot.minimize(**options | {"fun": fun, "out": "run"})
    with Path("run/evaluations.jsonl").open("a") as log:
        log.write('{"step": 149, "x": [0.1')
    with pytest.raises(ValueError, match=r"fun=\.\.\."):
        surefoot.resume("run")
    resumed, whole = surefoot.resume("run", fun=fun, progress=False), surefoot.minimize(**options)
    np.testing.assert_array_equal(fun.points, whole.x_iters)
    np.testing.assert_array_equal([row["value"] for row in logged()], whole.func_vals)
    assert resumed.fun == whole.fun


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    first = surefoot.minimize(rosen, bounds=BOX, budget=30, out="~/run")
    second = surefoot.minimize(rosen, bounds=BOX, budget=1, warm_start="~/run")
    np.testing.assert_array_equal(second.x_iters[:30], first.x_iters)
    optimizer = surefoot.Optimizer(bounds=BOX)
    points = optimizer.ask(2)
    optimizer.save("~/saved")
    np.testing.assert_array_equal(surefoot.Optimizer.load("~/saved").pending, points)
    assert {"run", "saved"} <= {path.name for path in tmp_path.iterdir()}
    assert not Path("~").exists()


def test_a_log_that_cannot_be_read_is_named():
    surefoot.minimize(rosen, bounds=BOX, budget=5, out="run")
    Path("run/evaluations.jsonl").unlink()
    Path("run/evaluations.jsonl").mkdir()  # Even root cannot read that.
    with pytest.raises(ValueError, match=r"Cannot read run/evaluations\.jsonl"):
        surefoot.minimize(rosen, bounds=BOX, warm_start="run")


def test_a_damaged_log_or_a_lower_budget_changes_nothing():
    surefoot.minimize(rosen, bounds=BOX, budget=20, out="run")
    with pytest.raises(ValueError, match="at least the 20"):
        surefoot.resume("run", budget=10)
    with pytest.raises(ValueError, match="has no policy"):
        surefoot.load("run")
    log = Path("run/evaluations.jsonl")
    log.write_text(log.read_text().replace('"order"', '"other"', 1))
    before = contents("run")
    with pytest.raises(ValueError, match="damaged"):
        surefoot.resume("run", budget=30)
    assert contents("run") == before


@pytest.mark.parametrize(
    ("dim", "method", "extra", "title"),
    [
        (1, "igl", 0, "The learned function"),
        (2, "auto", 0, "The learned gradient"),
        (2, "auto", 30, "extra evaluations"),
    ],
)
def test_the_report_draws_the_function_within_the_budget(dim, method, extra, title):
    fun = Counted(lambda x: np.sin(3 * x.sum()) + x @ x)
    surefoot.minimize(fun, None, BOX[:dim], 150, method, out="run", plot_evaluations=extra)
    assert len(fun.points) == 150 + (25 if extra else 0)
    report = Path("run/report.html").read_text()
    assert title in report
    assert "Step size" in report


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bounds": [(1, -1)]}, "from low to high"),
        ({"x0": [3, 0, 0]}, r"x0\[0\]=3.0 must be within"),
        ({"x0": [0, 0]}, "x0 has 2 variables and bounds 3"),
        ({"x0": [[0, 0, 0]]}, "flat list"),
        ({"x0": [0, np.nan, 0]}, "finite"),
        ({"bounds": (-1, 1)}, "pair for each variable"),
        ({"bounds": [(0, None)]}, "x0 is needed"),
        ({"bounds": [(np.nan, 1)]}, "no finite value"),
        ({"budget": 0}, "budget=0"),
        ({"log": [0]}, "above 0"),
        ({"integer": [3]}, "positions from 0 to 2"),
        ({"bounds": [(0.2, 0.8)], "integer": True}, "there is none"),
        ({"method": "cma"}, "one of auto, bayes, egl, igl"),
        ({"constraints": {"fun": sum}}, "'ineq' or 'eq'"),
        ({"workers": 0}, "workers=0"),
        ({"budgte": 5}, "Did you mean budget"),
    ],
)
def test_bad_arguments_are_refused_before_any_evaluation(arguments, message):
    with pytest.raises(surefoot.SurefootError, match=message):
        surefoot.minimize(lambda x: 1 / 0, **{"bounds": BOX, "out": "run"} | arguments)
    assert not Path("run").exists()


def test_it_is_a_scipy_method():
    seen = []
    result = scipy.optimize.minimize(
        lambda x, shift: rosen(x - shift),
        np.zeros(3),
        args=(0.5,),
        method=surefoot.minimize,
        bounds=scipy.optimize.Bounds(-2, 2),
        callback=seen.append,
        tol=1e-9,
        options={"maxfev": 500, "seed": 1},
    )
    np.testing.assert_allclose(result.x, 1.5, atol=1e-4)
    np.testing.assert_array_equal(seen[499], result.x)


def test_as_scipys_method_it_accepts_what_scipy_does():
    def minimize(x0, **arguments):
        return scipy.optimize.minimize(rosen, x0, method=surefoot.minimize, **arguments)

    with pytest.warns(scipy.optimize.OptimizeWarning, match="Unknown solver options: ftol"):
        assert minimize([0, 0], options={"ftol": 1, "maxfev": None, "maxiter": 9}).nfev == 9
    with pytest.warns(scipy.optimize.OptimizeWarning, match="outside the bounds"):
        result = minimize([5, 0], bounds=[(-2, 2)], options={"maxfev": 3})
    assert result.x_iters[0].tolist() == [2, 0]

    def stop(intermediate_result):
        raise StopIteration

    result = minimize([0, 0], callback=stop)
    assert (result.nfev, result.success, result.status) == (1, False, 99)


@pytest.mark.parametrize("edge", [1e10, 1e30, sys.float_info.max])
def test_a_huge_bound_is_as_good_as_none(edge):
    assert surefoot.minimize(rosen, [-1.2, 1, 0.5], [(-edge, edge)] * 3).fun < 1e-8


def test_restarts_are_drawn_from_the_whole_box():
    space, rng = Space([0.9], [(0, 1)]), np.random.default_rng(0)
    drawn = space.to_x(np.array([space.sample_uniform(rng) for _ in range(2000)]))
    assert scipy.stats.kstest(drawn.ravel(), "uniform").pvalue > 0.01


def test_a_full_cache_forgets_only_its_oldest_point(monkeypatch):
    monkeypatch.setattr("surefoot.blackbox.state.CACHE_SIZE", 20)
    points = surefoot.minimize(rosen, None, [(0, 4)] * 2, 200, integer=True).x_iters
    assert all(len(np.unique(points[i : i + 21], axis=0)) == 21 for i in range(len(points) - 20))


def test_a_simulator_that_stops_working_ends_the_run_but_a_failing_region_does_not():
    calls = []

    def licensed(x):
        calls.append(x)
        return rosen(x) if len(calls) <= 3 else 1 / 0

    with pytest.raises(surefoot.SurefootError, match="at a point that worked before"):
        surefoot.minimize(licensed, bounds=BOX, on_error="fail")
    assert len(calls) == 24
    result = surefoot.minimize(lambda x: 1 / (not x.any()), None, BOX, 200, on_error="fail")
    assert (result.nfev, result.failures) == (200, 196)  # It checks after 20, 40 and 80.
