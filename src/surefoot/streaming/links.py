"""Traces as links that deliver bytes. They lie end to end in flat arrays, with no padding."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from surefoot.core.arrays import namespace
from surefoot.streaming.traces import Trace


class Links(NamedTuple):
    """Every method takes NumPy or JAX arrays, with any batch shape."""

    times: Any
    carried: Any
    """Bytes from the start of the row's trace."""
    rates: Any
    """Bytes a second from this row to the next."""
    first: Any
    last: Any
    """Each trace's rows."""
    strides: Any
    """Falling powers of two, for bisection. As an array, their number is known when compiling."""

    @classmethod
    def of(cls, traces: Sequence[Trace]) -> Self:
        rates = [np.append(trace.rates[1:], 0) * 1e6 / 8 for trace in traces]
        carried = [
            np.append(0, np.cumsum(rate[:-1] * np.diff(trace.times)))
            for trace, rate in zip(traces, rates, strict=True)
        ]
        counts = np.array([len(rate) for rate in rates])
        strides = 2 ** np.arange(int(counts.max()).bit_length())[::-1]
        flat = map(np.concatenate, ([trace.times for trace in traces], carried, rates))
        return cls._make([*flat, counts.cumsum() - counts, counts.cumsum() - 1, strides])

    def period(self, trace: Any) -> Any:
        return self.times[self.last[trace]]

    def seconds_for(self, trace: Any, position: Any, size: Any) -> Any:
        """To deliver `size` bytes. One that ends just as an outage begins also waits that out."""
        xp, last = namespace(self.times, position), self.last[trace]
        row = self._last_row(self.times, trace, position)
        goal = self.carried[row] + (position - self.times[row]) * self.rates[row] + size
        laps, goal = xp.divmod(goal, self.carried[last])
        row = self._last_row(self.carried, trace, goal)
        arrival = self.times[row] + (goal - self.carried[row]) / xp.maximum(self.rates[row], 1e-9)
        return xp.maximum(laps * self.times[last] + arrival - position, 0)

    def _last_row(self, column: Any, trace: Any, value: Any) -> Any:
        """The last of the trace's intervals that starts at or below `value`."""
        xp, row, final = namespace(column, value), self.first[trace], self.last[trace] - 1
        for power in reversed(range(len(self.strides))):
            further = xp.minimum(row + 2**power, final)
            row = xp.where(column[further] <= value, further, row)
        return row
