"""Traces as arrays that compiled code can search."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Integer

from surefoot.core.arrays import Array, namespace
from surefoot.streaming.traces import Trace


class PackedTraces(NamedTuple):
    """Traces laid end to end in flat arrays, without padding."""

    times: Float[Array, " rows"]
    cumulative_bytes: Float[Array, " rows"]
    """Bytes delivered since the start of the row's trace."""
    rates: Float[Array, " rows"]
    """Bytes a second from this row to the next."""
    first_row: Integer[Array, " traces"]
    last_row: Integer[Array, " traces"]
    strides: Integer[Array, " bits"]
    """Falling powers of two, for bisection. As an array, their number is known when compiling."""

    @classmethod
    def of(cls, traces: Sequence[Trace]) -> Self:
        rates = [np.append(trace.rates[1:], 0) * 1e6 / 8 for trace in traces]
        cumulative_bytes = [
            np.append(0, np.cumsum(rate[:-1] * np.diff(trace.times)))
            for trace, rate in zip(traces, rates, strict=True)
        ]
        counts = np.array([len(rate) for rate in rates])
        return cls(
            times=np.concatenate([trace.times for trace in traces]),
            cumulative_bytes=np.concatenate(cumulative_bytes),
            rates=np.concatenate(rates),
            first_row=counts.cumsum() - counts,
            last_row=counts.cumsum() - 1,
            strides=2 ** np.arange(int(counts.max()).bit_length())[::-1],
        )

    @property
    def num_traces(self) -> int:
        return len(self.first_row)

    def duration(self, trace: Array) -> Array:
        return self.times[self.last_row[trace]]

    def download_seconds(self, trace: Array, start: Array, size: Array) -> Array:
        """The time to deliver `size` bytes. One that ends as an outage begins waits that out."""
        xp, last = namespace(self.times, start), self.last_row[trace]
        delivered = self.cumulative_bytes
        loops, goal = xp.divmod(self._bytes_by(trace, start) + size, delivered[last])
        row = self._search(delivered, trace, goal)
        end = self.times[row] + (goal - delivered[row]) / xp.maximum(self.rates[row], 1e-9)
        return xp.maximum(loops * self.times[last] + end - start, 0)

    def delivered(self, trace: Array, start: Array, seconds: Array) -> Array:
        """The bytes that arrive within `seconds` of `start`."""
        xp, last = namespace(self.times, start), self.last_row[trace]
        loops, end = xp.divmod(start + seconds, self.times[last])
        in_loops = loops * self.cumulative_bytes[last]
        return xp.maximum(in_loops + self._bytes_by(trace, end) - self._bytes_by(trace, start), 0)

    def _bytes_by(self, trace: Array, time: Array) -> Array:
        row = self._search(self.times, trace, time)
        return self.cumulative_bytes[row] + (time - self.times[row]) * self.rates[row]

    def _search(self, column: Array, trace: Array, value: Array) -> Array:
        """The row of the last of the trace's intervals that starts at or below `value`."""
        xp = namespace(column, value)
        row, final = self.first_row[trace], self.last_row[trace] - 1
        for power in reversed(range(len(self.strides))):
            further = xp.minimum(row + 2**power, final)
            row = xp.where(column[further] <= value, further, row)
        return row
