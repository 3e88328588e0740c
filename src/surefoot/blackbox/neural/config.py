"""Every setting of EGL and IGL."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from surefoot.base.checks import (
    Config,
    NonNegative,
    NonNegativeInt,
    Positive,
    Range,
    check_names,
)


@dataclass(frozen=True, kw_only=True)
class EGLConfig(Config):
    """Settings of the methods "egl" and "igl". The defaults suit a CPU."""

    # Exploring
    batch: Annotated[int, Range(at_least=2, at_most=10_000)] = 24
    """Evaluations in each iteration."""
    warm_up: Annotated[int, Range(at_least=1, at_most=1_000)] = 2
    """Batches before the first step, and after each restart."""
    exploration: Literal["ball", "cone", "random"] = "ball"
    """Around the iterate: a ball, half a ball and half a cone downhill, or a cube."""
    cone: Annotated[float, Range(at_least=1)] = 2.0
    """The cone's half-angle is π divided by this."""
    radius: Positive = 0.2
    """Of exploration, times the square root of the number of variables."""
    radius_shrink: Annotated[float, Range(above=0, at_most=1)] = 0.88
    """The radius is multiplied by this at each restart."""

    # Learning
    network: Literal["dense", "spline"] = "dense"
    """Fully connected, or spline embeddings with attention."""
    hidden_sizes: tuple[Annotated[int, Range(at_least=1, at_most=4_096)], ...] = (48, 48)
    """Widths of the dense network. The spline network's width is the first."""
    learning_rate: Positive = 3e-3
    """Adam's. The spline tables learn at 0.1."""
    passes: Annotated[int, Range(at_least=1, at_most=1_000)] = 16
    """Over the replay, in each fit."""
    minibatch_size: Annotated[int, Range(at_least=2, at_most=10_000)] = 128
    """Points in each step of a fit."""
    replay: Annotated[int, Range(at_least=1, at_most=1_000)] = 16
    """Batches that are kept."""
    loss: Literal["huber", "square"] = "huber"
    """On the error of a predicted difference (EGL) or value (IGL)."""
    normalizer: Literal["log", "median-relu", "median-tanh", "none"] = "log"
    """How values are scaled, and extreme ones flattened."""
    perturbation: NonNegative = 0.0
    """EGL jitters the network's input by this share of the radius."""
    second_order: bool = True
    """EGL takes the gradient at each pair's midpoint, which is exact on a quadratic."""
    optimistic: bool = False
    """Learn only from pairs, or for IGL points, whose better value is below the median."""

    # Moving
    step: NonNegative = 0.01
    """The iterate moves by this times the learned gradient."""
    limit_step: bool = False
    """No step is longer than the radius."""
    jump_to_best: bool = True
    """Before its step, the iterate moves to the batch's best point."""
    patience: NonNegativeInt = 3
    """A restart needs more than this many iterations without a record."""
    least_iterations: NonNegativeInt = 8
    """It also needs more than this many since the last one."""
    trust_region: bool = True
    """A restart squeezes the region around the best point."""
    shrink: Annotated[float, Range(above=0, at_most=1)] = 0.97
    """What a squeeze multiplies the region's width by."""

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """The sizes and schedule of the original research code, with `changes` applied."""
        check_names(changes, cls.names(), where="EGLConfig")
        return cls(**_PAPER | changes)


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
