"""The hyperparameters of EGL and IGL. Imports no JAX."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from surefoot.base.checks import Config, NonNegative, NonNegativeInt, Positive, Range, check_names


@dataclass(frozen=True, kw_only=True)
class EGLConfig(Config):
    """The hyperparameters of the methods "egl" and "igl". The defaults suit a CPU."""

    # Exploration
    batch: Annotated[int, Range(at_least=2, at_most=10_000)] = 24
    """The number of evaluations in each iteration."""
    warm_up: Annotated[int, Range(at_least=1, at_most=1_000)] = 2
    """The number of batches before the first step, and after each restart."""
    exploration: Literal["ball", "cone", "random"] = "ball"
    """Samples come from a ball, half from a ball and half from a downhill cone, or from a cube."""
    cone: Annotated[float, Range(at_least=1)] = 2.0
    """The cone's half-angle is π divided by this."""
    radius: Positive = 0.2
    """The exploration radius is this times the square root of the number of variables."""
    radius_shrink: Annotated[float, Range(above=0, at_most=1)] = 0.97
    """The radius is multiplied by this at each restart."""

    # The network and its training
    network: Literal["dense", "spline"] = "dense"
    """The network is fully connected, or has spline embeddings with attention."""
    hidden_sizes: tuple[Annotated[int, Range(at_least=1, at_most=4_096)], ...] = (48, 48)
    """The widths of the dense network's hidden layers. The spline network uses the first."""
    learning_rate: Positive = 3e-3
    """Adam's learning rate. The spline tables learn at 0.1."""
    passes: Annotated[int, Range(at_least=1, at_most=1_000)] = 16
    """The number of epochs over the replay buffer in each fit."""
    minibatch_size: Annotated[int, Range(at_least=2, at_most=10_000)] = 128
    """The number of points in each gradient step of a fit."""
    replay: Annotated[int, Range(at_least=1, at_most=1_000)] = 16
    """The number of batches that the replay buffer keeps."""
    loss: Literal["huber", "square"] = "huber"
    """The loss on the error of a predicted difference (EGL) or value (IGL)."""
    normalizer: Literal["log", "median-relu", "median-tanh", "none"] = "log"
    """This chooses how values are scaled, and how outliers are flattened."""
    perturbation: NonNegative = 0.0
    """EGL perturbs the network's input by up to this fraction of the radius."""
    second_order: bool = True
    """EGL takes the gradient at each pair's midpoint, which is exact on a quadratic."""
    optimistic: bool = False
    """Learn only from pairs, or for IGL points, whose better value is below the median."""

    # Steps and restarts
    step: NonNegative = 0.01
    """The iterate moves by this times the learned gradient."""
    limit_step: bool = False
    """No step is longer than the radius."""
    jump_to_best: bool = True
    """Before its step, the iterate moves to the batch's best point."""
    patience: NonNegativeInt = 10
    """A restart needs more than this many iterations without improvement."""
    least_iterations: NonNegativeInt = 8
    """A restart also needs more than this many iterations since the last one."""
    trust_region: bool = True
    """A restart shrinks the trust region around the best point."""
    shrink: Annotated[float, Range(above=0, at_most=1)] = 0.9
    """The trust region's width is multiplied by this at each restart."""

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """The sizes and schedule of the original research code, with `changes` applied."""
        check_names(changes, cls.names(), where="EGLConfig")
        return cls(**_PAPER | changes)


_PAPER: dict[str, Any] = {
    "batch": 64,
    "warm_up": 5,
    "radius": 0.1,
    "hidden_sizes": (256, 512, 512, 256),
    "learning_rate": 1e-3,
    "passes": 60,
    "minibatch_size": 1024,
    "replay": 32,
    "second_order": False,
    "least_iterations": 40,
}
