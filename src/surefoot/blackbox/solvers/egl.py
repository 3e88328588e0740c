"""Explicit and Indirect Gradient Learning (EGL and IGL; Sarafian et al., ICML 2020).

Each iteration samples around the iterate, fits a network to the replay buffer, and steps along the
learned gradient. When the steps stall, the trust region shrinks around the best point. The iterate
lives in unconstrained coordinates, u, which tanh maps into the trust region.
"""

import copy
import math
from collections import deque
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from surefoot.blackbox.config import EGLConfig
from surefoot.blackbox.solvers.base import (
    Context,
    GradientModel,
    Point,
    Request,
    Response,
    Search,
    Status,
    norm,
)
from surefoot.blackbox.solvers.egl_model import NeuralModel, sample_ball, unit_vectors
from surefoot.blackbox.space import Space

MAX_TANH = 1 - 1e-5
"""A point on the trust region's edge is moved this far in, so that its u is finite."""
NORMALIZER_RATE = 0.1


class TrustRegion(NamedTuple):
    """A box in unit coordinates."""

    centre: np.ndarray
    half_width: np.ndarray

    @classmethod
    def around(cls, space: Space, z: np.ndarray, half_width: np.ndarray) -> Self:
        """The box that is centred on `z`, or as near to it as the bounds allow."""
        return cls(np.clip(z, space.low + half_width, space.high - half_width), half_width)

    def squash(self, u: np.ndarray) -> np.ndarray:
        return self.centre + self.half_width * np.tanh(u)

    def unsquash(self, z: np.ndarray) -> np.ndarray:
        return np.arctanh(np.clip((z - self.centre) / self.half_width, -MAX_TANH, MAX_TANH))

    def contains(self, z: np.ndarray) -> np.ndarray:
        return np.all(np.abs(z - self.centre) <= self.half_width * (1 + 1e-12), axis=-1)


class ValueNormalizer:
    """Scales values by running quantiles and flattens outliers, whatever their magnitude."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.centre, self.scale = 0.0, 1.0
        self._rate = 1.0  # The first batch sets the statistics, and later ones blend in.

    def update(self, values: np.ndarray) -> None:
        ordered = np.sort(values[np.isfinite(values)])
        count = len(ordered)
        if self.kind == "none" or not count or ordered[0] == ordered[-1]:
            return
        decile = int(0.1 * count + 0.5)
        low = ordered[max(decile - 1, 0) if self.kind == "log" else decile]
        high = ordered[count - decile - 1]
        if not low < high:
            low, high = ordered[0], ordered[-1]
        rate, self._rate = self._rate, NORMALIZER_RATE
        if self.kind == "log":  # It averages the slope and the offset of the map.
            old, new = (1 - rate) / self.scale, rate * 2 / (high - low)
            self.centre = float((old * self.centre + new * (high + low) / 2) / (old + new))
            self.scale = float(1 / (old + new))
        else:
            self.centre = float((1 - rate) * self.centre + rate * np.median(ordered))
            self.scale = float((1 - rate) * self.scale + rate * (high - low))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        y = (values - self.centre) / self.scale
        match self.kind:
            case "log":
                return np.clip(y, -1, 1) + np.sign(y) * np.log(np.maximum(np.abs(y), 1))
            case "median-relu":
                return np.where(y < 1, y, 0.9 + 0.1 * y)
            case "median-tanh":
                return np.where(y < 0, y, np.tanh(y))
        return y

    def invert(self, y: np.ndarray) -> np.ndarray:
        match self.kind:
            case "log":
                y = np.clip(y, -1, 1) * np.exp(np.maximum(np.abs(y) - 1, 0))
            case "median-relu":
                y = np.where(y < 1, y, (y - 0.9) / 0.1)
            case "median-tanh":
                y = np.where(y < 0, y, np.arctanh(np.clip(y, 0, 1 - 1e-15)))
        return self.centre + self.scale * y


class ReplayBuffer:
    """The latest batches of points, with their raw values."""

    def __init__(self, max_batches: int, batch_size: int) -> None:
        self._batches: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=max_batches)
        self._batch_size = batch_size

    def add(self, points: np.ndarray, values: np.ndarray) -> None:
        for first in range(0, len(values), self._batch_size):
            batch = slice(first, first + self._batch_size)
            self._batches.append((points[batch], values[batch]))

    def keep_within(self, region: TrustRegion) -> None:
        """Drop the points outside. Moved to the edge with their old values, they would mislead."""
        batches = list(self._batches)
        self._batches.clear()
        for points, values in batches:
            inside = region.contains(points)
            self.add(points[inside], values[inside])

    def contents(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The points, their values, and the size of each batch."""
        points, values = zip(*self._batches, strict=True)
        return np.concatenate(points), np.concatenate(values), np.array([len(v) for v in values])


def sample_cone(
    rng: np.random.Generator, count: int, gradient: np.ndarray, narrowing: float
) -> np.ndarray:
    """Offsets in the unit ball, of which the second half are within π / `narrowing` of downhill."""
    dim, in_cone = len(gradient), count - count // 2
    if dim == 1:
        return rng.uniform(-1, 1, (count, dim))
    if not gradient.any():
        return sample_ball(rng, count, dim)
    axis = unit_vectors(gradient)
    directions = unit_vectors(rng.standard_normal((in_cone, dim)))
    cosine = (directions @ axis)[:, None]
    angle = 2 / narrowing * np.arccos(np.minimum(np.abs(cosine), 1))
    uphill = axis * np.cos(angle) + unit_vectors(directions - cosine * axis) * np.sin(angle)
    return np.concatenate([sample_ball(rng, count // 2, dim), -rng.random((in_cone, 1)) * uphill])


def gradient_learning(context: Context, *, config: EGLConfig, explicit: bool) -> Search[None]:
    """EGL if `explicit`, and otherwise IGL."""
    solver = GradientLearning(context, config, explicit)  # This starts JAX, at the first ask.
    while True:
        yield from solver.warm_up()
        yield from solver.descend()
        solver.restart()


class GradientLearning:
    def __init__(self, context: Context, config: EGLConfig, explicit: bool) -> None:
        space, start = context.space, context.shared.best.z
        self._context, self._config, self._rng = context, config, context.rng
        self.region = TrustRegion.around(space, start, (space.near_high - space.near_low) / 2)
        self.iterate = self.region.unsquash(start)
        self.radius = config.radius * math.sqrt(space.dim)
        self.model = NeuralModel(config, space.dim, explicit, context.rng)
        self.replay = ReplayBuffer(config.replay, config.batch)
        self.normalizer = ValueNormalizer(config.normalizer)
        self._start = start
        self._best_since_restart = Point(start, math.inf)
        self._best_iterate_value = math.inf
        self._stalls = 0
        self._gradient = np.zeros(space.dim)
        self._mean_gradient_norm = 0.0
        self._loss = math.nan
        context.phase = "egl" if explicit else "igl"
        context.status = self._status

    def warm_up(self) -> Search[None]:
        batches = [self._sample_ball() for _ in range(self._config.warm_up)]
        points = np.concatenate([self._start[None], *batches])[:-1]
        response = yield Request(points, self._sample_ball)
        self._fit(response)

    def descend(self) -> Search[None]:
        config = self._config
        self._stalls = iterations = 0
        while self._stalls <= config.patience or iterations <= config.least_iterations:
            z = self.region.squash(self.iterate)
            response = yield Request(np.vstack([z, self._explore()[1:]]), self._explore)
            chosen = np.abs(response.points - z).sum(axis=1).argmin()
            if config.jump_to_best and np.isfinite(response.values).any():
                chosen = response.values.argmin()
                self.iterate = self.region.unsquash(response.points[chosen])
            value = float(response.values[chosen])
            self._stalls = 0 if value < self._best_iterate_value else self._stalls + 1
            self._best_iterate_value = min(value, self._best_iterate_value)
            iterations += 1

            self._fit(response)
            step = config.step * self._gradient
            if config.limit_step and norm(step) > self.radius:
                step *= self.radius / norm(step)
            self.iterate = self.iterate - step

    def restart(self) -> None:
        config, shared, space = self._config, self._context.shared, self._context.space
        # A best value that is due to luck, or to an old penalty, would hold the region back.
        unreliable = shared.noisy or shared.constrained
        self._start = self._best_since_restart.z if unreliable else shared.best.z
        self._best_since_restart = Point(self._start, math.inf)
        if config.trust_region and shared.best.value < math.inf:
            old = self.region.half_width
            half_width = np.maximum(config.shrink * old, 1e4 * space.resolution)
            integer_floor = np.minimum(2 * space.integer_spacing(self._start), old)
            half_width = np.maximum(half_width, integer_floor)
            self.region = TrustRegion.around(space, self._start, half_width)
        self.radius = max(config.radius_shrink * self.radius, 1e-4)
        self.iterate = self.region.unsquash(self._start)
        self.replay.keep_within(self.region)
        self.model.reset()
        self.normalizer = ValueNormalizer(config.normalizer)
        shared.restarts += 1

    def _fit(self, response: Response) -> None:
        shared = self._context.shared
        points, values = response[:2]
        finite = np.isfinite(values)
        inside = self.region.contains(points)  # A late point may be from an earlier region.
        if not (finite & inside).any():
            return
        if values.min() < self._best_since_restart.value:
            self._best_since_restart = Point(points[values.argmin()], values.min())
        elite = np.argsort(values)[: max(np.count_nonzero(finite) // 2, 1)]
        shared.recommendation = Point(points[elite].mean(axis=0), float(values[finite].mean()))
        self.normalizer.update(values)
        self.replay.add(points[inside], values[inside])

        points, values, batch_sizes = self.replay.contents()
        targets, failed = self.normalizer(values), ~np.isfinite(values)
        targets[failed] = targets[~failed].max(initial=0) + 1
        self._loss = self.model.fit(self.region.unsquash(points), targets, batch_sizes, self.radius)
        self._gradient = self.model.gradient(self.iterate[None])[0]
        relative_norm = min(norm(self._gradient), 20) * self._config.radius / self.radius
        relative_norm *= math.sqrt(len(self.iterate))
        self._mean_gradient_norm = (self._mean_gradient_norm + relative_norm) / 2
        shared.gradient_model = partial(
            self._gradient_model, self.region, copy.copy(self.normalizer), copy.copy(self.model)
        )

    def _sample_ball(self) -> np.ndarray:
        return self._around_iterate(sample_ball(self._rng, self._config.batch, len(self.iterate)))

    def _explore(self) -> np.ndarray:
        config, rng = self._config, self._rng
        if config.exploration == "cone":
            return self._around_iterate(sample_cone(rng, config.batch, self._gradient, config.cone))
        if config.exploration == "random":
            return self._around_iterate(rng.uniform(-1, 1, (config.batch, len(self.iterate))))
        return self._sample_ball()

    def _around_iterate(self, offsets: np.ndarray) -> np.ndarray:
        return self.region.squash(self.iterate + self.radius * offsets)

    def _status(self) -> Status:
        metrics = {
            "stalls": self._stalls,
            "radius": self.radius,
            "normalizer_centre": self.normalizer.centre,
            "normalizer_scale": self.normalizer.scale,
            "best_iterate": self._best_iterate_value,
            "loss": self._loss,
            "gradient_norm": norm(self._gradient),
            "mean_gradient": self._mean_gradient_norm,
        }
        if not self.model.explicit:
            prediction = self.model.value(self.iterate[None])
            metrics["prediction"] = self.normalizer.invert(prediction).item()
        gradient = _raw_gradient(self._gradient, self.iterate, self.region, self.normalizer)
        step_size = float(self.region.half_width.min())
        return Status(self.region.squash(self.iterate), step_size, gradient, metrics)

    def _gradient_model(
        self, region: TrustRegion, normalizer: ValueNormalizer, model: NeuralModel
    ) -> GradientModel:
        """The arguments are those of the last fit, as a restart may have replaced them since."""

        def gradient(points: np.ndarray) -> np.ndarray:
            u = region.unsquash(points)
            return _raw_gradient(model.gradient(u), u, region, normalizer)

        def value(points: np.ndarray) -> np.ndarray:
            return normalizer.invert(model.value(region.unsquash(points)))

        low = region.squash(self.iterate - 1.5 * self.radius)
        high = region.squash(self.iterate + 1.5 * self.radius)
        return GradientModel(low, high, gradient, None if model.explicit else value)


def _raw_gradient(
    gradient: np.ndarray, u: np.ndarray, region: TrustRegion, normalizer: ValueNormalizer
) -> np.ndarray:
    """The gradient of raw values over unit coordinates; exact where the normaliser is linear."""
    return gradient * normalizer.scale * np.cosh(np.clip(u, -20, 20)) ** 2 / region.half_width
