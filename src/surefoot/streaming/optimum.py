"""The best plan for a trace that is known in advance, by dynamic programming over chunks.

The plan is replayed in the simulator, so the true optimum is no lower than its score.
"""

import numpy as np

from surefoot.streaming.simulator import Playback, Simulator, Viewing, World

TOLERANCE = 0.005
"""Plans whose worth differs by less than this share of a second's stall count as equal."""
MAX_PLANS = 400
"""For each last level. Beyond this the tolerance widens."""


def best_plan(simulator: Simulator, world: World, trace: int) -> np.ndarray:
    """The level of each chunk after the first."""
    viewing, levels = Viewing.plain(np.array([trace])), world.bitrates.shape[1]
    now, first = simulator.start(world, viewing)
    now = now._replace(download_bytes=np.zeros((1, 1)), download_seconds=np.zeros((1, 1)))
    earned, elapsed, choices = np.zeros(1), first.delay, []
    for _ in range(world.chunks[0] - 1):
        parent, level = np.divmod(np.arange(len(earned) * levels), levels)
        now, chunk = simulator.step(world, viewing, Playback._make(x[parent] for x in now), level)
        earned, elapsed = earned[parent] + chunk.qoe, elapsed[parent] + chunk.delay + chunk.sleep
        worth = earned / simulator.qoe.stall
        # A plan that stalled has also pushed back the time by which its next chunk is due.
        scores = np.stack([worth, worth + elapsed + now.buffer, -elapsed])
        kept = np.concatenate([levels * _front(scores[:, a::levels]) + a for a in range(levels)])
        now, earned, elapsed = Playback._make(x[kept] for x in now), earned[kept], elapsed[kept]
        choices.append((parent[kept], level[kept]))

    index, plan = earned.argmax(), []
    for parent, level in reversed(choices):
        plan.append(level[index])
        index = parent[index]
    return np.array(plan[::-1])


def _front(scores: np.ndarray) -> np.ndarray:
    """The columns that no other matches in all three rows. The last row is compared exactly."""
    tolerance, alive = TOLERANCE, np.argsort(-scores[2], kind="stable")
    while True:
        # As ranks, which are small enough to compare many at a time.
        rounded = np.floor(scores[:2, alive] / tolerance)
        first, second = (np.unique(row, return_inverse=True)[1].astype(np.int16) for row in rounded)
        covered = (first[:, None] <= first) & (second[:, None] <= second)
        alive = alive[covered.argmax(axis=1) == np.arange(len(alive))]  # By none before itself.
        if len(alive) <= MAX_PLANS:
            return alive
        tolerance *= 2
