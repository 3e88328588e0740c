"""Evaluating the neighbours of a point along each variable."""

import numpy as np

from surefoot.blackbox.search import Request, Search

MAX_NUMBERS = 200_000
"""A request holds at most about this many, so that memory is linear in the variables."""


def vary_each(
    at: np.ndarray, variables: np.ndarray, values: np.ndarray
) -> Search[tuple[np.ndarray, list[np.ndarray | None]]]:
    """The objective and its residuals at `at` with each of `variables` in turn set to its value."""
    found: list[np.ndarray] = []
    residuals: list[np.ndarray | None] = []
    size = max(MAX_NUMBERS // len(at), 16)
    for first in range(0, len(variables), size):
        some = variables[first : first + size]
        points = at[None].repeat(len(some), axis=0)
        points[np.arange(len(some)), some] = values[first : first + size]
        answer = yield Request(points)
        found.append(answer.values)
        residuals += answer.residuals
    return found[0] if len(found) == 1 else np.concatenate(found), residuals
