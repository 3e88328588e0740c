"""Writing a controller for a real player, as ONNX or as a JavaScript module."""

import json
from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from types import ModuleType
from typing import cast

import numpy as np

from surefoot.base.errors import InputError
from surefoot.core.arrays import Array
from surefoot.core.onnx import Graph, RunGraph, Tensor, write_onnx
from surefoot.runs.files import replace_file
from surefoot.streaming.observation import ObservationSpec
from surefoot.streaming.rollout import rollout
from surefoot.streaming.simulator import EpisodeSpec, Player, QoE, SimParams, Simulator
from surefoot.streaming.traces import generate
from surefoot.streaming.video import Video

Logits = Callable[[Player, ModuleType], Array]
"""A policy's score for each level, computed with the given array namespace."""


def export_onnx(path: Path, spec: ObservationSpec, logits: Logits, video: Video) -> float:
    """Write a graph whose inputs are the fields of `Player` that it reads. Check it on `video`."""

    def build() -> bytes:
        graph, shapes = Graph(), spec.player_shapes
        player = Player._make(graph.input(name, np.float32, shapes[name]) for name in shapes)
        scores = cast(Tensor, logits(player, cast(ModuleType, graph)))
        graph.output("level", graph.argmax(scores, axis=-1), np.int64, [])
        graph.output("scores", scores, np.float32, [spec.levels])
        return graph.serialize("surefoot_bitrate")

    def relative_errors(run_graph: RunGraph) -> Iterator[float]:
        players = sample_players(spec, logits, video)
        inputs = {name: x.astype(np.float32) for name, x in players._asdict().items()}
        has_level = players.bitrates > 0
        actual, expected = run_graph(inputs)["scores"][has_level], logits(players, np)[has_level]
        yield np.abs(actual - expected).max() / np.abs(expected).max()

    return write_onnx(path, build, relative_errors, tolerance=1e-4)


def sample_players(spec: ObservationSpec, logits: Logits, video: Video) -> Player:
    """Every observation that a policy meets in a few episodes on synthetic traces."""
    traces = [trace.scaled(video.bitrates[-1] / 4) for trace in generate(6, 0)]
    params = SimParams.of(traces, [video.first(min(video.chunks, 48))], spec.levels)
    players = []

    def controller(player: Player) -> np.ndarray:
        players.append(player)
        return np.argmax(logits(player, np), axis=-1)

    episodes = EpisodeSpec.from_start(np.arange(len(traces)))
    rollout(Simulator(spec.player), params, episodes, controller)
    return Player._make(np.concatenate(field) for field in zip(*players, strict=True))


def export_javascript(
    path: Path, spec: ObservationSpec, layers: Sequence[tuple[np.ndarray, np.ndarray]]
) -> None:
    if spec.network != "dense":
        raise InputError("Only the dense network is written as JavaScript. Try a name in .onnx.")
    shorten = np.vectorize(lambda x: float(f"{x:.8g}"))
    policy = {
        "levels": spec.levels,
        "qoe": spec.player.qoe,
        "stallWeight": QoE(spec.player).stall_weight,
        "layers": [
            {"weights": shorten(weight.T).tolist(), "biases": shorten(bias).tolist()}
            for weight, bias in layers
        ],
    }
    template = files(__package__).joinpath("controller.mjs").read_text(encoding="utf-8")
    module = template.replace("/* policy */ null", json.dumps(policy, separators=(",", ":")))
    replace_file(path, module.encode())
