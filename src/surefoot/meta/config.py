"""The hyperparameters of meta-training. Each is also a flag and a key of a config file."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from surefoot.base.checks import (
    Fraction,
    NonNegative,
    Positive,
    PositiveInt,
    Range,
    apply_settings,
    require,
)
from surefoot.meta.presets import find_preset
from surefoot.ppo.config import Schedule, Width
from surefoot.runs.config import RunConfig

MAX_HORIZON = 10_000


@dataclass(frozen=True, kw_only=True)
class MetaConfig(RunConfig):
    """Hyperparameters of meta-training. The defaults listed are for a family that has no preset."""

    # Collecting
    tasks: Annotated[int, Range(at_least=1, at_most=10_000)] = 20
    """The number of tasks in each iteration (the meta-batch size)."""
    episodes: Annotated[int, Range(at_least=1, at_most=10_000)] = 20
    """The number of episodes in each batch. A task takes a batch per inner step, and one more."""
    horizon: Annotated[int, Range(at_least=1, at_most=MAX_HORIZON, example=100)] | None = None
    """Cut episodes here, if the environment does not end them sooner."""
    backend: Literal["auto", "compiled", "gymnasium"] = "auto"
    """With auto, a family's JAX implementation is used if there is one."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """With auto, an accelerator is used only for compiled families and images."""
    workers: PositiveInt | None = None
    """The number of workers. If unset, one for each core up to 8, or for each CPU on Ray."""

    # The inner step
    inner_steps: Annotated[int, Range(at_least=0, at_most=100)] = 1
    """The number of gradient steps on each task; 0 gives multi-task PPO."""
    inner_loss: Literal["ratio", "pg", "a2c"] = "ratio"
    """The inner loss: the likelihood ratio, the policy gradient, or A2C's loss."""
    inner_learning_rate: NonNegative = 0.1
    """The learning rate of the inner gradient step."""
    inner_max_gradient_norm: Positive | None = 10.0
    """The policy's gradient and the critic's are each scaled down to this norm."""
    inner_entropy_weight: NonNegative = 0.01
    """The weight of the entropy bonus in the a2c loss."""
    first_order: bool = False
    """Use first-order MAML, which treats the inner gradients as constants."""
    meta_sgd: bool = False
    """Use Meta-SGD, which also learns an inner learning rate for each weight."""
    meta_sgd_speed: Positive = 1.0
    """The learned rates take steps this many times as long as the weights do."""
    anil: bool = False
    """Use ANIL: adapt only the log-std and the output layer, or your own network's `head`."""
    max_kl: Positive = 0.1
    """In adapt, the largest KL divergence of an update beyond inner_steps."""

    # The outer step
    epochs: PositiveInt = 5
    """The number of optimiser steps in each iteration, each on all of its tasks."""
    learning_rate: Positive = 1e-3
    """The learning rate of the optimiser, which is Adam unless you bring your own."""
    learning_rate_schedule: Schedule = "constant"
    """How the learning rate decays to 0 over the run."""
    max_gradient_norm: Positive | None = 1.0
    """The meta-gradient is scaled down to this norm."""
    clip: Positive = 0.3
    """The clip range: how far the probability ratio may move from 1 and still gain."""
    dual_clip: Annotated[float, Range(above=1, example=3)] | None = None
    """An upper bound on the ratio where the advantage is negative, such as 3."""
    entropy_weight: NonNegative = 0.0
    """The weight of the adapted policy's entropy."""
    entropy_decay: Fraction = 1.0
    """entropy_weight is multiplied by this after every iteration."""
    kl_weight: NonNegative = 5e-4
    """The weight of the KL divergence from the policies that collected the inner batches."""
    target_kl: Annotated[float, Range(above=0, example=0.01)] | None = None
    """Double or halve kl_weight after each iteration, to keep that divergence near this."""
    loss_every_step: bool = False
    """Train on the result of every inner step, not only of the last."""

    # Advantages
    baseline: Literal["linear", "critic"] = "linear"
    """The baseline of the advantages: a linear fit to each batch alone, or a learned critic."""
    value_weight: NonNegative = 0.5
    """The weight of half the critic's squared error, with returns scaled to unit variance."""
    gamma: Fraction = 0.99
    """The discount factor."""
    gae_lambda: Fraction = 1.0
    """GAE's lambda, from 0 (one-step TD errors) to 1 (Monte Carlo returns)."""
    finite_horizon: bool = True
    """Treat a time limit as terminal. Otherwise the baseline's value is bootstrapped."""

    # The policy
    hidden_sizes: tuple[Width, ...] = (64, 64)
    """The widths of the hidden layers."""
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"
    """The activation function of the hidden layers."""
    initial_log_std: Annotated[float, Range(at_least=-20, at_most=20)] = 0.0
    """The log of the initial standard deviation of continuous actions."""
    min_log_std: Annotated[float, Range(at_least=-20, at_most=20)] = -3.0
    """No step takes the log-std below this, as gradients grow when it shrinks."""
    normalize_observations: bool = True
    """Standardise Box observations by their running mean and variance."""
    previous_step: bool = False
    """The policy also observes its previous action and reward, as in RL²."""

    # Validation
    eval_every: PositiveInt | None = None
    """The number of iterations between validations; if unset, a tenth of the run."""
    eval_tasks: Annotated[int, Range(at_least=0, at_most=10_000)] = 10
    """The number of held-out tasks in each validation; 0 turns validation off."""
    info_keys: tuple[str, ...] = ()
    """The entries of each episode's last info to log, after adapting."""

    @classmethod
    def preset(cls, family: str, **changes: Any) -> Self:
        """The tuned settings for a built-in family, with `changes` applied."""
        preset = find_preset(family).settings
        return apply_settings(cls, None, changes, where="MetaConfig", preset=preset)

    def __post_init__(self) -> None:
        super().__post_init__()
        first, floor = self.initial_log_std, self.min_log_std
        rule = f"be below initial_log_std={first}"
        require(floor < first, "min_log_std", floor, rule, first - 3)
        rule = "be above 0 for target_kl to scale it"
        require(
            self.target_kl is None or self.kl_weight > 0, "kl_weight", self.kl_weight, rule, 5e-4
        )
