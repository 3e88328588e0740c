"""The offline optimum: the best plan that is found when the whole trace is known."""

import numpy as np

from surefoot.streaming.simulator import EpisodeSpec, SimParams, SimState, Simulator

TOLERANCE = 0.005
"""Plans count as equal if their QoE differs by less than this many seconds of rebuffering cost."""
MAX_FRONT = 400
"""The size of the optimum's Pareto front for each last level. Beyond it the tolerance widens."""


def optimal_plan(simulator: Simulator, params: SimParams, trace: int) -> np.ndarray:
    """The best level for each chunk after the first, knowing the trace.

    It is found by dynamic programming over chunks, keeping a Pareto front of partial plans. The
    plan is replayed in the simulator, so the true optimum is no lower than its score.
    """
    episode = EpisodeSpec.from_start(np.array([trace]))
    levels = params.bitrates.shape[1]
    state, first = simulator.reset(params, episode)
    # No controller reads the history here, so it is not worth copying.
    state = state._replace(download_bytes=np.ones((1, 1)), download_seconds=np.ones((1, 1)))
    total_qoe = np.zeros(1)
    elapsed = first.delay
    backpointers = []
    for _ in range(params.chunks[0] - 1):
        parent, level = np.divmod(np.arange(len(total_qoe) * levels), levels)
        state, chunk = simulator.step(params, episode, _select(state, parent), level)
        total_qoe = total_qoe[parent] + chunk.qoe
        elapsed = elapsed[parent] + chunk.delay + chunk.sleep
        value = total_qoe / simulator.qoe.stall_weight
        # A plan that rebuffered has also pushed back the time by which its next chunk is due.
        objectives = np.stack([value, value + elapsed + state.buffer, -elapsed])
        kept = np.concatenate(
            [levels * _pareto_front(objectives[:, last::levels]) + last for last in range(levels)]
        )
        state, total_qoe, elapsed = _select(state, kept), total_qoe[kept], elapsed[kept]
        backpointers.append((parent[kept], level[kept]))

    index, plan = total_qoe.argmax(), []
    for parent, level in reversed(backpointers):
        plan.append(level[index])
        index = parent[index]
    return np.array(plan[::-1])


def _select(state: SimState, indices: np.ndarray) -> SimState:
    return SimState._make(field[indices] for field in state)


def _pareto_front(objectives: np.ndarray) -> np.ndarray:
    """The columns that no other matches in all three rows. The last row is compared exactly."""
    tolerance = TOLERANCE
    front = np.argsort(-objectives[2], kind="stable")
    while True:
        # As ranks, which are small enough to compare many at a time.
        rounded = np.floor(objectives[:2, front] / tolerance)
        first, second = (np.unique(row, return_inverse=True)[1].astype(np.int16) for row in rounded)
        dominated_by = (first[:, None] <= first) & (second[:, None] <= second)
        front = front[dominated_by.argmax(axis=1) == np.arange(len(front))]  # By none before it.
        if len(front) <= MAX_FRONT:
            return front
        tolerance *= 2
