"""Muon (Jordan et al. 2024): momentum whose singular values are all made about equal.

PyTorch's own takes only 2-D weights, and works in bfloat16, which most CPUs emulate. Here a step
is also relative to each filter's length, so one rate suits any network and any BatchNorm gain.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.8
_QUINTIC = 3.4445, -4.775, 2.0315


class Muon:
    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._momenta = {weight: torch.zeros_like(weight) for weight in weights}

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Each filter moves by about `rate` of its length."""
        for weight, momentum in self._momenta.items():
            if weight.grad is not None:
                direction = weight.grad.lerp(momentum.lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)
                lengths = weight.flatten(1).norm(dim=1, keepdim=True)
                change = orthogonalized(direction.flatten(1) * lengths)
                change *= lengths * len(change) ** 0.5 / (change.norm() + 1e-12)
                weight.sub_(change.reshape(weight.shape), alpha=rate)


def orthogonalized(matrix: Tensor) -> Tensor:
    """By five Newton-Schulz steps, which bring singular values to between about 0.7 and 1.2."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    (a, b, c), matrix = _QUINTIC, matrix / (matrix.norm() + 1e-30)
    for _ in range(5):
        square = matrix @ matrix.T
        matrix = a * matrix + (b * square + c * square @ square) @ matrix
    return matrix
