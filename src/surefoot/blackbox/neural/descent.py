"""The loop of EGL and IGL: explore, fit, step, and squeeze the region when the steps stall."""

import copy
import math

import numpy as np

from surefoot.blackbox.neural import exploration
from surefoot.blackbox.neural.config import EGLConfig
from surefoot.blackbox.neural.model import Model
from surefoot.blackbox.neural.normalizers import Normalizer
from surefoot.blackbox.neural.replay import Replay
from surefoot.blackbox.neural.trust import TrustRegion
from surefoot.blackbox.search import Answer, Context, Field, Point, Request, Search, Status, length


def neural_search(context: Context, *, config: EGLConfig, explicit: bool) -> Search[None]:
    search = NeuralDescent(context, config, explicit)  # Not until the first ask: it starts JAX.
    while True:
        yield from search.warm_up()
        yield from search.descend()
        search.restart()


class NeuralDescent:
    def __init__(self, context: Context, config: EGLConfig, explicit: bool) -> None:
        space, start = context.space, context.shared.best.at
        self._context, self._config, self._rng = context, config, context.rng
        self.region = TrustRegion.around(space, start, (space.near_high - space.near_low) / 2)
        self.iterate, self._start = self.region.free(start), start
        self.radius = config.radius * math.sqrt(space.dim)
        self.model = Model(config, space.dim, explicit, context.rng)
        self.replay = Replay(config.replay, config.batch)
        self.normalizer = Normalizer(config.normalizer)
        self._gradient = np.zeros(space.dim)
        self._record, self._stalls, self._loss, self._mean_gradient = math.inf, 0, math.nan, 0.0
        self._best = Point(start, math.inf)
        """Since the last restart."""
        context.phase, context.status = "egl" if explicit else "igl", self._status

    def warm_up(self) -> Search[None]:
        self.normalizer = Normalizer(self._config.normalizer)
        others = [self._ball() for _ in range(self._config.warm_up)]
        points = np.concatenate([self._start[None], *others])[:-1]
        self._learn((yield Request(points, self._ball)))

    def descend(self) -> Search[None]:
        config, self._stalls, iterations = self._config, 0, 0
        while self._stalls <= config.patience or iterations <= config.least_iterations:
            here = self.region.point(self.iterate)
            answer = yield Request(np.vstack([here, self._explore()[1:]]), self._explore)
            chosen = np.abs(answer.points - here).sum(axis=1).argmin()
            if config.jump_to_best and np.isfinite(answer.values).any():
                chosen = answer.values.argmin()
                self.iterate = self.region.free(answer.points[chosen])
            value = float(answer.values[chosen])
            self._stalls = 0 if value < self._record else self._stalls + 1
            self._record, iterations = min(value, self._record), iterations + 1

            self._learn(answer)
            step = config.step * self._gradient
            if config.limit_step and length(step) > self.radius:
                step *= self.radius / length(step)
            self.iterate = self.iterate - step

    def restart(self) -> None:
        config, shared, space = self._config, self._context.shared, self._context.space
        # A best value that is luck, or that owes to an old penalty, would hold the region back.
        steady = not (shared.noisy or shared.constrained)
        self._start = (shared.best if steady else self._best).at
        self._best = Point(self._start, math.inf)
        if config.trust_region and shared.best.value < math.inf:
            half = np.maximum(config.shrink * self.region.half, 1e4 * space.grain)
            half = np.maximum(half, np.minimum(2 * space.stride(self._start), self.region.half))
            self.region = TrustRegion.around(space, self._start, half)
        self.radius = max(config.radius_shrink * self.radius, 1e-4)
        self.iterate = self.region.free(self._start)
        self.replay.keep_within(self.region)
        self.model.reset()
        shared.restarts += 1

    def _learn(self, answer: Answer) -> None:
        shared, sound = self._context.shared, np.isfinite(answer.values)
        inside = self.region.holds(answer.points)  # A late point may be from an earlier region.
        if not (sound & inside).any():
            return
        if answer.values.min() < self._best.value:
            self._best = Point(answer.points[answer.values.argmin()], answer.values.min())
        better = np.argsort(answer.values)[: max(np.count_nonzero(sound) // 2, 1)]
        shared.pick = Point(answer.points[better].mean(axis=0), float(answer.values[sound].mean()))
        self.normalizer.update(answer.values)
        self.replay.add(answer.points[inside], answer.values[inside])

        points, values, blocks = self.replay.contents()
        targets, failed = self.normalizer(values), ~np.isfinite(values)
        targets[failed] = targets[~failed].max(initial=0) + 1
        self._loss = self.model.fit(self.region.free(points), targets, blocks, self.radius)
        self._gradient = self.model.gradient(self.iterate[None])[0]
        relative = min(length(self._gradient), 20) * self._config.radius / self.radius
        self._mean_gradient = (self._mean_gradient + relative * math.sqrt(len(self.iterate))) / 2
        frozen = self.region, copy.copy(self.normalizer), self.model.network
        shared.field = lambda: self._field(*frozen)

    def _ball(self) -> np.ndarray:
        return self._around(exploration.ball(self._rng, self._config.batch, len(self.iterate)))

    def _explore(self) -> np.ndarray:
        config = self._config
        if config.exploration == "cone":
            return self._around(
                exploration.cone(self._rng, config.batch, self._gradient, config.cone)
            )
        if config.exploration == "random":
            return self._around(exploration.cube(self._rng, config.batch, len(self.iterate)))
        return self._ball()

    def _around(self, offsets: np.ndarray) -> np.ndarray:
        return self.region.point(self.iterate + self.radius * offsets)

    def _status(self) -> Status:
        figures = {
            "stalls": self._stalls,
            "radius": self.radius,
            "normalizer_centre": self.normalizer.centre,
            "normalizer_scale": self.normalizer.scale,
            "best_iterate": self._record,
            "loss": self._loss,
            "gradient_norm": length(self._gradient),
            "mean_gradient": self._mean_gradient,
        }
        if not self.model.recipe.explicit:
            figures["prediction"] = self.normalizer.invert(
                self.model.value(self.iterate[None])
            ).item()
        slope = _per_unit(self._gradient, self.iterate, self.region, self.normalizer)
        return Status(
            self.region.point(self.iterate), float(self.region.half.min()), slope, figures
        )

    def _field(self, region: TrustRegion, normalizer: Normalizer, network: object) -> Field:
        def gradient(points: np.ndarray) -> np.ndarray:
            free = region.free(points)
            return _per_unit(self.model.gradient(free, network), free, region, normalizer)  # type: ignore[arg-type]

        def value(points: np.ndarray) -> np.ndarray:
            return normalizer.invert(self.model.value(region.free(points), network))  # type: ignore[arg-type]

        low, high = (region.point(self.iterate + side * 1.5 * self.radius) for side in (-1, 1))
        return Field(low, high, gradient, None if self.model.recipe.explicit else value)


def _per_unit(
    gradient: np.ndarray, free: np.ndarray, region: TrustRegion, normalizer: Normalizer
) -> np.ndarray:
    """In raw values over unit coordinates; exact where the normaliser is linear."""
    return gradient * normalizer.scale * np.cosh(np.clip(free, -20, 20)) ** 2 / region.half
