"""How far values can be trusted: they may have been printed, or computed in float32."""

import math
from collections.abc import Iterable

import numpy as np

MOST_PRINTED = 12
"""Values with more digits than this count as unrounded."""
_DOUBLE, _SINGLE = 4 * 2.0**-52, 4 * 2.0**-23


class Precision:
    def __init__(self, values: Iterable[float]) -> None:
        values = [value for value in values if value and math.isfinite(value)]
        self.noise = 0.0
        self.relative = _DOUBLE
        self._digits, self._finest, self._printed = 0, math.inf, bool(values)
        self.observe(values)
        single = all(abs(value) < 1e38 and float(np.float32(value)) == value for value in values)
        if values and single and not self._printed:
            self.relative = _SINGLE

    def observe(self, values: Iterable[float]) -> None:
        """Whether so many digits are kept or so many decimals shows only as the values fall."""
        for value in values if self._printed else ():
            if value and math.isfinite(value):
                mantissa, exponent = np.format_float_scientific(abs(value)).split("e")
                digits = len(mantissa) - 1
                self._digits = max(self._digits, digits)
                self._finest = min(self._finest, 10.0 ** (int(exponent) + 1 - digits))
                self._printed = self._digits <= MOST_PRINTED
                self.relative = 10.0 ** (1 - self._digits) / 2 if self._printed else _DOUBLE

    def error(self, value: float) -> float:
        rounding = self.relative * abs(value)
        return self.noise + (max(rounding, self._finest / 2) if self._printed else rounding)
