"""The user's variables, and the unit coordinates in which every method searches.

Unit coordinates have their origin at the start, and a bounded variable spans 2. So no method can
depend on where the user's box lies or on how large it is.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from surefoot.base.errors import InputError

MAX_VARIABLES = 100_000
FAR = 1e30
"""How far an unbounded variable may go, in units of its scale."""


class Space:
    def __init__(
        self, x0: Any, bounds: Any, integer: Any = (), log: Any = (), scale: Any = None
    ) -> None:
        start = None if x0 is None else _vector("x0", x0)
        self.lower, self.upper = lower, upper = _read_bounds(bounds, start)
        self.integer, self.log = _mask("integer", integer, lower), _mask("log", log, lower)
        _refuse(lower > upper, "bounds[{}]=({}, {}) must go from low to high.", lower, upper)
        _refuse(
            self.log & (lower <= 0),
            "Variable {} is log-scaled, so its lower bound, {}, must be above 0.",
            lower,
        )
        least = np.where(self.integer, np.ceil(lower), lower)
        most = np.where(self.integer, np.floor(upper), upper)
        _refuse(
            least > most,
            "Variable {} is an integer, and there is none from {} to {}.",
            lower,
            upper,
        )
        self._least, self._most, self._logs = least, most, bool(self.log.any())
        self._rounds = bool(self.integer.any())

        margin = 0.499 * (self.integer & (least < most))  # So that the ends get a whole share.
        low, high = self._warped(least - margin), self._warped(most + margin)
        if start is None:
            _refuse(
                ~np.isfinite(low) | ~np.isfinite(high),
                "Variable {} lacks a bound, so x0 is needed.",
            )
            start = self._tidy(self._unwarped(low / 2 + high / 2))
        _refuse(~np.isfinite(start), "x0[{}]={} must be finite.", start)
        outside = (start < lower) | (start > upper)
        _refuse(outside, "x0[{}]={} must be within its bounds, {} to {}.", start, lower, upper)
        self.x0 = self._tidy(start)

        origin, half = self._warped(self.x0), high / 2 - low / 2
        guess = np.where(self.log, math.log(10), np.where(origin == 0, 1.0, np.abs(origin)))
        guess = np.where(self.integer & ~self.log, np.maximum(guess, 5), guess)
        unit = np.where(np.isfinite(half), half, guess)
        self.scale = None if scale is None else _read_scale(scale, len(lower))
        self.free = free = np.flatnonzero(least < most)
        self.dim, self._all_free = len(free), len(free) == len(lower)
        self._origin, self.unit = origin[free], (unit if self.scale is None else self.scale)[free]
        self.low = np.maximum((low[free] - self._origin) / self.unit, -FAR)
        self.high = np.minimum((high[free] - self._origin) / self.unit, FAR)
        self._free_integer = self.integer[free]
        self.has_integers = bool(self._free_integer.any())

        # Where to look first: the box; or, if it is open or `scale` is given, around the start.
        boxed = np.isfinite(half[free]) & (self.scale is None)
        self.near_low = np.where(boxed, self.low, np.maximum(self.low, -2))
        self.near_high = np.where(boxed, self.high, np.minimum(self.high, 2))
        self.boxed = bool(boxed.all())
        self.grain = np.finfo(float).eps * (1 + np.abs(self._origin) / self.unit)
        """The smallest step that changes each variable."""

    def to_x(self, points: np.ndarray) -> np.ndarray:
        """Rows of unit coordinates as the user's points, within the bounds."""
        x = self._origin + self.unit * points
        if not self._all_free:
            x, moved = np.tile(self._warped(self.x0), (len(points), 1)), x
            x[:, self.free] = moved
        if self._logs:  # The start and the fixed variables must come back exactly.
            x = np.where(x == self._warped(self.x0), self.x0, self._unwarped(x))
        return self._tidy(x)

    def to_unit(self, x: np.ndarray) -> np.ndarray:
        return (self._warped(x)[..., self.free] - self._origin) / self.unit

    def clip(self, points: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(points, self.low), self.high)

    def evaluated(self, points: np.ndarray) -> np.ndarray:
        """Where `points` are really evaluated: within the bounds, and rounded."""
        return self.to_unit(self.to_x(points)) if self.has_integers else self.clip(points)

    def stride(self, point: np.ndarray) -> np.ndarray:
        """The distance from `point` to the next integer, or 0 for a continuous variable."""
        x = self.to_x(point[None])[0]
        return (self.to_unit(x + 1) - self.to_unit(x)) * self._free_integer

    def anywhere(self, rng: np.random.Generator) -> np.ndarray:
        """A random start, away from the edges."""
        return self.near_low + (self.near_high - self.near_low) * rng.uniform(0.1, 0.9, self.dim)

    def distance(self, points: np.ndarray, x: np.ndarray) -> Any:
        """Between the user's points, where 1 is as far as rounding to six digits could move one."""
        slack = 3e-5 * np.abs(x) + 1e-300
        span = np.where(self.log[self.free], np.abs(x[self.free]), self.unit)
        slack[self.free] = np.minimum(slack[self.free] + 1e-6 * span, 5e-3 * span + 1e-300)
        return (np.abs(points - x) / np.where(self.integer, 0.5, slack)).max(axis=-1)

    def holds(self, x: np.ndarray) -> bool:
        return bool(np.isfinite(x).all() and np.array_equal(x, self._tidy(x)))

    def check_within(self, x: np.ndarray) -> None:
        _refuse(~np.isfinite(x), "A point's variable {} is {}. It must be finite.", x)
        outside = (x < self.lower) | (x > self.upper)
        _refuse(
            outside, "A point's variable {} is {}, outside {} to {}.", x, self.lower, self.upper
        )
        _refuse(self.integer & (x % 1 != 0), "A point's variable {} is {}, not an integer.", x)

    def to_json(self) -> dict[str, Any]:
        """Arguments that build this space again."""
        ends = np.stack([self.lower, self.upper], axis=1).tolist()
        return {
            "x0": self.x0.tolist(),
            "bounds": [[end if math.isfinite(end) else None for end in pair] for pair in ends],
            "integer": np.flatnonzero(self.integer).tolist(),
            "log": np.flatnonzero(self.log).tolist(),
            "scale": None if self.scale is None else self.scale.tolist(),
        }

    def _tidy(self, x: np.ndarray) -> np.ndarray:
        if self._rounds:
            x = np.where(self.integer, np.rint(x) + 0.0, x)  # The sum turns -0.0 into 0.0.
        return np.minimum(np.maximum(x, self._least), self._most)

    def _warped(self, x: np.ndarray) -> np.ndarray:
        return np.log(x, where=self.log, out=np.array(x, float)) if self._logs else x

    def _unwarped(self, x: np.ndarray) -> np.ndarray:
        return np.where(self.log, np.exp(np.minimum(x, 700)), x) if self._logs else x


def _refuse(wrong: np.ndarray, message: str, *arrays: np.ndarray) -> None:
    if wrong.any():
        index = int(wrong.argmax())
        raise InputError(message.format(index, *(float(array[index]) for array in arrays)))


def _vector(name: str, value: Any) -> np.ndarray:
    try:
        vector = np.array(value, float, ndmin=1)
    except (TypeError, ValueError):
        raise InputError(f"{name}={value!r:.200} must be a list of numbers.") from None
    if vector.ndim != 1 or not 1 <= len(vector) <= MAX_VARIABLES:
        raise InputError(
            f"{name} has shape {vector.shape}. It must be a flat list of 1 to {MAX_VARIABLES:,} "
            "numbers."
        )
    return vector


def _read_bounds(bounds: Any, x0: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    if bounds is None:
        if x0 is None:
            raise InputError("Give x0, bounds or both, such as bounds=[(-1, 1), (0, 10)].")
        return np.full(len(x0), -np.inf), np.full(len(x0), np.inf)
    if hasattr(bounds, "lb"):  # SciPy's Bounds, which broadcasts.
        pairs = np.column_stack(np.broadcast_arrays(bounds.lb, bounds.ub)).tolist()
        bounds = pairs * len(x0) if x0 is not None and len(pairs) == 1 else pairs
    try:
        pairs = [(None, None) if pair is None else pair for pair in bounds]
        lower = _vector("bounds", [-np.inf if low is None else low for low, _ in pairs])
        upper = _vector("bounds", [np.inf if high is None else high for _, high in pairs])
    except InputError:
        raise
    except (TypeError, ValueError):
        raise InputError(
            f"bounds={bounds!r:.200} must hold a (low, high) pair for each variable, with None "
            "for no bound. Try bounds=[(-1, 1), (0, None)]."
        ) from None
    if x0 is not None and len(x0) != len(lower):
        raise InputError(f"x0 has {len(x0)} variables and bounds {len(lower)}. They must agree.")
    impossible = ~(lower < np.inf) | ~(upper > -np.inf)
    _refuse(impossible, "bounds[{}]=({}, {}) leave no finite value.", lower, upper)
    return lower, upper


def _mask(name: str, chosen: Any, like: np.ndarray) -> np.ndarray:
    """From True, a flag for each variable, or the positions of some."""
    given, mask = np.asarray(() if chosen is None else chosen), np.zeros(len(like), bool)
    if given.dtype == bool and given.shape in ((), like.shape):
        return mask | given
    whole = given.dtype.kind in "iu" and given.ndim <= 1
    if given.size and not (
        whole and np.all((given >= 0) & (given < len(like))) and len(np.unique(given)) == given.size
    ):
        raise InputError(
            f"{name}={chosen!r:.200} must list positions from 0 to {len(like) - 1}, each once, or "
            "hold True or False for every variable."
        )
    mask[given.astype(int)] = True
    return mask


def _read_scale(scale: float | Sequence[float], count: int) -> np.ndarray:
    vector = _vector("scale", scale)
    if len(vector) not in (1, count) or not np.all((vector > 0) & np.isfinite(vector)):
        raise InputError(f"scale={scale!r:.200} must be one number above 0, or {count} of them.")
    return np.resize(vector, count)
