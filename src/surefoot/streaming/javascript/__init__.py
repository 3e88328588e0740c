"""Writing a controller as one ES module, with its plug-ins and TypeScript declarations."""

import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np

from surefoot.runs.files import replace_file
from surefoot.streaming.observation import MAX_CAP, ObservationSpec
from surefoot.streaming.qoe import QoE
from surefoot.streaming.video import Video

_PARTS = ("controller.mjs", "playback.mjs", "hls.mjs", "dash.mjs")
"""They are joined in this order, and share one scope."""


def write_module(
    path: Path,
    spec: ObservationSpec,
    layers: Sequence[tuple[np.ndarray, np.ndarray]],
    videos: Sequence[Video],
) -> None:
    """The declarations go beside it: `name.d.mts` for `name.mjs`, and `name.d.ts` for `name.js`."""
    shorten = np.vectorize(lambda x: float(f"{x:.8g}"))
    policy = {
        "levels": spec.levels,
        "qoe": spec.feature_qoe.kind,
        "stallWeight": spec.feature_qoe.stall_weight,
        "maxCap": MAX_CAP if spec.sees_cap else None,
        "layers": [
            {"weights": shorten(weight.T).tolist(), "biases": shorten(bias).tolist()}
            for weight, bias in layers
        ],
    }
    player, video = spec.player.resolved(videos), max(videos, key=lambda each: each.levels)
    trained_for = {
        "client": player.client,
        "bufferCap": player.buffer_cap,
        "roundTrip": player.round_trip,
        "qoe": player.qoe,
        "stallWeight": QoE(player).stall_weight,
        "switchWeight": player.switch_weight,
        "bitrates": video.bitrates.tolist(),
        "audioBitrate": video.audio if player.audio is None else player.audio,
        "chunkSeconds": video.chunk_seconds,
        "anyLadder": len(videos) > 1,
    }
    text = "\n".join(map(_read, _PARTS))
    text = text.replace("/* trained for */ null", json.dumps(trained_for))
    text = text.replace("/* policy */ null", json.dumps(policy, separators=(",", ":")))
    replace_file(path, text.encode())
    declarations = path.with_suffix(".d.mts" if path.suffix.lower() == ".mjs" else ".d.ts")
    replace_file(declarations, _read("controller.d.mts").encode())


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
