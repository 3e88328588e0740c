"""The simulator as hls.js and dash.js, their own rules, and what is reported for a release."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from surefoot import streaming
from surefoot.streaming import PlayerConfig, Trace, Video
from surefoot.streaming.episodes import RolloutCollector
from surefoot.streaming.observation import ObservationSpec
from surefoot.streaming.simulator import EpisodeSpec, SimParams, Simulator
from surefoot.streaming.traces import generate

BITRATES = np.array([0.5, 1, 2, 4])
VIDEO = Video("v", BITRATES, np.tile(BITRATES * 250_000, (40, 1)), 2.0, format="DASH")


def link(mbps, name="link", **others):
    return Trace(name, [0, 1000], [mbps, mbps], **others)


def follow(plan, trace, video=VIDEO, with_plug_in=True, **player):
    """What the controller saw, and each download."""
    video = video.first(len(plan) + 1)
    settings = {"payload": 1, "round_trip": 0.1, "first_level": 0} | player
    seen = []

    def controller(player):
        seen.append(player)
        return np.array([plan[len(seen) - 1]])

    chunks = Simulator(
        PlayerConfig(**settings).resolved([video]), with_plug_in=with_plug_in
    ).rollout(SimParams.of([trace], [video]), EpisodeSpec.from_start(np.arange(1)), controller)
    return seen, type(chunks)._make(each[0] for each in chunks)


def test_audio_takes_time_and_earns_nothing_and_sizes_come_from_the_bitrates():
    video = replace(VIDEO, sizes=2 * VIDEO.sizes, audio=0.25)
    (seen,), chunks = follow([1], link(5), video)
    np.testing.assert_allclose(seen.next_sizes[0], (BITRATES + 0.25) * 250_000)
    # Three round trips come before the first chunk's own.
    np.testing.assert_allclose(chunks.delay, [0.4 + 2.5 / 5, 0.1 + 4.5 / 5])
    np.testing.assert_allclose([chunks.stall[0], chunks.qoe[1]], [0.9, 1 - 0.5])
    (seen,), _ = follow([1], link(5), video, known_sizes=True, audio=0)
    np.testing.assert_allclose(seen.next_sizes[0], video.sizes[1])


def test_a_real_players_round_trip_takes_time_from_the_trace():
    trace = Trace("t", [0, 1, 1000], [0, 1, 100])
    delays = [follow([0], trace, client=x, round_trip=1)[1].delay[0] for x in ("pensieve", None)]
    assert delays == pytest.approx([1 + 1, 4 + 0.01])


def test_dash_abandons_a_slow_download_whatever_its_buffer_and_then_holds_its_level():
    # At 1.5 Mbit/s the top level takes 5.3 s, which is over 1.8 chunks. It looks at 0.6 s.
    _, chunks = follow([0] * 10 + [3] + [2] * 8, link(1.5), with_plug_in=False)
    assert chunks.abandoned.nonzero()[0].tolist() == [11]
    assert chunks.delay[11] == pytest.approx(0.1 + 0.6 + 0.1 + 2 / 1.5)
    assert chunks.size[11] == pytest.approx(0.6 * 187_500 + 250_000)
    assert chunks.level[11:].tolist() == [1] * 7 + [2] * 2  # Each takes 1.43 s of the ten.
    for player in ({"abandonment": False}, {"client": "hls.js"}, {"client": "pensieve"}):
        assert follow([0] * 10 + [3], link(1.5), with_plug_in=False, **player)[1].level[-1] == 3


def test_with_the_plug_in_dash_abandons_only_what_would_outlast_the_buffer():
    assert follow([0] * 10 + [3], link(1.5))[1].level[-1] == 3
    assert follow([3, 2], link(1.5))[1].level.tolist() == [0, 1, 2]


def test_hls_abandons_a_download_that_would_empty_its_buffer():
    _, chunks = follow([3], link(1.5), client="hls.js")
    assert chunks.level[1] == 0
    assert chunks.delay[1] == pytest.approx(0.15 + 1 + 0.15 + 1 / 1.5)


def test_the_imitations_settle_where_the_players_safety_factors_say():
    def settled(mbps):
        chunks = streaming.evaluate(None, link(mbps / 0.95), VIDEO).chunks
        return [chunks[name].level[0, -1] for name in ("hls.js", "dash.js")]

    assert settled(2.1) == [1, 1]
    assert settled(2.5) == [1, 2]  # 0.7 × 2.5 < 2 < 0.9 × 2.5
    assert settled(3.0) == [2, 2]
    assert "hls.js" not in streaming.evaluate(None, link(2), "1,2").qoe


@pytest.mark.parametrize("cap", [4, 6, 12])
def test_the_buffer_rules_reach_the_top_level_under_any_cap(cap):
    result = streaming.evaluate(None, link(20), VIDEO, player=PlayerConfig(buffer_cap=cap))
    assert [result.chunks[name].level[0, -1] for name in ("buffer", "bola")] == [3, 3]


def test_the_optimum_bounds_the_others_in_a_real_player_too():
    qoe = streaming.evaluate(None, generate(1, 3), VIDEO.first(8), optimum=True).qoe
    assert qoe["optimum"] >= max(qoe[name] for name in ("mpc", "rate", "dash.js")) - 1e-9


@pytest.mark.charts
def test_the_measures_for_a_release_by_network():
    traces = [link(rate, f"t{rate}", folder=f"logs/{x}") for x, rate in (("a", 0.25), ("b", 8))]
    player = PlayerConfig(payload=1, round_trip=0, first_level=0)
    result = streaming.evaluate(None, traces, VIDEO.first(5), player=player, out="out")
    scores = result.scores["rate"]
    # On the slow link each chunk takes 4 s and lasts 2, so four of them stall for 2 s.
    np.testing.assert_allclose(scores["rebuffering_ratio"], [8 / 18, 0])
    np.testing.assert_allclose(scores["startup"], [4, 0.125])
    assert next(row for row in result.table() if row[0] == "rate")[-3:] == ["22.22%", "50%", "2.06"]
    assert {name: own.tolist() for name, own in result.networks.items()} == {"a": [0], "b": [1]}
    headings = re.findall("<h2>(.*?)</h2>", Path("out/report.html").read_text())
    assert headings[:2] == ["By network", "Tails"]
    assert any("loses most" in heading for heading in headings)


@pytest.mark.parametrize(("client", "factor"), [("pensieve", 1), ("hls.js", 2), (None, 2)])
def test_training_for_a_real_player_has_a_margin_on_rebuffering(client, factor):
    spec = ObservationSpec("dense", 4, 40, PlayerConfig(client=client))
    collector = RolloutCollector([link(1)], [VIDEO], spec, 12)
    episodes = collector.sample(np.random.default_rng(0), 3, streaming.StreamConfig(stall_margin=2))
    assert episodes.stall_scale.tolist() == [factor] * 3
