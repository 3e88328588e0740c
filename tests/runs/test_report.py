import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import surefoot
from surefoot.base.text import format_interval, format_with_margin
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
    assert format_with_margin(np.mean(last), stats.t.ppf(0.975, 2) * stats.sem(last)) in html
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
    mean = average([Curve(np.arange(3.0 - k), np.full(3 - k, 2.0 * k)) for k in range(3)])
    np.testing.assert_allclose(mean.values, [2, 1, 0])
    np.testing.assert_allclose(mean.margins, [4.3027 * 2 / 3**0.5, 1, 0], rtol=1e-4)


@pytest.mark.parametrize("points", [1, 3])
def test_an_interval_is_drawn_whole_even_at_a_lone_point(points):
    def paint(axes):
        curve = Curve(np.arange(1.0, points + 1), np.arange(points), np.full(points, 50.0))
        charts.paint_lines({0: curve}, "steps", axes)
        limits.extend([*axes.get_ylim(), len(axes.containers)])

    limits = []
    charts.draw(paint)
    low, high, error_bars = limits
    assert (low < -50, high > 49 + points, error_bars) == (True, True, points == 1)


def test_a_margin_has_two_digits_and_its_value_as_many_places():
    assert format_with_margin(11.82, 4.793) == "11.8 ± 4.8"
    assert format_with_margin(6118.4, 2430.2) == "6,118 ± 2,430"
    assert format_with_margin(-0.00001, 0.0123) == "0.000 ± 0.012"
    assert format_with_margin(0.123456, 0) == "0.1235"
    assert format_interval(7.027, 16.613) == "7.0 to 16.6"


def test_a_report_shows_resolved_settings_and_videos_up_to_a_limit(monkeypatch):
    train(Match, out="run")
    Path("run/<a>.gif").write_bytes(b"GIF89a")
    Path("run/long.gif").write_bytes(bytes(10))
    monkeypatch.setattr("surefoot.runs.report.VIDEO_BYTES", 15)
    html = surefoot.report("run").read_text()
    for name, value in {"eval_every": "20,000", "device": "cpu", "critic_sizes": "64, 64"}.items():
        assert f"<td>{name}</td><td>{value}</td>" in html
    assert re.findall(r'<b>([^<]*)</b></figcaption><img[^>]*base64,(\w*)"', html) == [
        ("&lt;a&gt;.gif", "R0lGODlh")
    ]
    assert "long.gif is left out" in html


@pytest.mark.parametrize(("end", "label"), [(0.05, ">0.04<"), (50_000, ">40k<")])
def test_counts_are_shortened_and_fractions_are_not(end, label):
    def paint(axes):
        axes.plot([0, end], [1, 2])
        charts.count_along(axes, "seconds")

    assert label in charts.draw(paint)
