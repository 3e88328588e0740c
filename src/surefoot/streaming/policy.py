"""A trained controller. It plays in NumPy, so loading and scoring one needs no JAX."""

import dataclasses
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from surefoot.base.errors import InputError
from surefoot.runs.checkpoint import Checkpoint, write_checkpoint
from surefoot.streaming import features
from surefoot.streaming.config import PlayerConfig
from surefoot.streaming.qoe import QoE
from surefoot.streaming.simulator import HISTORY, Player
from surefoot.streaming.video import Video

KIND = "stream"


class Outlook(NamedTuple):
    """What a policy sees, and what it was trained to score well under."""

    network: str
    levels: int
    chunks: int
    """What the classic observation divides the chunks left by."""
    player: PlayerConfig

    def features(self, player: Player, xp: Any) -> Any:
        qoe = QoE.of(self.player)
        if self.network == "classic":
            return features.classic(player, qoe, self.chunks, xp)
        return features.relative(player, qoe, xp)

    @property
    def width(self) -> int:
        one, history, levels = np.ones(()), np.ones(HISTORY), 1.0 + np.arange(self.levels)
        return len(
            self.features(
                Player(one, one, one, one, history, history, levels, levels, levels, one), np
            )
        )


class StreamPolicy:
    """Call it with a `Player`, or a batch of them, for the level of the next chunk.

    `weights` is the agent that was trained; `layers` is its actor as plain dense layers.
    """

    def __init__(
        self,
        outlook: Outlook,
        layers: list[tuple[np.ndarray, np.ndarray]],
        weights: Checkpoint,
        videos: list[Video],
        trained_on: list[str],
    ) -> None:
        self.outlook, self.layers, self.weights = outlook, layers, weights
        self.videos, self.trained_on = videos, trained_on
        """The fingerprints of the traces that it learned from or was chosen by."""

    def __call__(self, player: Player) -> Any:
        player = Player._make(np.asarray(x, float) for x in player)
        if (spare := self.outlook.levels - player.bitrates.shape[-1]) < 0:
            raise InputError(f"This policy takes at most {self.outlook.levels} levels.")
        widths = [(0, 0)] * player.buffer.ndim + [(0, spare)]
        padded = {name: np.pad(getattr(player, name), widths) for name in _BY_LEVEL if spare}
        return self.logits(player._replace(**padded), np).argmax(axis=-1)

    def logits(self, player: Player, xp: Any) -> Any:
        x = self.outlook.features(player, xp)
        for weight, bias in self.layers[:-1]:
            x = xp.maximum(x @ weight + bias, 0.0)
        return x @ self.layers[-1][0] + self.layers[-1][1] + 1e9 * (xp.sign(player.bitrates) - 1)

    def check(self, video: Video) -> None:
        if video.levels > self.outlook.levels:
            raise InputError(
                f"{video.name} has {video.levels} levels, and this policy takes at most "
                f"{self.outlook.levels}. Train one with that video among its own."
            )
        if self.outlook.player.qoe == "vmaf" and video.vmaf is None:
            raise InputError(f"This policy reads VMAF, which {video.name} lacks.")

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file, which `surefoot.load` reads."""
        write_checkpoint(Path(path), self.to_checkpoint())

    def export(self, path: str | PathLike[str]) -> float:
        from surefoot.streaming.export.writing import export

        return export(self, Path(path))

    def to_checkpoint(self) -> Checkpoint:
        outlook = self.outlook._asdict() | {"player": dataclasses.asdict(self.outlook.player)}
        notes = {
            "kind": KIND,
            "outlook": outlook,
            "agent": self.weights.metadata,
            "trained_on": self.trained_on,
        }
        arrays = dict(self.weights.arrays)
        for index, (weight, bias) in enumerate(self.layers):
            arrays |= {f"layers.{index}.weight": weight, f"layers.{index}.bias": bias}
        for index, video in enumerate(self.videos):
            tables = {"bitrates": video.bitrates, "sizes": video.sizes, "vmaf": video.vmaf}
            arrays |= {f"videos.{index}.{name}": x for name, x in tables.items() if x is not None}
        videos = [[video.name, video.chunk_seconds, video.format] for video in self.videos]
        return Checkpoint(arrays, notes | {"videos": videos})

    @classmethod
    def from_checkpoint(cls, saved: Checkpoint) -> Self:
        arrays, notes = saved
        outlook = Outlook(
            **notes["outlook"] | {"player": PlayerConfig(**notes["outlook"]["player"])}
        )
        count = sum(name.startswith("layers.") for name in arrays) // 2
        layers = [(arrays[f"layers.{i}.weight"], arrays[f"layers.{i}.bias"]) for i in range(count)]
        own = {name: x for name, x in arrays.items() if name.startswith(("policy.", "attached."))}
        videos = [
            Video(
                name,
                arrays[f"videos.{i}.bitrates"],
                arrays[f"videos.{i}.sizes"],
                seconds,
                arrays.get(f"videos.{i}.vmaf"),
                format,
            )
            for i, (name, seconds, format) in enumerate(notes["videos"])
        ]
        return cls(outlook, layers, Checkpoint(own, notes["agent"]), videos, notes["trained_on"])

    def __repr__(self) -> str:
        return f"StreamPolicy({self.outlook.network}, up to {self.outlook.levels} levels)"


def checked(policy: Any) -> StreamPolicy:
    if not isinstance(policy, StreamPolicy):
        raise InputError(
            f"{policy!r:.200} is not a bitrate controller. Load a run of stream train."
        )
    return policy


_BY_LEVEL = ("bitrates", "next_sizes", "next_vmaf")
