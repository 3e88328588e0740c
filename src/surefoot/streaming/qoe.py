"""Quality of experience (QoE): the reward for a chunk.

The weights are Pensieve's (Mao et al. 2017), and for VMAF Comyco's (Huang et al. 2019).
"""

from types import ModuleType
from typing import NamedTuple

from surefoot.core.arrays import Array, namespace
from surefoot.streaming.config import PlayerConfig


class QoE(NamedTuple):
    kind: str
    stall_weight: float
    """The penalty for a second of rebuffering."""
    quality_weight: float = 1.0
    up_switch_weight: float = 1.0
    down_switch_weight: float = 1.0
    """The penalties for a unit of quality gained or lost between chunks."""
    offset: float = 0.0

    @staticmethod
    def of(config: PlayerConfig) -> "QoE":
        default = _DEFAULTS[config.qoe]
        return default._replace(
            stall_weight=config.stall_weight or default.stall_weight,
            up_switch_weight=config.switch_weight * default.up_switch_weight,
            down_switch_weight=config.switch_weight * default.down_switch_weight,
        )

    def qualities(self, bitrates: Array, vmaf: Array | None, xp: ModuleType) -> Array:
        """The quality of each level. An absent one, whose bitrate is 0, has the lowest or less."""
        if self.kind == "vmaf":
            assert vmaf is not None
            return vmaf
        if self.kind == "log":
            return xp.log(xp.maximum(bitrates / bitrates[..., :1], 1.0))
        return bitrates

    def __call__(self, quality: Array, previous: Array, stall: Array | float) -> Array:
        xp, change = namespace(quality, previous, stall), quality - previous
        up, down = self.up_switch_weight, self.down_switch_weight
        switching = xp.maximum(change, 0) * (up + down) - change * down
        return self.quality_weight * quality + self.offset - switching - self.stall_weight * stall


_DEFAULTS = {
    "linear": QoE("linear", stall_weight=4.3),
    "log": QoE("log", stall_weight=2.66),
    "vmaf": QoE(
        "vmaf",
        stall_weight=28.79591348,
        quality_weight=0.8469011,
        up_switch_weight=-0.29797156,
        down_switch_weight=1.06099887,
        offset=-2.661618558192494,
    ),
}
