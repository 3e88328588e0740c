"""A trained controller. It runs in NumPy, so loading, scoring and exporting one need no JAX."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from types import ModuleType
from typing import Self, cast

import numpy as np

from surefoot.base.errors import InputError
from surefoot.base.paths import StrPath, user_path
from surefoot.core.arrays import Array
from surefoot.core.onnx import Graph, RunGraph, Tensor, write_onnx
from surefoot.runs.checkpoint import Checkpoint, write_checkpoint
from surefoot.streaming.config import PlayerConfig
from surefoot.streaming.javascript import write_module
from surefoot.streaming.observation import PER_LEVEL_FIELDS, ObservationSpec
from surefoot.streaming.simulator import EpisodeSpec, Player, SimParams, Simulator
from surefoot.streaming.spec import pack_traces, unpack_traces
from surefoot.streaming.traces import Trace, generate
from surefoot.streaming.video import Video

_PLAYERS = ("player", "first_player")


@dataclass(eq=False)
class StreamPolicy:
    """Call it with a `Player`, or a batch of them, for the level of the next chunk."""

    outlook: ObservationSpec
    """What the policy observes, and the player that it was trained for."""
    layers: list[tuple[np.ndarray, np.ndarray]]
    """Its actor as dense layers, each a weight matrix and a bias."""
    weights: Checkpoint
    """The whole agent that was trained, from which adaptation starts."""
    videos: list[Video]
    """The videos that it was trained on."""
    trained_on: list[str]
    """The fingerprints of the traces that it was trained or validated on."""
    replay: list[Trace] = field(default_factory=list)
    """A sample of its training traces, which adaptation keeps in the mix."""

    def __call__(self, player: Player, buffer_cap: float | None = None) -> np.ndarray:
        """`buffer_cap` is for a player with another cap than the one that it was trained for."""
        player = Player._make(np.asarray(each, float) for each in player)
        missing_levels = self.outlook.levels - player.bitrates.shape[-1]
        if missing_levels < 0:
            raise InputError(f"This policy takes at most {self.outlook.levels} levels.")
        if missing_levels:
            padding = [(0, 0)] * player.buffer.ndim + [(0, missing_levels)]
            padded = {name: np.pad(getattr(player, name), padding) for name in PER_LEVEL_FIELDS}
            player = player._replace(**padded)
        return np.argmax(self.logits(player, np, buffer_cap), axis=-1)

    @property
    def player(self) -> PlayerConfig:
        """The player that it was trained for, with its defaults filled in."""
        return self.outlook.player.resolved(self.videos)

    def logits(self, player: Player, xp: ModuleType, buffer_cap: float | None = None) -> Array:
        """A score for each level: about -1e9 if the video lacks it; with no history, falling."""
        x = self.outlook.features(player, xp, buffer_cap)
        for weight, bias in self.layers[:-1]:
            x = xp.maximum(x @ weight + bias, 0.0)
        weight, bias = self.layers[-1]
        has_history = xp.sign(xp.sum(player.download_seconds, axis=-1, keepdims=True))
        falling = -np.arange(self.outlook.levels, dtype=np.float32)
        scores = has_history * (x @ weight + bias) + (1 - has_history) * falling
        return scores + 1e9 * (xp.sign(player.bitrates) - 1)

    def check(self, video: Video) -> None:
        """Refuse a video that this policy cannot play."""
        if video.levels > self.outlook.levels:
            raise InputError(
                f"{video.name} has {video.levels} levels, and this policy takes at most "
                f"{self.outlook.levels}. Train one with that video among its own."
            )
        if self.outlook.feature_qoe.kind == "vmaf" and video.vmaf is None:
            raise InputError(f"This policy reads VMAF, which {video.name} lacks.")

    def save(self, path: StrPath) -> None:
        """Write one safetensors file, which `surefoot.load` reads."""
        write_checkpoint(user_path(path), self.to_checkpoint())

    def export(self, path: StrPath) -> float:
        """Write an ONNX graph or a JavaScript module, according to the suffix of `path`.

        A module gets TypeScript declarations beside it.
        Returns the graph's largest relative error; or 0 for JavaScript, which is not run here.
        """
        path = user_path(path)
        if path.suffix.lower() == ".onnx":
            return write_onnx(path, self._to_onnx, self._onnx_errors, tolerance=1e-4)
        if path.suffix.lower() not in (".js", ".mjs"):
            raise InputError(f"The file's name, {path}, must end in .onnx, .mjs or .js.")
        if self.outlook.network != "dense":
            raise InputError("Only a dense network is written as JavaScript. Try a name in .onnx.")
        write_module(path, self.outlook, self.layers, self.videos)
        return 0.0

    def to_checkpoint(self) -> Checkpoint:
        arrays = dict(self.weights.arrays)
        for index, (weight, bias) in enumerate(self.layers):
            arrays |= {f"layers.{index}.weight": weight, f"layers.{index}.bias": bias}
        for index, video in enumerate(self.videos):
            tables = {"bitrates": video.bitrates, "sizes": video.sizes, "vmaf": video.vmaf}
            tables["durations"] = video.durations
            arrays |= {f"videos.{index}.{name}": x for name, x in tables.items() if x is not None}
        outlook = {
            k: asdict(x) if k in _PLAYERS and x else x for k, x in self.outlook._asdict().items()
        }
        metadata = {
            "kind": "stream",
            "outlook": outlook,
            "agent": self.weights.metadata,
            "trained_on": self.trained_on,
            "videos": [[video.name, video.chunk_seconds, video.format] for video in self.videos],
            "audio": [video.audio for video in self.videos],
        }
        saved = Checkpoint(arrays, metadata)
        return saved | pack_traces(self.replay).nested("replay") if self.replay else saved

    @classmethod
    def from_checkpoint(cls, saved: Checkpoint) -> Self:
        arrays, metadata = saved
        count = sum(name.startswith("layers.") for name in arrays) // 2
        layers = [(arrays[f"layers.{i}.weight"], arrays[f"layers.{i}.bias"]) for i in range(count)]
        agent = {name: x for name, x in arrays.items() if name.startswith(("policy.", "attached."))}
        audio = metadata.get("audio") or [0.0] * len(metadata["videos"])
        videos = [
            Video(
                name,
                chunk_seconds=seconds,
                format=format,
                audio=audio[i],
                **saved.part(f"videos.{i}").arrays,
            )
            for i, (name, seconds, format) in enumerate(metadata["videos"])
        ]
        outlook = metadata["outlook"]
        # Format 1 simulated Pensieve's player for manifests too.
        earlier = {"client": "pensieve"} if any(v.is_from_manifest for v in videos) else {}
        players = {k: PlayerConfig(**earlier | outlook[k]) for k in _PLAYERS if outlook.get(k)}
        weights = Checkpoint(agent, metadata["agent"])
        replay = unpack_traces(saved.part("replay")) if "replay" in metadata else []
        spec = ObservationSpec(**outlook | players)
        return cls(spec, layers, weights, videos, metadata["trained_on"], replay)

    def __repr__(self) -> str:
        return f"StreamPolicy({self.outlook.network}, up to {self.outlook.levels} levels)"

    def _to_onnx(self) -> bytes:
        """A graph whose inputs are the fields of `Player` that the policy reads."""
        graph, shapes = Graph(), self.outlook.player_shapes
        player = Player._make(graph.input(name, np.float32, shapes[name]) for name in shapes)
        scores = cast(Tensor, self.logits(player, cast(ModuleType, graph)))
        graph.output("level", graph.argmax(scores, axis=-1), np.int64, [])
        graph.output("scores", scores, np.float32, [self.outlook.levels])
        return graph.serialize("surefoot_bitrate")

    def _onnx_errors(self, run_graph: RunGraph) -> Iterator[float]:
        players = sample_players(self)
        inputs = {name: x.astype(np.float32) for name, x in players._asdict().items()}
        has_level = players.bitrates > 0
        actual = run_graph(inputs)["scores"][has_level]
        expected = self.logits(players, np)[has_level]
        yield np.abs(actual - expected).max() / np.abs(expected).max()


def sample_players(policy: StreamPolicy) -> Player:
    """Every observation that `policy` meets in a few episodes on synthetic traces."""
    video, players = policy.videos[0], []
    traces = [trace.scaled(video.bitrates[-1] / 4) for trace in generate(6, 0)]
    params = SimParams.of(traces, [video.first(min(video.chunks, 48))], policy.outlook.levels)

    def controller(player: Player) -> np.ndarray:
        players.append(player)
        return policy(player)

    episodes = EpisodeSpec.from_start(np.arange(len(traces)))
    Simulator(policy.player).rollout(params, episodes, controller)
    return Player._make(np.concatenate(each) for each in zip(*players, strict=True))


def require_policy(policy: object) -> StreamPolicy:
    if not isinstance(policy, StreamPolicy):
        raise InputError(
            f"{policy!r:.200} is not a bitrate controller. Load a run of stream train."
        )
    return policy
