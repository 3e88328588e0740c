"""The simulator and the baseline controllers, against reference values and worked examples."""

import csv
import itertools
import subprocess
import sys
import tracemalloc
from collections import defaultdict
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot import streaming
from surefoot.cli.main import run
from surefoot.streaming import PlayerConfig, Trace, Video
from surefoot.streaming.packed_traces import PackedTraces
from surefoot.streaming.simulator import EpisodeSpec, SimParams, Simulator
from surefoot.streaming.traces import generate

from data import public_data

pytestmark = pytest.mark.filterwarnings("ignore:The traces average")


def reference(name, *keys):
    groups = defaultdict(list)
    for row in csv.DictReader(public_data("streaming", "reference", name).read_text().splitlines()):
        groups[tuple(row[key] for key in keys)].append(row)
    return groups


def column(rows, name):
    return np.array([row[name] for row in rows], float)


def envivio():
    return streaming.read_video(public_data("streaming", "videos", "envivio"))


def follow(plan, trace, video, **player):
    params, plan = SimParams.of([trace], [video]), np.asarray(plan, int)
    simulator = Simulator(PlayerConfig(**player))
    chunks = simulator.rollout(
        params, EpisodeSpec.from_start(np.arange(1)), lambda p: plan[-p.chunks_left]
    )
    return type(chunks)._make(each[0] for each in chunks)


@pytest.mark.parametrize("qoe", ["linear", "log", "vmaf"])
def test_every_chunk_matches_the_reference(qoe):
    cases, video = reference("chunks.csv", "trace", "plan"), envivio()
    assert len(cases) == 14
    for (name, _), rows in cases.items():
        (trace,) = streaming.read_traces(public_data("streaming", "reference", "traces", name))
        chunks = follow(column(rows, "level"), trace, video, qoe=qoe)
        found = (
            chunks.size,
            1000 * chunks.delay,
            1000 * chunks.sleep,
            chunks.buffer,
            chunks.stall,
            chunks.qoe,
        )
        names = "bytes", "delay_ms", "sleep_ms", "buffer_s", "rebuffer_s", f"reward_{qoe}"
        np.testing.assert_allclose(found, [column(rows, n) for n in names], rtol=0, atol=1e-6)


def test_the_float32_environment_matches_the_reference_observations_and_rewards():
    path = public_data("streaming", "reference", "traces", "norway_plain.txt")
    options = {"observation": "classic", "random_start": False, "noise": 0}
    env = gymnasium.make("surefoot/Streaming-v0", traces=path, video=envivio(), **options)
    (tables,) = reference("observations.csv", "plan").values()
    rows = reference("chunks.csv", "trace", "plan")["norway_plain.txt", "cycle"]
    for _ in range(2):  # Nothing is left over from the first episode.
        observation, _ = env.reset()
        for table, row in zip(tables, rows[1:], strict=True):
            expected = [[float(table[f"s{r}_{c}"]) for c in range(8)] for r in range(6)]
            np.testing.assert_allclose(observation, expected, rtol=1e-3, atol=1e-4)
            observation, reward, terminated, *_ = env.step(int(row["level"]))
            assert reward == pytest.approx(float(row["reward_linear"]), abs=2e-3)
        assert terminated
        assert not observation[4, :6].any()


@pytest.mark.parametrize("observation", ["relative", "classic"])
def test_the_environment_is_the_same_in_jaxs_64_bit_mode(observation):
    def three_steps():
        env = streaming.Streaming("synthetic:3", observation=observation)
        key, params = jax.random.key(1), jax.device_put(env.params)

        def step(state, level):
            outcome = env.step(key, state, level, params)
            return outcome.state, (outcome.observation, outcome.reward)

        first, _ = jax.jit(env.reset)(key, params)
        return jax.lax.scan(step, first, np.arange(3))[1]

    expected = three_steps()
    with jax.enable_x64():
        for actual, wanted in zip(three_steps(), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("client", ["pensieve", "hls.js", "dash.js"])
def test_the_float32_path_follows_the_float64_one_under_any_conditions(client):
    player = PlayerConfig(buffer_cap=12.1, client=client, audio=0.1)
    rng, simulator = np.random.default_rng(0), Simulator(player)
    params = SimParams.of(generate(5, 0), [Video.from_ladder([0.2, 1, 3], 2.0, 20)])
    factors = rng.uniform(0.5, 2, (2, 5))
    episodes = EpisodeSpec.from_start(np.arange(5))._replace(
        start_time=rng.uniform(0, 399, 5), rate_scale=factors[0], time_scale=factors[1]
    )
    state, step = simulator.reset(params, episodes)[0], jax.jit(simulator.step)
    for level in rng.integers(3, size=(19, 5)):
        _, single = step(params, episodes, state, level)
        state, double = simulator.step(params, episodes, state, level)
        assert single.delay.dtype == np.float32
        np.testing.assert_allclose(single, double, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("family", "scale"),
    [("norway", "1"), ("fcc", "1"), ("puffer", "1"), ("belgium_4g", "0.1"), ("lumos_5g", "1")],
)
def test_the_baselines_match_the_reference(family, scale):
    rows = reference("qoe.csv", "family", "bandwidth_scale")[family, scale]
    traces = streaming.read_traces(
        public_data("streaming", "traces", f"{family}.tar.gz", "test"), scale=float(scale)
    )
    by_name = {trace.name.rpartition("/")[2]: trace for trace in traces}
    scores = streaming.evaluate(None, [by_name[row["trace"]] for row in rows], envivio()).scores
    for ours, theirs in {
        "buffer": "buffer_based",
        "rate": "rate_based",
        "bola": "bola",
        "mpc": "robust_mpc",
    }.items():
        assert np.mean(np.abs(scores[ours]["qoe"] - column(rows, theirs)) < 1e-6) > 0.95
        assert scores[ours]["qoe"].mean() == pytest.approx(column(rows, theirs).mean(), abs=2e-3)


def test_the_optimum_matches_the_reference():
    rows = reference("qoe.csv", "family")["norway",][:60:20]
    traces = [
        public_data("streaming", "traces", "norway.tar.gz", "test", row["trace"]) for row in rows
    ]
    found = streaming.evaluate(None, traces, envivio(), optimum=True).scores["optimum"]["qoe"]
    np.testing.assert_allclose(found, column(rows, "offline_optimum"), atol=0.012)


def test_the_optimum_is_the_best_of_all_plans_of_a_short_video():
    (trace,), video = generate(1, 3), Video.from_ladder([0.5, 1.5, 3], 4, 6)
    plans = itertools.product(range(3), repeat=5)
    best = max(follow(plan, trace, video).qoe[1:].mean() for plan in plans)
    assert streaming.evaluate(None, trace, video, optimum=True).qoe["optimum"] == pytest.approx(
        best, abs=0.01
    )


def test_an_episode_worked_by_hand():
    """1 MB/s for 2 s, nothing for 3 s, and round again from t = 10."""
    trace = Trace("t", [10, 12, 15], [99, 8, 0])
    video = Video("v", [1, 4], [[1e6, 9], [1e6, 2.5e6], [0.25e6, 9]], 6.0)
    player = {
        "payload": 1,
        "round_trip": 0.5,
        "first_level": 0,
        "buffer_cap": 7,
        "sleep_quantum": 2,
    }
    chunks = follow([1, 0], trace, video, **player, stall_weight=10, switch_weight=2)
    np.testing.assert_allclose(chunks.delay, [1.5, 6, 0.75])
    np.testing.assert_allclose(chunks.sleep, [0, 0, 6])
    np.testing.assert_allclose(chunks.buffer, [6, 6, 5.25])
    np.testing.assert_allclose(chunks.qoe, [1 - 15, 4 - 6, 1 - 6])


@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3)), min_size=1, max_size=9),
    st.integers(0, 99),
    st.integers(1, 99),
)
def test_delivery_is_that_of_walking_the_trace(rows, start, size):
    lengths, rates = np.transpose([*rows, (1, 1)])
    trace = Trace("t", np.append(0, lengths.cumsum()), np.append(0, rates) * 8)
    each_second, clock, left = np.repeat(rates, lengths), start % lengths.sum(), size
    while left >= (rate := each_second[clock % len(each_second)]):
        clock, left = clock + 1, left - rate
    packed = PackedTraces.of([generate(1, 0)[0], trace])
    found = packed.download_seconds(1, np.float64(start % lengths.sum()), size * 1e6)
    assert found == pytest.approx(clock + left / rate - start % lengths.sum())
    assert packed.delivered(1, np.float64(start % lengths.sum()), found) == pytest.approx(
        size * 1e6
    )


def test_traces_of_unequal_length_take_no_padding():
    traces = [Trace("t", np.arange(n), np.ones(n)) for n in [100_000, *[10] * 2000]]
    tracemalloc.start()
    PackedTraces.of(traces)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 120_000 * 8 * 10


def test_scores_depend_on_neither_order_nor_any_generator():
    traces = generate(6, 0)
    forwards, backwards = (streaming.evaluate(None, each).scores for each in (traces, traces[::-1]))
    for name, each in forwards.items():
        np.testing.assert_allclose(each["qoe"], backwards[name]["qoe"][::-1], rtol=1e-12)


@pytest.mark.filterwarnings("error")
@pytest.mark.charts
def test_the_scores_outlive_a_report_that_cannot_be_drawn(monkeypatch, capfd):
    expected = streaming.evaluate(None, "synthetic:2").qoe
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert streaming.evaluate(None, "synthetic:2", out="a").qoe == expected
    assert "warning: The report could not be written (" in capfd.readouterr().err

    assert (
        run(["stream", "evaluate", "--traces", "synthetic:2", "--scale", "1000", "--out", "b"]) == 0
    )
    printed = capfd.readouterr()
    assert "against mpc" in printed.out
    assert "Report:" not in printed.out
    assert "warning: The report could not be written (" in printed.err
    assert "surefoot report" not in printed.err
    assert printed.err.count("The traces average") == 1
    for folder in ("a", "b"):
        assert [path.name for path in Path(folder).iterdir()] == ["scores.csv"]


def test_scoring_without_a_report_imports_no_matplotlib():
    code = (
        "import sys; from surefoot.streaming import evaluate; evaluate(None, 'synthetic:1'); "
        "assert 'matplotlib' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
