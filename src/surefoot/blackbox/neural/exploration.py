"""Offsets from the iterate, at most 1 long (or for `cube`, 1 along each variable)."""

import numpy as np


def cube(rng: np.random.Generator, count: int, dim: int) -> np.ndarray:
    return rng.uniform(-1, 1, (count, dim))


def ball(rng: np.random.Generator, count: int, dim: int) -> np.ndarray:
    """Uniform in radius, not in volume."""
    return rng.random((count, 1)) * _unit(rng.standard_normal((count, dim)))


def cone(
    rng: np.random.Generator, count: int, gradient: np.ndarray, narrowing: float
) -> np.ndarray:
    """Half in a ball, and half within π / `narrowing` of downhill."""
    dim, downhill = len(gradient), count - count // 2
    if dim == 1:
        return cube(rng, count, dim)
    if not gradient.any():
        return ball(rng, count, dim)
    axis, directions = _unit(gradient), _unit(rng.standard_normal((downhill, dim)))
    along = (directions @ axis)[:, None]
    angle = 2 / narrowing * np.arccos(np.minimum(np.abs(along), 1))
    turned = axis * np.cos(angle) + _unit(directions - along * axis) * np.sin(angle)
    return np.concatenate([ball(rng, count // 2, dim), -rng.random((downhill, 1)) * turned])


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
