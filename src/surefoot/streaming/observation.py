"""The features that a network gets from a `Player`.

`xp` is NumPy, `jax.numpy`, or an ONNX `Graph` that records the same operations.
"""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.streaming.config import PlayerConfig
from surefoot.streaming.qoe import QoE
from surefoot.streaming.simulator import HISTORY, Player

RECENT = 8
"""The number of past throughputs among the features."""
MAX_CAP = 60.0
"""A network sees any larger buffer cap as this, and likewise any larger buffer."""
PER_LEVEL_FIELDS = ("bitrates", "next_sizes", "next_vmaf")
_LAST_FIVE = (np.arange(HISTORY) >= HISTORY - 5).astype(np.float32)


class ObservationSpec(NamedTuple):
    """What a policy observes, and the player and QoE that it was trained for."""

    network: str
    levels: int
    chunks: int
    """What Pensieve's observation divides the number of chunks left by."""
    player: PlayerConfig
    sees_cap: bool = False
    """Whether the buffer cap is among the features, as it is in no policy of format 1."""
    first_player: PlayerConfig | None = None
    """Once it is adapted to another player: the one whose QoE its features are still in."""

    @property
    def feature_qoe(self) -> QoE:
        return QoE(self.first_player or self.player)

    def features(
        self, player: Player, xp: ModuleType, buffer_cap: Array | float | None = None
    ) -> Array:
        """`buffer_cap` is that of the player in use, by default the one it was trained for."""
        if self.network == "classic":
            return pensieve_features(player, self.feature_qoe, self.chunks, xp)
        cap = self.player.buffer_cap if buffer_cap is None else buffer_cap
        return relative_features(player, self.feature_qoe, cap if self.sees_cap else None, xp)

    @property
    def player_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each field of one `Player`."""
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(Player._fields, ())
        shapes |= dict.fromkeys(("download_bytes", "download_seconds"), (HISTORY,))
        return shapes | dict.fromkeys(PER_LEVEL_FIELDS, (self.levels,))

    @property
    def width(self) -> int:
        """The number of features."""
        player = Player._make(map(np.ones, self.player_shapes.values()))
        return len(self.features(player._replace(bitrates=1.0 + np.arange(self.levels)), np))


def relative_features(
    player: Player, qoe: QoE, buffer_cap: Array | float | None, xp: ModuleType
) -> Array:
    """Rates as logarithms of their ratio to the top bitrate, so that one network fits any ladder.

    controller.mjs computes the same features in JavaScript.
    """

    def log(x: Array, limit: float = 4.0) -> Array:
        return xp.minimum(xp.maximum(xp.log(x + 1e-9), -limit), limit)

    def total(x: Array) -> Array:
        return xp.sum(x, axis=-1, keepdims=True)

    buffer = player.buffer[..., None]
    chunks_left = player.chunks_left[..., None]
    chunk_seconds = player.chunk_seconds[..., None]
    has_level = xp.sign(player.bitrates)
    has_download = xp.sign(player.download_seconds)
    top_bitrate = xp.max(player.bitrates, axis=-1, keepdims=True)

    throughputs = player.download_bytes * 8e-6 / xp.maximum(player.download_seconds, 1e-9)
    weights = has_download * _LAST_FIVE
    reciprocals = total(weights / xp.maximum(throughputs, 1e-9))
    harmonic_mean = xp.maximum(total(weights), 1.0) / xp.maximum(reciprocals, 1e-9)
    deviations = log(throughputs / harmonic_mean, 2.0) * has_download
    expected_delays = player.next_sizes * 8e-6 / harmonic_mean

    last_level = _one_hot_last_level(player, xp)
    qualities = qoe.qualities(player.bitrates, player.next_vmaf, xp)
    if qoe.kind == "vmaf":
        last_quality = player.last_vmaf[..., None]
        top_quality = 100.0 + 0 * top_bitrate
    else:
        last_quality = total(qualities * last_level)
        top_quality = xp.max(qualities, axis=-1, keepdims=True)
    features = [
        xp.minimum(buffer / 20, 3.0) - 1,
        log((buffer + 1) / 12),
        xp.minimum(chunks_left * chunk_seconds / 100, 1.0),
        xp.minimum(chunks_left / 5, 1.0),
        log(chunk_seconds / 4),
        log(qoe.stall_weight / top_quality) / 2,
        2 * last_quality / top_quality - 1,
        log(harmonic_mean * 3 / top_bitrate),
        deviations[..., -RECENT:] * 1.5,
        (log(player.download_seconds / chunk_seconds, 2.0) * has_download)[..., -RECENT // 2 :],
        total(has_download) / HISTORY,
        log(expected_delays / chunk_seconds, 3.0) * has_level,
        xp.minimum(expected_delays / (buffer + 1), 2.0) - has_level / 2,
        (2 * qualities / top_quality - 1) * has_level,
        last_level,
    ]
    if buffer_cap is not None:
        cap = xp.minimum(0 * player.buffer + buffer_cap, MAX_CAP)[..., None]
        room = xp.maximum(cap - buffer, 0.0)
        mean_deviation = total(xp.abs(deviations)) / xp.maximum(total(has_download), 1.0)
        features += [
            log(cap / 30),
            xp.minimum(room / cap, 1.0) * 2 - 1,
            xp.minimum(room / chunk_seconds / 3, 1.0),
            log(mean_deviation + 0.02) / 2 + 1,
            xp.max(0 - deviations, axis=-1, keepdims=True),
        ]
    return xp.concatenate(features, axis=-1)


def pensieve_features(player: Player, qoe: QoE, chunks: int, xp: ModuleType) -> Array:
    """The cells of Pensieve's observation that its network reads, for a video of `chunks`."""
    # This is computed under VMAF too, so that `last_level` is an input of every exported graph.
    bitrate = xp.sum(player.bitrates * _one_hot_last_level(player, xp), axis=-1, keepdims=True)
    if qoe.kind == "vmaf":
        last_quality = player.last_vmaf[..., None] / 100
    else:
        last_quality = bitrate / xp.max(player.bitrates, axis=-1, keepdims=True)
    features = [
        last_quality,
        player.buffer[..., None] / 10,
        xp.minimum(player.chunks_left[..., None] / chunks, 1.0),
        (player.download_bytes / xp.maximum(player.download_seconds, 1e-9) / 1e6)[..., -RECENT:],
        player.download_seconds[..., -RECENT:] / 10,
        player.next_sizes / 1e6,
    ]
    if qoe.kind == "vmaf":
        features.append(player.next_vmaf / 100)
    return xp.concatenate(features, axis=-1)


def _one_hot_last_level(player: Player, xp: ModuleType) -> Array:
    levels = np.arange(player.bitrates.shape[-1], dtype=np.float32)
    return 1 - xp.sign(xp.abs(player.last_level[..., None] - levels))
