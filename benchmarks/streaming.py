"""Bitrate control against RobustMPC and two real players. `--quick` never scores on test splits."""

import shutil
import tempfile
from functools import partial
from itertools import product
from statistics import median

import numpy as np

import surefoot
from surefoot.runs.intervals import mean_and_margin
from surefoot.streaming import PlayerConfig
from surefoot.streaming.player_rules import play_as
from surefoot.streaming.simulator import EpisodeSpec, SimParams

import real_players
import streaming_runs
from harness import CORES, HERE, command, launcher, main, measure, require_data, seeds
from streaming_runs import CHANGES, DATA, ENVIVIO, EVERYTHING, FAMILIES, LADDERS, STANDARD

POLICIES = HERE / "results" / "streaming-policies"
NEEDED = ["streaming/videos/envivio", *(f"streaming/traces/{x}.tar.gz" for x in FAMILIES)]
PLAYBACKS_AT_ONCE = 32
LEAST_MBPS = 0.55
"""The lowest level with its audio and round trips needs 0.47."""


def part(bench):
    return "tuning" if bench.quick else "test"


def policies(bench, jobs):
    """The file of each named job, trained once for all the cases of a run."""
    require_data(*NEEDED)
    POLICIES.mkdir(parents=True, exist_ok=True)
    shared = {"splits": STANDARD, "videos": 48, "steps": 3_000_000 if bench.quick else None}
    files = [str(POLICIES / f"{name}-{part(bench)}.safetensors") for name in jobs]
    trainings = [shared | job | {"file": x} for job, x in zip(jobs.values(), files, strict=True)]
    bench.scores("streaming_runs.trained", trainings)
    return files


def by_seed(bench, name, count=3, **job):
    return policies(bench, {f"{name}-{s}": job | {"seed": s} for s in seeds(bench, count)})


def interval(differences, digits=3):
    gain, margin = mean_and_margin(differences)
    return f"{gain - margin:+.{digits}f} to {gain + margin:+.{digits}f}"


def against_mpc(bench, files, only=None, **job):
    job["part"] = part(bench)
    runs = bench.scores("streaming_runs.scores", [job | {"file": file} for file in files])
    (mpc,) = bench.cached("streaming_runs.scores", [job | {"file": None}])
    yield ["Test", "Policy", "Its seeds", "RobustMPC", "Difference, 95%"]
    for test in only or mpc:
        ours = np.array([run[test] for run in runs])
        each = ", ".join(f"{qoe:.3f}" for qoe in ours.mean(axis=1))
        difference = interval(ours.mean(axis=0) - mpc[test])
        yield [test, f"{ours.mean():.3f}", each, f"{np.mean(mpc[test]):.3f}", difference]


def standard(bench):
    yield from against_mpc(bench, by_seed(bench, "standard"))


def everything(bench):
    yield from against_mpc(bench, by_seed(bench, "everything", splits=EVERYTHING), rescaled=False)


def ladders(bench):
    require_data("streaming/videos/sita", "streaming/formats/sabre")
    files = by_seed(bench, "ladders", splits=EVERYTHING, videos=list(map(str, LADDERS)))
    video = str(DATA / "formats" / "sabre" / "bbb4k.json")
    yield from against_mpc(bench, files, ["belgium_4g"], rescaled=False, video=video)


def long(bench):
    """Each link's QoE as a share of RobustMPC's, for policies that saw only a clip of 100 s."""
    jobs = [{"file": file} for file in [None, *by_seed(bench, "clip", videos=25)]]
    mpc, *runs = bench.scores("streaming_runs.on_flat_links", jobs)
    yield ["Playing", "Policy", "RobustMPC", "Ratio by seed", "On the worst link"]
    for case, theirs in mpc.items():
        ours = np.array([run[case] for run in runs])
        ratios = ours.mean(axis=0) / theirs
        each = ", ".join(f"{ratio:.3f}" for ratio in ours.mean(axis=1) / np.mean(theirs))
        worst = f"{ratios.min():.3f}, at {streaming_runs.FLAT_LINKS[ratios.argmin()]:.1f} Mbit/s"
        yield [case, f"{ours.mean():.3f}", f"{np.mean(theirs):.3f}", each, worst]


def adapting(bench):
    (file,) = by_seed(bench, "standard", 1)
    yield ["New", "RobustMPC", "Start", "Adapted", "Worst draw", "From scratch", "Most seconds"]
    for change in CHANGES:
        draws = range(100, 102) if bench.quick else range(5)
        jobs = [{"change": change, "part": part(bench), "draw": draw} for draw in draws]
        runs = bench.scores("streaming_runs.adapting", [job | {"file": file} for job in jobs])
        others = bench.scores("streaming_runs.from_scratch", jobs)
        runs = [run | other for run, other in zip(runs, others, strict=True)]
        mpc, start, adapted, scratch = (
            f"{np.mean([run[key] for run in runs]):.3f}"
            for key in ("mpc", "start", "adapted", "scratch")
        )
        worst = f"{min(run['adapted'] - run['start'] for run in runs):+.3f}"
        yield [
            change,
            mpc,
            start,
            adapted,
            worst,
            scratch,
            f"{max(x['seconds'] for x in runs):.0f}",
        ]


def meta(bench):
    seed = seeds(bench, 1)[0]
    jobs = {f"standard-{seed}": {"seed": seed}, f"meta-{seed}": {"seed": seed, "meta": True}}
    files = policies(bench, jobs)
    yield ["New player", "Start", "No update", "1 update", "5 updates"]
    for change in (name for name, (*_, player) in CHANGES.items() if player):
        job = {"change": change, "part": part(bench), "draws": 2 if bench.quick else 5}
        curves = bench.scores("streaming_runs.learning_curve", [job | {"file": x} for x in files])
        for start, curve in zip(("plain", "meta"), curves, strict=True):
            yield [change, start, *(f"{qoe:.3f}" for qoe in curve)]


def browser_traces(bench):
    """Evenly spaced in name from three families. Some have outages; none is too slow to play."""
    counts = (
        {"norway": 2, "fcc": 1, "puffer": 1}
        if bench.quick
        else {"norway": 8, "fcc": 4, "puffer": 4}
    )
    splits = (streaming_runs.split(f"{name}/{part(bench)}") for name in counts)
    playable = ([trace for trace in own if trace.mean >= LEAST_MBPS] for own in splits)
    families = zip(playable, counts.values(), strict=True)
    return [own[(2 * i + 1) * len(own) // (2 * n)] for own, n in families for i in range(n)]


def in_browser(bench, client, cap, module):
    """For the player's own logic and for ours: each trace's QoE, stall and lag."""
    traces = browser_traces(bench)
    jobs = [real_players.Job(client, t, x, cap) for t in traces for x in (None, module)]

    def batch(start):
        results = real_players.play(jobs[start : start + PLAYBACKS_AT_ONCE])
        assert not any(each["errors"] or each["warnings"] for each in results), results
        return [[real_players.linear_qoe(x), max(x["stall"], 0), x["lag"]] for x in results]

    starts = range(0, len(jobs), PLAYBACKS_AT_ONCE)
    rows = [row for i in starts for row in bench.once([client, cap, i], partial(batch, i))]
    return np.transpose(rows[0::2]), np.transpose(rows[1::2])


def in_simulator(bench, client, cap, policy):
    """The mean QoE of the imitation of the player's own logic, and of ours."""
    traces, video = browser_traces(bench), policy.videos[0]
    player = PlayerConfig(client=client, buffer_cap=cap).resolved([video])
    factors = dict(zip(("factor", "up_factor"), real_players.HLS_FACTORS, strict=True))
    episodes, params = EpisodeSpec.from_start(np.arange(len(traces))), SimParams.of(traces, [video])
    own = play_as(client, player, params, episodes, **factors if client == "hls.js" else {})
    return own.scores()["qoe"].mean(), np.mean(streaming_runs.qoe(policy, traces, video, player))


def players(bench):
    """One controller for each buffer, trained on the DASH manifest, plays in both players."""
    require_data(*NEEDED)
    caps, manifest = (30, 6), str(real_players.set_up())
    job = {"videos": manifest, "seed": seeds(bench, 1)[0]}
    files = policies(bench, {f"player-{x}": job | {"player": {"buffer_cap": x}} for x in caps})
    yield [
        *("Player", "Buffer, s", "Its own QoE", "Ours", "Difference, 95%"),
        *(
            "Stall, s: its own / ours",
            "Difference, 95%",
            "Simulated: its own / ours",
            "Most lag, s",
        ),
    ]
    for client, (cap, file) in product(("hls.js", "dash.js"), zip(caps, files, strict=True)):
        policy, module = surefoot.load(file), POLICIES / f"player-{cap}.mjs"
        policy.export(module)
        own, ours = in_browser(bench, client, cap, module)
        simulated = zip(in_simulator(bench, client, cap, policy), (own, ours), strict=True)
        yield [
            *(
                client,
                cap,
                f"{own[0].mean():.3f}",
                f"{ours[0].mean():.3f}",
                interval(ours[0] - own[0]),
            ),
            f"{own[1].mean():.1f} / {ours[1].mean():.1f}",
            interval(ours[1] - own[1], 1),
            " / ".join(f"{x:.3f} ({x / real[0].mean() - 1:+.0%})" for x, real in simulated),
            f"{max(own[2].max(), ours[2].max()):.1f}",
        ]


def reading(bench):
    yield ["A file of 60 MiB", "Seconds, from a cold start", "Peak MB"]
    with tempfile.TemporaryDirectory() as folder:
        for form in streaming_runs.LARGE_FILES:
            measure("streaming_runs.write_large", CORES, file=f"{folder}/log", form=form)
            peak, seconds = command(
                launcher("streaming_runs.read_large", file=f"{folder}/log"), CORES
            )
            yield [form, f"{seconds:.1f}", peak]


def speed(bench):
    require_data(*NEEDED)
    yield ["Case", "Measured"]
    rates = [measure("streaming_runs.rate", CORES[:1], seed=seed) for seed in seeds(bench, 3)]
    yield ["Training on one core, steps a second", f"{median(rates):,.0f}"]
    with tempfile.TemporaryDirectory() as folder:
        surefoot.streaming.train(video=ENVIVIO, steps=1, out=f"{folder}/run", progress=False)
        traces = DATA / "traces" / "norway.tar.gz" / "test"
        flags = ["--json", "--out", f"{folder}/out", "--traces", traces]
        _, seconds = command(
            ["-m", "surefoot", "stream", "evaluate", f"{folder}/run", *flags], CORES
        )
    yield ["Five controllers on 142 traces with the report, from a cold start, s", f"{seconds:.1f}"]
    size, peak = measure("streaming_runs.memory", CORES)
    yield ["10,000 traces: their MB, and the peak while packing", f"{size:.0f}, {peak:.0f}"]


if __name__ == "__main__":
    cases = (standard, everything, ladders, long, adapting, meta, players, reading, speed)
    main("streaming", __doc__, {case.__name__: case for case in cases})
    shutil.rmtree(POLICIES, ignore_errors=True)
