import jax
import numpy as np
import pytest
from scipy import stats

import surefoot
from surefoot.blackbox.solvers.base import Context, Point, Response, SharedState
from surefoot.blackbox.solvers.egl import (
    GradientLearning,
    ReplayBuffer,
    TrustRegion,
    ValueNormalizer,
    sample_cone,
)
from surefoot.blackbox.solvers.egl_model import (
    NeuralModel,
    SplineNetwork,
    sample_ball,
    sample_partners,
)
from surefoot.blackbox.space import Space

from helpers import same

BOX = [(-5, 5)] * 3


def sphere(x):
    return (x - 1) @ (x - 1)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("egl", {}),
        ("igl", {}),
        ("egl", {"exploration": "cone", "normalizer": "median-relu", "optimistic": True}),
        ("igl", {"exploration": "random", "normalizer": "median-tanh", "trust_region": False}),
        ("egl", {"normalizer": "none", "loss": "square", "perturbation": 0.3, "limit_step": True}),
        ("egl", {"network": "spline", "passes": 2, "replay": 4}),
    ],
    ids=str,
)
def test_the_learned_gradient_alone_leads_to_the_minimum(method, settings):
    config = surefoot.EGLConfig(**settings, jump_to_best=False, step=0.05)
    result = surefoot.minimize(sphere, [-3, 3, -3], BOX, 1200, method, config=config)
    assert result.fun < 0.02
    assert result.x_iters[0].tolist() == [-3, 3, -3]


def test_values_keep_their_precision_beside_a_large_offset():
    config = surefoot.EGLConfig(shrink=0.5)
    result = surefoot.minimize(lambda x: 1000 + sphere(x), None, BOX, 6000, "egl", config=config)
    assert sphere(result.x) < 1e-8


@pytest.mark.parametrize("explicit", [True, False])
def test_a_fit_finds_the_true_gradient(explicit, rng):
    model = NeuralModel(surefoot.EGLConfig(batch=24, replay=16, passes=150), 3, explicit, rng)
    u, slope = 0.3 * rng.uniform(-1, 1, (384, 3)), np.array([1.0, -2.0, 0.5])
    model.fit(u, u @ slope + u[:, 0] ** 2, np.full(16, 24), 0.3)
    expected = slope + 2 * u * [1, 0, 0]
    assert np.abs(model.gradient(u) - expected).mean() < 0.08


def test_the_spline_interpolates_and_only_touched_knots_learn(rng):
    spline = SplineNetwork.create(rng, dim=2, width=8, outputs=2)
    found = spline.embed(np.array([[-1, 0.125]], np.float32))[0]
    tables = spline.tables
    np.testing.assert_allclose(
        found, [tables[0, 0], 0.75 * tables[1, 11] + 0.25 * tables[1, 12]], atol=1e-5
    )

    model = NeuralModel(surefoot.EGLConfig(network="spline", passes=2, replay=4), 3, True, rng)
    before, u = model.network, rng.uniform(0.01, 0.09, (24, 3))
    model.fit(u, u.sum(axis=1), np.array([24]), 0.1)
    changed = (model.network.tables != before.tables).any(axis=(0, 2))
    assert np.flatnonzero(changed).tolist() == [10, 11]
    model.reset()
    assert same(model.network, before)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(model._adam_state))


def test_a_restart_shrinks_the_trust_region_around_the_best_point_and_drops_what_is_outside(rng):
    space = Space(None, BOX)
    shared = SharedState(False, Point(np.zeros(3), np.inf), np.zeros(3))
    solver = GradientLearning(
        Context(space, shared, rng), surefoot.EGLConfig(shrink=0.5, radius_shrink=0.97), True
    )
    best = np.array([0.9, 0.2, -0.1])
    solver._fit(Response(np.array([best, [0.1, 0, 0], [-0.5, 0, 0]]), np.arange(3.0), [], []))
    shared.best, radius = Point(best, 0.0), solver.radius
    solver.restart()
    np.testing.assert_allclose(solver.region, [[0.5, 0.2, -0.1], [0.5] * 3])
    np.testing.assert_allclose(solver.region.squash(solver.iterate), best)
    assert solver.replay.contents()[1].tolist() == [0, 1]
    assert solver.radius == pytest.approx(0.97 * radius)


def test_the_trust_regions_edge_has_a_finite_coordinate():
    region = TrustRegion(np.array([2.0]), np.array([0.5]))
    assert region.squash(np.array([1.0])) == pytest.approx(2 + 0.5 * np.tanh(1))
    assert region.unsquash(np.array([2.5])) == pytest.approx(np.arctanh(1 - 1e-5))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("log", [-1, 1, 1 + np.log(5.25)]),
        ("median-relu", [-4.5 / 7, 3.5 / 7, 0.9 + 2.05 / 7]),
        ("median-tanh", [-4.5 / 7, np.tanh(0.5), np.tanh(20.5 / 7)]),
        ("none", [1, 9, 26]),
    ],
)
@pytest.mark.parametrize("scale", [1, 1e-20])
def test_normalisers_worked_by_hand(kind, expected, scale):
    normalizer, values = ValueNormalizer(kind), scale * np.array([1.0, 9, 26])
    normalizer.update(scale * np.array([*range(1, 11), np.inf]))
    np.testing.assert_allclose(
        normalizer(values), np.multiply(expected, scale if kind == "none" else 1)
    )
    np.testing.assert_allclose(normalizer.invert(normalizer(values)), values)


def test_the_log_normaliser_averages_slope_and_offset_from_any_batch_size():
    normalizer = ValueNormalizer("log")
    for batch in ([0.0, 2], [5.0], [4.0, 8]):
        normalizer.update(np.array(batch))
    slope, offset = 0.9 * 1 + 0.1 * 0.5, 0.9 * -1 + 0.1 * -3
    assert normalizer(np.array(1.5)) == pytest.approx(1.5 * slope + offset)


def test_exploration_fills_a_ball_evenly_in_radius_and_a_cone_downhill(rng):
    radii = np.linalg.norm(sample_ball(rng, 2000, 5), axis=1)
    assert stats.kstest(radii, "uniform").pvalue > 0.01
    cone = sample_cone(rng, 2000, np.array([0, 3.0, 0]), 4)[1000:]
    angles = np.arccos(-cone[:, 1] / np.linalg.norm(cone, axis=1))
    assert np.pi / 4.1 < angles.max() <= np.pi / 4
    assert sample_cone(rng, 8, np.ones(1), 2).shape == (8, 1)


def test_replay_forgets_its_oldest_batches_and_pairs_within_each(rng):
    replay = ReplayBuffer(2, 3)
    replay.add(np.zeros((8, 1)), np.arange(8.0))
    _, values, sizes = replay.contents()
    assert values.tolist() == [3, 4, 5, 6, 7]
    found = sample_partners(np.tile([0, 4], (100, 1)), sizes, rng)
    assert (set(found[:, 0]), set(found[:, 1])) == ({0, 1, 2}, {3, 4})


def test_the_papers_settings_and_bad_ones():
    paper = surefoot.EGLConfig.paper(loss="square")
    assert (paper.hidden_sizes, paper.passes, paper.shrink) == ((256, 512, 512, 256), 60, 0.9)
    with pytest.raises(ValueError, match="shrink=2"):
        surefoot.EGLConfig(shrink=2)
