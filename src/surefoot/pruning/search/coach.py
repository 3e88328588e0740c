"""Training the agent on masks, an episode for each sample, and asking it for ratios."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from surefoot.base.seeds import rng_for
from surefoot.core.trees import from_arrays, to_arrays
from surefoot.pruning.search.agent import Episodes, Learner
from surefoot.pruning.search.masks import Masks
from surefoot.pruning.search.rewards import LossScale, paired_rewards
from surefoot.pruning.workbench import Workbench
from surefoot.runs.checkpoint import Checkpoint
from surefoot.runs.metrics import Metrics

OTHER_BUDGETS = 0.25
"""The share of the episodes whose budget is drawn from the whole curve."""


class Coach:
    def __init__(self, bench: Workbench, scales: Sequence[float], seed: int) -> None:
        self._bench, self._budget, self._seed = bench, bench.budget, seed
        self._least, self._most = min([1.0, *scales]), max([1.0, *scales])
        budget, count = bench.budget, len(bench.groups)
        self._lowest = budget.least / budget.sizes
        without = budget.use(budget.sizes - np.diag(budget.sizes)) / budget.use(budget.sizes)
        known = [np.log2(budget.sizes) / 10, 1 - without, np.arange(count) / count]
        self._groups = np.column_stack([*known, np.eye(count)])
        """What the agent is told of each: its size, its share of the cost, and which it is."""
        self.episodes = 128 if bench.subject.census.seconds < 0.002 else 32
        self._learner = Learner(float(self._lowest.min()))
        self.state = self._learner.init(rng_for(seed, "agent"), 3 + self._groups.shape[1])
        self.scale = LossScale()

    @property
    def updates(self) -> int:
        return self.scale.batches

    def train(self, progress: float) -> Metrics:
        """One update. Each sample is tried twice, with opposite noise."""
        rng, pool, pairs = (
            rng_for(self._seed, "episodes", self.updates),
            self._bench.pool,
            self.episodes // 2,
        )
        drawn = np.exp(rng.uniform(np.log(self._least), np.log(self._most), pairs))
        scales = np.where(rng.random(pairs) < OTHER_BUDGETS, drawn, 1).repeat(2)
        noise = rng.standard_normal((len(self._groups), pairs, 1)) * [1, -1]
        episodes, ratios = self.play(scales, noise.reshape(len(noise), -1))
        samples = pool.take(rng.integers(pool.size, size=pairs).repeat(2))
        losses = self._masks.losses(samples, self._budget.fit_many(ratios, scales))
        losses = np.nan_to_num(losses, nan=0, posinf=0, neginf=0)

        scale = self.scale.updated(float(np.abs(losses).mean()))
        use = self._budget.use(ratios * self._budget.sizes) / scales
        reward = paired_rewards(losses, scale, use)
        state, figures = self._learner.learn(self.state, episodes, reward, rng, 1 - progress)
        self.state, self.scale = state, scale
        own = {"masked_loss": float(losses.mean()), "budget_use": float(use.mean())}
        return {"episodes": self.updates * self.episodes} | own | figures

    def ratios(self, scale: float = 1.0, noise: np.ndarray | None = None) -> np.ndarray:
        noise = np.zeros(len(self._groups)) if noise is None else noise
        # As many episodes as in training, which saves a compilation.
        return self.play(np.full(self.episodes, scale), np.outer(noise, np.ones(self.episodes)))[1][
            0
        ]

    def play(self, scales: np.ndarray, noise: np.ndarray) -> tuple[Episodes, np.ndarray]:
        """At each group it sees its last choice, and the budget left if the rest were uniform."""
        budget, memory, steps = self._budget, None, []
        centre = budget.even_ratio(scales)
        ratios, last = centre[:, None].repeat(len(self._groups), axis=1), centre
        for index, known in enumerate(self._groups):
            left = 1 - budget.use(ratios * budget.sizes) / scales
            seen = np.column_stack([centre, last - centre, left, np.tile(known, (len(left), 1))])
            seen, draw = seen.astype(np.float32), noise[index, :, None].astype(np.float32)
            *step, memory = self._learner.act(self.state, seen, memory, draw)
            ratios[:, index] = last = np.clip(step[0][:, 0], self._lowest[index], 1)
            steps.append((seen, *step))
        return Episodes(*map(np.stack, zip(*steps, strict=True))), ratios

    def to_checkpoint(self) -> Checkpoint:
        return Checkpoint(to_arrays(self.state, "agent"), {"loss_scale": self.scale})

    def restore(self, saved: Checkpoint) -> None:
        self.state = from_arrays(self.state, saved.arrays, "agent")
        self.scale = LossScale(*saved.metadata["loss_scale"])

    @cached_property
    def _masks(self) -> Masks:
        bench = self._bench
        samples = bench.pool.first(max(bench.pool.size // 8, 64))
        return Masks(
            bench.dense, bench.task, bench.groups, bench.orders, bench.config.repair, samples
        )
