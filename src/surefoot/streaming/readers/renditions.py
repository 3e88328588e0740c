"""From a manifest's levels to a video."""

from typing import NamedTuple

import numpy as np

from surefoot.base.errors import InputError
from surefoot.streaming.video import Video


class Rendition(NamedTuple):
    where: str
    """Its file and line."""
    bits_per_second: float
    sizes: list[int]
    seconds: list[float]


def to_video(name: str, renditions: list[Rendition], format: str) -> Video:
    first, *others = renditions = sorted(renditions, key=lambda each: each.bits_per_second)
    for lower, each in zip(renditions, others, strict=False):
        if len(each.sizes) != len(first.sizes):
            raise InputError(
                f"{each.where}: the ladder is uneven. This level has {len(each.sizes)} segments, "
                f"and the lowest {len(first.sizes)}."
            )
        if each.bits_per_second == lower.bits_per_second:
            raise InputError(f"{each.where}: another level has the same bandwidth. Keep one.")
    if len(first.sizes) < 2:
        raise InputError(f"{first.where}: a video needs two segments or more.")
    seconds = float(np.median(first.seconds[:-1]))
    for each in renditions:
        if not np.allclose(each.seconds[:-1], seconds, rtol=0.25):
            span = f"{min(each.seconds[:-1]):g} to {max(each.seconds[:-1]):g} s"
            raise InputError(
                f"{each.where}: the ladder is uneven. Segments last from {span}, and must all be "
                f"near {seconds:g} s."
            )
    bitrates = np.array([each.bits_per_second for each in renditions]) / 1e6
    return Video(
        name, bitrates, np.array([each.sizes for each in renditions]).T, seconds, format=format
    )
