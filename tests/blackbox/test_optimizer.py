import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import rosen

import surefoot
from surefoot.blackbox import history
from surefoot.runs.checkpoint import read_checkpoint, write_checkpoint

BOX = [(-2, 2)] * 3


def work(optimizer, rounds, count, fun=rosen):
    for _ in range(rounds):
        points = optimizer.ask(count)
        optimizer.tell(points[::-1], [fun(x) for x in points[::-1]])
    return optimizer.result()


@pytest.mark.parametrize("count", [1, 2, 7, 40])
def test_any_batch_size_converges(count):
    assert work(surefoot.Optimizer(bounds=BOX), max(600 // count, 70), count).fun < 1e-8


def test_one_at_a_time_is_minimize():
    ours = work(surefoot.Optimizer([0, 1, 0], BOX, seed=3), 300, 1)
    np.testing.assert_array_equal(
        ours.x_iters, surefoot.minimize(rosen, [0, 1, 0], BOX, 300, seed=3).x_iters
    )


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=12), st.booleans())
def test_any_order_of_asks_and_tells_is_saved_and_resumes_alike(moves, noisy):
    rng, out = np.random.default_rng(0), []
    optimizer = surefoot.Optimizer(bounds=BOX, noisy=noisy)
    for asks, tells in moves:
        out += list(optimizer.ask(asks))
        told = [out.pop(rng.integers(len(out))) for _ in range(min(tells, len(out)))]
        optimizer.tell(told, [rosen(x) if x[0] > -1 else np.nan for x in told])
    optimizer.save("saved")
    loaded = surefoot.Optimizer.load("saved")
    np.testing.assert_array_equal(loaded.pending, np.reshape(out, (-1, 3)))
    for each in (optimizer, loaded):
        each.tell(out, [rosen(x) for x in out])
    np.testing.assert_array_equal(work(loaded, 3, 9).x_iters, work(optimizer, 3, 9).x_iters)
    assert np.abs(optimizer.result().x_iters).max() <= 2


def test_a_neural_method_is_saved_with_all_of_its_state():
    optimizer = surefoot.Optimizer(
        bounds=BOX, method="egl", config=surefoot.EGLConfig(patience=0, least_iterations=2)
    )
    assert work(optimizer, 30, 17).restarts
    optimizer.ask(5)
    optimizer.save("saved")
    np.testing.assert_array_equal(
        work(surefoot.Optimizer.load("saved"), 9, 9).x_iters, work(optimizer, 9, 9).x_iters
    )


def test_points_past_the_historys_limit_are_asked_for_again(monkeypatch):
    monkeypatch.setattr(history, "MAX_NUMBERS", 30)
    optimizer = surefoot.Optimizer(bounds=BOX)
    assert len(work(optimizer, 20, 5).x_iters) == 10
    optimizer.save("saved")
    np.testing.assert_array_equal(surefoot.Optimizer.load("saved").ask(9), optimizer.ask(9))


def test_a_search_that_cannot_be_replayed_keeps_its_evaluations_and_pending_points():
    optimizer = surefoot.Optimizer(bounds=BOX)
    before, pending = work(optimizer, 20, 5), optimizer.ask(4)
    optimizer.save("saved")
    saved = read_checkpoint(Path("saved"))
    write_checkpoint(Path("saved"), saved._replace(metadata=saved.metadata | {"seed": 99}))
    for _ in range(2):
        loaded = surefoot.Optimizer.load("saved")
        np.testing.assert_array_equal(loaded.result().x_iters, before.x_iters)
        np.testing.assert_array_equal(loaded.pending, pending)
        loaded.save("saved")
    loaded.tell(pending, [rosen(x) for x in pending])
    assert (len(loaded.pending), loaded.result().nfev) == (0, 104)
    assert work(loaded, 300, 1).fun < 1e-8


def test_threads_may_share_an_optimizer():
    optimizer = surefoot.Optimizer(bounds=BOX)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: work(optimizer, 200, 1), range(4)))
    finally:
        sys.setswitchinterval(interval)
    result = optimizer.result()
    assert (result.nfev, len(optimizer.pending)) == (800, 0)
    optimizer.save("saved")
    np.testing.assert_array_equal(surefoot.Optimizer.load("saved").ask(9), optimizer.ask(9))


def test_points_that_went_through_text_are_recognised():
    optimizer = surefoot.Optimizer(bounds=BOX)
    for _ in range(200):
        points = np.char.mod("%.6g", optimizer.ask(8)).astype(float)
        optimizer.tell(points, [rosen(x) for x in points])
    assert len(optimizer.pending) == 0
    assert optimizer.result().fun < 1e-6


def test_a_value_belongs_to_the_point_that_was_told():
    optimizer = surefoot.Optimizer(bounds=[(2_400_000, 2_400_020)])
    optimizer.ask()
    optimizer.tell([2_400_001.0], 0.0)
    assert (optimizer.result().x, len(optimizer.pending)) == ([2_400_001], 1)


def test_a_point_that_is_never_told_does_not_stop_the_search():
    optimizer = surefoot.Optimizer(bounds=BOX)
    optimizer.ask()
    assert work(optimizer, 1500, 1).fun < 1e-8


def test_a_point_of_the_users_own_is_followed_up():
    def hidden(x):
        """A wide, shallow bowl, and a narrow, deep one."""
        return min(1 + rosen(x + 2), 1e6 * np.sum((x - 1.5) ** 2))

    optimizer = surefoot.Optimizer(bounds=BOX)
    assert work(optimizer, 400, 1, hidden).fun >= 1
    optimizer.tell(np.full(3, 1.5004), hidden(np.full(3, 1.5004)))
    assert work(optimizer, 200, 1, hidden).fun < 1e-6


@pytest.mark.parametrize(
    ("points", "values", "message"),
    [
        ([[0, 0]], [1], "rows of 3 numbers"),
        ([[0, 0, 0], [1, 1, 1]], [1], "2 points and 1 values"),
        ([[0, 0, 0], [9, 1, 1]], [1, 2], "outside"),
        ([[0, 0, 0]], ["low"], "real number"),
        ([[0, 0, 0], [1, 1, 1]], [[1, 2], [1, 2, 3]], "must not change"),
    ],
)
def test_a_bad_tell_changes_nothing(points, values, message):
    optimizer = surefoot.Optimizer(bounds=BOX)
    optimizer.ask(2)
    with pytest.raises(ValueError, match=message):
        optimizer.tell(points, values)
    assert (optimizer.result().nfev, len(optimizer.pending)) == (0, 2)
