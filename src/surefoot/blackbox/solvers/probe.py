"""Probing the objective in four evaluations: is it noisy, rounded or separable?"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from surefoot.blackbox.solvers.base import Context, Point, Search

MAX_PRINTED_DIGITS = 12
"""Values with more significant digits than this count as unrounded."""
_FLOAT64_ERROR = 4 * 2.0**-52
_FLOAT32_ERROR = 4 * 2.0**-23


class Precision:
    """The error in the objective's values, which may have been printed or computed in float32."""

    def __init__(self, values: Iterable[float]) -> None:
        values = [value for value in values if value and math.isfinite(value)]
        self.noise = 0.0
        self.relative_error = _FLOAT64_ERROR
        self._printed = bool(values)
        self._digits = 0
        self._last_place = math.inf
        self.observe(values)
        float32 = all(abs(value) < 1e38 and float(np.float32(value)) == value for value in values)
        if values and float32 and not self._printed:
            self.relative_error = _FLOAT32_ERROR

    def observe(self, values: Iterable[float]) -> None:
        """Count digits. Only falling values tell fixed decimals from fixed significant digits."""
        if not self._printed:
            return
        for value in values:
            if value and math.isfinite(value):
                mantissa, exponent = np.format_float_scientific(abs(value)).split("e")
                digits = len(mantissa) - 1
                self._digits = max(self._digits, digits)
                self._last_place = min(self._last_place, 10.0 ** (int(exponent) + 1 - digits))
                self._printed = self._digits <= MAX_PRINTED_DIGITS
                printed_error = 10.0 ** (1 - self._digits) / 2
                self.relative_error = printed_error if self._printed else _FLOAT64_ERROR

    def error(self, value: float) -> float:
        """The absolute error of `value`."""
        rounding = self.relative_error * abs(value)
        return self.noise + (max(rounding, self._last_place / 2) if self._printed else rounding)


class ProblemProbe(NamedTuple):
    precision: Precision
    value_range: float
    """How much the values vary across the search space."""
    smooth: bool
    """Whether finite differences are meaningful."""
    separable: bool
    """Whether the objective is a sum of functions of one variable each."""


def probe_problem(context: Context, start: Point) -> Search[ProblemProbe]:
    """A neighbour shows noise. If f is separable, swapping variables keeps f(here) + f(there)."""
    space, rng = context.space, context.rng
    context.phase = "survey"
    here, there = start.z, space.sample_uniform(rng)
    swap = rng.permutation(space.dim) < space.dim / 2
    neighbour = here + 64 * space.resolution * np.where(there > here, 1, -1)
    points = [neighbour, there, np.where(swap, there, here), np.where(swap, here, there)]
    response = yield from context.evaluate_many(np.array(points))
    f_neighbour, f_there, *f_swapped = values = response.values.tolist()

    finite = [value for value in (start.value, *values) if math.isfinite(value)]
    value_range = max(finite) - min(finite)
    precision = Precision(value for value in finite if value != start.value)
    noise = abs(f_neighbour - start.value)
    if noise > 1e-10 * value_range:
        precision.noise = noise
    interaction = abs(start.value + f_there - sum(f_swapped))
    tolerance = 8 * precision.error(max(map(abs, finite))) + 1e-12 * value_range
    return ProblemProbe(
        precision,
        value_range,
        smooth=noise <= 1e-6 * value_range,
        separable=interaction <= tolerance and value_range > 0,
    )
