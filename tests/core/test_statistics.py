import numpy as np
import pytest

from surefoot.core.schedules import schedule_fraction
from surefoot.core.statistics import RunningMeanStd, explained_variance, standardize


def test_moments_merged_in_parts_are_those_of_the_valid_whole():
    rng = np.random.default_rng(0)
    samples = rng.normal([1000, -2], [0.5, 30], (5, 40, 3, 2)).astype(np.float32)
    valid = rng.random((5, 40, 3)) < 0.7
    valid[2] = False
    moments = RunningMeanStd.empty(2)
    for part, keep in zip(samples, valid, strict=True):
        moments = moments.update(part, keep)
    np.testing.assert_allclose(moments.mean, samples[valid].mean(0, float), rtol=1e-5)
    np.testing.assert_allclose(moments.variance, samples[valid].var(0, float), rtol=1e-3)


def test_normalising_centres_and_clips_but_scaling_does_not_centre():
    moments = RunningMeanStd(np.float32(9), np.float32(3), np.float32(4))
    np.testing.assert_allclose(moments.normalize(np.array([5, 1e6, -1e6])), [1, 10, -10])
    np.testing.assert_allclose(moments.scale(np.array([5, 1e6])), [2.5, 10])


def test_standardising_skips_padding_and_leaves_a_lone_sample():
    values = np.array([1.0, 3.0, 50.0])
    np.testing.assert_allclose(standardize(values, np.array([1, 1, 0], bool))[:2], [-1, 1])
    assert standardize(values, np.array([0, 1, 0], bool))[1] == 3
    assert standardize(np.array([2.0])) == 2


def test_explained_variance():
    target = np.array([1.0, 2.0, 6.0])
    assert explained_variance(target + 5, target) == 1
    assert explained_variance(target / 2, target) == pytest.approx(0.75)
    assert explained_variance(target, np.ones(3)) == 0


def test_schedules():
    assert [
        schedule_fraction(name, 1 / 3) for name in ("constant", "linear", "cosine")
    ] == pytest.approx([1, 2 / 3, 0.75])
    assert (schedule_fraction("linear", -0.1), schedule_fraction("linear", 1.1)) == (1, 0)
    cooling = schedule_fraction("cooldown", np.array([0, 0.6, 0.7, 1]))
    assert cooling == pytest.approx([1, 1, 0.75, 0])
