"""The user's variables, and the unit coordinates in which every method searches.

Unit coordinates have their origin at the start, and a bounded variable spans 2. So no method can
depend on where the user's box lies or on how large it is.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NotRequired, Protocol, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from surefoot.base.errors import InputError
from surefoot.blackbox.choices import Choice, Choices, ChoicesLike, are_ordered

MAX_VARIABLES = 100_000
MAX_DISTANCE = 1e30
"""How far an unbounded variable may go, in units of its scale."""
HUGE_RANGE = 1e8
"""A range this many times wider than both 1 and |x0| says nothing about the variable's scale."""
HUGE_RANGE_WITH_X0, WIDE_RANGE_WITH_X0 = 1e4, 20
"""The same where x0 is neither zero nor the middle; and a range that is mostly far from that x0."""


class ScipyBounds(Protocol):
    lb: np.ndarray
    ub: np.ndarray


BoundsLike = Iterable[Sequence[float | None] | None] | ScipyBounds


class SpaceRecord(TypedDict):
    """The arguments that build a `Space` again, as they are saved."""

    x0: list[Any]
    bounds: list[list[float | None]]
    integer: list[int]
    log: list[int]
    scale: list[float] | None
    choices: NotRequired[dict[Any, list[Any]]]


class Space:
    """`lower`, `upper` and `x0` are in the user's coordinates, and cover every variable.

    `low`, `high` and `dim` are in unit coordinates, which leave out the fixed variables. In both,
    a categorical variable is an integer, which `choices` translates.
    """

    def __init__(
        self,
        x0: ArrayLike | None,
        bounds: BoundsLike | None,
        integer: ArrayLike | None = (),
        log: ArrayLike | None = (),
        scale: ArrayLike | None = None,
        choices: ChoicesLike | None = None,
    ) -> None:
        self.choices = Choices(choices)
        start = None if x0 is None else _read_vector("x0", x0, self.choices)
        self.lower, self.upper = lower, upper = read_bounds(bounds, start, self.choices)
        self.integer = _read_mask("integer", integer, len(lower))
        self.log = _read_mask("log", log, len(lower))
        unordered = np.zeros(len(lower), bool)
        for position, options in self.choices.options.items():
            self.integer[position], self.log[position] = True, False
            unordered[position] = not are_ordered(options)
        self._any_integer, self._any_log = bool(self.integer.any()), bool(self.log.any())
        _refuse(lower > upper, "bounds[{}]=({}, {}) must go from low to high.", lower, upper)
        message = "Variable {} is log-scaled, so its lower bound, {}, must be above 0."
        _refuse(self.log & (lower <= 0), message, lower)
        self._min = np.where(self.integer, np.ceil(lower), lower)
        self._max = np.where(self.integer, np.floor(upper), upper)
        message = "Variable {} is an integer, and there is none from {} to {}."
        _refuse(self._min > self._max, message, lower, upper)
        self.free = free = np.flatnonzero(self._min < self._max)
        self.dim = len(free)
        self._all_free = len(free) == len(lower)
        self.discrete, self.unordered = self.integer[free], unordered[free]
        """Which of the free variables are integers, and which of those are unordered choices."""
        self.has_integers = bool(self.discrete.any())

        # With this margin, rounding gives the first and last integers as much room as the others.
        margin = np.where(self.integer & (self._min < self._max), 0.499, 0.0)
        low, high = self._warp(self._min - margin), self._warp(self._max + margin)
        if start is None:
            unbounded = ~np.isfinite(low) | ~np.isfinite(high)
            _refuse(unbounded, "Variable {} lacks a bound, so x0 is needed.")
            start = self._round_and_clip(self._unwarp(low / 2 + high / 2))
        _refuse(~np.isfinite(start), "x0[{}]={} must be finite.", start)
        outside = (start < lower) | (start > upper)
        _refuse(outside, "x0[{}]={} must be within its bounds, {} to {}.", start, lower, upper)
        self.x0 = self._round_and_clip(start)

        origin, half_range = self._warp(self.x0), high / 2 - low / 2
        guess = np.where(self.log, math.log(10), np.where(origin == 0, 1.0, np.abs(origin)))
        guess = np.where(self.integer & ~self.log, np.maximum(guess, 5), guess)
        with np.errstate(invalid="ignore"):
            is_middle = np.isclose(origin, low / 2 + high / 2, rtol=1e-12, atol=0)
        is_guess = np.any((origin != 0) & ~is_middle & ~self.integer)
        width = half_range / np.maximum(guess, 1)
        is_huge = width > np.where(is_guess & ~self.integer, HUGE_RANGE_WITH_X0, HUGE_RANGE)
        self.is_wide = bool(is_guess and np.all(width[free[~self.discrete]] > WIDE_RANGE_WITH_X0))
        self.huge = np.flatnonzero(is_huge & np.isfinite(half_range))
        """The variables whose bounds are kept, but which are scaled as if they had none."""
        unit = np.where(is_huge, guess, half_range)
        self.scale = None if scale is None else _read_scale(scale, len(lower))
        self.unit = (unit if self.scale is None else self.scale)[free]
        self._origin = origin[free]
        with np.errstate(over="ignore"):
            self.low = np.maximum((low[free] - self._origin) / self.unit, -MAX_DISTANCE)
            self.high = np.minimum((high[free] - self._origin) / self.unit, MAX_DISTANCE)

        # Where to look first: the box; or, if it is open or `scale` is given, around the start.
        boxed = ~is_huge[free] & (self.scale is None) | self.unordered
        self.near_low = np.where(boxed, self.low, np.maximum(self.low, -2))
        self.near_high = np.where(boxed, self.high, np.minimum(self.high, 2))
        self.boxed = bool(boxed.all())
        self.resolution = np.finfo(float).eps * (1 + np.abs(self._origin) / self.unit)
        """The smallest step that changes each variable."""

    def to_x(self, points: np.ndarray) -> np.ndarray:
        """Rows of unit coordinates as the user's points, within the bounds."""
        x = self._origin + self.unit * points
        if not self._all_free:
            free_part = x
            x = np.tile(self._warp(self.x0), (len(points), 1))
            x[:, self.free] = free_part
        if self._any_log:  # The start and the fixed variables must come back exactly.
            x = np.where(x == self._warp(self.x0), self.x0, self._unwarp(x))
        return self._round_and_clip(x)

    def to_unit(self, x: np.ndarray) -> np.ndarray:
        return (self._warp(x)[..., self.free] - self._origin) / self.unit

    def clip(self, points: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(points, self.low), self.high)

    def project(self, points: np.ndarray) -> np.ndarray:
        """Where `points` are really evaluated: within the bounds, and rounded."""
        return self.to_unit(self.to_x(points)) if self.has_integers else self.clip(points)

    def integer_spacing(self, point: np.ndarray) -> np.ndarray:
        """The distance from `point` to the next integer, or 0 for a continuous variable."""
        x = self.to_x(point[None])[0]
        return (self.to_unit(x + 1) - self.to_unit(x)) * self.discrete

    def sample_uniform(self, rng: np.random.Generator) -> np.ndarray:
        return self.near_low + (self.near_high - self.near_low) * rng.random(self.dim)

    @cached_property
    def real_part(self) -> "Space":
        """The space with its integers fixed. The others keep their unit coordinates."""
        ends = np.where(self.integer, self.x0, [self.lower, self.upper]).T
        return Space(self.x0, ends, self.integer, self.log, self.scale)

    def derivative(self, x: np.ndarray) -> np.ndarray:
        """That of each free variable, by its unit coordinate."""
        return self.unit * np.where(self.log, x, 1)[self.free]

    def read_points(self, points: Any) -> tuple[np.ndarray, bool]:
        """A user's points as rows, and whether they were one point alone."""
        count = len(self.x0)
        try:
            rows = self.choices.encode(points)
        except InputError:
            raise
        except (TypeError, ValueError):
            raise InputError(f"points={points!r:.200} must be rows of {count} numbers.") from None
        if rows.ndim <= 1 and rows.size == count:
            return rows.reshape(1, -1), True
        if rows.ndim == 1 and (count == 1 or not rows.size):
            rows = rows.reshape(-1, count)
        if rows.ndim != 2 or rows.shape[1] != count:
            raise InputError(
                f"points has shape {rows.shape}. It must have rows of {count} numbers."
            )
        return rows, False

    def values(self, x: np.ndarray) -> list[Choice]:
        """A point as Python values: floats, ints and choices."""
        values = [int(v) if whole else v for v, whole in zip(x.tolist(), self.integer, strict=True)]
        for position, options in self.choices.options.items():
            values[position] = options[values[position]]
        return values

    def named(self, names: Sequence[str], x: np.ndarray) -> dict[str, Choice]:
        return dict(zip(names, self.values(x), strict=True))

    def rounding_distance(self, points: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The distance from `x`, where 1 is as far as rounding to six digits could move it."""
        tolerance = 3e-5 * np.abs(x) + 1e-300
        span = np.where(self.log[self.free], np.abs(x[self.free]), self.unit)
        limit = 5e-3 * span + 1e-300
        tolerance[self.free] = np.minimum(tolerance[self.free] + 1e-6 * span, limit)
        return (np.abs(points - x) / np.where(self.integer, 0.5, tolerance)).max(axis=-1)

    def contains(self, x: np.ndarray) -> bool:
        return bool(np.isfinite(x).all() and np.array_equal(x, self._round_and_clip(x)))

    def check_contains(self, x: np.ndarray) -> None:
        _refuse(~np.isfinite(x), "A point's variable {} is {}. It must be finite.", x)
        outside = (x < self.lower) | (x > self.upper)
        message = "A point's variable {} is {}, outside {} to {}."
        _refuse(outside, message, x, self.lower, self.upper)
        _refuse(self.integer & (x % 1 != 0), "A point's variable {} is {}, not an integer.", x)

    def to_json(self) -> SpaceRecord:
        ends = np.stack([self.lower, self.upper], axis=1).tolist()
        record: SpaceRecord = {
            "x0": self.choices.decode(self.x0).tolist(),
            "bounds": [[end if math.isfinite(end) else None for end in pair] for pair in ends],
            "integer": np.flatnonzero(self.integer).tolist(),
            "log": np.flatnonzero(self.log).tolist(),
            "scale": None if self.scale is None else self.scale.tolist(),
        }
        if self.choices.options:
            record["choices"] = {str(k): list(v) for k, v in self.choices.options.items()}
        return record

    def _round_and_clip(self, x: np.ndarray) -> np.ndarray:
        if self._any_integer:
            x = np.where(self.integer, np.rint(x) + 0.0, x)  # The sum turns -0.0 into 0.0.
        return np.minimum(np.maximum(x, self._min), self._max)

    def _warp(self, x: np.ndarray) -> np.ndarray:
        """Take the logarithm of the log-scaled variables."""
        return np.log(x, where=self.log, out=np.array(x, float)) if self._any_log else x

    def _unwarp(self, x: np.ndarray) -> np.ndarray:
        return np.where(self.log, np.exp(np.minimum(x, 700)), x) if self._any_log else x


def _refuse(wrong: np.ndarray, message: str, *arrays: np.ndarray) -> None:
    """Raise `message`, filled in with the first wrong index and what `arrays` hold there."""
    if wrong.any():
        index = int(wrong.argmax())
        raise InputError(message.format(index, *(float(array[index]) for array in arrays)))


def _read_vector(name: str, value: ArrayLike, choices: Choices | None = None) -> np.ndarray:
    try:
        vector = np.atleast_1d((choices or Choices(None)).encode(value))
    except InputError as error:
        raise InputError(f"In {name}: {error}") from None
    except (TypeError, ValueError):
        raise InputError(f"{name}={value!r:.200} must be a list of numbers.") from None
    if vector.ndim != 1 or not 1 <= len(vector) <= MAX_VARIABLES:
        raise InputError(
            f"{name} has shape {vector.shape}. It must be a flat list of 1 to {MAX_VARIABLES:,} "
            "numbers."
        )
    return vector


def read_bounds(
    bounds: Any, x0: np.ndarray | None, choices: Choices
) -> tuple[np.ndarray, np.ndarray]:
    if bounds is None:
        if x0 is None and not choices.options:
            raise InputError("Give x0, bounds or both, such as bounds=[(-1, 1), (0, 10)].")
        bounds = [] if x0 is None else [None]
    if hasattr(bounds, "lb"):
        bounds = np.column_stack(np.broadcast_arrays(bounds.lb, bounds.ub)).tolist()
    try:
        pairs = [(None, None) if pair is None else pair for pair in bounds]
        ends = [(-np.inf if a is None else a, np.inf if b is None else b) for a, b in pairs]
    except (TypeError, ValueError):
        raise InputError(
            f"bounds={bounds!r:.200} must hold a (low, high) pair for each variable, with None "
            "for no bound. Try bounds=[(-1, 1), (0, None)]."
        ) from None
    if x0 is not None and len(ends) == 1:  # One pair stands for all.
        ends = [(-np.inf, np.inf) if i in choices.options else ends[0] for i in range(len(x0))]
    _bound_choices(ends, choices)
    lower = _read_vector("bounds", [low for low, _ in ends])
    upper = _read_vector("bounds", [high for _, high in ends])
    if x0 is not None and len(x0) != len(lower):
        raise InputError(f"x0 has {len(x0)} variables and bounds {len(lower)}. They must agree.")
    impossible = ~(lower < np.inf) | ~(upper > -np.inf)
    _refuse(impossible, "bounds[{}]=({}, {}) leave no finite value.", lower, upper)
    return lower, upper


def _bound_choices(ends: list[tuple[Any, Any]], choices: Choices) -> None:
    """Give each categorical variable the range of its indices. The last may have had no entry."""
    for position, options in sorted(choices.options.items()):
        indices = (0, len(options) - 1)
        if position > len(ends):
            raise InputError(f"choices has the position {position}, and no variable is before it.")
        if ends[position : position + 1] not in ([], [(-np.inf, np.inf)], [indices]):
            raise InputError(
                f"Variable {position} has both choices and the bounds {ends[position]}. Put None "
                "in its place in bounds."
            )
        ends[position : position + 1] = [indices]


def _read_mask(name: str, chosen: ArrayLike | None, count: int) -> np.ndarray:
    """`chosen` is True, a flag for each variable, or the positions of some."""
    given = np.asarray(() if chosen is None else chosen)
    mask = np.zeros(count, bool)
    if given.dtype == bool and given.shape in ((), (count,)):
        return mask | given
    are_positions = (
        given.dtype.kind in "iu"
        and given.ndim <= 1
        and np.all((given >= 0) & (given < count))
        and len(np.unique(given)) == given.size
    )
    if given.size and not are_positions:
        raise InputError(
            f"{name}={chosen!r:.200} must list positions from 0 to {count - 1}, each once, or "
            "hold True or False for every variable."
        )
    mask[given.astype(int)] = True
    return mask


def _read_scale(scale: ArrayLike, count: int) -> np.ndarray:
    vector = _read_vector("scale", scale)
    if len(vector) not in (1, count) or not np.all((vector > 0) & np.isfinite(vector)):
        raise InputError(f"scale={scale!r:.200} must be one number above 0, or {count} of them.")
    return np.resize(vector, count)
