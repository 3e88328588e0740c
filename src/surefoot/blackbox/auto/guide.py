"""Steering a region by the learned gradient field, for as long as that predicts new samples."""

import math
from collections import deque

import numpy as np

from surefoot.blackbox.auto.quadratic import Quadratic, agreement, coefficients, fit
from surefoot.blackbox.auto.region import Region
from surefoot.blackbox.auto.shapes import Full, eigen
from surefoot.blackbox.search import Context, Search, evaluate, length

MAX_VARIABLES = 20
"""A fit takes time as the sixth power of the variables."""
GATE = 0.8
"""The rank correlation with a fresh batch from which the field is trusted."""


def guide_for(context: Context, region: Region) -> "Guide | None":
    return Guide(context, region) if context.space.dim <= MAX_VARIABLES else None


class Guide:
    def __init__(self, context: Context, region: Region) -> None:
        self._context, self._region = context, region
        self._needed = coefficients(context.space.dim)
        self._window = max(2 * self._needed, region.population)
        self._batches: deque[tuple[np.ndarray, np.ndarray]] = deque(
            maxlen=self._window // region.population + 1
        )
        self._every = max(1, self._needed // (6 * region.population))
        self._model: Quadratic | None = None
        self._wait, self._pause = math.ceil(1.1 * self._needed / region.population), 1

    def steer(self, points: np.ndarray, values: np.ndarray) -> Search[None]:
        """After the region has learned from this batch."""
        self._batches.append((points, values))
        self._wait -= 1
        if self._wait > 0 or self._context.shared.constrained:  # Penalties keep changing.
            return
        if self._model is None:
            self._model = self._fit()
            self._wait = 0 if self._model else self._back_off()
            return
        predicted = self._model.values(self._context.space.evaluated(points))
        model = self._fit() if agreement(predicted, values) >= GATE else None
        if model is None:
            self._model, self._wait = None, self._back_off()
            return
        self._model, self._wait, self._pause = model, self._every, 1
        self._context.shared.field = model.field
        bends, axes = eigen(model.hessian)
        bends = np.abs(bends)
        bends = np.maximum(bends, 1e-6 * bends.max() + 1e-300)
        yield from self._step(-axes @ (model.slope @ axes / bends), float(values.min()))
        self._warp(bends, axes)

    def _fit(self) -> Quadratic | None:
        region = self._region
        points, values = (
            np.concatenate(each)[-self._window :] for each in zip(*self._batches, strict=True)
        )
        if not (sound := np.isfinite(values)).all():
            points, values = points[sound], values[sound]
        if len(values) < self._needed:
            return None
        frame = self._shape.inverse_root / region.size
        return fit(self._context.space.evaluated(points), values, region.centre, frame)

    def _step(self, newton: np.ndarray, to_beat: float) -> Search[None]:
        region, space = self._region, self._context.space
        radius, distance = math.sqrt(space.dim), length(newton)
        if not 0 < distance < math.inf:
            return
        step = region.size * min(1, 2 * radius / distance) * self._shape.colour(newton)
        point = yield from evaluate(space.clip(region.centre + step))
        if point.value < to_beat:
            region.centre = point.at
            if distance < radius / 2:
                region.size *= 0.7

    def _warp(self, bends: np.ndarray, axes: np.ndarray) -> None:
        """Stretch the region a little along directions of low curvature, at the same volume."""
        logs = np.log(bends)
        logs = np.minimum(np.maximum(logs - logs.sum() / len(logs), -2), 2)
        root = self._shape.root @ (axes * np.exp(-0.15 * (logs - logs.sum() / len(logs))))
        self._shape.stretch(root)

    def _back_off(self) -> int:
        self._pause = min(2 * self._pause, 16)
        return self._pause * self._every

    @property
    def _shape(self) -> Full:
        return self._region.shape  # type: ignore[return-value]
