"""The classic controllers. Each takes a batch of players, and remembers nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from surefoot.base.errors import InputError
from surefoot.streaming.qoe import QoE
from surefoot.streaming.simulator import Player
from surefoot.streaming.video import Video

Controller = Callable[[Player], Any]
MAX_PLANS = 20_000
"""RobustMPC looks five chunks ahead, or fewer if that would make more plans than this."""


def buffer_based(player: Player) -> np.ndarray:
    """From the lowest level at 5 s to the highest at 15 s (Huang et al. 2014)."""
    top = player.bitrates.shape[-1] - 1
    return np.clip(np.floor(top * (player.buffer - 5) / 10), 0, top).astype(int)


def rate_based(player: Player) -> np.ndarray:
    fits = player.bitrates <= 8 * _forecasts(player)[..., -1:] / 1e6
    return np.maximum(fits.sum(axis=-1) - 1, 0)


def bola(player: Player) -> np.ndarray:
    """With a least buffer of 10 s and a target of 30 s (Spiteri et al. 2016). Ties go up."""
    utility = np.log(player.bitrates / player.bitrates[..., :1])
    bias = 1 + utility[..., -1:] / (30 / 10 - 1)
    scores = (10 / (bias - 1) * (utility + bias) - player.buffer[..., None]) / player.next_sizes
    return scores.shape[-1] - 1 - scores[..., ::-1].argmax(axis=-1)


def robust_mpc(video: Video, qoe: QoE, player: Player) -> np.ndarray:
    """Tries every plan on a forecast lowered by its recent errors (Yin et al. 2015)."""
    forecasts = _forecasts(player)
    measured = player.download_bytes[:, 5:] / np.maximum(player.download_seconds[:, 5:], 1e-300)
    errors = np.abs(forecasts[:, :-1] - measured) / np.maximum(measured, 1e-300)
    rate = forecasts[:, -1] / (1 + np.where(forecasts[:, :-1] > 0, errors, 0).max(axis=1))

    chunk = video.chunks - int(player.chunks_left[0])
    horizon = max(h for h in range(1, 6) if video.levels**h <= MAX_PLANS)
    sizes = video.sizes[chunk : chunk + horizon]
    qualities = np.broadcast_to(qoe.qualities(video.bitrates, video.vmaf, np), video.sizes.shape)
    # What the plans earn but for stalls is the same for every player, after its first switch.
    earned = np.zeros(video.levels)
    for k in range(chunk + 1, chunk + len(sizes)):
        earned = earned[..., None] + qoe(qualities[k], qualities[k - 1][:, None], 0.0)
    first = qoe(qualities[chunk], qualities[chunk - 1, player.last_level][:, None], 0.0)

    best = np.empty_like(first)
    for some in np.array_split(np.arange(len(rate)), len(rate) // 8 + 1):  # To stay in the cache.
        # A plan's total stall is the most by which any of its chunks is late.
        late, stall = -player.buffer[some, None], np.zeros((len(some), 1))
        for row in sizes:
            late = (late[:, None] + (row / rate[some, None])[:, :, None]).reshape(len(some), -1)
            stall = np.maximum(np.tile(stall, video.levels), late)
            late = late - video.chunk_seconds
        scores = (earned.T.ravel() - qoe.stall * stall).reshape(len(some), -1, video.levels)
        best[some] = first[some] + scores.max(axis=1)
    return (best >= best.max(axis=1, keepdims=True) - 1e-9).argmax(axis=1)  # Ties go down.


def classic_controllers(video: Video, qoe: QoE) -> dict[str, Controller]:
    mpc = partial(robust_mpc, video, qoe)
    return {"buffer": buffer_based, "rate": rate_based, "bola": bola, "mpc": mpc}


def one_at_a_time(name: str, choose: Controller, player: Player) -> np.ndarray:
    """A user's function, on a batch of one. It gets plain numbers, and arrays of its own."""
    single = Player._make(x[0].item() if x.ndim == 1 else x[0].copy() for x in player)
    level, count = choose(single), len(single.bitrates)
    if np.size(level) != 1 or np.ravel(level)[0] not in range(count):
        raise InputError(f"The controller {name} gave {level!r}. A level is from 0 to {count - 1}.")
    return np.ravel(level).astype(int)


def _forecasts(player: Player) -> np.ndarray:
    """The harmonic mean of up to five throughputs, after each of the last six chunks; or 0."""
    slowness = player.download_seconds / np.maximum(player.download_bytes, 1e-300)
    windows = np.lib.stride_tricks.sliding_window_view(slowness, 5, axis=-1)
    return np.count_nonzero(windows, axis=-1) / np.maximum(windows.sum(axis=-1), 1e-300)
