"""Every setting of meta-training. Each is also a flag and a key of a config file."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from surefoot.base.checks import (
    Config,
    Fraction,
    NonNegative,
    Positive,
    PositiveInt,
    Range,
    Seconds,
    check_names,
    require,
)
from surefoot.meta.presets import find_preset
from surefoot.ppo.config import Schedule, Width

MAX_HORIZON = 10_000


@dataclass(frozen=True, kw_only=True)
class MetaConfig(Config):
    """Settings of meta-training. The defaults listed are for a family that has no preset."""

    # Collecting
    tasks: Annotated[int, Range(at_least=1, at_most=10_000)] = 20
    """Tasks in each iteration."""
    episodes: Annotated[int, Range(at_least=1, at_most=10_000)] = 20
    """Whole episodes in each batch. A task takes one batch for each inner step, and one more."""
    horizon: Annotated[int, Range(at_least=1, at_most=MAX_HORIZON, example=100)] | None = None
    """Cut episodes here, if the environment does not end them sooner."""
    backend: Literal["auto", "compiled", "gymnasium"] = "auto"
    """auto runs a family compiled where it can be; gymnasium declines that."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """auto uses an accelerator only for compiled families and images."""
    workers: PositiveInt | None = None
    """How many share the tasks. If unset, one for each core up to 8, or for each CPU on Ray."""

    # The inner step
    inner_steps: Annotated[int, Range(at_least=0, at_most=100)] = 1
    """Updates on each task; 0 gives multi-task PPO."""
    inner_loss: Literal["ratio", "pg", "a2c"] = "ratio"
    """The likelihood ratio, the policy gradient, or that with entropy and a critic's loss."""
    inner_learning_rate: NonNegative = 0.1
    """Size of the plain gradient step."""
    inner_max_gradient_norm: Positive | None = 10.0
    """The policy's gradient and the critic's are each scaled down to this norm."""
    inner_entropy_weight: NonNegative = 0.01
    """Weight of the entropy bonus in the a2c loss."""
    first_order: bool = False
    """Treat the inner gradients as constants."""
    meta_sgd: bool = False
    """Also learn an inner learning rate for each weight."""
    meta_sgd_speed: Positive = 1.0
    """The learned rates take steps this many times as long as the weights do."""
    anil: bool = False
    """Adapt only the output layer and the log-std; in your own network, the attribute `head`."""
    max_kl: Positive = 0.1
    """In adapt, the most that an update beyond inner_steps may move the policy."""

    # The outer step
    epochs: PositiveInt = 5
    """Optimiser steps in each iteration, each on all of its tasks."""
    learning_rate: Positive = 1e-3
    """Step size of the optimiser (Adam, unless you bring your own)."""
    learning_rate_schedule: Schedule = "constant"
    """How the learning rate falls to 0 over the run."""
    max_gradient_norm: Positive | None = 1.0
    """The meta-gradient is scaled down to this norm."""
    clip: Positive = 0.3
    """How far the probability ratio may move from 1 and still gain."""
    dual_clip: Annotated[float, Range(above=1, example=3)] | None = None
    """Cap on the ratio where the advantage is negative, such as 3."""
    entropy_weight: NonNegative = 0.0
    """Weight of the adapted policy's entropy."""
    entropy_decay: Fraction = 1.0
    """entropy_weight is multiplied by this after every iteration."""
    kl_weight: NonNegative = 5e-4
    """Weight of the KL divergence from the policies that collected the inner batches."""
    target_kl: Annotated[float, Range(above=0, example=0.01)] | None = None
    """Double or halve kl_weight after each iteration, to keep that divergence near this."""
    loss_every_step: bool = False
    """Train on the result of every inner step, not only of the last."""

    # Advantages
    baseline: Literal["linear", "critic"] = "linear"
    """A linear fit to each batch alone, or a learned critic."""
    value_weight: NonNegative = 0.5
    """Weight of half the critic's squared error, in units of the return's spread."""
    gamma: Fraction = 0.99
    """Discount."""
    gae_lambda: Fraction = 1.0
    """From 0 (trust the baseline) to 1 (trust the rewards)."""
    finite_horizon: bool = True
    """Nothing follows a time limit. Without this, the baseline's value does, as in PPO."""

    # The policy
    hidden_sizes: tuple[Width, ...] = (64, 64)
    """Widths of the hidden layers."""
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"
    """Activation of the hidden layers."""
    initial_log_std: Annotated[float, Range(at_least=-20, at_most=20)] = 0.0
    """Log of the first standard deviation of continuous actions."""
    min_log_std: Annotated[float, Range(at_least=-20, at_most=20)] = -3.0
    """No step takes the log-std below this, as gradients grow when it shrinks."""
    normalize_observations: bool = True
    """Standardise Box observations by their running mean and variance."""
    previous_step: bool = False
    """The policy also sees its previous action and reward."""

    # Watching
    eval_every: PositiveInt | None = None
    """Iterations between validations; if unset, a tenth of the run."""
    eval_tasks: Annotated[int, Range(at_least=0, at_most=10_000)] = 10
    """Held-out tasks in each validation; 0 turns validation off."""
    checkpoint_seconds: NonNegative = 10.0
    """Time between checkpoints; 0 saves after every iteration."""
    max_seconds: Seconds | None = None
    """Stop when another iteration would end later than this. The run can be resumed."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, in the run folder."""

    @classmethod
    def preset(cls, family: str, **changes: Any) -> Self:
        """The tuned settings for a built-in family, with `changes` applied."""
        check_names(changes, cls.names(), where="MetaConfig")
        return cls(**(find_preset(family).settings | changes))

    def __post_init__(self) -> None:
        super().__post_init__()
        first, floor = self.initial_log_std, self.min_log_std
        rule = f"be below initial_log_std={first}"
        require(floor < first, "min_log_std", floor, rule, first - 3)
        rule = "be above 0 for target_kl to scale it"
        require(
            self.target_kl is None or self.kl_weight > 0, "kl_weight", self.kl_weight, rule, 5e-4
        )
