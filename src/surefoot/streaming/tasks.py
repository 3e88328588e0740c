"""Dividing traces into the kinds of network that meta-training adapts to."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np

from surefoot.base.errors import InputError
from surefoot.base.seeds import rng_for
from surefoot.streaming.traces import Trace

CLUSTERS = 12
REST = "(the rest)"


def divide(traces: Sequence[Trace], rule: Sequence[str], seed: int) -> dict[str, np.ndarray]:
    """Each task's name, and the positions of its traces. Every trace is in some task."""
    folders = [trace.folder for trace in traces]
    rule = list(rule) or ["folders" if len(set(folders)) > 1 else "clusters"]
    if rule == ["folders"]:
        labels = folders
    elif rule == ["clusters"]:
        labels = [f"cluster {index + 1}" for index in _clusters(traces, seed)]
    else:
        labels = [next((p for p in rule if _matches(trace, p)), REST) for trace in traces]
        if unused := [pattern for pattern in rule if pattern not in labels]:
            raise InputError(
                f"No training trace is left for the pattern {unused[0]!r}. They have names such as "
                f"{traces[0].name}."
            )
    if len(set(labels)) < 2:
        raise InputError(f"tasks={rule} makes one task, and meta-training needs two or more.")
    return {label: np.flatnonzero(np.equal(labels, label)) for label in sorted(set(labels))}


def _matches(trace: Trace, pattern: str) -> bool:
    return fnmatchcase(f"{trace.folder}/{trace.name}".lower(), f"*{pattern.lower()}*")


def _clusters(traces: Sequence[Trace], seed: int) -> np.ndarray:
    """k-means on each trace's level, its spread, and how sharply it changes."""
    from scipy.cluster.vq import kmeans, vq

    points = np.log(
        [
            [t.mean, t.variation + 0.05, np.abs(np.diff(t.rates)).mean() / t.mean + 0.02]
            for t in traces
        ]
    )
    points /= points.std(axis=0) + 1e-9
    count = min(CLUSTERS, max(len(traces) // 4, 2), len(traces))
    return vq(points, kmeans(points, count, seed=rng_for(seed, "clusters"))[0])[0]
