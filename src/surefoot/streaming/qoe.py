"""Quality of experience: what a chunk earns. The weights are Pensieve's, and for VMAF Comyco's."""

from typing import Any, NamedTuple, Self

from surefoot.core.arrays import namespace
from surefoot.streaming.config import PlayerConfig


class QoE(NamedTuple):
    kind: str
    worth: float
    """Of a unit of quality."""
    stall: float
    rise: float
    drop: float
    """The costs of a second's stall, and of a unit of quality gained or lost."""
    offset: float

    @classmethod
    def of(cls, config: PlayerConfig) -> Self:
        worth, stall, rise, drop, offset = _WEIGHTS[config.qoe]
        switch = config.switch_weight
        return cls(
            config.qoe, worth, config.stall_weight or stall, switch * rise, switch * drop, offset
        )

    def qualities(self, bitrates: Any, vmaf: Any, xp: Any) -> Any:
        """Of each level. An absent one, whose bitrate is 0, has the lowest's or less."""
        if self.kind == "log":
            return xp.log(xp.maximum(bitrates / bitrates[..., :1], 1.0))
        return vmaf if self.kind == "vmaf" else bitrates

    def __call__(self, quality: Any, previous: Any, stall: Any) -> Any:
        xp, change = namespace(quality, previous, stall), quality - previous
        switching = xp.maximum(change, 0) * (self.rise + self.drop) - change * self.drop
        return self.worth * quality + self.offset - switching - self.stall * stall


_WEIGHTS = {
    "linear": (1.0, 4.3, 1.0, 1.0, 0.0),
    "log": (1.0, 2.66, 1.0, 1.0, 0.0),
    "vmaf": (0.8469011, 28.79591348, -0.29797156, 1.06099887, -2.661618558192494),
}
