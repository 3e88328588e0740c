"""What a network sees of a player.

`xp` is NumPy, JAX's, or the tracer that writes these same operations to an ONNX graph.
"""

from typing import Any

import numpy as np

from surefoot.streaming.qoe import QoE
from surefoot.streaming.simulator import HISTORY, Player

RECENT = 8
_LAST_FIVE = (np.arange(HISTORY) >= HISTORY - 5).astype(np.float32)


def relative(player: Player, qoe: QoE, xp: Any) -> Any:
    """Rates as logarithms over the top bitrate, so that one network fits any ladder."""

    def log(x: Any, limit: float = 4.0) -> Any:
        return xp.minimum(xp.maximum(xp.log(x + 1e-9), -limit), limit)

    def total(x: Any) -> Any:
        return xp.sum(x, axis=-1, keepdims=True)

    buffer, left, seconds = (
        x[..., None] for x in (player.buffer, player.chunks_left, player.chunk_seconds)
    )
    offered, seen = xp.sign(player.bitrates), xp.sign(player.download_seconds)
    top = xp.max(player.bitrates, axis=-1, keepdims=True)
    rates = player.download_bytes * 8e-6 / xp.maximum(player.download_seconds, 1e-9)
    weights = seen * _LAST_FIVE
    usual = xp.maximum(total(weights), 1.0) / xp.maximum(
        total(weights / xp.maximum(rates, 1e-9)), 1e-9
    )
    waits = player.next_sizes * 8e-6 / usual

    was = _chosen(player, xp)
    qualities = qoe.qualities(player.bitrates, player.next_vmaf, xp)
    last = player.last_vmaf[..., None] if qoe.kind == "vmaf" else total(qualities * was)
    best = 100.0 + 0 * top if qoe.kind == "vmaf" else xp.max(qualities, axis=-1, keepdims=True)
    parts = [
        xp.minimum(buffer / 20, 3.0) - 1,
        log((buffer + 1) / 12),
        xp.minimum(left * seconds / 100, 1.0),
        xp.minimum(left / 5, 1.0),
        log(seconds / 4),
        log(qoe.stall / best) / 2,
        2 * last / best - 1,
        log(usual * 3 / top),
        (log(rates / usual, 2.0) * seen)[..., -RECENT:] * 1.5,
        (log(player.download_seconds / seconds, 2.0) * seen)[..., -RECENT // 2 :],
        total(seen) / HISTORY,
        log(waits / seconds, 3.0) * offered,
        xp.minimum(waits / (buffer + 1), 2.0) - offered / 2,
        (2 * qualities / best - 1) * offered,
        was,
    ]
    return xp.concatenate(parts, axis=-1)


def classic(player: Player, qoe: QoE, chunks: Any, xp: Any) -> Any:
    """The cells that Pensieve's network reads of its observation, for a video of `chunks`.

    They are the last quality, the buffer, the chunks left, then throughputs, delays and sizes.
    """
    bitrate = xp.sum(player.bitrates * _chosen(player, xp), axis=-1, keepdims=True)
    top, vmaf = xp.max(player.bitrates, axis=-1, keepdims=True), qoe.kind == "vmaf"
    parts = [
        player.last_vmaf[..., None] / 100 if vmaf else bitrate / top,
        player.buffer[..., None] / 10,
        xp.minimum(player.chunks_left[..., None] / chunks, 1.0),
        (player.download_bytes / xp.maximum(player.download_seconds, 1e-9) / 1e6)[..., -RECENT:],
        player.download_seconds[..., -RECENT:] / 10,
        player.next_sizes / 1e6,
    ]
    return xp.concatenate(parts + [player.next_vmaf / 100] * vmaf, axis=-1)


def classic_table(previous: Any, cells: Any, levels: int, xp: Any) -> Any:
    """Pensieve's observation itself: each row rotates left, and then `cells` are written."""
    rows = xp.roll(previous, -1, axis=-1)
    quality, buffer, left = cells[0], cells[1], cells[2]
    newest = xp.stack([quality, buffer, cells[2 + RECENT], cells[2 + 2 * RECENT]])
    wide = cells[3 + 2 * RECENT :].reshape(-1, levels)
    return xp.concatenate(
        [
            xp.concatenate([rows[:4, :-1], newest[:, None]], axis=1),
            xp.concatenate([wide[:1], rows[4:5, levels:]], axis=1),
            xp.concatenate([rows[5, :-1], left[None]])[None],
            xp.concatenate([wide[1:], rows[6:, levels:]], axis=1),
        ]
    )


def _chosen(player: Player, xp: Any) -> Any:
    """1 at the last level, and 0 at the others."""
    levels = np.arange(player.bitrates.shape[-1], dtype=np.float32)
    return 1 - xp.sign(xp.abs(player.last_level[..., None] - levels))
