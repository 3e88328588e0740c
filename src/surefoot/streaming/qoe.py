"""The score of one chunk."""

from types import ModuleType

from surefoot.core.arrays import Array, namespace
from surefoot.streaming.config import STALL_WEIGHTS, PlayerConfig


class QoE:
    """Quality of experience, the reward: Pensieve's, or for VMAF Comyco's (Huang et al. 2019)."""

    def __init__(self, config: PlayerConfig) -> None:
        self.kind = config.qoe
        is_vmaf = config.qoe == "vmaf"
        self.quality_weight = 0.8469011 if is_vmaf else 1.0
        self._offset = -2.661618558192494 if is_vmaf else 0.0
        # The penalties for a second of rebuffering, and for a unit of quality gained or lost.
        self.stall_weight = config.stall_weight or STALL_WEIGHTS[config.qoe]
        self._up_weight = config.switch_weight * (-0.29797156 if is_vmaf else 1.0)
        self._down_weight = config.switch_weight * (1.06099887 if is_vmaf else 1.0)

    def qualities(self, bitrates: Array, vmaf: Array | None, xp: ModuleType) -> Array:
        """The quality of each level. An absent one, whose bitrate is 0, has the lowest or less."""
        if self.kind == "vmaf":
            assert vmaf is not None
            return vmaf
        if self.kind == "log":
            return xp.log(xp.maximum(bitrates / bitrates[..., :1], 1.0))
        return bitrates

    def __call__(
        self,
        quality: Array,
        previous: Array,
        stall: Array | float,
        switch_scale: Array | float = 1.0,
    ) -> Array:
        xp, change = namespace(quality, previous, stall), quality - previous
        up, down = self._up_weight, self._down_weight
        switching = switch_scale * (xp.maximum(change, 0) * (up + down) - change * down)
        return self.quality_weight * quality + self._offset - switching - self.stall_weight * stall
