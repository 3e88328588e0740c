"""The classic controllers, which take a batch of players and keep no state."""

import numpy as np

from surefoot.streaming.qoe import QoE
from surefoot.streaming.simulator import Player
from surefoot.streaming.video import Video

MAX_PLANS = 20_000
"""RobustMPC looks five chunks ahead, or fewer if that would make more plans than this."""


def buffer_based(player: Player, buffer_cap: float = 60.0) -> np.ndarray:
    """From the lowest level at 5 s of buffer to the highest at 15 s (Huang et al. 2014)."""
    reservoir, cushion = np.multiply((5, 10), _threshold_scale(15, buffer_cap))
    top = player.bitrates.shape[-1] - 1
    return np.clip(np.floor(top * (player.buffer - reservoir) / cushion), 0, top).astype(int)


def rate_based(player: Player) -> np.ndarray:
    """The highest level within the throughput forecast."""
    return highest_level_within(player, 8 * _throughput_forecasts(player)[..., -1] / 1e6)


def highest_level_within(player: Player, mbps: np.ndarray) -> np.ndarray:
    """The lowest level, if none fits."""
    return np.maximum((player.bitrates <= mbps[..., None]).sum(axis=-1) - 1, 0)


def bola(player: Player, buffer_cap: float = 60.0) -> np.ndarray:
    """BOLA (Spiteri et al. 2016). A tie goes to the higher level."""
    min_buffer, target_buffer = np.multiply((10, 30), _threshold_scale(30, buffer_cap))
    utility = np.log(player.bitrates / player.bitrates[..., :1])
    gamma_p = 1 + utility[..., -1:] / (target_buffer / min_buffer - 1)
    v = min_buffer / (gamma_p - 1)
    scores = (v * (utility + gamma_p) - player.buffer[..., None]) / player.next_sizes
    return scores.shape[-1] - 1 - np.argmax(scores[..., ::-1], axis=-1)


def robust_mpc(video: Video, qoe: QoE, player: Player) -> np.ndarray:
    """RobustMPC (Yin et al. 2015): try every plan on a forecast lowered by its recent errors.

    `video` has the sizes that a controller can know. A tie goes to the lower level.
    """
    forecasts = _throughput_forecasts(player)
    measured = player.download_bytes[:, 5:] / np.maximum(player.download_seconds[:, 5:], 1e-300)
    errors = np.abs(forecasts[:, :-1] - measured) / np.maximum(measured, 1e-300)
    rate = forecasts[:, -1] / (1 + np.where(forecasts[:, :-1] > 0, errors, 0).max(axis=1))

    chunk = video.chunks - int(player.chunks_left[0])
    horizon = max(h for h in range(1, 6) if video.levels**h <= MAX_PLANS)
    sizes = video.sizes[chunk : chunk + horizon]
    qualities = np.broadcast_to(qoe.qualities(video.bitrates, video.vmaf, np), video.sizes.shape)
    # After the first switch, a plan's QoE without rebuffering is the same for every player.
    later_qoe = np.zeros(video.levels)
    for k in range(chunk + 1, chunk + len(sizes)):
        later_qoe = later_qoe[..., None] + qoe(qualities[k], qualities[k - 1][:, None], 0.0)
    first_qoe = qoe(qualities[chunk], qualities[chunk - 1, player.last_level][:, None], 0.0)

    best = np.empty(first_qoe.shape)
    for block in np.array_split(np.arange(len(rate)), len(rate) // 8 + 1):  # To stay in the cache.
        # A plan's total rebuffering is the most by which any of its chunks is late.
        late = -player.buffer[block, None]
        stall = np.zeros((len(block), 1))
        for row in sizes:
            late = (late[:, None] + (row / rate[block, None])[:, :, None]).reshape(len(block), -1)
            stall = np.maximum(np.tile(stall, video.levels), late)
            late = late - video.chunk_seconds
        scores = later_qoe.T.ravel() - qoe.stall_weight * stall
        best[block] = first_qoe[block] + scores.reshape(len(block), -1, video.levels).max(axis=1)
    return (best >= best.max(axis=1, keepdims=True) - 1e-9).argmax(axis=1)


def _threshold_scale(threshold: float, buffer_cap: float) -> float:
    """The factor on a rule's thresholds that brings its highest within reach of a full buffer."""
    return min(0.9 * buffer_cap / threshold, 1)


def _throughput_forecasts(player: Player) -> np.ndarray:
    """The harmonic mean of up to five throughputs, after each of the last six chunks; or 0."""
    seconds_per_byte = player.download_seconds / np.maximum(player.download_bytes, 1e-300)
    windows = np.lib.stride_tricks.sliding_window_view(seconds_per_byte, 5, axis=-1)
    return np.count_nonzero(windows, axis=-1) / np.maximum(windows.sum(axis=-1), 1e-300)
