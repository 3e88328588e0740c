"""Whole playbacks in NumPy and float64, with no noise: what every score comes from."""

from functools import partial
from typing import Any

import numpy as np

from surefoot.streaming.controllers import Controller, one_at_a_time
from surefoot.streaming.optimum import best_plan
from surefoot.streaming.simulator import Chunk, Simulator, Viewing, World


def play(simulator: Simulator, world: World, viewing: Viewing, controller: Controller) -> Chunk:
    """Each figure by playback and chunk. The playbacks must be of one length."""
    now, first = simulator.start(world, viewing)
    chunks = [first]
    while now.chunk[0] < world.chunks[viewing.video[0]]:
        level = controller(simulator.observe(world, viewing, now))
        now, chunk = simulator.step(world, viewing, now, level)
        chunks.append(chunk)
    return Chunk._make(np.stack(column, axis=1) for column in zip(*chunks, strict=True))


def play_in_turn(simulator: Simulator, world: World, name: str, choose: Controller) -> Chunk:
    """Each trace from start to end before the next, for a function that may keep some state."""
    controller = partial(one_at_a_time, name, choose)
    viewings = (Viewing.plain(np.array([trace])) for trace in range(len(world.links.first)))
    each = [play(simulator, world, viewing, controller) for viewing in viewings]
    return Chunk._make(np.concatenate(column) for column in zip(*each, strict=True))


def play_optimum(simulator: Simulator, world: World) -> Chunk:
    traces = np.arange(len(world.links.first))
    plans = np.array([best_plan(simulator, world, trace) for trace in traces.tolist()])
    return play(
        simulator, world, Viewing.plain(traces), lambda player: plans[:, -player.chunks_left[0]]
    )


def scores(chunks: Chunk) -> dict[str, Any]:
    """For each playback, means over its chunks after the first."""
    return {
        "qoe": chunks.qoe[:, 1:].mean(axis=1),
        "bitrate": chunks.bitrate[:, 1:].mean(axis=1),
        "stall": chunks.stall[:, 1:].mean(axis=1),
        "switching": np.abs(np.diff(chunks.bitrate)).mean(axis=1),
    }
