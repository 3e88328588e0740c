"""What `streaming.py` measures, each in a process of its own."""

import json
import resource
import time
import tracemalloc
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np

import surefoot
from surefoot import streaming
from surefoot.base.compile_time import total_compile_seconds
from surefoot.streaming import PlayerConfig, Trace, read_traces
from surefoot.streaming.evaluation import baseline_controllers
from surefoot.streaming.packed_traces import PackedTraces
from surefoot.streaming.simulator import EpisodeSpec, SimParams, Simulator

import harness

DATA = harness.DATA / "streaming"
ENVIVIO = DATA / "videos" / "envivio"
FAMILIES = ["norway", "fcc", "puffer", "belgium_4g", "lumos_4g", "lumos_5g"]
MEANS = (2, 3, 4, 5)
STANDARD = ["norway/train", "fcc/train"]
EVERYTHING = [f"{family}/train" for family in FAMILIES] + ["fcc/train_extra"]
LADDERS = [ENVIVIO, DATA / "videos" / "sita", DATA / "formats" / "sabre" / "movie.json"]
CHANGES = {
    "Puffer": ("puffer", 1, {}),
    "Lumos 5G × 0.01": ("lumos_5g", 0.01, {}),
    "FCC, 12 s buffer, 0.3 s round trip": ("fcc", 1, {"buffer_cap": 12, "round_trip": 0.3}),
    "Norway, 20 s buffer, stall 15, switch 0.3": (
        "norway",
        1,
        {"buffer_cap": 20, "stall_weight": 15, "switch_weight": 0.3},
    ),
}
"""What a policy is adapted to: a family, a factor on its rates, and the player's settings."""
FLAT_LINKS = np.arange(1, 6.01, 0.2)
LIVE_BUFFER = 8
RATE_STEPS = 8_000_000

warnings.simplefilter("ignore")


@cache
def split(name, scale=1.0):
    family, part = name.split("/")
    if (family, part) == ("fcc", "tuning"):
        part = "train_extra"
    part = "train" if part == "tuning" else part
    return read_traces(DATA / "traces" / f"{family}.tar.gz" / part, scale=scale, notify=len)


def trained(file, splits, videos, seed, steps, player=None, **settings):
    """Train into `file`. A number for `videos` is so many chunks of Envivio."""
    traces = [trace for name in splits for trace in split(name)]
    videos = streaming.read_video(ENVIVIO, chunks=videos) if isinstance(videos, int) else videos
    began = time.perf_counter()
    policy = streaming.train(traces, videos, steps, seed, player=player, progress=False, **settings)
    policy.save(file)
    return time.perf_counter() - began


def qoe(policy, traces, video, player=None, live=False):
    """On each trace. Without a policy, RobustMPC's."""
    config = PlayerConfig.of(player).resolved([video])
    simulator, params = Simulator(config), SimParams.of(traces, [video])

    def controller(player):
        player = player._replace(chunks_left=np.inf + player.chunks_left) if live else player
        return policy(player, config.buffer_cap)

    choose = controller if policy else baseline_controllers(simulator, params, video)["mpc"]
    episodes = EpisodeSpec.from_start(np.arange(len(traces)))
    return simulator.rollout(params, episodes, choose).scores()["qoe"].tolist()


def test_sets(part, rescaled):
    sets = {family: split(f"{family}/{part}") for family in FAMILIES}
    for family in FAMILIES[2:] if rescaled else ():
        own = np.mean([trace.mean for trace in sets[family]])
        sets |= {f"{family} at {x}": [t.scaled(x / own) for t in sets[family]] for x in MEANS}
    return sets


def scores(file, part, rescaled=True, video=None):
    policy, video = file and surefoot.load(file), streaming.read_video(video or ENVIVIO)
    return {name: qoe(policy, own, video) for name, own in test_sets(part, rescaled).items()}


def on_flat_links(file):
    """Ten minutes of Envivio, end to end: on demand, and live with a short buffer."""
    policy, clip = file and surefoot.load(file), streaming.read_video(ENVIVIO)
    video = clip.take(np.arange(150) % clip.chunks)
    links = [Trace("flat", [0, 100], [rate, rate]) for rate in FLAT_LINKS]
    return {
        "10 minutes": qoe(policy, links, video),
        "live": qoe(policy, links, video, live=True),
        f"live, {LIVE_BUFFER} s buffer": qoe(
            policy, links, video, {"buffer_cap": LIVE_BUFFER}, True
        ),
    }


def _change(name, part, draw):
    """Ten traces to adapt on, a function that scores a policy on others, and the player."""
    family, scale, player = CHANGES[name]
    training = split(f"{family}/train", scale)
    order = np.random.default_rng(draw).permutation(len(training))
    tests = split(f"{family}/{part}", scale)
    few = [training[index] for index in order[:10]]
    if part == "tuning":
        tests = [trace for trace in tests if trace not in few]
    score = partial(qoe, traces=tests, video=streaming.read_video(ENVIVIO), player=player)
    return few, lambda policy: float(np.mean(score(policy))), player


def adapting(file, change, part, draw):
    few, score, player = _change(change, part, draw)
    policy, began = surefoot.load(file), time.perf_counter()
    adapted = streaming.adapt(policy, few, seed=draw, player=player, progress=False).policy
    seconds = time.perf_counter() - began
    return {"start": score(policy), "adapted": score(adapted), "seconds": seconds}


def from_scratch(change, part, draw):
    few, score, player = _change(change, part, draw)
    policy = streaming.train(few, ENVIVIO, 3_000_000, draw, player=player, progress=False)
    return {"scratch": score(policy), "mpc": score(None)}


def learning_curve(file, change, part, draws):
    """The mean QoE after 0, 1 and 5 updates."""

    def curve(draw):
        (few, score, player), best = _change(change, part, draw), []
        settings = {"player": player, "progress": False, "callback": lambda _, x: best.append(x)}
        streaming.adapt(surefoot.load(file), few, 5, draw, **settings)
        return [score(best[updates]) for updates in (0, 1, 5)]

    return np.mean([curve(draw) for draw in range(draws)], axis=0).tolist()


def rate(seed):
    """Steps a second at the defaults, with validation's time but not compilation's."""
    traces = [trace for name in STANDARD for trace in split(name)]
    train = streaming.train  # Importing it is no part of the timing.
    compiling, began = total_compile_seconds(), time.perf_counter()
    train(traces, ENVIVIO, RATE_STEPS, seed, progress=False)
    return RATE_STEPS / (time.perf_counter() - began - (total_compile_seconds() - compiling))


def memory():
    """Megabytes in 10,000 traces of 10 to 100,000 rows, and the peak while packing them."""
    lengths = (10 / np.linspace(1e-4, 1, 10_000)).astype(int)
    traces = [Trace("t", np.arange(n), np.ones(n)) for n in lengths]
    tracemalloc.start()
    PackedTraces.of(traces)
    return [16e-6 * lengths.sum(), 1e-6 * tracemalloc.get_traced_memory()[1]]


LARGE_FILES = {
    "Mahimahi": ("", lambda i: f"{i // 2 + 1}\n"),
    "Two columns": ("", lambda i: f"{i / 10:.1f}\t{1 + i % 977 / 100:.2f}\n"),
    "CSV with dates and Windows line ends": (
        "time,kbps,operator\r\n",
        lambda i: f"{time.strftime('%F %T', time.gmtime(1.7e9 + i))},{900 + i % 977},Telia\r\n",
    ),
    "Player log in JSON Lines": (
        "",
        lambda i: (
            json.dumps(
                {"session": f"s{i // 200}", "bytes": 500_000, "start": 4 * i, "end": 4 * i + 2}
            )
            + "\n"
        ),
    ),
}
"""A header, and what makes each row."""


def write_large(file, form):
    header, row = LARGE_FILES[form]
    with Path(file).open("w", newline="") as stream:
        size, index = stream.write(header), 0
        while size < 60 << 20:
            size += stream.write("".join(map(row, range(index, index + 1000))))
            index += 1000


def read_large(file):
    read_traces(file, notify=len)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
