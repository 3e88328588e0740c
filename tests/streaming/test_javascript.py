"""The exported module: its checks in Node.js, and its plug-ins in the real players."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from surefoot import streaming
from surefoot.streaming import PlayerConfig, Trace

GOOD = {
    "buffer": 12.5,
    "lastLevel": 1,
    "chunksLeft": 40,
    "chunkSeconds": 4,
    "downloadBytes": [450_283, 155_580],
    "downloadSeconds": [0.89, 0.38],
    "bitrates": [0.3, 0.75, 1.2],
    "nextSizes": [150_000, 375_000, 600_000],
}


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        assert not os.environ.get("CI"), f"{missing} are required in CI."
        pytest.skip(f"{missing[0]} is not installed")


def train(video, steps, **player):
    small = {"playbacks": 64, "minibatches": 2, "hidden_sizes": (32,), "progress": False}
    return streaming.train("synthetic:30", video, steps, player=PlayerConfig(**player), **small)


@pytest.fixture(scope="module")
def policy():
    return train(streaming.Video.from_ladder([0.5, 1, 2, 4], 4, 20), 1, buffer_cap=20)


def in_node(policy, expression):
    require("node")
    policy.export("policy.mjs")
    code = f"""import * as ours from "./policy.mjs";
    const attempt = (f) => (x) => {{ try {{ return f(x); }} catch (e) {{ return e.message; }} }};
    console.log(JSON.stringify({expression}));"""
    return json.loads(subprocess.check_output(["node", "--input-type=module", "-e", code]))


def test_a_bad_field_is_named(policy):
    faults = [
        {"buffer": None},
        {"buffer": "12"},
        {"buffer": 12_500},
        {"lastLevel": 3},
        {"lastLevel": 0.5},
        {"chunksLeft": -1},
        {"chunkSeconds": 4000},
        {"bufferCap": 0},
        {"bitrates": [300, 750, 1200]},
        {"bitrates": [1.2, 0.75, 0.3]},
        {"bitrates": [1, 2, 3, 4, 5]},
        {"nextSizes": [1.2e6, 3e6, 4.8e6]},
        {"nextSizes": [150, 375, 600]},
        {"nextSizes": [150_000]},
        {"downloadSeconds": [890, 380]},
        {"downloadBytes": [450, 155]},
        {"downloadBytes": [450_283]},
    ]
    players = json.dumps([GOOD | fault for fault in faults])
    messages = in_node(policy, f"{players}.map(attempt(ours.chooseLevel))")
    for fault, message in zip(faults, messages, strict=True):
        assert next(iter(fault)) in str(message), fault


def test_unknown_sizes_no_history_and_what_it_was_trained_for(policy):
    changes = [{}, {"nextSizes": None}, {"nextSizes": [None] * 3}, {"bufferCap": 13}]
    changes += [{"downloadBytes": [], "downloadSeconds": [], "lastLevel": -1}]
    players = json.dumps([GOOD | change for change in changes])
    scores, trained_for = in_node(policy, f"[{players}.map(ours.scoreLevels), ours.TRAINED_FOR]")
    assert scores[0] == scores[1] == scores[2] != scores[3]
    assert np.argmax(scores[4]) == 0
    assert (trained_for["bufferCap"], trained_for["bitrates"]) == (20, [0.5, 1, 2, 4])

    zeros, ladder = np.zeros(10), np.array([0.5, 1, 2, 4])
    assert (
        policy(streaming.Player(0, 0, 9, 4, zeros, zeros, ladder, 5e5 * ladder, 0 * ladder, 0)) == 0
    )


@pytest.fixture(scope="module")
def real_players():
    require("npm", "ffmpeg", "chromium")
    path = Path(__file__).parents[2] / "benchmarks" / "real_players.py"
    spec = importlib.util.spec_from_file_location("real_players", path)
    module = sys.modules["real_players"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.set_up()
    return module


@pytest.mark.slow
def test_the_plug_ins_in_both_players_and_their_types(real_players):
    """The controllers are trained for another ladder and chunk duration than those played."""
    video = streaming.Video.from_ladder([1, 2.5, 5, 9], 4, 20)
    low, module, vmaf = (Path(f"{name}.mjs").resolve() for name in ("low", "ours", "vmaf"))
    train(video, 600_000).export(module)
    stubborn = train(video, 1)
    stubborn.layers[-1] = 0 * stubborn.layers[-1][0], np.array([0, 1, 0, 0], np.float32)
    stubborn.export(low)
    scored = streaming.Video("v", video.bitrates, video.sizes, 4, np.full_like(video.sizes, 50))
    train(scored, 1, qoe="vmaf").export(vmaf)

    fast, slow = Trace("fast", [0, 99], [12, 12]), Trace("slow", [0, 99], [0.9, 0.9])
    drop = Trace("drop", [0, 2.5, 99], [0, 12, 0.6])
    cases = {
        "seek": {"trace": fast, "seek": (4, 70)},
        "slow": {"trace": slow},
        "drop": {"trace": drop, "buffer_cap": 6},
        "capped": {"trace": fast, "max_level": 2},
        "live": {"trace": fast, "live": True},
        "in charge": {"trace": fast, "controller": low},
        "undecided": {"trace": fast, "controller": vmaf},
    }
    for player in ("hls.js", "dash.js"):
        shared = {"controller": module, "seconds": 14, "buffer_cap": 12}
        results = real_players.play(
            [real_players.Job(player, **shared | x) for x in cases.values()]
        )
        results = dict(zip(cases, results, strict=True))
        levels = {name: [x["level"] for x in each["segments"]] for name, each in results.items()}
        for name, result in results.items():
            about = player, name, result
            assert result["played"] >= 14, about
            assert (result["errors"], len(result["warnings"])) == ([], name == "undecided"), about
        assert results["seek"]["position"] > 78
        assert min(levels[name][-1] for name in ("seek", "live", "undecided")) >= 4, (
            player,
            levels,
        )
        assert np.mean(levels["slow"]) < 1.5, (player, levels)
        assert results["drop"]["abandoned"], (player, levels)
        assert levels["drop"][-1] <= 1, (player, levels)
        assert max(levels["capped"]) == 2, (player, levels)
        # Its second level, at 2.5 of 9, stands for 1.2 of 4.3. The player alone would go higher.
        assert set(levels["in charge"][2:]) == {2}, (player, levels)

    Path("node_modules").symlink_to(real_players.FILES / "node_modules")
    Path("use.mts").write_text("""
        import Hls from "hls.js";
        import * as dashjs from "dashjs";
        import choose, { hlsAbrController, useInDash, TRAINED_FOR } from "./ours.mjs";
        new Hls({ abrController: hlsAbrController(Hls) });
        useInDash(dashjs, dashjs.MediaPlayer().create());
        const { bitrates } = TRAINED_FOR;
        const player = { buffer: 0, chunksLeft: 9, chunkSeconds: 2, bitrates };
        const level: number = choose(player);
        // @ts-expect-error
        choose({ ...player, buffer: "none" });
    """)
    options = "--noEmit --strict --skipLibCheck --module esnext --moduleResolution bundler"
    subprocess.run(["node_modules/.bin/tsc", *options.split(), "use.mts"], check=True)
