"""Every setting of EGL and IGL."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from surefoot.base.checks import (
    Config,
    Range,
    check_names,
    check_ranges,
    check_widths,
    convert_fields,
)


@dataclass(frozen=True, kw_only=True)
class EGLConfig(Config):
    """Settings of the methods "egl" and "igl". The defaults suit a CPU."""

    # Exploring
    batch: int = 24
    """Evaluations in each iteration."""
    warm_up: int = 2
    """Batches before the first step, and after each restart."""
    exploration: Literal["ball", "cone", "random"] = "ball"
    """Around the iterate: a ball, half a ball and half a cone downhill, or a cube."""
    cone: float = 2.0
    """The cone's half-angle is π divided by this."""
    radius: float = 0.2
    """Of exploration, times the square root of the number of variables."""
    radius_shrink: float = 0.88
    """The radius is multiplied by this at each restart."""

    # Learning
    network: Literal["dense", "spline"] = "dense"
    """Fully connected, or spline embeddings with attention."""
    hidden_sizes: tuple[int, ...] = (48, 48)
    """Widths of the dense network. The spline network's width is the first."""
    learning_rate: float = 3e-3
    """Adam's. The spline tables learn at 0.1."""
    passes: int = 16
    """Over the replay, in each fit."""
    minibatch_size: int = 128
    """Points in each step of a fit."""
    replay: int = 16
    """Batches that are kept."""
    loss: Literal["huber", "square"] = "huber"
    """On the error of a predicted difference (EGL) or value (IGL)."""
    normalizer: Literal["log", "median-relu", "median-tanh", "none"] = "log"
    """How values are scaled, and extreme ones flattened."""
    perturbation: float = 0.0
    """EGL jitters the network's input by this share of the radius."""
    second_order: bool = True
    """EGL takes the gradient at each pair's midpoint, which is exact on a quadratic."""
    optimistic: bool = False
    """Learn only from pairs, or for IGL points, whose better value is below the median."""

    # Moving
    step: float = 0.01
    """The iterate moves by this times the learned gradient."""
    limit_step: bool = False
    """No step is longer than the radius."""
    jump_to_best: bool = True
    """Before its step, the iterate moves to the batch's best point."""
    patience: int = 3
    """A restart needs more than this many iterations without a record."""
    least_iterations: int = 8
    """It also needs more than this many since the last one."""
    trust_region: bool = True
    """A restart squeezes the region around the best point."""
    shrink: float = 0.97
    """What a squeeze multiplies the region's width by."""

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """The sizes and schedule of the original research code, with `changes` applied."""
        check_names(changes, cls.names(), where="EGLConfig")
        return cls(**_PAPER | changes)

    def __post_init__(self) -> None:
        convert_fields(self)
        check_ranges(self, _RANGES)
        check_widths(self, "hidden_sizes", 4096)


_PAPER: dict[str, Any] = {
    "batch": 64,
    "warm_up": 5,
    "radius": 0.1,
    "radius_shrink": 0.97,
    "hidden_sizes": (256, 512, 512, 256),
    "learning_rate": 1e-3,
    "passes": 60,
    "minibatch_size": 1024,
    "replay": 32,
    "second_order": False,
    "optimistic": False,
    "exploration": "ball",
    "step": 0.01,
    "limit_step": False,
    "patience": 10,
    "least_iterations": 40,
    "shrink": 0.9,
}
_RANGES: list[Range] = [
    ("batch minibatch_size", lambda x: 2 <= x <= 10_000, "be from 2 to 10,000", 2),
    ("warm_up replay passes", lambda x: 1 <= x <= 1000, "be from 1 to 1,000", 1),
    ("patience least_iterations perturbation step", lambda x: x >= 0, "be at least 0", 0),
    ("radius learning_rate", lambda x: x > 0, "be above 0", 0.1),
    ("shrink radius_shrink", lambda x: 0 < x <= 1, "be above 0 and at most 1", 1),
    ("cone", lambda x: x >= 1, "be at least 1", 2),
]
