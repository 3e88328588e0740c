"""Writing a policy for a player. An ONNX graph is first shown to act as the policy does."""

import json
from importlib.resources import files
from pathlib import Path

import numpy as np

from surefoot.base.errors import InputError, RunError
from surefoot.base.extras import import_extra
from surefoot.runs.files import replace_file
from surefoot.streaming.playing import play
from surefoot.streaming.policy import StreamPolicy
from surefoot.streaming.qoe import QoE
from surefoot.streaming.simulator import Player, Simulator, Viewing, World
from surefoot.streaming.traces import generate

TOLERANCE = 1e-4


def export(policy: StreamPolicy, path: Path) -> float:
    """The largest relative error in the levels' scores; 0 for JavaScript, which is not run here."""
    if path.suffix.lower() in (".js", ".mjs"):
        replace_file(path, _javascript(policy).encode())
        return 0.0
    if path.suffix.lower() != ".onnx":
        raise InputError(f"The file's name, {path}, must end in .onnx, .mjs or .js.")
    import_extra("onnx", extra="onnx", purpose="Exporting")
    runtime = import_extra("onnxruntime", extra="onnx", purpose="Exporting")
    from surefoot.streaming.export.to_onnx import to_onnx

    data, players = to_onnx(policy).SerializeToString(), sample_players(policy)
    session = runtime.InferenceSession(data, providers=["CPUExecutionProvider"])
    feed = {
        each.name: getattr(players, each.name).astype(np.float32) for each in session.get_inputs()
    }
    ours, offered = policy.logits(players, np), players.bitrates > 0
    gaps = np.abs(session.run(["scores"], feed)[0] - ours)[offered]
    if not (error := float(gaps.max() / np.abs(ours[offered]).max())) <= TOLERANCE:
        raise RunError(
            f"The ONNX graph differs from the policy by a relative {error:.2g}. Nothing was "
            "written."
        )
    replace_file(path, data)
    return error


def sample_players(policy: StreamPolicy) -> Player:
    """All that the policy meets in a few playbacks of its first video."""
    video, met = policy.videos[0], []
    traces = [trace.scaled(video.bitrates[-1] / 4) for trace in generate(6, 0)]
    world = World.of(traces, [video.first(min(video.chunks, 48))], policy.outlook.levels)

    def watched(player: Player) -> np.ndarray:
        met.append(player)
        return policy(player)

    play(Simulator(policy.outlook.player), world, Viewing.plain(np.arange(6)), watched)
    return Player._make(np.concatenate(column) for column in zip(*met, strict=True))


def _javascript(policy: StreamPolicy) -> str:
    if policy.outlook.network != "dense":
        raise InputError("Only the dense network is written as JavaScript. Try a name in .onnx.")
    qoe, short = QoE.of(policy.outlook.player), np.vectorize(lambda x: float(f"{x:.8g}"))
    layers = [
        {"weights": short(w.T).tolist(), "biases": short(b).tolist()} for w, b in policy.layers
    ]
    data = {
        "levels": policy.outlook.levels,
        "qoe": qoe.kind,
        "stallWeight": qoe.stall,
        "layers": layers,
    }
    template = files(__package__).joinpath("controller.mjs").read_text()
    return template.replace("/* policy */ null", json.dumps(data, separators=(",", ":")))
