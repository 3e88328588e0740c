"""Robust scaling of values. Every guard is relative, so the scale of the values is immaterial."""

import numpy as np

RATE = 0.1


class Normalizer:
    def __init__(self, kind: str) -> None:
        self.kind, self.centre, self.scale = kind, 0.0, 1.0
        self._fresh = True

    def update(self, values: np.ndarray) -> None:
        """The first batch sets the statistics, and later ones blend in."""
        ordered = np.sort(values[np.isfinite(values)])
        count, cut = len(ordered), int(0.1 * len(ordered) + 0.5)
        if self.kind == "none" or not count or ordered[0] == ordered[-1]:
            return
        low, high = (
            ordered[max(cut - 1, 0) if self.kind == "log" else cut],
            ordered[count - cut - 1],
        )
        low, high = (low, high) if low < high else (ordered[0], ordered[-1])
        rate, self._fresh = 1.0 if self._fresh else RATE, False
        if self.kind == "log":  # It averages the slope and the offset of the map.
            old, new = (1 - rate) / self.scale, rate * 2 / (high - low)
            self.centre = float((old * self.centre + new * (high + low) / 2) / (old + new))
            self.scale = float(1 / (old + new))
        else:
            self.centre = float((1 - rate) * self.centre + rate * np.median(ordered))
            self.scale = float((1 - rate) * self.scale + rate * (high - low))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        z = (values - self.centre) / self.scale
        match self.kind:
            case "log":
                return np.clip(z, -1, 1) + np.sign(z) * np.log(np.maximum(np.abs(z), 1))
            case "median-relu":
                return np.where(z < 1, z, 0.9 + 0.1 * z)
            case "median-tanh":
                return np.where(z < 0, z, np.tanh(z))
        return z

    def invert(self, t: np.ndarray) -> np.ndarray:
        match self.kind:
            case "log":
                t = np.clip(t, -1, 1) * np.exp(np.maximum(np.abs(t) - 1, 0))
            case "median-relu":
                t = np.where(t < 1, t, (t - 0.9) / 0.1)
            case "median-tanh":
                t = np.where(t < 0, t, np.arctanh(np.clip(t, 0, 1 - 1e-15)))
        return self.centre + self.scale * t
