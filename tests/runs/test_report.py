import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import surefoot
from surefoot.runs import charts
from surefoot.runs.curves import POINTS, Curve, average, thin

from helpers import rows, train
from tasks import Match


@pytest.mark.charts
def test_seeds_are_averaged_and_other_settings_compared():
    for seed in range(3):
        train(Match, seed=seed, out=f"all/slow/seed-{seed}")
    train(Match, out="all/fast", learning_rate=0.01)
    html = surefoot.report("all").read_text()
    last = [rows(f"all/slow/seed-{seed}")[-1]["episode_return"] for seed in range(3)]
    assert "<td>slow</td><td>0, 1, 2</td>" in html
    assert f"{np.mean(last):.4g} ± {stats.t.ppf(0.975, 2) * stats.sem(last):.4g}" in html
    assert "</th></tr><tr><td>learning_rate</td><td>0.01</td><td>0.0005</td>" in html
    assert surefoot.report("all/fast", "all/slow") == Path("report.html")


@pytest.mark.charts
def test_the_report_is_self_contained_and_users_text_stays_text():
    name = "<script>alert($x^$)&"
    train(Match, out=name)
    html = Path(name, "report.html").read_text()
    assert "<script" not in html
    assert "&lt;script&gt;alert($x^$)&amp;" in html
    assert html.count("<svg") >= 10
    assert not re.search(r'(src|href)="(?!#)', html)


def test_a_report_overwrites_only_html():
    train(Match, out="run")
    with pytest.raises(ValueError, match=r"must end in .html"):
        surefoot.report("run", out="run/metrics.jsonl")


def test_long_curves_are_thinned_to_their_means():
    steps = np.arange(POINTS * 10.0)
    np.testing.assert_allclose(thin(Curve(steps, steps % 10)).values, [4.5] * POINTS)


def test_an_unfinished_seed_counts_only_as_far_as_it_got():
    mean = average(
        [Curve(np.array([1.0, 2, 3]), np.zeros(3)), Curve(np.array([1.0, 2]), np.full(2, 2.0))]
    )
    np.testing.assert_allclose(mean.values, [1, 1, 0])
    np.testing.assert_allclose(mean.margins, [12.706, 12.706, 0], rtol=1e-4)


@pytest.mark.parametrize(("end", "label"), [(0.05, ">0.04<"), (50_000, ">40k<")])
def test_counts_are_shortened_and_fractions_are_not(end, label):
    def paint(axes):
        axes.plot([0, end], [1, 2])
        charts.count_along(axes, "seconds")

    assert label in charts.draw(paint)
