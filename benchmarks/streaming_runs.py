"""What `streaming.py` measures, each in a process of its own."""

import time
import tracemalloc
import warnings
from functools import cache
from pathlib import Path

import numpy as np

from surefoot import streaming
from surefoot.base.compile_time import total_compile_seconds
from surefoot.streaming import StreamConfig, StreamPolicy, read_traces
from surefoot.streaming.simulator import EpisodeSpec, PackedTraces, SimParams, Simulator

DATA = Path(__file__).parents[2] / "shared" / "data" / "streaming"
ENVIVIO = DATA / "videos" / "envivio"
FAMILIES = ["norway", "fcc", "puffer", "belgium_4g", "lumos_4g", "lumos_5g"]
SCALED = {"belgium_4g": 0.1, "lumos_4g": 0.1, "lumos_5g": 0.01}
STANDARD = ["norway/train", "fcc/train"]
EVERYTHING = [f"{family}/train" for family in FAMILIES] + ["fcc/train_extra"]
LADDERS = [ENVIVIO, DATA / "videos" / "sita", DATA / "formats" / "sabre" / "movie.json"]
RATE_STEPS = 8_000_000

warnings.simplefilter("ignore")


@cache
def split(name: str, scale: float = 1.0) -> list[streaming.Trace]:
    family, part = name.split("/")
    return read_traces(DATA / "traces" / f"{family}.tar.gz" / part, scale=scale)


def timed_train(
    splits: list[str], videos: list[Path], seed: int, steps: int | None, config: StreamConfig
) -> tuple[StreamPolicy, float]:
    traces = [trace for name in splits for trace in split(name)]
    began = time.perf_counter()
    policy = streaming.train(traces, videos, steps, seed, config=config)
    return policy, time.perf_counter() - began


def score(case: str, seed: int, steps: int | None, part: str) -> dict[str, object]:
    """For each test set, every trace's QoE under the policy and under RobustMPC."""
    tests = [(family, 1.0) for family in FAMILIES] + list(SCALED.items())
    splits, videos, video = EVERYTHING, [ENVIVIO], ENVIVIO
    if case == "standard":
        splits, tests = STANDARD, tests[:2]
    elif case == "ladders":
        videos, video, tests = LADDERS, DATA / "formats" / "sabre" / "bbb4k.json", tests[3:4]
    policy, seconds = timed_train(splits, videos, seed, steps, StreamConfig())
    found = {}
    for family, scale in tests:
        scores = streaming.evaluate(policy, split(f"{family}/{part}", scale), video).scores
        label = family if scale == 1 else f"{family} × {scale}"
        found[label] = [scores[name]["qoe"].tolist() for name in ("policy", "mpc")]
    return {"seconds": seconds, "tests": found}


def adapting(family: str, meta: bool, seed: int, steps: int | None, part: str) -> list[float]:
    """QoE after 0, 1, 5 and 20 updates on ten traces: the mean over three draws of those."""
    scale = SCALED.get(family, 1.0)
    others = [name for name in EVERYTHING if not name.startswith(family)]
    config = StreamConfig(meta=meta, tasks=("clusters",) if meta else ())
    policy, _ = timed_train(others, [ENVIVIO], seed, steps, config)
    training, tests = split(f"{family}/train", scale), split(f"{family}/{part}", scale)
    params = SimParams.of(tests, policy.videos)
    episodes = EpisodeSpec.from_start(np.arange(len(tests)))
    simulator = Simulator(policy.outlook.player)

    def qoe(policy: StreamPolicy) -> float:
        return simulator.rollout(params, episodes, policy).scores()["qoe"].mean()

    curves = []
    for draw in range(3):
        order = np.random.default_rng([seed, draw]).permutation(len(training))
        few = [training[index] for index in order[:10]]
        adapted = [streaming.adapt(policy, few, updates, draw).policy for updates in (1, 5, 20)]
        curves.append([qoe(each) for each in (policy, *adapted)])
    return np.mean(curves, axis=0).tolist()


def rate(seed: int) -> float:
    """Steps a second at the defaults, with validation's time but not compilation's."""
    traces = [trace for name in STANDARD for trace in split(name)]
    train = streaming.train  # Importing it is no part of the timing.
    compiling, began = total_compile_seconds(), time.perf_counter()
    train(traces, ENVIVIO, RATE_STEPS, seed, progress=False)
    return RATE_STEPS / (time.perf_counter() - began - (total_compile_seconds() - compiling))


def memory() -> list[float]:
    """Megabytes in 10,000 traces of 10 to 100,000 rows, and the peak while packing them."""
    lengths = (10 / np.linspace(1e-4, 1, 10_000)).astype(int)
    traces = [streaming.Trace("t", np.arange(n), np.ones(n)) for n in lengths]
    tracemalloc.start()
    PackedTraces.of(traces)
    return [16e-6 * lengths.sum(), 1e-6 * tracemalloc.get_traced_memory()[1]]
